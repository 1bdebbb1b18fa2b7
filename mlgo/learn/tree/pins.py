"""Pins: `==` branches that give a measured problem its winner where the tree would lose time."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from mlgo.gemm.features import FEATURES, features
from mlgo.gemm.problem import Problem
from mlgo.heuristics.tree import Branch, Leaf, Tree
from mlgo.learn.completion import measured_regret
from mlgo.learn.geometry import Array, quantise
from mlgo.learn.tree.grow import between
from mlgo.learn.tree.projection import divide

T = TypeVar("T")

_NOISE = 0.03  # what repeated timings differ by
_TIE = 0.004  # a loss too small to be worth a pin, or another kernel to compile
_CHAIN = 64  # the most `==` branches in a row; ACL gives up after 1001 branches


def choose_pins(shapes: Array, times: Array, weights: Array, chosen: Array) -> dict[int, int]:
    """Candidates by row, most urgent first, where the tree has `chosen` badly.

    A choice is pinned if it failed, loses more than the noise, or was not measured though others were
    compared. Smaller losses follow, greatest first, until their mean is a tie.
    """
    regret = quantise(measured_regret(times), 1 << 20)
    losses = regret[np.arange(len(chosen)), chosen]
    losses[np.isnan(losses) & (np.isfinite(regret).sum(axis=1) > 1)] = 2 * _NOISE
    losses[np.isnan(losses) | np.isinf(times).all(axis=1)] = 0
    # Beyond 2**24, float32 cannot tell neighbouring sizes apart, so neither can a pin.
    seen_as = [tuple(shape) for shape in shapes.astype(np.float32).tolist()]
    twins = Counter(seen_as)
    in_use = np.isin(np.arange(times.shape[1]), chosen)
    excess = losses[losses <= _NOISE].sum() - _TIE * len(losses)
    pins = {}
    for row in np.argsort(-losses, kind="stable").tolist():
        if losses[row] <= _NOISE and excess <= 0:
            break
        if twins[seen_as[row]] == 1 and losses[row] > _TIE:
            pins[row] = winner = _winner(regret[row], in_use)
            in_use[winner] = True
            excess += np.nan_to_num(regret[row, winner]) - (losses[row] if losses[row] <= _NOISE else 0)
    return dict(sorted(pins.items(), key=lambda pin: -losses[pin[0]] * weights[pin[0]]))


def _winner(regret: Array, in_use: Array) -> int:
    """The best candidate, or one in use that ties with it. If nothing ran, one that was not tried."""
    untried = np.nan_to_num(regret, nan=1e6, posinf=np.inf)
    return int(np.argmin(untried + _TIE * ~in_use))


def room_for_pins(spare_leaves: int) -> int:
    """A pin asks about m, n, k and b, so it adds four leaves at most; breaking up chains adds a few."""
    pins = spare_leaves // 4
    return pins - pins // (_CHAIN // 2)


def with_pins(tree: Tree[T], pins: Mapping[Problem, T]) -> Tree[T]:
    """`tree`, with other answers for just these problems."""
    if isinstance(tree, Leaf):
        return _match(
            tree, {tuple(features(p)[:4]): value for p, value in pins.items() if value != tree.value}
        )
    yes, no = ({problem: pins[problem] for problem in side} for side in divide(tree, pins))
    return replace(tree, yes=with_pins(tree.yes, yes), no=with_pins(tree.no, no))


def _match(otherwise: Leaf[T], pins: Mapping[tuple[float, ...], T], axis: int = 0) -> Tree[T]:
    if axis == 4:
        return Leaf(next(iter(pins.values())))
    sizes = sorted({shape[axis] for shape in pins})
    if len(sizes) > _CHAIN:
        middle = between(*sizes[len(sizes) // 2 - 1 :][:2])
        halves = ({s: v for s, v in pins.items() if (s[axis] <= middle) == low} for low in (True, False))
        return Branch(FEATURES[axis], "<=", middle, *(_match(otherwise, half, axis) for half in halves))
    tree: Tree[T] = otherwise
    for size in reversed(sizes):
        same = {shape: value for shape, value in pins.items() if shape[axis] == size}
        tree = Branch(FEATURES[axis], "==", size, _match(otherwise, same, axis + 1), tree)
    return tree
