"""The timings of one data type, less the candidates that the file's reader cannot use."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from mlgo.acl.obeys import obeyed
from mlgo.errors import MlgoError
from mlgo.gemm.config import config_obstacle, from_label
from mlgo.gemm.problem import Problem
from mlgo.heuristics.scores import Times
from mlgo.learn.fitting import Matrix
from mlgo.timings.records import Table, Usage


@dataclass(frozen=True, slots=True)
class Dataset:
    """Sorted by problem and by label, so that the order of a table's rows has no effect."""

    dtype: str
    reader: str
    problems: list[Problem]
    labels: list[str]
    matrix: Matrix
    times: Times  # to score by: the same cells, and the default's even if it is barred
    left_out: dict[str, int]


def dataset(table: Table, dtype: str, reader: str, images: bool) -> Dataset:
    rows = {problem: table.times[problem] for problem in sorted(table.times) if problem.dtype == dtype}
    ran = {label for row in rows.values() for label, time in row.items() if time < math.inf}
    reasons = {
        label: _bar(label, dtype, reader, images) or (None if label in ran else "never ran")
        for label in sorted({label for row in rows.values() for label in row})
    }
    labels = [label for label, reason in reasons.items() if not reason]
    left_out = dict(Counter(filter(None, reasons.values())))
    if not labels:
        causes = "; ".join(f"{number} that {reason}" for reason, number in left_out.items())
        hint = ". `--for mlgo` takes any label" if reader == "acl" and ran else ""
        raise MlgoError(f"no {dtype} candidate is left to choose from: there are only {causes}{hint}")
    usable = set(labels)
    problems = [problem for problem, row in rows.items() if not usable.isdisjoint(row)]
    scored = {*labels, table.defaults.get(dtype)}
    matrix = Matrix(
        np.array([problem.shape for problem in problems]),
        np.array([[rows[p].get(label, math.nan) for label in labels] for p in problems]),
        np.array([table.usage.get(problem, Usage()).count for problem in problems], dtype=float),
    )
    times = {p: {label: time for label, time in rows[p].items() if label in scored} for p in problems}
    return Dataset(dtype, reader, problems, labels, matrix, times, left_out)


def _bar(label: str, dtype: str, reader: str, images: bool) -> str | None:
    """Why a candidate may not be chosen, to follow "candidates that"."""
    config = from_label(label)
    if config and config_obstacle(config, dtype):
        return f"would be invalid for {dtype}"
    if reader == "acl" and not (config and obeyed(config, dtype)):
        return "ACL would not obey"
    return "would read an image" if config and config.export_cl_image and not images else None
