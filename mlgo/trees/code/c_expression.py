"""Expressions of keys, and text, as C spells them.

Products are taken in doubles, which cannot overflow. The conditions themselves keep out any value too large
for a double to hold exactly, wherever that would matter.
"""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from mlgo.gemm.expression import parse
from mlgo.trees.code.common import RESERVED_IN_C

_LOCALS = re.compile(r"f[mnkb]|runs_\d+|otherwise|cheapest|least|costs?|down|across|tiles|i")
_SYMBOLS: dict[type[ast.AST], str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.And: "&&", ast.Or: "||"},
    **{ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^"},
    **{ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="},
}

# Python's meanings. It rounds a quotient down, where C rounds towards zero.
_HELPERS = {
    "mod": "long long mlgo_mod(long long a, long long b) { return (a % b + b) % b; }",
    "div": "long long mlgo_div(long long a, long long b) { return (a - (a % b + b) % b) / b; }",
    "max": "double mlgo_max(double a, double b) { return b > a ? b : a; }",
    "abs": "double mlgo_abs(double a) { return a < 0 ? -a : a; }",
    "is": """int mlgo_is(const char *word, const char *wanted)
{
    for (; word && *word == *wanted; word++, wanted++) {
        if (!*word) {
            return 1;
        }
    }
    return 0;
}""",
}


class _Term(NamedTuple):
    text: str
    is_double: bool = False
    is_atom: bool = True  # so it needs no brackets

    @property
    def atom(self) -> str:
        return self.text if self.is_atom else f"({self.text})"

    @property
    def double(self) -> str:
        return (
            self.atom
            if self.is_double
            else f"{self.text}.0"
            if self.text.isdigit()
            else f"(double){self.atom}"
        )

    @property
    def whole(self) -> str:
        return f"(long long){self.atom}" if self.is_double else self.atom


def c_expression(expression: str) -> str:
    return _term(parse(expression)).text


def c_name(key: str) -> str:
    """The parameter for a key. No two keys differ only in an underscore."""
    return f"{key}_" if RESERVED_IN_C.fullmatch(key) or _LOCALS.fullmatch(key) else key


def c_helpers(code: str) -> Iterator[str]:
    """The lines of the functions that `code` calls. Several headers may define them."""
    for name, helper in _HELPERS.items():
        if f"mlgo_{name}(" in code:
            guard = f"MLGO_HAS_{name.upper()}"
            yield from ("", f"#ifndef {guard}", f"#define {guard}", f"static inline {helper}", "#endif")


def c_string(text: str) -> str:
    """A literal that holds UTF-8 in plain ASCII, and is safe in a // comment too. `??` starts a trigraph."""
    content = text.encode(errors="surrogatepass").decode("latin-1")
    escaped = re.sub(r'["\\?]', r"\\\g<0>", content)
    return '"' + re.sub(r"[^ -~]", lambda byte: f"\\{ord(byte[0]):03o}", escaped) + '"'


def _term(node: ast.expr) -> _Term:
    match node:
        case ast.Name(key):
            return _Term(c_name(key))
        case ast.Constant(float(number)):
            return _Term(repr(number), is_double=True)
        case ast.Constant(int(number)):
            return _Term(str(int(number)))
        case ast.UnaryOp(ast.Not(), operand):
            return _Term(f"!{_term(operand).atom}")
        case ast.UnaryOp(_, operand):
            negated = _term(operand)
            return _Term(f"-{negated.atom}", negated.is_double, is_atom=False)
        case ast.BoolOp(op, parts):
            texts = (_term(x).atom if isinstance(x, ast.BoolOp) else _term(x).text for x in parts)
            return _Term(f" {_SYMBOLS[type(op)]} ".join(texts), is_atom=False)
        case ast.Compare(left, [comparison], [right]):
            return _comparison(left, _SYMBOLS[type(comparison)], right)
        case ast.BinOp(left, operator, right):
            return _arithmetic(_term(left), operator, _term(right))
        case ast.Call(ast.Name("bool"), [argument]):
            return _Term(f"{_term(argument).atom} != 0", is_atom=False)
        case ast.Call(ast.Name(function), arguments):
            return _Term(f"mlgo_{function}({', '.join(_term(x).double for x in arguments)})", is_double=True)
    raise AssertionError(f"{ast.unparse(node)} is not in the subset")


def _comparison(left: ast.expr, symbol: str, right: ast.expr) -> _Term:
    match left, right:
        case _, ast.Constant(str(word)):
            return _Term(f"{'!' if symbol == '!=' else ''}mlgo_is({_term(left).text}, {c_string(word)})")
        case ast.BinOp(dividend, ast.Mod(), divisor), ast.Constant(0) if symbol in ("==", "!="):
            return _Term(f"{_term(dividend).whole} % {_term(divisor).whole} {symbol} 0", is_atom=False)
    first, second = _term(left), _term(right)
    if first.is_double or second.is_double:
        return _Term(f"{first.double} {symbol} {second.double}", is_atom=False)
    return _Term(f"{first.atom} {symbol} {second.atom}", is_atom=False)


def _arithmetic(left: _Term, operator: ast.operator, right: _Term) -> _Term:
    if isinstance(operator, ast.Mod | ast.FloorDiv):
        return _Term(f"mlgo_{'mod' if isinstance(operator, ast.Mod) else 'div'}({left.whole}, {right.whole})")
    symbol = _SYMBOLS[type(operator)]
    if symbol in "*/" or (symbol in "+-" and (left.is_double or right.is_double)):
        return _Term(f"{left.double} {symbol} {right.double}", is_double=True, is_atom=False)
    return _Term(f"{left.whole} {symbol} {right.whole}", is_atom=False)
