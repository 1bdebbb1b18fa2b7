"""What the unmeasured cells of a table would probably say.

A Gaussian process over (problem, candidate). Its kernel is a product: how alike the two shapes are, times
how alike the two labels are. Each problem has a free offset, so only comparisons within a row count.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlgo.gemm.problem import Problem

Matrix = NDArray[np.float32]

# Shares of the variance: the same on every shape, smooth over shapes, and peculiar to one shape.
_GLOBAL, _SMOOTH, _LOCAL = 0.5, 1.0, 0.25
_REACH = 1.6  # of the smooth part, in standard deviations of the log dimensions
_KINSHIP = 0.7  # the share of a candidate's behaviour that its label explains
_KNEE = 0.4  # regret above this is compressed: it matters that a candidate loses, not by how much
_WORST = 2.5  # a failure's regret
_PRIOR_SCALE, _PRIOR_CELLS = 0.2, 10
_STEPS, _TOLERANCE = 60, 0.03


@dataclass(frozen=True, slots=True)
class Estimate:
    """Arrays of (problems, candidates)."""

    regret: Matrix  # about log(time / the best measured in its row), or against the best expected if none is
    doubt: Matrix  # its standard deviation, zero for a measured cell


def estimate(problems: Sequence[Problem], labels: Sequence[str], times: NDArray[np.float64]) -> Estimate:
    """`times` has NaN for a cell that was not measured and infinity for one that failed."""
    seen = ~np.isnan(times)
    best = np.where(np.isfinite(times), times, np.inf).min(axis=1, keepdims=True)
    usable = seen & np.isfinite(best)
    with np.errstate(invalid="ignore"):
        losses = np.where(usable, np.minimum(np.log(times / best), _WORST), 0)
    known = (_KNEE * np.log1p(losses / _KNEE)).astype(np.float32)
    mask = usable.astype(np.float32)
    counts = np.maximum(mask.sum(axis=1, keepdims=True), 1)
    shapes, kin = _shape_kernel(problems), _label_kernel(labels)
    across = _GLOBAL + _SMOOTH * shapes + _LOCAL * np.eye(len(problems), dtype=np.float32)

    def centred(values: Matrix) -> Matrix:
        return (values - (values * mask).sum(axis=1, keepdims=True) / counts) * mask  # type: ignore[no-any-return]

    weights = _solve(lambda values: centred(across @ values @ kin), centred(known))
    mean = across @ weights @ kin
    offset = ((known - mean) * mask).sum(axis=1, keepdims=True) / counts
    mean += np.where(np.isfinite(best), offset, -mean.min(axis=1, keepdims=True))

    # The exact variance costs the square of the cells measured. This counts the evidence for each part.
    freedom = (counts - 1).sum()
    scale = ((known * weights).sum() + _PRIOR_CELLS * _PRIOR_SCALE**2) / (freedom + _PRIOR_CELLS)
    compared = mask * (1 - 1 / counts)
    direct, related = compared, np.minimum(compared @ kin**4, 1)
    evidence = (direct + related) / 2
    variance = (
        _GLOBAL / (1 + evidence.sum(axis=0) / 2)
        + _SMOOTH / (1 + 2 * shapes**2 @ evidence)
        + _LOCAL * (1 - _KINSHIP * related)
    )
    return Estimate(np.where(seen, known, mean), np.where(seen, 0, np.sqrt(scale * variance)))


def shape_distances(problems: Sequence[Problem]) -> Matrix:
    """Between every two problems, in standard deviations of their log dimensions."""
    logs = np.log2(np.array([problem.shape for problem in problems], dtype=np.float32))
    points = (logs - logs.mean(axis=0)) / np.maximum(logs.std(axis=0), 1)
    squares = (points**2).sum(axis=1)
    return np.sqrt(np.maximum(squares[:, None] + squares - 2 * points @ points.T, 0))  # type: ignore[no-any-return]


def _shape_kernel(problems: Sequence[Problem]) -> Matrix:
    scaled = shape_distances(problems) * (3**0.5 / _REACH)
    kernel: Matrix = (1 + scaled) * np.exp(-scaled)  # Matérn 3/2: winners change abruptly
    return kernel


def _label_kernel(labels: Sequence[str]) -> Matrix:
    """Labels are alike as far as their numbers are, and half as alike if their words differ."""
    numbers = [[float(digits) for digits in re.findall(r"[0-9]{1,9}", label)[:16]] for label in labels]
    points = np.zeros((len(labels), max(map(len, numbers))), dtype=np.float32)
    for point, values in zip(points, numbers, strict=True):
        point[: len(values)] = np.log2(np.add(values, 1))
    distances = np.zeros((len(labels), len(labels)), dtype=np.float32)
    varying = [column / column.std() for column in points.T if column.std() > 1e-3]
    for column in varying:
        distances += np.abs(column[:, None] - column) / len(varying)
    _, words = np.unique([re.sub(r"[0-9]+", "", label) for label in labels], return_inverse=True)
    alike = np.exp(-distances) * np.where(words[:, None] == words, 1, 0.5)
    return (_KINSHIP * alike + (1 - _KINSHIP) * np.eye(len(labels))).astype(np.float32)  # type: ignore[no-any-return]


def _solve(multiply: Callable[[Matrix], Matrix], target: Matrix) -> Matrix:
    """Conjugate gradients, which needs only products with the kernel's two small factors."""
    solution, residual, direction = np.zeros_like(target), target.copy(), target.copy()
    error = start = float(np.vdot(residual, residual))
    for _ in range(_STEPS):
        if error <= _TOLERANCE**2 * start:
            break
        image = multiply(direction)
        step = error / float(np.vdot(direction, image))
        solution += step * direction
        residual -= step * image
        error, previous = float(np.vdot(residual, residual)), error
        direction = residual + error / previous * direction
    return solution
