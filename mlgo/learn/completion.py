"""Regret, log(time / best time), for every cell of a table, measured or not.

Missing cells come from a Gaussian process over (shape, candidate), in which each row has a free offset
because it may lack its true best. Planning has a rougher, quicker one in `estimate`; this one is solved
to the last digits, so that a model does not depend on the machine that trained it.
"""

from collections.abc import Callable, Iterator

import numpy as np

from mlgo.learn.geometry import FADING, Array, coordinates, likeness, quantise

STEPS = 1024  # regret is kept as a multiple of 1 / STEPS
FAILURE = 2.0  # a failure's regret, unless its row has worse
_UNKNOWN = 0.3  # the least regret of a cell about which nothing is known
_NEAR_BEST = 0.1
_SHARED, _OWN, _NOISE = 0.3, 0.15, 0.05  # variances, beside 1 for the part that is smooth over shapes
_CAUTION = 1.0  # standard deviations added where a candidate was measured on no shape nearby
_MOST_ROWS, _MOST_CANDIDATES = 400, 48  # in one process


def measured_regret(times: Array) -> Array:
    """NaN where a cell was not measured, and infinite where it failed."""
    best = np.fmin.reduce(times, axis=1, keepdims=True)
    return np.log(times) - np.log(np.where(np.isfinite(best), best, 1))


def complete(shapes: Array, times: Array) -> Array:
    """Finite regret. An unmeasured cell never comes out as good as the best measured one of its row."""
    regret = quantise(measured_regret(times), STEPS)
    ran, missing = np.isfinite(regret), np.isnan(regret)
    slowest = np.where(ran, regret, 0).max(axis=1, keepdims=True)
    regret = np.where(ran, regret, np.maximum(slowest, np.where(missing, _UNKNOWN, FAILURE)))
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
    counts = known.sum(axis=1, keepdims=True)
    values = np.log1p(regret)  # it matters that a candidate loses badly, not how badly

    def row_means(cells: Array) -> Array:
        return (cells * known).sum(axis=1, keepdims=True) / counts  # type: ignore[no-any-return]

    def contrasts(cells: Array) -> Array:
        return (cells - row_means(cells)) * known  # type: ignore[no-any-return]

    near = likeness(points, points)
    shapes = _SHARED + near + _OWN * np.eye(len(points))

    def expect(kinship: Array) -> tuple[Array, Array]:
        weights = _solve(lambda w: contrasts(shapes @ w @ kinship) + _NOISE * w, contrasts(values))
        mean = shapes @ weights @ kinship
        return np.where(known, values, mean + row_means(values - mean)), weights

    # The first pass takes the candidates as unrelated, and shows which of them rise and fall together.
    unrelated = np.eye(regret.shape[1])
    draft = expect(unrelated)[0]
    draft -= draft.mean(axis=1, keepdims=True)
    draft -= draft.mean(axis=0)
    together = draft.T @ draft
    mean, weights = expect((unrelated + together / (together.diagonal().mean() + 1e-6)) / 2)

    deviation = np.sqrt((abs((values * weights).sum()) + _UNKNOWN**2) / (1 + (counts - 1).sum()))
    evidence = near**2 @ (known * (1 - 1 / counts))
    guess = np.expm1(np.clip(mean, 0, np.log1p(FAILURE))) + _CAUTION * deviation / np.sqrt(1 + 2 * evidence)
    return np.where(known, regret, quantise(guess, STEPS) + 1 / STEPS)


def _solve(multiply: Callable[[Array], Array], target: Array) -> Array:
    """Conjugate gradients, which needs only products with the covariance's two small factors."""
    solution, residual, direction = np.zeros_like(target), target.copy(), target.copy()
    error = np.vdot(residual, residual)
    while error > 1e-16:
        image = multiply(direction)
        step = error / np.vdot(direction, image)
        solution += step * direction
        residual -= step * image
        error, previous = np.vdot(residual, residual), error
        direction = residual + error / previous * direction
    return solution
