"""Fits a tree with one candidate to a leaf: complete the table, and distil a tree from it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mlgo.errors import MlgoError
from mlgo.gemm.features import FEATURES
from mlgo.heuristics.tree import Leaf, Tree, leaves
from mlgo.learn.completion import complete
from mlgo.learn.deferring import LEAST_WIN, proven_only, wary, wins_over
from mlgo.learn.geometry import Array, feature_matrix
from mlgo.learn.tree.distil import distil
from mlgo.learn.tree.evidence import defer_to_default
from mlgo.learn.tree.fence import fence
from mlgo.learn.tree.pins import can_be_pinned, room_for_pins


@dataclass(frozen=True, slots=True)
class TimeMatrix:
    """A table of one data type, with a row for each distinct shape and a column for each candidate."""

    shapes: Array
    times: Array  # NaN where a cell was not measured, and infinite where it failed
    weights: Array
    errors: Array  # the standard error of each time's logarithm
    default: int | None = None  # the column that is every row's baseline, if one is
    defers: bool = False  # the default is ACL's own choice

    @property
    def avoidable(self) -> Array:
        """The cells that failed, in rows where not all did."""
        failed = np.isinf(self.times)
        return failed & ~failed.all(axis=1, keepdims=True)

    @property
    def noise(self) -> float:
        """The typical error of a row's best time. Close calls are finalists, and so are timed best."""
        best = np.nan_to_num(self.times, nan=np.inf).argmin(axis=1)
        return float(np.median(self.errors[np.arange(len(best)), best]))

    def rows(self, rows: Array) -> Self:
        arrays = self.shapes, self.times, self.weights, self.errors
        shapes, times, weights, errors = (array[rows] for array in arrays)
        return type(self)(shapes, times, weights, errors, self.default, self.defers)

    def columns(self, columns: list[int]) -> Self:
        default = columns.index(self.default) if self.default in columns else None
        return replace(self, times=self.times[:, columns], errors=self.errors[:, columns], default=default)

    def only(self, columns: list[int]) -> Self:
        """These columns, on the rows where one of them was tried."""
        return self.columns(columns).rows(np.flatnonzero(~np.isnan(self.times[:, columns]).all(axis=1)))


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


def choices(tree: Tree[int], shapes: Array) -> Array:
    """The answer of a tree of `<=` branches for each shape."""
    features, chosen = feature_matrix(shapes), np.zeros(len(shapes), dtype=int)
    stack = [(tree, np.arange(len(shapes)))]
    while stack:
        node, rows = stack.pop()
        if isinstance(node, Leaf):
            chosen[rows] = node.value
        else:
            yes = features[rows, FEATURES.index(node.feature)] <= node.threshold
            stack += (node.yes, rows[yes]), (node.no, rows[~yes])
    return chosen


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


def proven_pins(matrix: TimeMatrix, chosen: Array, pins: dict[int, int]) -> dict[int, int]:
    """So that each measured problem has a proven win, or the default. Those that undo a choice come first."""
    assert matrix.default is not None
    answers = chosen.copy()
    answers[list(pins)] = list(pins.values())
    answers = proven_only(answers, matrix.times, matrix.errors, matrix.default)
    changed = np.flatnonzero((answers != chosen) & can_be_pinned(matrix.shapes)).tolist()
    return {row: int(answers[row]) for row in sorted(changed, key=lambda row: answers[row] != matrix.default)}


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
    if isinstance(tree, Leaf):
        totals = costs.sum(axis=0)
        return Leaf(int(totals.argmin())) if totals[tree.value] == np.inf > totals.min() else tree
    yes = features[:, FEATURES.index(tree.feature)] <= tree.threshold
    return replace(
        tree,
        yes=_avoiding(tree.yes, features[yes], costs[yes]),
        no=_avoiding(tree.no, features[~yes], costs[~yes]),
    )
