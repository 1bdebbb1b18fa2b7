"""Runs a workflow's measuring on whatever the flags name: one device, or each setup of a farm."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from importlib import import_module
from typing import TypeVar

from mlgo import interrupts
from mlgo.benches.base import Bench
from mlgo.benches.dask import DaskCluster, LocalCluster
from mlgo.benches.opening import BenchOpener, local_devices, open_bench
from mlgo.benches.pool import run_farm
from mlgo.collect.progress import Listener
from mlgo.options import BenchOptions

T = TypeVar("T")


def on_each_bench(
    options: BenchOptions,
    work: Callable[[Bench], T],
    listener: Listener,
    meanwhile: Callable[[], object] = lambda: None,
) -> list[T]:
    """Opening a device leaves this process idle for a second. `meanwhile` may load what `work` will need."""
    options.require_one_bench()
    if options.acl:
        listener.say(f"Opening ACL in {options.acl}. A first run may compile a small program there.")
    devices = [] if options.scheduler else local_devices(options)
    if options.scheduler or len(devices) > 1:
        opener = BenchOpener(options)
        with closing(
            DaskCluster(options.scheduler) if options.scheduler else LocalCluster(devices)
        ) as cluster:
            return run_farm(cluster, opener, work, listener.say)
    with ExitStack() as stack:
        # Reading a table leaves no idle time, and has no wait at which to notice an interrupt.
        with nullcontext() if options.replay else _loading_ahead(meanwhile):
            bench = stack.enter_context(closing(open_bench(options)))
        return [work(bench)]


@contextmanager
def _loading_ahead(load: Callable[[], object]) -> Iterator[None]:
    with interrupts.deferred(), ThreadPoolExecutor(1) as background:  # whose thread shares the import lock
        background.submit(import_module, "scipy.sparse.linalg")  # for the planner
        background.submit(load)
        yield


def introduce(bench: Bench, listener: Listener) -> None:
    for remark in bench.remarks:
        listener.say(remark)
    for warning in (*bench.warnings, *bench.cautions):
        listener.warn(warning)
