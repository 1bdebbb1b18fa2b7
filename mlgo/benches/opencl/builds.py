"""Builds variants in parallel processes. A build takes 0.2 s or more, and threads do not speed it up."""

import queue
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from mlgo import interrupts
from mlgo.benches.opencl.process import DriverProcess
from mlgo.benches.process import ProcessLostError
from mlgo.cores import usable_cores
from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.plan import Plan
from mlgo.opencl.plan.variant import Variant
from mlgo.timings.records import Failure, Fault

TIMEOUT_S = 60.0
Build = Future[bytes | Failure]

_MOST_PROCESSES = 16
_BYTES_PER_PROCESS = 1 << 31  # each holds a context, which takes some hundreds of MiB of a GPU's memory
_CPU_BUILD_S, _GPU_BUILD_S = 2.0, 0.5  # guesses, until a build has been timed
_REMEMBERED_BUILDS = 8  # in the running mean of their time


class Builds:
    """Futures and their executor have locks, so the methods that touch them defer interrupts."""

    def __init__(self, device: Device, name: str | None, threads: int | None) -> None:
        self.width = max(1, min(usable_cores(), _MOST_PROCESSES, device.memory_bytes // _BYTES_PER_PROCESS))
        self.seconds = _CPU_BUILD_S if device.kind == "CPU" else _GPU_BUILD_S  # of a recent build
        self._processes = [DriverProcess(name, threads) for _ in range(self.width)]
        self._idle: queue.LifoQueue[DriverProcess] = queue.LifoQueue()
        for process in self._processes:
            self._idle.put(process)
        self._threads = ThreadPoolExecutor(self.width)
        self._builds: dict[Variant, Build] = {}
        self._started: dict[Variant, float] = {}

    @interrupts.deferred()
    def of(self, variant: Variant, plan: Plan) -> Build:
        """The build of a plan's variant, which starts now if it is new."""
        if variant not in self._builds:
            self._builds[variant] = self._threads.submit(self._build, variant, plan)
        return self._builds[variant]

    @interrupts.deferred()
    def finished(self, variants: Iterable[Variant]) -> dict[Variant, bytes | Failure]:
        builds = ((variant, self._builds.get(variant)) for variant in variants)
        return {variant: build.result() for variant, build in builds if build and build.done()}

    @interrupts.deferred()
    def wait_for(self, builds: Sequence[Build], deadline: float, *, every: bool) -> None:
        """Until one of them has finished, or `every` one."""

        def ready(timeout: float) -> bool:
            done, running = wait(builds, timeout, ALL_COMPLETED if every else FIRST_COMPLETED)
            return not running if every else bool(done)

        interrupts.wait_until(ready, deadline)

    def running_s(self, variant: Variant) -> float:
        """How long its build has been running; zero if it is not."""
        now = time.monotonic()
        return now - self._started.get(variant, now)

    @interrupts.deferred()
    def drop_waiting(self) -> None:
        self._builds = {variant: build for variant, build in self._builds.items() if not build.cancel()}

    @interrupts.deferred()
    def close(self) -> None:
        self.drop_waiting()
        for process in self._processes:
            process.kill()
        self._threads.shutdown()
        for process in self._processes:
            process.close()

    def _build(self, variant: Variant, plan: Plan, *, again: bool = True) -> bytes | Failure:
        process = self._idle.get()
        self._started[variant] = time.monotonic()
        try:
            built: bytes | Failure = process.call("build", plan, timeout=TIMEOUT_S)
            self.seconds += (self.running_s(variant) - self.seconds) / _REMEMBERED_BUILDS
        except ProcessLostError as lost:
            # A compiler shares the cores with whatever else runs, so its time-out may not be its fault.
            built = Failure(Fault.STALLED, f"its build gave {lost}") if lost.failure.hung else lost.failure
        finally:
            del self._started[variant]
            self._idle.put(process)
        # The process may have been harmed by an earlier build, so a crash gets a second try in a new one.
        crashed = isinstance(built, Failure) and built.fault is Fault.CRASH
        return self._build(variant, plan, again=False) if crashed and again else built
