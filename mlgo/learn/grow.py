"""Grows and prunes a tree on the cost of every candidate at every sample, and walks and rebuilds trees.

Costs are whole numbers, so their sums are exact in any order and ties fall alike on every machine. The trees
have only `<=` branches.
"""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

import numpy as np
import scipy

from mlgo.gemm.features import float32
from mlgo.learn.gaussian_process import Array
from mlgo.learn.shapes import Shapes
from mlgo.trees.tree import Branch, Leaf, Tree

T = TypeVar("T")
U = TypeVar("U")

_VARIANCE_WEIGHT = 0.25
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

    def __init__(self, shapes: Shapes) -> None:
        self._features = shapes.features
        self._observed = [np.unique(column).astype(float) for column in shapes.feature_matrix.T]

    def bins(self, shapes: Shapes) -> Array:
        """The rank of the nearest observed value, as (features, samples)."""
        middles = (_middle(values[:-1], values[1:]) for values in self._observed)
        return np.array(list(map(np.searchsorted, middles, shapes.feature_matrix.T)))

    def branch(self, node: GrownNode, yes: Tree[T], no: Tree[T]) -> Tree[T]:
        """The node's question over these sides, or just one of them if they agree."""
        threshold = between(*self._observed[node.column][node.cut : node.cut + 2].tolist())
        return yes if yes == no else Branch(self._features[node.column], "<=", threshold, yes, no)


@dataclass(frozen=True, slots=True)
class Prunings:
    """The cheapest subtrees at `node`. Arrays have an item for each size: one leaf, two, and so on."""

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


def grow(bins: Array, costs: Array, leaves: int) -> GrownNode:
    """Split the leaf that has most to gain, until there are `leaves` or nothing is left to gain."""
    waiting: list[tuple[float, int, GrownNode, Array, Array]] = []
    serial = count()

    def new_leaf(samples: Array) -> GrownNode:
        here, node = costs.take(samples, axis=0), GrownNode()
        winners = here.argmin(axis=1)
        if gain := here.sum(axis=0).min() - here[np.arange(len(here)), winners].sum():
            contenders = here.take(np.flatnonzero(np.bincount(winners)), axis=1)
            heapq.heappush(waiting, (-gain, next(serial), node, samples, contenders))
        return node

    root = new_leaf(np.arange(len(costs)))
    while waiting and leaves > 1:
        *_, node, samples, contenders = heapq.heappop(waiting)
        if split := best_split(
            bins[:, samples], contenders, smallest=_SMALLEST, variance_weight=_VARIANCE_WEIGHT
        ):
            node.column, node.cut = split
            node.sides = tuple(map(new_leaf, node.divide(bins, samples)))
            leaves -= 1
    return root


def best_split(bins: Array, costs: Array, *, smallest: int, variance_weight: float) -> tuple[int, int] | None:
    """The (column, cut) of most merit among those that leave `smallest` samples on each side.

    `costs` is (samples, candidates). Merit is the cost saved when each side takes its own best candidate.
    That alone is blind to a split that pays only further down, so a second term is added, times
    `variance_weight`: how far the sides differ in their mean costs, as a regression tree would measure it.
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
    merit = total.min() - low.min(axis=0) - (total - low).min(axis=0) + variance_weight * np.sqrt(spread)
    end = ends[merit.argmax()]
    return int(columns[end]), int(values[end] + values[end + 1] - 1) // 2


def prune(node: GrownNode, bins: Array, costs: Array, samples: Array) -> Prunings:
    """The cheapest subtree of every size, found exactly by dynamic programming."""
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


def between(low: float, high: float) -> float:
    """A float32 of few digits, near the middle of the gap, that separates `low` from `high` under <=."""
    middle = float(_middle(low, high))
    for digits in range(1, 10):
        threshold = float32(float(f"{middle:.{digits}g}"))
        if low < threshold < high and abs(threshold - middle) < (middle - low) / 3:
            return threshold
    return low  # they are neighbours in float32


def _middle(low: Array | float, high: Array | float) -> Array:
    """The geometric mean, or where that has no meaning, the arithmetic one."""
    return np.where(low > 0, np.sqrt(np.abs(low * high)), (low + high) / 2)


def goes_yes(branch: Branch[Any], shapes: Shapes) -> Array:
    return shapes.feature(branch.feature) <= branch.threshold


def leaf_rows(tree: Tree[T], shapes: Shapes) -> Iterator[tuple[T, Array]]:
    """Each leaf's value, with the numbers of the rows that reach it."""
    stack = [(tree, np.arange(len(shapes)))]
    while stack:
        node, rows = stack.pop()
        if isinstance(node, Leaf):
            yield node.value, rows
        else:
            yes = goes_yes(node, shapes)[rows]
            stack += (node.yes, rows[yes]), (node.no, rows[~yes])


def choices(tree: Tree[int], shapes: Shapes) -> Array:
    """The tree's answer for each shape."""
    chosen = np.zeros(len(shapes), dtype=int)
    for column, rows in leaf_rows(tree, shapes):
        chosen[rows] = column
    return chosen


def with_sides(branch: Branch[Any], yes: Tree[T], no: Tree[T]) -> Tree[T]:
    """The same question over other sides, or just one of them if they agree."""
    return yes if yes == no else Branch(branch.feature, branch.op, branch.threshold, yes, no)


def relabel(tree: Tree[T], label: Callable[[T], U]) -> Tree[U]:
    """The same tree with other leaves, less the branches that no longer matter."""
    if isinstance(tree, Leaf):
        return Leaf(label(tree.value))
    return with_sides(tree, relabel(tree.yes, label), relabel(tree.no, label))


def replace_leaves(tree: Tree[T], shapes: Shapes, subtree: Callable[[T, Array], Tree[U]]) -> Tree[U]:
    """Replace each leaf with the `subtree` of its value and of the numbers of the rows that reach it."""

    def replaced(node: Tree[T], rows: Array) -> Tree[U]:
        if isinstance(node, Leaf):
            return subtree(node.value, rows)
        yes = goes_yes(node, shapes)[rows]
        return with_sides(node, replaced(node.yes, rows[yes]), replaced(node.no, rows[~yes]))

    return replaced(tree, np.arange(len(shapes)))


def reached(tree: Tree[T], shapes: Shapes) -> Tree[T]:
    """The tree less the sides that no row reaches. With no rows, it stays whole."""
    if isinstance(tree, Leaf) or not len(shapes):
        return tree
    yes = goes_yes(tree, shapes)
    if yes.all() or not yes.any():
        return reached(tree.yes if yes.all() else tree.no, shapes)
    return with_sides(tree, reached(tree.yes, shapes[yes]), reached(tree.no, shapes[~yes]))
