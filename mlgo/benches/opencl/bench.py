"""Our kernels as a Bench: built in many child processes, and timed in one."""

import math
import time
from collections.abc import Generator, Hashable, Iterator, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, wait
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

from mlgo.acl import space as acl_space
from mlgo.benches.opencl.builds import Builds
from mlgo.benches.opencl.process import Child, ProcessLostError, Worker
from mlgo.gemm.config import Config, clamp, from_label
from mlgo.gemm.problem import ITEM_SIZE, Problem
from mlgo.opencl.plan import space
from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.launch import Launch
from mlgo.opencl.plan.plan import Plan, Unrunnable, buffer_obstacle, make_plan, output_item_size
from mlgo.opencl.plan.variant import Variant, setup_of, variant_of
from mlgo.timings.bench import DeviceLostError, Level, Request
from mlgo.timings.records import Cell, Failure, Fault, Timing

TIMEOUT_S = 20.0  # for a cell, plus the time of its arithmetic at `_SLOWEST_FLOPS`
_SLOWEST_FLOPS = 2e8
_GRACE_S = 1.0  # that a cell may run past the deadline
_PROBING_S = 60.0


@dataclass(frozen=True, slots=True)
class Trial:
    """A request, with the launch to time in place of the bench's own."""

    request: Request
    launch: Launch | None = None


def open_kernel_bench(
    *,
    device: str | None = None,
    reader: str | None = None,
    images: bool = True,
    ip: str | None = None,
    threads: int | None = None,
) -> "KernelBench":
    """`reader` is acl to launch as ACL does, the default on a Mali. `threads` limits a CPU."""
    return KernelBench(device, reader, images, ip, threads)


def local_devices(device: str | None) -> list[str]:
    """The numbers of all the devices that `--device` selects."""
    with closing(Child()) as child:
        try:
            numbers = child.call("matching_devices", device, timeout=_PROBING_S)
        except ProcessLostError as error:
            raise DeviceLostError(f"cannot list the OpenCL devices: {error}") from None
    return [str(number) for number in numbers]


class KernelBench:
    def __init__(
        self, name: str | None, reader: str | None, images: bool, ip: str | None, threads: int | None
    ) -> None:
        self._timer = Worker(name, threads)
        self._devices: dict[str, Device] = {}
        device = self.device("f32")
        self._like_acl, self._images = (reader == "acl" if reader else device.is_mali), images
        self._builds = Builds(device, name, threads)
        self._seen: set[str] = set()  # candidates that have been built in some variant
        setup = setup_of(device, like_acl=self._like_acl)
        self.setup = replace(setup, ip=ip or setup.ip)

    def device(self, dtype: str) -> Device:
        if dtype not in self._devices:
            try:
                self._devices[dtype] = self._timer.call("device_for", dtype, timeout=_PROBING_S)
            except ProcessLostError as error:
                raise DeviceLostError(f"cannot probe the device for {dtype}: {error}") from None
        return self._devices[dtype]

    def candidates(self, dtype: str, level: Level) -> list[str]:
        device = self.device(dtype)
        if self._like_acl:
            configs = acl_space.candidates(dtype, level, images=self._images and bool(device.max_image))
        else:
            configs = space.candidates(device, dtype, level, images=self._images)
        return list(map(str, configs))

    def default(self, dtype: str) -> str:
        return self.candidates(dtype, "rapid")[0]

    def refusal(self, problem: Problem) -> str | None:
        device, (m, n, k, b) = self.device(problem.dtype), problem.shape
        item, out_item = ITEM_SIZE[problem.dtype], output_item_size(problem.dtype)
        # An operand is held on the host, on the device and packed. A CPU or a Mali has one memory for all.
        need = (3 * (m + n) * k * item + m * n * out_item) * b
        if need > device.memory_bytes // 2:
            return f"it needs {need >> 20:,} MiB, over half of the device's {device.memory_bytes >> 20:,} MiB"
        return buffer_obstacle(device, max(m, n) * k * b, item) or buffer_obstacle(
            device, m * n * b, out_item
        )

    def form(self, problem: Problem, candidate: str) -> Hashable:
        config = clamp(_config(candidate), problem)
        # A block that is alone in its row has nothing to interleave with.
        return replace(
            config,
            interleave_lhs=config.interleave_lhs and config.v0 > 1,
            interleave_rhs=config.interleave_rhs and config.h0 > 1,
        )

    def overhead(self, problem: Problem, candidate: str) -> float:
        return 0.001 + (0 if candidate in self._seen else self._builds.seconds / self._builds.width)

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        for trial, result in self.try_out([Trial(request) for request in requests], deadline):
            yield Cell(trial.request.problem, trial.request.candidate, result)

    def try_out(self, trials: Sequence[Trial], deadline: float) -> Iterator[tuple[Trial, Timing | Failure]]:
        waiting: list[tuple[Trial, Plan]] = []
        for trial in trials:
            problem, config = trial.request.problem, _config(trial.request.candidate)
            try:
                plan = make_plan(
                    self.device(problem.dtype), problem, config, trial.launch, like_acl=self._like_acl
                )
                waiting.append((trial, plan))
            except Unrunnable as reason:
                yield trial, Failure(Fault.INVALID, str(reason))
        try:
            for trial, plan, built in self._as_built(waiting, deadline):
                self._seen.add(trial.request.candidate)
                cutoff_us = trial.request.cutoff_us
                result = built if isinstance(built, Failure) else self._time(plan, cutoff_us, built, deadline)
                if result is None:
                    return
                yield trial, result
        finally:
            self._builds.drop_waiting()

    def close(self) -> None:
        self._builds.close()
        self._timer.close()

    def _as_built(
        self, trials: list[tuple[Trial, Plan]], deadline: float
    ) -> Iterator[tuple[Trial, Plan, bytes | Failure]]:
        """Those that are built come first, so that a deadline does not find them waiting for others.

        A GPU is timed while the cores build. A CPU device is those cores, so there the two alternate.
        """
        alternate = self.device("f32").kind == "CPU"
        waiting: dict[Variant, list[int]] = {}
        for number, (_, plan) in enumerate(trials):
            waiting.setdefault(variant_of(plan), []).append(number)
        while waiting and time.monotonic() < deadline:
            built = self._builds.finished(waiting)
            ready = {number: built[variant] for variant in built for number in waiting.pop(variant)}
            if not (alternate and ready):
                wave = islice(waiting.items(), self._builds.width if alternate else None)
                running = [self._builds.of(variant, trials[first][1]) for variant, (first, *_) in wave]
            if ready:
                yield from ((*trials[number], ready[number]) for number in sorted(ready))
            else:
                timeout = None if math.isinf(deadline) else deadline - time.monotonic()
                wait(running, timeout, ALL_COMPLETED if alternate else FIRST_COMPLETED)

    def _time(self, plan: Plan, cutoff_us: float, binary: bytes, deadline: float) -> Timing | Failure | None:
        """None if the deadline came first, which says nothing of the cell."""
        limit = TIMEOUT_S + plan.problem.flops / _SLOWEST_FLOPS
        # An earlier kernel may have done the harm, so a fault gets a second try, alone in a new process.
        for _ in range(2):
            if (left := deadline - time.monotonic()) <= 0:
                return None
            try:
                result: Timing | Failure = self._timer.call(
                    "time", plan, cutoff_us, binary, timeout=min(limit, left + _GRACE_S)
                )
            except ProcessLostError as lost:
                result = lost.failure
                if result.fault is Fault.TIMEOUT:
                    return result if limit <= left + _GRACE_S else None
            if isinstance(result, Timing) or result.fault not in (Fault.CRASH, Fault.RUN):
                break
            self._timer.close()  # after an error, a driver may refuse all further work
        return result


def _config(candidate: str) -> Config:
    config = from_label(candidate)
    assert config, f"{candidate} is not one of this bench's candidates"
    return config
