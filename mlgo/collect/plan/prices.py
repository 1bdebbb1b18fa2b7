"""What cells would cost now, in the currency of whichever limit is tighter."""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from mlgo.collect.grid import Grid, Place
from mlgo.collect.plan.budget import Budget

RUNS = 6  # about what a bench gives a cell, warm-up included
_FLOPS_A_US = 2e4  # a slow device's, until there is a timing to go by


def expected_us(grid: Grid) -> NDArray[np.float64]:
    """Each row's best time or, where it has none, that of rows with about as much work."""
    best, work = grid.best, np.log([float(problem.flops) for problem in grid.problems])
    timed = np.isfinite(best)
    if not timed.any():
        return np.exp(work) / _FLOPS_A_US
    beyond = np.maximum(work - work[timed].max(), 0)
    return np.where(timed, best, np.exp(np.interp(work, work[timed], np.log(best[timed])) + beyond))


def cell_seconds(grid: Grid) -> NDArray[np.float64]:
    """For each row, the time that a cell takes if it needs no build."""
    return (RUNS * expected_us(grid) / 1e6 + _fixed_seconds(grid)) / grid.devices


def _fixed_seconds(grid: Grid) -> float:
    """What every cell costs beside its runs: the least overhead of some that were timed, and so built."""
    timed = np.argwhere(np.isfinite(grid.times))
    return min((grid.overhead(*place) for place in timed[:: len(timed) // 8 + 1]), default=0.0)


class Prices:
    """A price is in seconds if there is a budget, and never under a cell's share of `--max-measurements`.

    A table's cells all cost the same, and the clock is not read, so that a replay can be repeated.
    """

    def __init__(self, grid: Grid, allowance: Budget) -> None:
        self._grid = grid
        self._in_cells = grid.recorded or (allowance.seconds == math.inf and allowance.limited)
        self._cell_s, self._fixed_s = cell_seconds(grid), _fixed_seconds(grid)
        self.runs: NDArray[np.float64]  # for each row, of a cell that needs no build
        if self._in_cells:
            self.total, self.left = allowance.cells, allowance.cells_left
            self.runs = np.ones_like(self._cell_s)
        elif allowance.cells == math.inf:
            self.total, self.left, self.runs = allowance.seconds, allowance.seconds_left, self._cell_s
        else:
            least = allowance.seconds / allowance.cells
            self.total, self.left = (
                allowance.seconds,
                min(allowance.seconds_left, allowance.cells_left * least),
            )
            self.runs = np.maximum(self._cell_s, least)

    def build(self, row: int, column: int) -> float:
        return 0.0 if self._in_cells else max(self._grid.overhead(row, column) - self._fixed_s, 0)

    def afford(self, places: Iterable[Place], amount: float) -> list[Place]:
        """As many of the first `places` as `amount` pays for, and at least one."""
        unbuilt = Counter[int]()
        taken: list[Place] = []
        for row, column in places:
            amount -= self.runs[row]
            if build := self.build(row, column):
                # Shapes share most builds: the more cells of a candidate, the likelier that the next has one.
                unbuilt[column] += 1
                amount -= build / unbuilt[column]
            if amount < 0 and taken:
                break
            taken.append((row, column))
        return taken

    def of_seconds(self, seconds: float) -> float:
        """What a stretch of time is worth."""
        if self._grid.recorded:
            return 0.0
        return seconds / float(np.median(self._cell_s)) if self._in_cells else seconds
