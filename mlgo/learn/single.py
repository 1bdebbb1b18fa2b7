"""The one candidate that would run a whole network in the least time."""

from collections.abc import Mapping

import numpy as np

from mlgo.gemm.candidate import Candidate
from mlgo.gemm.problem import Problem
from mlgo.learn.completion import complete, measured_regret
from mlgo.learn.dataset import Dataset
from mlgo.timings.records import Usage


def best_by_total_time(data: Dataset, usage: Mapping[Problem, Usage]) -> Candidate:
    """The fewest failures come first. A cell that was not measured counts as the learner estimates it."""
    shapes, times = data.matrix.shapes, data.matrix.times
    best = np.fmin.reduce(times, axis=1)
    weights = np.array([usage[problem].count for problem in data.problems]) * np.where(best < np.inf, best, 0)
    regret = np.where(np.isfinite(times), measured_regret(times), complete(shapes, times))
    totals, failures = weights @ np.exp(regret), np.isinf(times).sum(axis=0)
    return data.candidates[int(np.lexsort((totals, failures))[0])]
