"""The measuring loop: heats go to the device, and their results to the grid, the store and the summary."""

import math
import random
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import count

import numpy as np

from mlgo import interrupts
from mlgo.benches.base import CLEAR_LOSER, SLOWEST, Bench, Request
from mlgo.collect.grid import CellIndex, Field, Grid
from mlgo.collect.planner import expected_us
from mlgo.collect.progress import Budget, Summary
from mlgo.errors import MlgoError
from mlgo.store.records import Cell, Failure, Fault, Timing
from mlgo.store.store import Store

_PAUSE_S = 0.2  # between commits, each as dear as several GPU cells; and so the most that a kill can lose
_FAILURES_TO_STOP = 32  # with no success at all

# The rivals in a heat of first timings. A longer heat spans more changes of speed, and a shorter one spends
# more on its baseline. A heat waits for its builds, so it takes few candidates that are not built.
_PLACES, _UNBUILT_PLACES = 8, 4
_CUTOFF_ERRORS = 2  # standard deviations of the noise, by which a first run must be worse than a clear loser

_heat_numbers = count()


def heat(requests: Sequence[Request], draw: random.Random) -> list[Request]:
    """Requests of one problem as a new heat. They are shuffled, so that a warming device favours none."""
    number = time.time_ns() + next(_heat_numbers)  # which no other run will have given
    return [replace(request, heat=number) for request in draw.sample(requests, len(requests))]


class BackgroundWriter:
    """Commits from a thread, so that the device never waits for the disk, nor a result for the next."""

    def __init__(self, store: Store, setup: int) -> None:
        self._store, self._setup = store, setup
        self._waiting: deque[list[Cell]] = deque()
        self._writing, self._closed = threading.Lock(), threading.Event()
        self._error: MlgoError | None = None
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def close(self) -> None:
        self._closed.set()
        self._writer.join()
        self.flush()

    def add(self, results: list[Cell]) -> None:
        if self._error:
            raise self._error
        self._waiting.append(results)

    def flush(self) -> None:
        """Return once all is committed."""
        self._commit()
        if self._error:
            raise self._error

    def _write(self) -> None:
        while not self._closed.wait(_PAUSE_S):
            self._commit()

    def _commit(self) -> None:
        """Write what is waiting. After a failed write, the store is not touched again."""
        with self._writing:
            results = [cell for _ in range(len(self._waiting)) for cell in self._waiting.popleft()]
            try:
                if results and not self._error:
                    self._store.add(self._setup, results)
            except MlgoError as error:
                self._error = MlgoError(f"{error}. Earlier results are safe, and the same command resumes")


class Recorder:
    """One run on one setup. Use it under `interrupts.deferred`, and close it to commit the last results."""

    def __init__(
        self, bench: Bench, store: Store, summary: Summary, seed: int, tick: Callable[[], None] = lambda: None
    ) -> None:
        self._bench, self._store, self._draw = bench, store, random.Random(seed)
        self._summary, self._setup, self._tick = summary, summary.setup_id, tick
        self._held: list[Cell] = []  # failures kept from the store until the device is seen to work
        self._early_failures: list[Cell] = []
        self._version = store.version()
        self.hung = store.hung_candidates(self._setup)
        self._writer = BackgroundWriter(store, self._setup)

    def close(self) -> None:
        self._writer.close()

    def load(self, grid: Grid) -> None:
        interrupts.check()
        self._writer.flush()
        grid.load(self._store.heats(self._setup, grid.problems))

    def load_stalls(self, grid: Grid) -> None:
        suspects = [column for label, column in grid.columns.items() if label in self.hung]
        rows = np.flatnonzero(np.isinf(grid.times[:, suspects]).any(axis=1))
        for cell in self._store.results(self._setup, [grid.problems[row] for row in rows]):
            if _is_stalled(cell) and cell.candidate in grid.columns:
                grid.stalled[grid.rows[cell.problem], grid.columns[cell.candidate]] = True

    def measure(self, grid: Grid, cells: Sequence[CellIndex], budget: Budget) -> None:
        """Give `cells` their first timings, or as many of the first as are allowed, in short heats."""
        built, room = self._bench.describe().costs.built, budget.cells_left
        fields: dict[int, list[list[int]]] = defaultdict(
            list
        )  # by row, so that a bench can keep its operands
        places_left: dict[int, int] = defaultdict(int)  # in each row's last heat
        for row, column in self._unknown(grid, _with_those_to_beat(grid, cells)):
            if (room := room - 1) < 0:
                break
            places = 1 if grid.candidates[column] in built else _UNBUILT_PLACES
            if places_left[row] < places:
                fields[row].append([])
                places_left[row] = _PLACES
            fields[row][-1].append(column)
            places_left[row] -= places
        self.run_heats(grid, [(row, columns) for row, own in fields.items() for columns in own], budget)

    def run_heats(self, grid: Grid, fields: Sequence[Field], budget: Budget) -> None:
        """Hold a heat of each field and its row's baseline. A hang ends that."""
        witness = grid.quickest if grid.description.on_device else None
        working = bool(witness) or not grid.description.on_device
        requests = list(self._requests(grid, fields))
        results = self._bench.measure_with_witness(requests, budget.deadline, witness)
        with closing(results), grid.updating():
            for cell in results:
                working = working or isinstance(cell.result, Timing)
                self._enter(grid, cell, budget, working=working)
                self._tick()
                interrupts.check()
                if isinstance(cell.result, Failure) and cell.result.hung:
                    return

    def conclude(self) -> None:
        """End a grid's search. It is an error if nothing has shown that the device works."""
        if self._held:
            raise self._nothing_works()
        self._early_failures = []

    def _requests(self, grid: Grid, fields: Sequence[Field]) -> Iterator[Request]:
        slowest_s, best = (SLOWEST * expected_us(grid) / 1e6).tolist(), grid.best
        clear_loser = CLEAR_LOSER * math.exp(_CUTOFF_ERRORS * math.hypot(*grid.noise))
        asked = {(row, column) for row, columns in fields for column in columns}
        for row, columns in fields:
            problem = grid.problems[row]
            if not grid.description.on_device:  # a table's times are exact, and on one scale
                yield from (Request(problem, grid.candidates[column]) for column in columns)
                continue
            cutoff_us = clear_loser * best[row]
            requests = [
                # A close rival gets all its samples, however slow the device is now.
                Request(
                    problem,
                    grid.candidates[column],
                    math.inf if grid.times[row, column] <= cutoff_us else cutoff_us,
                    slowest_s=slowest_s[row],
                )
                for column in grid.distinct(row, [*grid.anchor(row, asked), *columns])
            ]
            yield from heat(requests, self._draw)

    def _enter(self, grid: Grid, cell: Cell, budget: Budget, *, working: bool) -> None:
        summary, result = self._summary, cell.result
        row, column = grid.rows[cell.problem], grid.columns[cell.candidate]
        if grid.wants(row, column):
            budget.count()
            summary.measured += 1
        elif grid.times[row, column] == math.inf:
            return  # it failed in an earlier heat of this call, and one that fails now and then must not win
        else:
            summary.retimed += 1
        if isinstance(result, Failure):
            if result.fault is Fault.STALLED and grid.stalled[row, column]:  # in a second run, so for good
                cell = replace(cell, result=replace(result, fault=Fault.TIMEOUT))
            summary.failures.append(cell)
        elif grid.description.on_device and grid.description.samples_are_runs:
            summary.busy_s += sum(result.samples_us) / 1e6
        twins = grid.enter(cell)
        if isinstance(result, Failure) and result.hung:
            self.hung.update(twin.candidate for twin in twins)
        # Without a sign that the device works, failures may be its own, and so stay out of the store.
        # A stall condemns nothing, and the next run must know of it.
        if _is_stalled(cell):
            self._writer.add(twins)
        elif working:
            self._writer.add([*self._held, *twins])
            self._held.clear()
        else:
            self._held += twins
        self._early_failures = [] if working else [*self._early_failures, cell]
        if len(self._early_failures) >= _FAILURES_TO_STOP:
            raise self._nothing_works()

    def _nothing_works(self) -> MlgoError:
        first = self._early_failures[0]
        return MlgoError(
            f"every {first.problem.dtype} candidate tried on {self._summary.setup.device} failed, so "
            f"the run stopped. The first was {first.candidate} on {first.problem}: {first.result}"
        )

    def _unknown(self, grid: Grid, cells: Iterable[CellIndex]) -> Iterator[CellIndex]:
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
            known = next((grid.candidates[twin] for twin in twins if not grid.wants(row, twin)), None)
            stored = self._store.results(self._setup, [grid.problems[row]] if known else [])
            if results := [cell for cell in stored if cell.candidate == known]:
                with grid.updating():
                    self._writer.add([twin for cell in results for twin in grid.enter(cell)])
            else:
                yield row, column


def _with_those_to_beat(grid: Grid, cells: Sequence[CellIndex]) -> Iterator[CellIndex]:
    """The cells, each after its row's baseline and incumbent if those have no time yet."""
    missing = grid.missing
    first = missing & grid.is_baseline & grid.description.on_device
    for row, column in grid.incumbents.items():
        first[row, column] |= missing[row, column]
    waiting: dict[int, list[CellIndex]] = defaultdict(list)
    for row, column in np.argwhere(first).tolist():
        waiting[row].append((row, column))
    for row, column in cells:
        yield from waiting.pop(row, ())
        yield row, column


def _is_stalled(cell: Cell) -> bool:
    return isinstance(cell.result, Failure) and cell.result.fault is Fault.STALLED
