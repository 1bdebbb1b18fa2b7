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

_SAMPLES = 5
_SAMPLING_US = 20_000  # a slow cell gets fewer samples, so that they take about this long
_SHORT_US = 200  # a run so short that repeating it costs less than its bookkeeping
_LONG_US = 200_000  # a run so long that warming up does not show in it

_BATCH_US = 5000  # of arithmetic at the best rate seen: short of a watchdog at a twentieth of that rate
_ADMITTING_S = 0.25  # a batch is closed after this long, since loading a program can be slow
_BURST_CELLS = 32  # behind one gate: at most 40 ms of short runs

Trial = tuple[Plan, float]
"""With its cutoff: a first run of more microseconds than that is not repeated."""


@dataclass(slots=True)
class _Entry:
    """A trial on its way through a batch."""

    runner: PlanRunner
    cutoff_us: float
    failure: Failure | None = None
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
        entries = [entry for entry in admitted if isinstance(entry, _Entry)]
        try:
            if entries:
                self._check(entries)
                self._sample([entry for entry in entries if not entry.failure])
            return [self._result(entry) if isinstance(entry, _Entry) else entry for entry in admitted]
        except cl.Error as error:  # which may come from any of them
            return [Failure(Fault.RUN, _cause(error))] * len(admitted)

    def _admit(self, trials: Sequence[Trial]) -> Iterator[_Entry | Failure]:
        started, flops = time.monotonic(), 0
        for number, (plan, cutoff_us) in enumerate(trials):
            flops += plan.problem.flops
            full = flops > _BATCH_US * self._flops_per_us or time.monotonic() > started + _ADMITTING_S
            if number and (full or plan.problem.dtype != trials[0][0].problem.dtype):
                return
            yield self._enter(plan, cutoff_us)

    def _enter(self, plan: Plan, cutoff_us: float) -> _Entry | Failure:
        limit = math.inf
        try:
            gemm = Gemm(self.context, plan)
            limit = gemm.kernels["multiply"].max_group
            rehearse(self.context, self.context.queue, gemm)
            refusal = too_long(plan, self._flops_per_us, self._time_once)
            return refusal or _Entry(PlanRunner(self.context, self._operands, gemm), cutoff_us)
        except cl.Error as error:
            # NVIDIA runs many groups above the limit that it reports, so it is asked only afterwards.
            if not plan.launch.group_is_optional and plan.launch.group_size > limit:
                return Failure(Fault.INVALID, f"this kernel's work-groups hold at most {limit} items")
            return Failure(Fault.RUN, _cause(error))

    def _time_once(self, plan: Plan) -> float:
        runner = PlanRunner(self.context, self._operands, Gemm(self.context, plan))
        return self.context.duration_us(runner.call(runner.any_weights())())

    def _check(self, entries: list[_Entry]) -> None:
        """Run each once. Those with one layout of a problem's weights run together, on one packing."""
        by_layout: dict[tuple[Problem, OperandLayout], list[_Entry]] = {}
        for entry in entries:
            by_layout.setdefault((entry.runner.problem, entry.runner.plan.rhs), []).append(entry)
        ordered = [entry for alike in by_layout.values() for entry in alike]
        self._checker.begin([entry.runner.problem for entry in ordered])
        for alike in by_layout.values():
            for entry in alike:
                runner = entry.runner
                if entry is alike[0] or runner.gemm.variant not in self._proven:
                    weights, packing = runner.pack()
                entry.packing, entry.runs = packing, [self._checker.run(runner.call(weights), runner.out)]
                self.context.queue.flush()  # a driver may make one job, for its watchdog, of all that waits
        for entry, mistake in zip(ordered, self._checker.mistakes(), strict=True):
            if mistake:
                entry.failure = Failure(Fault.WRONG, mistake)
            else:
                self._proven.add(entry.runner.gemm.variant)

    def _sample(self, entries: list[_Entry]) -> None:
        """In the order asked for. Short runs on a GPU line up behind a gate."""
        short = []
        for entry in entries:
            first_us = self.context.duration_us(entry.runs[0])
            if first_us < _SHORT_US and entry.runner.plan.device.kind != "CPU":
                short.append(entry)
            elif first_us <= max(min(entry.cutoff_us, _LONG_US), _SHORT_US):
                call = entry.runner.call(entry.runner.any_weights())
                entry.runs = [
                    call() for _ in range(min(_SAMPLES, math.ceil(_SAMPLING_US / max(first_us, 1))))
                ]
                self.context.queue.flush()
        while short:
            short = short[self._burst(short[:_BURST_CELLS]) :]

    def _burst(self, entries: list[_Entry]) -> int:
        """Sample the first of `entries` behind one gate, each after a run to warm up. Returns how many."""
        opening: list[Call] = []
        calls: list[list[Call]] = []
        if self._cold_weights:
            self._cold.renew(entries[0].runner.problem.dtype)
            opening.append(self._cold.sweep)
        for entry in entries:
            if (own := self._calls(entry, first=not calls)) is None:
                break
            calls.append(own)
        events = self._gate.burst([*opening, *(call for own in calls for call in own)])[1]
        end = len(opening)
        for entry, own in zip(entries, calls, strict=False):
            end += len(own)
            entry.runs = events[end - _SAMPLES : end]
        return len(calls)

    def _calls(self, entry: _Entry, first: bool) -> list[Call] | None:
        """An entry's part of a burst, which ends with its samples. None if it must wait for the next."""
        runner, size, runs = entry.runner, entry.runner.gemm.rhs_bytes, _SAMPLES + 1
        if not self._cold_weights or size > self._cold.cache_bytes:
            return [runner.call(runner.any_weights())] * runs
        if runner.plan.rhs.image:  # each has memory of its own, and is packed before the sweep
            copies = (runner.pack(f"image {copy}")[0] for copy in range(runs))
            return list(map(runner.call, copies)) if first else None
        if not self._cold.has_room(size, runs):
            return None
        return [runner.call(Packed(self._cold.take(size), [])) for _ in range(runs)]

    def _result(self, entry: _Entry) -> Timing | Failure:
        if entry.failure:
            return entry.failure
        plan, duration_us = entry.runner.plan, self.context.duration_us
        samples = tuple(map(duration_us, entry.runs))
        # A CPU shares its cores with other work, which can only add to a time.
        time_us = min(samples) if plan.device.kind == "CPU" else statistics.median(samples)
        if time_us <= 0:
            return Failure(Fault.WRONG, "the driver reported a time of zero")
        self._flops_per_us = max(self._flops_per_us, plan.problem.flops / time_us)
        return Timing(time_us, samples, duration_us(entry.packing) if entry.packing else None)

    @cached_property
    def _checker(self) -> Checker:
        return Checker(self.context, self._operands)

    @cached_property
    def _gate(self) -> Gate:
        return Gate(self.context)

    @cached_property
    def _cold(self) -> ColdWeights:
        return ColdWeights(self.context, self._operands, _SAMPLES + 1)


def _cause(error: cl.Error) -> str:
    lines = str(error).splitlines()
    return next((line for line in lines if "error:" in line), lines[0])[:300]
