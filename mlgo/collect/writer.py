"""Results on their way to the store."""

import threading
from collections.abc import Iterable
from typing import Self

from mlgo.errors import MlgoError
from mlgo.timings.records import Cell, Drift
from mlgo.timings.store import Store

_PAUSE_S = 0.2  # between commits, and so the most that a kill can lose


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
        """After a failed write, the store is not touched again."""
        with self._writing:
            if self._error or not (results := self._waiting[:]):
                return
            try:
                with self._store.database.transaction(write=True):
                    self._store.add(self._setup, (cell for cell in results if isinstance(cell, Cell)))
                    for drift in (result for result in results if isinstance(result, Drift)):
                        self._store.add_drift(self._setup, drift.slowdown)
            except MlgoError as error:
                self._error = MlgoError(f"{error}. Earlier results are safe, and the same command resumes")
            with self._change:
                del self._waiting[: len(results)]
