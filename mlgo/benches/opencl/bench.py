"""Our kernels as a Bench: built in many child processes, and timed in one."""

import time
from collections.abc import Generator, Hashable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from mlgo.acl import naming
from mlgo.acl import space as acl_space
from mlgo.benches.opencl.backlog import Backlog, Planned
from mlgo.benches.opencl.batches import PATIENCE, Batches
from mlgo.benches.opencl.builds import Builds
from mlgo.benches.opencl.process import DriverProcess, start_child
from mlgo.benches.process import ProcessLostError
from mlgo.gemm.candidate import Candidate
from mlgo.gemm.config import Config, config_obstacle
from mlgo.gemm.ip import Reader, acl_ip
from mlgo.gemm.problem import DTYPES, ITEM_SIZE, Problem
from mlgo.opencl.plan import space
from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.families import parse_launch
from mlgo.opencl.plan.plan import (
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
from mlgo.timings.bench import Bench, DeviceLostError, Request, Traits
from mlgo.timings.records import Cell, Timing

_PROBING_S = 60.0
_KEPT_PLANS = 1 << 14  # for finals and races, which time a cell again
_QUICK_LOAD_S = 0.1
_EXCHANGE_S = 0.0004  # a cell's share of planning a batch, sending it and reading its results
_SAMPLED_CELLS, _MOST_FORESEEN_CELLS = 300, 8000  # that are planned to find their builds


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

    traits = Traits(runs_any_shape=True)

    def __init__(self, options: BenchOptions, threads: int | None = None) -> None:
        self._timer = DriverProcess(options.device, threads)
        self._devices: dict[str, Device] = {}
        device = self.device("f32")
        self._reader: Reader = options.reader or ("acl" if device.is_mali else "mlgo")
        self._images = not options.no_images
        self._builds = Builds(device, options.device, threads)
        self._batches = Batches(self._timer, self._builds)
        self._on_cpu = device.kind == "CPU"
        self._planned = lru_cache(_KEPT_PLANS)(self._plan_anew)
        self._variants: dict[Variant, Variant] = {}
        self._tried_kept = False
        self._seen: set[str] = set()  # candidates that have been built in some variant
        self._candidates: dict[tuple[str, Level], list[Candidate]] = {}
        setup = setup_of(device, self._reader)
        self.setup = replace(setup, ip=options.ip or setup.ip)
        self.warnings = self._probe("skipped_platforms")
        if self._reader == "acl":
            self.remarks = naming.remarks(device.name, acl_ip(device.name), options.ip)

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
        if problem.dtype not in DTYPES:
            return f"our kernels run only {', '.join(DTYPES)}: name one with --dtype, or yours with --bench"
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
        fields = vars(config := fit(candidate.config, problem, self._reader)) | {
            # A block that is alone in its row has nothing to interleave with.
            "interleave_lhs": config.interleave_lhs and config.v0 > 1,
            "interleave_rhs": config.interleave_rhs and config.h0 > 1,
        }
        return tuple(fields.values())

    def overhead(self, problem: Problem, candidate: Candidate) -> float:
        return _EXCHANGE_S + (0 if candidate in self._seen else self._builds.seconds / self._builds.width)

    def launches(self, problem: Problem, candidate: Candidate, level: Level) -> list[str]:
        plan, _ = self._plan(Request(problem, candidate))
        return [str(launch) for launch in (plan.launch, *rivals(plan, level))]

    def build_wait_s(self, request: Request) -> float:
        with suppress(Unrunnable):
            if self._builds.result(self._plan(request)[1]) is None:
                return self._builds.seconds
        return 0.0

    def prepare(self, problems: Sequence[Problem], candidates: Sequence[Candidate], until: float = 0) -> None:
        if self._on_cpu:  # whose cores cannot build while they are timed
            return
        # A sample shows whether an earlier run has built them, and spares the rest from being planned now.
        for most_cells in _SAMPLED_CELLS, _MOST_FORESEEN_CELLS:
            some = problems[:: len(problems) * len(candidates) // most_cells + 1]
            if not (unbuilt := [v for candidate in candidates for v in self._build_ahead(some, candidate)]):
                return
        self._builds.wait_for(unbuilt, until, every=True)

    def rest(self) -> None:
        self._builds.rest()

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        for dtype in {request.problem.dtype for request in requests}:
            self.device(dtype)  # now, since a probe cannot be sent while a batch runs
        backlog, batches = Backlog(requests, self._plan, self._builds, on_cpu=self._on_cpu), self._batches
        try:
            while batches.running or (backlog and time.monotonic() < deadline):
                if not batches.running:
                    backlog.advance(batches.size)
                    backlog.wait(deadline)
                    yield from backlog.failures()
                    batches.start(backlog.ready, deadline)
                    continue
                if not self._on_cpu:
                    backlog.advance(2 * batches.size)
                cells = batches.finish(backlog.ready, deadline)
                # A GPU times the next batch while the caller takes in this one. A failure may end the call.
                if not self._on_cpu and all(isinstance(cell.result, Timing) for cell in cells):
                    batches.start(backlog.ready, deadline)
                self._seen.update(cell.candidate for cell in cells)
                yield from cells
            yield from backlog.stalls(PATIENCE * batches.overhead_s)
        finally:
            self._builds.drop_needed()
            batches.abandon()

    def close(self) -> None:
        self._builds.close()
        self._timer.close()

    def _probe(self, method: str, *arguments: object) -> Any:
        try:
            return self._timer.call(method, *arguments, timeout=_PROBING_S)
        except ProcessLostError as error:
            raise DeviceLostError(f"cannot probe the device: {error}") from None

    def _build_ahead(self, problems: Sequence[Problem], candidate: Candidate) -> list[Variant]:
        """Returns the variants that are not built yet."""
        plans = {}
        for problem in problems:
            with suppress(Unrunnable):
                plan, variant = self._plan(Request(problem, candidate))
                plans[variant] = plan
        if not self._tried_kept and (binary := next(filter(None, map(self._builds.kept, plans)), None)):
            self._try_kept(binary)
        unbuilt = {variant: plan for variant, plan in plans.items() if self._builds.result(variant) is None}
        self._builds.start(unbuilt, needed=False)
        return list(unbuilt)

    def _try_kept(self, binary: bytes) -> None:
        """NVIDIA compiles a binary again if its own cache has lost it, which is best done in parallel."""
        self._tried_kept = True
        self._builds.trusts_kept = self._probe("load", binary) < _QUICK_LOAD_S

    def _plan(self, request: Request) -> Planned:
        return self._planned(request.problem, request.candidate, request.launch)

    def _plan_anew(self, problem: Problem, candidate: Candidate, launch: str | None) -> Planned:
        device, config = self.device(problem.dtype), _config(candidate)
        plan = make_plan(
            device, problem, config, parse_launch(launch) if launch else None, reader=self._reader
        )
        variant = variant_of(plan)
        return plan, self._variants.setdefault(variant, variant)  # one object, which a batch pickles once


def _config(candidate: Candidate) -> Config:
    if not candidate.config:
        raise Unrunnable("our kernels run only configs, and this label is not one")
    return candidate.config
