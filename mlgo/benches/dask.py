"""Runs a farm's tasks on the workers of a Dask scheduler."""

import asyncio
import hashlib
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, TypeVar

import mlgo
from mlgo.benches.base import Bench
from mlgo.benches.opening import BenchOpener
from mlgo.errors import MlgoError

T = TypeVar("T")

_CONNECT_S = 10
_SCHEDULER_S = 30  # for it to answer
_SILENT_S = 4.0  # a worker beats every 0.5 to 2 s, and Dask itself waits minutes for one that has frozen


# § Which mlgo this process runs. A client and its workers exchange pickles, so theirs must be the same.


def _digest() -> str:
    """Of the sources, since two checkouts of one release may differ."""
    sources = sorted(path for path in Path(mlgo.__file__).parent.rglob("*") if path.suffix in (".py", ".cl"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


VERSION = f"mlgo {mlgo.__version__} (sources {_digest()})"


# § Where a farm's tasks run: on the workers of a Dask scheduler, or in a thread for each local GPU.


class Cluster(Protocol):
    def workers(self) -> set[str]:
        """The addresses of those present now."""

    def opening(self, worker: str, opener: BenchOpener) -> Callable[[], Bench]:
        """What a worker should call to open its own device."""

    def submit(self, worker: str, function: Callable[[], T]) -> Future[T]:
        """Run `function` there and nowhere else."""

    def close(self) -> None: ...


@dataclass(slots=True)
class _Pulse:
    """A worker's heartbeat, timed by our own clock."""

    beat: float = 0.0  # the last one, by the scheduler's clock
    heard_at: float = 0.0
    patience_s: float = _SILENT_S

    def is_alive(self, beat: float) -> bool:
        now = time.monotonic()
        if beat != self.beat:
            if self.beat and now - self.heard_at > self.patience_s:
                self.patience_s *= 2  # it was only slow, and might otherwise never get anything done
            self.beat, self.heard_at = beat, now
        return now - self.heard_at <= self.patience_s


class DaskCluster:
    def __init__(self, scheduler: str) -> None:
        try:
            dask: Any = import_module("distributed")  # its annotations are partial
        except ImportError:
            raise MlgoError('--scheduler needs Dask: run `pip install ".[farm]"` in the clone') from None

        async def knock() -> None:
            security = dask.Security().get_connection_args("client")
            await (await dask.comm.connect(scheduler, timeout=_CONNECT_S, **security)).close()

        try:
            asyncio.run(knock())  # a client that fails to start hangs as it closes
            self._client = dask.Client(scheduler, timeout=_CONNECT_S, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise MlgoError(f"--scheduler {scheduler}: cannot reach a Dask scheduler: {error}") from None
        self._pulses: dict[str, _Pulse] = defaultdict(_Pulse)

    def workers(self) -> set[str]:
        try:
            known = self._client.sync(self._client.scheduler.identity, callback_timeout=_SCHEDULER_S)[
                "workers"
            ]
        except (OSError, AttributeError, RuntimeError):  # the last two, once the client has shut itself
            raise MlgoError("the Dask scheduler is gone; when it is back, the same command resumes") from None
        return {name for name, worker in known.items() if self._pulses[name].is_alive(worker["last_seen"])}

    def opening(self, worker: str, opener: BenchOpener) -> Callable[[], Bench]:
        return opener.open_as_worker

    def submit(self, worker: str, function: Callable[[], T]) -> Future[T]:
        from distributed.protocol import pickle

        def run(packed: bytes, ours: str) -> object:
            """Nested, so that Dask sends its code, and it runs whatever mlgo the worker has."""
            try:
                theirs = import_module("mlgo.benches.dask").VERSION
            except ImportError:
                theirs = "an older mlgo, or none"
            if theirs != ours:
                raise ImportError(
                    f"it has {theirs}, and this is {ours}: install the same one there, and restart it"
                )
            return pickle.loads(packed)()  # type: ignore[no-untyped-call]

        # As bytes, or the scheduler would unpack every request and every cell of a replayed table.
        packed, key = pickle.dumps(function), f"mlgo-{uuid.uuid4().hex}"  # type: ignore[no-untyped-call]
        task: Future[T] = self._client.submit(run, packed, VERSION, key=key, workers=[worker])
        return task

    def close(self) -> None:
        self._client.close()


class LocalCluster:
    """Threads are enough, since each bench measures in a process of its own. No port is opened."""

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
