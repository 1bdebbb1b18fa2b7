"""A large collection is made in parts, since planning grows faster than a grid does."""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

import numpy as np

from mlgo.collect.plan.budget import Budget
from mlgo.collect.search import GridCollector
from mlgo.collect.summary import Summary
from mlgo.gemm.problem import Problem
from mlgo.timings.tallies import Tallies

Opener = Callable[[list[Problem]], GridCollector]

_MOST_PROBLEMS, _MOST_CELLS = 1500, 160_000
_LEAST_PART_S = 10  # less would go on loading and planning


class Part:
    """Some problems of one data type. Opening it takes time, so a short budget leaves most parts closed."""

    def __init__(self, problems: list[Problem], candidates: int, opener: Opener) -> None:
        self.problems, self.dtype = problems, problems[0].dtype
        self._candidates, self._opener = candidates, opener
        self._collector: GridCollector | None = None

    @property
    def is_open(self) -> bool:
        return self._collector is not None

    def open(self) -> GridCollector:
        self._collector = self._collector or self._opener(self.problems)
        return self._collector

    def count_into(self, summary: Summary, tallies: Tallies) -> None:
        if self._collector:
            grid = self._collector.grid
            summary.cells += int((~grid.absent).sum())
            summary.unmeasured += int(grid.unmeasured.sum())
            untimed = [grid.problems[row] for row in np.flatnonzero(np.isinf(grid.best))]
        else:
            summary.cells += len(self.problems) * self._candidates
            summary.unmeasured += sum(max(self._candidates - tallies.cells(p), 0) for p in self.problems)
            untimed = [problem for problem in self.problems if not tallies.timings(problem)]
        summary.timed += len(self.problems) - len(untimed)
        summary.untimed += untimed


def split(problems: list[Problem], candidates: int, tallies: Tallies, opener: Opener) -> list[Part]:
    """Problems of one data type. The part with the fewest cells leads, so that short runs take turns."""
    count = math.ceil(len(problems) / min(_MOST_PROBLEMS, _MOST_CELLS // candidates or 1))
    ordered = sorted(problems, key=attrgetter("shape"))
    groups = [ordered[number::count] for number in range(count)]
    if count > 1:
        groups.sort(key=lambda group: sum(map(tallies.cells, group)))
    parts = [Part(group, candidates, opener) for group in groups]
    parts[0].open()  # however short the budget, since opening enters its problems in the store
    return parts


def run_parts(parts: Sequence[Part], budget: Budget, fill: bool) -> bool:
    """Whether nothing worthwhile is left. What has hung before comes after all else."""
    if not _take_turns(parts, budget, fill):
        return False
    return _take_turns([part for part in parts if part.open().admit_hung()], budget, fill)


def _take_turns(parts: Sequence[Part], budget: Budget, fill: bool) -> bool:
    """What one part leaves unspent goes to those after it, and then round again."""
    while parts:
        before = budget.measured
        parts = [
            part
            for part, share in _shares(parts, budget)
            if not (share.seconds_left and part.open().run(share, fill))
        ]
        if budget.spent or budget.measured == before:
            break
    return not parts


def _shares(parts: Sequence[Part], budget: Budget) -> Iterator[tuple[Part, Budget]]:
    """Data types share by their numbers of problems. So do the parts of each, as far as its time goes."""
    rest = _size(parts)
    for dtype in dict.fromkeys(part.dtype for part in parts):
        alike = [part for part in parts if part.dtype == dtype]
        of_type = budget.part(_size(alike) / rest)
        rest -= _size(alike)
        for number, part in enumerate(alike):
            least = _LEAST_PART_S / max(of_type.seconds_left, _LEAST_PART_S)
            yield part, of_type.part(max(len(part.problems) / _size(alike[number:]), least))


def _size(parts: Sequence[Part]) -> int:
    return sum(len(part.problems) for part in parts)
