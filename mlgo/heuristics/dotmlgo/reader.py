"""Reads DotMLGO, accepting just what ACL accepts. The grammar is in docs/formats.md."""

from typing import Any

from mlgo.gemm.config import FIELDS, FLAGS, Strategy
from mlgo.gemm.features import FEATURES
from mlgo.gemm.problem import DTYPES
from mlgo.heuristics.dotmlgo.tokens import Position, Tokens
from mlgo.heuristics.forest import CONFIG_KINDS, STRATEGY_KIND, Forest, Forests
from mlgo.heuristics.tree import COMPARISONS, MAX_NODES, Condition, Leaf, Tree, assemble

MAX_TREES = 100
MAX_BYTES = 1 << 28
_STRATEGY_OF_KIND = {kind: strategy for strategy, kind in CONFIG_KINDS.items()}


_ReadNode = tuple[Position, Leaf[Any] | Condition, tuple[int, ...]]  # the last are its children's ids


class _TableRow:
    """A row of the heuristics table, and what has been read of its tree."""

    def __init__(self, place: Position, key: tuple[str, str], kind: str) -> None:
        self.place, self.key, self.kind = place, key, kind
        self.nodes: dict[int, _ReadNode] = {}
        self.tree: Tree[Any] | None = None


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
    tokens.expect(">")
    while True:
        place = tokens.place
        if (tag := tokens.one_of(("b", "l", "</heuristic>"))) == "</heuristic>":
            break
        node = tokens.integer("a node's id")
        if node in row.nodes:
            raise tokens.error(f"node id {node} is used twice", place)
        if len(row.nodes) == MAX_NODES or row.tree:
            limit = "is already complete" if row.tree else f"has more than {MAX_NODES:,} nodes"
            raise tokens.error(f"tree {number} {limit}", place)
        if tag == "l":
            row.nodes[node] = place, Leaf(_leaf(tokens, row.kind), place[0]), ()
        else:
            condition = _condition(tokens)
            children = tokens.integer("a child's id"), tokens.integer("a child's id")
            row.nodes[node] = place, condition, children
    row.tree = row.tree or _link(tokens, row.nodes, start)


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
