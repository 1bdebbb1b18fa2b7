"""Times one plan by profiling events, once its product has been checked."""

import itertools
import math
import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import pyopencl as cl

from mlgo.gemm.problem import ITEM_SIZE
from mlgo.opencl.driver.commands import enqueue
from mlgo.opencl.driver.context import Context
from mlgo.opencl.driver.operator import Destination, Gemm, rehearse
from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.plan import Plan, make_plan
from mlgo.opencl.plan.variant import source, variant_of
from mlgo.opencl.timing.gate import Gate
from mlgo.opencl.timing.operands import TEST_JOB, TestOperands
from mlgo.opencl.timing.sweeper import CACHE_BYTES, CacheSweeper
from mlgo.timings.records import Failure, Fault, Timing

Call = Callable[[], list[cl.Event]]

_SAMPLES = 5
_SAMPLING_US = 20_000  # a slow cell gets fewer samples, so that they take about this long
_SHORT_US = 200  # a run so short that repeating it costs less than its bookkeeping
_LONG_US = 200_000  # a run so long that warming up does not show in it
# A mobile driver resets the GPU after a kernel has run this long. A launch may take half of it.
_WATCHDOG_US, _PANFROST_WATCHDOG_US = 5_000_000, 500_000
_SAFE_FLOPS_PER_US = 400  # any GPU is faster, with any config


class Timer:
    def __init__(self, context: Context, *, cold_weights: bool = True) -> None:
        """With `cold_weights`, a discrete GPU is timed as a network uses it: on weights not in its cache."""
        self.context = context
        self._cold_weights = cold_weights and context.device.kind == "discrete GPU"
        self._operands = TestOperands(context)

    def build(self, plan: Plan) -> bytes | Failure:
        """A binary from which another process can load the plan's kernels; empty if it needs none."""
        try:
            if "PoCL" not in plan.device.driver:
                return self.context.build(source(variant_of(plan))).binaries[0]
            # PoCL makes machine code at the first launch and keeps it on disk, where others will find it.
            # Asking for a binary would compile everything a second time.
            rehearse(self.context, self.context.queue, plan)
        except cl.Error as error:
            return Failure(Fault.BUILD, _cause(error))
        return b""

    def time(self, plan: Plan, cutoff_us: float, binary: bytes) -> Timing | Failure:
        limit = math.inf
        try:
            limit = self.context.kernels(variant_of(plan), binary)["multiply"].max_group
            rehearse(self.context, self.context.queue, plan)
            return self._too_long(plan) or self._time(plan, cutoff_us)
        except cl.Error as error:
            # NVIDIA runs many groups above the limit that it reports, so it is asked only afterwards.
            if not plan.launch.group_is_optional and plan.launch.group_size > limit:
                return Failure(Fault.INVALID, f"this kernel's work-groups hold at most {limit} items")
            return Failure(Fault.RUN, _cause(error))

    def _time(self, plan: Plan, cutoff_us: float) -> Timing | Failure:
        duration_us = self.context.duration_us
        call, packing = self._prepare(plan)
        first_us = duration_us(call())
        if mistake := self._operands.mistake(plan.problem):
            return Failure(Fault.WRONG, mistake)
        if first_us > max(min(cutoff_us, _LONG_US), _SHORT_US):
            samples = [first_us]
        elif first_us < _SHORT_US and plan.device.kind != "CPU":
            samples = [duration_us(events) for events in self._burst(plan, call)]
        else:
            count = min(_SAMPLES, math.ceil(_SAMPLING_US / max(first_us, 1)))
            samples = [duration_us(events) for events in [call() for _ in range(count)]]
        # A CPU shares its cores with other work, which can only add to a time.
        time_us = min(samples) if plan.device.kind == "CPU" else statistics.median(samples)
        if time_us <= 0:
            return Failure(Fault.WRONG, "the driver reported a time of zero")
        return Timing(time_us, tuple(samples), duration_us(packing) if packing else None)

    def _burst(self, plan: Plan, call: Call) -> list[list[cl.Event]]:
        """The events of each sample of a short run, all queued behind the gate."""
        if (
            not self._cold_weights
            or plan.rhs.values * plan.rhs_batches * ITEM_SIZE[plan.problem.dtype] > CACHE_BYTES
        ):
            return self._gate.burst(call, _SAMPLES)[1]
        # Each sample has weights of its own. After the sweep, one run brings back all but the weights.
        samples = [self._prepare(plan, copy)[0] for copy in range(1, _SAMPLES + 1)]
        calls: Iterator[Call] = itertools.cycle((self._sweeper, call, *samples))
        return self._gate.burst(lambda: next(calls)(), _SAMPLES + 2)[1][2:]

    def _prepare(self, plan: Plan, copy: int = 0) -> tuple[Call, list[cl.Event]]:
        """The call that runs `plan` on one copy of the weights, and the events of packing them."""
        queue, operands, gemm = self.context.queue, self._operands, Gemm(self.context, plan)
        lhs, rhs = operands.buffers(plan.problem)
        if copy and not plan.rhs.packed:
            rhs = operands.copy_of_rhs(plan.problem, f"weights {copy}")
        packed = gemm.pack_rhs(rhs, TEST_JOB, partial(operands.scratch, f"weights {copy}"))
        out = operands.output if copy else operands.poisoned_output(plan.problem)
        allocate = partial(operands.scratch, "packed lhs")
        commands = gemm.multiply(lhs, packed, Destination(out), TEST_JOB, allocate)
        return partial(enqueue, queue, commands), enqueue(queue, packed.commands)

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

    @cached_property
    def _sweeper(self) -> CacheSweeper:
        return CacheSweeper(self.context)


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
