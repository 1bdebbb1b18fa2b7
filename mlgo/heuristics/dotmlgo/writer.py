"""Writes DotMLGO."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from mlgo.errors import MlgoError
from mlgo.gemm.features import float32
from mlgo.heuristics.dotmlgo.reader import MAX_TREES
from mlgo.heuristics.forest import CONFIG_KINDS, STRATEGY_KIND, Forests
from mlgo.heuristics.tree import Leaf, Tree, nodes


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
    return "\n".join((*header, "<heuristics-table>", *rows, "</heuristics-table>", *trees, ""))


def spell(threshold: float) -> str:
    """The fewest digits that read back as this float32, with a dot and no exponent."""
    shortest = next(t for n in range(1, 18) if float32(float(t := f"{threshold:.{n}g}")) == threshold)
    digits = f"{Decimal(shortest):f}"
    return digits if "." in digits else digits + ".0"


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
