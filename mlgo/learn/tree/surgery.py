"""Walks and rebuilds trees of `<=` branches. `features` has a row for each shape."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from mlgo.gemm.features import FEATURES, features
from mlgo.gemm.problem import Problem
from mlgo.heuristics.tree import Branch, Leaf, Tree
from mlgo.learn.geometry import Array, feature_matrix

T = TypeVar("T")
U = TypeVar("U")


def goes_yes(branch: Branch[Any], features: Array) -> Array:
    return features[:, FEATURES.index(branch.feature)] <= branch.threshold


def divide(branch: Branch[T], problems: Iterable[Problem]) -> tuple[list[Problem], list[Problem]]:
    """Those that go each way."""
    column = FEATURES.index(branch.feature)
    sides: dict[bool, list[Problem]] = {True: [], False: []}
    for problem in problems:
        sides[features(problem)[column] <= branch.threshold].append(problem)
    return sides[True], sides[False]


def choices(tree: Tree[int], shapes: Array) -> Array:
    """The tree's answer for each shape."""
    features, chosen = feature_matrix(shapes), np.zeros(len(shapes), dtype=int)
    stack = [(tree, np.arange(len(shapes)))]
    while stack:
        node, rows = stack.pop()
        if isinstance(node, Leaf):
            chosen[rows] = node.value
        else:
            yes = goes_yes(node, features[rows])
            stack += (node.yes, rows[yes]), (node.no, rows[~yes])
    return chosen


def with_sides(branch: Branch[Any], yes: Tree[T], no: Tree[T]) -> Tree[T]:
    """The same question over other sides, or just one of them if they agree."""
    return yes if yes == no else Branch(branch.feature, branch.op, branch.threshold, yes, no)


def relabel(tree: Tree[T], label: Callable[[T], U]) -> Tree[U]:
    """The same tree with other leaves, less the branches that no longer matter."""
    if isinstance(tree, Leaf):
        return Leaf(label(tree.value))
    return with_sides(tree, relabel(tree.yes, label), relabel(tree.no, label))


def replace_leaves(tree: Tree[T], features: Array, subtree: Callable[[T, Array], Tree[U]]) -> Tree[U]:
    """`subtree` is given each leaf's value, and the numbers of the rows that reach the leaf."""

    def replaced(node: Tree[T], rows: Array) -> Tree[U]:
        if isinstance(node, Leaf):
            return subtree(node.value, rows)
        yes = goes_yes(node, features[rows])
        return with_sides(node, replaced(node.yes, rows[yes]), replaced(node.no, rows[~yes]))

    return replaced(tree, np.arange(len(features)))


def reached(tree: Tree[T], features: Array) -> Tree[T]:
    """`tree`, less the sides that no row reaches. With no rows, it stays whole."""
    if isinstance(tree, Leaf) or not len(features):
        return tree
    yes = goes_yes(tree, features)
    if yes.all() or not yes.any():
        return reached(tree.yes if yes.all() else tree.no, features)
    sides = reached(tree.yes, features[yes]), reached(tree.no, features[~yes])
    return Branch(tree.feature, tree.op, tree.threshold, *sides)
