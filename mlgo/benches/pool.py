"""A farm: the devices of many workers, as one bench for each setup."""

import math
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Protocol, TypeVar

from mlgo import interrupts
from mlgo.benches.base import Bench, DeviceLostError, Events, Monitor, Request, Traits
from mlgo.benches.dask import Cluster
from mlgo.benches.opening import BenchOpener
from mlgo.errors import MlgoError
from mlgo.gemm.config import Candidate
from mlgo.gemm.problem import Problem
from mlgo.options import Level
from mlgo.store.records import Cell, Drift, Setup

T = TypeVar("T")

_BULLETIN_S = 0.5  # results go back this often
_ABANDONED_S = 3600  # a client that was killed never says that it has gone

TICK_S = 0.2  # between looks at who is still there
_GRACE_S = 20  # with no worker left, for one to join or be restarted

_Assignment = dict[Problem, dict[str, Request]]

_OVERTIME_S = 1.2  # for results to come back, since a worker may be cut off without a word
_BUNDLE_CELLS = 1000  # problems share a task up to this, since a task costs as much as ten GPU cells

_FORMS_PER_TRIP = 8000
_BARE_GEMMS = (
    "A farm races bare GEMMs. For the real layers and acl_tuner.csv, run `mlgo verify` on one device."
)

_POLL_S = 0.1
_FIRST_WORKER_S = 30
_CLOSING_S = 0.8  # for the stations to close; Ctrl-C must not wait longer
_MOST_SETUPS = 64  # at a time


# § A farm worker's side: its bench stays open between the tasks that a client sends.


@dataclass(frozen=True, slots=True)
class ResultBatch:
    """What a station has measured since its last one."""

    events: list[Cell | Drift]
    overheads: dict[str, float]  # of the candidates just timed, and so built
    finished: bool


@dataclass(frozen=True, slots=True)
class Introduction:
    """The attributes of a station's bench."""

    setup: Setup
    traits: Traits
    remarks: Sequence[str]
    warnings: Sequence[str]
    cautions: Sequence[str]
    problems: Sequence[Problem] | None


class Inspection(NamedTuple):
    obstacle: str | None
    baseline: Candidate | None = None
    leads: Sequence[Candidate] = ()


class BenchServer:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.used = bench, time.monotonic()
        self._monitor: Monitor | None = None
        self._thread, self._halting = ThreadPoolExecutor(1), False
        self._run: Future[None] | None = None
        self._events: deque[Cell | Drift] = deque()

    def offer(self, dtype: str, level: Level) -> tuple[list[Candidate], Candidate | None]:
        """The candidates and the default."""
        return list(self.bench.candidates(dtype, level)), self.bench.default(dtype)

    def inspect(self, problems: Sequence[Problem]) -> list[Inspection]:
        obstacles = ((problem, self.bench.obstacle(problem)) for problem in problems)
        return [
            Inspection(why) if why else Inspection(None, self.bench.baseline(p), self.bench.leads(p))
            for p, why in obstacles
        ]

    def rows(
        self, problems: Sequence[Problem], labels: Sequence[Candidate]
    ) -> list[dict[str, tuple[int, float]]]:
        """For each cell that exists, a number for its form, and its overhead."""

        def row(problem: Problem) -> dict[str, tuple[int, float]]:
            numbers: dict[Hashable, int] = {}
            forms = ((label, self.bench.form(problem, label)) for label in labels)
            return {
                label: (numbers.setdefault(form, len(numbers)), self.bench.overhead(problem, label))
                for label, form in forms
                if form is not None
            }

        return list(map(row, problems))

    def begin(
        self,
        monitor: Callable[[Bench], Monitor] | None,
        requests: Sequence[Request],
        references: Sequence[Cell],
        seconds: float,
    ) -> ResultBatch:
        """Measuring goes on in a thread, so that the device does not wait while bulletins travel."""
        self._halt()
        deadline = time.monotonic() + seconds
        if monitor:
            self._monitor = self._monitor or self.bench.monitored(monitor)
            events = self._monitor.measure(requests, references, deadline)
        else:
            events = self.bench.measure(requests, deadline)
        self._run = self._thread.submit(self._drain, events)
        return self.proceed()

    def proceed(self) -> ResultBatch:
        assert self._run
        finished = bool(wait([self._run], _BULLETIN_S).done)
        events = [self._events.popleft() for _ in range(len(self._events))]
        if finished and (error := self._run.exception()):
            if not events:
                raise error
            finished = False  # what came before the error goes first
        latest = {event.candidate: event.problem for event in events if isinstance(event, Cell)}
        overheads = {label: self.bench.overhead(p, Candidate(label)) for label, p in latest.items()}
        return ResultBatch(events, overheads, finished)

    def close(self) -> None:
        self._halt()
        self._thread.shutdown()
        self.bench.close()

    def _drain(self, events: Events) -> None:
        with closing(events):
            for event in events:
                self._events.append(event)
                if self._halting:
                    break

    def _halt(self) -> None:
        self._halting = True
        wait([self._run] if self._run else [])
        self._halting = False
        self._events.clear()


# Kept here and not as a task's result, which Dask would try to spill to disk or move to another worker.
_stations: dict[str, BenchServer] = {}


def open_station(key: str, opener: Callable[[], Bench]) -> Introduction:
    for old, station in list(_stations.items()):
        if time.monotonic() - station.used > _ABANDONED_S:
            close_station(old)
    _stations[key] = BenchServer(bench := opener())
    return Introduction(
        bench.setup, bench.traits, bench.remarks, bench.warnings, bench.cautions, bench.problems
    )


def call_station(key: str, method: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    _stations[key].used = time.monotonic()
    return method(_stations[key], *arguments)


def close_station(key: str) -> None:
    if station := _stations.pop(key, None):
        station.close()


# § The workers that have one setup. They may join, leave or die at any time.


class Remote(Protocol):
    lost: str | None  # why it can do no more

    def call(self, method: Callable[..., T], *arguments: Any) -> Future[T | None]:
        """Run a method of its `Station`. The result is None if the worker or its device is lost."""


class WorkerPool:
    def __init__(self, device: str, stop: threading.Event) -> None:
        self._device, self._stop = device, stop
        self.remotes: list[Remote] = []  # the farm appends those that join
        self.deadline = math.inf  # of the run, past which no question waits for a worker to join

    @property
    def size(self) -> int:
        return max(sum(not remote.lost for remote in self.remotes), 1)

    def living(self, deadline: float) -> list[Remote]:
        """At least one; it waits a while if need be."""
        patience = min(time.monotonic() + _GRACE_S, deadline)
        while not self._stop.is_set():
            if living := [remote for remote in self.remotes if not remote.lost]:
                return living
            if time.monotonic() > patience:
                raise DeviceLostError(f"no worker with {self._device} is left: {self.remotes[-1].lost}")
            self._stop.wait(TICK_S)
        raise KeyboardInterrupt

    def ask(self, method: Callable[..., T], *arguments: Any) -> T:
        """What any one of the stations answers."""
        while (answer := self.living(self.deadline)[0].call(method, *arguments).result()) is None:
            pass
        return answer


# § Shares requests among a crew, so that all timings of a problem come from one device.


class Dispatcher:
    def __init__(
        self, crew: WorkerPool, overheads: dict[str, float], monitor: Callable[[Bench], Monitor] | None
    ) -> None:
        """Each device runs a `monitor`, if one is given. `overheads` are kept up to date, by candidate."""
        self._crew, self._overheads, self._monitor = crew, overheads, monitor
        self._homes: dict[Problem, Remote] = {}
        self._history: _Assignment = defaultdict(dict)

    def measure(self, requests: Sequence[Request], references: Sequence[Cell], deadline: float) -> Events:
        waiting: _Assignment = defaultdict(dict)
        for request in requests:
            waiting[request.problem][request.candidate] = request
        running: dict[Future[ResultBatch | None], tuple[Remote, _Assignment]] = {}
        while (running or waiting) and time.monotonic() < deadline + (_OVERTIME_S if running else 0):
            busy = [remote for remote, _ in running.values()]
            for remote in self._crew.living(deadline):
                seconds = deadline - time.monotonic()
                if remote not in busy and seconds > 0 and (work := self._take(remote, waiting, busy)):
                    asked = [request for row in work.values() for request in row.values()]
                    begun = remote.call(BenchServer.begin, self._monitor, asked, references, seconds)
                    running[begun] = remote, work
                    busy.append(remote)
            for future in wait(running, TICK_S, FIRST_COMPLETED).done:
                remote, work = running.pop(future)
                if (bulletin := future.result()) is None:
                    waiting.update(work)
                    continue
                if not bulletin.finished:
                    running[remote.call(BenchServer.proceed)] = remote, work
                self._overheads.update(bulletin.overheads)
                yield from bulletin.events

    def _take(self, remote: Remote, waiting: _Assignment, busy: list[Remote]) -> _Assignment:
        """A bundle of problems: its own, then those that have no device, then one that another has begun.

        A problem that moves takes its earlier cells with it, to be timed again.
        """
        room = min(sum(map(len, waiting.values())) / (2 * self._crew.size), _BUNDLE_CELLS)
        own = [problem for problem in waiting if self._homes.get(problem) is remote]
        free = [problem for problem in waiting if not (home := self._homes.get(problem)) or home.lost]
        begun = (
            p for p in reversed(waiting) if self._homes[p] in busy and len(self._history[p]) < len(waiting[p])
        )
        work: _Assignment = {}
        for problem in own + free or list(begun)[:1]:
            asked, history = waiting.pop(problem), self._history[problem]
            history.update(asked)
            work[problem] = asked if self._homes.get(problem) is remote else dict(history)
            self._homes[problem] = remote
            if (room := room - len(work[problem])) <= 0:
                break
        return work


# § The farm's devices of one setup, as one bench.


class PooledBench(Bench):
    """Any device answers a question, and the answers are kept. All of them share the measuring."""

    def __init__(self, bench: Introduction, crew: WorkerPool) -> None:
        self.setup, self.traits = bench.setup, replace(bench.traits, runs_layers=False)
        self.remarks = [*bench.remarks, _BARE_GEMMS] if bench.traits.runs_layers else bench.remarks
        self.warnings, self.cautions, self.problems = bench.warnings, bench.cautions, bench.problems
        self.crew = crew
        self._level: Level = "normal"
        self._inspected: dict[Problem, Inspection] = {}
        self._rows: dict[Problem, dict[str, tuple[int, float]]] = {}
        self._overheads: dict[str, float] = {}  # of candidates that have been timed, and so built
        self._offer = cache(lambda dtype, level: crew.ask(BenchServer.offer, dtype, level))

    @property
    def devices(self) -> int:
        return self.crew.size

    def expect(self, problems: Sequence[Problem], level: Level) -> None:
        if level != self._level:
            self._level, self._rows = level, {}
        self._inspected.update(zip(problems, self.crew.ask(BenchServer.inspect, problems), strict=True))

    def expect_end(self, deadline: float) -> None:
        self.crew.deadline = deadline

    def candidates(self, dtype: str, level: Level) -> Sequence[Candidate]:
        return self._offer(dtype, level)[0]

    def default(self, dtype: str) -> Candidate | None:
        return self._offer(dtype, self._level)[1]

    def obstacle(self, problem: Problem) -> str | None:
        return self._inspect(problem).obstacle

    def baseline(self, problem: Problem) -> Candidate | None:
        return self._inspect(problem).baseline

    def leads(self, problem: Problem) -> Sequence[Candidate]:
        return self._inspect(problem).leads

    def form(self, problem: Problem, candidate: Candidate) -> Hashable | None:
        if known := self._row(problem).get(candidate):
            return known[0]
        # Only the level's candidates were asked about. Any other is taken to have a form of its own.
        return None if candidate in self.candidates(problem.dtype, self._level) else candidate

    def overhead(self, problem: Problem, candidate: Candidate) -> float:
        return self._overheads.get(candidate, self._row(problem).get(candidate, (0, 0.0))[1])

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        events = Dispatcher(self.crew, self._overheads, None).measure(requests, (), deadline)
        return (event for event in events if isinstance(event, Cell))

    def monitored(self, monitor: Callable[[Bench], Monitor]) -> Monitor:
        return Dispatcher(self.crew, self._overheads, monitor)

    def _inspect(self, problem: Problem) -> Inspection:
        if problem not in self._inspected:
            self.expect([problem], self._level)
        return self._inspected[problem]

    def _row(self, problem: Problem) -> dict[str, tuple[int, float]]:
        """The form and overhead of each cell. Rows that will be wanted soon come on the same trip."""
        if problem not in self._rows:
            candidates = self.candidates(problem.dtype, self._level)
            runnable = (p for p, (why, *_) in self._inspected.items() if not why and p.dtype == problem.dtype)
            page = [
                problem,
                *[p for p in runnable if p not in self._rows][: _FORMS_PER_TRIP // len(candidates)],
            ]
            self._rows.update(zip(page, self.crew.ask(BenchServer.rows, page, candidates), strict=True))
        return self._rows[problem]


# § Keeps a farm's workers: one for each device, grouped into one bench for each setup.


class RemoteWorker:
    """Its tasks never raise and never hang: once it is lost, they give None."""

    def __init__(
        self, cluster: Cluster, address: str, opener: BenchOpener, say: Callable[[str], None]
    ) -> None:
        self._cluster, self._address, self._say, self._key = cluster, address, say, uuid.uuid4().hex
        self._lock = threading.RLock()
        self._tasks: dict[Future[Any], Future[Any]] = {}
        self.lost: str | None = None
        opening = self._submit(partial(open_station, self._key, cluster.opening(address, opener)))
        self.opening: Future[Introduction | None] | None = opening

    def call(self, method: Callable[..., T], *arguments: Any) -> Future[T | None]:
        return self._submit(partial(call_station, self._key, method, arguments))

    def lose(self, cause: str) -> None:
        """Dask would keep its tasks until a worker of the same address came."""
        with self._lock:
            if not self.lost:
                self._say(f"Lost the worker {self._address}: {cause}")
            self._drop(cause)

    def close(self) -> Future[None]:
        self._drop("the run ended")
        return self._cluster.submit(self._address, partial(close_station, self._key))

    def _drop(self, cause: str) -> None:
        with self._lock:
            self.lost = self.lost or cause
            while self._tasks:
                self._tasks.popitem()[1].set_result(None)

    def _submit(self, function: Callable[[], T]) -> Future[T | None]:
        result: Future[T | None] = Future()
        with self._lock:
            if self.lost:
                result.set_result(None)
            else:
                task = self._cluster.submit(self._address, function)
                self._tasks[task] = result
                threading.Thread(target=self._finish, args=(task,), daemon=True).start()
        return result

    def _finish(self, task: Future[Any]) -> None:
        try:
            value = task.result()  # may never come, so each task has a thread of its own
        except BaseException as error:  # whatever stops one worker must not stop the others
            self.lose(str(error) if isinstance(error, MlgoError | ImportError) else repr(error))
        else:
            with self._lock:
                if result := self._tasks.pop(task, None):
                    result.set_result(value)


@interrupts.deferred()
def run_farm(
    cluster: Cluster, opener: BenchOpener, work: Callable[[Bench], T], say: Callable[[str], None]
) -> list[T]:
    """Call `work` for each setup that the workers have, side by side."""
    workers: dict[str, RemoteWorker] = {}
    fleets: dict[Setup, PooledBench] = {}
    runs: list[Future[T]] = []
    closing: list[Future[None]] = []  # Dask forgets a task that nobody holds
    stop, started = threading.Event(), time.monotonic()
    with ThreadPoolExecutor(_MOST_SETUPS) as threads:
        try:
            while not runs or not all(run.done() for run in runs) or _still_opening(workers, started):
                present = cluster.workers()
                for address in sorted(present - workers.keys()):
                    workers[address] = RemoteWorker(cluster, address, opener, say)
                for address in workers.keys() - present:
                    gone = workers.pop(address)
                    gone.lose("it left, died or froze")
                    closing.append(gone.close())  # if it thaws, it must stop what it was measuring
                for worker in workers.values():
                    if worker.opening and worker.opening.done():
                        bench, worker.opening = worker.opening.result(), None
                        if bench:
                            fleet = fleets.setdefault(
                                bench.setup, PooledBench(bench, WorkerPool(bench.setup.device, stop))
                            )
                            fleet.crew.remotes.append(worker)
                runs += [threads.submit(work, fleet) for fleet in list(fleets.values())[len(runs) :]]
                if not runs:
                    _require_a_worker(workers, started)
                time.sleep(_POLL_S)
                interrupts.check()
        finally:
            stop.set()
            _close(list(workers.values()))
    results = [run.result() for run in runs if not run.exception()]
    for error in filter(None, (run.exception() for run in runs)):
        if not results or not isinstance(error, DeviceLostError):
            raise error
        say(str(error))
    return results


def _still_opening(workers: dict[str, RemoteWorker], started: float) -> bool:
    """A slow device of another model must not miss a short run."""
    return any(worker.opening for worker in workers.values()) and time.monotonic() - started < _FIRST_WORKER_S


def _require_a_worker(workers: dict[str, RemoteWorker], started: float) -> None:
    causes = [worker.lost for worker in workers.values()]
    if causes and all(causes):
        raise MlgoError(f"no worker could open its device: {causes[0]}")
    if not workers and time.monotonic() - started > _FIRST_WORKER_S:
        raise MlgoError("the scheduler has no worker: start one for each device with `dask worker ADDRESS`")


def _close(workers: list[RemoteWorker]) -> None:
    closed: list[Future[None]] = []
    for worker in workers:
        with suppress(Exception):  # the scheduler may be gone
            closed.append(worker.close())
    patience = time.monotonic() + _CLOSING_S
    while not all(task.done() for task in closed) and time.monotonic() < patience:
        time.sleep(0.01)
