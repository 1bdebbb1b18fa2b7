"""The agent as the user's application: it runs the network's own layers, with a file loaded or with none."""

import math
from collections import Counter, defaultdict
from collections.abc import Generator, Hashable, Iterable, Mapping, Sequence
from itertools import islice

from mlgo.benches.acl.agent import jobs
from mlgo.benches.acl.agent.kernels import Kernels, config_of, multiply
from mlgo.benches.acl.agent.runner import Run, Runner
from mlgo.gemm.candidate import ACL_DEFAULT, Candidate
from mlgo.gemm.layers import SIGNED, Lowered, problem_dtype
from mlgo.gemm.problem import Problem
from mlgo.options import Level
from mlgo.timings.bench import Application, Bench, Deployment, Request
from mlgo.timings.records import Cell, Failure, Timing


class AgentApplication(Application):
    """A problem that comes from no layer is a bare GEMM."""

    def __init__(self, bench: Bench, runner: Runner, layers: Sequence[Lowered], file: str) -> None:
        self.setup, self.traits = bench.setup, bench.traits
        self._bench, self._runner, self._layers, self._file = bench, runner, layers, file
        self._functions: dict[Problem, Counter[jobs.Function]] = defaultdict(Counter)
        for layer, problem in layers:
            if problem:
                self._functions[problem][jobs.layer_function(layer)] += 1
        self._signed = {layer.dtype for layer, _ in layers} & {SIGNED, "qasymm8"} == {SIGNED}
        self._through_file: dict[Problem, Candidate] = {}

    def candidates(self, dtype: str, level: Level) -> Sequence[Candidate]:
        return self._bench.candidates(dtype, level)

    def obstacle(self, problem: Problem) -> str | None:
        return self._bench.obstacle(problem)

    def choice(self, problem: Problem, expected: Candidate | None) -> Candidate:
        planned = self._plans(problem, self._file)
        if planned == self._plans(problem, ""):
            return ACL_DEFAULT
        label = expected if expected and expected != ACL_DEFAULT else _label(planned[0])
        self._through_file[problem] = label
        return label

    def form(self, problem: Problem, candidate: Candidate) -> Hashable:
        return self._plans(problem, self._file_for(problem, candidate))

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        """A cell's time is the mean over its layers. All are tuned first, as they will be deployed."""
        wanted = [
            [(jobs.Job(f, self._file_for(r.problem, r.candidate)), n) for f, n in self._of(r.problem).items()]
            for r in requests
        ]
        every_job = [job for of_cell in wanted for job, _ in of_cell]
        self._tune(every_job, deadline)
        runs = self._runner.time(every_job, deadline, quiet=True)
        for request, of_cell in zip(requests, wanted, strict=True):
            if len(found := list(islice(runs, len(of_cell)))) < len(of_cell):
                return
            yield request.answered(_mean(found, [count for _, count in of_cell]))

    def deployment(self, dtype: str, expected: Mapping[Problem, str]) -> Deployment:
        surprises = []
        functions: dict[jobs.Function, None] = {}
        for layer, problem in self._layers:
            function = jobs.layer_function(layer)
            if problem_dtype(layer) == dtype and self._runs(function, problem):
                functions[function] = None
                label = Candidate(expected.get(problem, ACL_DEFAULT) if problem else ACL_DEFAULT)
                promised = jobs.Job(function, jobs.single_leaf_file(label, self.setup.ip, dtype))
                if self._runner.plan(jobs.Job(function, self._file)) != self._runner.plan(promised):
                    surprises.append(layer.name)
        bare, loaded = ([jobs.Job(function, file) for function in functions] for file in ("", self._file))
        self._tune(loaded, math.inf)
        table = {
            kernel: size
            for job in loaded
            for kernel, size in (self._runner.work_groups_of(job) or {}).items()
        }
        return Deployment(table, (self._programs(bare), self._programs(loaded)), surprises)

    def _of(self, problem: Problem) -> Counter[jobs.Function]:
        return self._functions.get(problem) or Counter(
            [jobs.gemm(problem, signed=self._signed and problem.dtype == "qasymm8")]
        )

    def _file_for(self, problem: Problem, candidate: Candidate) -> str:
        if self._through_file.get(problem) == candidate:
            return self._file
        return jobs.single_leaf_file(candidate, self.setup.ip, problem.dtype)

    def _plans(self, problem: Problem, file: str) -> tuple[Kernels | Failure, ...]:
        return tuple(self._runner.plan(jobs.Job(function, file)) for function in self._of(problem))

    def _runs(self, function: jobs.Function, problem: Problem | None) -> bool:
        fits = not (problem and self.obstacle(problem))
        return fits and not isinstance(self._runner.plan(jobs.Job(function)), Failure)

    def _tune(self, wanted: Iterable[jobs.Job], deadline: float) -> None:
        untuned = [job for job in dict.fromkeys(wanted) if self._runner.work_groups_of(job) is None]
        for _ in self._runner.time(untuned, deadline, quiet=True):
            pass

    def _programs(self, wanted: Iterable[jobs.Job]) -> int:
        plans = (plan for plan in map(self._runner.plan, wanted) if not isinstance(plan, Failure))
        return len({kernel for plan in plans for kernel in plan})


def _label(planned: Kernels | Failure) -> Candidate:
    """For a file that does something else than its trees seem to say."""
    kernel = None if isinstance(planned, Failure) else multiply(planned)
    return Candidate((kernel and config_of(kernel)) or "what the file gives")


def _mean(runs: Sequence[Run | Failure], counts: Sequence[int]) -> Timing | Failure:
    total_us = 0.0
    for run, count in zip(runs, counts, strict=True):
        if isinstance(run, Failure):
            return run
        total_us += count * run.timing.time_us
    return Timing(total_us / sum(counts), (total_us / sum(counts),))
