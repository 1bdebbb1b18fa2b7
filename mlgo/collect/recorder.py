"""One run on one setup: requests go to the device, and results to the grid, the store and the summary."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from statistics import median

import numpy as np

from mlgo import interrupts
from mlgo.collect import finals
from mlgo.collect.drift import WITNESSES
from mlgo.collect.grid import CellIndex, Grid
from mlgo.collect.plan.budget import Budget
from mlgo.collect.plan.prices import expected_us
from mlgo.collect.summary import Summary
from mlgo.collect.writer import BackgroundWriter
from mlgo.errors import MlgoError
from mlgo.timings.bench import CLEAR_LOSER, SLOWEST, Monitor, Request
from mlgo.timings.hangs import hung_candidates
from mlgo.timings.records import Cell, Drift, Failure, Fault, Timing
from mlgo.timings.store import Store

REFERENCE_US = 200.0  # long enough to show the clock and not the launch, short enough to repeat often
_FAILURES_TO_STOP = 32  # with no success at all


class Recorder:
    def __init__(
        self,
        monitor: Monitor,
        store: Store,
        writer: BackgroundWriter,
        summary: Summary,
        tick: Callable[[], None],
    ) -> None:
        self._monitor, self._store, self._writer = monitor, store, writer
        self._summary, self._setup, self._tick = summary, summary.setup_id, tick
        self._held: list[Cell] = []  # failures kept from the store until the device is seen to work
        self._early_failures: list[Cell] = []
        self._version = store.version()
        self._references: list[Cell] = []
        self.hung = hung_candidates(store, self._setup)

    def load(self, grid: Grid) -> None:
        interrupts.check()
        self._writer.flush()
        grid.load(self._store.table(self._setup, grid.problems).times)
        if grid.traits.repeatable:
            grid.settle(self._store.finalists(self._setup, grid.problems))

    def load_stalls(self, grid: Grid) -> None:
        suspects = [column for label, column in grid.columns.items() if label in self.hung]
        rows = np.flatnonzero(np.isinf(grid.times[:, suspects]).any(axis=1))
        for cell in self._store.cells(self._setup, [grid.problems[row] for row in rows]):
            if _is_stalled(cell) and cell.candidate in grid.columns:
                grid.stalled[grid.rows[cell.problem], grid.columns[cell.candidate]] = True

    def measure(self, grid: Grid, cells: Sequence[CellIndex], budget: Budget) -> None:
        """Time `cells`, or as many of the first as are allowed, a problem at a time. A hang ends that."""
        best, wanted, room = grid.best, defaultdict(list), budget.cells_left
        slowest_s = (SLOWEST * expected_us(grid) / 1e6).tolist()
        for row, column in self._unknown(grid, cells):
            if (room := room - 1) < 0:
                break
            problem, candidate = grid.problems[row], grid.candidates[column]
            wanted[row].append(Request(problem, candidate, CLEAR_LOSER * best[row], slowest_s=slowest_s[row]))
        requests = [request for row in wanted.values() for request in row]
        due = {(request.problem, request.candidate) for request in requests}
        working = not grid.traits.on_device or bool(np.isfinite(best).any())
        for cell in self._time(grid, requests, budget):
            cell = _unless_stalled_before(grid, cell)
            if (key := (cell.problem, cell.candidate)) in due:
                due.remove(key)
                budget.count()
                self._summary.measured += 1
                if isinstance(cell.result, Failure):
                    self._summary.failures.append(cell)
            else:
                self._summary.retimed += 1
            twins = grid.enter(cell)
            if _is_stalled(cell):  # that condemns nothing, and the next run must know of it
                self._writer.add(twins)
            else:
                self._held += twins
            working = working or isinstance(cell.result, Timing)
            # Without a sign that the device works, failures may be its own, and so stay out of the store.
            if working or self._references:
                self._writer.add(self._held)
                self._held.clear()
            self._early_failures = [] if working else [*self._early_failures, cell]
            if len(self._early_failures) >= _FAILURES_TO_STOP:
                raise self._nothing_works()
            if isinstance(cell.result, Failure) and cell.result.hung:
                self.hung.update(twin.candidate for twin in twins)
                return

    def conclude(self) -> None:
        """End a grid's search. It is an error if nothing has shown that the device works."""
        if self._held:
            raise self._nothing_works()
        self._early_failures = []

    def settle(
        self, grid: Grid, finalists: Mapping[int, list[int]], rounds: int, budget: Budget, seed: int
    ) -> None:
        """Time each row's columns in up to so many shuffled rounds, so that a warming device favours none."""
        rng = np.random.default_rng([seed, self._summary.retimed])
        results: dict[CellIndex, list[Cell]] = {
            (row, c): [] for row, columns in finalists.items() for c in columns
        }
        for number in range(rounds):
            if finals.precise_enough(grid, results.values(), number):
                break
            requests = [
                Request(grid.problems[row], grid.candidates[column])
                for row, columns in finalists.items()
                for column in rng.permutation(columns)
            ]
            for cell in self._time(grid, requests, budget):
                self._summary.retimed += 1
                if (index := (grid.rows[cell.problem], grid.columns[cell.candidate])) in results:
                    results[index][number:] = [cell]
                else:
                    self._writer.add(grid.enter(cell))
        for row, (leader, *others) in finalists.items():
            if min(len(results[row, column]) for column in (leader, *others)) < 2:
                continue  # the budget ended
            now = median(cell.time_us for cell in results[row, leader])
            anchored = grid.settled[row, leader] and now < math.inf
            # A leader's stored time is the lowest of several, so partly luck. Rivals must not inherit that.
            scale = max(float(grid.times[row, leader]) / now, 1.0) if anchored else 1.0
            for column in others if anchored else (leader, *others):
                cell = finals.combine(results[row, column], scale)
                self._writer.add(grid.enter(cell))
                if isinstance(cell.result, Failure):
                    self._summary.failures.append(cell)

    def find_references(self) -> bool:
        """Any settled cells will do, since all stored times are corrected to one speed."""
        if len(self._references) < WITNESSES:
            self._writer.flush()
            self._references = self._store.finalists_near(self._setup, REFERENCE_US, WITNESSES)
        return bool(self._references)

    def _nothing_works(self) -> MlgoError:
        first = self._early_failures[0]
        return MlgoError(
            f"every {first.problem.dtype} candidate tried on {self._summary.setup.device} failed, so "
            f"the run stopped. The first was {first.candidate} on {first.problem}: {first.result}"
        )

    def _unknown(self, grid: Grid, cells: Sequence[CellIndex]) -> Iterator[CellIndex]:
        """Those that need the device: one of each form, unless a twin or another collector has timed it."""
        self._writer.flush()
        if (version := self._store.version()) != self._version:
            self._version = version
            self.load(grid)
        taken = set()
        for row, column in cells:
            twins = grid.twins(row)[column]
            wanted = grid.wants(row, column) and not grid.postponed[row, column]
            if not (twins and wanted) or (row, twins[0]) in taken:
                continue
            taken.add((row, twins[0]))
            if known := [grid.candidates[twin] for twin in twins if not grid.wants(row, twin)]:
                stored = self._store.cells(self._setup, [grid.problems[row]])
                if twin := next((cell for cell in stored if cell.candidate in known), None):
                    self._writer.add(grid.enter(twin))
                    continue
            yield row, column

    def _time(self, grid: Grid, requests: Sequence[Request], budget: Budget) -> Iterator[Cell]:
        with closing(self._monitor.measure(requests, self._references, budget.deadline)) as events:
            for event in events:
                if isinstance(event, Drift):
                    self._summary.slowdowns.append(event.slowdown)
                    self._summary.shifts += event.shift
                    self._writer.add([event])
                    continue
                if isinstance(event.result, Timing) and grid.traits.on_device:
                    self._summary.busy_s += sum(event.result.samples_us) / 1e6
                yield event
                self._tick()
                interrupts.check()


def _is_stalled(cell: Cell) -> bool:
    return isinstance(cell.result, Failure) and cell.result.fault is Fault.STALLED


def _unless_stalled_before(grid: Grid, cell: Cell) -> Cell:
    """A cell that stalls in a second run has timed out for good."""
    again = grid.stalled[grid.rows[cell.problem], grid.columns[cell.candidate]]
    if again and isinstance(cell.result, Failure) and _is_stalled(cell):
        return replace(cell, result=replace(cell.result, fault=Fault.TIMEOUT))
    return cell
