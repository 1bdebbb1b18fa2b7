"""Times a batch of plans by profiling events, in two passes: a checked run of each, and then its samples."""

import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import pyopencl as cl

from mlgo.gemm.problem import Problem
from mlgo.opencl.checker import Call, Checker, PlanRunner, TestOperands
from mlgo.opencl.context import Context, Spinner
from mlgo.opencl.device import Device
from mlgo.opencl.gemm import Gemm, Packed, rehearse
from mlgo.opencl.layout import OperandLayout
from mlgo.opencl.plan import Plan, Variant, make_plan, source, variant_of
from mlgo.store.records import Failure, Fault, Skip, Timing

T = TypeVar("T")

_GATE_ATTEMPTS = 8

_CACHE_BYTES = 64 << 20  # about the largest: NVIDIA's driver does not report its last level
_MOST_MEMORY_SHARE = 1 / 64  # a GPU with little memory has a small cache too
_SWEEP_SOURCE = """kernel void sweep(global uint4 *words) {
    if (any(words[get_global_id(0)] != 0)) *words = 0;  // never, but the compiler cannot know
}"""

_GPU_SAMPLES, _CPU_SAMPLES = 3, 5  # at most. A GPU's median counts, and a CPU's least.
_SAMPLING_US = 20_000  # a slow cell gets fewer samples, so that they take about this long
_SHORT_US = 200  # a run so short that an idle GPU, or a warm cache, shows in it
_RETRY_US = 5000  # a first run that lost by no more may have met other work, and so gets one sample
_LONG_US = 200_000  # a run so long that warming up does not show in it

_BATCH_US = 5000  # of arithmetic at the best rate seen: short of a watchdog at a twentieth of that rate
_ADMITTING_S = 0.25  # a batch is closed after this long, since loading a program can be slow
# With more than about ten runs queued, an H200's events read 0.8 us longer, and scatter three times as much.
_BURST_RUNS = 8

_SAFE_FLOPS_PER_US = 400  # any GPU is faster, with any config

# A mobile driver resets the GPU after a kernel has run too long. A launch may take half of that time.
_WATCHDOG_US, _PANFROST_WATCHDOG_US = 5_000_000, 500_000
_WORST_SLOWDOWN = 1000  # of a poor config on a large product, against the best rate that the GPU has shown

Trial = tuple[Plan, Variant, float]
"""A plan, its variant and its cutoff: a first run of more microseconds than that is a clear loser."""


@dataclass(slots=True)
class _Measurement:
    """A trial on its way through a batch."""

    runner: PlanRunner
    cutoff_us: float
    failure: Failure | None = None
    samples: int = 0  # wanted
    packing: list[cl.Event] = field(default_factory=list)
    runs: list[list[cl.Event]] = field(default_factory=list)  # the checked one, until samples replace it


class Gate:
    """Holds a GPU's queue shut while a burst of calls lines up behind it.

    A short kernel that starts on an idle GPU is timed some 2 us longer, and by an amount that varies with
    the host. Behind a gate, calls run back to back and repeat to a few hundredths of a microsecond.
    """

    def __init__(self, context: Context) -> None:
        self._queue = context.queue
        self._spin = Spinner(context)
        self._turns_per_call = 2000.0

    def burst(self, calls: Sequence[Callable[[], T]]) -> tuple[cl.Event, list[T]]:
        """The gate's own event and what the calls returned, once they are all queued."""
        for _ in range(_GATE_ATTEMPTS):
            self._queue.finish()
            gate = self._spin(min(self._turns_per_call * (len(calls) + 2), 1e7))
            self._queue.flush()
            results = [call() for call in calls]
            self._queue.flush()
            held = gate.command_execution_status != cl.command_execution_status.COMPLETE
            # It settles just above the time that this host takes to enqueue a call.
            self._turns_per_call = min(1e5, self._turns_per_call * (0.99 if held else 1.4))
            if held:
                break
        return gate, results


class _ColdWeights:
    """Weights that are not in a GPU's cache, as a network's are not.

    A sweep empties the cache, and each run then reads a buffer that no run has read since. They are not
    sub-buffers of one, on which NVIDIA's driver can take a millisecond to launch a kernel.
    """

    def __init__(self, context: Context, operands: TestOperands) -> None:
        self.cache_bytes = min(
            _CACHE_BYTES, int(context.device.memory_bytes * _MOST_MEMORY_SHARE) >> 20 << 20
        )
        self._context, self._operands, self._dtype = context, operands, ""
        self._zeros = cl.Buffer(context.cl, cl.mem_flags.READ_WRITE, 2 * self.cache_bytes)
        cl.enqueue_fill_buffer(context.queue, self._zeros, np.zeros(1, np.uint32), 0, self._zeros.size)
        self._sweep = cl.Kernel(context.build(_SWEEP_SOURCE), "sweep")
        self._sweep.set_arg(0, self._zeros)
        self._buffers: list[cl.Buffer] = []
        self._taken = 0

    def sweep(self) -> list[cl.Event]:
        """Empty the cache by reading. Writing would leave lines that the next kernel must write back."""
        return [cl.enqueue_nd_range_kernel(self._context.queue, self._sweep, (self._zeros.size // 16,), None)]

    def renew(self, dtype: str) -> None:
        """Hand out all the buffers again, for runs that will follow a new sweep."""
        self._taken = 0
        if dtype != self._dtype:
            self._buffers, self._dtype = [], dtype

    def take(self) -> cl.Buffer:
        """The next unread buffer, which is as large as the cache."""
        if self._taken == len(self._buffers):
            self._buffers.append(cl.Buffer(self._context.cl, cl.mem_flags.READ_WRITE, self.cache_bytes))
            self._operands.fill(self._buffers[-1], self._dtype)
        self._taken += 1
        return self._buffers[self._taken - 1]


class Timer:
    def __init__(
        self, context: Context, *, cold_weights: bool = True, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """With `cold_weights`, a discrete GPU is timed as a network uses it: on weights not in its cache."""
        self.context, self._clock = context, clock
        self._cold_weights = cold_weights and context.device.kind == "discrete GPU"
        self._operands = TestOperands(context)
        self._flops_per_us: float = _SAFE_FLOPS_PER_US  # the best seen
        self._proven: set[Variant] = set()  # whose own packing has given a right product

    def build(self, plan: Plan) -> bytes | Failure:
        """A binary from which another process can load the plan's kernels; empty if it needs none."""
        try:
            if "PoCL" not in plan.device.driver:
                return self.context.build(source(variant_of(plan))).binaries[0]
            # PoCL makes machine code at the first launch and keeps it on disk, where others will find it.
            # Asking for a binary would compile everything a second time.
            rehearse(self.context, self.context.queue, Gemm(self.context, plan))
        except cl.Error as error:
            return Failure(Fault.BUILD, _cause(error))
        return b""

    def time(self, trials: Sequence[Trial], binaries: Mapping[Variant, bytes]) -> list[Timing | Failure]:
        """The results of the first trials, as many as make one batch. `binaries` are kept for later ones."""
        self.context.binaries |= binaries
        admitted = list(self._admit(trials))
        measurements = [item for item in admitted if isinstance(item, _Measurement)]
        try:
            if measurements:
                self._check(measurements)
                self._sample([measurement for measurement in measurements if not measurement.failure])
                self.context.queue.finish()
            return [self._result(item) if isinstance(item, _Measurement) else item for item in admitted]
        except cl.Error as error:  # which may come from any of them
            return [Failure(Fault.RUN, _cause(error))] * len(admitted)

    def _admit(self, trials: Sequence[Trial]) -> Iterator[_Measurement | Failure]:
        started, flops = self._clock(), 0
        for number, (plan, variant, cutoff_us) in enumerate(trials):
            flops += plan.problem.flops
            full = flops > _BATCH_US * self._flops_per_us or self._clock() > started + _ADMITTING_S
            if number and (full or plan.problem.dtype != trials[0][0].problem.dtype):
                return
            yield self._enter(plan, variant, cutoff_us)

    def _enter(self, plan: Plan, variant: Variant, cutoff_us: float) -> _Measurement | Failure:
        limit = math.inf
        try:
            gemm = Gemm(self.context, plan, variant)
            limit = gemm.kernels["multiply"].max_group
            rehearse(self.context, self.context.queue, gemm)
            failure = _watchdog_failure(plan, self._flops_per_us, self._time_once)
            return failure or _Measurement(PlanRunner(self.context, self._operands, gemm), cutoff_us)
        except cl.Error as error:
            # NVIDIA runs many groups above the limit that it reports, so it is asked only afterwards.
            if plan.launch.group_size > limit:
                return Failure(Fault.INVALID, f"this kernel's work-groups hold at most {limit} items")
            return Failure(Fault.RUN, _cause(error))

    def _time_once(self, plan: Plan) -> float:
        runner = PlanRunner(self.context, self._operands, Gemm(self.context, plan))
        events = runner.call(runner.any_weights())()
        self.context.queue.finish()
        return self.context.duration_us(events)

    def _check(self, measurements: list[_Measurement]) -> None:
        """Run each once. The plans with one layout of a problem's weights run together, on one packing."""
        by_layout: dict[tuple[Problem, OperandLayout], list[_Measurement]] = {}
        for measurement in measurements:
            plan = measurement.runner.plan
            by_layout.setdefault((plan.problem, plan.rhs), []).append(measurement)
        ordered = [measurement for alike in by_layout.values() for measurement in alike]
        self._checker.begin([measurement.runner.problem for measurement in ordered])
        for alike in by_layout.values():
            for measurement in alike:
                runner = measurement.runner
                if measurement is alike[0] or runner.gemm.variant not in self._proven:
                    weights, packing = runner.pack()
                measurement.packing = packing
                measurement.runs = [self._checker.run(runner.call(weights), runner.out)]
                self.context.queue.flush()  # a driver may make one job, for its watchdog, of all that waits
        for measurement, mistake in zip(ordered, self._checker.mistakes(), strict=True):
            if mistake:
                measurement.failure = Failure(Fault.WRONG, mistake)
            else:
                self._proven.add(measurement.runner.gemm.variant)

    def _sample(self, measurements: list[_Measurement]) -> None:
        """Queue the samples, in the order asked for. Short runs on a GPU line up behind a gate."""
        short = []
        for measurement in measurements:
            runner, first_us = measurement.runner, self.context.duration_us(measurement.runs[0])
            on_cpu = runner.plan.device.kind == "CPU"
            if first_us > min(measurement.cutoff_us, _LONG_US):
                measurement.samples = 1 if first_us < _RETRY_US else 0
            else:
                most = _CPU_SAMPLES if on_cpu else _GPU_SAMPLES
                measurement.samples = min(most, math.ceil(_SAMPLING_US / max(first_us, 1)))
            if first_us < _SHORT_US and not on_cpu:
                short.append(measurement)
            elif measurement.samples:
                call = runner.call(runner.any_weights())
                measurement.runs = [call() for _ in range(measurement.samples)]
                self.context.queue.flush()
        while short:
            short = short[self._burst(short) :]

    def _burst(self, measurements: list[_Measurement]) -> int:
        """Queue the samples of the first `measurements` behind one gate. Returns how many had room."""
        calls: list[Call] = []
        if self._cold_weights:
            self._cold.renew(measurements[0].runner.problem.dtype)
            calls.append(self._cold.sweep)
        ends, runs = [], 0
        for measurement in measurements:
            if (runs := runs + 1 + measurement.samples) > _BURST_RUNS:
                break
            # The run to warm up brings back all that the sweep took, but for the weights.
            warm_up = measurement.runner.call(measurement.runner.any_weights())
            calls += warm_up, *self._samples(measurement, warm_up)
            ends.append(len(calls))
            if measurement.runner.plan.rhs.image:
                break  # the next one's might view the same memory
        events = self._gate.burst(calls)[1]
        for measurement, end in zip(measurements, ends, strict=False):
            measurement.runs = events[end - measurement.samples : end]
        return len(ends)

    def _samples(self, measurement: _Measurement, warm: Call) -> list[Call]:
        """A call for each sample. Each has weights of its own, if they are to be cold."""
        runner, size = measurement.runner, measurement.runner.gemm.rhs_bytes
        if not self._cold_weights or size > self._cold.cache_bytes:
            return [warm] * measurement.samples
        if runner.plan.rhs.image:
            return [runner.call(runner.pack(f"image {copy}")[0]) for copy in range(measurement.samples)]
        return [runner.call(Packed(self._cold.take(), [])) for _ in range(measurement.samples)]

    def _result(self, measurement: _Measurement) -> Timing | Failure:
        if measurement.failure:
            return measurement.failure
        plan, duration_us = measurement.runner.plan, self.context.duration_us
        samples = tuple(map(duration_us, measurement.runs))
        # A CPU shares its cores with other work, which can only add to a time.
        time_us = min(samples) if plan.device.kind == "CPU" else statistics.median(samples)
        if time_us <= 0:
            return Failure(Fault.WRONG, "the driver reported a time of zero")
        self._flops_per_us = max(self._flops_per_us, plan.problem.flops / time_us)
        return Timing(time_us, samples, duration_us(measurement.packing) if measurement.packing else None)

    @cached_property
    def _checker(self) -> Checker:
        return Checker(self.context, self._operands)

    @cached_property
    def _gate(self) -> Gate:
        return Gate(self.context)

    @cached_property
    def _cold(self) -> _ColdWeights:
        return _ColdWeights(self.context, self._operands)


def _cause(error: cl.Error) -> str:
    lines = str(error).splitlines()
    return next((line for line in lines if "error:" in line), lines[0])[:300]


def _watchdog_failure(
    plan: Plan, best_flops_per_us: float, time_us: Callable[[Plan], float]
) -> Failure | None:
    """Run ever larger parts of a big product on a GPU, until the whole is known to be safe or not."""
    limit_us = _watchdog_us(plan.device) / 2
    flops = limit_us * max(_SAFE_FLOPS_PER_US, best_flops_per_us / _WORST_SLOWDOWN)
    while plan.device.kind != "CPU" and flops < plan.problem.flops:
        part_us = time_us(part := _shrunk(plan, flops))
        expected_us = part_us * plan.problem.flops / part.problem.flops
        if expected_us < limit_us:
            break
        if part_us > limit_us / 16:
            return Failure(
                Fault.TIMEOUT,
                f"not run: one launch would take {expected_us / 1e6:.1f} s",
                Skip.WOULD_TIME_OUT,
            )
        flops *= 8  # the part was too small to fill the GPU
    return None


def _watchdog_us(device: Device) -> float:
    """How long the driver lets a kernel run. Mesa also says "Panfrost" of newer GPUs, which use Panthor."""
    on_panfrost = "Panfrost" in device.name and not os.path.exists("/sys/module/panthor")
    return _PANFROST_WATCHDOG_US if on_panfrost else _WATCHDOG_US


def _shrunk(plan: Plan, flops: float) -> Plan:
    """The same kernels on at most `flops` of the problem, or on one tile."""
    problem = plan.problem
    for name, least in (("b", 1), ("m", plan.config.m0), ("n", plan.config.n0), ("k", 1)):
        size = getattr(problem, name)
        problem = replace(problem, **{name: min(size, max(least, int(size * flops / problem.flops)))})
    return make_plan(plan.device, problem, plan.config, plan.launch)
