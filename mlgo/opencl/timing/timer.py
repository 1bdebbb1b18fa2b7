"""Times one plan by profiling events, once its product has been checked."""

import math
import os
import statistics
from dataclasses import replace
from functools import cached_property, partial

import pyopencl as cl

from mlgo.opencl.driver.context import Context
from mlgo.opencl.driver.operator import Gemm, Packed
from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.launch import Launch
from mlgo.opencl.plan.plan import Plan, make_plan
from mlgo.opencl.plan.variant import Variant, source, variant_of
from mlgo.opencl.timing.gate import Gate
from mlgo.opencl.timing.operands import QUANTIZATION, TestOperands
from mlgo.timings.records import Failure, Fault, Timing

_SAMPLES = 5
_SAMPLING_US = 20_000  # a slow cell gets fewer samples, so that they take about this long
_SHORT_US = 200  # a run so short that repeating it costs less than its bookkeeping
_LONG_US = 200_000  # a run so long that warming up does not show in it
# A mobile driver resets the GPU after a kernel has run this long. A launch may take half of it.
_WATCHDOG_US, _PANFROST_WATCHDOG_US = 5_000_000, 500_000
_SAFE_FLOPS_PER_US = 400  # any GPU is faster, with any config


class Timer:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._operands = TestOperands(context)
        self._launched: set[tuple[Variant, Launch]] = set()

    def build(self, plan: Plan) -> bytes | Failure:
        """A binary from which another process can load the plan's kernels; empty if it needs none."""
        try:
            if "PoCL" not in plan.device.driver:
                return self.context.build(source(variant_of(plan))).binaries[0]
            # PoCL makes machine code at the first launch and keeps it on disk, where others will find it.
            # Asking for a binary would compile everything a second time.
            self._run_one_tile(plan)
        except cl.Error as error:
            return Failure(Fault.BUILD, _cause(error))
        return b""

    def time(self, plan: Plan, cutoff_us: float, binary: bytes) -> Timing | Failure:
        limit = math.inf
        try:
            limit = self.context.kernels(variant_of(plan), binary)["multiply"].max_group
            self._launch_once(plan)
            return self._too_long(plan) or self._time(plan, cutoff_us)
        except cl.Error as error:
            # NVIDIA runs many groups above the limit that it reports, so it is asked only afterwards.
            if not plan.launch.group_is_optional and plan.launch.group_size > limit:
                return Failure(Fault.INVALID, f"this kernel's work-groups hold at most {limit} items")
            return Failure(Fault.RUN, _cause(error))

    def _launch_once(self, plan: Plan) -> None:
        """Some drivers compile at a kernel's first launch, and count that in its time. One tile takes it."""
        if (key := (variant_of(plan), plan.launch)) not in self._launched:
            self._run_one_tile(plan)
            self._launched.add(key)

    def _run_one_tile(self, plan: Plan) -> None:
        call, _ = self._prepare(_shrunk(plan, 0))
        call()[-1].wait()

    def _time(self, plan: Plan, cutoff_us: float) -> Timing | Failure:
        duration_us = self.context.duration_us
        call, packed = self._prepare(plan)
        first_us = duration_us(call())
        if mistake := self._operands.mistake(plan.problem):
            return Failure(Fault.WRONG, mistake)
        if first_us > max(min(cutoff_us, _LONG_US), _SHORT_US):
            samples = [first_us]
        elif first_us < _SHORT_US and plan.device.kind != "CPU":
            samples = [duration_us(events) for events in self._gate.burst(call, _SAMPLES)[1]]
        else:
            count = min(_SAMPLES, math.ceil(_SAMPLING_US / max(first_us, 1)))
            samples = [duration_us(events) for events in [call() for _ in range(count)]]
        # A CPU shares its cores with other work, which can only add to a time.
        time_us = min(samples) if plan.device.kind == "CPU" else statistics.median(samples)
        if time_us <= 0:
            return Failure(Fault.WRONG, "the driver reported a time of zero")
        return Timing(time_us, tuple(samples), duration_us(packed.events) if packed.events else None)

    def _prepare(self, plan: Plan) -> tuple["partial[list[cl.Event]]", Packed]:
        """The call that runs `plan`, and its packed weights."""
        queue, operands, gemm = self.context.queue, self._operands, Gemm(self.context, plan)
        lhs, rhs = operands.buffers(plan.problem)
        packed = gemm.pack_rhs(queue, rhs, partial(operands.scratch, "packed rhs"))
        out, allocate = operands.poisoned_output(plan.problem), partial(operands.scratch, "packed lhs")
        return partial(gemm.run, queue, lhs, packed, out, allocate, QUANTIZATION), packed

    def _too_long(self, plan: Plan) -> Failure | None:
        """Run ever larger parts of a big product on a GPU, until the whole is known to be safe or not."""
        limit_us = _watchdog_us(plan.device) / 2
        flops = limit_us * _SAFE_FLOPS_PER_US
        while plan.device.kind != "CPU" and flops < plan.problem.flops:
            part = _shrunk(plan, flops)
            call, _ = self._prepare(part)
            part_us = self.context.duration_us(call())
            expected_us = part_us * plan.problem.flops / part.problem.flops
            if expected_us < limit_us:
                break
            if part_us > limit_us / 16:
                return Failure(Fault.TIMEOUT, f"not run: one launch would take {expected_us / 1e6:.1f} s")
            flops *= 8  # the part was too small to fill the GPU
        return None

    @cached_property
    def _gate(self) -> Gate:
        return Gate(self.context)


def _watchdog_us(device: Device) -> float:
    """Mesa also says "Panfrost" of the newer GPUs, whose kernel driver is Panthor."""
    on_panfrost = "Panfrost" in device.name and not os.path.exists("/sys/module/panthor")
    return _PANFROST_WATCHDOG_US if on_panfrost else _WATCHDOG_US


def _shrunk(plan: Plan, flops: float) -> Plan:
    """The same kernels on at most `flops` of the problem, or on one tile."""
    problem = plan.problem
    for name, least in (("b", 1), ("m", plan.config.m0), ("n", plan.config.n0), ("k", 1)):
        size = getattr(problem, name)
        problem = replace(problem, **{name: min(size, max(least, int(size * flops / problem.flops)))})
    return make_plan(plan.device, problem, plan.config, plan.launch)


def _cause(error: cl.Error) -> str:
    lines = str(error).splitlines()
    return next((line for line in lines if "error:" in line), lines[0])[:300]
