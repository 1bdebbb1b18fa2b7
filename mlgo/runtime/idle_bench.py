"""The tuner's bench, whose child processes each hold a context on the device."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mlgo.benches.opening import open_bench
from mlgo.options import BenchOptions
from mlgo.runtime import forks
from mlgo.timings.bench import Bench

IDLE_S = 5.0  # searches that follow one another more closely share the processes and their builds


class IdleBench:
    """Opens a bench for a search, and ends its processes once no other has followed for a while."""

    def __init__(self, device: str | None, threads: int | None) -> None:
        self._options, self._threads = BenchOptions(device=device, reader="mlgo"), threads
        self._lock = threading.RLock()
        self._bench: Bench | None = None
        self._close_bench: Callable[[], object] = lambda: None
        self._timer: threading.Timer | None = None

    @contextmanager
    def opened(self) -> Iterator[Bench]:
        with self._lock:
            self._stop_timer()
            if self._bench is None:
                self._bench = open_bench(self._options, threads=self._threads)
                self._close_bench = forks.finalize(self, self._bench.close)
            try:
                yield self._bench
            finally:
                self._timer = threading.Timer(IDLE_S, self._expire)
                self._timer.daemon = True
                self._timer.start()

    def close(self) -> None:
        """The next search opens it again."""
        with self._lock:
            self._stop_timer()
            self._bench = None
            self._close_bench()

    def _expire(self) -> None:
        with self._lock:
            if self._timer is threading.current_thread():  # or a search began just as the time ran out
                self.close()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
