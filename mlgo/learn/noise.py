"""The noise of a table in which nothing was timed twice.

Where two candidates are alike, their ratio is the same on every shape but for noise. Such a ratio has no
pattern: it differs as much between neighbouring shapes as between any two. If the table's closest pairs
show a pattern, they differ in earnest, and it says nothing of its noise.
"""

import math
from itertools import combinations

import numpy as np

from mlgo.learn.geometry import FADING, Array, coordinates, likeness, quantise

_MOST_ROWS, _MOST_CANDIDATES = 300, 24  # enough for the figure, and quick
_FEWEST_ROWS, _LEAST_SHARE = 12, 0.8  # on which both of a pair must have run, and as a share of all rows
_CLOSEST_SHARE = 0.1  # of the pairs; the very closest is partly lucky
_PATTERN = 1.4  # a ratio that spreads this much more than its steps between neighbours imply has one
_MEDIAN_STEP = 0.954  # between two standard normal numbers
_MOST_NOISE = 0.2  # more is a pattern that no neighbour shows, such as divisibility


def apparent_noise(shapes: Array, times: Array) -> float:
    """The standard deviation of a timing's logarithm; zero if the table does not show it."""
    ran = np.isfinite(times)
    rows = np.arange(0, len(shapes), 1 + len(shapes) // _MOST_ROWS)
    columns = np.argsort(-ran.sum(axis=0), kind="stable")[:_MOST_CANDIDATES]
    logs = quantise(np.log(np.where(ran, times, np.nan)[np.ix_(rows, columns)]), 1 << 20)
    # Twins share one timing, so a ratio of exactly 1 shows nothing.
    ratios = [np.where(a == b, np.nan, a - b) for a, b in combinations(logs.T, 2)]
    shared = [r for r in ratios if np.isfinite(r).sum() >= max(_FEWEST_ROWS, _LEAST_SHARE * len(rows))]
    if len(shared) <= len(ratios) / 2:  # the few pairs that a sparse table has are not its closest
        return 0.0
    closest = sorted(shared, key=np.nanstd)[: math.ceil(_CLOSEST_SHARE * len(shared))]

    points = coordinates(shapes[rows]) * FADING
    near = quantise(likeness(points, points), 1 << 20) - np.eye(len(rows))
    steps = np.concatenate([_steps(ratio, near) for ratio in closest])
    spread = float(np.mean([np.nanstd(ratio) for ratio in closest]))
    sampling = 1 / math.sqrt(len(steps))  # a small table gets the benefit of the doubt, and the upper end
    noise = spread / math.sqrt(2) * (1 + sampling)
    has_pattern = spread > _PATTERN * (1 + sampling) * np.median(steps) / _MEDIAN_STEP
    return 0.0 if has_pattern or noise > _MOST_NOISE else noise


def _steps(log_ratios: Array, near: Array) -> Array:
    """How far each ratio is from that of its nearest neighbour."""
    rows = np.flatnonzero(np.isfinite(log_ratios))
    neighbours = rows[near[np.ix_(rows, rows)].argmax(axis=1)]
    return abs(log_ratios[rows] - log_ratios[neighbours])  # type: ignore[no-any-return]
