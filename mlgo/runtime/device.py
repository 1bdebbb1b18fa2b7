"""The device that a predictor serves. No driver is loaded until a question needs it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from mlgo.gemm.config import Config
from mlgo.gemm.problem import Problem
from mlgo.host import usable_cores
from mlgo.runtime import forks
from mlgo.store.setup import Setup

if TYPE_CHECKING:
    import pyopencl as cl

    from mlgo.benches.opencl.bench import KernelBench
    from mlgo.opencl.device import Device

IDLE_S = 5.0  # searches that follow one another more closely share the processes and their builds


class _IdleBench:
    """The tuner's bench. Its processes each hold a context, so they end once it has been idle a while."""

    def __init__(self, device: str | None, threads: int | None) -> None:
        self._device, self._threads = device, threads
        self._lock = threading.RLock()
        self._bench: KernelBench | None = None
        self._close_bench: Callable[[], object] = lambda: None
        self._timer: threading.Timer | None = None

    @contextmanager
    def opened(self) -> Iterator[KernelBench]:
        from mlgo.benches.opencl.bench import KernelBench
        from mlgo.options import BenchOptions

        with self._lock:
            self._stop_timer()
            if self._bench is None:
                self._bench = KernelBench(BenchOptions(device=self._device), self._threads)
                self._close_bench = forks.finalize(self, self._bench.close)
            try:
                yield self._bench
            finally:
                self._timer = threading.Timer(IDLE_S, self._expire)
                self._timer.daemon = True
                self._timer.start()

    def close(self) -> None:
        """End its processes. The next search opens it again."""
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


class LazyDevice:
    """A device that is found, described and opened only as far as its callers need."""

    def __init__(self, wanted: str | int | None, num_threads: int) -> None:
        if not isinstance(num_threads, int) or num_threads < -1:
            raise ValueError(f"num_threads is {num_threads!r}, but must be -1, 0 or a count of threads")
        self._wanted = None if wanted is None else str(wanted)
        self._threads = None if num_threads == -1 else num_threads or usable_cores()
        self._gpu_defaults: dict[str, Config] = {}
        forks.on_fork(self._forked)

    @property
    def found(self) -> bool:
        return "_described" in vars(self)

    @cached_property
    def cl_device(self) -> cl.Device:
        forks.claim_driver()
        from mlgo.opencl.discovery import find_device

        return find_device(self._wanted, self._threads)

    @cached_property
    def setup(self) -> Setup:
        from mlgo.opencl.plan import setup_of

        return setup_of(self._described)

    @cached_property
    def bench(self) -> _IdleBench:
        forks.claim_driver()
        return _IdleBench(self._wanted, self._threads)

    def default(self, dtype: str, *, offline: bool) -> Config:
        from mlgo.opencl.space import default

        if offline or self._described.kind == "CPU":
            return default(dtype, None if offline else self._described)
        if dtype not in self._gpu_defaults:  # which depend on whether a probe finds matrix units
            from mlgo.runtime.stream import shared_context

            self._gpu_defaults[dtype] = default(dtype, shared_context(self.cl_device).device_for(dtype))
        return self._gpu_defaults[dtype]

    def obstacle(self, problem: Problem, config: Config) -> str | None:
        from mlgo.opencl.plan import Unrunnable, make_plan

        try:
            make_plan(self._described, problem, config)
        except Unrunnable as reason:
            return str(reason)
        return None

    def close_bench(self) -> None:
        if "bench" in vars(self):
            self.bench.close()

    def _forked(self) -> None:
        """What is known of the device stays, but its handle and its bench are the parent's."""
        for name in {"cl_device", "bench"} & vars(self).keys():
            forks.abandon(vars(self).pop(name))

    @cached_property
    def _described(self) -> Device:
        from mlgo.opencl.discovery import describe

        return describe(self.cl_device)
