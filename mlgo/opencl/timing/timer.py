"""Times a batch of plans by profiling events, in two passes: a checked run of each, and then its samples."""

import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pyopencl as cl

from mlgo.gemm.problem import Problem
from mlgo.opencl.driver.context import Context
from mlgo.opencl.driver.operator import Gemm, Packed, rehearse
from mlgo.opencl.plan.layout import OperandLayout
from mlgo.opencl.plan.plan import Plan
from mlgo.opencl.plan.variant import Variant, source, variant_of
from mlgo.opencl.timing.checker import Checker
from mlgo.opencl.timing.cold import ColdWeights
from mlgo.opencl.timing.gate import Gate
from mlgo.opencl.timing.operands import TestOperands
from mlgo.opencl.timing.runner import Call, PlanRunner
from mlgo.opencl.timing.watchdog import SAFE_FLOPS_PER_US, too_long
from mlgo.timings.records import Failure, Fault, Timing

_GPU_SAMPLES, _CPU_SAMPLES = 3, 5  # at most. A GPU's median counts, and a CPU's least.
_SAMPLING_US = 20_000  # a slow cell gets fewer samples, so that they take about this long
_SHORT_US = 200  # a run so short that an idle GPU, or a warm cache, shows in it
_HICCUP_US = 5000  # a first run that lost by no more may have met other work, and so gets one sample
_LONG_US = 200_000  # a run so long that warming up does not show in it

_BATCH_US = 5000  # of arithmetic at the best rate seen: short of a watchdog at a twentieth of that rate
_ADMITTING_S = 0.25  # a batch is closed after this long, since loading a program can be slow
# With more than about ten runs queued, an H200's events read 0.8 us longer, and scatter three times as much.
_BURST_RUNS = 8

Trial = tuple[Plan, Variant, float]
"""With its cutoff: a first run of more microseconds than that is a clear loser."""


@dataclass(slots=True)
class _Ticket:
    """A trial on its way through a batch."""

    runner: PlanRunner
    cutoff_us: float
    failure: Failure | None = None
    samples: int = 0  # wanted
    packing: list[cl.Event] = field(default_factory=list)
    runs: list[list[cl.Event]] = field(default_factory=list)  # the checked one, until samples replace it


class Timer:
    def __init__(self, context: Context, *, cold_weights: bool = True) -> None:
        """With `cold_weights`, a discrete GPU is timed as a network uses it: on weights not in its cache."""
        self.context = context
        self._cold_weights = cold_weights and context.device.kind == "discrete GPU"
        self._operands = TestOperands(context)
        self._flops_per_us: float = SAFE_FLOPS_PER_US  # the best seen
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
        tickets = [ticket for ticket in admitted if isinstance(ticket, _Ticket)]
        try:
            if tickets:
                self._check(tickets)
                self._sample([ticket for ticket in tickets if not ticket.failure])
                self.context.queue.finish()
            return [self._result(ticket) if isinstance(ticket, _Ticket) else ticket for ticket in admitted]
        except cl.Error as error:  # which may come from any of them
            return [Failure(Fault.RUN, _cause(error))] * len(admitted)

    def _admit(self, trials: Sequence[Trial]) -> Iterator[_Ticket | Failure]:
        started, flops = time.monotonic(), 0
        for number, (plan, variant, cutoff_us) in enumerate(trials):
            flops += plan.problem.flops
            full = flops > _BATCH_US * self._flops_per_us or time.monotonic() > started + _ADMITTING_S
            if number and (full or plan.problem.dtype != trials[0][0].problem.dtype):
                return
            yield self._enter(plan, variant, cutoff_us)

    def _enter(self, plan: Plan, variant: Variant, cutoff_us: float) -> _Ticket | Failure:
        limit = math.inf
        try:
            gemm = Gemm(self.context, plan, variant)
            limit = gemm.kernels["multiply"].max_group
            rehearse(self.context, self.context.queue, gemm)
            failure = too_long(plan, self._flops_per_us, self._time_once)
            return failure or _Ticket(PlanRunner(self.context, self._operands, gemm), cutoff_us)
        except cl.Error as error:
            # NVIDIA runs many groups above the limit that it reports, so it is asked only afterwards.
            if not plan.launch.group_is_optional and plan.launch.group_size > limit:
                return Failure(Fault.INVALID, f"this kernel's work-groups hold at most {limit} items")
            return Failure(Fault.RUN, _cause(error))

    def _time_once(self, plan: Plan) -> float:
        runner = PlanRunner(self.context, self._operands, Gemm(self.context, plan))
        events = runner.call(runner.any_weights())()
        self.context.queue.finish()
        return self.context.duration_us(events)

    def _check(self, tickets: list[_Ticket]) -> None:
        """Run each once. Those with one layout of a problem's weights run together, on one packing."""
        by_layout: dict[tuple[Problem, OperandLayout], list[_Ticket]] = {}
        for ticket in tickets:
            by_layout.setdefault((ticket.runner.problem, ticket.runner.plan.rhs), []).append(ticket)
        ordered = [ticket for alike in by_layout.values() for ticket in alike]
        self._checker.begin([ticket.runner.problem for ticket in ordered])
        for alike in by_layout.values():
            for ticket in alike:
                runner = ticket.runner
                if ticket is alike[0] or runner.gemm.variant not in self._proven:
                    weights, packing = runner.pack()
                ticket.packing, ticket.runs = packing, [self._checker.run(runner.call(weights), runner.out)]
                self.context.queue.flush()  # a driver may make one job, for its watchdog, of all that waits
        for ticket, mistake in zip(ordered, self._checker.mistakes(), strict=True):
            if mistake:
                ticket.failure = Failure(Fault.WRONG, mistake)
            else:
                self._proven.add(ticket.runner.gemm.variant)

    def _sample(self, tickets: list[_Ticket]) -> None:
        """In the order asked for. Short runs on a GPU line up behind a gate."""
        short = []
        for ticket in tickets:
            runner, first_us = ticket.runner, self.context.duration_us(ticket.runs[0])
            on_cpu = runner.plan.device.kind == "CPU"
            if first_us > min(ticket.cutoff_us, _LONG_US):
                ticket.samples = 1 if first_us < _HICCUP_US else 0
            else:
                most = _CPU_SAMPLES if on_cpu else _GPU_SAMPLES
                ticket.samples = min(most, math.ceil(_SAMPLING_US / max(first_us, 1)))
            if first_us < _SHORT_US and not on_cpu:
                short.append(ticket)
            elif ticket.samples:
                call = runner.call(runner.any_weights())
                ticket.runs = [call() for _ in range(ticket.samples)]
                self.context.queue.flush()
        while short:
            short = short[self._burst(short) :]

    def _burst(self, tickets: list[_Ticket]) -> int:
        """Queue the samples of the first of `tickets` behind one gate. Returns how many had room."""
        calls: list[Call] = []
        if self._cold_weights:
            self._cold.renew(tickets[0].runner.problem.dtype)
            calls.append(self._cold.sweep)
        ends, runs = [], 0
        for ticket in tickets:
            if (runs := runs + 1 + ticket.samples) > _BURST_RUNS:
                break
            # The run to warm up brings back all that the sweep took, but for the weights.
            warm_up = ticket.runner.call(ticket.runner.any_weights())
            calls += warm_up, *self._samples(ticket, warm_up)
            ends.append(len(calls))
            if ticket.runner.plan.rhs.image:
                break  # the next one's might view the same memory
        events = self._gate.burst(calls)[1]
        for ticket, end in zip(tickets, ends, strict=False):
            ticket.runs = events[end - ticket.samples : end]
        return len(ends)

    def _samples(self, ticket: _Ticket, warm: Call) -> list[Call]:
        """Each has weights of its own, if they are to be cold."""
        runner, size = ticket.runner, ticket.runner.gemm.rhs_bytes
        if not self._cold_weights or size > self._cold.cache_bytes:
            return [warm] * ticket.samples
        if runner.plan.rhs.image:
            return [runner.call(runner.pack(f"image {copy}")[0]) for copy in range(ticket.samples)]
        return [runner.call(Packed(self._cold.take(), [])) for _ in range(ticket.samples)]

    def _result(self, ticket: _Ticket) -> Timing | Failure:
        if ticket.failure:
            return ticket.failure
        plan, duration_us = ticket.runner.plan, self.context.duration_us
        samples = tuple(map(duration_us, ticket.runs))
        # A CPU shares its cores with other work, which can only add to a time.
        time_us = min(samples) if plan.device.kind == "CPU" else statistics.median(samples)
        if time_us <= 0:
            return Failure(Fault.WRONG, "the driver reported a time of zero")
        self._flops_per_us = max(self._flops_per_us, plan.problem.flops / time_us)
        return Timing(time_us, samples, duration_us(ticket.packing) if ticket.packing else None)

    @cached_property
    def _checker(self) -> Checker:
        return Checker(self.context, self._operands)

    @cached_property
    def _gate(self) -> Gate:
        return Gate(self.context)

    @cached_property
    def _cold(self) -> ColdWeights:
        return ColdWeights(self.context, self._operands)


def _cause(error: cl.Error) -> str:
    lines = str(error).splitlines()
    return next((line for line in lines if "error:" in line), lines[0])[:300]
