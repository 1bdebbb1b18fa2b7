"""A farm: the devices of many workers, as one bench for each setup.

A worker's `BenchServer` keeps its bench open between tasks. The client's `PooledBench` forwards a question to
any one of them, and shares the measuring among them all.
"""

import math
import threading
import time
import uuid
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any, Protocol, TypeVar

from mlgo import interrupts
from mlgo.benches.base import (
    Bench,
    Cells,
    Costs,
    Description,
    DeviceLostError,
    Inspection,
    LayerBench,
    Request,
    by_heat,
)
from mlgo.benches.opening import BenchOpener
from mlgo.errors import MlgoError
from mlgo.gemm.config import Candidate
from mlgo.gemm.problem import Problem
from mlgo.store.records import Cell, Rules
from mlgo.store.setup import Setup

T = TypeVar("T")

_BATCH_S = 0.5  # results go back this often
_ABANDONED_S = 3600  # a client that was killed never says that it has gone

_TICK_S = 0.2  # between looks at who is still there
_GRACE_S = 20  # with no worker left, for one to join or be restarted

_Heats = list[list[Request]]

_OVERTIME_S = 1.2  # for results to come back, since a worker may be cut off without a word
_BUNDLE_CELLS = 1000  # heats share a task up to this, since a task costs as much as ten GPU cells

_BARE_GEMMS = (
    "A farm races bare GEMMs. For the real layers and acl_tuner.csv, run `mlgo verify` on one device."
)

_POLL_S = 0.1
_FIRST_WORKER_S = 30
_CLOSING_S = 0.8  # for the servers to close; Ctrl-C must not wait longer
_MOST_SETUPS = 64  # at a time


@dataclass(frozen=True, slots=True)
class ResultBatch:
    """What a server has measured since its last batch."""

    cells: list[Cell]
    costs: Costs
    finished: bool


class BenchServer:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.used = bench, time.monotonic()
        self._thread, self._halting = ThreadPoolExecutor(1), False
        self._run: Future[None] | None = None
        self._cells: deque[Cell] = deque()

    def forward(self, method: str, *arguments: object) -> Any:
        """Call any method of the bench but `measure`."""
        self._halt()
        return getattr(self.bench, method)(*arguments)

    def begin(self, requests: Sequence[Request], seconds: float, witness: Cell | None) -> ResultBatch:
        """Start to measure in a thread, so that the device does not wait while results travel."""
        self._halt()
        cells = self.bench.measure_with_witness(requests, time.monotonic() + seconds, witness)
        self._run = self._thread.submit(self._drain, cells)
        return self.proceed()

    def proceed(self) -> ResultBatch:
        assert self._run
        finished = bool(wait([self._run], _BATCH_S).done)
        cells = [self._cells.popleft() for _ in range(len(self._cells))]
        if finished and (error := self._run.exception()):
            if not cells:
                raise error
            finished = False  # what came before the error goes first
        return ResultBatch(cells, self.bench.describe().costs, finished)

    def close(self) -> None:
        self._halt()
        self._thread.shutdown()
        self.bench.close()

    def _drain(self, cells: Generator[Cell, None, None]) -> None:
        with closing(cells):
            for cell in cells:
                self._cells.append(cell)
                if self._halting:
                    break

    def _halt(self) -> None:
        """Stop any measuring that the client has abandoned, since a bench serves one thread at a time."""
        self._halting = True
        wait([self._run] if self._run else [])
        self._halting = False
        self._cells.clear()


# Kept here and not as a task's result, which Dask would try to spill to disk or move to another worker.
_servers: dict[str, BenchServer] = {}


def _open_server(key: str, opener: Callable[[], Bench]) -> Description:
    for old, server in list(_servers.items()):
        if time.monotonic() - server.used > _ABANDONED_S:
            _close_server(old)
    _servers[key] = BenchServer(bench := opener())
    description = replace(bench.describe(), remote=True)
    if isinstance(bench, LayerBench):
        return replace(description, remarks=[*description.remarks, _BARE_GEMMS])
    return description


def _call_server(key: str, method: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    _servers[key].used = time.monotonic()
    return method(_servers[key], *arguments)


def _close_server(key: str) -> None:
    if server := _servers.pop(key, None):
        server.close()


class Cluster(Protocol):
    """Where a farm's tasks run."""

    def workers(self) -> set[str]:
        """The addresses of the workers that are present now."""

    def opening(self, worker: str, opener: BenchOpener) -> Callable[[], Bench]:
        """What a worker should call to open its own device."""

    def submit(self, worker: str, function: Callable[[], T]) -> Future[T]:
        """Run `function` there and nowhere else."""

    def close(self) -> None: ...


class LocalCluster:
    """A thread for each local device, since each bench measures in a process anyway. No port is opened."""

    def __init__(self, devices: Sequence[str]) -> None:
        self._threads = {device: ThreadPoolExecutor(1) for device in devices}

    def workers(self) -> set[str]:
        return set(self._threads)

    def opening(self, worker: str, opener: BenchOpener) -> Callable[[], Bench]:
        return partial(opener.open, device=worker)

    def submit(self, worker: str, function: Callable[[], T]) -> Future[T]:
        return self._threads[worker].submit(function)

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown()


class RemoteWorker:
    """One worker's server, seen from the client. Its tasks never raise or hang: once lost, they give None."""

    def __init__(
        self, cluster: Cluster, address: str, opener: BenchOpener, say: Callable[[str], None]
    ) -> None:
        self._cluster, self._address, self._say, self._key = cluster, address, say, uuid.uuid4().hex
        self._lock = threading.RLock()
        self._tasks: dict[Future[Any], Future[Any]] = {}
        self.lost: str | None = None
        opening = self._submit(partial(_open_server, self._key, cluster.opening(address, opener)))
        self.opening: Future[Description | None] | None = opening

    def call(self, method: Callable[..., T], *arguments: Any) -> Future[T | None]:
        return self._submit(partial(_call_server, self._key, method, arguments))

    def lose(self, cause: str) -> None:
        """Give up on the worker. Dask would keep its tasks until another came at the same address."""
        with self._lock:
            if not self.lost:
                self._say(f"Lost the worker {self._address}: {cause}")
            self._drop(cause)

    def close(self) -> Future[None]:
        self._drop("the run ended")
        return self._cluster.submit(self._address, partial(_close_server, self._key))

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


class PooledBench(Bench):
    """The workers that have one setup. They may join, leave or die at any time.

    A heat runs whole on one of them, so their speeds need not agree.
    """

    def __init__(
        self, description: Description, stop: threading.Event, grace_s: float, deadline: float
    ) -> None:
        self._description, self._stop = description, stop
        self._grace_s, self._deadline = grace_s, deadline
        self.workers: list[RemoteWorker] = []  # the farm appends those that join
        self._homes: dict[Problem, RemoteWorker] = {}  # which has the problem's builds

    def describe(self) -> Description:
        return replace(self._description, devices=max(sum(not worker.lost for worker in self.workers), 1))

    def inspect(self, cells: Cells) -> dict[Problem, Inspection]:
        return dict(self._ask("inspect", cells))

    def rules(self, problems: Sequence[Problem]) -> Rules:
        return tuple(self._ask("rules", problems))

    def prepare(self, problems: Sequence[Problem], candidates: Sequence[Candidate]) -> None:
        wait([worker.call(BenchServer.forward, "prepare", problems, candidates) for worker in self.workers])

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        return self.measure_with_witness(requests, deadline, None)

    def measure_with_witness(
        self, requests: Sequence[Request], deadline: float, witness: Cell | None
    ) -> Generator[Cell, None, None]:
        """Each device calls the witness for itself. The heats of one that is lost run again on another."""
        waiting = list(by_heat(requests))
        running: dict[Future[ResultBatch | None], tuple[RemoteWorker, _Heats]] = {}
        while (running or waiting) and time.monotonic() < deadline + (_OVERTIME_S if running else 0):
            busy = [worker for worker, _ in running.values()]
            for worker in self._living(deadline):
                if waiting and worker not in busy and (seconds := deadline - time.monotonic()) > 0:
                    work, waiting = self._share(worker, waiting)
                    begun = worker.call(BenchServer.begin, list(chain(*work)), seconds, witness)
                    running[begun] = worker, work
            for future in wait(running, _TICK_S, FIRST_COMPLETED).done:
                worker, work = running.pop(future)
                if (batch := future.result()) is None:
                    waiting[:0] = work
                    continue
                if not batch.finished:
                    running[worker.call(BenchServer.proceed)] = worker, work
                self._description = replace(self._description, costs=batch.costs)
                yield from batch.cells

    def _living(self, deadline: float) -> list[RemoteWorker]:
        """The workers that are not lost. If there is none, it waits a while for one, until `deadline`."""
        patience = min(time.monotonic() + self._grace_s, deadline)
        while not self._stop.is_set():
            if living := [worker for worker in self.workers if not worker.lost]:
                return living
            if time.monotonic() > patience:
                device = self._description.setup.device
                raise DeviceLostError(f"no worker with {device} is left: {self.workers[-1].lost}")
            self._stop.wait(_TICK_S)
        raise KeyboardInterrupt

    def _ask(self, method: str, *arguments: object) -> Any:
        """What any one of the workers' benches answers."""
        answer = None
        while answer is None:
            answer = self._living(self._deadline)[0].call(BenchServer.forward, method, *arguments).result()
        return answer

    def _share(self, worker: RemoteWorker, waiting: _Heats) -> tuple[_Heats, _Heats]:
        """A bundle of heats for `worker`, and the rest. Those of another's problems come last."""
        room = min(sum(map(len, waiting)) / (2 * self.describe().devices), _BUNDLE_CELLS)
        waiting = sorted(waiting, key=lambda heat: self._homes.get(heat[0].problem, worker) is not worker)
        count = bisect_left(list(accumulate(map(len, waiting))), room) + 1
        for heat in waiting[:count]:
            self._homes.setdefault(heat[0].problem, worker)
        return waiting[:count], waiting[count:]


@interrupts.deferred()
def run_farm(
    cluster: Cluster,
    opener: BenchOpener,
    work: Callable[[Bench], T],
    say: Callable[[str], None],
    *,
    grace_s: float = _GRACE_S,
    deadline: float = math.inf,
) -> list[T]:
    """Call `work` for each setup that the workers have, side by side.

    A setup that has no worker left waits `grace_s` for one to join or be restarted. A measurement waits no
    longer than its own deadline, and an inspection no longer than `deadline`.
    """
    workers: dict[str, RemoteWorker] = {}
    pools: dict[Setup, PooledBench] = {}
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
                        opened, worker.opening = worker.opening.result(), None
                        if opened:
                            if opened.setup not in pools:
                                pools[opened.setup] = PooledBench(opened, stop, grace_s, deadline)
                            pools[opened.setup].workers.append(worker)
                runs += [threads.submit(work, pool) for pool in list(pools.values())[len(runs) :]]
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
    """Whether to wait for a worker that is opening, lest a slow device of another model miss a short run."""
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
