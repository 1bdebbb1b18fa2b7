"""`mlgo collect`: from its flags to a summary for each setup."""

import time
from collections.abc import Sequence

from mlgo.benches.base import Bench
from mlgo.collect import collect as collector
from mlgo.collect.progress import SILENT, Listener, Summary
from mlgo.errors import MlgoError
from mlgo.files import Kind, require_outputs
from mlgo.options import CollectOptions
from mlgo.shapes.workload import Workload
from mlgo.store.records import Setup
from mlgo.store.store import Store
from mlgo.text import count
from mlgo.workflows.benches import introduce, on_each_bench
from mlgo.workflows.workload import background_problems, growth, named_workload

_LEAST_BUDGET_S = 1.0  # starting up counts, but must not leave a short budget with nothing
_BACKGROUND_SHARE, _ACL_BACKGROUND_SHARE = 0.1, 0.2  # of the budget, for shapes of `general`


def collect(options: CollectOptions, listener: Listener = SILENT) -> list[Summary]:
    """A summary whose `timed` is zero leaves nothing to train on."""
    started = time.monotonic()
    require_outputs((options.store, Kind.STORE))

    def work(bench: Bench) -> Summary:
        workload = named_workload(options, bench, listener)
        return collect_on(bench, workload, options, seconds_left(bench, options, started), listener)

    summaries = on_each_bench(options, work, listener)
    require_a_success(summaries, options)
    return summaries


def seconds_left(bench: Bench, options: CollectOptions, started: float) -> float | None:
    """Of the budget of a command that `started` then; None if it has no limit in time."""
    if options.budget is None and (options.level == "exhaustive" or options.max_measurements is not None):
        return None
    budget = options.budget or bench.traits.budget_s
    return max(budget - (time.monotonic() - started), min(budget, _LEAST_BUDGET_S))


def collect_on(
    bench: Bench,
    workload: Workload,
    options: CollectOptions,
    seconds: float | None,
    listener: Listener,
    *,
    for_file: bool = False,
) -> Summary:
    with Store(options.store, write=True) as store:
        listener.say(f"Timing {count(len(workload.problems), 'distinct GEMM')} on {bench.setup.device}.")
        listener.detail(f"The timings are kept under the setup {bench.setup}.")
        introduce(bench, listener)
        _remark_on_a_new_setup(bench.setup, store, options, listener)
        for_acl = (options.reader or bench.setup.reader) == "acl"
        bench.expect_layers(workload.layers)
        summary = collector.collect(
            bench,
            store,
            workload.problems,
            level=options.level,
            seconds=seconds,
            max_measurements=options.max_measurements,
            seed=options.seed,
            retry_failed=options.retry_failed,
            progress=listener.progress,
            background=background_problems(options, bench, workload, for_file=for_file),
            background_share=_ACL_BACKGROUND_SHARE if for_acl else _BACKGROUND_SHARE,
            growth=growth(options, bench, workload),
            is_network=workload.is_network,
        )
    listener.collected(summary)
    return summary


def require_a_success(summaries: Sequence[Summary], options: CollectOptions) -> None:
    """Raise if no problem has a time, unless a limit ended a run that was getting somewhere."""
    if any(summary.timed for summary in summaries):
        return
    if not (tried := [summary for summary in summaries if summary.cells]):
        raise MlgoError("every problem was skipped, so nothing was measured: name some that can run here")
    if all(summary.complete for summary in tried):
        raise MlgoError(
            f"every cell of these problems in {options.store} has failed: --retry-failed tries again"
        )
    if not any(summary.measured for summary in tried):
        raise MlgoError("nothing was measured in the time: give a larger --budget, or smaller problems")


def _remark_on_a_new_setup(setup: Setup, store: Store, options: CollectOptions, listener: Listener) -> None:
    others = store.setups()
    if not others or setup in others.values():
        return
    number, nearest = min(reversed(others.items()), key=lambda other: len(setup.differences(other[1])))
    listener.say(f"The timings in {options.store} are of other kernels, drivers or devices: none is used.")
    listener.detail(
        f"This is a new setup, and shares no timing with setup {number}: it has "
        f"{'; '.join(setup.differences(nearest))}. Other commands choose with --setup."
    )
