"""Expressions of a problem's keys: the conditions of guards, and the features of trees.

An expression is Python text, from a subset that C can follow exactly: arithmetic on whole numbers,
comparisons, `and`, `or` and `not`, and equality for words. Text from a file passes `require_expression`
before it is evaluated or exported, so it can do nothing else.
"""

import ast
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any

from mlgo.gemm.keys import KeyKind, Keys, Shape

ALWAYS, NEVER = "True", "False"
MAX_LENGTH = 20_000  # characters
EXACT = 9 * 10**15  # a double holds every whole number up to this

_MAX_DEPTH = 100
_FUNCTIONS = {"abs": abs, "bool": bool, "max": max}
_ARITY = {"abs": 1, "bool": 1, "max": 2}
_ARITHMETIC = ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.BitAnd, ast.BitOr, ast.BitXor
_COMPARISONS = ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE
_OPPOSITES = {ast.Eq: ast.NotEq, ast.Lt: ast.GtE, ast.Gt: ast.LtE, ast.NotEq: ast.Eq, ast.GtE: ast.Lt}
_OPPOSITES |= {ast.LtE: ast.Gt}


def evaluate(expression: str, values: Mapping[str, Any]) -> Any:
    return eval(_compiled(expression), {"__builtins__": _FUNCTIONS}, values)


def holds(condition: str, values: Mapping[str, Any]) -> bool:
    try:
        return condition == ALWAYS or bool(evaluate(condition, values))
    except ZeroDivisionError:
        return False


def all_of(conditions: Iterable[str]) -> str:
    parts = dict.fromkeys(part for condition in conditions for part in conjuncts(condition))
    if NEVER in parts:
        return NEVER
    if len(parts) == 1:
        return next(iter(parts))
    return " and ".join(f"({part})" if _is(ast.Or, parse(part)) else part for part in parts) or ALWAYS


def any_of(conditions: Iterable[str]) -> str:
    parts = [condition for condition in dict.fromkeys(conditions) if condition != NEVER]
    return ALWAYS if ALWAYS in parts else " or ".join(parts) or NEVER


def conjuncts(condition: str) -> list[str]:
    """The conditions that must all hold for this one to."""
    if condition == ALWAYS:
        return []
    node = parse(condition)
    return [ast.unparse(part) for part in node.values] if _is(ast.And, node) else [condition]  # type: ignore[attr-defined]


def negation(condition: str) -> str:
    match node := parse(condition):
        case ast.Compare(left, [op], right):
            return ast.unparse(ast.Compare(left, [_OPPOSITES[type(op)]()], right))
        case ast.UnaryOp(ast.Not(), operand):
            return ast.unparse(operand)
    return ast.unparse(ast.UnaryOp(ast.Not(), node))


def equality(name: str, value: object) -> str:
    """The condition that a key has this value."""
    if isinstance(value, bool):
        return name if value else f"not {name}"
    return f"{name} == {value!r}"


def familiarity(keys: Keys, shapes: Iterable[Shape]) -> str:
    """The condition that each flag and word has a value that it has in one of `shapes`."""
    columns = zip(keys.names, keys.kinds, map(set, zip(*shapes, strict=True)), strict=False)
    return all_of(
        any_of(equality(name, value) for value in sorted(seen))
        for name, kind, seen in columns
        if kind is KeyKind.WORD or (kind is KeyKind.FLAG and len(seen) == 1)
    )


@lru_cache(maxsize=4096)
def parse(expression: str) -> ast.expr:
    """The syntax tree, which callers share and must not change."""
    return ast.parse(expression, mode="eval").body


def require_expression(expression: str, keys: Keys) -> None:
    """Raise ValueError unless the text is an expression of these keys, on one line."""
    try:
        is_short = len(expression) <= MAX_LENGTH and expression.isprintable()
        is_allowed = is_short and _is_allowed(parse(expression), keys, _MAX_DEPTH)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        is_allowed = False
    if not is_allowed:
        raise ValueError(f"{expression!r:.60} is not an expression of {keys}")


@lru_cache(maxsize=4096)
def _compiled(expression: str) -> CodeType:
    return compile(expression, "", "eval")


def _is(operator: type[ast.boolop], node: ast.expr) -> bool:
    return isinstance(node, ast.BoolOp) and isinstance(node.op, operator)


def _is_allowed(node: ast.expr, keys: Keys, depth: int) -> bool:
    match node:
        case ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq()], [ast.Constant(str())]):
            return name in keys.of_kind(KeyKind.WORD)
        case ast.Name(name):
            return name in keys.names and name not in keys.of_kind(KeyKind.WORD)
        case ast.Constant(int(number) | float(number)):
            return abs(number) <= (EXACT if isinstance(number, int) else 1e300)
        case ast.BoolOp(_, parts):
            pass
        case ast.UnaryOp(ast.Not() | ast.USub(), operand):
            parts = [operand]
        case ast.BinOp(left, op, right) if isinstance(op, _ARITHMETIC):
            parts = [left, right]
        case ast.Compare(left, [comparison], [right]) if isinstance(comparison, _COMPARISONS):
            parts = [left, right]
        case ast.Call(ast.Name(function), parts, []) if _ARITY.get(function) == len(parts):
            pass
        case _:
            return False
    return depth > 0 and all(_is_allowed(part, keys, depth - 1) for part in parts)
