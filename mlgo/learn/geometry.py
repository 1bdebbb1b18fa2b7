"""Shapes as points: their features, how alike two are, and new shapes like the measured ones.

`shapes` is always an integer array with a row of m, n, k and b for each problem.
"""

from typing import Any, TypeAlias

import numpy as np
import scipy
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# How fast likeness fades along each of `coordinates`, for each doubling, before any timing is seen.
FADING = np.array([4, 4, 2, 2, 3, 1, 1]) / 32
_JITTER = 0.1  # in quantiles


def feature_matrix(shapes: Array) -> Array:
    """`mlgo.gemm.features.features` of each shape."""
    m, n, k, b = shapes.T.astype(np.float32)
    return np.column_stack([m, n, k, b, m / n, m / k, n / k, m / (n / k), m * n * b / np.float32(20)])


def coordinates(shapes: Array) -> Array:
    """The logarithms of m, n, k and b, of the output's size, of the work and of the output's aspect."""
    m, n, k, b = quantise(np.log2(shapes.T), 1 << 12)
    return np.column_stack([m, n, k, b, m + n + b, m + n + k + b, m - n])


def likeness(points: Array, others: Array) -> Array:
    """A covariance that is rough and follows the axes, as tile edges and a tree's splits do."""
    distances: Array = scipy.spatial.distance.cdist(points, others, "cityblock")
    return np.exp(np.negative(distances, out=distances), out=distances)


def look_alikes(shapes: Array, copies: int, rng: np.random.RandomState) -> Array:
    """`copies` of all the shapes, with each size moved to one that was observed near it in rank.

    Sizes come in crowds, such as the powers of two, and a tree should be right on those above all.
    """
    moved = np.tile(shapes, (copies, 1))
    for sizes, observed in zip(moved.T, np.sort(shapes.T), strict=True):
        first, last = np.searchsorted(observed, sizes), np.searchsorted(observed, sizes, side="right")
        place = rng.uniform(first, last) / len(shapes) + rng.normal(0, _JITTER, len(sizes))
        reflected = 1 - np.abs(1 - np.abs(place))
        sizes[:] = observed.take((reflected * len(shapes)).astype(int), mode="clip")
    return moved


def quantise(values: Array, steps: int) -> Array:
    """Rounds away the last bits, in which one machine's BLAS and logarithms differ from another's."""
    return np.rint(values * steps) / steps  # type: ignore[no-any-return]
