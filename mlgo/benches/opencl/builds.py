"""Builds variants in parallel processes. A build takes 0.2 s or more, and threads do not speed it up."""

import os
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from mlgo import interrupts
from mlgo.benches.base import DeviceLostError
from mlgo.benches.worker import Child, ProcessLostError
from mlgo.errors import MlgoError
from mlgo.host import usable_cores
from mlgo.opencl.device import Device, give_pocl_a_cache, keep_binary, kept_binary
from mlgo.opencl.plan import Plan, Variant, source
from mlgo.store.records import Failure, Fault

Lock = AbstractContextManager[object]

_OPENING_S = 60
_NO_LOCK = nullcontext()

TIMEOUT_S = 60.0  # for one build
Built = bytes | Failure

_MOST_PROCESSES, _RESTING_PROCESSES = 16, 4
_BYTES_PER_PROCESS = 1 << 31  # each holds a context, which takes some hundreds of MiB of a GPU's memory
_CPU_BUILD_S, _GPU_BUILD_S = 2.0, 0.5  # guesses, until a build has been timed
_REMEMBERED_BUILDS = 8  # in the running mean of their time


# § The driver is not trusted, so it runs in child processes.


def start_child() -> Child:
    give_pocl_a_cache()  # here, so that all the children share it
    # Idle BLAS threads spin, which would take cores from a CPU device while it is timed.
    environment = {"OPENBLAS_NUM_THREADS": "1"}
    if usable_cores() == os.cpu_count():
        environment["POCL_AFFINITY"] = "1"  # or its threads often wake on one core, and a time doubles
    return Child("mlgo.benches.opencl.service", "the driver", environment)


class DriverProcess:
    """A child with a device open. One that is lost is replaced at the next call."""

    def __init__(self, device: str | None, threads: int | None, opening: Lock = _NO_LOCK) -> None:
        """`opening` is held while the device is opened."""
        self._device, self._threads, self._opening = device, threads, opening
        self._child: Child | None = None
        self._killed = self._retired = False

    def call(self, method: str, *arguments: object, timeout: float) -> Any:
        self.send(method, *arguments)
        return self.receive(timeout)

    @property
    def is_open(self) -> bool:
        return self._child is not None

    def send(self, method: str, *arguments: object) -> None:
        if self._retired:
            self.close()
        with self._closed_on_error():
            (self._child or self._open()).send(method, *arguments)

    def receive(self, timeout: float) -> Any:
        assert self._child
        with self._closed_on_error():
            return self._child.receive(timeout)

    def kill(self) -> None:
        """For good, and from any thread."""
        self._killed = True
        if child := self._child:
            child.kill()

    def retire(self) -> None:
        """Start to end the child, and do not wait for that."""
        if self._child and not self._retired:
            self._retired = True
            self._child.kill()

    def close(self) -> None:
        if child := self._child:
            self._child, self._retired = None, False
            child.close()

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()  # its reply, if one came now, would be taken for the next call's
            raise

    def _open(self) -> Child:
        self._child = child = start_child()
        if self._killed:
            child.kill()
        try:
            child.call("skipped_platforms", timeout=_OPENING_S)  # which loads the driver
            with self._opening:
                child.call("open", self._device, self._threads, timeout=_OPENING_S)
        except (ProcessLostError, MlgoError) as error:
            raise DeviceLostError(f"cannot open the OpenCL device: {error}") from None
        return child


# § Builds variants in parallel processes. A build takes 0.2 s or more, and threads do not speed it up.


class Builds:
    """Threads share its lock, so its methods defer interrupts. No process starts until one is needed."""

    def __init__(self, device: Device, name: str | None, threads: int | None) -> None:
        self.width = max(1, min(usable_cores(), _MOST_PROCESSES, device.memory_bytes // _BYTES_PER_PROCESS))
        self.seconds = _CPU_BUILD_S if device.kind == "CPU" else _GPU_BUILD_S  # of a recent build
        self._device = device
        self.trusts_kept = True  # whether a binary from an earlier run counts as built
        # A GPU's driver makes contexts one at a time. In turn, the first can build while the rest wait.
        opening = threading.Semaphore(2)
        self._processes = [DriverProcess(name, threads, opening) for _ in range(self.width)]
        self._idle = self._processes[:]  # the last was used last
        self._threads = ThreadPoolExecutor(self.width)
        self._change = threading.Condition()
        self._needed: dict[Variant, Plan] = {}  # waiting for a process, in order
        self._foreseen: dict[Variant, Plan] = {}  # which wait behind those
        self._started: dict[Variant, float] = {}
        self._built: dict[Variant, Built] = {}
        self._errors: dict[Variant, Exception] = {}  # for the thread that waits for the build to raise

    def result(self, variant: Variant) -> Built | None:
        """None unless it is built, in this run or in an earlier one."""
        if self.trusts_kept and variant not in self._built and (binary := self.kept(variant)):
            self._built[variant] = binary
        return self._built.get(variant)

    def kept(self, variant: Variant) -> bytes | None:
        return kept_binary(self._device, source(variant))

    def finished(self, variants: Iterable[Variant]) -> dict[Variant, Built]:
        """Those of some started builds that have ended."""
        return {variant: self._built[variant] for variant in variants if variant in self._built}

    @interrupts.deferred()
    def start(self, plans: Mapping[Variant, Plan], *, needed: bool) -> None:
        """Those that are not `needed` yet are built when no others are waiting."""
        with self._change:
            for variant, plan in plans.items():
                if any(variant in some for some in (self._built, self._errors, self._started, self._needed)):
                    continue
                if self._foreseen.pop(variant, None) is None:
                    self._threads.submit(self._build_next)
                (self._needed if needed else self._foreseen)[variant] = plan

    @interrupts.deferred()
    def wait_for(self, variants: Collection[Variant], deadline: float, *, every: bool) -> None:
        """Until one of them has finished, or `every` one."""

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
        """Few builds are still to come. Ending a process that holds a GPU is slow, so most end now."""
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

    def _build(self, process: DriverProcess, plan: Plan) -> Built:
        started = time.monotonic()
        try:
            built: Built = process.call("build", plan, timeout=TIMEOUT_S)
        except ProcessLostError as lost:
            # A compiler shares the cores with whatever else runs, so its time-out may not be its fault.
            return Failure(Fault.STALLED, f"its build gave {lost}") if lost.failure.hung else lost.failure
        self.seconds += (time.monotonic() - started - self.seconds) / _REMEMBERED_BUILDS
        return built
