"""Keeps each of a tree's answers near the shapes on which it won, and gives the default elsewhere.

ACL applies a file to every GEMM in the process, and its own choice is a good one.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from mlgo.gemm.features import FEATURES, float32
from mlgo.heuristics.card import REACH
from mlgo.heuristics.tree import Branch, Leaf, Tree
from mlgo.learn.geometry import Array, feature_matrix
from mlgo.learn.tree.grow import between

_FEWEST_WINS = 3  # a candidate with fewer is left to pins
# A fence bounds the sizes, and three features that cut off the far corners of their box.
_REACH = {"m": REACH, "n": REACH, "k": REACH, "b": REACH, "r_mk": 4, "r_nk": 4, "workload": 4}
_WIDEST_GAP = 8  # between neighbouring sizes; a wider one gets a fence on either side

_Bounds = dict[str, tuple[float, float]]  # of the shapes that reach a node: above the first, up to the second
_Subtree = Callable[[_Bounds], Tree[int]]
_ANY_SHAPE: _Bounds = {name: (0.99 if name in "mnkb" else 0, math.inf) for name in FEATURES}


def fence(tree: Tree[int], shapes: Array, won: Array, default: int) -> Tree[int]:
    """`won` says which candidates beat the default on which of `shapes`."""
    features, outside = feature_matrix(shapes), Leaf(default)

    def fenced(node: Tree[int], bounds: _Bounds) -> Tree[int]:
        if isinstance(node, Branch):
            sides = (lambda within: fenced(node.yes, within)), (lambda within: fenced(node.no, within))
            return _branch(node.feature, node.threshold, *sides, bounds)
        witnesses = features[won[:, node.value]]
        return _around(witnesses, node, outside, bounds) if len(witnesses) >= _FEWEST_WINS else outside

    # One box around everything comes first, so that the leaves need not each repeat it.
    return _boxed(_box(features), lambda within: fenced(tree, within), outside, _ANY_SHAPE)


def _around(points: Array, leaf: Leaf[int], outside: Leaf[int], bounds: _Bounds) -> Tree[int]:
    for column, name in enumerate("mnkb"):
        sizes = np.sort(points[:, column]).tolist()
        for low, high in pairwise(sizes):
            if high > _WIDEST_GAP * low:
                below = points[:, column] <= low
                yes, no = (partial(_around, points[side], leaf, outside) for side in (below, ~below))
                return _branch(name, between(low, high), yes, no, bounds)
    return _boxed(_box(points), lambda _: leaf, outside, bounds)


def _box(points: Array) -> list[tuple[str, float, float]]:
    columns = ((name, reach, points[:, FEATURES.index(name)]) for name, reach in _REACH.items())
    return [(name, _short(x.min() / reach), _short(x.max() * reach)) for name, reach, x in columns]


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
    """No branch where `bounds` already settle the question, or where both sides agree."""
    low, high = bounds[name]
    if not low < threshold < high:
        return (yes if high <= threshold else no)(bounds)
    first, second = yes(bounds | {name: (low, threshold)}), no(bounds | {name: (threshold, high)})
    return first if first == second else Branch(name, "<=", threshold, first, second)


def _short(threshold: float) -> float:
    return float32(float(f"{threshold:.2g}"))
