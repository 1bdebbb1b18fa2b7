"""Runs a farm's tasks on the workers of a Dask scheduler."""

import asyncio
import hashlib
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import mlgo
from mlgo.benches.base import Bench
from mlgo.benches.opening import BenchOpener
from mlgo.errors import MlgoError

T = TypeVar("T")

_CONNECT_S = 10
_SCHEDULER_S = 30  # for it to answer
_SILENT_S = 4.0  # a worker beats every 0.5 to 2 s, and Dask itself waits minutes for one that has frozen


def _digest() -> str:
    """A digest of the sources, since two checkouts of one release may differ."""
    sources = sorted(path for path in Path(mlgo.__file__).parent.rglob("*") if path.suffix in (".py", ".cl"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


# A client and its workers exchange pickles, so they must run the same mlgo.
VERSION = f"mlgo {mlgo.__version__} (sources {_digest()})"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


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
        self._misfits: dict[str | None, str] = {}
        if misfit := self._misfit(None):
            self.close()
            raise MlgoError(f"--scheduler {scheduler}: {misfit}")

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

        if misfit := self._misfit(worker):
            refused: Future[T] = Future()
            refused.set_exception(MlgoError(misfit))
            return refused

        def run(packed: bytes, ours: str) -> object:
            """Run a task. It is nested so that Dask sends its code, whatever mlgo the worker has."""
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

    def _misfit(self, worker: str | None) -> str:
        """Why a worker, or the scheduler, must get no code: another Python's bytecode would crash it."""
        if worker not in self._misfits:
            try:
                theirs = ".".join(self._versions(worker)["host"]["python"].split(".")[:2])
                advice = f"it has Python {theirs}, and this is {_PYTHON}: run the same one there"
                self._misfits[worker] = "" if theirs == _PYTHON else advice
            except (OSError, LookupError, AttributeError, RuntimeError):
                self._misfits[worker] = "it did not say which Python it has"
        return self._misfits[worker]

    def _versions(self, worker: str | None) -> Any:
        ask, scheduler = partial(self._client.sync, callback_timeout=_CONNECT_S), self._client.scheduler
        if worker is None:
            return ask(scheduler.versions)
        return ask(scheduler.broadcast, msg={"op": "versions"}, workers=[worker], on_error="ignore")[worker]
