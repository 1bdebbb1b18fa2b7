"""Trees as lines to read."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

from mlgo.gemm.candidate import ACL_DEFAULT
from mlgo.gemm.config import Strategy, from_leaf
from mlgo.gemm.features import features
from mlgo.gemm.problem import Problem
from mlgo.heuristics.deferring import deferring_leaves
from mlgo.heuristics.entry import Entry
from mlgo.heuristics.forest import CONFIG_KINDS, STRATEGY_KIND
from mlgo.heuristics.outline import outline
from mlgo.heuristics.tree import Leaf, Tree, answer, assemble, leaves, nodes

_MOST_LINES = 200


@dataclass(frozen=True, slots=True)
class Line:
    depth: int
    keyword: str  # if, elif or else; empty for a tree of one leaf
    condition: str
    leaf: Sequence[str]  # a ranking, or a .mlgo file's one answer; empty where a further test follows
    problems: int


@dataclass(frozen=True, slots=True)
class Listing:
    lines: list[Line]
    leaves: int
    omitted: int  # leaves beyond the last line


def listing(
    tree: Tree[Any], problems: Iterable[Problem] = (), label: Callable[[Any], Sequence[str]] = tuple
) -> Listing:
    """Each leaf comes with the number of `problems` that reach it."""
    labels, numbers = [label(leaf.value) for leaf in leaves(tree)], count()
    # Leaves are numbered, so that two with one label are counted apart.
    numbered = assemble(
        Leaf(next(numbers)) if isinstance(n, Leaf) else (n.feature, n.op, n.threshold) for n in nodes(tree)
    )
    reached = Counter(answer(numbered, features(problem)) for problem in problems)
    lines = []
    for line in islice(outline(numbered), _MOST_LINES):
        leaf, through = (labels[line.leaf.value], reached[line.leaf.value]) if line.leaf else ((), 0)
        lines.append(Line(line.depth, line.keyword, line.condition, leaf, through))
    return Listing(lines, len(labels), len(labels) - sum(bool(line.leaf) for line in lines))


def as_written(entry: Entry) -> dict[str, Listing]:
    """The trees of the .mlgo file, by the names that it gives them."""
    if not (entry.forest and entry.forest.strategy):
        return {}
    deferring = deferring_leaves(entry.dtype) if entry.forest.may_defer(entry.dtype) else None

    def strategy_label(strategy: Strategy) -> list[str]:
        return [ACL_DEFAULT if deferring and strategy is deferring.strategy else strategy]

    def config_label(strategy: Strategy, leaf: tuple[int, ...]) -> list[str]:
        defers = deferring and leaf == deferring.configs.get(strategy)
        return [ACL_DEFAULT if defers else str(from_leaf(strategy, leaf))]

    found = {STRATEGY_KIND: listing(entry.forest.strategy, label=strategy_label)}
    for strategy, tree in entry.forest.configs.items():
        found[CONFIG_KINDS[strategy]] = listing(tree, label=partial(config_label, strategy))
    return found
