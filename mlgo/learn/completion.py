"""Regret, log(time / best time), for every cell of a table, measured or not.

Missing cells come from the Gaussian process. Unlike the planner's `estimate`, it is solved to the last digits
here, so that a model does not depend on the machine that trained it.
"""

from collections.abc import Iterator

import numpy as np

from mlgo.heuristics.scores import FAILURE_REGRET
from mlgo.learn.gaussian_process import GaussianProcess
from mlgo.learn.geometry import FADING, Array, coordinates, likeness, quantise

STEPS = 1024  # regret is kept as a multiple of 1 / STEPS
_UNKNOWN = 0.3  # the least regret of a cell about which nothing is known
_NEAR_BEST = 0.1  # in regret
_TOLERANCE = 1e-9
_SHARED, _OWN, _NOISE = 0.3, 0.15, 0.05  # variances, beside 1 for the part that is smooth over shapes
_CAUTION = 1.0  # standard deviations added where a candidate was measured on no shape nearby
_MOST_ROWS, _MOST_CANDIDATES = 400, 48  # in one process


def measured_regret(times: Array) -> Array:
    """NaN where a cell was not measured, and infinite where it failed."""
    best = np.fmin.reduce(times, axis=1, keepdims=True)
    return np.log(times) - np.log(np.where(np.isfinite(best), best, 1))


def measured_or_slowest(times: Array) -> Array:
    """Finite regret, with nothing estimated: a cell with no time is no better than its row's slowest."""
    regret = quantise(measured_regret(times), STEPS)
    ran, missing = np.isfinite(regret), np.isnan(regret)
    slowest = np.where(ran, regret, 0).max(axis=1, keepdims=True)
    return np.where(ran, regret, np.maximum(slowest, np.where(missing, _UNKNOWN, FAILURE_REGRET)))


def complete(shapes: Array, times: Array) -> Array:
    """Finite regret. An unmeasured cell never comes out as good as the best measured one of its row."""
    regret, ran, missing = measured_or_slowest(times), np.isfinite(times), np.isnan(times)
    # Only candidates that come near the best could be chosen, so the others are not worth estimating.
    merit = (ran * np.maximum(_NEAR_BEST - regret, 0) * STEPS).round().sum(axis=0)
    columns = np.argsort(-merit, kind="stable")[:_MOST_CANDIDATES]
    points = coordinates(shapes) * FADING
    anchored = np.flatnonzero(ran[:, columns].any(axis=1))
    for rows in _neighbourhoods(points, anchored):
        block = np.ix_(rows, columns)
        if missing[block].any():
            regret[block] = _fill(points[rows], regret[block], ~missing[block])
    return regret


def _neighbourhoods(points: Array, rows: Array) -> Iterator[Array]:
    if len(rows) <= _MOST_ROWS:
        yield rows
    else:
        widest = np.ptp(points[rows], axis=0).argmax()
        for half in np.array_split(rows[np.argsort(points[rows, widest], kind="stable")], 2):
            yield from _neighbourhoods(points, half)


def _fill(points: Array, regret: Array, known: Array) -> Array:
    values = np.log1p(regret)  # it matters that a candidate loses badly, not how badly
    near = likeness(points, points)
    process = GaussianProcess(_SHARED + near + _OWN * np.eye(len(points)), _NOISE)

    # The first pass takes the candidates as unrelated, and shows which of them rise and fall together.
    unrelated = np.eye(regret.shape[1])
    draft = np.where(known, values, process.fill(values, known, unrelated, tolerance=_TOLERANCE).mean)
    draft -= draft.mean(axis=1, keepdims=True)
    draft -= draft.mean(axis=0)
    together = draft.T @ draft
    related = (unrelated + together / (together.diagonal().mean() + 1e-6)) / 2
    posterior = process.fill(values, known, related, tolerance=_TOLERANCE)

    std = np.sqrt(posterior.variance_scale(_UNKNOWN, prior_cells=1))
    evidence = near**2 @ (known * (1 - 1 / known.sum(axis=1, keepdims=True)))
    expected = np.expm1(np.clip(posterior.mean, 0, np.log1p(FAILURE_REGRET)))
    guess = expected + _CAUTION * std / np.sqrt(1 + 2 * evidence)
    return np.where(known, regret, quantise(guess, STEPS) + 1 / STEPS)
