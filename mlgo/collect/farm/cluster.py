"""Where a farm's tasks run: on the workers of a Dask scheduler, or in a thread for each local GPU."""

import asyncio
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from importlib import import_module
from typing import Any, Protocol, TypeVar

from mlgo.benches.opening import BenchOpener
from mlgo.errors import MlgoError
from mlgo.timings.bench import Bench

T = TypeVar("T")

_CONNECT_S = 10


class Cluster(Protocol):
    def workers(self) -> set[str]:
        """The addresses of those present now."""

    def opening(self, worker: str, opener: BenchOpener) -> Callable[[], Bench]:
        """What a worker should call to open its own device."""

    def submit(self, worker: str, function: Callable[[], T]) -> Future[T]:
        """Run `function` there and nowhere else."""

    def close(self) -> None: ...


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

    def workers(self) -> set[str]:
        try:
            return set(self._client.nthreads())
        except (OSError, AttributeError, RuntimeError):  # the last two, once the client has shut itself
            raise MlgoError("the Dask scheduler is gone; when it is back, the same command resumes") from None

    def opening(self, worker: str, opener: BenchOpener) -> Callable[[], Bench]:
        return opener.open_as_worker

    def submit(self, worker: str, function: Callable[[], T]) -> Future[T]:
        from distributed.protocol import pickle

        # As bytes, or the scheduler would unpack every request and every cell of a replayed table.
        packed, key = pickle.dumps(function), f"mlgo-{uuid.uuid4().hex}"  # type: ignore[no-untyped-call]
        task: Future[T] = self._client.submit(_run, packed, key=key, workers=[worker])
        return task

    def close(self) -> None:
        self._client.close()


def _run(packed: bytes) -> object:
    from distributed.protocol import pickle

    return pickle.loads(packed)()  # type: ignore[no-untyped-call]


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
