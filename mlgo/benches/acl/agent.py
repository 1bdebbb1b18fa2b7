"""Our end of the agent: starts it, has it plan and time jobs, and restarts it after a crash or a hang."""

import json
import math
import re
import statistics
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from mlgo.acl.files import format_work_groups, parse_work_groups
from mlgo.benches.acl import compiler
from mlgo.benches.acl.jobs import Job, as_word
from mlgo.benches.acl.shell import LinkDroppedError, Reply, Shell, cache_folder, cores, is_android
from mlgo.benches.base import SLOWEST_FLOPS, DeviceLostError, Request
from mlgo.errors import MlgoError
from mlgo.gemm.config import FIELDS, Config, Strategy, from_leaf
from mlgo.gemm.ip import version_in
from mlgo.store.records import Failure, Fault, Timing

_MULTIPLY = re.compile(r"gemm(?:lowp)?_mm_(native|reshaped_only_rhs|reshaped)")

Answer = dict[str, Any]

_START_S = 60
_LINK_TRIES = 3  # of a request during which the link drops
_BYTES_PER_BUILDER = 1 << 29  # of the device's memory
_ALARM = 128 + 14  # the exit status of an agent that ran past a request's limit
_NO_START = {
    3: "ACL finds no libOpenCL.so or libmali.so on the device. Install the GPU's driver, and the link by "
    "that name (apt install ocl-icd-opencl-dev)",
    4: "OpenCL has no device there. Install the GPU's driver, name it in /etc/OpenCL/vendors, and check that "
    "you may open /dev/mali0",
}
_NO_START_ON_ANDROID = {
    3: "ACL finds no libOpenCL.so, libGLES_mali.so or libmali.so on the phone, in /vendor/lib64/egl either. "
    "Look for its driver with `adb shell find /vendor /system -name 'lib*mali*' -o -name 'libOpenCL*'`, and "
    "copy that beside the agent as libOpenCL.so",
    4: "the phone's OpenCL driver has no device. Check that `adb shell` may open /dev/mali0",
}

LAUNCHES = 17  # of a job that is tuned: the tuner's trials, a warm-up and the samples

_PLAN_S = 30
_BUILD_S = 60  # for one job's programs
_JOBS_PER_BUILDER = 6  # are built ahead at a time
_TUNING_GAIN = 1.5  # at most, so a job that loses by more than this untuned is a clear loser


class Kernel(NamedTuple):
    """A kernel that ACL really made. Its name and build options say which config it runs."""

    name: str
    options: str


Kernels = tuple[Kernel, ...]


def multiply(kernels: Iterable[Kernel] | Failure) -> Kernel | None:
    if isinstance(kernels, Failure):
        return None
    return next((kernel for kernel in kernels if _MULTIPLY.match(kernel.name)), None)


def config_of(kernel: Kernel) -> Config | None:
    """The config of a multiply. An MMUL kernel gives the one that has its block sizes."""
    if not (match := _MULTIPLY.match(kernel.name)):
        return None
    strategy, words = Strategy(match[1].replace("_", "-")), kernel.name.split("_")
    macros = dict(re.findall(r"-D(\w+)=?(\d*)", kernel.options))
    fields = {
        **{name: int(macros.get(name.upper()) or 1) for name in ("m0", "n0", "k0", "v0", "h0")},
        "interleave_lhs": "LHS_INTERLEAVE" in macros,
        "interleave_rhs": "RHS_INTERLEAVE" in macros,
        "transpose_rhs": "_rhs_t" in kernel.name,
        "export_cl_image": "texture" in words,
    }
    return from_leaf(strategy, [fields[name] for name in FIELDS[strategy]])


@dataclass(frozen=True, slots=True)
class Greeting:
    release: str
    device: str
    driver: str
    looked_up: str  # the ip that ACL gives the device
    target: str  # and the one that it now assumes
    cpu: bool
    half: bool
    images: bool


class Agent:
    """The agent's process, which is started again after a crash, a hang or too much growth."""

    def __init__(self, shell: Shell, path: str, target: str | None, memory: int | None) -> None:
        self._shell, self.limits = shell, shell.limits
        self.builders = max(int(min(cores(shell), (memory or math.inf) / _BYTES_PER_BUILDER)), 1)
        self._command = [
            path,
            f"{cache_folder(shell)}/programs",
            str(self.builders),
            target.upper() if target else "-",
        ]
        self._most_growth = min(self.limits.most_growth, (memory or math.inf) / 4)
        self._running, self._memory_at_start = False, 0.0
        self.greeting = self._start()

    def ask(
        self, verb: str, fields: Mapping[str, object], limit_s: float, deadline: float
    ) -> Answer | Failure | None:
        """The agent's answer; None if the deadline came first."""
        for _ in range(_LINK_TRIES):
            try:
                return self._ask_once(verb, fields, limit_s, deadline)
            except LinkDroppedError:
                self._running = False
        return Failure(Fault.CRASH, f"the link dropped each of the {_LINK_TRIES} times that it ran")

    def _ask_once(
        self, verb: str, fields: Mapping[str, object], limit_s: float, deadline: float
    ) -> Answer | Failure | None:
        if time.monotonic() >= deadline or not self._shell.connected(deadline):
            return None
        if not self._running:
            self._restart()
        allowed_s = math.ceil(min(limit_s, max(deadline - time.monotonic(), 0) + self.limits.grace_s))
        words = " ".join(f"{key}={value}" for key, value in fields.items())
        reply = self._shell.tell(f"# {verb} limit_s={allowed_s} {words}", allowed_s)
        if not reply.result:
            self._running = False
            if reply.status != _ALARM:
                return Failure(Fault.CRASH, reply.ending)
            return Failure(Fault.TIMEOUT, f"killed after {allowed_s} s") if allowed_s >= limit_s else None
        answer: Answer = json.loads(reply.result)
        # After an error from the driver, nothing is known of its state or of ACL's.
        if answer.get("fault") == Fault.RUN or answer["memory"] - self._memory_at_start > self._most_growth:
            self._running = False
            self._shell.tell("# quit", _START_S)
        return Failure(Fault(answer["fault"]), answer["detail"].strip()) if "fault" in answer else answer

    def _restart(self) -> None:
        try:
            self._start()
        except LinkDroppedError:
            raise
        except MlgoError as error:
            raise DeviceLostError(str(error)) from None

    def _start(self) -> Greeting:
        reply = self._shell.start(self._command, _START_S)
        if not reply.result:
            causes = _NO_START_ON_ANDROID if is_android(self._shell) else _NO_START
            raise MlgoError(causes.get(reply.status) or _foreign(self._command[0], reply))
        said: Answer = json.loads(reply.result)
        if said.get("version") != compiler.version():
            raise MlgoError(
                f"{self._command[0]} in {self._shell.directory} is of another version of mlgo: make it again "
                "with `mlgo agent`, and copy it there"
            )
        self._running, self._memory_at_start = True, said["memory"]
        return Greeting(
            release=version_in(said["build"]),
            device=said["device"].strip(),
            driver=said["driver"],
            looked_up=said["looked_up"],
            target=said["target"],
            cpu=bool(said["cpu"]),
            half=bool(said["half"]),
            images=bool(said["images"]),
        )


def _foreign(path: str, reply: Reply) -> str:
    return (
        f"{path} does not start on the device ({reply.ending}). It must be executable, made by this mlgo's "
        "`mlgo agent` for the device's processor, and have ACL's libraries beside it"
    )


@dataclass(frozen=True, slots=True)
class Run:
    timing: Timing
    kernels: Kernels  # those of one timed run


class Runner:
    """Times jobs on the agent: their builds start ahead of them, and each is tuned once."""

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
        """The work-group sizes of a job's kernels; None until it has been timed."""
        ids = self._kernel_ids.get(job)
        return None if ids is None else {kernel: self.work_groups[kernel] for kernel in ids}

    def time(
        self,
        jobs: Sequence[Job],
        deadline: float,
        *,
        requests: Mapping[Job, Request] = {},
        quiet: bool = False,
        heats: Sequence[int] = (),
    ) -> Iterator[Run | Failure]:
        """Time jobs in order until the deadline. On a CPU, or if `quiet`, none runs during a build.

        `heats` are the numbers of jobs that are timed back to back, with no wait for a build among them.
        """
        quiet = quiet or self._agent.greeting.cpu
        batch = _JOBS_PER_BUILDER * self._agent.builders
        ends = list(accumulate(heats or [1] * len(jobs)))
        queued = built = 0
        for number, job in enumerate(jobs):
            if number == built:
                built = ends[bisect_left(ends, min(number + batch, len(jobs)))]
                ahead = jobs[queued : built + (0 if quiet else batch)]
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
        """Start the builds of jobs. A failure here will come again when its job is timed."""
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
            waited_s = time.monotonic() - started
            return request.stall(waited_s, self._agent.limits.usual_build_s) if request else None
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
