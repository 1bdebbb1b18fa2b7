"""What `collect`, `tune` and `verify` share: the benches that their flags name, and the problems for each."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from importlib import import_module
from typing import TypeVar

from mlgo import interrupts
from mlgo.acl.files import WorkGroups, read_work_groups
from mlgo.benches.base import Bench, Description, LayerBench
from mlgo.benches.opening import BenchOpener, local_devices, open_bench
from mlgo.benches.pool import Cluster, LocalCluster, run_farm
from mlgo.collect.progress import Listener
from mlgo.collect.referee import Contest
from mlgo.errors import MlgoError
from mlgo.gemm.keys import SIZES
from mlgo.gemm.problem import DTYPES
from mlgo.options import CollectOptions, ShapeOptions, VerifyOptions
from mlgo.outputs import Output
from mlgo.shapes.suites import GENERAL
from mlgo.shapes.workload import load_workloads
from mlgo.store.records import Failure, Usage
from mlgo.store.store import Store
from mlgo.store.workload import Workload
from mlgo.tables.dtypes import parse_dtype
from mlgo.text import count, first_few, printable
from mlgo.workflows.triton import kernels_of

T = TypeVar("T")


def on_each_bench(
    options: CollectOptions | VerifyOptions,
    work: Callable[[Bench, float], T],
    listener: Listener,
    *,
    bench: Bench | None = None,
    meanwhile: Callable[[], object] = lambda: None,
) -> list[T]:
    """Call `work` on one device, each setup of a farm or each Triton kernel, with the time of its start.

    An open `bench` takes the place of the flags. Opening a device leaves this process idle for a second, and
    `meanwhile` may use that to load what `work` will need.
    """
    if bench:
        return [work(bench, bench.clock())]
    started = time.monotonic()
    options.require_one_bench()
    if options.triton is not None:
        with closing(kernels_of(options, listener)) as kernels:
            return [work(kernel, time.monotonic()) for kernel in kernels]
    if options.acl:
        listener.say(f"Opening ACL in {options.acl}. A first run may compile a small program there.")
    devices = [] if options.scheduler else local_devices(options)
    if options.scheduler or len(devices) > 1:
        opener = BenchOpener(options)
        deadline = started + (options.budget or math.inf)
        with closing(_cluster(options.scheduler, devices)) as cluster:
            return run_farm(
                cluster, opener, lambda pooled: work(pooled, started), listener.say, deadline=deadline
            )
    with ExitStack() as stack:
        # Reading a table leaves no idle time, and has no wait at which to notice an interrupt.
        with nullcontext() if options.replay else _loading_ahead(meanwhile):
            opened = stack.enter_context(closing(open_bench(options)))
        return [work(opened, started)]


def introduce(description: Description, listener: Listener) -> None:
    for remark in description.remarks:
        listener.say(remark)
    for warning in (*description.warnings, *description.cautions):
        listener.warn(warning)


def named_workloads(options: ShapeOptions, bench: Bench, listener: Listener) -> list[Workload]:
    """The problems of each SOURCE, lowered for `bench`. With none: the bench's own list, or `general`."""
    setup, recorded = (description := bench.describe()).setup, description.recorded
    if description.usage is not None:
        return [Workload(setup.function, dict(description.usage))]
    if not options.sources and recorded is not None:
        dtypes = set(map(parse_dtype, options.dtypes))
        if not (problems := {p: Usage() for p in recorded if not dtypes or p.dtype in dtypes}):
            raise MlgoError(f"{setup.device} has no cell that --dtype, --for and --no-images allow")
        return [Workload(setup.device, problems)]
    reader, ip = options.reader or setup.reader, options.ip or setup.ip
    if not options.sources and description.keys != SIZES:
        raise MlgoError(f"name a shape CSV with a column for each key: {', '.join(description.keys)}")
    options_here = replace(options, sources=options.sources or [GENERAL], reader=reader, ip=ip)
    workloads = load_workloads(options_here, description.keys)
    if setup.readers and description.on_device:
        workloads = [_of_types_that_run(workload, listener) for workload in workloads]
    if options.sources:
        for line in workloads[0].assumed:
            listener.say(line)
        if left_out := sum(len(workload.left_out) for workload in workloads):
            listener.say(f"Layers left out: {left_out} (`mlgo shapes` says which, and why).")
    return workloads


def _of_types_that_run(workload: Workload, listener: Listener) -> Workload:
    """Our kernels and ACL's have few types. Any other gets one message, and not one for each shape."""
    if not (foreign := sorted({problem.dtype for problem in workload.problems} - set(DTYPES))):
        return workload
    types, near = first_few(foreign, 3), "f16" if "bf16" in foreign else "f32"
    advice = f"which these kernels lack: add --dtype {near}, or name another of {', '.join(DTYPES)}"
    if not (kept := {p: usage for p, usage in workload.problems.items() if p.dtype in DTYPES}):
        raise MlgoError(f"{workload.name} is in {types}, {advice}")
    skipped = count(len(workload.problems) - len(kept), "problem")
    listener.warn(f"skipped {skipped} of {workload.name} in {types}, {advice}")
    return replace(workload, problems=kept)


def deployed_work_groups(bench: Bench, networks: Sequence[Workload], output: Output) -> WorkGroups | None:
    """The rows of ACL's table that are beside a file; None where a race has no use for such a table."""
    if output.work_groups and any(network.layers for network in networks) and isinstance(bench, LayerBench):
        return read_work_groups(output.work_groups)
    return None


def keep_failures(contests: Sequence[Contest], store: Store, setup: int, listener: Listener) -> bool:
    """Store the failures that some races showed, so that no trees repeat them. Whether there were any."""
    news = {(cell.problem, cell.candidate): cell for contest in contests for cell in contest.news}
    store.add(setup, news.values())
    if failed := [cell for cell in news.values() if isinstance(cell.result, Failure)]:
        first, others = failed[0], f", and {count(len(failed) - 1, 'more cell')} failed" if failed[1:] else ""
        listener.warn(
            printable(f"in the race, {first.candidate} on {first.problem} gave {first.result}{others}")
        )
    return bool(failed)


def _cluster(scheduler: str | None, devices: list[str]) -> Cluster:
    if not scheduler:
        return LocalCluster(devices)
    from mlgo.benches.dask import DaskCluster  # which reads all our sources, for their digest

    return DaskCluster(scheduler)


@contextmanager
def _loading_ahead(load: Callable[[], object]) -> Iterator[None]:
    with interrupts.deferred(), ThreadPoolExecutor(1) as background:  # whose thread shares the import lock
        background.submit(import_module, "scipy.sparse.linalg")  # for the planner
        background.submit(load)
        yield
