"""The agent as a Bench. A cell is a GEMM as its layer runs it, under a file of one leaf or under none."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean

from mlgo.acl import rules
from mlgo.acl.advice import naming_remarks, standing_in
from mlgo.acl.rules import obeyed
from mlgo.benches.acl import compiler, jobs
from mlgo.benches.acl.agent import (
    LAUNCHES,
    Agent,
    Greeting,
    Kernel,
    Kernels,
    Run,
    Runner,
    config_of,
    is_mmul,
    multiply,
)
from mlgo.benches.acl.programs.bench import ProgramBench, programs_in_folder
from mlgo.benches.acl.shell import Shell, clock_cautions, memory_bytes, size_obstacle, transport
from mlgo.benches.base import PRICED_RUNS, Application, Bench, Deployment, Request, Traits, WorkGroups
from mlgo.errors import MlgoError
from mlgo.gemm.config import ACL_DEFAULT, Candidate, Config, Strategy, clamp
from mlgo.gemm.ip import ACL_IPS
from mlgo.gemm.layers import SIGNED, Lowered, WithWeights, problem_dtype
from mlgo.gemm.problem import Problem
from mlgo.options import BenchOptions, Level
from mlgo.store.records import Cell, Failure, Fault, Setup, Timing
from mlgo.trees.dotmlgo import require_ip

_PROBE = Problem(16, 16, 16)

_REMEMBERED = 64  # cells; builds come in batches, so one cell says little
_FIRST_GUESS_S = {True: 0.01, False: 0.3}  # by whether the cell's programs are built


# § The agent as a Bench. A cell is a GEMM as its layer runs it, under a file of one leaf or under none.


class AgentBench(Bench):
    traits = Traits(budget_s=300, race_s=60, runs_layers=True)

    def __init__(self, shell: Shell, path: str, options: BenchOptions) -> None:
        """`path` is the agent's, on the device."""
        if options.reader == "mlgo":
            raise MlgoError("the agent times ACL against its own choice, so leave out --for mlgo")
        self._shell, self._memory = shell, memory_bytes(shell)
        clock = clock_cautions(shell)  # from here on, the shell's input goes to the agent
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
        self.remarks = [] if stands_in else naming_remarks(hello.device, ip, ip)
        stand_in = [standing_in(hello.device, hello.looked_up, ip)] if stands_in else []
        self.cautions = [*stand_in, *clock]

    def candidates(self, dtype: str, level: Level) -> list[Candidate]:
        return [ACL_DEFAULT, *map(Candidate, rules.candidates(dtype, level, images=self._images))]

    def leads(self, problem: Problem) -> list[Candidate]:
        own = (kernel := self._own_kernel(problem)) and config_of(kernel)
        return list(map(Candidate, rules.neighbours(own, problem.dtype, images=self._images))) if own else []

    def obstacle(self, problem: Problem) -> str | None:
        if problem.dtype == "f16" and not self._greeting.half:
            return "the device has no half arithmetic, which ACL needs for f16"
        return size_obstacle(problem, self._memory)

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
        raise MlgoError(" ".join(naming_remarks(hello.device, None, None)))
    return hello.target


# § What a cell costs on the agent beside its samples, as learnt from the cells so far.


class Costs:
    def __init__(self) -> None:
        self._built: set[Hashable] = set()
        self._spent_s = {built: deque([guess], _REMEMBERED) for built, guess in _FIRST_GUESS_S.items()}
        self._mean_s = dict(_FIRST_GUESS_S)
        self._launch_s: dict[Problem, float] = {}

    def overhead(self, problem: Problem, candidate: Candidate) -> float:
        tuning_s = (LAUNCHES - PRICED_RUNS) * self._launch_s.get(problem, 0)
        return tuning_s + self._mean_s[_build_key(problem, candidate) in self._built]

    def note(self, cell: Cell, seconds: float) -> None:
        if isinstance(cell.result, Timing):
            key = _build_key(cell.problem, Candidate(cell.candidate))
            launch_s, samples = cell.time_us / 1e6, len(cell.result.samples_us)
            self._launch_s[cell.problem] = min(self._launch_s.get(cell.problem, launch_s), launch_s)
            built = key in self._built
            self._spent_s[built].append(max(seconds - launch_s * (LAUNCHES if samples > 1 else 2), 0))
            self._mean_s[built] = fmean(self._spent_s[built])
            self._built.add(key)


def _build_key(problem: Problem, candidate: Candidate) -> Hashable:
    """8-bit kernels have the shape compiled in. Float ones have only its ragged edges, unless on images."""
    config = candidate.config
    if not config or problem.dtype == "qasymm8" or config.export_cl_image:
        return problem, candidate
    return problem.dtype, clamp(config, problem), problem.m % config.m0, problem.n % config.n0


# § The agent as the user's application: it runs the network's own layers, with a file loaded or with none.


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


# § What `--acl DIR` holds decides how ACL is timed.


def open_acl_bench(directory: str, options: BenchOptions) -> Bench:
    """`directory` is on the device that `--ssh` or `--adb` names, or else on this one."""
    if options.ip is not None:
        require_ip(options.ip)
    shell = Shell(transport(ssh=options.ssh, adb=options.adb), directory)
    try:
        if compiler.has_agent(shell):
            return AgentBench(shell, f"./{compiler.NAME}", options)
        if programs_in_folder(shell):
            return ProgramBench(shell, options)
        return AgentBench(shell, compiler.compile_once(shell), options)
    except BaseException:
        shell.close()
        raise
