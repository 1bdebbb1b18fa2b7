"""Collects one grid: measures what the planner asks for, settles the finalists, and stores the results."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from statistics import median
from typing import Self

import numpy as np

from mlgo import interrupts
from mlgo.benches.base import CLEAR_LOSER, SLOWEST, Monitor, Request
from mlgo.collect import finals
from mlgo.collect.drift import WITNESSES
from mlgo.collect.grid import CellIndex, Grid
from mlgo.collect.planner import Planner, cell_seconds, expected_us
from mlgo.collect.progress import Budget, Summary
from mlgo.errors import MlgoError
from mlgo.store.records import Cell, Drift, Failure, Fault, Timing
from mlgo.store.store import Store

_PAUSE_S = 0.2  # between commits, and so the most that a kill can lose

REFERENCE_US = 200.0  # long enough to show the clock and not the launch, short enough to repeat often
_FAILURES_TO_STOP = 32  # with no success at all

_FINALS_S = 6.0  # of rounds at a time, which is what a kill can lose
_FINALS_MARGIN = 2  # finals are given this many times their estimated cost
_FIRST_STEP = 8  # the first timings climb through the problems by at least this factor of work
_LARGEST_STEP = 1000  # a problem that much larger than any timed might take the whole budget


class BackgroundWriter:
    """Commits from a thread, so that the device never waits for the disk, nor a result for the next.

    A commit costs as much as several GPU cells. So a pause follows each: cells that come faster go
    together, and one that comes later goes at once. Use it, and the store, under `interrupts.deferred`.
    """

    def __init__(self, store: Store, setup: int) -> None:
        self._store, self._setup = store, setup
        self._waiting: list[Cell | Drift] = []
        self._change = threading.Condition()
        self._writing = threading.Lock()
        self._closed = threading.Event()
        self._error: MlgoError | None = None
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._change:
            self._closed.set()
            self._change.notify()
        self._writer.join()
        self.flush()

    def add(self, results: Iterable[Cell | Drift]) -> None:
        if self._error:
            raise self._error
        with self._change:
            self._waiting.extend(results)
            self._change.notify()

    def flush(self) -> None:
        """Return once all is committed."""
        self._commit()
        if self._error:
            raise self._error

    def _write(self) -> None:
        while not self._closed.is_set():
            with self._change:
                self._change.wait_for(lambda: self._waiting or self._closed.is_set())
            self._commit()
            self._closed.wait(_PAUSE_S)

    def _commit(self) -> None:
        """Write what is waiting. After a failed write, the store is not touched again."""
        with self._writing:
            if self._error or not (results := self._waiting[:]):
                return
            try:
                with self._store.together(write=True):
                    self._store.add(self._setup, (cell for cell in results if isinstance(cell, Cell)))
                    for drift in (result for result in results if isinstance(result, Drift)):
                        self._store.add_drift(self._setup, drift.slowdown)
            except MlgoError as error:
                self._error = MlgoError(f"{error}. Earlier results are safe, and the same command resumes")
            with self._change:
                del self._waiting[: len(results)]


class Recorder:
    """One run on one setup: requests go to the device, and results to the grid, store and summary."""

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
        self.hung = store.hung_candidates(self._setup)

    def load(self, grid: Grid) -> None:
        interrupts.check()
        self._writer.flush()
        grid.load(self._store.table(self._setup, grid.problems).times)
        if grid.description.on_device:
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
        working = not grid.description.on_device or bool(np.isfinite(best).any())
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
        """Whether there are reference cells. Any settled ones will do: all stored times are at one speed."""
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
        """The cells that need the device: one of each form, unless a twin or another run has timed it."""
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
        keeps_busy = grid.description.on_device and grid.description.samples_are_runs
        with closing(self._monitor.measure(requests, self._references, budget.deadline)) as events:
            for event in events:
                if isinstance(event, Drift):
                    self._summary.slowdowns.append(event.slowdown)
                    self._summary.shifts += event.shift
                    self._writer.add([event])
                    continue
                if isinstance(event.result, Timing) and keeps_busy:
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


class GridCollector:
    """Takes a grid's first timings, measures what the planner asks for, and settles the finalists."""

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
        """Measure, and say whether nothing worthwhile is left. With `fill`, every cell is."""
        grid, stuck, complete = self.grid, False, False
        planner = Planner(grid, budget, self._seed)
        while budget.seconds_left:
            interrupts.check()
            self._postpone()
            if grid.missing.any() or grid.retry.any():
                self._first_timings(budget)
                self._postpone()
            with self._planning():
                finalists = finals.choose(grid) if grid.description.on_device else {}
                reserve_s = self._reserve(finalists, budget)
                hurried = stuck or budget.seconds_left <= reserve_s
                cells = [(row, column) for row, column in np.argwhere(grid.retry).tolist()]
                if not cells and not hurried and grid.missing.any():
                    cells = planner.page() if fill else planner.next()
            changes = grid.changes
            if cells and budget.cells_left and not hurried:
                window = budget.inner(budget.seconds_left - reserve_s, budget.cells_left)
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
        if not grid.description.on_device:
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
        if not recorder.find_references() and np.isfinite(grid.times).any():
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
        started = self.grid.bench.clock()
        yield
        self._summary.planning_s += self.grid.bench.clock() - started
