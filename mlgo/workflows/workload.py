"""The problems that a command's flags name, lowered for the bench that will time them."""

from dataclasses import replace

from mlgo.errors import MlgoError
from mlgo.gemm.candidate import ACL_DEFAULT
from mlgo.gemm.problem import Problem
from mlgo.options import ShapeOptions
from mlgo.shapes.sources import Workload, load_workload
from mlgo.shapes.suites import GENERAL
from mlgo.tables.dtypes import parse_dtype
from mlgo.timings.bench import Bench
from mlgo.timings.records import Usage
from mlgo.workflows.listener import Listener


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


def background_problems(options: ShapeOptions, bench: Bench, named: Workload) -> dict[Problem, Usage]:
    """ACL applies the trees to every GEMM in the process, so for ACL `general` is measured too.

    There is no need where the file can leave other shapes to ACL's own choice.
    """
    options = _for_bench(options, bench)
    if options.reader != "acl" or bench.problems is not None:
        return {}
    dtypes = sorted({problem.dtype for problem in named.problems})
    if ACL_DEFAULT in map(bench.default, dtypes):
        return {}
    general = ShapeOptions(sources=[GENERAL], dtypes=dtypes, reader=options.reader, ip=options.ip)
    return load_workload(general).problems


def _for_bench(options: ShapeOptions, bench: Bench) -> ShapeOptions:
    return replace(options, reader=options.reader or bench.setup.reader, ip=options.ip or bench.setup.ip)
