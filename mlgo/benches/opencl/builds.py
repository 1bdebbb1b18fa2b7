"""Builds variants in parallel processes. A build takes 0.2 s or more, and threads do not speed it up."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from mlgo import interrupts
from mlgo.benches.base import DeviceLostError
from mlgo.benches.worker import ProcessLostError, Worker
from mlgo.errors import MlgoError
from mlgo.host import usable_cores
from mlgo.opencl.device import Device, give_pocl_a_cache, keep_binary, kept_binary
from mlgo.opencl.plan import Plan, Variant, source
from mlgo.store.records import Failure, Fault

_OPENING_S = 60
_NO_LOCK = nullcontext()
_MOST_PROCESSES, _RESTING_PROCESSES = 16, 4
_BYTES_PER_PROCESS = 1 << 31  # each holds a context, which takes some hundreds of MiB of a GPU's memory
_CPU_BUILD_S, _GPU_BUILD_S = 2.0, 0.5  # guesses, until a build has been timed
_REMEMBERED_BUILDS = 8  # in the running mean of their time

Built = bytes | Failure


def driver_worker(on_start: Callable[[Worker], object] = lambda _: None) -> Worker:
    """A worker for the driver, which is not trusted."""
    give_pocl_a_cache()  # here, so that all the workers share it
    # Idle BLAS threads spin, which would take cores from a CPU device while it is timed.
    environment = {"OPENBLAS_NUM_THREADS": "1"}
    if usable_cores() == os.cpu_count():
        environment["POCL_AFFINITY"] = "1"  # or its threads often wake on one core, and a time doubles
    return Worker("mlgo.benches.opencl.service", "the driver", environment, on_start)


def device_worker(
    device: str | None, threads: int | None, opening: AbstractContextManager[object] = _NO_LOCK
) -> Worker:
    """A worker that opens a device each time that it starts, and holds `opening` while it does."""

    def open_device(worker: Worker) -> None:
        try:
            worker.call("skipped_platforms", timeout=_OPENING_S)  # which loads the driver
            with opening:
                worker.call("open", device, threads, timeout=_OPENING_S)
        except (ProcessLostError, MlgoError) as error:
            raise DeviceLostError(f"cannot open the OpenCL device: {error}") from None

    return driver_worker(open_device)


class Builds:
    """The builds of one bench. No process starts until one is needed.

    Threads share its lock, so its methods defer interrupts.
    """

    def __init__(self, device: Device, name: str | None, threads: int | None, timeout_s: float) -> None:
        self.width = max(1, min(usable_cores(), _MOST_PROCESSES, device.memory_bytes // _BYTES_PER_PROCESS))
        self.seconds = _CPU_BUILD_S if device.kind == "CPU" else _GPU_BUILD_S  # of a recent build
        self._device, self._timeout_s = device, timeout_s
        self.trusts_kept = True  # whether a binary from an earlier run counts as built
        # A GPU's driver makes contexts one at a time. In turn, the first can build while the rest wait.
        opening = threading.Semaphore(2)
        self._processes = [device_worker(name, threads, opening) for _ in range(self.width)]
        self._idle = self._processes[:]  # the last was used last
        self._threads = ThreadPoolExecutor(self.width)
        self._change = threading.Condition()
        self._needed: dict[Variant, Plan] = {}  # waiting for a process, in order
        self._foreseen: dict[Variant, Plan] = {}  # which wait behind those
        self._started: dict[Variant, float] = {}
        self._built: dict[Variant, Built] = {}
        self._errors: dict[Variant, Exception] = {}  # for the thread that waits for the build to raise

    def result(self, variant: Variant) -> Built | None:
        """What a build gave, in this run or in an earlier one; None if there has been none."""
        if self.trusts_kept and variant not in self._built and (binary := self.kept(variant)):
            self._built[variant] = binary
        return self._built.get(variant)

    def kept(self, variant: Variant) -> bytes | None:
        return kept_binary(self._device, source(variant))

    def finished(self, variants: Iterable[Variant]) -> list[Variant]:
        """Those of the started builds that have ended."""
        return [variant for variant in variants if variant in self._built]

    @interrupts.deferred()
    def start(self, plans: Mapping[Variant, Plan], *, needed: bool) -> None:
        """Queue builds. Those that are not `needed` yet wait until no others do."""
        with self._change:
            for variant, plan in plans.items():
                if any(variant in some for some in (self._built, self._errors, self._started, self._needed)):
                    continue
                if self._foreseen.pop(variant, None) is None:
                    self._threads.submit(self._build_next)
                (self._needed if needed else self._foreseen)[variant] = plan

    @interrupts.deferred()
    def wait_for(self, variants: Collection[Variant], deadline: float, *, every: bool) -> None:
        """Wait until one of the builds has finished, or `every` one."""

        def ready() -> bool:
            return (all if every else any)(v in self._built or v in self._errors for v in variants)

        with self._change:
            interrupts.wait_until(partial(self._change.wait_for, ready), deadline)
        for variant in variants:
            if variant in self._errors:
                raise self._errors.pop(variant)

    def running_s(self, variant: Variant) -> float:
        """How long its build has been running; zero if it is not."""
        now = time.monotonic()
        return now - self._started.get(variant, now)

    @interrupts.deferred()
    def drop_needed(self) -> None:
        with self._change:
            self._needed.clear()

    @interrupts.deferred()
    def rest(self) -> None:
        """Drop the foreseen builds and retire most processes now, since one that holds a GPU ends slowly."""
        with self._change:
            self._foreseen.clear()
            for process in self._idle[:-_RESTING_PROCESSES]:
                process.retire()

    @interrupts.deferred()
    def close(self) -> None:
        with self._change:
            self._needed.clear()
            self._foreseen.clear()
        for process in self._processes:
            process.kill()
        self._threads.shutdown()
        for process in self._processes:
            process.close()

    def _build_next(self) -> None:
        with self._change:
            if not (waiting := self._needed or self._foreseen):
                return
            plan = waiting.pop(variant := next(iter(waiting)))
            self._started[variant] = time.monotonic()
            process = self._idle.pop()
        try:
            built = self._build(process, plan)
            # The process may have been harmed by an earlier build, so a crash gets a second try in a new one.
            if isinstance(built, Failure) and built.fault is Fault.CRASH:
                built = self._build(process, plan)
            if isinstance(built, bytes) and built:
                keep_binary(self._device, source(variant), built)
            self._built[variant] = built
        except Exception as error:
            self._errors[variant] = error
        finally:
            with self._change:
                self._idle.append(process)
                del self._started[variant]
                self._change.notify_all()

    def _build(self, process: Worker, plan: Plan) -> Built:
        started = time.monotonic()
        try:
            built: Built = process.call("build", plan, timeout=self._timeout_s)
        except ProcessLostError as lost:
            # A compiler shares the cores with whatever else runs, so its time-out may not be its fault.
            return Failure(Fault.STALLED, f"its build gave {lost}") if lost.failure.hung else lost.failure
        self.seconds += (time.monotonic() - started - self.seconds) / _REMEMBERED_BUILDS
        return built
