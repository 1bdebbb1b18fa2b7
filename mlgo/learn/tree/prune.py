"""The cheapest subtree of every size, found exactly by dynamic programming."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlgo.learn.geometry import Array
from mlgo.learn.tree.grow import GrownNode


@dataclass(frozen=True, slots=True)
class Prunings:
    """Arrays have an item for each size of the subtree at `node`: one leaf, two leaves, and so on."""

    node: GrownNode
    candidate: int  # the best one if this is a leaf
    cost: Array
    first: Array  # the index into the first side's prunings
    sides: tuple["Prunings", ...] = ()

    def subtree(self, index: int) -> GrownNode:
        if not index:
            return GrownNode()
        indices = self.first[index], index - 1 - self.first[index]
        return GrownNode(self.node.column, self.node.cut, tuple(map(Prunings.subtree, self.sides, indices)))

    def held_out(self, bins: Array, costs: Array, samples: Array) -> Array:
        """What each size costs on other samples than it was grown on."""
        whole = costs[samples, self.candidate].sum(keepdims=True)
        if not self.sides:
            return whole  # type: ignore[no-any-return]
        parts = zip(self.sides, self.node.divide(bins, samples), strict=True)
        low, high = (side.held_out(bins, costs, part) for side, part in parts)
        first = self.first[1:]
        return np.concatenate([whole, low[first] + high[np.arange(len(first)) - first]])


def prune(node: GrownNode, bins: Array, costs: Array, samples: Array) -> Prunings:
    totals = costs.take(samples, axis=0).sum(axis=0)
    whole, candidate = totals.min(keepdims=True), int(totals.argmin())
    if not node.sides:
        return Prunings(node, candidate, whole, np.zeros(1, dtype=int))
    parts = zip(node.sides, node.divide(bins, samples), strict=True)
    low, high = (prune(side, bins, costs, part) for side, part in parts)
    rows = np.arange(len(low.cost))[:, None]
    by_size = np.full((len(low.cost), len(low.cost) + len(high.cost)), np.inf)
    by_size[0, 0] = whole[0]
    by_size[rows, 1 + rows + np.arange(len(high.cost))] = low.cost[:, None] + high.cost
    return Prunings(node, candidate, by_size.min(axis=0), by_size.argmin(axis=0), (low, high))


def regions(node: GrownNode, bins: Array, samples: Array) -> Iterator[Array]:
    """The samples of each leaf, in preorder."""
    if not node.sides:
        yield samples
        return
    for side, part in zip(node.sides, node.divide(bins, samples), strict=True):
        yield from regions(side, bins, part)
