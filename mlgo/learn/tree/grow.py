"""Grows a tree on the cost of every candidate at every sample.

Costs are whole numbers, so their sums are exact in any order and ties fall alike on every machine.
"""

import heapq
import math
from dataclasses import dataclass
from itertools import count

import numpy as np
import scipy

from mlgo.gemm.features import float32
from mlgo.learn.geometry import Array

_FORESIGHT = 0.25
_SMALLEST = 4  # samples in a leaf


@dataclass(slots=True)
class GrownNode:
    """A leaf, or a branch whose first side takes the samples with a bin of at most `cut` in `column`."""

    column: int = 0
    cut: int = 0
    sides: tuple["GrownNode", ...] = ()

    def divide(self, bins: Array, samples: Array) -> tuple[Array, Array]:
        low = bins[self.column, samples] <= self.cut
        return samples[low], samples[~low]


class Cuts:
    """Where a tree may split: once in each gap between the observed values of a feature."""

    def __init__(self, features: Array) -> None:
        self._observed = [np.unique(column).astype(float) for column in features.T]

    def bins(self, features: Array) -> Array:
        """(features, samples): the rank of the nearest observed value."""
        middles = (np.sqrt(values[:-1] * values[1:]) for values in self._observed)
        return np.array(list(map(np.searchsorted, middles, features.T)))

    def threshold(self, node: GrownNode) -> float:
        return between(*self._observed[node.column][node.cut : node.cut + 2].tolist())


def between(low: float, high: float) -> float:
    """A float32 of few digits, near the middle of the gap, that separates `low` from `high` under <=."""
    middle = math.sqrt(low * high)
    for digits in range(1, 10):
        threshold = float32(float(f"{middle:.{digits}g}"))
        if low < threshold < high and abs(threshold - middle) < (middle - low) / 3:
            return threshold
    return low  # they are neighbours in float32


def best_split(bins: Array, costs: Array, *, smallest: int, foresight: float) -> tuple[int, int] | None:
    """The (column, cut) of most merit among those that leave `smallest` samples on each side.

    `costs` is (samples, candidates). Merit is the cost saved when each side takes its own best candidate.
    That alone is blind to a split that pays only further down, so `foresight` times a second term is added:
    how far the sides differ in their mean costs, as a regression tree would measure it.
    """
    size, width = len(costs), int(bins.max()) + 1
    slots = (bins + width * np.arange(len(bins))[:, None]).T.ravel()
    counts = np.bincount(slots)
    filled = np.flatnonzero(counts)
    columns, values = np.divmod(filled, width)
    # One running sum serves all the columns, since each adds every sample exactly once.
    taken = counts[filled].cumsum() - columns * size
    ends = np.flatnonzero((taken >= smallest) & (taken <= size - smallest))
    if not len(ends):
        return None
    counts[filled] = np.arange(len(filled))
    members = scipy.sparse.csc_array(
        (np.ones(len(slots)), counts[slots], np.arange(size + 1) * len(bins)), (len(filled), size)
    )
    total = costs.sum(axis=0)[:, None]
    low = (members @ costs).cumsum(axis=0).T.take(ends, axis=1) - total * columns[ends]
    share = taken[ends] / size
    spread = (low - total * share).var(axis=0) / (4 * share * (1 - share))
    merit = total.min() - low.min(axis=0) - (total - low).min(axis=0) + foresight * np.sqrt(spread)
    end = ends[merit.argmax()]
    return int(columns[end]), int(values[end] + values[end + 1] - 1) // 2


def grow(bins: Array, costs: Array, leaves: int) -> GrownNode:
    """Splits the leaf that has most to gain, until there are `leaves` or nothing is left to gain."""
    waiting: list[tuple[float, int, GrownNode, Array, Array]] = []
    serial = count()

    def sprout(samples: Array) -> GrownNode:
        here, node = costs.take(samples, axis=0), GrownNode()
        winners = here.argmin(axis=1)
        if gain := here.sum(axis=0).min() - here[np.arange(len(here)), winners].sum():
            contenders = here.take(np.flatnonzero(np.bincount(winners)), axis=1)
            heapq.heappush(waiting, (-gain, next(serial), node, samples, contenders))
        return node

    root = sprout(np.arange(len(costs)))
    while waiting and leaves > 1:
        *_, node, samples, contenders = heapq.heappop(waiting)
        if split := best_split(bins[:, samples], contenders, smallest=_SMALLEST, foresight=_FORESIGHT):
            node.column, node.cut = split
            node.sides = tuple(map(sprout, node.divide(bins, samples)))
            leaves -= 1
    return root
