"""Features: the numbers that a tree asks about a problem, each rounded to float32.

A GEMM has the nine that DotMLGO names. With any other keys, a feature is an expression of them: a number, a
product such as `heads * seq`, a ratio such as `seq_q / max(seq_k, 1)`, or an indicator, which is 0 or 1, such
as `bool(causal)` and `layout == 'nt'`.
"""

import math
import operator
from array import array
from collections.abc import Mapping

from mlgo.gemm.expression import evaluate, negation, require_expression
from mlgo.gemm.keys import GEMM, SIZES, Keys
from mlgo.gemm.problem import Problem

FEATURES = (*SIZES, "r_mn", "r_mk", "r_nk", "r_mnk", "workload")
"""A GEMM's."""

Features = Mapping[str, float]


class _Expressions(dict[str, float]):
    """A problem's features, each worked out when it is asked for."""

    def __init__(self, problem: Problem) -> None:
        self._values = problem.values

    def __missing__(self, feature: str) -> float:
        return float32(evaluate(feature, self._values))


def features(problem: Problem) -> Features:
    """A GEMM's are rounded step by step, as ACL does. The float32 array does each rounding."""
    if problem.keys is not GEMM:
        return _Expressions(problem)
    m, n, k, b = values = array("f", problem.shape)
    divide = operator.truediv if n and k else _divide
    values.fromlist([divide(m, n), divide(m, k), divide(n, k), 0, m * n])
    values[7] = divide(m, values[6])
    values[8] *= b
    values[8] /= 20
    return dict(zip(FEATURES, values, strict=True))


def float32(value: float) -> float:
    return array("f", (value,))[0]


def indicated(feature: str, *, is_set: bool) -> str | None:
    """The condition that an indicator is 1, or else 0. None for any other feature."""
    if not (feature.startswith("bool(") or " == " in feature):
        return None
    condition = feature[len("bool(") : -1] if feature.startswith("bool(") else feature
    return condition if is_set else negation(condition)


def require_feature(feature: str, keys: Keys) -> None:
    if keys != GEMM:
        require_expression(feature, keys)
    elif feature not in FEATURES:
        raise ValueError(f"a tree cannot ask about {feature!r:.20}")


def _divide(a: float, b: float, /) -> float:
    """Divide as C does, where `b` may be zero."""
    return a / b if b else a * math.inf
