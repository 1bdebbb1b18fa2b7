"""The noise of a table in which nothing was timed twice.

Two candidates that behave alike keep their ratio from one shape to its nearest neighbour, so what that ratio
does change by is noise. Real differences can only add to it, so the closest pairs give the best figure.
"""

import math
from itertools import combinations

import numpy as np

from mlgo.learn.geometry import FADING, Array, coordinates, likeness, quantise

_MOST_ROWS, _MOST_CANDIDATES = 300, 24  # enough for the figure, and quick
_FEWEST_ROWS = 12  # that a pair must share; and it must share most, or its neighbours are too far apart
_LEAST_SHARE = 0.8
_CLOSEST_SHARE = 0.03  # of the pairs
_LOWER_QUARTILE = 0.3186  # of the size of a standard normal number
_QUARTILE_ERROR = 1.8  # its relative error from one sample; a small table gets the upper end
_MOST_NOISE = 0.1  # more than this is a pattern that no neighbour shows, such as divisibility


def apparent_noise(shapes: Array, times: Array) -> float:
    """The standard deviation of a timing's logarithm; zero if the table is too small or sparse to show it."""
    ran = np.isfinite(times)
    rows = np.arange(0, len(shapes), 1 + len(shapes) // _MOST_ROWS)
    columns = np.argsort(-ran.sum(axis=0), kind="stable")[:_MOST_CANDIDATES]
    points = coordinates(shapes[rows]) * FADING
    near = quantise(likeness(points, points), 1 << 20) - np.eye(len(rows))
    logs = quantise(np.log(np.where(ran, times, np.nan)[np.ix_(rows, columns)]), 1 << 20)
    pairs = [halves for a, b in combinations(logs.T, 2) if (halves := _changes(a - b, near))]
    if len(pairs) <= math.comb(len(columns), 2) / 2:  # the few pairs that a sparse table has are not close
        return 0.0
    # The closest of many pairs is partly lucky, so pairs are chosen on one half and measured on the other.
    changes = []
    for chosen_on, measured_on in (0, 1), (1, 0):
        pairs.sort(key=lambda halves, half=chosen_on: np.median(halves[half]))  # type: ignore[misc]
        changes += [halves[measured_on] for halves in pairs[: 1 + int(_CLOSEST_SHARE * len(pairs))]]
    # The smallest changes are the least likely to be real. Each holds the errors of four timings.
    pooled = np.concatenate(changes)
    std = np.quantile(pooled, 0.25) / _LOWER_QUARTILE / 2
    return float(min(std * (1 + _QUARTILE_ERROR / np.sqrt(len(pooled))), _MOST_NOISE))


def _changes(log_ratios: Array, near: Array) -> list[Array]:
    """In each half of the rows, how far each is from its nearest neighbour. Twins share one timing."""
    rows = np.flatnonzero(~np.isnan(log_ratios) & (log_ratios != 0))
    if len(rows) < max(_FEWEST_ROWS, _LEAST_SHARE * len(log_ratios)):
        return []
    halves = rows[::2], rows[1::2]
    return [
        abs(log_ratios[half] - log_ratios[half[near[np.ix_(half, half)].argmax(axis=1)]]) for half in halves
    ]
