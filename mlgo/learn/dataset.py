"""The timings of one data type as arrays, less the candidates that the file's reader cannot use."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import numpy as np

from mlgo.acl.rules import obeyed
from mlgo.errors import MlgoError
from mlgo.gemm.config import ACL_DEFAULT, Candidate, config_obstacle
from mlgo.gemm.expression import NEVER
from mlgo.gemm.ip import Reader
from mlgo.gemm.keys import GEMM
from mlgo.gemm.problem import Problem, keys_of
from mlgo.learn.gaussian_process import Array, laplacian_kernel, quantise
from mlgo.learn.shapes import Shapes
from mlgo.store.records import Table, Usage
from mlgo.tables.limits import require_trainable
from mlgo.trees.scores import Choices, Times

_MEDIAN_ERROR = 1.2  # a repeated cell has the middle of its timings, whose error is this many times a mean's

# The limits of `apparent_noise`.
_MOST_ROWS, _MOST_CANDIDATES = 300, 24  # enough for the figure, and quick
_FEWEST_ROWS, _LEAST_SHARE = 12, 0.8  # on which both of a pair must have run, and as a share of all rows
_CLOSEST_SHARE = 0.1  # of the pairs; the very closest is partly lucky
_PATTERN = 1.4  # a ratio that spreads this much more than its steps between neighbours imply has one
_MEDIAN_STEP = 0.954  # between two standard normal numbers
_MOST_NOISE = 0.2  # more is a pattern that no neighbour shows, such as divisibility

_SIMULATED_ROWS, _CLOSEST_RIVALS = 1000, 3  # of `perfect_share`


@dataclass(frozen=True, slots=True)
class TimeMatrix:
    """A table of one data type, with a row for each distinct shape and a column for each candidate."""

    shapes: Shapes
    times: Array  # NaN where a cell was not measured, and infinite where it failed
    weights: Array
    errors: Array  # the standard error of each time's logarithm
    labels: tuple[Candidate, ...]
    baseline_times: Array | None = None  # of each row, whether or not its baseline is among the columns
    baselines: tuple[int, ...] = ()  # the columns that are some row's. The first that runs is as a rule it.
    defers: bool = False  # the baseline is ACL's own choice
    pins_only: frozenset[int] = frozenset()  # the columns that no leaf may choose
    rules: tuple[str, ...] = ()  # for each column, the condition under which the bench allows it

    @property
    def avoidable(self) -> Array:
        """The cells that failed, in rows where not all did."""
        failed = np.isinf(self.times)
        return failed & ~failed.all(axis=1, keepdims=True)

    @property
    def trusted(self) -> list[int]:
        """The columns that a leaf may choose."""
        return [column for column in range(len(self.labels)) if column not in self.pins_only]

    @property
    def noise(self) -> float:
        """The typical error of a row's best time. Close calls run in more heats, and so are timed best."""
        best = np.nan_to_num(self.times, nan=np.inf).argmin(axis=1)
        return float(np.median(self.errors[np.arange(len(best)), best]))

    def rows(self, rows: Array) -> Self:
        shapes, times, weights, errors = (
            self.shapes[rows],
            self.times[rows],
            self.weights[rows],
            self.errors[rows],
        )
        own = None if self.baseline_times is None else self.baseline_times[rows]
        return replace(self, shapes=shapes, times=times, weights=weights, errors=errors, baseline_times=own)

    def columns(self, columns: list[int]) -> Self:
        return replace(
            self,
            times=self.times[:, columns],
            errors=self.errors[:, columns],
            baselines=tuple(columns.index(column) for column in self.baselines if column in columns),
            labels=tuple(self.labels[column] for column in columns),
            rules=tuple(self.rules[column] for column in columns) if self.rules else (),
            pins_only=frozenset(place for place, column in enumerate(columns) if column in self.pins_only),
        )

    def only(self, columns: list[int]) -> Self:
        """The matrix of these columns, on the rows where one of them was tried."""
        return self.columns(columns).rows(np.flatnonzero(~np.isnan(self.times[:, columns]).all(axis=1)))


@dataclass(frozen=True, slots=True)
class Dataset:
    """What one entry is trained on. It is sorted, so that the order of a table's rows has no effect."""

    dtype: str
    reader: Reader
    problems: list[Problem]
    matrix: TimeMatrix
    times: Times  # to score by: the same cells, and the baseline's even if it is barred
    baselines: Choices
    left_out: dict[str, int]

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        return self.matrix.labels


def dataset(table: Table, dtype: str, reader: Reader, images: bool) -> Dataset:
    rows = {problem: table.times[problem] for problem in sorted(p for p in table.times if p.dtype == dtype)}
    if (keys := keys_of(rows)) != GEMM and reader == "acl":
        raise MlgoError(
            f"ACL chooses only for GEMMs, and these timings have the keys {keys}: give --for mlgo"
        )
    ran = {label for row in rows.values() for label, time in row.items() if time < math.inf}
    reasons = {
        label: obstacle(label, dtype, reader, images) or (None if label in ran else "never ran")
        for label in map(Candidate, sorted({label for row in rows.values() for label in row}))
    }
    candidates = [label for label, reason in reasons.items() if not reason]
    left_out = dict(Counter(filter(None, reasons.values())))
    if table.unlisted:
        left_out["the bench no longer lists"] = len(table.unlisted)
    if not candidates:
        causes = "; ".join(f"{number} that {reason}" for reason, number in left_out.items())
        hint = ". `--for mlgo` takes any label" if reader == "acl" and ran else ""
        raise MlgoError(f"no {dtype} candidate is left to choose from: there are only {causes}{hint}")
    usable = set(candidates)
    problems = [problem for problem, row in rows.items() if not usable.isdisjoint(row)]
    require_trainable(len(problems), len(candidates))
    baselines = table.baselines(problems)
    matrix = _matrix(table, problems, candidates, baselines)
    matrix = _only_where_checked(matrix, _untrusted(table, dtype, reader, candidates))
    times = {
        p: {label: time for label, time in rows[p].items() if label in usable or label == baselines.get(p)}
        for p in problems
    }
    return Dataset(dtype, reader, problems, matrix, times, baselines, left_out)


def apparent_noise(shapes: Shapes, times: Array) -> float:
    """The standard deviation of a log time, in a table with no repeats; zero if the table does not show it.

    Where two candidates are alike, their ratio is the same on every shape but for noise. Such a ratio has no
    pattern: it differs as much between neighbouring shapes as between any two. If the table's closest pairs
    show a pattern, they differ in earnest, and it says nothing of its noise.
    """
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

    points = shapes.coordinates[rows] * shapes.inverse_length_scales
    near = quantise(laplacian_kernel(points, points), 1 << 20) - np.eye(len(rows))
    steps = np.concatenate([_neighbour_steps(ratio, near) for ratio in closest])
    spread = float(np.mean([np.nanstd(ratio) for ratio in closest]))
    sampling = 1 / math.sqrt(len(steps))  # a small table gets the benefit of the doubt, and the upper end
    noise = spread / math.sqrt(2) * (1 + sampling)
    has_pattern = spread > _PATTERN * (1 + sampling) * np.median(steps) / _MEDIAN_STEP
    return 0.0 if has_pattern or noise > _MOST_NOISE else noise


def perfect_share(matrix: TimeMatrix) -> float | None:
    """The share of best that the truly best choices would get on such timings; None if they are exact.

    A row's least time is partly luck, so no chooser scores 1. This times the table again in simulation. The
    true gaps are taken as the measured ones, narrowed until the noise widens them to what was measured.
    """
    ran = np.isfinite(matrix.times)
    if not (matrix.noise and (rows := ran.sum(axis=1) > 1).any()):
        return None
    logs = np.log(np.where(ran, matrix.times, np.nan)[rows])
    logs = np.tile(logs, (copies := 1 + _SIMULATED_ROWS // len(logs), 1))
    luck = np.random.RandomState(0).normal(size=logs.shape) * np.tile(matrix.errors[rows], (copies, 1))

    def gap_to_rivals(table: Array) -> float:
        ordered = np.sort(table, axis=1)
        return float(np.nanmean(ordered[:, 1 : 1 + _CLOSEST_RIVALS] - ordered[:, :1]))

    retimed, measured_gap = (scale * logs + luck for scale in np.linspace(0, 1, 21)), gap_to_rivals(logs)
    again = min(retimed, key=lambda table: abs(gap_to_rivals(table) - measured_gap))
    truly_best = again[np.arange(len(again)), np.nanargmin(logs, axis=1)]
    return round(math.exp(np.mean(np.nanmin(again, axis=1) - truly_best)), 3)


def _matrix(
    table: Table, problems: list[Problem], candidates: list[Candidate], baselines: Choices
) -> TimeMatrix:
    shapes = Shapes.of(problems)
    measured = (table.times[problem] for problem in problems)
    times = np.array([[row.get(label, math.nan) for label in candidates] for row in measured])
    weights = np.array([table.usage.get(problem, Usage()).count for problem in problems], dtype=float)
    errors = np.full(times.shape, apparent_noise(shapes, times) if table.noise is None else table.noise)
    rows = {problem: row for row, problem in enumerate(problems)}
    columns: dict[str, int] = {label: column for column, label in enumerate(candidates)}
    for (problem, label), rounds in table.rounds.items():
        if problem in rows and label in columns:
            errors[rows[problem], columns[label]] *= min(_MEDIAN_ERROR / math.sqrt(rounds), 1)
    allowed = {rule.candidate: rule.condition for rule in table.rules.get(problems[0].dtype, ())}
    rules = tuple(allowed.get(label, NEVER) for label in candidates) if allowed else ()
    matrix = TimeMatrix(shapes, times, weights, errors, tuple(candidates), rules=rules)
    if not (order := [columns[label] for label in by_precedence(baselines, table) if label in columns]):
        return matrix
    return replace(
        matrix,
        baseline_times=np.array([table.times[p].get(baselines.get(p, ""), math.nan) for p in problems]),
        baselines=tuple(order),
        defers=set(baselines.values()) == {ACL_DEFAULT},
    )


def by_precedence(baselines: Choices, table: Table) -> list[str]:
    """The candidates that are baselines, in the bench's order. With no rules, that is the first that runs."""
    labels = set(baselines.values())
    if labels and (rules := table.rules.get(next(iter(baselines)).dtype)):
        return [rule.candidate for rule in rules if rule.candidate in labels]

    def times_passed_over(label: str) -> int:
        return sum(
            table.times.get(p, {}).get(label) != math.inf for p, own in baselines.items() if own != label
        )

    return sorted(sorted(labels), key=times_passed_over)


def _untrusted(table: Table, dtype: str, reader: Reader, candidates: list[Candidate]) -> list[int]:
    """The columns that may be chosen only where they have run.

    ACL stops an application that has an image config for weights that change, or are too large. And what gave
    a wrong product on one shape may do so on any. The baseline is exempt if nothing else is left.
    """
    images = {c for c in candidates if reader == "acl" and c.config and c.config.export_cl_image}
    wrong = {c for c in candidates if c in table.wrong and c != ACL_DEFAULT}
    if len(images | wrong) == len(candidates):
        wrong -= {table.defaults.get(dtype)}
    if len(images) == len(candidates):
        raise MlgoError(
            f"every {dtype} config reads an image, but ACL needs one that suits any shape: time others"
        )
    if len(images | wrong) == len(candidates):
        raise MlgoError(
            f"every {dtype} candidate gave a wrong product, so none suits a new shape: time others"
        )
    return [
        column for column, candidate in enumerate(candidates) if candidate in images or candidate in wrong
    ]


def _only_where_checked(matrix: TimeMatrix, columns: list[int]) -> TimeMatrix:
    if not columns:
        return matrix
    times = matrix.times.copy()
    times[:, columns] = np.nan_to_num(times[:, columns], nan=np.inf, posinf=np.inf)
    return replace(matrix, times=times, pins_only=frozenset(columns))


def obstacle(candidate: Candidate, dtype: str, reader: Reader, images: bool) -> str | None:
    """Why a candidate may not be chosen, to follow "candidates that"."""
    if candidate == ACL_DEFAULT:
        return None if reader == "acl" else "only ACL can run"
    config = candidate.config
    if config and config_obstacle(config, dtype):
        return f"would be invalid for {dtype}"
    if reader == "acl" and not (config and obeyed(config, dtype)):
        return "ACL would not obey"
    return "would read an image" if config and config.export_cl_image and not images else None


def _neighbour_steps(log_ratios: Array, near: Array) -> Array:
    """How far each ratio is from that of its nearest neighbour."""
    rows = np.flatnonzero(np.isfinite(log_ratios))
    neighbours = rows[near[np.ix_(rows, rows)].argmax(axis=1)]
    return abs(log_ratios[rows] - log_ratios[neighbours])  # type: ignore[no-any-return]
