"""The problems that a command's flags name, lowered for the bench that will time them."""

from dataclasses import replace

from mlgo.benches.base import Bench
from mlgo.collect.collect import Growth
from mlgo.collect.progress import Listener
from mlgo.errors import MlgoError
from mlgo.gemm.config import ACL_DEFAULT
from mlgo.gemm.problem import DTYPES, Problem
from mlgo.options import CollectOptions, ShapeOptions
from mlgo.shapes.suites import GENERAL, RANDOM, further_problems
from mlgo.shapes.workload import Workload, load_workload
from mlgo.store.records import Usage
from mlgo.tables.dtypes import parse_dtype

_SAMPLE_STEP = 3  # every third problem of `general`, by work


def named_workload(options: ShapeOptions, bench: Bench, listener: Listener) -> Workload:
    """With no SOURCE: the bench's own problems if it has a list, else `general`."""
    if options.sources:
        workload = load_workload(_for_bench(options, bench))
        for line in workload.assumed:
            listener.say(line)
        if workload.left_out:
            listener.say(f"Layers left out: {len(workload.left_out)} (`mlgo shapes` says which, and why).")
        return workload
    if bench.problems is None:
        return load_workload(replace(_for_bench(options, bench), sources=[GENERAL]))
    dtypes = set(map(parse_dtype, options.dtypes))
    if not (problems := {p: Usage() for p in bench.problems if not dtypes or p.dtype in dtypes}):
        raise MlgoError(f"{bench.setup.device} has no cell that --dtype, --for and --no-images allow")
    return Workload(bench.setup.device, problems, [], [])


def background_problems(
    options: CollectOptions, bench: Bench, named: Workload, *, for_file: bool
) -> dict[Problem, Usage]:
    """Shapes of `general`, which keep a network's trees from harming others.

    ACL applies the trees to every GEMM in the process, so it gets them all, unless the file can leave other
    shapes to ACL's own choice. Any other file gets a sample, if it is made now and time is its only limit.
    """
    lowered = _for_bench(options, bench)
    dtypes = sorted({problem.dtype for problem in named.problems} & set(DTYPES))
    if not dtypes or bench.problems is not None or ACL_DEFAULT in map(bench.default, dtypes):
        return {}
    general = ShapeOptions(sources=[GENERAL], dtypes=dtypes, reader=lowered.reader, ip=lowered.ip)
    if lowered.reader == "acl":
        return load_workload(general).problems
    if not (for_file and bench.traits.runs_any_shape and _limited_by_time_alone(options)):
        return {}
    problems = load_workload(general).problems
    by_work = sorted(problems, key=lambda problem: (problem.dtype, -problem.flops))
    return {problem: problems[problem] for problem in by_work[::_SAMPLE_STEP]}


def growth(options: CollectOptions, bench: Bench, named: Workload) -> Growth | None:
    """`general` grows while the budget lasts."""

    def further(dtype: str, flops_per_us: float) -> dict[Problem, Usage]:
        return {replace(problem, dtype=dtype): RANDOM for problem in further_problems(flops_per_us)}

    grows = not named.is_network and bench.traits.on_device and _limited_by_time_alone(options)
    return further if grows else None


def _limited_by_time_alone(options: CollectOptions) -> bool:
    return options.max_measurements is None and (options.budget is not None or options.level != "exhaustive")


def _for_bench(options: ShapeOptions, bench: Bench) -> ShapeOptions:
    return replace(options, reader=options.reader or bench.setup.reader, ip=options.ip or bench.setup.ip)
