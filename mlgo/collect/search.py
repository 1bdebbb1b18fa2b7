"""The search of one grid: open it, measure what the planner asks for, and settle the finalists."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mlgo.collect import finals
from mlgo.collect.allowance import Allowance
from mlgo.collect.grid import Grid, Place
from mlgo.collect.planner import Planner
from mlgo.collect.prices import Prices
from mlgo.collect.session import REFERENCE_US, Session
from mlgo.collect.summary import Summary

_FINALS_SHARE = 0.2  # of a budget, at most
_FINALS_S = 6.0  # of rounds at a time, which is what a kill can lose
_FILL_CELLS = 20_000  # at a time


class Search:
    def __init__(self, session: Session, grid: Grid, summary: Summary, seed: int, retry_failed: bool) -> None:
        self.grid = grid
        self._session, self._summary, self._seed = session, summary, seed
        session.load(grid)
        if retry_failed:
            grid.retry |= np.isinf(grid.times)

    def run(self, allowance: Allowance, fill: bool) -> bool:
        """Whether nothing worthwhile is left. With `fill`, every cell is worthwhile."""
        grid, planner, stalled = self.grid, None, False
        while allowance.seconds_left:
            if grid.missing.any() or grid.retry.any():
                self._open(allowance)
            with self._thinking():
                heats = {} if grid.recorded else finals.heats(grid)
                places = [(row, column) for row, column in np.argwhere(grid.retry).tolist()]
                reserve_s = min(2 * sum(self._seconds(heats).values()), _FINALS_SHARE * allowance.seconds)
                hurried = stalled or allowance.seconds_left <= reserve_s
                if not places and not hurried and grid.missing.any():
                    rng = np.random.default_rng(self._seed)
                    planner = planner or Planner(grid, allowance, rng)
                    places = self._page(rng) if fill else planner.next()
            changes = grid.changes
            if places and allowance.cells_left and not hurried:
                window = Allowance(allowance.seconds_left - reserve_s, allowance.cells_left, within=allowance)
                self._session.measure(grid, places, window)
                stalled = grid.changes == changes  # the bench could fit none of them in the time left
            elif heats:
                self._settle(heats, allowance)
                if grid.changes == changes:
                    break
            else:
                self._session.require_a_success()
                return not (places or hurried)
        self._session.require_a_success()
        return False

    def _open(self, allowance: Allowance) -> None:
        """Time the default on ever larger problems, which prices the rest and gives a reference cell."""
        grid, session = self.grid, self._session
        if grid.recorded:
            return
        session.find_reference()
        flops = 0
        if np.isnan(grid.times).all():
            for row, problem in enumerate(grid.problems):
                if problem.flops > 8 * flops and not allowance.spent:
                    flops = problem.flops
                    session.measure(grid, [(row, 0)], allowance)
                    if grid.times[row, 0] >= REFERENCE_US:
                        break
        if not session.find_reference() and np.isfinite(grid.times).any():
            distance = np.nan_to_num(np.abs(np.log(grid.times / REFERENCE_US)), nan=np.inf)
            row, column = divmod(int(distance.argmin()), len(grid.labels))
            session.settle(grid, {row: [column]}, allowance, self._seed)
            session.find_reference()

    def _page(self, rng: np.random.Generator) -> list[Place]:
        """Missing cells, of rows in no order, so that the pace so far tells the time left."""
        grid, missing = self.grid, self.grid.missing
        rows = rng.permutation(np.flatnonzero(missing.any(axis=1)))[
            : max(_FILL_CELLS // len(grid.labels), 1)
        ].tolist()
        if not grid.recorded and not self._session.reference:
            rows = [min(rows)]
        # A first time in each row lets the clear losers after it stop at one run.
        elif not grid.recorded and (new := [row for row in rows if np.isnan(grid.times[row]).all()]):
            return [(row, int(missing[row].argmax())) for row in new]
        return [(row, column) for row in rows for column in np.flatnonzero(missing[row]).tolist()]

    def _seconds(self, heats: dict[int, list[int]]) -> dict[int, float]:
        cell_s = Prices(self.grid, Allowance(1, np.inf)).runs()
        return {row: finals.ROUNDS * len(columns) * float(cell_s[row]) for row, columns in heats.items()}

    def _settle(self, heats: dict[int, list[int]], allowance: Allowance) -> None:
        seconds, room = self._seconds(heats), min(_FINALS_S, allowance.seconds_left / 2)
        chosen: dict[int, list[int]] = {}
        for row in sorted(heats, key=lambda row: seconds[row] / self.grid.counts[row] ** 2):
            if (room := room - seconds[row]) < 0 and chosen:
                break
            chosen[row] = heats[row]
        self._session.find_reference()
        self._session.settle(self.grid, chosen, allowance, self._seed)

    @contextmanager
    def _thinking(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._summary.thinking_s += time.monotonic() - started
