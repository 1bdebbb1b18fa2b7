"""Problems drawn at random, which are the same on every machine."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from mlgo.gemm.problem import Problem
from mlgo.timings.records import Usage

RANDOM = Usage(1, ("random",))
_Ranges = tuple[tuple[int, int], ...]  # of M, N and K
_RANDOM_PROBLEMS, _FURTHER_PROBLEMS = 170, 769  # with the networks' layers, a thousand; more add nothing
_RANGES = (1, 65536), (8, 8192), (8, 8192)
# In turn: as before; the middle, where most layers lie; and either side thin, as column-major callers have.
_FURTHER_RANGES = _RANGES, ((16, 16384), (16, 4096), (16, 8192)), ((1, 32768), (1, 32768), (32, 32768))
_LARGEST_US = 3000  # for a further problem's arithmetic, at the device's best rate
_MAX_FLOPS = 6e9  # with the next, this lets a small CPU run all of `general` in a few seconds
_MAX_ELEMENTS = 1 << 24  # of one operand or the product


def first_problems() -> list[Problem]:
    """Those that `general` starts with."""
    return _drawn(_RANDOM_PROBLEMS, [_RANGES], scale=1, seed=0)


def further_problems(flops_per_us: float) -> list[Problem]:
    """What `general` grows by, on a device whose best rate is that. A faster one gets larger problems."""
    scale = 2 ** math.floor(math.log2(max(flops_per_us * _LARGEST_US / _MAX_FLOPS, 1)))
    return _drawn(_FURTHER_PROBLEMS, _FURTHER_RANGES, scale, seed=1)


def assorted_problems(dtype: str) -> list[Problem]:
    """Unlike problems, whose launches are nearly all that any will need."""
    return [replace(problem, dtype=dtype) for problem in _drawn(160, _FURTHER_RANGES, scale=4, seed=2)]


def _drawn(count: int, ranges: Sequence[_Ranges], scale: int, seed: int) -> list[Problem]:
    """Of a seeded generator, Python keeps only `random()` stable."""
    chance = random.Random(seed).random

    def size(low: int, high: int) -> int:
        drawn: int = round(low * (high / low) ** chance())
        # Networks favour multiples of 8, and kernels treat them differently, so both kinds are needed.
        return 8 * math.ceil(drawn / 8) if drawn > 4 and chance() < 0.5 else drawn

    problems: dict[Problem, None] = {}
    turns = cycle(ranges)
    while len(problems) < count:
        m, n, k = (size(*bounds) for bounds in next(turns))
        b = size(2, 64) if chance() < 0.25 else 1
        problem = Problem(m, n, k, b=b)
        if problem.flops <= scale * _MAX_FLOPS and b * max(m * k, k * n, m * n) <= scale * _MAX_ELEMENTS:
            problems[problem] = None
    return list(problems)
