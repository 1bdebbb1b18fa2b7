"""The one Gaussian process.

Its values form a table: a row for each shape, a column for each candidate. The covariance of two cells is a
product: how alike their shapes are, times how alike their candidates are. The planner and the learner use it
to fill in a sparse table, and the teacher to extend a full one.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import scipy
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True, slots=True)
class Posterior:
    mean: Array  # of every cell
    misfit: float  # the sum of the known cells' squared errors, each against its prior variance
    degrees_of_freedom: int

    def variance_scale(self, prior_std: float, prior_cells: int) -> float:
        """The factor that fits the covariance to the values, drawn towards a guess worth `prior_cells`."""
        return (self.misfit + prior_cells * prior_std**2) / (self.degrees_of_freedom + prior_cells)


@dataclass(frozen=True, slots=True)
class LowRank:
    """The matrix `factor @ factor.T` plus a diagonal, which is never written out. Only `fill` takes one."""

    factor: Array
    diagonal: Array

    def __matmul__(self, table: Array) -> Array:
        return self.factor @ (self.factor.T @ table) + self.diagonal[:, None] * table  # type: ignore[no-any-return]


class GaussianProcess:
    def __init__(self, shape_covariance: Array | LowRank, noise: float) -> None:
        """`noise` is the variance of one timing, on the scale of `shape_covariance`."""
        self._shapes, self._noise = shape_covariance, noise

    def fill(
        self,
        values: Array,
        known: Array,
        candidate_covariance: Array,
        *,
        tolerance: float,
        steps: int | None = None,
    ) -> Posterior:
        """The whole table, from the cells that are `known`.

        A sparse row may lack its true best, so each row has a free offset and only differences within it
        count. Conjugate gradients needs only products with the covariance's two small factors.
        """
        mask = known.astype(values.dtype)
        counts = np.maximum(mask.sum(axis=1, keepdims=True), 1)

        def row_means(table: Array) -> Array:
            return (table * mask).sum(axis=1, keepdims=True) / counts  # type: ignore[no-any-return]

        def differences(table: Array) -> Array:
            return ((table - row_means(table)) * mask).ravel()  # type: ignore[no-any-return]

        def spread(weights: Array) -> Array:
            return self._shapes @ weights.reshape(values.shape) @ candidate_covariance  # type: ignore[no-any-return]

        covariance = scipy.sparse.linalg.LinearOperator(
            (values.size, values.size),
            matvec=lambda weights: differences(spread(weights)) + self._noise * weights,
            dtype=values.dtype,
        )
        weights, _ = scipy.sparse.linalg.cg(covariance, differences(values), rtol=tolerance, maxiter=steps)
        mean = spread(weights)
        misfit = abs(float(values.ravel() @ weights))
        return Posterior(mean + row_means(values - mean), misfit, int((counts - 1).sum()))

    # The rest take a full table, and its candidates as unrelated, so that one factorisation serves them all.

    def weights(self, values: Array) -> Array:
        """The weights that, multiplied by other shapes' covariance with the table's, give their values."""
        return scipy.linalg.cho_solve(self._cholesky, values, check_finite=False)  # type: ignore[no-any-return]

    def leave_one_out(self, values: Array) -> Array:
        """What is expected of each row when it is left out."""
        precision = self.weights(np.eye(len(values)))
        return values - precision @ values / precision.diagonal()[:, None]  # type: ignore[no-any-return]

    def negative_log_likelihood(self, values: Array) -> float:
        """Twice one column's negative log likelihood, up to a constant, at the covariance's best scale."""
        misfit = np.vdot(values, self.weights(values)) + 1e-9  # so that equal values have a logarithm
        log_determinant = 2 * np.log(self._cholesky[0].diagonal()).sum()
        return float(len(values) * np.log(misfit) + log_determinant)

    @cached_property
    def _cholesky(self) -> tuple[Array, bool]:
        assert not isinstance(self._shapes, LowRank)
        noisy = self._shapes + self._noise * np.eye(len(self._shapes))
        return scipy.linalg.cho_factor(noisy, check_finite=False)  # type: ignore[no-any-return]


def laplacian_kernel(points: Array, others: Array) -> Array:
    """A covariance that is rough and follows the axes, as tile edges and a tree's splits do."""
    distances: Array = scipy.spatial.distance.cdist(points, others, "cityblock")
    return np.exp(np.negative(distances, out=distances), out=distances)


def quantise(values: Array, steps: int) -> Array:
    """Round away the last bits, in which one machine's BLAS and logarithms differ from another's."""
    return np.rint(values * steps) / steps  # type: ignore[no-any-return]
