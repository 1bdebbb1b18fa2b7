"""Grows a tree on the costs of every candidate at every sample.

Costs are whole numbers, so sums are exact in any order and ties fall the same way on every machine.
"""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mlgo.gemm.features import float32

Array: TypeAlias = NDArray[Any]


@dataclass(slots=True)
class Node:
    """A leaf, or a branch that sends a sample to `sides[0]` if its feature `column` is at most `cut`."""

    column: int = 0
    cut: int = 0  # a bin of `Cuts`
    sides: tuple["Node", ...] = ()
    candidate: int = 0

    def divide(self, bins: Array, samples: Array) -> tuple[Array, Array]:
        low = bins[self.column, samples] <= self.cut
        return samples[low], samples[~low]


class Cuts:
    """The thresholds that a tree may use: one in each gap between the observed values of a feature."""

    def __init__(self, features: Array) -> None:
        observed = (np.unique(column).tolist() for column in features.T)
        self.thresholds = [np.array(list(map(between, values, values[1:]))) for values in observed]

    def bins(self, features: Array) -> Array:
        """(features, samples): how many thresholds lie below each value."""
        return np.array(list(map(np.searchsorted, self.thresholds, features.T)))


def between(low: float, high: float) -> float:
    """A float32 of few digits, near the middle of the gap, that separates `low` from `high` under <=."""
    middle = math.sqrt(low * high)
    for digits in range(1, 10):
        threshold = float32(float(f"{middle:.{digits}g}"))
        if low < threshold < high and abs(threshold - middle) < (high - low) / 5:
            return threshold
    return low  # they are neighbours in float32


def best_split(bins: Array, costs: Array, smallest: int) -> tuple[float, int, int] | None:
    """The (cost, column, cut) that costs least when each side takes its own best candidate.

    `costs` is (candidates, samples), and each side must get `smallest` samples.
    """
    best = None
    total = costs.sum(axis=1, keepdims=True)
    for column, values in enumerate(bins):
        order = np.argsort(values, kind="stable")
        ordered = values[order]
        ends = np.flatnonzero(ordered[1:] != ordered[:-1])
        ends = ends[(ends >= smallest - 1) & (ends < len(order) - smallest)]
        if not len(ends):
            continue
        low = costs[:, order].cumsum(axis=1)[:, ends]
        cost = low.min(axis=0) + (total - low).min(axis=0)
        at = int(cost.argmin())
        if best is None or cost[at] < best[0]:
            best = float(cost[at]), column, int(ordered[ends[at]] + ordered[ends[at] + 1] - 1) // 2
    return best


def grow(bins: Array, costs: Array, samples: Array, depth: int = 10) -> Node:
    here = costs[:, samples]
    totals = here.sum(axis=1)
    node = Node(candidate=int(totals.argmin()))
    if depth and (split := best_split(bins[:, samples], here, 5)) and split[0] < totals.min():
        _, node.column, node.cut = split
        node.sides = tuple(grow(bins, costs, side, depth - 1) for side in node.divide(bins, samples))
    return node
