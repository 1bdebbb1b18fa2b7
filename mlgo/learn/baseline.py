"""The one rule for a bench with a baseline: a leaf leaves the baseline only where it is unlikely to lose.

A user minds a loss against no file more than a gain that was missed. So a loss costs more than its time, a
leaf must show a win beyond the noise, and a fence keeps it near the shapes on which it won.
"""

import math
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import pairwise
from typing import TypeAlias, TypeVar

import numpy as np

from mlgo.gemm.features import features, float32, indicated
from mlgo.gemm.keys import GEMM, Keys
from mlgo.gemm.problem import Problem
from mlgo.learn.completion import STEPS
from mlgo.learn.dataset import TimeMatrix
from mlgo.learn.gaussian_process import Array, quantise
from mlgo.learn.grow import between, replace_leaves
from mlgo.learn.shapes import Shapes
from mlgo.trees.entry import REACH
from mlgo.trees.scores import FAILURE_REGRET
from mlgo.trees.tree import Branch, Leaf, Tree

T = TypeVar("T")

LEAST_WIN = 0.02  # a smaller one is not worth another kernel to build at start-up

# A loss of 1 % costs as much as a missed gain of 19 %, and one of 15 % or more as a missed doubling.
_PENALTY, _SLIGHT_LOSS, _LARGE_LOSS = 0.25, 0.01, 0.15
_LEAF_ERRORS = 2.5  # standard errors by which a leaf must win; over 2, as it is the best of many

_FEWEST_WINS = 3  # a candidate with fewer is left to pins
_LEAST_CUT = 1.5  # a leaf gets no fence that would move one of its bounds by a smaller factor

_Bounds: TypeAlias = dict[str, tuple[float, float]]  # of a feature: above the first, up to the second
_Subtree: TypeAlias = Callable[[_Bounds], Tree[T]]
_UNBOUNDED = -math.inf, math.inf


def wins_over_baseline(matrix: TimeMatrix) -> Array:
    """log(the baseline's time ÷ each time). NaN unless both were tried, and large where just one failed."""
    if matrix.baseline_times is None:
        return np.full(matrix.times.shape, np.nan)
    with np.errstate(invalid="ignore", divide="ignore"):
        wins = np.log(matrix.baseline_times[:, None] / matrix.times)
    return quantise(np.clip(wins, -FAILURE_REGRET, FAILURE_REGRET), 1 << 20)


def loss_penalty(regret: Array, matrix: TimeMatrix) -> Array:
    """What each cell costs beyond its `regret`, for being slower than the baseline."""
    baseline_regret = np.fmax.reduce(wins_over_baseline(matrix), axis=1, keepdims=True)
    return _penalty(regret - quantise(baseline_regret, STEPS))


def kept_to_wins(tree: Tree[T], baseline: T, matrix: TimeMatrix, chosen: Callable[[T], Array]) -> Tree[T]:
    """The tree, with `baseline` in each leaf that shows no win, and on shapes far from a leaf's wins.

    `chosen` gives the column that a leaf would choose on each row, if all rows came to it.
    """
    shapes, every_row, outside = matrix.shapes, np.arange(len(matrix.times)), Leaf(baseline)
    all_wins, chosen = np.nan_to_num(wins_over_baseline(matrix)), cache(chosen)
    tree_wins = np.zeros(len(every_row))

    def proven(value: T, rows: Array) -> Tree[T]:
        columns = chosen(value)[rows]
        wins = all_wins[rows, columns]
        errors = np.hypot(matrix.errors[rows, columns], matrix.errors[rows, chosen(baseline)[rows]])
        if (wins - _penalty(-wins)).sum() <= _LEAF_ERRORS * np.sqrt((errors[wins != 0] ** 2).sum()):
            return outside
        tree_wins[rows] = wins
        return Leaf(value)

    tree = replace_leaves(tree, shapes, proven)
    # Two kernels' ratio seldom changes faster than the root of a size, so large wins reach further.
    reach = max(REACH, round(math.exp(2 * np.median(tree_wins))))

    def fenced(leaf: Leaf[T], bounds: _Bounds) -> Tree[T]:
        won = shapes[all_wins[every_row, chosen(leaf.value)] > LEAST_WIN]
        return _fence(won, reach, leaf, outside, bounds) if len(won) >= _FEWEST_WINS else outside

    # One box around everything comes first, so that the leaves need not each repeat it.
    box = _box(shapes, reach, "workload", "r_mk", "r_nk")
    return _boxed(box, partial(_with_leaves, tree, fenced), outside, _any_shape(shapes.keys))


def fenced_off(tree: Tree[T], losses: Iterable[Problem], baseline: T) -> Tree[T]:
    """The tree, with `baseline` around each shape on which it lost."""

    def around(problem: Problem, leaf: Leaf[T], bounds: _Bounds) -> Tree[T]:
        values = features(problem)
        indicators = (name for name in bounds if indicated(name, is_set=True))
        if not all(bounds[name][0] < values[name] <= bounds[name][1] for name in indicators):
            return leaf  # which is for other flags or words
        return _boxed(_box(Shapes.of([problem]), REACH), lambda _: Leaf(baseline), leaf, bounds)

    for problem in losses:
        tree = _with_leaves(tree, partial(around, problem), _any_shape(problem.keys))
    return tree


def _penalty(losses: Array) -> Array:
    losses = np.clip(np.nan_to_num(losses), 0, _LARGE_LOSS)
    return quantise(_PENALTY * np.log1p(losses / _SLIGHT_LOSS), STEPS)


def _with_leaves(tree: Tree[T], subtree: Callable[[Leaf[T], _Bounds], Tree[T]], bounds: _Bounds) -> Tree[T]:
    """Replace each leaf with the `subtree` of it and of the bounds of the shapes that reach it."""
    if isinstance(tree, Leaf):
        return subtree(tree, bounds)
    yes, no = (partial(_with_leaves, side, subtree) for side in (tree.yes, tree.no))
    return _branch(tree.feature, tree.threshold, yes, no, bounds)


def _any_shape(keys: Keys) -> _Bounds:
    return dict.fromkeys(keys.sizes, (0.99, math.inf))


def _fence(shapes: Shapes, reach: float, leaf: Leaf[T], outside: Leaf[T], bounds: _Bounds) -> Tree[T]:
    for name in shapes.keys.numbers:
        for low, high in pairwise(np.sort(shapes.feature(name)).tolist()):
            if high > 2 * reach**2 * max(low, 1):
                below = shapes.feature(name) <= low
                yes, no = (partial(_fence, shapes[side], reach, leaf, outside) for side in (below, ~below))
                return _branch(name, between(low, high), yes, no, bounds)
    box = {}
    for name, (low, high) in _box(shapes, reach, "workload").items():
        floor, ceiling = bounds.get(name, _UNBOUNDED)
        box[name] = (
            low if low > _LEAST_CUT * floor else -math.inf,
            high if high * _LEAST_CUT < ceiling else math.inf,
        )
    return _boxed(box, lambda _: leaf, outside, bounds)


def _box(shapes: Shapes, reach: float, *corners: str) -> _Bounds:
    """Bounds on the numbers, and for a GEMM, looser ones on features that cut off the box's far `corners`."""
    reaches = dict.fromkeys(shapes.keys.numbers, reach)
    if shapes.keys == GEMM:
        reaches |= dict.fromkeys(corners, reach**2)
    box = {}
    for name, factor in reaches.items():
        least, most = shapes.feature(name).min(), shapes.feature(name).max()
        low = least / factor if least > 0 else least * factor - 0.5
        high = most * factor if most > 0 else most / factor + 0.5
        box[name] = _two_digits(low), _two_digits(high)
    return box


def _boxed(box: _Bounds, inside: _Subtree[T], outside: Leaf[T], bounds: _Bounds) -> Tree[T]:
    if not box:
        return inside(bounds)
    (name, (low, high)), *others = box.items()
    within = partial(_boxed, dict(others), inside, outside)
    above = partial(_branch, name, high, within, lambda _: outside)
    return _branch(name, low, lambda _: outside, above, bounds)


def _branch(name: str, threshold: float, yes: _Subtree[T], no: _Subtree[T], bounds: _Bounds) -> Tree[T]:
    """A branch, or just one side where `bounds` already settle the question or both sides agree."""
    low, high = bounds.get(name, _UNBOUNDED)
    if not low < threshold < high:
        return yes(bounds) if high <= threshold else no(bounds)
    first, second = yes(bounds | {name: (low, threshold)}), no(bounds | {name: (threshold, high)})
    return first if first == second else Branch(name, "<=", threshold, first, second)


def _two_digits(threshold: float) -> float:
    return float32(float(f"{threshold:.2g}"))
