"""Regret, log(time / best time), for every cell of a table, measured or not.

Missing cells come from a Gaussian process. `complete` solves it to the last digits, so that a model does not
depend on the machine that trained it. `estimate` solves it roughly, and quickly enough to plan each round by.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mlgo.gemm.config import Candidate
from mlgo.gemm.problem import Problem
from mlgo.learn.gaussian_process import (
    Array,
    GaussianProcess,
    LowRank,
    laplacian_kernel,
    quantise,
)
from mlgo.learn.shapes import Shapes
from mlgo.trees.scores import FAILURE_REGRET

STEPS = 1024  # regret is kept as a multiple of 1 / STEPS

# The process of `complete`.
_UNKNOWN = 0.3  # the least regret of a cell about which nothing is known
_NEAR_BEST = 0.1  # in regret
_COMPLETE_TOLERANCE = 1e-9
_SHARED, _OWN, _NOISE = 0.3, 0.15, 0.05  # variances, beside 1 for the part that is smooth over shapes
_CAUTION = 1.0  # standard deviations added where a candidate was measured on no shape nearby
_MOST_ROWS, _MOST_CANDIDATES = 400, 48  # in one process

# The process of `estimate`.
# Shares of the variance: the same on every shape, smooth over shapes, and peculiar to one shape.
_GLOBAL, _SMOOTH, _LOCAL = 0.5, 1.0, 0.25
_LENGTH_SCALE = 1.6  # of the smooth part, in standard deviations of the log dimensions
_EXPLAINED = 0.7  # the share of a candidate's behaviour that its parameters explain
_OTHER_KIND = 0.5  # how alike two candidates of different kinds can be
_KNEE = 0.4  # regret above this is compressed: it matters that a candidate loses, not by how much
_MOST_ESTIMATED_REGRET = 2.5  # which a failure has too
_PRIOR_STD, _PRIOR_CELLS = 0.2, 10  # of the regret, until there are cells enough to show it
_JITTER = 1e-4
_ESTIMATE_ITERATIONS, _ESTIMATE_TOLERANCE = 60, 0.03  # a rough solution ranks cells as well as an exact one


@dataclass(frozen=True, slots=True)
class Estimate:
    """What each cell would probably say, as arrays of (problems, candidates)."""

    regret: Array  # about log(time / the best measured in its row), or against the best expected if none is
    std: Array  # zero for a measured cell


def measured_regret(times: Array) -> Array:
    """Each cell's regret: NaN where it was not measured, and infinite where it failed."""
    best = np.fmin.reduce(times, axis=1, keepdims=True)
    return np.log(times) - np.log(np.where(np.isfinite(best), best, 1))


def measured_or_slowest(times: Array) -> Array:
    """Finite regret, with nothing estimated: a cell with no time is no better than its row's slowest."""
    regret = quantise(measured_regret(times), STEPS)
    ran, missing = np.isfinite(regret), np.isnan(regret)
    slowest = np.where(ran, regret, 0).max(axis=1, keepdims=True)
    return np.where(ran, regret, np.maximum(slowest, np.where(missing, _UNKNOWN, FAILURE_REGRET)))


def complete(shapes: Shapes, times: Array) -> Array:
    """Finite regret. An unmeasured cell never comes out as good as the best measured one of its row."""
    regret, ran, missing = measured_or_slowest(times), np.isfinite(times), np.isnan(times)
    # Only candidates that come near the best could be chosen, so the others are not worth estimating.
    merit = (ran * np.maximum(_NEAR_BEST - regret, 0) * STEPS).round().sum(axis=0)
    columns = np.argsort(-merit, kind="stable")[:_MOST_CANDIDATES]
    points = shapes.coordinates * shapes.inverse_length_scales
    anchored = np.flatnonzero(ran[:, columns].any(axis=1))
    for rows in _neighbourhoods(points, anchored):
        block = np.ix_(rows, columns)
        if missing[block].any():
            regret[block] = _complete_block(points[rows], regret[block], ~missing[block])
    return regret


def estimate(
    problems: Sequence[Problem], candidates: Sequence[Candidate], times: Array, *, landmarks: int = 128
) -> Estimate:
    """Estimate every cell. `times` has NaN for one that was not measured and infinity for one that failed.

    Many problems are compared through `landmarks` of them, so that the cost grows only as their number does.
    """
    seen = ~np.isnan(times)
    best = np.where(np.isfinite(times), times, np.inf).min(axis=1, keepdims=True)
    known = seen & np.isfinite(best)
    with np.errstate(invalid="ignore"):
        regret = np.where(known, np.minimum(np.log(times / best), _MOST_ESTIMATED_REGRET), 0)
    values = (_KNEE * np.log1p(regret / _KNEE)).astype(np.float32)
    points, alike = _standardised(problems), _candidate_covariance(candidates)

    shapes = _shape_covariance(points, lambda near: _GLOBAL + _SMOOTH * near, landmarks, own=_LOCAL)
    posterior = GaussianProcess(shapes, noise=0).fill(
        values, known, alike, tolerance=_ESTIMATE_TOLERANCE, steps=_ESTIMATE_ITERATIONS
    )
    mean = posterior.mean - np.where(np.isfinite(best), 0, posterior.mean.min(axis=1, keepdims=True))
    scale = posterior.variance_scale(_PRIOR_STD, _PRIOR_CELLS)
    variance = scale * _unexplained_variance(known, points, alike, landmarks)
    return Estimate(np.where(seen, values, mean), np.where(seen, 0, np.sqrt(variance)))


def shape_distances(problems: Sequence[Problem]) -> Array:
    """The distance between every two problems, in standard deviations of their log dimensions."""
    points = _standardised(problems)
    return _distances(points, points)


def best_single(shapes: Shapes, times: Array, counts: Array) -> int:
    """The one column that would run a whole network in the least time, of those that fail least.

    A cell that was not measured counts as the learner estimates it.
    """
    best = np.fmin.reduce(times, axis=1)
    regret = np.where(np.isfinite(times), measured_regret(times), complete(shapes, times))
    totals = counts * np.where(best < np.inf, best, 0) @ np.exp(regret)
    return int(np.lexsort((totals, np.isinf(times).sum(axis=0)))[0])


def _neighbourhoods(points: Array, rows: Array) -> Iterator[Array]:
    if len(rows) <= _MOST_ROWS:
        yield rows
    else:
        widest = np.ptp(points[rows], axis=0).argmax()
        for half in np.array_split(rows[np.argsort(points[rows, widest], kind="stable")], 2):
            yield from _neighbourhoods(points, half)


def _complete_block(points: Array, regret: Array, known: Array) -> Array:
    values = np.log1p(regret)  # it matters that a candidate loses badly, not how badly
    near = laplacian_kernel(points, points)
    process = GaussianProcess(_SHARED + near + _OWN * np.eye(len(points)), _NOISE)

    # The first pass takes the candidates as unrelated, and shows which of them rise and fall together.
    unrelated = np.eye(regret.shape[1])
    draft = np.where(
        known, values, process.fill(values, known, unrelated, tolerance=_COMPLETE_TOLERANCE).mean
    )
    draft -= draft.mean(axis=1, keepdims=True)
    draft -= draft.mean(axis=0)
    together = draft.T @ draft
    related = (unrelated + together / (together.diagonal().mean() + 1e-6)) / 2
    posterior = process.fill(values, known, related, tolerance=_COMPLETE_TOLERANCE)

    std = np.sqrt(posterior.variance_scale(_UNKNOWN, prior_cells=1))
    evidence = near**2 @ (known * (1 - 1 / known.sum(axis=1, keepdims=True)))
    expected = np.expm1(np.clip(posterior.mean, 0, np.log1p(FAILURE_REGRET)))
    guess = expected + _CAUTION * std / np.sqrt(1 + 2 * evidence)
    return np.where(known, regret, quantise(guess, STEPS) + 1 / STEPS)


def _standardised(problems: Sequence[Problem]) -> Array:
    logs = np.column_stack(list(Shapes.of(problems).logs.values())).astype(np.float32)
    return (logs - logs.mean(axis=0)) / np.maximum(logs.std(axis=0), 1)  # type: ignore[no-any-return]


def _distances(a: Array, b: Array) -> Array:
    squares = (a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) - 2 * a @ b.T
    return np.sqrt(np.maximum(squares, 0))  # type: ignore[no-any-return]


def _unexplained_variance(known: Array, points: Array, alike: Array, landmarks: int) -> Array:
    """Each cell's variance, from a count of the evidence for each part of it.

    The exact one would cost the square of the cells measured.
    """
    mask = known.astype(np.float32)
    compared = mask * (1 - 1 / np.maximum(mask.sum(axis=1, keepdims=True), 1))  # a lone cell shows nothing
    related = np.minimum(compared @ alike**4, 1)
    evidence = (compared + related) / 2
    return (  # type: ignore[no-any-return]
        _GLOBAL / (1 + evidence.sum(axis=0) / 2)
        + _SMOOTH / (1 + 2 * np.maximum(_shape_covariance(points, np.square, landmarks) @ evidence, 0))
        + _LOCAL * (1 - _EXPLAINED * related)
    )


def _shape_covariance(
    points: Array, of_kernel: Callable[[Array], Array], landmarks: int, own: float = 0
) -> Array | LowRank:
    """The covariance of every two shapes, plus each one's `own`. For many, it is Nyström's estimate."""
    if len(points) <= 2.5 * landmarks:
        exact: Array = of_kernel(_matern(points, points)) + own * np.eye(len(points), dtype=np.float32)
        return exact
    rows = np.linspace(0, len(points) - 1, landmarks).astype(int)
    across = of_kernel(_matern(points, points[rows])).astype(float)
    lower = np.linalg.cholesky(across[rows] + _JITTER * np.eye(landmarks))
    factor = across @ np.linalg.inv(lower).T
    unexplained = np.maximum(of_kernel(np.ones(1)) - (factor**2).sum(axis=1), 0)
    return LowRank(factor.astype(np.float32), (unexplained + own).astype(np.float32))


def _matern(a: Array, b: Array) -> Array:
    """The Matérn 3/2 kernel, since winners change abruptly."""
    scaled = _distances(a, b) * (3**0.5 / _LENGTH_SCALE)
    return (1 + scaled) * np.exp(-scaled)


def _candidate_covariance(candidates: Sequence[Candidate]) -> Array:
    """Candidates are alike as far as their parameters are. One that a candidate lacks counts as zero."""
    names = sorted({name for candidate in candidates for name in candidate.parameters})
    columns = (np.log2([1 + candidate.parameters.get(name, 0) for candidate in candidates]) for name in names)
    varying = [(column / column.std()).astype(np.float32) for column in columns if np.ptp(column)]
    distances = np.zeros((len(candidates), len(candidates)), dtype=np.float32)
    for column in varying:
        distances += np.abs(column[:, None] - column) / len(varying)
    _, kinds = np.unique([candidate.kind for candidate in candidates], return_inverse=True)
    alike = np.exp(-distances) * np.where(kinds[:, None] == kinds, 1, _OTHER_KIND)
    return (_EXPLAINED * alike + (1 - _EXPLAINED) * np.eye(len(candidates))).astype(np.float32)  # type: ignore[no-any-return]
