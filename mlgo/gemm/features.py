"""The nine numbers that a DotMLGO tree can ask about, rounded step by step as ACL rounds them."""

import math
import operator
from array import array
from collections.abc import Sequence

from mlgo.gemm.problem import Problem

FEATURES = ("m", "n", "k", "b", "r_mn", "r_mk", "r_nk", "r_mnk", "workload")


def float32(value: float) -> float:
    return array("f", (value,))[0]


def features(problem: Problem) -> Sequence[float]:
    """The values of `FEATURES`. Storing into a float32 array does each rounding."""
    m, n, k, b = values = array("f", problem.shape)
    divide = operator.truediv if n and k else _divide
    values.fromlist([divide(m, n), divide(m, k), divide(n, k), 0, m * n])
    values[7] = divide(m, values[6])
    values[8] *= b
    values[8] /= 20
    return values


def _divide(a: float, b: float, /) -> float:
    """As C does, where `b` may be zero."""
    return a / b if b else a * math.inf
