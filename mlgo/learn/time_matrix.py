"""A table of times as arrays."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mlgo.learn.geometry import Array


@dataclass(frozen=True, slots=True)
class TimeMatrix:
    """A table of one data type, with a row for each distinct shape and a column for each candidate."""

    shapes: Array
    times: Array  # NaN where a cell was not measured, and infinite where it failed
    weights: Array
    errors: Array  # the standard error of each time's logarithm
    default: int | None = None  # the column that is every row's baseline, if one is
    defers: bool = False  # the default is ACL's own choice

    @property
    def avoidable(self) -> Array:
        """The cells that failed, in rows where not all did."""
        failed = np.isinf(self.times)
        return failed & ~failed.all(axis=1, keepdims=True)

    @property
    def noise(self) -> float:
        """The typical error of a row's best time. Close calls are finalists, and so are timed best."""
        best = np.nan_to_num(self.times, nan=np.inf).argmin(axis=1)
        return float(np.median(self.errors[np.arange(len(best)), best]))

    def rows(self, rows: Array) -> Self:
        arrays = self.shapes, self.times, self.weights, self.errors
        shapes, times, weights, errors = (array[rows] for array in arrays)
        return type(self)(shapes, times, weights, errors, self.default, self.defers)

    def columns(self, columns: list[int]) -> Self:
        default = columns.index(self.default) if self.default in columns else None
        return replace(self, times=self.times[:, columns], errors=self.errors[:, columns], default=default)

    def only(self, columns: list[int]) -> Self:
        """These columns, on the rows where one of them was tried."""
        return self.columns(columns).rows(np.flatnonzero(~np.isnan(self.times[:, columns]).all(axis=1)))
