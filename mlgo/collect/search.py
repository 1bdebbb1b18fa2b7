"""Collects one grid: the planner names each problem's rivals, and the knockout decides among them."""

import math

import numpy as np

from mlgo import interrupts
from mlgo.collect.grid import Grid
from mlgo.collect.knockout import BRIEF, SAMPLE, THOROUGH, knock_out
from mlgo.collect.planner import Planner
from mlgo.collect.progress import Budget, Summary
from mlgo.collect.recorder import Recorder

# The share of the time left that the planner takes at a turn. The knockout gives back what it can.
_NETWORK_TURN, _SAMPLE_TURN = 0.6, 0.8
_FIRST_STEP = 8  # the first timings climb through the problems by at least this factor of work
_LARGEST_STEP = 1000  # a problem that much larger than any timed might take the whole budget
_TELLING_US = 200.0  # a run so long shows the device's rate, and not only the launch


class GridCollector:
    def __init__(
        self, recorder: Recorder, grid: Grid, summary: Summary, seed: int, retry_failed: bool, decide: bool
    ) -> None:
        """Without `decide`, the problems only teach the tree, and get no knockout."""
        self.grid = grid
        self._recorder, self._summary, self._seed = recorder, summary, seed
        self._postponing, self._decide = True, decide
        recorder.load(grid)
        recorder.load_stalls(grid)
        if retry_failed:
            grid.retry |= np.isinf(grid.times)

    def admit_hung(self) -> bool:
        """Let the next `run` try the cells that stalled or were postponed. Whether there are any."""
        grid, self._postponing = self.grid, False
        grid.retry |= grid.stalled
        return bool(grid.retry.any() or grid.postponed.any())

    def run(self, budget: Budget, fill: bool) -> bool:
        """Measure, and say whether nothing worthwhile is left. With `fill`, every cell is."""
        grid, planner = self.grid, Planner(self.grid, self._seed)
        self._postpone()
        self._first_timings(budget)
        takes_turns = self._decide and grid.description.on_device  # a table's times cannot be taken again
        complete = (self._take_turns if takes_turns else self._name_rivals)(planner, budget, fill)
        self._recorder.conclude()
        return complete

    def _take_turns(self, planner: Planner, budget: Budget, fill: bool) -> bool:
        grid, share, depth = self.grid, _SAMPLE_TURN, SAMPLE
        if grid.is_network:
            share, depth = _NETWORK_TURN, THOROUGH if budget.seconds < math.inf else BRIEF
        while True:
            before, turn = grid.changes, budget.inner(share * budget.seconds_left, budget.cells_left)
            named = self._name_rivals(planner, turn, fill)
            if (planned := grid.changes) > before and not named and np.isnan(grid.times).all(axis=1).any():
                continue  # a problem's first times are worth more than another's last
            decided = knock_out(self._recorder, grid, budget, depth)
            if grid.changes == before or (named and grid.changes == planned):
                return named and decided

    def _name_rivals(self, planner: Planner, turn: Budget, fill: bool) -> bool:
        """Give new cells their first timings, and say whether none is left that is worth it."""
        grid = self.grid
        while turn.seconds_left:
            interrupts.check()
            self._postpone()
            started = grid.bench.clock()
            cells = [(row, column) for row, column in np.argwhere(grid.retry).tolist()]
            if not cells and grid.missing.any():
                cells = planner.page() if fill else planner.next(turn)
            self._summary.planning_s += grid.bench.clock() - started
            if not cells:
                return True
            changes = grid.changes
            if turn.cells_left:
                self._recorder.measure(grid, cells, turn)
            if grid.changes == changes:  # the bench could fit none of them in the time left
                break
        return False

    def _postpone(self) -> None:
        if self._recorder.hung:
            self.grid.postpone(self._recorder.hung if self._postponing else ())

    def _first_timings(self, budget: Budget) -> None:
        """Time the baseline on ever larger problems, which prices the rest."""
        grid, work = self.grid, 0
        if not (grid.description.on_device and np.isnan(grid.times).all()):
            return
        for row, problem in enumerate(grid.problems):
            if work and problem.work > _LARGEST_STEP * work:
                break
            if problem.work > _FIRST_STEP * work and not budget.spent:
                work, column = problem.work, int(grid.is_baseline[row].argmax())
                self._recorder.measure(grid, [(row, column)], budget)
                if grid.times[row, column] >= _TELLING_US:
                    break
