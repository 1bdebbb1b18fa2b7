"""What cells would cost now, in the currency of whichever limit is tighter."""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from mlgo.collect.grid import CellIndex, Grid
from mlgo.collect.plan.budget import Budget
from mlgo.timings.bench import PRICED_RUNS

_SHORT_US = 170  # in a sample, problems quicker than this count much alike
_FLOPS_A_US = 2e4  # a slow device's, until there is a timing to go by
_SAMPLED_CELLS = 8  # whose overhead is asked, since on a farm each question is a trip


def expected_us(grid: Grid) -> NDArray[np.float64]:
    """Each row's best time or, where it has none, that of rows with about as much work."""
    best, work = grid.best, np.log([float(problem.flops) for problem in grid.problems])
    timed = np.isfinite(best)
    if not timed.any():
        return np.exp(work) / _FLOPS_A_US
    beyond = np.maximum(work - work[timed].max(), 0)
    return np.where(timed, best, np.exp(np.interp(work, work[timed], np.log(best[timed])) + beyond))


def stakes(grid: Grid) -> NDArray[np.float64]:
    """What a gain is worth in each row: in a network, its share of the time. A sample is more even."""
    if not grid.traits.on_device:
        return grid.counts
    time_us = expected_us(grid)
    return grid.counts * (time_us if grid.is_network else np.sqrt(time_us + _SHORT_US))  # type: ignore[no-any-return]


def cell_seconds(grid: Grid) -> NDArray[np.float64]:
    """For each row, the time that a cell takes if it needs no build."""
    return (PRICED_RUNS * expected_us(grid) / 1e6 + _fixed_seconds(grid)) / grid.bench.devices


def _fixed_seconds(grid: Grid) -> float:
    """What every cell costs beside its runs: the least overhead of some that were timed, and so built."""
    timed = np.argwhere(np.isfinite(grid.times))
    return min((grid.overhead(*cell) for cell in timed[:: len(timed) // _SAMPLED_CELLS + 1]), default=0.0)


class Prices:
    """A price is in seconds if there is a budget, and never under a cell's share of `--max-measurements`.

    Cells that need no device all cost the same, and the clock is not read, so a replay can be repeated.
    """

    def __init__(self, grid: Grid, budget: Budget) -> None:
        self._grid = grid
        self._in_cells = not grid.traits.on_device or (budget.seconds == math.inf and budget.limited)
        self._cell_s, self._fixed_s = cell_seconds(grid), _fixed_seconds(grid)
        self.runs: NDArray[np.float64]  # for each row, of a cell that needs no build
        if self._in_cells:
            self.total, self.left = budget.cells, budget.cells_left
            self.runs = np.ones_like(self._cell_s)
        elif budget.cells == math.inf:
            self.total, self.left, self.runs = budget.seconds, budget.seconds_left, self._cell_s
        else:
            least = budget.seconds / budget.cells
            self.total, self.left = (
                budget.seconds,
                min(budget.seconds_left, budget.cells_left * least),
            )
            self.runs = np.maximum(self._cell_s, least)

    def build(self, row: int, column: int) -> float:
        return 0.0 if self._in_cells else max(self._grid.overhead(row, column) - self._fixed_s, 0)

    def afford(self, cells: Iterable[CellIndex], amount: float) -> list[CellIndex]:
        """As many of the first `cells` as `amount` pays for, and at least one."""
        unbuilt = Counter[int]()
        taken: list[CellIndex] = []
        for row, column in cells:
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
        if not self._grid.traits.on_device:
            return 0.0
        return seconds / float(np.median(self._cell_s)) if self._in_cells else seconds
