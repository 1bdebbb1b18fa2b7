"""The search of one grid: open it, measure what the planner asks for, and settle the finalists."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mlgo.collect import finals
from mlgo.collect.drift import WITNESSES
from mlgo.collect.grid import Grid
from mlgo.collect.plan.budget import Budget
from mlgo.collect.plan.planner import Planner
from mlgo.collect.plan.prices import cell_seconds
from mlgo.collect.recorder import REFERENCE_US, Recorder
from mlgo.collect.summary import Summary

_FINALS_SHARE = 0.2  # of a budget, at most
_FINALS_S = 6.0  # of rounds at a time, which is what a kill can lose


class Search:
    def __init__(
        self, session: Recorder, grid: Grid, summary: Summary, seed: int, retry_failed: bool
    ) -> None:
        self.grid = grid
        self._session, self._summary, self._seed = session, summary, seed
        session.load(grid)
        if retry_failed:
            grid.retry |= np.isinf(grid.times)

    def run(self, allowance: Budget, fill: bool) -> bool:
        """Whether nothing worthwhile is left. With `fill`, every cell is worthwhile."""
        grid, stalled, complete = self.grid, False, False
        planner = Planner(grid, allowance, self._seed)
        while allowance.seconds_left:
            if grid.missing.any() or grid.retry.any():
                self._open(allowance)
            with self._thinking():
                heats = {} if grid.recorded else finals.heats(grid)
                reserve_s = self._reserve(heats, allowance)
                hurried = stalled or allowance.seconds_left <= reserve_s
                places = [(row, column) for row, column in np.argwhere(grid.retry).tolist()]
                if not places and not hurried and grid.missing.any():
                    places = planner.page() if fill else planner.next()
            changes = grid.changes
            if places and allowance.cells_left and not hurried:
                window = Budget(allowance.seconds_left - reserve_s, allowance.cells_left, within=allowance)
                self._session.measure(grid, places, window)
                stalled = grid.changes == changes  # the bench could fit none of them in the time left
            elif heats:
                self._settle(heats, allowance)
                if grid.changes == changes:
                    break
            else:
                complete = not (places or hurried)
                break
        self._session.conclude()
        return complete

    def _open(self, allowance: Budget) -> None:
        """Time the default on ever larger problems, which prices the rest and gives reference cells."""
        grid, session = self.grid, self._session
        if grid.recorded:
            return
        session.find_references()
        flops = 0
        if np.isnan(grid.times).all():
            for row, problem in enumerate(grid.problems):
                if flops and problem.flops > 1000 * flops:
                    break  # it might take the whole budget
                if problem.flops > 8 * flops and not allowance.spent:
                    flops = problem.flops
                    session.measure(grid, [(row, 0)], allowance)
                    if grid.times[row, 0] >= REFERENCE_US:
                        break
        if not session.find_references() and np.isfinite(grid.times).any():
            distance = np.nan_to_num(np.abs(np.log(grid.times / REFERENCE_US)), nan=np.inf)
            rows = np.argsort(distance.min(axis=1), kind="stable")[:WITNESSES].tolist()
            nearest = {row: [int(distance[row].argmin())] for row in rows if grid.best[row] < np.inf}
            session.settle(grid, nearest, allowance, self._seed)
            session.find_references()

    def _reserve(self, heats: dict[int, list[int]], allowance: Budget) -> float:
        """The seconds to keep for finals: none while they could give a bare problem its first times."""
        if not heats:
            return 0
        cell_s = cell_seconds(self.grid)
        needed = sum(finals.ROUNDS * len(columns) * cell_s[row] for row, columns in heats.items())
        reserve_s = min(2 * float(needed), _FINALS_SHARE * allowance.seconds)
        bare = np.isnan(self.grid.times).all(axis=1)
        return 0 if (cell_s[bare] < reserve_s / finals.ROUNDS).any() else reserve_s

    def _settle(self, heats: dict[int, list[int]], allowance: Budget) -> None:
        cell_s, room = cell_seconds(self.grid), min(_FINALS_S, allowance.seconds_left / 2)
        seconds = {row: finals.ROUNDS * len(columns) * cell_s[row] for row, columns in heats.items()}
        chosen: dict[int, list[int]] = {}
        for row in sorted(heats, key=lambda row: seconds[row] / self.grid.counts[row] ** 2):
            if (room := room - seconds[row]) < 0 and chosen:
                break
            chosen[row] = heats[row]
        self._session.find_references()
        self._session.settle(self.grid, chosen, allowance, self._seed)

    @contextmanager
    def _thinking(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._summary.thinking_s += time.monotonic() - started
