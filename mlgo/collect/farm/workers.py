"""Keeps a farm's workers: one for each device, grouped into one bench for each setup."""

import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from mlgo import interrupts
from mlgo.benches.opening import BenchOpener
from mlgo.collect.farm.cluster import Cluster
from mlgo.collect.farm.crew import Crew
from mlgo.collect.farm.fleet import Fleet
from mlgo.collect.farm.station import Introduction, call_station, close_station, open_station
from mlgo.errors import MlgoError
from mlgo.timings.bench import Bench, DeviceLostError
from mlgo.timings.setup import Setup

T = TypeVar("T")

_POLL_S = 0.1
_FIRST_WORKER_S = 30
_CLOSING_S = 0.8  # for the stations to close; Ctrl-C must not wait longer
_MOST_SETUPS = 64  # at a time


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
    fleets: dict[Setup, Fleet] = {}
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
                                bench.setup, Fleet(bench, Crew(bench.setup.device, stop))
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
