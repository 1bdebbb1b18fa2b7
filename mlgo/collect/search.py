"""Collects one grid: take first timings, measure what the planner asks for, and settle the finalists."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mlgo import interrupts
from mlgo.collect import finals
from mlgo.collect.drift import WITNESSES
from mlgo.collect.grid import Grid
from mlgo.collect.plan.budget import Budget
from mlgo.collect.plan.planner import Planner
from mlgo.collect.plan.prices import cell_seconds
from mlgo.collect.recorder import REFERENCE_US, Recorder
from mlgo.collect.summary import Summary

_FINALS_S = 6.0  # of rounds at a time, which is what a kill can lose
_FINALS_MARGIN = 2  # finals are given this many times their estimated cost
_FIRST_STEP = 8  # the first timings climb through the problems by at least this factor of work
_LARGEST_STEP = 1000  # a problem that much larger than any timed might take the whole budget


class GridCollector:
    def __init__(
        self, recorder: Recorder, grid: Grid, summary: Summary, seed: int, retry_failed: bool
    ) -> None:
        self.grid = grid
        self._recorder, self._summary, self._seed = recorder, summary, seed
        self._postponing = True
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
        """Whether nothing worthwhile is left. With `fill`, every cell is worthwhile."""
        grid, stuck, complete = self.grid, False, False
        planner = Planner(grid, budget, self._seed)
        while budget.seconds_left:
            interrupts.check()
            self._postpone()
            if grid.missing.any() or grid.retry.any():
                self._first_timings(budget)
                self._postpone()
            with self._planning():
                finalists = finals.choose(grid) if grid.traits.repeatable else {}
                reserve_s = self._reserve(finalists, budget)
                hurried = stuck or budget.seconds_left <= reserve_s
                cells = [(row, column) for row, column in np.argwhere(grid.retry).tolist()]
                if not cells and not hurried and grid.missing.any():
                    cells = planner.page() if fill else planner.next()
            changes = grid.changes
            if cells and budget.cells_left and not hurried:
                window = Budget(budget.seconds_left - reserve_s, budget.cells_left, within=budget)
                self._recorder.measure(grid, cells, window)
                stuck = grid.changes == changes  # the bench could fit none of them in the time left
            elif finalists:
                self._settle(finalists, budget)
                if grid.changes == changes:
                    break
            else:
                complete = not (cells or hurried)
                break
        self._recorder.conclude()
        return complete

    def _postpone(self) -> None:
        if self._recorder.hung:
            self.grid.postpone(self._recorder.hung if self._postponing else ())

    def _first_timings(self, budget: Budget) -> None:
        """Time the baseline on ever larger problems, which prices the rest and gives reference cells."""
        grid, recorder = self.grid, self._recorder
        if not grid.traits.on_device:
            return
        recorder.find_references()
        flops = 0
        if np.isnan(grid.times).all():
            for row, problem in enumerate(grid.problems):
                if flops and problem.flops > _LARGEST_STEP * flops:
                    break
                if problem.flops > _FIRST_STEP * flops and not budget.spent:
                    flops, column = problem.flops, int(grid.is_baseline[row].argmax())
                    recorder.measure(grid, [(row, column)], budget)
                    if grid.times[row, column] >= REFERENCE_US:
                        break
        if grid.traits.repeatable and not recorder.find_references() and np.isfinite(grid.times).any():
            distance = np.nan_to_num(np.abs(np.log(grid.times / REFERENCE_US)), nan=np.inf)
            rows = np.argsort(distance.min(axis=1), kind="stable")[:WITNESSES].tolist()
            nearest = {row: [int(distance[row].argmin())] for row in rows if grid.best[row] < np.inf}
            recorder.settle(grid, nearest, finals.ROUNDS, budget, self._seed)
            recorder.find_references()

    def _reserve(self, finalists: dict[int, list[int]], budget: Budget) -> float:
        """The seconds to keep for finals: none while they could give a bare problem its first times."""
        if not finalists:
            return 0
        cell_s = cell_seconds(self.grid)
        needed = sum(finals.ROUNDS * len(columns) * cell_s[row] for row, columns in finalists.items())
        reserve_s = min(_FINALS_MARGIN * float(needed), finals.SHARE * budget.seconds)
        bare = np.isnan(self.grid.times).all(axis=1)
        return 0 if (cell_s[bare] < reserve_s / finals.ROUNDS).any() else reserve_s

    def _settle(self, finalists: dict[int, list[int]], budget: Budget) -> None:
        cell_s, room = cell_seconds(self.grid), min(_FINALS_S, budget.seconds_left / 2)
        seconds = {row: finals.ROUNDS * len(columns) * cell_s[row] for row, columns in finalists.items()}
        rounds = np.clip(finals.ROUNDS * room / sum(seconds.values()), finals.ROUNDS, finals.MOST_ROUNDS)
        chosen: dict[int, list[int]] = {}
        for row in sorted(finalists, key=lambda row: seconds[row] / self.grid.counts[row] ** 2):
            if (room := room - seconds[row]) < 0 and chosen:
                break
            chosen[row] = finalists[row]
        self._recorder.find_references()
        self._recorder.settle(self.grid, chosen, int(rounds), budget, self._seed)

    @contextmanager
    def _planning(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._summary.planning_s += time.monotonic() - started
