"""The agent as a Bench. A cell is a GEMM as its layer runs it, under a file of one leaf or under none."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from statistics import fmean, median

from mlgo.acl import rules
from mlgo.acl.advice import other_target, unknown_gpu
from mlgo.acl.files import WorkGroups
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
    multiply,
)
from mlgo.benches.acl.shell import (
    DEFAULT_LIMITS,
    Limits,
    Shell,
    clock_cautions,
    memory_bytes,
    size_obstacle,
    tensor_obstacle,
    transport,
)
from mlgo.benches.base import (
    Application,
    Bench,
    Cells,
    Costs,
    Deployment,
    Description,
    DeviceLostError,
    Inspection,
    LayerBench,
    Offer,
    Request,
    by_heat,
)
from mlgo.errors import MlgoError
from mlgo.gemm.config import ACL_DEFAULT, LEVELS, Candidate, Config, Strategy, clamp
from mlgo.gemm.ip import ACL_IPS
from mlgo.gemm.layers import SIGNED, Dense, LeftOut, Lowered, Omission, WithWeights, problem_dtype
from mlgo.gemm.problem import Problem
from mlgo.options import BenchOptions
from mlgo.store.records import Cell, Failure, Fault, Timing
from mlgo.store.setup import ACL_AGENT, Setup
from mlgo.trees.dotmlgo import require_ip

_PROBE = Problem(16, 16, 16)

_REMEMBERED = 64  # cells; builds come in batches, so one cell says little
_FIRST_GUESS_S = {True: 0.01, False: 0.3}  # by whether the cell's programs are built
_PASSES = 3  # over the layers that no file can change, after the one that tunes them


def open_acl_bench(directory: str, options: BenchOptions, limits: Limits = DEFAULT_LIMITS) -> Bench:
    """Start the agent in `directory`, on the device that `--ssh` or `--adb` names or else on this one."""
    if options.ip is not None:
        require_ip(options.ip)
    shell = Shell(transport(ssh=options.ssh, adb=options.adb), directory, limits)
    try:
        if compiler.has_agent(shell):
            return AgentBench(shell, f"./{compiler.NAME}", options)
        return AgentBench(shell, compiler.compile_once(shell), options)
    except BaseException:
        shell.close()
        raise


class AgentBench(LayerBench):
    """ACL's own kernels on one device, timed by the agent."""

    def __init__(self, shell: Shell, path: str, options: BenchOptions) -> None:
        """`path` is the agent's, on the device."""
        if options.reader == "mlgo":
            raise MlgoError("the agent times ACL against its own choice, so leave out --for mlgo")
        self._shell, self._memory = shell, memory_bytes(shell)
        cautions = clock_cautions(shell)  # from here on, the shell's input goes to the agent
        agent = Agent(shell, path, options.ip, self._memory)
        self._greeting = hello = agent.greeting
        self._runner, self._costs = Runner(agent), _CostMeter()
        self._require_a_working_driver()
        self._ip = ip = _ip(hello, options.ip)
        self._images = hello.images and not options.no_images
        self._layers: Sequence[Lowered] = ()
        self._signed: set[Problem] = set()
        self._changing: set[Problem | None] = set()  # whose right operand is not constant in some layer
        self._first_layers: dict[Problem | None, WithWeights] = {}
        # ACL's own choice depends on its target, so each target is a setup.
        if ip == hello.looked_up:
            name, remarks = hello.device, [f"ACL will look up {ip!r} on {hello.device}."]
        else:
            name, remarks = f"{hello.device} as {ip}", []
            cautions.insert(0, other_target(hello.device, hello.looked_up, ip))
        setup = Setup(ACL_AGENT, hello.release, "acl", name, hello.driver, ip)
        self._description = Description(setup, remarks, cautions=cautions, budget_s=300, race_s=60)
        self._offer = cache(self._make_offer)

    def describe(self) -> Description:
        return replace(self._description, costs=self._costs.costs())

    def inspect(self, cells: Cells) -> dict[Problem, Inspection]:
        return {problem: self._inspect(problem, candidates) for problem, candidates in cells.items()}

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        wanted = [self._job(request.problem, request.candidate) for request in requests]
        asked = dict(zip(wanted, requests, strict=True))
        started = time.monotonic()
        runs = self._runner.time(wanted, deadline, requests=asked, heats=list(map(len, by_heat(requests))))
        for request, run in zip(requests, runs, strict=False):
            cell = request.answered(run if isinstance(run, Failure) else self._as_asked(request, run))
            self._costs.note(cell, time.monotonic() - started)
            yield cell
            started = time.monotonic()

    def use_layers(self, layers: Sequence[Lowered]) -> None:
        self._layers = layers
        self._first_layers = {problem: layer for layer, problem in reversed(layers)}
        self._changing = {p for layer, p in layers if isinstance(layer, Dense) and not layer.constant}
        unsigned = {problem for layer, problem in layers if layer.dtype != SIGNED}
        self._signed = {problem for _, problem in layers if problem and problem not in unsigned}

    def application(self, file: str, work_groups: WorkGroups) -> Application:
        self._runner.work_groups |= work_groups
        return AgentApplication(self, self._runner, self._layers, file, self._memory)

    def close(self) -> None:
        self._shell.close()

    def _inspect(self, problem: Problem, candidates: Sequence[Candidate]) -> Inspection:
        if obstacle := self._obstacle(problem):
            return Inspection(obstacle)
        forms = {c: form for c in candidates if (form := self._form(problem, c)) is not None}
        leads = self._leads(problem) if candidates else []  # for which ACL must plan the problem
        return Inspection(None, self._offer(problem.dtype), ACL_DEFAULT, forms, leads)

    def _make_offer(self, dtype: str) -> Offer:
        configs = partial(rules.candidates, dtype, images=self._images)
        return Offer(ACL_DEFAULT, {level: [ACL_DEFAULT, *map(Candidate, configs(level))] for level in LEVELS})

    def _leads(self, problem: Problem) -> list[Candidate]:
        own = (kernel := self._own_kernel(problem)) and config_of(kernel)
        return list(map(Candidate, rules.neighbours(own, problem.dtype, images=self._images))) if own else []

    def _obstacle(self, problem: Problem) -> str | None:
        if problem.dtype == "f16" and not self._greeting.half:
            return "the device has no half arithmetic, which ACL needs for f16"
        return size_obstacle(problem, self._memory)

    def _form(self, problem: Problem, candidate: Candidate) -> Hashable | None:
        if candidate == ACL_DEFAULT:
            return self._own_config(problem) or ACL_DEFAULT
        config = candidate.config
        if not config or not obeyed(config, problem.dtype):
            return None
        if config.export_cl_image and (not self._images or problem in self._changing):
            return None
        # A file cannot name the signed type, so there ACL keeps its own strategy.
        if problem in self._signed and not (
            (own := self._own_config(problem)) and own.strategy is config.strategy
        ):
            return None
        return self._clamped(config, problem, to_a_line=problem.dtype == "qasymm8")

    def _job(self, problem: Problem, candidate: Candidate) -> jobs.Job:
        return jobs.Job(self._gemm(problem), jobs.single_leaf_file(candidate, self._ip, problem.dtype))

    def _gemm(self, problem: Problem) -> jobs.Function:
        return jobs.gemm(problem, signed=problem in self._signed, layer=self._first_layers.get(problem))

    def _clamped(self, config: Config, problem: Problem, *, to_a_line: bool) -> Config:
        """What ACL makes of a config. Some kernels, the 8-bit ones too, keep a tile in an image's line."""
        if to_a_line and config.strategy is not Strategy.RESHAPED:
            config = replace(config, m0=min(config.m0, jobs.rows_in_a_line(self._gemm(problem))))
        return clamp(config, problem)

    def _as_asked(self, request: Request, run: Run) -> Timing | Failure:
        """The run's timing, unless ACL fell back on its own choice, which it does without a word."""
        asked, kernel = request.candidate.config, multiply(run.kernels)
        ran = _nameable_config(kernel)
        obedient = [self._clamped(asked, request.problem, to_a_line=cut) for cut in (False, True) if asked]
        if request.candidate == ACL_DEFAULT or ran in obedient:
            return run.timing
        return Failure(Fault.INVALID, f"ACL ran {ran or (kernel and kernel.name)} in its place")

    def _own_kernel(self, problem: Problem) -> Kernel | None:
        return multiply(self._runner.plan(self._job(problem, ACL_DEFAULT)))

    def _own_config(self, problem: Problem) -> Config | None:
        return _nameable_config(self._own_kernel(problem))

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


def _nameable_config(kernel: Kernel | None) -> Config | None:
    """The config of a multiply; None where no file could name it."""
    return config_of(kernel) if kernel and "mmul" not in kernel.name else None


def _ip(hello: Greeting, asked: str | None) -> str:
    if asked and (asked not in ACL_IPS or hello.target != asked):
        raise MlgoError(
            f"--ip {asked}: ACL {hello.release} knows no such GPU. Give one that it knows, in lower case "
            "(g76), or leave --ip out"
        )
    if not hello.target[:1].isalpha():
        raise MlgoError(unknown_gpu(hello.device))
    return hello.target


class _CostMeter:
    """Learns from the cells so far what one costs beside its runs."""

    def __init__(self) -> None:
        self._builds: set[Hashable] = set()
        self._built: set[str] = set()  # candidates whose build serves other problems too
        self._spent_s = {built: deque([guess], _REMEMBERED) for built, guess in _FIRST_GUESS_S.items()}

    def costs(self) -> Costs:
        cell_s = fmean(self._spent_s[True])
        build_s = max(fmean(self._spent_s[False]) - cell_s, 0)
        return Costs(cell_s, build_s, frozenset(self._built), LAUNCHES, builds_by_shape=True)

    def note(self, cell: Cell, seconds: float) -> None:
        if not isinstance(cell.result, Timing):
            return
        problem, config = cell.problem, Candidate(cell.candidate).config
        # 8-bit kernels have the shape compiled in. Float ones have only its ragged edges, unless on images.
        build: Hashable = problem, cell.candidate
        if config and problem.dtype != "qasymm8" and not config.export_cl_image:
            build = problem.dtype, clamp(config, problem), problem.m % config.m0, problem.n % config.n0
            self._built.add(cell.candidate)
        runs, was_built = LAUNCHES if len(cell.result.samples_us) > 1 else 2, build in self._builds
        self._spent_s[was_built].append(max(seconds - runs * cell.time_us / 1e6, 0))
        self._builds.add(build)


class AgentApplication(Application):
    """The agent as the user's application: it runs the network's own layers, with a file loaded or with none.

    A problem that comes from no layer is a bare GEMM.
    """

    def __init__(
        self, bench: Bench, runner: Runner, layers: Sequence[Lowered], file: str, memory: int | None
    ) -> None:
        self._description = replace(bench.describe(), costs=Costs())
        self._ip, self._memory = self._description.setup.ip, memory
        self._bench, self._runner, self._layers, self._file = bench, runner, layers, file
        self._functions: dict[Problem, Counter[jobs.Function]] = defaultdict(Counter)
        for layer, problem in layers:
            if problem:
                self._functions[problem][jobs.layer_function(layer)] += 1
        self._signed = {layer.dtype for layer, _ in layers} & {SIGNED, "qasymm8"} == {SIGNED}
        self._through_file: dict[Problem, Candidate] = {}

    def describe(self) -> Description:
        return self._description

    def inspect(self, cells: Cells) -> dict[Problem, Inspection]:
        inspected = self._bench.inspect(dict.fromkeys(cells, ()))
        for problem, inspection in inspected.items():
            if not inspection.obstacle:
                forms = {c: self._plans(problem, self._file_for(problem, c)) for c in cells[problem]}
                inspected[problem] = replace(inspection, forms=forms)
        return inspected

    def choice(self, problem: Problem, expected: Candidate | None) -> Candidate:
        planned = self._plans(problem, self._file)
        if planned == self._plans(problem, ""):
            return ACL_DEFAULT
        label = expected if expected and expected != ACL_DEFAULT else _label(planned[0])
        self._through_file[problem] = label
        return label

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        """Time each cell as the mean over its layers. All are tuned first, as they will be deployed."""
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
        layers = [(layer, problem) for layer, problem in self._layers if problem_dtype(layer) == dtype]
        running = [(layer, problem) for layer, problem in layers if not self._obstacle(layer, problem)]
        surprises = []
        for layer, problem in running:
            label = Candidate(expected.get(problem, ACL_DEFAULT) if problem else ACL_DEFAULT)
            promised = jobs.Job(jobs.layer_function(layer), jobs.single_leaf_file(label, self._ip, dtype))
            if self._runner.plan(self._loaded(layer)) != self._runner.plan(promised):
                surprises.append(layer.name)
        self._tune((self._loaded(layer) for layer, problem in running if problem), math.inf)
        fixed_us, untimed = self._fixed([layer for layer, problem in layers if not problem])
        loaded = [self._loaded(layer) for layer, _ in running]
        bare = [jobs.Job(job.function) for job in loaded]
        table = {
            kernel: size
            for job in loaded
            for kernel, size in (self._runner.work_groups_of(job) or {}).items()
        }
        return Deployment(table, (self._programs(bare), self._programs(loaded)), surprises, fixed_us, untimed)

    def _fixed(self, layers: Sequence[WithWeights]) -> tuple[list[tuple[str, float]], list[LeftOut]]:
        """The times of layers that have no problem, and those of them that could not be timed."""
        obstacles = {self._loaded(layer): self._obstacle(layer, None) for layer in layers}
        passes_us: dict[jobs.Job, list[float]] = {job: [] for job in obstacles if not obstacles[job]}
        try:
            for _ in range(1 + _PASSES):
                wanted = [job for job in passes_us if not obstacles[job]]
                for job, run in zip(wanted, self._runner.time(wanted, math.inf, quiet=True), strict=True):
                    if isinstance(run, Failure):
                        obstacles[job] = _cannot_run(run)
                    else:
                        passes_us[job].append(run.timing.time_us)
        except DeviceLostError as error:  # the work-group sizes that were found before still serve
            obstacles |= {job: obstacles[job] or f"the device was lost ({error})" for job in passes_us}
        fixed_us, untimed = [], []
        for layer in layers:
            if obstacle := obstacles[job := self._loaded(layer)]:
                untimed.append(LeftOut(layer.name, obstacle, Omission.NO_GEMM))
            else:
                fixed_us.append((layer.name, median(passes_us[job][1:])))
        return fixed_us, untimed

    def _loaded(self, layer: WithWeights) -> jobs.Job:
        return jobs.Job(jobs.layer_function(layer), self._file)

    def _of(self, problem: Problem) -> Counter[jobs.Function]:
        return self._functions.get(problem) or Counter(
            [jobs.gemm(problem, signed=self._signed and problem.dtype == "qasymm8")]
        )

    def _file_for(self, problem: Problem, candidate: Candidate) -> str:
        if self._through_file.get(problem) == candidate:
            return self._file
        return jobs.single_leaf_file(candidate, self._ip, problem.dtype)

    def _plans(self, problem: Problem, file: str) -> tuple[Kernels | Failure, ...]:
        return tuple(self._runner.plan(jobs.Job(function, file)) for function in self._of(problem))

    def _obstacle(self, layer: WithWeights, problem: Problem | None) -> str | None:
        """Why a layer cannot be run, as far as is known without running it."""
        if problem:
            obstacle = self.inspect({problem: ()})[problem].obstacle
        else:
            obstacle = tensor_obstacle(jobs.tensor_sizes(layer), problem_dtype(layer), self._memory)
        if obstacle:
            return obstacle
        planned = self._runner.plan(jobs.Job(jobs.layer_function(layer)))
        return _cannot_run(planned) if isinstance(planned, Failure) else None

    def _tune(self, wanted: Iterable[jobs.Job], deadline: float) -> None:
        untuned = [job for job in dict.fromkeys(wanted) if self._runner.work_groups_of(job) is None]
        for _ in self._runner.time(untuned, deadline, quiet=True):
            pass

    def _programs(self, wanted: Iterable[jobs.Job]) -> int:
        plans = (plan for plan in map(self._runner.plan, wanted) if not isinstance(plan, Failure))
        return len({kernel for plan in plans for kernel in plan})


def _cannot_run(failure: Failure) -> str:
    # The detail of a build is the compiler's log, which is too long for a verdict.
    return f"ACL cannot run it ({failure.fault if failure.fault is Fault.BUILD else failure})"


def _label(planned: Kernels | Failure) -> Candidate:
    """A label for what a file does, where that is not what its trees seem to say."""
    kernel = multiply(planned)
    return Candidate((kernel and config_of(kernel)) or "what the file gives")


def _mean(runs: Sequence[Run | Failure], counts: Sequence[int]) -> Timing | Failure:
    total_us = 0.0
    for run, count in zip(runs, counts, strict=True):
        if isinstance(run, Failure):
            return run
        total_us += count * run.timing.time_us
    return Timing(total_us / sum(counts), (total_us / sum(counts),))
