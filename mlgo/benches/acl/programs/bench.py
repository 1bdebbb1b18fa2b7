"""ACL's benchmark programs as a Bench: one process on the device for each cell."""

import math
import re
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

from mlgo.acl import rules
from mlgo.acl.advice import named_by, naming_remarks, unnamed
from mlgo.acl.files import BenchmarkRun, parse_run
from mlgo.benches.acl.programs.dialects import DIALECTS, Dialect, command, program
from mlgo.benches.acl.shell import (
    LINK_DROPPED,
    LINK_TRIES,
    LinkDroppedError,
    Shell,
    clock_cautions,
    gpu_name,
    memory_bytes,
    size_obstacle,
)
from mlgo.benches.base import SLOWEST_FLOPS, Bench, DeviceLostError, Request, Traits
from mlgo.errors import FormatError, MlgoError
from mlgo.gemm.config import Candidate, Config, Strategy, clamp
from mlgo.gemm.ip import acl_ip, device_ip, parse_release
from mlgo.gemm.problem import Problem
from mlgo.options import BenchOptions, Level
from mlgo.store.records import Cell, Failure, Fault, Setup, Timing

_START_S = 30  # for a program to start and build its kernels
_USUAL_START_S = 10
_LAUNCHES = 20  # of the multiply in one run, the tuner's trials included
_KILLED = (124, 137)  # by `timeout`, or else sooner for want of memory

# A cell that every release runs on every device.
_PROBE = Problem(128, 192, 256)
_PLAIN = Config(Strategy.RESHAPED_ONLY_RHS, 4, 4, 4, h0=2, interleave_rhs=True)
_IMAGE = replace(_PLAIN, transpose_rhs=True, export_cl_image=True)


@dataclass(frozen=True, slots=True)
class _Attempt:
    result: Timing | Failure
    run: BenchmarkRun | None = None
    output: str = ""


def programs_in_folder(shell: Shell) -> set[str]:
    return set(shell.ask('for name in benchmark_cl_gemm*; do [ -f "$name" ] && echo "$name"; done').split())


class ProgramBench(Bench):
    traits = Traits(budget_s=600, race_s=120)

    def __init__(self, shell: Shell, options: BenchOptions) -> None:
        self._shell, self._programs = shell, programs_in_folder(shell)
        if (needed := program(_PLAIN.strategy, _PROBE.dtype)) not in self._programs:
            raise MlgoError(
                f"--acl {shell.directory}: there is no {needed} in that folder on the device. "
                "ACL's build puts its benchmark programs in build/tests/gemm_tuner"
            )
        name, source = gpu_name(shell)
        if not (options.ip or name):
            raise MlgoError(
                "cannot find the GPU's name on the device: install clinfo there, or give --ip (g610)"
            )
        self._memory = memory_bytes(shell)
        self._overhead_s = 0.0  # a running mean
        self._dialect, run = self._greet()
        self._images = not options.no_images and self._dialect.typed and self._works(_IMAGE, math.inf)
        release = parse_release(run.version)
        ip = options.ip or device_ip(name or "", release)
        self.setup = Setup("acl", run.version, "acl", name or unnamed(ip), run.driver, ip)
        self.cautions = clock_cautions(shell)
        if options.reader != "mlgo":
            named = naming_remarks(name, acl_ip(name or "", release), options.ip)
            self.remarks = [*named, named_by(source)] if source else named

    def candidates(self, dtype: str, level: Level) -> list[Candidate]:
        configs = rules.candidates(dtype, level, images=self._images)
        return [Candidate(config) for config in configs if program(config.strategy, dtype) in self._programs]

    def default(self, dtype: str) -> Candidate:
        return Candidate(rules.default(dtype))

    def obstacle(self, problem: Problem) -> str | None:
        if problem.dtype != "f32" and not self._dialect.typed:
            return f"these programs time only f32: {problem.dtype} needs ACL 20.08 or later"
        if (needed := program(Strategy.RESHAPED_ONLY_RHS, problem.dtype)) not in self._programs:
            return f"there is no {needed} in {self._shell.directory}"
        return size_obstacle(problem, self._memory)

    def form(self, problem: Problem, candidate: Candidate) -> Config | None:
        """The programs clamp nothing, so they are given what ACL's runtime would make of the config."""
        config = candidate.config
        if not config or program(config.strategy, problem.dtype) not in self._programs:
            return None
        return None if config.export_cl_image and not self._images else clamp(config, problem)

    def overhead(self, problem: Problem, candidate: Candidate) -> float:
        """Each process builds its kernels afresh, so this is never small."""
        return self._overhead_s

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        for request in requests:
            if time.monotonic() >= deadline:
                return
            if not (config := self.form(request.problem, request.candidate)):
                yield request.answered(Failure(Fault.INVALID, "no program times it"))
                continue
            started = time.monotonic()
            if not (
                attempt := self._time(request.problem, config, self._dialect, deadline, request.slowest_s)
            ):
                if stall := request.stall(time.monotonic() - started, _USUAL_START_S):
                    yield request.answered(stall)
                return
            # A GPU that has stopped working would otherwise condemn every config that is left.
            suspect = isinstance(attempt.result, Failure) and attempt.result.fault is not Fault.INVALID
            if suspect and not self._works(_PLAIN, deadline):
                if time.monotonic() >= deadline:
                    return
                raise DeviceLostError(f"ACL's programs have stopped working: {_cause(attempt)}")
            yield request.answered(attempt.result)

    def close(self) -> None:
        self._shell.close()

    def _greet(self) -> tuple[Dialect, BenchmarkRun]:
        """The newest dialect that the programs understand in full, and a run in it."""
        causes = []
        for dialect in DIALECTS:
            attempt = self._time(_PROBE, _PLAIN, dialect, math.inf)
            assert attempt
            if attempt.run and isinstance(attempt.result, Timing):
                # A build from a branch is v0.0, so only its warnings tell.
                release = parse_release(attempt.run.version)
                too_old = release and release < dialect.since
                if not too_old and not re.search("Skipping (unknown|invalid) option", attempt.output):
                    return dialect, attempt.run
            causes.append(_cause(attempt))
            if isinstance(attempt.result, Failure) and attempt.result.fault is Fault.TIMEOUT:
                break
        raise MlgoError(
            f"--acl {self._shell.directory}: ACL's programs do not run on the device: {causes[0]}"
        )

    def _works(self, config: Config, deadline: float) -> bool:
        attempt = self._time(_PROBE, config, self._dialect, deadline)
        return attempt is not None and isinstance(attempt.result, Timing)

    def _time(
        self, problem: Problem, config: Config, dialect: Dialect, deadline: float, slowest_s: float = math.inf
    ) -> _Attempt | None:
        """None if the deadline came first."""
        limit_s = math.ceil(_START_S + _LAUNCHES * min(problem.flops / SLOWEST_FLOPS, slowest_s))
        for _ in range(LINK_TRIES):
            try:
                reply = self._shell.run(command(problem, config, dialect), limit_s, deadline)
                break
            except LinkDroppedError:
                continue
        else:
            return _Attempt(LINK_DROPPED)
        if reply is None:
            return None
        try:
            run = parse_run(reply.result)
        except FormatError as error:
            if reply.status in _KILLED and reply.seconds > 0.9 * limit_s:
                return _Attempt(Failure(Fault.TIMEOUT, f"killed after {limit_s} s"))
            said = reply.ending if reply.output else f"{reply.ending}: its result is unusable, as {error}"
            return _Attempt(Failure(Fault.CRASH if reply.status > 128 else Fault.RUN, said))
        if isinstance(result := run.result, Timing):
            spent = max(reply.seconds - len(result.samples_us) * result.time_us / 1e6, 0)
            self._overhead_s = (spent + (self._overhead_s or spent)) / 2
        return _Attempt(result, run, reply.output)


def _cause(attempt: _Attempt) -> str:
    return attempt.result.detail if isinstance(attempt.result, Failure) else attempt.output[:300]
