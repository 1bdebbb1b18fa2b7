"""Fits a tree with one candidate to a leaf: completes the table, and distils a tree from it."""

import numpy as np

from mlgo.errors import MlgoError
from mlgo.learn.baseline import loss_penalty
from mlgo.learn.completion import complete
from mlgo.learn.dataset import TimeMatrix
from mlgo.learn.distil import distil
from mlgo.learn.gaussian_process import Array
from mlgo.learn.grow import choices, replace_leaves
from mlgo.learn.pins import room_for_pins
from mlgo.learn.shapes import Shapes
from mlgo.trees.tree import Leaf, Tree, leaves


def fit_tree(matrix: TimeMatrix, max_leaves: int | None, seed: int) -> Tree[int]:
    """Fit a tree of columns. A failure counts against a candidate, and is left to a pin if there is room."""
    regret = complete(matrix.shapes, matrix.times)
    penalty = loss_penalty(regret, matrix)
    tree = distil(matrix.shapes, regret, penalty, matrix.weights, matrix.noise, max_leaves, seed)
    if max_leaves is None or not _needs_too_many_pins(tree, matrix, max_leaves):
        return tree
    costs = np.where(matrix.avoidable, np.inf, regret * matrix.weights[:, None])
    return _avoiding_failures(tree, matrix.shapes, costs)


def too_few_leaves(max_leaves: int) -> MlgoError:
    return MlgoError(
        f"with a cap of {max_leaves} on leaves, a tree would choose a candidate where it failed: "
        "raise --max-leaves"
    )


def _needs_too_many_pins(tree: Tree[int], matrix: TimeMatrix, max_leaves: int) -> bool:
    """Whether the tree's failures need more pins than the cap has room for."""
    failures = matrix.avoidable[np.arange(len(matrix.shapes)), choices(tree, matrix.shapes)]
    return int(failures.sum()) > room_for_pins(max_leaves - len(leaves(tree)))


def _avoiding_failures(tree: Tree[int], shapes: Shapes, costs: Array) -> Tree[int]:
    """Give each leaf whose candidate failed on one of its rows the best that did not, if there is one."""

    def safest(column: int, rows: Array) -> Tree[int]:
        totals = costs[rows].sum(axis=0)
        return Leaf(int(totals.argmin()) if totals[column] == np.inf > totals.min() else column)

    return replace_leaves(tree, shapes, safest)
