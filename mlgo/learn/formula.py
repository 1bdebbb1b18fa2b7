"""Fits cost formulas. A label's numbers say which tiles a candidate may have, and its times which it has."""

from collections.abc import Iterable
from itertools import product

import numpy as np
import scipy

from mlgo.learn.dataset import TimeMatrix
from mlgo.learn.gaussian_process import Array
from mlgo.trees.formula import MAX_TILE, Cost, terms

_FEWEST_CELLS, _MOST_CELLS = 12, 400  # of one candidate: two for each weight, and enough
_MOST_SIDES = 6  # of a label's numbers, the largest are tried as the sides of its tile


def fit_formula(matrix: TimeMatrix, columns: Iterable[int]) -> dict[int, Cost]:
    """The formulas of those `columns` that ran often enough; none unless one of them has a tile."""
    formula = {}
    for column in columns:
        numbers = {number for number in matrix.labels[column].parameters.values() if 0 < number <= MAX_TILE}
        rows = np.flatnonzero(np.isfinite(matrix.times[:, column]))
        if len(rows) >= _FEWEST_CELLS:
            rows = rows[:: 1 + len(rows) // _MOST_CELLS]
            sizes, times = matrix.shapes[rows].sizes.astype(float), matrix.times[rows, column]
            sides = sorted({1, *sorted(numbers)[-_MOST_SIDES:]})
            fits = (_fit(sizes, times, *tile) for tile in product(sides, sides))
            _, formula[column] = min(fits, key=lambda fit: fit[0])
    return formula if any(cost.rows * cost.columns > 1 for cost in formula.values()) else {}


def _fit(sizes: Array, times: Array, rows: int, columns: int) -> tuple[float, Cost]:
    """The relative error and the formula of one tile. No weight is negative, so none extrapolates wildly."""
    shares = np.array([term / times for term in terms(sizes, rows, columns)]).T
    scales = np.where(shares.any(axis=0), shares.max(axis=0), 1)
    weights, error = scipy.optimize.nnls(shares / scales, np.ones(len(times)), maxiter=1000)
    # Both are rounded, so that every machine finds the same.
    a, b, c, d, e, f = (float(f"{weight:.4g}") for weight in weights.round(9) / scales)
    return round(error, 6), Cost(rows, columns, (a, b, c, d, e, f))
