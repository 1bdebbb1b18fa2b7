"""Fits a tree with one candidate to a leaf: complete the table, and distil a tree from it."""

import numpy as np

from mlgo.errors import MlgoError
from mlgo.heuristics.tree import Leaf, Tree, leaves
from mlgo.learn.completion import complete
from mlgo.learn.deferring import LEAST_WIN, wary, wins_over
from mlgo.learn.geometry import Array, feature_matrix
from mlgo.learn.time_matrix import TimeMatrix
from mlgo.learn.tree.distil import distil
from mlgo.learn.tree.evidence import defer_to_default
from mlgo.learn.tree.fence import fence
from mlgo.learn.tree.pins import room_for_pins
from mlgo.learn.tree.surgery import choices, replace_leaves


def fit_tree(matrix: TimeMatrix, max_leaves: int | None, seed: int) -> Tree[int]:
    """A failure counts against a candidate in its region, and is left to a pin where there is room."""
    regret = complete(matrix.shapes, matrix.times)
    if matrix.defers:
        return _deferring_tree(matrix, regret, max_leaves, seed)
    tree = distil(matrix.shapes, regret, matrix.weights, matrix.noise, max_leaves, seed)
    if matrix.default is not None:
        tree = defer_to_default(tree, feature_matrix(matrix.shapes), regret, matrix.errors, matrix.default)
    if max_leaves is None or not _overflows(tree, matrix, max_leaves):
        return tree
    costs = np.where(matrix.avoidable, np.inf, regret * matrix.weights[:, None])
    return _avoiding(tree, feature_matrix(matrix.shapes), costs)


def _deferring_tree(matrix: TimeMatrix, regret: Array, max_leaves: int | None, seed: int) -> Tree[int]:
    """The fence adds leaves, so under a cap the tree within it shrinks until both fit."""
    assert matrix.default is not None
    default, features = matrix.default, feature_matrix(matrix.shapes)
    won = wins_over(matrix.times, default) > LEAST_WIN
    costs, most = wary(regret, matrix.times, default), max_leaves
    while most != 0:
        inner = distil(matrix.shapes, costs, matrix.weights, matrix.noise, most, seed)
        tree = fence(
            defer_to_default(inner, features, costs, matrix.errors, default), matrix.shapes, won, default
        )
        if max_leaves is None or len(leaves(tree)) <= max_leaves:
            return tree
        most = len(leaves(inner)) // 2
    return Leaf(default)


def too_few_leaves(max_leaves: int) -> MlgoError:
    return MlgoError(
        f"with a cap of {max_leaves} on leaves, a tree would choose a candidate where it failed: "
        "raise --max-leaves"
    )


def _overflows(tree: Tree[int], matrix: TimeMatrix, max_leaves: int) -> bool:
    """Whether the tree's failures need more pins than the cap has room for."""
    failures = matrix.avoidable[np.arange(len(matrix.shapes)), choices(tree, matrix.shapes)]
    return int(failures.sum()) > room_for_pins(max_leaves - len(leaves(tree)))


def _avoiding(tree: Tree[int], features: Array, costs: Array) -> Tree[int]:
    """Gives each leaf whose candidate failed on one of its rows the best that did not, if there is one."""

    def safest(column: int, rows: Array) -> Tree[int]:
        totals = costs[rows].sum(axis=0)
        return Leaf(int(totals.argmin()) if totals[column] == np.inf > totals.min() else column)

    return replace_leaves(tree, features, safest)
