"""Fits a tree with one candidate to a leaf: completes the table, and distils a tree from it.

Where the default is ACL's own choice, the file keeps it wherever no win is shown. ACL applies a file to every
GEMM in the process, and its own choice is a good one.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from itertools import pairwise

import numpy as np

from mlgo.errors import MlgoError
from mlgo.gemm.problem import FEATURES, float32
from mlgo.learn.completion import STEPS, complete
from mlgo.learn.dataset import TimeMatrix
from mlgo.learn.distil import distil
from mlgo.learn.gaussian_process import Array, feature_matrix, quantise
from mlgo.learn.grow import between, choices, replace_leaves
from mlgo.learn.pins import beyond_noise, can_be_pinned, defer_to_default, room_for_pins
from mlgo.trees.entry import REACH
from mlgo.trees.scores import FAILURE_REGRET
from mlgo.trees.tree import Branch, Leaf, Tree, leaves

_LEAST_WIN = 0.02  # a smaller one is not worth another kernel to build at start-up
_TOLERATED_LOSS, _LOSS_PENALTY = 0.03, math.log(1.5)

_FEWEST_WINS = 3  # a candidate with fewer is left to pins
# A fence bounds the sizes, and three features that cut off the far corners of their box.
_REACH = {"m": REACH, "n": REACH, "k": REACH, "b": REACH, "r_mk": 4, "r_nk": 4, "workload": 4}
_WIDEST_GAP = 8  # between neighbouring sizes; a wider one gets a fence on either side

_Bounds = dict[str, tuple[float, float]]  # of the shapes that reach a node: above the first, up to the second
_Subtree = Callable[[_Bounds], Tree[int]]
_ANY_SHAPE: _Bounds = {name: (0.99 if name in "mnkb" else 0, math.inf) for name in FEATURES}


def fit_tree(matrix: TimeMatrix, max_leaves: int | None, seed: int) -> Tree[int]:
    """Fit a tree of columns. A failure counts against a candidate, and is left to a pin if there is room."""
    regret = complete(matrix.shapes, matrix.times)
    if matrix.defers:
        return _deferring_tree(matrix, regret, max_leaves, seed)
    tree = distil(matrix.shapes, regret, matrix.weights, matrix.noise, max_leaves, seed)
    if matrix.default is not None:
        tree = defer_to_default(tree, feature_matrix(matrix.shapes), regret, matrix.errors, matrix.default)
    if max_leaves is None or not _needs_too_many_pins(tree, matrix, max_leaves):
        return tree
    costs = np.where(matrix.avoidable, np.inf, regret * matrix.weights[:, None])
    return _avoiding_failures(tree, feature_matrix(matrix.shapes), costs)


def proven_pins(
    matrix: TimeMatrix, chosen: Array, pins: dict[int, int], decided: Collection[int]
) -> dict[int, int]:
    """Pins that give each measured problem a proven win, or else the default. The defaults come first.

    On the rows that heats have `decided`, the answer needs no further proof.
    """
    assert matrix.default is not None
    answers = chosen.copy()
    answers[list(pins)] = list(pins.values())
    answers = _proven_only(answers, matrix.times, matrix.errors, matrix.default, list(decided))
    changed = np.flatnonzero((answers != chosen) & can_be_pinned(matrix.shapes)).tolist()
    return {row: int(answers[row]) for row in sorted(changed, key=lambda row: answers[row] != matrix.default)}


def penalise_losses(regret: Array, times: Array, default: int) -> Array:
    """Treat an unmeasured cell as no better than the default, and add a penalty to each loss against it.

    A user minds a loss against no file more than a gain that was missed.
    """
    own = regret[:, [default]]
    regret = np.where(np.isnan(times), np.maximum(regret, own), regret)
    loses = regret > own + _TOLERATED_LOSS
    return regret + loses * quantise(np.array(_LOSS_PENALTY), STEPS)


def too_few_leaves(max_leaves: int) -> MlgoError:
    return MlgoError(
        f"with a cap of {max_leaves} on leaves, a tree would choose a candidate where it failed: "
        "raise --max-leaves"
    )


def _needs_too_many_pins(tree: Tree[int], matrix: TimeMatrix, max_leaves: int) -> bool:
    """Whether the tree's failures need more pins than the cap has room for."""
    failures = matrix.avoidable[np.arange(len(matrix.shapes)), choices(tree, matrix.shapes)]
    return int(failures.sum()) > room_for_pins(max_leaves - len(leaves(tree)))


def _avoiding_failures(tree: Tree[int], features: Array, costs: Array) -> Tree[int]:
    """Give each leaf whose candidate failed on one of its rows the best that did not, if there is one."""

    def safest(column: int, rows: Array) -> Tree[int]:
        totals = costs[rows].sum(axis=0)
        return Leaf(int(totals.argmin()) if totals[column] == np.inf > totals.min() else column)

    return replace_leaves(tree, features, safest)


def _deferring_tree(matrix: TimeMatrix, regret: Array, max_leaves: int | None, seed: int) -> Tree[int]:
    """A fenced tree, for a default that is ACL's own. Under a cap, it shrinks until the fence fits too."""
    assert matrix.default is not None
    default, features = matrix.default, feature_matrix(matrix.shapes)
    won = _wins_over(matrix.times, default) > _LEAST_WIN
    costs, most = penalise_losses(regret, matrix.times, default), max_leaves
    while most != 0:
        inner = distil(matrix.shapes, costs, matrix.weights, matrix.noise, most, seed)
        tree = _fence(
            defer_to_default(inner, features, costs, matrix.errors, default), matrix.shapes, won, default
        )
        if max_leaves is None or len(leaves(tree)) <= max_leaves:
            return tree
        most = len(leaves(inner)) // 2
    return Leaf(default)


def _wins_over(times: Array, default: int) -> Array:
    """log(the default's time ÷ each time). NaN unless both were tried, and large where just one failed."""
    with np.errstate(invalid="ignore", divide="ignore"):
        wins = np.log(times[:, [default]] / times)
    return quantise(np.clip(wins, -FAILURE_REGRET, FAILURE_REGRET), 1 << 20)


def _proven_only(answers: Array, times: Array, errors: Array, default: int, decided: list[int]) -> Array:
    """Each row's answer if it beat the default there beyond the noise, else its best if that did."""
    rows, wins = np.arange(len(times)), np.nan_to_num(_wins_over(times, default), nan=-np.inf)

    def is_proven(columns: Array) -> Array:
        own_errors = errors[rows, columns]
        rivals = (np.isfinite(times) & (errors <= own_errors[:, None])).sum(axis=1) - 1
        win = wins[rows, columns]
        real = beyond_noise(win, np.hypot(own_errors, errors[:, default]), np.maximum(rivals, 1))
        real[decided] = True
        return real & (win > _LEAST_WIN)

    best = wins.argmax(axis=1)
    best[decided] = answers[decided]
    return np.where(is_proven(answers), answers, np.where(is_proven(best), best, default))


def _fence(tree: Tree[int], shapes: Array, won: Array, default: int) -> Tree[int]:
    """Keep each of a tree's answers near the shapes on which it won, and give the default elsewhere.

    `won` says which candidates beat the default on which of `shapes`.
    """
    features, outside = feature_matrix(shapes), Leaf(default)

    def fenced(node: Tree[int], bounds: _Bounds) -> Tree[int]:
        if isinstance(node, Branch):
            sides = (lambda within: fenced(node.yes, within)), (lambda within: fenced(node.no, within))
            return _branch(node.feature, node.threshold, *sides, bounds)
        wins = features[won[:, node.value]]
        return _fence_leaf(wins, node, outside, bounds) if len(wins) >= _FEWEST_WINS else outside

    # One box around everything comes first, so that the leaves need not each repeat it.
    return _boxed(_box(features), lambda within: fenced(tree, within), outside, _ANY_SHAPE)


def _fence_leaf(points: Array, leaf: Leaf[int], outside: Leaf[int], bounds: _Bounds) -> Tree[int]:
    for column, name in enumerate("mnkb"):
        sizes = np.sort(points[:, column]).tolist()
        for low, high in pairwise(sizes):
            if high > _WIDEST_GAP * low:
                below = points[:, column] <= low
                yes, no = (partial(_fence_leaf, points[side], leaf, outside) for side in (below, ~below))
                return _branch(name, between(low, high), yes, no, bounds)
    return _boxed(_box(points), lambda _: leaf, outside, bounds)


def _box(points: Array) -> list[tuple[str, float, float]]:
    columns = ((name, reach, points[:, FEATURES.index(name)]) for name, reach in _REACH.items())
    return [(name, _two_digits(x.min() / reach), _two_digits(x.max() * reach)) for name, reach, x in columns]


def _boxed(
    box: list[tuple[str, float, float]], inside: _Subtree, outside: Leaf[int], bounds: _Bounds
) -> Tree[int]:
    if not box:
        return inside(bounds)
    (name, low, high), rest = box[0], partial(_boxed, box[1:], inside, outside)
    return _branch(
        name, low, lambda _: outside, partial(_branch, name, high, rest, lambda _: outside), bounds
    )


def _branch(name: str, threshold: float, yes: _Subtree, no: _Subtree, bounds: _Bounds) -> Tree[int]:
    """A branch, or just one side where `bounds` already settle the question or both sides agree."""
    low, high = bounds[name]
    if not low < threshold < high:
        return yes(bounds) if high <= threshold else no(bounds)
    first, second = yes(bounds | {name: (low, threshold)}), no(bounds | {name: (threshold, high)})
    return first if first == second else Branch(name, "<=", threshold, first, second)


def _two_digits(threshold: float) -> float:
    return float32(float(f"{threshold:.2g}"))
