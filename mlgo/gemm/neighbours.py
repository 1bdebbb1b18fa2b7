"""How alike two problems are, for the purpose of sharing a config."""

import heapq
import math
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from operator import attrgetter

from mlgo.gemm.problem import Problem

CLOSE = 1.0  # under this distance, problems have the same winners or nearly: one size differs by under 4x
REACH = 4.0  # from this distance on, another problem's winner is no better a guess than the default
NEAREST = 8  # neighbours, that a search learns from
# Within this distance in a straight line, the trees and their shortlists hold: one size differs by under
# 6x, or three by under 2.8x each.
_COVERED = 1.3
_TILE = 8  # a product with fewer rows or columns cannot fill a usual tile, and so wants another

Point = tuple[float, ...]


class Neighbours:
    """Some problems, to be looked up by their distance from another of the same data type."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self._points: dict[str, list[tuple[Point, Problem]]] = {}
        for problem in sorted(problems, key=attrgetter("m")):
            self._points.setdefault(problem.dtype, []).append((_point(problem), problem))

    def nearest(self, problem: Problem, count: int, within: float = math.inf) -> list[Problem]:
        """The nearest problems, in order, and without `problem` itself."""
        here = _point(problem)
        found = ((_between(here, point), other) for point, other in self._points.get(problem.dtype, ()))
        return [other for _, other in heapq.nsmallest(count, (f for f in found if 0 < f[0] < within))]

    def any_near(self, problem: Problem) -> bool:
        here, points = _point(problem), self._points.get(problem.dtype, [])
        # The points are in order of M, and those before this one have too few rows.
        first = bisect(points, here[0] - _COVERED, key=lambda entry: entry[0][0])
        return any(math.dist(here, point) < _COVERED for point, _ in points[first:])


def representatives(problems: Sequence[Problem]) -> Iterator[Problem]:
    """Problems that stand for all: one of middling size, then always the farthest, until all are close."""
    if not problems:
        return
    problems = sorted(problems, key=lambda problem: (problem.flops, problem))
    points, gaps, index = list(map(_point, problems)), [math.inf] * len(problems), len(problems) // 2
    while gaps[index] >= CLOSE:
        yield (chosen := problems[index])
        for other, problem in enumerate(problems):
            if problem.dtype == chosen.dtype:
                gaps[other] = min(gaps[other], _between(points[index], points[other]))
        index = gaps.index(max(gaps))


@lru_cache(maxsize=8192)
def _point(problem: Problem) -> Point:
    """A problem's place. Doubling a size is half a step. Doubling M or N below a tile is two steps."""
    m, n, k, b = (math.log2(max(size, 1)) / 2 for size in problem.shape)
    return m + 3 * min(m, math.log2(_TILE) / 2), n + 3 * min(n, math.log2(_TILE) / 2), k, b


def _between(a: Point, b: Point) -> float:
    return abs(a[0] - b[0]) + abs(a[1] - b[1]) + abs(a[2] - b[2]) + abs(a[3] - b[3])
