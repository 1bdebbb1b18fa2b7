"""Builds variants in parallel processes. A build takes 0.2 s or more, and threads do not speed it up."""

import os
import queue
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from mlgo.benches.opencl.process import ProcessLostError, Worker
from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.plan import Plan
from mlgo.opencl.plan.variant import Variant
from mlgo.timings.records import Failure, Fault

TIMEOUT_S = 60.0
Build = Future[bytes | Failure]


class Builds:
    def __init__(self, device: Device, name: str | None, threads: int | None) -> None:
        # Each process holds a context, which takes some hundreds of MiB of a GPU's memory.
        self.width = max(1, min(os.cpu_count() or 1, 16, device.memory_bytes >> 31))
        self.seconds = 2.0 if device.kind == "CPU" else 0.5  # of a recent build
        self._workers = [Worker(name, threads) for _ in range(self.width)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(self.width)
        self._builds: dict[Variant, Build] = {}

    def of(self, variant: Variant, plan: Plan) -> Build:
        """The build of a plan's variant, which starts now if it is new."""
        if variant not in self._builds:
            self._builds[variant] = self._threads.submit(self._build, plan)
        return self._builds[variant]

    def finished(self, variants: Iterable[Variant]) -> dict[Variant, bytes | Failure]:
        builds = ((variant, self._builds.get(variant)) for variant in variants)
        return {variant: build.result() for variant, build in builds if build and build.done()}

    def drop_waiting(self) -> None:
        self._builds = {variant: build for variant, build in self._builds.items() if not build.cancel()}

    def close(self) -> None:
        self.drop_waiting()
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()

    def _build(self, plan: Plan, *, again: bool = True) -> bytes | Failure:
        worker, start = self._idle.get(), time.monotonic()
        try:
            built: bytes | Failure = worker.call("build", plan, timeout=TIMEOUT_S)
            self.seconds += (time.monotonic() - start - self.seconds) / 8
        except ProcessLostError as lost:
            built = lost.failure
        finally:
            self._idle.put(worker)
        # The process may have been harmed by an earlier build, so a crash gets a second try in a new one.
        crashed = isinstance(built, Failure) and built.fault is Fault.CRASH
        return self._build(plan, again=False) if crashed and again else built
