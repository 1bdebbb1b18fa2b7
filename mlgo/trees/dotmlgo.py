"""Reads and writes DotMLGO, accepting just what ACL accepts. The grammar is in docs/formats.md."""

import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any

from mlgo.errors import FormatError, MlgoError
from mlgo.files import StrPath, read_file
from mlgo.gemm.config import FIELDS, FLAGS, Strategy
from mlgo.gemm.features import FEATURES, float32
from mlgo.gemm.problem import DTYPES
from mlgo.trees.forest import CONFIG_KINDS, STRATEGY_KIND, Forest, Forests
from mlgo.trees.tree import COMPARISONS, MAX_NODES, Condition, Leaf, Tree, assemble, nodes, spell

_INT_MAX = 2**31 - 1
_FLOAT32_MAX = (2 - 2**-23) * 2.0**127
_NUMERIC = frozenset("0123456789.")
_END = ""

# A number, a bracket or a word. A word runs to a comma, a bracket or the line's end: a space does not end it.
# The text's end is a token too, an empty one.
_TOKEN = re.compile(r"[\s,]*+(\d*+\.\d*|\d+|[\[\]]|[^\s,](?:[^,\[\]\n]*[^\s,\[\]])?|\Z)", re.ASCII)

Position = int
"""Where a token starts in the text."""

MAX_TREES = 100
MAX_BYTES = 1 << 28
_STRATEGY_OF_KIND = {kind: strategy for strategy, kind in CONFIG_KINDS.items()}


_ReadNode = tuple[Position, Leaf[Any] | Condition, tuple[int, ...]]  # the last are its children's ids


class Tokens:
    """A cursor over a file's words and numbers, which it cuts and rounds as ACL's tokenizer does.

    Each method takes one token or raises, naming its line and column.
    """

    def __init__(self, text: str, source: str) -> None:
        self._text, self._source = text, source
        self._matches = _TOKEN.finditer(text)  # one at a time, so that nothing past an error is read
        self._value, self.place = _END, 0
        self._line, self._counted_to = 1, 0
        self._advance()

    def line(self, place: Position) -> int:
        """The line of a token, which may not come before the last one asked about."""
        self._line += self._text.count("\n", self._counted_to, place)
        self._counted_to = place
        return self._line

    def error(self, message: str, place: Position) -> FormatError:
        line, column = self._text.count("\n", 0, place) + 1, place - self._text.rfind("\n", 0, place)
        return FormatError(f"{self._source}: line {line}, column {column}: {message}")

    def accept(self, word: str) -> bool:
        if found := self._value == word:
            self._advance()
        return found

    def expect(self, *words: str) -> None:
        for word in words:
            if self._value != word:
                raise self._unexpected(f"'{word}'")
            self._advance()

    def one_of(self, words: Collection[str]) -> str:
        if self._value not in words:
            raise self._unexpected(" or ".join(f"'{word}'" for word in words))
        return self._advance()

    def word(self, what: str) -> str:
        if self._value in (_END, "[", "]") or self._value[0] in _NUMERIC:
            raise self._unexpected(what)
        return self._advance()

    def integer(self, what: str) -> int:
        """A whole number, which saturates as a C++ int does when it is read."""
        digits = self._value
        if not (digits.isdigit() and digits.isascii()):
            raise self._unexpected(f"{what} (a whole number)")
        self._advance()
        return int(digits) if len(digits) < 10 else min(int(digits.lstrip("0")[:11] or 0), _INT_MAX)

    def threshold(self) -> float:
        if self._value[:1] not in _NUMERIC or "." not in self._value:
            raise self._unexpected("a threshold with a dot and no sign or exponent")
        return _nearest_float32("0" + self._advance())

    def end(self) -> None:
        if self._value != _END:
            raise self._unexpected("'<heuristic' or the end of the file")

    def _unexpected(self, wanted: str) -> FormatError:
        found = "the end of the file" if self._value == _END else ascii(self._value[:40])
        return self.error(f"expected {wanted}, found {found}", self.place)

    def _advance(self) -> str:
        """Step to the next token, and return the one left behind."""
        taken, match = self._value, next(self._matches)
        self._value, self.place = match[1], match.start(1)
        return taken


def _nearest_float32(digits: str) -> float:
    wide = min(float(digits), _FLOAT32_MAX)
    narrow = float32(wide)
    other = 2 * wide - narrow
    # If rounding to a double landed halfway between two float32 values, the digits decide.
    if other != narrow and float32(other) == other and Decimal(digits) != Decimal(wide):
        return max(narrow, other) if Decimal(digits) > Decimal(wide) else min(narrow, other)
    return narrow


class _TableRow:
    """A row of the heuristics table, and its tree once that has been read."""

    def __init__(self, place: Position, key: tuple[str, str], kind: str) -> None:
        self.place, self.key, self.kind = place, key, kind
        self.tree: Tree[Any] | None = None


def read_forests(path: StrPath) -> Forests:
    return parse(read_file(path, limit=MAX_BYTES), str(path))


def parse(content: bytes, source: str) -> Forests:
    tokens = Tokens(content.decode(errors="surrogateescape"), source)
    _header(tokens)
    rows = _table(tokens)
    while tokens.accept("<heuristic"):
        _tree(tokens, rows)
    tokens.end()

    trees: dict[tuple[str, str], dict[str, Tree[Any]]] = {}
    for number, row in rows.items():
        if row.tree is None:
            raise tokens.error(f"row {number} of the table has no tree", row.place)
        trees.setdefault(row.key, {})[row.kind] = row.tree
    return {
        key: Forest(kinds.pop(STRATEGY_KIND, None), {_STRATEGY_OF_KIND[k]: t for k, t in kinds.items()})
        for key, kinds in trees.items()
    }


def _header(tokens: Tokens) -> None:
    tokens.expect("<header>", "gemm-version", "[")
    for _ in range(3):
        tokens.integer("a version")
    tokens.expect("]", "ip-type")
    tokens.one_of(("gpu", "cpu"))
    tokens.expect("</header>")


def _table(tokens: Tokens) -> dict[int, _TableRow]:
    rows: dict[int, _TableRow] = {}
    tokens.expect("<heuristics-table>")
    while not tokens.accept("</heuristics-table>"):
        place, number = tokens.place, tokens.integer("a tree's id")
        ip = tokens.word("an ip that does not start with a digit")
        tokens.integer("a count of cores")
        dtype = tokens.one_of(DTYPES)
        tokens.one_of(("best-performance", "best-memory-usage"))
        tokens.one_of(("static", "dynamic"))
        kind = tokens.one_of((STRATEGY_KIND, *_STRATEGY_OF_KIND))
        tokens.expect("[")
        while not tokens.accept("]"):
            tokens.word("a variable's name or ']'")
        if len(rows) == MAX_TREES:
            raise tokens.error(f"a file holds at most {MAX_TREES} trees", place)
        if number in rows:
            raise tokens.error(f"tree id {number} is used twice", place)
        if any((row.key, row.kind) == ((ip, dtype), kind) for row in rows.values()):
            raise tokens.error(f"a second {kind} tree for {ip!a} and {dtype}", place)
        rows[number] = _TableRow(place, (ip, dtype), kind)
    return rows


def _tree(tokens: Tokens, rows: dict[int, _TableRow]) -> None:
    start, number = tokens.place, tokens.integer("a tree's id")
    if number not in rows:
        raise tokens.error(f"tree {number} has no row in the table", start)
    row = rows[number]
    nodes: dict[int, _ReadNode] = {}
    tokens.expect(">")
    while True:
        place = tokens.place
        if (tag := tokens.one_of(("b", "l", "</heuristic>"))) == "</heuristic>":
            break
        node = tokens.integer("a node's id")
        if node in nodes:
            raise tokens.error(f"node id {node} is used twice", place)
        if len(nodes) == MAX_NODES or row.tree:
            limit = "is already complete" if row.tree else f"has more than {MAX_NODES:,} nodes"
            raise tokens.error(f"tree {number} {limit}", place)
        if tag == "l":
            nodes[node] = place, Leaf(_leaf(tokens, row.kind), tokens.line(place)), ()
        else:
            condition = _condition(tokens)
            children = tokens.integer("a child's id"), tokens.integer("a child's id")
            nodes[node] = place, condition, children
    row.tree = row.tree or _link(tokens, nodes, start)


def _condition(tokens: Tokens) -> Condition:
    tokens.expect("var")
    place, feature = tokens.place, tokens.word("a feature")
    if not feature.isascii() or feature.lower() not in FEATURES:
        raise tokens.error(f"unknown feature {feature[:40]!a}: use one of {', '.join(FEATURES)}", place)
    op = tokens.one_of(COMPARISONS)
    tokens.expect("num")
    return feature.lower(), op, tokens.threshold()


def _leaf(tokens: Tokens, kind: str) -> Strategy | tuple[int, ...]:
    tokens.expect(kind)
    if kind == STRATEGY_KIND:
        return Strategy(tokens.one_of(CONFIG_KINDS))
    tokens.expect("[")
    values = {name: tokens.integer(name) for name in FIELDS[_STRATEGY_OF_KIND[kind]]}
    tokens.expect("]")
    return tuple(min(value, 1) if name in FLAGS else value for name, value in values.items())


def _link(tokens: Tokens, nodes: dict[int, _ReadNode], start: Position) -> Tree[Any]:
    """The tree rooted at node 0, which must reach every node exactly once."""
    unseen, preorder, stack = dict(nodes), [], [(0, start)]
    while stack:
        number, parent = stack.pop()
        if number not in unseen:
            fault = "is reached twice" if number in nodes else "does not exist"
            raise tokens.error(f"node {number} {fault}", parent)
        place, content, children = unseen.pop(number)
        preorder.append(content)
        stack += ((child, place) for child in reversed(children))
    for number, (place, *_) in unseen.items():
        raise tokens.error(f"node {number} cannot be reached from node 0", place)
    return assemble(preorder)


def require_ip(ip: str) -> None:
    """Raise unless `ip` stays one word in a file."""
    if not re.fullmatch(r"[A-Za-z][\w.+-]*", ip, re.ASCII):
        raise MlgoError(
            f"{ip!r} cannot be an ip: it must start with a letter, and hold only letters, digits and . _ + -"
        )


def render(forests: Forests) -> str:
    rows: list[str] = []
    trees: list[str] = []
    for (ip, dtype), forest in forests.items():
        require_ip(ip)
        configs = {kind: forest.configs.get(strategy) for strategy, kind in CONFIG_KINDS.items()}
        for kind, tree in {STRATEGY_KIND: forest.strategy, **configs}.items():
            if tree is not None:
                trees += f"<heuristic, {len(rows)}>", *_lines(tree, kind), "</heuristic>"
                # ACL ignores the core count, the priority, the behaviour and the variables.
                rows.append(f"{len(rows)}, {ip}, 1, {dtype}, best-performance, static, {kind}, [m, n, k, b]")
    if len(rows) > MAX_TREES:
        raise MlgoError(f"these models make {len(rows)} trees, but ACL loads at most {MAX_TREES} from a file")
    header = "<header>", "gemm-version, [1, 2, 1]", "ip-type, gpu", "</header>"
    text = "\n".join((*header, "<heuristics-table>", *rows, "</heuristics-table>", *trees, ""))
    if len(text) > MAX_BYTES:
        raise MlgoError(f"these models pass the limit of {MAX_BYTES >> 20} MiB for a file: export fewer")
    return text


def _lines(tree: Tree[Any], kind: str) -> Iterator[str]:
    preorder = list(nodes(tree))
    ends = list(range(1, len(preorder) + 1))  # the id after each node's subtree
    for number in reversed(range(len(preorder))):
        if not isinstance(preorder[number], Leaf):
            ends[number] = ends[ends[number + 1]]
    for number, node in enumerate(preorder):
        if isinstance(node, Leaf):
            yield f"l, {number}, {kind}, {node.value if kind == STRATEGY_KIND else list(node.value)}"
        else:
            condition = f"var, {node.feature}, {node.op}, num, {spell(node.threshold)}"
            yield f"b, {number}, {condition}, {number + 1}, {ends[number + 1]}"
