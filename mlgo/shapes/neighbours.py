"""Shapes like a network's, but new: what it might run at another input size or width."""

import random
from collections.abc import Collection, Sequence
from dataclasses import replace

from mlgo.gemm.problem import Problem

_FARTHEST = 2  # as a factor on each dimension; a Predictor trusts its trees that far
_ALIGNMENT = 8  # kept where a size has it, as most in networks do
_DRAWS = 20  # for each shape wanted


def neighbours(
    problems: Sequence[Problem], count: int, known: Collection[Problem], seed: int
) -> list[Problem]:
    """Up to `count` problems that are not `known`, and none more work than the largest of `problems`."""
    draw, most = random.Random(seed), max(problem.flops for problem in problems)

    def near(size: int) -> int:
        unit = _ALIGNMENT if size % _ALIGNMENT == 0 else 1
        return unit * max(1, round(size / unit * _FARTHEST ** draw.uniform(-1, 1)))

    found: dict[Problem, None] = {}
    for _ in range(count * _DRAWS):
        origin = draw.choice(problems)
        m, n, k = map(near, origin.shape[:3])
        if 2 * m * n * k * origin.b <= most and (problem := replace(origin, m=m, n=n, k=k)) not in known:
            found[problem] = None
    return list(found)[:count]
