"""One run on one setup: requests go to the device, and results to the grid, the store and the summary."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from statistics import median

import numpy as np

from mlgo.collect import finals
from mlgo.collect.drift import WITNESSES, Drift, DriftMonitor, describe
from mlgo.collect.farm.fleet import Fleet
from mlgo.collect.grid import Grid, Place
from mlgo.collect.plan.budget import Budget
from mlgo.collect.summary import Summary
from mlgo.collect.writer import BackgroundWriter
from mlgo.errors import MlgoError
from mlgo.timings.bench import Request
from mlgo.timings.records import Cell, Failure, Timing
from mlgo.timings.store import Store

REFERENCE_US = 200.0  # long enough to show the clock and not the launch, short enough to repeat often
_LOSER = 1.6  # times the row's best
_HOPELESS = 32  # failures, with no success at all


class Recorder:
    def __init__(
        self,
        measurer: DriftMonitor | Fleet,
        store: Store,
        ledger: BackgroundWriter,
        summary: Summary,
        tick: Callable[[], None],
    ) -> None:
        self._measurer, self._store, self._ledger = measurer, store, ledger
        self._summary, self._setup, self._tick = summary, summary.setup_id, tick
        self._held: list[Cell] = []
        self._in_vain: list[Cell] = []
        self._version = store.version()
        self._references: list[Cell] = []

    def load(self, grid: Grid) -> None:
        self._ledger.flush()
        grid.load(self._store.table(self._setup, grid.problems).times)
        if not grid.recorded:
            grid.settle(self._store.finalists(self._setup, grid.problems))

    def measure(self, grid: Grid, places: Sequence[Place], allowance: Budget) -> None:
        """Time `places`, or as many of the first as are allowed, a problem at a time."""
        best, wanted, room = grid.best, defaultdict(list), allowance.cells_left
        for row, column in self._unknown(grid, places):
            if (room := room - 1) < 0:
                break
            wanted[row].append(Request(grid.problems[row], grid.labels[column], _LOSER * best[row]))
        requests = [request for row in wanted.values() for request in row]
        due = {(request.problem, request.candidate) for request in requests}
        working = bool(grid.recorded or np.isfinite(best).any())
        for cell in self._time(requests, allowance):
            if (key := (cell.problem, cell.candidate)) in due:
                due.remove(key)
                allowance.count()
                self._summary.measured += 1
                if isinstance(cell.result, Failure):
                    self._summary.failures.append(cell)
            else:
                self._summary.retimed += 1
            self._held += grid.enter(cell)
            working = working or isinstance(cell.result, Timing)
            # Without a sign that the device works, failures may be its own, and so stay out of the store.
            if working or self._references:
                self._ledger.add(self._held)
                self._held.clear()
            self._in_vain = [] if working else [*self._in_vain, cell]
            if len(self._in_vain) >= _HOPELESS:
                raise self._hopeless()

    def conclude(self) -> None:
        """End a grid's search. It is an error if nothing has shown that the device works."""
        if self._held:
            raise self._hopeless()
        self._in_vain = []

    def settle(self, grid: Grid, heats: Mapping[int, list[int]], allowance: Budget, seed: int) -> None:
        """Time each row's columns in shuffled rounds, so that a warming device favours none."""
        rng = np.random.default_rng([seed, self._summary.retimed])
        results: dict[Place, list[Cell]] = {(row, c): [] for row, columns in heats.items() for c in columns}
        for number in range(finals.ROUNDS):
            requests = [
                Request(grid.problems[row], grid.labels[column])
                for row, columns in heats.items()
                for column in rng.permutation(columns)
            ]
            for cell in self._time(requests, allowance):
                self._summary.retimed += 1
                if (place := (grid.rows[cell.problem], grid.columns[cell.candidate])) in results:
                    results[place][number:] = [cell]
                else:
                    self._ledger.add(grid.enter(cell))
        for row, (leader, *others) in heats.items():
            if min(len(results[row, column]) for column in (leader, *others)) < 2:
                continue  # the budget ended
            now = median(cell.time_us for cell in results[row, leader])
            anchored = grid.settled[row, leader] and now < math.inf
            scale = float(grid.times[row, leader]) / now if anchored else 1.0
            for column in others if anchored else (leader, *others):
                cell = finals.verdict(results[row, column], scale)
                self._ledger.add(grid.enter(cell))
                if isinstance(cell.result, Failure):
                    self._summary.failures.append(cell)

    def find_references(self) -> bool:
        """Any settled cells will do, since all stored times are corrected to one speed."""
        if len(self._references) < WITNESSES:
            self._ledger.flush()
            self._references = self._store.finalists_near(self._setup, REFERENCE_US, WITNESSES)
        return bool(self._references)

    def _hopeless(self) -> MlgoError:
        first = self._in_vain[0]
        return MlgoError(
            f"every {first.problem.dtype} candidate tried on {self._summary.setup.device} failed, so "
            f"the run stopped. The first was {first.candidate} on {first.problem}: {describe(first)}"
        )

    def _unknown(self, grid: Grid, places: Sequence[Place]) -> Iterator[Place]:
        """Those that need the device: one of each form, unless a twin or another collector has timed it."""
        self._ledger.flush()
        if (version := self._store.version()) != self._version:
            self._version = version
            self.load(grid)
        taken = set()
        for row, column in places:
            twins = grid.twins(row)[column]
            if not twins or (row, twins[0]) in taken or not grid.wants(row, column):
                continue
            taken.add((row, twins[0]))
            if known := [grid.labels[twin] for twin in twins if not grid.wants(row, twin)]:
                stored = self._store.cells(self._setup, [grid.problems[row]])
                if twin := next((cell for cell in stored if cell.candidate in known), None):
                    self._ledger.add(grid.enter(twin))
                    continue
            yield row, column

    def _time(self, requests: Sequence[Request], allowance: Budget) -> Iterator[Cell]:
        with closing(self._measurer.measure(requests, self._references, allowance.deadline)) as events:
            for event in events:
                if isinstance(event, Drift):
                    self._summary.slowdowns.append(event.slowdown)
                    self._summary.shifts += event.shift
                    self._ledger.add([event])
                    continue
                if isinstance(event.result, Timing):
                    self._summary.busy_s += sum(event.result.samples_us) / 1e6
                yield event
                self._tick()
