"""The timings of one data type, less the candidates that the file's reader cannot use."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from mlgo.acl.obeys import obeyed
from mlgo.errors import MlgoError
from mlgo.gemm.candidate import ACL_DEFAULT, Candidate
from mlgo.gemm.config import config_obstacle
from mlgo.gemm.ip import Reader
from mlgo.gemm.problem import Problem
from mlgo.heuristics.scores import Choices, Times
from mlgo.learn.noise import apparent_noise
from mlgo.learn.time_matrix import TimeMatrix
from mlgo.timings.records import Table, Usage

_MEDIAN_ERROR = 1.2  # a repeated cell has the median of its rounds, whose error is this many times a mean's


@dataclass(frozen=True, slots=True)
class Dataset:
    """Sorted by problem and by label, so that the order of a table's rows has no effect."""

    dtype: str
    reader: Reader
    problems: list[Problem]
    candidates: list[Candidate]
    matrix: TimeMatrix
    times: Times  # to score by: the same cells, and the baseline's even if it is barred
    baselines: Choices
    left_out: dict[str, int]


def dataset(table: Table, dtype: str, reader: Reader, images: bool) -> Dataset:
    rows = {problem: table.times[problem] for problem in sorted(table.times) if problem.dtype == dtype}
    ran = {label for row in rows.values() for label, time in row.items() if time < math.inf}
    reasons = {
        label: _obstacle(label, dtype, reader, images) or (None if label in ran else "never ran")
        for label in map(Candidate, sorted({label for row in rows.values() for label in row}))
    }
    candidates = [label for label, reason in reasons.items() if not reason]
    left_out = dict(Counter(filter(None, reasons.values())))
    if not candidates:
        causes = "; ".join(f"{number} that {reason}" for reason, number in left_out.items())
        hint = ". `--for mlgo` takes any label" if reader == "acl" and ran else ""
        raise MlgoError(f"no {dtype} candidate is left to choose from: there are only {causes}{hint}")
    usable = set(candidates)
    problems = [problem for problem, row in rows.items() if not usable.isdisjoint(row)]
    baselines = table.baselines(problems)
    matrix = _matrix(table, problems, candidates, baselines)
    times = {
        p: {label: time for label, time in rows[p].items() if label in usable or label == baselines.get(p)}
        for p in problems
    }
    return Dataset(dtype, reader, problems, candidates, matrix, times, baselines, left_out)


def _matrix(
    table: Table, problems: list[Problem], candidates: list[Candidate], baselines: Choices
) -> TimeMatrix:
    shapes = np.array([problem.shape for problem in problems])
    measured = (table.times[problem] for problem in problems)
    times = np.array([[row.get(label, math.nan) for label in candidates] for row in measured])
    weights = np.array([table.usage.get(problem, Usage()).count for problem in problems], dtype=float)
    errors = np.full(times.shape, apparent_noise(shapes, times) if table.noise is None else table.noise)
    rows = {problem: row for row, problem in enumerate(problems)}
    columns: dict[str, int] = {label: column for column, label in enumerate(candidates)}
    for (problem, label), rounds in table.rounds.items():
        if problem in rows and label in columns:
            errors[rows[problem], columns[label]] *= min(_MEDIAN_ERROR / math.sqrt(rounds), 1)
    default, *others = set(baselines.values()) or [""]
    column = None if others else columns.get(default)
    defers = column is not None and default == ACL_DEFAULT
    return TimeMatrix(shapes, times, weights, errors, column, defers)


def _obstacle(candidate: Candidate, dtype: str, reader: Reader, images: bool) -> str | None:
    """Why a candidate may not be chosen, to follow "candidates that"."""
    if candidate == ACL_DEFAULT:
        return None if reader == "acl" else "only ACL can run"
    config = candidate.config
    if config and config_obstacle(config, dtype):
        return f"would be invalid for {dtype}"
    if reader == "acl" and not (config and obeyed(config, dtype)):
        return "ACL would not obey"
    return "would read an image" if config and config.export_cl_image and not images else None
