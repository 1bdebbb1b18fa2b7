"""What the unmeasured cells of a table would probably say, quickly enough to plan each round by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mlgo.gemm.candidate import Candidate
from mlgo.gemm.problem import Problem
from mlgo.learn.gaussian_process import GaussianProcess, LowRank
from mlgo.learn.geometry import Array

# Shares of the variance: the same on every shape, smooth over shapes, and peculiar to one shape.
_GLOBAL, _SMOOTH, _LOCAL = 0.5, 1.0, 0.25
_LENGTH_SCALE = 1.6  # of the smooth part, in standard deviations of the log dimensions
_EXPLAINED = 0.7  # the share of a candidate's behaviour that its parameters explain
_OTHER_KIND = 0.5  # how alike two candidates of different kinds can be
_KNEE = 0.4  # regret above this is compressed: it matters that a candidate loses, not by how much
_FAILURE_REGRET = 2.5
_PRIOR_STD, _PRIOR_CELLS = 0.2, 10  # of the regret, until there are cells enough to show it
_LANDMARKS = 128  # through which many shapes are compared, so that the cost grows only as their number does
_JITTER = 1e-4
_STEPS, _TOLERANCE = 60, 0.03  # a rough solution ranks cells as well as an exact one


@dataclass(frozen=True, slots=True)
class Estimate:
    """Arrays of (problems, candidates)."""

    regret: Array  # about log(time / the best measured in its row), or against the best expected if none is
    std: Array  # zero for a measured cell


def estimate(problems: Sequence[Problem], candidates: Sequence[Candidate], times: Array) -> Estimate:
    """`times` has NaN for a cell that was not measured and infinity for one that failed."""
    seen = ~np.isnan(times)
    best = np.where(np.isfinite(times), times, np.inf).min(axis=1, keepdims=True)
    known = seen & np.isfinite(best)
    with np.errstate(invalid="ignore"):
        regret = np.where(known, np.minimum(np.log(times / best), _FAILURE_REGRET), 0)
    values = (_KNEE * np.log1p(regret / _KNEE)).astype(np.float32)
    points, alike = _points(problems), _candidate_covariance(candidates)

    shapes = _covariance(points, lambda near: _GLOBAL + _SMOOTH * near, own=_LOCAL)
    posterior = GaussianProcess(shapes, noise=0).fill(
        values, known, alike, tolerance=_TOLERANCE, steps=_STEPS
    )
    mean = posterior.mean - np.where(np.isfinite(best), 0, posterior.mean.min(axis=1, keepdims=True))
    variance = posterior.variance_scale(_PRIOR_STD, _PRIOR_CELLS) * _unexplained(known, points, alike)
    return Estimate(np.where(seen, values, mean), np.where(seen, 0, np.sqrt(variance)))


def shape_distances(problems: Sequence[Problem]) -> Array:
    """Between every two problems, in standard deviations of their log dimensions."""
    points = _points(problems)
    return _distances(points, points)


def _points(problems: Sequence[Problem]) -> Array:
    logs = np.log2(np.array([problem.shape for problem in problems], dtype=np.float32))
    return (logs - logs.mean(axis=0)) / np.maximum(logs.std(axis=0), 1)  # type: ignore[no-any-return]


def _distances(a: Array, b: Array) -> Array:
    squares = (a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) - 2 * a @ b.T
    return np.sqrt(np.maximum(squares, 0))  # type: ignore[no-any-return]


def _unexplained(known: Array, points: Array, alike: Array) -> Array:
    """Each cell's variance, from a count of the evidence for each part of it.

    The exact one would cost the square of the cells measured.
    """
    mask = known.astype(np.float32)
    compared = mask * (1 - 1 / np.maximum(mask.sum(axis=1, keepdims=True), 1))  # a lone cell shows nothing
    related = np.minimum(compared @ alike**4, 1)
    evidence = (compared + related) / 2
    return (  # type: ignore[no-any-return]
        _GLOBAL / (1 + evidence.sum(axis=0) / 2)
        + _SMOOTH / (1 + 2 * np.maximum(_covariance(points, np.square) @ evidence, 0))
        + _LOCAL * (1 - _EXPLAINED * related)
    )


def _covariance(points: Array, of_nearness: Callable[[Array], Array], own: float = 0) -> Array | LowRank:
    """Between every two shapes, with a variance of each one's `own`. For many, it is Nyström's estimate."""
    if len(points) <= 2.5 * _LANDMARKS:
        exact: Array = of_nearness(_nearness(points, points)) + own * np.eye(len(points), dtype=np.float32)
        return exact
    rows = np.linspace(0, len(points) - 1, _LANDMARKS).astype(int)
    across = of_nearness(_nearness(points, points[rows])).astype(float)
    lower = np.linalg.cholesky(across[rows] + _JITTER * np.eye(_LANDMARKS))
    factor = across @ np.linalg.inv(lower).T
    unexplained = np.maximum(of_nearness(np.ones(1)) - (factor**2).sum(axis=1), 0)
    return LowRank(factor.astype(np.float32), (unexplained + own).astype(np.float32))


def _nearness(a: Array, b: Array) -> Array:
    """Matérn 3/2, since winners change abruptly."""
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
