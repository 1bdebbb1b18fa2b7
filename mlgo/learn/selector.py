"""The learner as a scikit-learn estimator."""

import math
from collections.abc import Sequence
from dataclasses import astuple, replace
from numbers import Integral
from statistics import geometric_mean
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_consistent_length, check_is_fitted
from threadpoolctl import threadpool_limits

from mlgo.errors import MlgoError
from mlgo.gemm.config import Candidate
from mlgo.gemm.expression import ALWAYS, familiarity
from mlgo.gemm.keys import GEMM, MAX_DIMENSION, require_key_names
from mlgo.gemm.problem import Problem, keys_of
from mlgo.learn.dataset import TimeMatrix, apparent_noise
from mlgo.learn.gaussian_process import Array
from mlgo.learn.grow import relabel
from mlgo.learn.policy import fit
from mlgo.learn.shapes import Shapes
from mlgo.tables.limits import require_trainable
from mlgo.trees.entry import Option, reachable
from mlgo.trees.formula import is_shortlist
from mlgo.trees.scores import share_of_best
from mlgo.trees.tree import leaves, outline


class KernelSelector(BaseEstimator):  # type: ignore[misc]
    """A small decision tree that picks a fast candidate for a shape, trained to lose the least time.

    `X` has a row for each shape: m, n, k and optionally b, in that order or as columns of those names.
    With `keys`, or as a data frame that lacks m, n or k, it has a column for each key: of whole numbers,
    of booleans or of strings. A flag or word that `fit` never saw gets the best single candidate.
    `y` has that shape's time for each candidate, in any unit: NaN if it was not measured, and infinite,
    zero or negative if it failed. A data frame's columns name the candidates; otherwise they are numbered.
    If those names hold tile sizes, as `avx_16x4` does, a cost formula replaces the tree where it does better.

    Parameters
    ----------
    keys : list of str or None
        The names of the columns of `X` that the choice may depend on.
    max_leaves : int or None
        A cap on the tree, with each pin counted as four leaves. Below it, the size is cross-validated.
    random_state : int, RandomState or None
        The same seed and data give the same tree.

    Attributes
    ----------
    candidates_ : ndarray of shape (candidates,)
    n_leaves_ : int
    pins_ : dict
        The winners of the training shapes on which the tree is overruled, by their keys' values.
    """

    def __init__(
        self, *, keys: Sequence[str] | None = None, max_leaves: int | None = None, random_state: Any = 0
    ) -> None:
        self.keys = keys
        self.max_leaves = max_leaves
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:  # noqa: N803
        """Fit the tree. `sample_weight` is how often each shape runs. Repeats merge, by mean log time."""
        if self.max_leaves is not None and not (
            isinstance(self.max_leaves, Integral) and self.max_leaves > 0
        ):
            raise ValueError(f"max_leaves is {self.max_leaves!r}, but it must be None, or 1 or more")
        require_trainable(rows := len(np.asarray(X)), np.size(y) // max(rows, 1))  # before either is copied
        shapes = _shapes(X, self.keys)
        times = _times(y)
        weights = np.ones(len(shapes)) if sample_weight is None else _weights(sample_weight)
        check_consistent_length(shapes.rows, times, weights)
        candidates = np.asarray(getattr(y, "columns", range(times.shape[1])))
        labels = tuple(Candidate(name if isinstance(name, str) else "") for name in candidates)
        matrix = TimeMatrix(shapes, times, weights, np.zeros_like(times), labels)
        if not len(ran := np.flatnonzero(np.isfinite(times[weights > 0]).any(axis=0))):
            raise ValueError("y has no positive time on a shape of positive weight")
        matrix = _merged(matrix.rows((weights > 0) & ~np.isnan(times).all(axis=1)))
        seed = self.random_state
        seed = int(seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31))
        errors = np.full(matrix.times.shape, apparent_noise(matrix.shapes, matrix.times))
        matrix = replace(matrix, errors=errors).columns(ran.tolist())
        with threadpool_limits(1):  # on matrices this small, more threads only wait for each other
            fitted = fit(matrix, self.max_leaves, seed, guardable=range(len(ran)))
        self.candidates_ = candidates
        self._policy, self._ran, self._keys = fitted, ran, shapes.keys
        self._familiar = familiarity(shapes.keys, matrix.shapes.rows)
        self._pins = {matrix.shapes.rows[row]: ran[column] for row, column in fitted.pins.items()}
        self.pins_ = {shape: self.candidates_[column] for shape, column in self._pins.items()}
        self.n_leaves_ = len(leaves(fitted.tree))
        return self

    def predict(self, X: ArrayLike) -> Array:  # noqa: N803
        """One of `candidates_` for each shape."""
        columns = self._columns(X)
        return self.candidates_[columns]

    def score(self, X: ArrayLike, y: ArrayLike) -> float:  # noqa: N803
        """Best time ÷ chosen time, as a geometric mean.

        A choice that was not measured counts as its row's slowest, and one that failed as at least 7 times
        its best. Rows with fewer than two candidates tried are left out; if all are, the score is NaN.
        """
        columns = self._columns(X)
        times = _times(y.reindex(columns=self.candidates_) if hasattr(y, "reindex") else y)
        if times.shape != (len(columns), len(self.candidates_)):
            raise ValueError(f"y has the shape {times.shape}, not {len(columns), len(self.candidates_)}")
        rows = [{str(c): time for c, time in enumerate(row) if not np.isnan(time)} for row in times.tolist()]
        shares = [share_of_best(row, str(column)) for row, column in zip(rows, columns, strict=True)]
        known = [share for share in shares if share is not None]
        return geometric_mean(known) if known else math.nan

    def describe(self) -> str:
        """The tree, less its pins, as lines of if, elif and else."""
        check_is_fitted(self)
        policy, names = self._policy, self.candidates_[self._ran]

        def leaf(ranking: tuple[int, ...]) -> str:
            if is_shortlist(ranking, policy.formula):
                return f"the cheapest by formula of {', '.join(str(names[column]) for column in ranking)}"
            options = [Option(column, policy.condition(column)) for column in ranking]
            *guarded, last = reachable([*options, Option(policy.columns[0], ALWAYS)])
            return "".join(f"{names[c]} if {condition}, else " for c, condition in guarded) + str(
                names[last[0]]
            )

        return "\n".join(map(str, outline(relabel(policy.tree, leaf))))

    def _columns(self, table: ArrayLike) -> Array:
        check_is_fitted(self)
        shapes = _shapes(table, None if self._keys == GEMM else self._keys.names)
        if shapes.keys != self._keys:
            kinds = ", ".join(f"{name}, a {kind}" for name, kind in zip(*astuple(self._keys), strict=True))
            raise ValueError(f"X must have the keys that `fit` saw: {kinds}")
        by_tree = np.where(shapes.meet(self._familiar), self._policy.choices(shapes), self._policy.columns[0])
        return np.array(list(map(self._pins.get, shapes.rows, self._ran[by_tree])))


def _shapes(table: Any, keys: Sequence[str] | None) -> Shapes:
    columns = list(getattr(table, "columns", ()))
    is_named = bool(columns) and all(isinstance(name, str) for name in columns)
    if keys is None and (not is_named or {name.lower() for name in columns} >= set("mnk")):
        return _gemm_shapes(table)
    require_key_names(keys := tuple(keys or columns))
    if is_named and (missing := [name for name in keys if name not in columns]):
        raise ValueError(f"X has no column {missing[0]!r}, which is a key")
    cells = check_array(np.asarray(table[list(keys)] if is_named else table, dtype=object), dtype=None)
    if cells.shape[1] != len(keys):
        raise ValueError(f"X has {cells.shape[1]} columns, but the keys are {', '.join(keys)}")
    problems = [Problem.of(**dict(zip(keys, map(_value, row), strict=True))) for row in cells]
    try:
        keys_of(problems)
    except MlgoError as error:
        raise ValueError(f"in X, {str(error).partition(':')[0]}") from None
    return Shapes.of(problems)


def _value(cell: Any) -> Any:
    value = cell.item() if isinstance(cell, np.generic) else cell
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _gemm_shapes(table: Any) -> Shapes:
    names = {str(name).lower(): name for name in getattr(table, "columns", ())}
    if names.keys() >= set("mnk"):
        table = table[[names[name] for name in "mnkb" if name in names]]
    sizes = check_array(table, dtype=float, input_name="X")
    if sizes.shape[1] not in (3, 4):
        raise ValueError(f"X has {sizes.shape[1]} columns, but a shape is m, n, k and optionally b")
    if ((sizes % 1 != 0) | (sizes < 1) | (sizes > MAX_DIMENSION)).any():
        raise ValueError(f"X must hold whole numbers from 1 to {MAX_DIMENSION}")
    return Shapes.from_rows(GEMM, np.column_stack([sizes, np.ones(len(sizes))])[:, :4].astype(int).tolist())


def _times(table: ArrayLike) -> Array:
    times = check_array(table, dtype=float, ensure_all_finite=False, input_name="y")
    return np.where(times <= 0, np.inf, times)


def _weights(values: ArrayLike) -> Array:
    weights: Array = check_array(
        values, dtype=float, ensure_2d=False, ensure_non_negative=True, input_name="sample_weight"
    )
    return weights


def _merged(matrix: TimeMatrix) -> TimeMatrix:
    """One row for each shape, in sorted order. A cell fails only if none of its repeats ran."""
    places = {shape: place for place, shape in enumerate(sorted(set(matrix.shapes.rows)))}
    shapes, rows = Shapes.from_rows(matrix.shapes.keys, list(places)), [places[x] for x in matrix.shapes.rows]
    ran = np.isfinite(matrix.times)
    logs, runs, failures = totals = np.zeros((3, len(shapes), ran.shape[1]))
    for total, cells in zip(
        totals, (np.log(np.where(ran, matrix.times, 1)), ran, np.isinf(matrix.times)), strict=True
    ):
        np.add.at(total, rows, cells)
    times = np.where(runs, np.exp(logs / np.maximum(runs, 1)), np.where(failures, np.inf, np.nan))
    return TimeMatrix(shapes, times, np.bincount(rows, matrix.weights), np.zeros_like(times), matrix.labels)
