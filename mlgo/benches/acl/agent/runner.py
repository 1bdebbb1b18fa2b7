"""Times jobs on the agent: their builds start ahead of them, and each is tuned once."""

import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from mlgo.acl.work_groups import format_work_groups, parse_work_groups
from mlgo.benches.acl.agent.client import Agent, Answer
from mlgo.benches.acl.agent.jobs import Job, as_word
from mlgo.benches.acl.agent.kernels import Kernel, Kernels
from mlgo.timings.bench import SLOWEST_FLOPS, Request
from mlgo.timings.records import Failure, Fault, Timing

LAUNCHES = 17  # of a job that is tuned: the tuner's trials, a warm-up and the samples

_PLAN_S = 30
_BUILD_S = 60  # for one job's programs
_USUAL_BUILD_S = 10
_JOBS_PER_BUILDER = 6  # are built ahead at a time
_TUNING_GAIN = 1.5  # at most, so a job that loses by more than this untuned is a clear loser


@dataclass(frozen=True, slots=True)
class Run:
    timing: Timing
    kernels: Kernels  # those of one timed run


class Runner:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.work_groups: dict[str, str] = {}  # one size for each kernel, whichever job met it first
        self._kernel_ids: dict[Job, list[str]] = {}
        self._plans: dict[Job, Kernels | Failure] = {}

    def plan(self, job: Job) -> Kernels | Failure:
        """The kernels that ACL would make for a job. Nothing is built."""
        if job not in self._plans:
            answer = self._agent.ask("plan", job.fields, _PLAN_S, math.inf)
            assert answer
            self._plans[job] = answer if isinstance(answer, Failure) else _kernels(answer)
        return self._plans[job]

    def work_groups_of(self, job: Job) -> dict[str, str] | None:
        """None until it has been timed."""
        ids = self._kernel_ids.get(job)
        return None if ids is None else {kernel: self.work_groups[kernel] for kernel in ids}

    def time(
        self,
        jobs: Sequence[Job],
        deadline: float,
        *,
        requests: Mapping[Job, Request] = {},
        quiet: bool = False,
    ) -> Iterator[Run | Failure]:
        """In order, until the deadline. On a CPU, or if `quiet`, nothing is timed while a build runs."""
        quiet = quiet or self._agent.greeting.cpu
        batch = _JOBS_PER_BUILDER * self._agent.builders
        queued = 0
        for number, job in enumerate(jobs):
            if number % batch == 0:
                ahead = jobs[queued : number + (batch if quiet else 2 * batch)]
                self._build([job for job in ahead if job not in self._kernel_ids], deadline, wait=quiet)
                queued += len(ahead)
            result = self._time(job, requests.get(job), deadline)
            # An earlier job, or want of memory, may be to blame, so a new agent tries this one again.
            if isinstance(result, Failure) and result.fault is Fault.CRASH:
                result = self._time(job, None, deadline)
            if result is None:
                return
            yield result

    def _build(self, jobs: Sequence[Job], deadline: float, *, wait: bool) -> None:
        """A failure here will come again when its job is timed."""
        for job in jobs:
            self._agent.ask("build", job.fields, _PLAN_S, deadline)
        if jobs and wait:
            self._agent.ask("wait", {}, _JOBS_PER_BUILDER * _BUILD_S, deadline)

    def _time(self, job: Job, request: Request | None, deadline: float) -> Run | Failure | None:
        known = self.work_groups_of(job)
        fields = job.fields | {"work_groups": as_word(format_work_groups(known or {}))}
        if known is None and request and request.cutoff_us < math.inf:
            fields["cutoff_us"] = math.ceil(_TUNING_GAIN * request.cutoff_us)
        run_s = min(job.function.flops / SLOWEST_FLOPS, request.slowest_s if request else math.inf)
        started = time.monotonic()
        answer = self._agent.ask("time", fields, _BUILD_S + LAUNCHES * run_s, deadline)
        if answer is None:
            return request.stall(time.monotonic() - started, _USUAL_BUILD_S) if request else None
        if isinstance(answer, Failure):
            return answer
        samples = tuple(answer["samples_us"])
        if min(samples) <= 0:
            return Failure(Fault.WRONG, "the driver gave it no time")
        if len(samples) > 1:  # a clear loser has one, and was not tuned
            tuned = parse_work_groups(answer["work_groups"])
            self._kernel_ids[job] = list(tuned)
            self.work_groups = tuned | self.work_groups
        # Other work on a CPU only ever adds time.
        time_us = min(samples) if self._agent.greeting.cpu else statistics.median(samples)
        return Run(Timing(time_us, samples), _kernels(answer))


def _kernels(answer: Answer) -> Kernels:
    return tuple(Kernel(kernel["name"], kernel["options"]) for kernel in answer["kernels"])
