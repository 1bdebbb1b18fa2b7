"""Surgery on trees, to project one over all configs onto DotMLGO's strategy tree and config trees."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from mlgo.gemm.config import Config, Strategy
from mlgo.gemm.features import FEATURES, features
from mlgo.gemm.problem import Problem
from mlgo.heuristics.tree import Branch, Leaf, Tree, leaves

T = TypeVar("T")
U = TypeVar("U")


def relabel(tree: Tree[T], label: Callable[[T], U]) -> Tree[U]:
    """The same tree with other leaves, less the branches that no longer matter."""
    if isinstance(tree, Leaf):
        return Leaf(label(tree.value))
    yes, no = relabel(tree.yes, label), relabel(tree.no, label)
    return yes if yes == no else Branch(tree.feature, tree.op, tree.threshold, yes, no)


def graft(
    tree: Tree[Config], strategy: Strategy, fallback_tree: Tree[Config], problems: Sequence[Problem]
) -> Tree[Config]:
    """`tree`, with `fallback_tree` wherever it chooses another strategy than `strategy`."""
    if all(leaf.value.strategy is not strategy for leaf in leaves(tree)):
        return _restrict(fallback_tree, problems)
    if isinstance(tree, Leaf):
        return tree
    yes, no = divide(tree, problems)
    return replace(
        tree,
        yes=graft(tree.yes, strategy, fallback_tree, yes),
        no=graft(tree.no, strategy, fallback_tree, no),
    )


def _restrict(tree: Tree[T], problems: Sequence[Problem]) -> Tree[T]:
    """`tree`, less the sides that none of `problems` reaches."""
    if isinstance(tree, Leaf):
        return tree
    yes, no = divide(tree, problems)
    if yes and no:
        return replace(tree, yes=_restrict(tree.yes, yes), no=_restrict(tree.no, no))
    return _restrict(tree.yes if yes else tree.no, problems)


def divide(branch: Branch[T], problems: Iterable[Problem]) -> tuple[list[Problem], list[Problem]]:
    """Those that go each way at a `<=` branch."""
    column = FEATURES.index(branch.feature)
    sides: dict[bool, list[Problem]] = {True: [], False: []}
    for problem in problems:
        sides[features(problem)[column] <= branch.threshold].append(problem)
    return sides[True], sides[False]
