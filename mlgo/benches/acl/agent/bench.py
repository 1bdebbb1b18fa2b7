"""The agent as a Bench. A cell is a GEMM as its layer runs it, under a file of one leaf or under none."""

import math
import time
from collections.abc import Generator, Hashable, Sequence
from dataclasses import replace

from mlgo.acl import naming, space
from mlgo.acl.obeys import obeyed
from mlgo.benches.acl import device
from mlgo.benches.acl.agent import jobs
from mlgo.benches.acl.agent.application import AgentApplication
from mlgo.benches.acl.agent.client import Agent, Greeting
from mlgo.benches.acl.agent.costs import Costs
from mlgo.benches.acl.agent.kernels import Kernel, config_of, is_mmul, multiply
from mlgo.benches.acl.agent.runner import Run, Runner
from mlgo.benches.acl.shell import Shell
from mlgo.errors import MlgoError
from mlgo.gemm.candidate import ACL_DEFAULT, Candidate
from mlgo.gemm.config import Config, Strategy, clamp
from mlgo.gemm.ip import ACL_IPS
from mlgo.gemm.layers import SIGNED, Lowered, WithWeights
from mlgo.gemm.problem import Problem
from mlgo.options import BenchOptions, Level
from mlgo.timings.bench import Application, Bench, Request, Traits, WorkGroups
from mlgo.timings.records import Cell, Failure, Fault, Timing
from mlgo.timings.setup import Setup

_PROBE = Problem(16, 16, 16)


class AgentBench(Bench):
    traits = Traits(budget_s=300, race_s=60, runs_layers=True)

    def __init__(self, shell: Shell, path: str, options: BenchOptions) -> None:
        """`path` is the agent's, on the device."""
        if options.reader == "mlgo":
            raise MlgoError("the agent times ACL against its own choice, so leave out --for mlgo")
        self._shell, self._memory = shell, device.memory_bytes(shell)
        clock = device.clock_cautions(shell)  # from here on, the shell's input goes to the agent
        agent = Agent(shell, path, options.ip, self._memory)
        self._greeting = hello = agent.greeting
        self._runner, self._costs = Runner(agent), Costs()
        self._require_a_working_driver()
        ip = _ip(hello, options.ip)
        self._images = hello.images and not options.no_images
        self._layers: Sequence[Lowered] = ()
        self._signed: set[Problem] = set()
        self._first_layers: dict[Problem | None, WithWeights] = {}
        # ACL's own choice depends on its target, so each target is a setup.
        stands_in = ip != hello.looked_up
        name = f"{hello.device} as {ip}" if stands_in else hello.device
        self.setup = Setup("acl-agent", hello.release, "acl", name, hello.driver, ip)
        self.remarks = [] if stands_in else naming.remarks(hello.device, ip, ip)
        standing_in = [naming.standing_in(hello.device, hello.looked_up, ip)] if stands_in else []
        self.cautions = [*standing_in, *clock]

    def candidates(self, dtype: str, level: Level) -> list[Candidate]:
        return [ACL_DEFAULT, *map(Candidate, space.candidates(dtype, level, images=self._images))]

    def leads(self, problem: Problem) -> list[Candidate]:
        own = (kernel := self._own_kernel(problem)) and config_of(kernel)
        return list(map(Candidate, space.neighbours(own, problem.dtype, images=self._images))) if own else []

    def obstacle(self, problem: Problem) -> str | None:
        if problem.dtype == "f16" and not self._greeting.half:
            return "the device has no half arithmetic, which ACL needs for f16"
        return device.size_obstacle(problem, self._memory)

    def form(self, problem: Problem, candidate: Candidate) -> Hashable | None:
        if candidate == ACL_DEFAULT:
            return self._own_config(problem) or ACL_DEFAULT
        config = candidate.config
        if not config or not obeyed(config, problem.dtype) or (config.export_cl_image and not self._images):
            return None
        # A file cannot name the signed type, so there ACL keeps its own strategy.
        if problem in self._signed and not (
            (own := self._own_config(problem)) and own.strategy is config.strategy
        ):
            return None
        return self._clamped(config, problem, to_a_line=problem.dtype == "qasymm8")

    def overhead(self, problem: Problem, candidate: Candidate) -> float:
        return self._costs.overhead(problem, candidate)

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        wanted = [self._job(request.problem, request.candidate) for request in requests]
        asked = dict(zip(wanted, requests, strict=True))
        started = time.monotonic()
        for request, run in zip(requests, self._runner.time(wanted, deadline, requests=asked), strict=False):
            cell = request.answered(run if isinstance(run, Failure) else self._as_asked(request, run))
            self._costs.note(cell, time.monotonic() - started)
            yield cell
            started = time.monotonic()

    def expect_layers(self, layers: Sequence[Lowered]) -> None:
        self._layers = layers
        self._first_layers = {problem: layer for layer, problem in reversed(layers)}
        unsigned = {problem for layer, problem in layers if layer.dtype != SIGNED}
        self._signed = {problem for _, problem in layers if problem and problem not in unsigned}

    def application(self, file: str, work_groups: WorkGroups) -> Application:
        self._runner.work_groups |= work_groups
        return AgentApplication(self, self._runner, self._layers, file)

    def close(self) -> None:
        self._shell.close()

    def _job(self, problem: Problem, candidate: Candidate) -> jobs.Job:
        return jobs.Job(self._gemm(problem), jobs.single_leaf_file(candidate, self.setup.ip, problem.dtype))

    def _gemm(self, problem: Problem) -> jobs.Function:
        return jobs.gemm(problem, signed=problem in self._signed, layer=self._first_layers.get(problem))

    def _clamped(self, config: Config, problem: Problem, *, to_a_line: bool) -> Config:
        """Some of ACL's kernels, its 8-bit ones among them, keep a tile within one line of an image."""
        if to_a_line and config.strategy is not Strategy.RESHAPED:
            config = replace(config, m0=min(config.m0, jobs.rows_in_a_line(self._gemm(problem))))
        return clamp(config, problem)

    def _as_asked(self, request: Request, run: Run) -> Timing | Failure:
        """ACL falls back on its own choice without a word, as where an image would be too large."""
        asked, kernel = request.candidate.config, multiply(run.kernels)
        ran = config_of(kernel) if kernel and not is_mmul(kernel) else None
        obedient = [self._clamped(asked, request.problem, to_a_line=cut) for cut in (False, True) if asked]
        if request.candidate == ACL_DEFAULT or ran in obedient:
            return run.timing
        return Failure(Fault.INVALID, f"ACL ran {ran or (kernel and kernel.name)} in its place")

    def _own_kernel(self, problem: Problem) -> Kernel | None:
        planned = self._runner.plan(self._job(problem, ACL_DEFAULT))
        return None if isinstance(planned, Failure) else multiply(planned)

    def _own_config(self, problem: Problem) -> Config | None:
        """None where no file could name ACL's choice."""
        kernel = self._own_kernel(problem)
        return config_of(kernel) if kernel and not is_mmul(kernel) else None

    def _require_a_working_driver(self) -> None:
        (result,) = self._runner.time([jobs.Job(jobs.gemm(_PROBE))], math.inf)
        if not isinstance(result, Failure):
            return
        cause = str(result)
        if "Non uniform workgroup" in result.detail:
            cause = "it has no non-uniform work-groups, as PoCL and Mesa's Rusticl have none"
        raise MlgoError(
            f"ACL cannot run on {self._greeting.device} ({self._greeting.driver}): {cause}. On a Mali, use "
            "Arm's driver, libmali. ACL takes the first OpenCL platform: OCL_ICD_VENDORS on the device can "
            "name another"
        )


def _ip(hello: Greeting, asked: str | None) -> str:
    if asked and (asked not in ACL_IPS or hello.target != asked):
        raise MlgoError(
            f"--ip {asked}: ACL {hello.release} knows no such GPU. Give one that it knows, in lower case "
            "(g76), or leave --ip out"
        )
    if not hello.target[:1].isalpha():
        raise MlgoError(" ".join(naming.remarks(hello.device, None, None)))
    return hello.target
