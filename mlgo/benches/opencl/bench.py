"""Our kernels as a Bench: built in many child processes, and timed in one."""

import time
from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from mlgo.acl import advice
from mlgo.acl import space as acl_space
from mlgo.benches.opencl.builds import Builds
from mlgo.benches.opencl.process import DriverProcess, start_child
from mlgo.benches.process import ProcessLostError
from mlgo.gemm.candidate import Candidate
from mlgo.gemm.config import Config, config_obstacle
from mlgo.gemm.ip import Reader, acl_ip
from mlgo.gemm.problem import ITEM_SIZE, Problem
from mlgo.opencl.plan import space
from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.families import parse_launch
from mlgo.opencl.plan.plan import (
    Plan,
    Unrunnable,
    buffer_obstacle,
    fit,
    make_plan,
    on_matrix_units,
    output_item_size,
)
from mlgo.opencl.plan.variant import Variant, setup_of, variant_of
from mlgo.opencl.plan.work_groups import rivals
from mlgo.options import BenchOptions, Level
from mlgo.timings.bench import Bench, DeviceLostError, Request
from mlgo.timings.records import Cell, Failure, Fault, Timing

TIMEOUT_S = 20.0  # for a cell, plus the time of its arithmetic at `_SLOWEST_FLOPS`
_SLOWEST_FLOPS = 2e8
_PATIENCE = 5  # times the longest overhead seen, after which a cell or a build is overdue
_LEAST_OVERHEAD_S = 1.0
_ELEMENTS_A_SECOND = 5e6  # of operands, that even a slow host draws and checks
_GRACE_S = 1.0  # that a cell may run past the deadline
_PROBING_S = 60.0
_EXCHANGE_S = 0.001  # to send a cell to the child and get its result


def matching_devices(device: str) -> list[str]:
    """The numbers of all the devices that `--device` selects."""
    with closing(start_child()) as child:
        try:
            numbers = child.call("matching_devices", device, timeout=_PROBING_S)
        except ProcessLostError as error:
            raise DeviceLostError(f"cannot list the OpenCL devices: {error}") from None
    return [str(number) for number in numbers]


class KernelBench(Bench):
    """For ACL, the default reader on a Mali, it times ACL's configs under ACL's launch."""

    def __init__(self, options: BenchOptions, threads: int | None = None) -> None:
        self._timer = DriverProcess(options.device, threads)
        self._devices: dict[str, Device] = {}
        device = self.device("f32")
        self._reader: Reader = options.reader or ("acl" if device.is_mali else "mlgo")
        self._images = not options.no_images
        self._builds = Builds(device, options.device, threads)
        # The longest that a cell has taken beside its runs. Its first launch may compile, as a build does.
        self._overhead_s = max(self._builds.seconds, _LEAST_OVERHEAD_S)
        self._seen: set[str] = set()  # candidates that have been built in some variant
        self._candidates: dict[tuple[str, Level], list[Candidate]] = {}
        setup = setup_of(device, self._reader)
        self.setup = replace(setup, ip=options.ip or setup.ip)
        self.remarks = [f"warning: {line}" for line in self._probe("skipped_platforms")]
        if self._reader == "acl":
            self.remarks += advice.naming(device.name, acl_ip(device.name), options.ip)

    def device(self, dtype: str) -> Device:
        if dtype not in self._devices:
            self._devices[dtype] = self._probe("device_for", dtype)
        return self._devices[dtype]

    def candidates(self, dtype: str, level: Level) -> list[Candidate]:
        if (dtype, level) not in self._candidates:
            device = self.device(dtype)
            if self._reader == "acl":
                configs = acl_space.candidates(dtype, level, images=self._images and bool(device.max_image))
            else:
                configs = space.candidates(device, dtype, level, images=self._images)
            self._candidates[dtype, level] = list(map(Candidate, configs))
        return self._candidates[dtype, level]

    def obstacle(self, problem: Problem) -> str | None:
        device, (m, n, k, b) = self.device(problem.dtype), problem.shape
        item, out_item = ITEM_SIZE[problem.dtype], output_item_size(problem.dtype)
        # An operand is held on the host, on the device and packed. A CPU or a Mali has one memory for all.
        need = (3 * (m + n) * k * item + m * n * out_item) * b
        if need > device.memory_bytes // 2:
            return f"it needs {need >> 20:,} MiB, over half of the device's {device.memory_bytes >> 20:,} MiB"
        return buffer_obstacle(device, max(m, n) * k * b, item) or buffer_obstacle(
            device, m * n * b, out_item
        )

    def form(self, problem: Problem, candidate: Candidate) -> Hashable:
        if not candidate.config or config_obstacle(candidate.config, problem.dtype):
            return candidate
        if on_matrix_units(self.device(problem.dtype), problem, candidate.config, None, self._reader):
            return candidate  # which is never clamped
        config = fit(candidate.config, problem, self._reader)
        # A block that is alone in its row has nothing to interleave with.
        return replace(
            config,
            interleave_lhs=config.interleave_lhs and config.v0 > 1,
            interleave_rhs=config.interleave_rhs and config.h0 > 1,
        )

    def overhead(self, problem: Problem, candidate: Candidate) -> float:
        return _EXCHANGE_S + (0 if candidate in self._seen else self._builds.seconds / self._builds.width)

    def launches(self, problem: Problem, candidate: Candidate, level: Level) -> list[str]:
        plan = self._plan(Request(problem, candidate))
        return [str(launch) for launch in (plan.launch, *rivals(plan, level))]

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        planned: list[tuple[Request, Plan]] = []
        for request in requests:
            try:
                planned.append((request, self._plan(request)))
            except Unrunnable as reason:
                yield request.answered(Failure(Fault.INVALID, str(reason)))
        try:
            for request, plan, built in self._as_built(planned, deadline):
                self._seen.add(request.candidate)
                if isinstance(built, Failure):
                    yield request.answered(built)
                elif result := self._time(request, plan, built, deadline):
                    yield request.answered(result)
                else:
                    return
        finally:
            self._builds.drop_waiting()

    def close(self) -> None:
        self._builds.close()
        self._timer.close()

    def _probe(self, method: str, *arguments: object) -> Any:
        try:
            return self._timer.call(method, *arguments, timeout=_PROBING_S)
        except ProcessLostError as error:
            raise DeviceLostError(f"cannot probe the device: {error}") from None

    def _plan(self, request: Request) -> Plan:
        device, config = self.device(request.problem.dtype), _config(request.candidate)
        launch = parse_launch(request.launch) if request.launch else None
        return make_plan(device, request.problem, config, launch, reader=self._reader)

    def _as_built(
        self, planned: list[tuple[Request, Plan]], deadline: float
    ) -> Iterator[tuple[Request, Plan, bytes | Failure]]:
        """Those that are built come first, so that a deadline does not find them waiting for others.

        A GPU is timed while the cores build. A CPU device is those cores, so there the two alternate.
        """
        alternate = self.device("f32").kind == "CPU"
        waiting: dict[Variant, list[int]] = {}
        for number, (_, plan) in enumerate(planned):
            waiting.setdefault(variant_of(plan), []).append(number)
        while waiting and time.monotonic() < deadline:
            built = self._builds.finished(waiting)
            ready = {number: built[variant] for variant in built for number in waiting.pop(variant)}
            if not (alternate and ready):
                wave = islice(waiting.items(), self._builds.width if alternate else None)
                running = [self._builds.of(variant, planned[first][1]) for variant, (first, *_) in wave]
            if ready:
                yield from ((*planned[number], ready[number]) for number in sorted(ready))
            else:
                self._builds.wait_for(running, deadline, every=alternate)
        for variant, (first, *_) in waiting.items():
            request, plan = planned[first]
            if stall := request.stall(self._builds.running_s(variant), _PATIENCE * self._overhead_s):
                yield request, plan, stall

    def _time(self, request: Request, plan: Plan, binary: bytes, deadline: float) -> Timing | Failure | None:
        """None if the deadline came first, which says nothing of the cell."""
        # An earlier kernel may have done the harm, so a fault gets a second try, alone in a new process.
        for _ in range(2):
            result = self._time_once(request, plan, binary, deadline)
            if not isinstance(result, Failure) or result.fault not in (Fault.CRASH, Fault.RUN):
                break
            self._timer.close()  # after an error, a driver may refuse all further work
        return result

    def _time_once(
        self, request: Request, plan: Plan, binary: bytes, deadline: float
    ) -> Timing | Failure | None:
        started, (m, n, k, b) = time.monotonic(), plan.problem.shape
        if started >= deadline:
            return None
        host_s = (m * k + k * n + m * n) * b / _ELEMENTS_A_SECOND
        overhead_s = max(self._overhead_s, self._builds.seconds)
        limit_s = TIMEOUT_S + plan.problem.flops / _SLOWEST_FLOPS
        overdue_s = _PATIENCE * overhead_s + host_s + request.slowest_s
        allowed_s = min(limit_s, overdue_s, deadline + _GRACE_S - started)
        try:
            result: Timing | Failure = self._timer.call(
                "time", plan, request.cutoff_us, binary, timeout=allowed_s
            )
        except ProcessLostError as lost:
            if lost.failure.hung and allowed_s < limit_s:
                return request.stall(allowed_s, overhead_s + host_s)
            return lost.failure
        if isinstance(result, Timing):
            beside_runs_s = time.monotonic() - started - host_s - 2 * sum(result.samples_us) / 1e6
            self._overhead_s = max(self._overhead_s, beside_runs_s)
        return result


def _config(candidate: Candidate) -> Config:
    if not candidate.config:
        raise Unrunnable("our kernels run only configs, and this label is not one")
    return candidate.config
