"""`mlgo collect`: from its flags to a summary for each setup."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mlgo.benches.base import Bench, LayerBench
from mlgo.collect import collect as collector
from mlgo.collect.progress import SILENT, Listener, Summary
from mlgo.collect.recheck import Recheck, recheck
from mlgo.errors import MlgoError
from mlgo.files import Kind, require_outputs
from mlgo.gemm.config import Candidate
from mlgo.gemm.keys import SIZES
from mlgo.gemm.problem import DTYPES, Problem, dtypes_of
from mlgo.options import CollectOptions, ShapeOptions
from mlgo.shapes.suites import GENERAL, RANDOM, further_problems
from mlgo.shapes.workload import joined, load_workload
from mlgo.store.records import Cell, Failure, Table, Usage
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from mlgo.store.workload import Workload
from mlgo.text import count, first_few, printable
from mlgo.workflows.measuring import introduce, named_workloads, on_each_bench

_LEAST_BUDGET_S = 1.0  # starting up counts, but must not leave a short budget with nothing
_RECHECK_SHARE = 0.5  # of the budget, at most
_NAMED = 3  # of the stale candidates
_SAMPLE_STEP = 3  # every third problem of `general`, by work


def collect(
    options: CollectOptions, listener: Listener = SILENT, *, bench: Bench | None = None
) -> list[Summary]:
    """Time the problems that the flags name. A summary whose `timed` is zero leaves nothing to train on."""
    require_outputs((options.store, Kind.STORE))

    def work(bench: Bench, started: float) -> Summary:
        workload = joined(named_workloads(options, bench, listener))
        drop_stale_timings(bench, options, started, listener)
        return collect_on(bench, workload, options, seconds_left(bench, options, started), listener)

    summaries = on_each_bench(options, work, listener, bench=bench)
    require_a_success(summaries, options)
    return summaries


def seconds_left(bench: Bench, options: CollectOptions, started: float) -> float | None:
    """What is left of the budget of a command that `started` then; None if it has no limit in time."""
    if options.budget is None and (options.level == "exhaustive" or options.max_measurements is not None):
        return None
    budget = bench.describe().allowance_s or options.budget or bench.describe().budget_s
    return max(budget - (bench.clock() - started), min(budget, _LEAST_BUDGET_S))


def drop_stale_timings(bench: Bench, options: CollectOptions, started: float, listener: Listener) -> bool:
    """Drop the stored timings of the user's candidates that no longer give them. Whether there were any."""
    description = bench.describe()
    if not (description.is_users and options.store.exists()):
        return False
    deadline = bench.clock() + _RECHECK_SHARE * (seconds_left(bench, options, started) or math.inf)
    with Store(options.store, write=True) as store:
        if (setup := store.find(description.setup)) is None:
            return False
        table, has_dropped = store.table(setup), False
        for dtype in dtypes_of(table.times):
            part = replace(table, times={p: row for p, row in table.times.items() if p.dtype == dtype})
            found = recheck(bench, part, _steady_failures(store, setup, part), deadline, options.seed)
            with store.together(write=True):
                store.forget(setup, dtype, found.stale)
                store.add(setup, found.failures)
            _report(found, dtype, listener)
            has_dropped |= bool(found.stale)
    return has_dropped


def collect_on(
    bench: Bench,
    workload: Workload,
    options: CollectOptions,
    seconds: float | None,
    listener: Listener,
    *,
    for_file: bool = False,
    incumbents: Mapping[Problem, Candidate] = {},
) -> Summary:
    """Collect on one bench. Where time is the only limit, other shapes may join those of the workload.

    `general` then grows while the budget lasts. And a file that is made now gets a sample of `general`, which
    keeps a network's trees from harming other shapes.
    """
    description = bench.describe()
    if isinstance(bench, LayerBench):
        bench.use_layers(workload.layers)
    by_time_alone = seconds is not None and options.max_measurements is None
    samples = by_time_alone and for_file and description.runs_any_shape
    grows = by_time_alone and description.on_device and not workload.is_network
    with Store(options.store, write=True) as store:
        noun = "distinct GEMM" if description.keys == SIZES else "distinct problem"
        if kernel := description.setup.kernel:
            noun = "key"
        subject = count(len(workload.problems), noun) + (kernel and f" of {kernel}")
        listener.say(f"Timing {subject} on {description.setup.device}.")
        listener.detail(f"The timings are kept under the setup {description.setup}.")
        introduce(description, listener)
        _remark_on_a_new_setup(description.setup, store, options, listener)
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
            background=sample_of_general(workload) if samples else None,
            growth=_further_problems if grows else None,
            is_network=workload.is_network,
            incumbents=incumbents,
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


def sample_of_general(workload: Workload) -> dict[Problem, Usage]:
    if not (dtypes := sorted({problem.dtype for problem in workload.problems} & set(DTYPES))):
        return {}
    problems = load_workload(ShapeOptions(sources=[GENERAL], dtypes=dtypes)).problems
    by_work = sorted(problems, key=lambda problem: (problem.dtype, -problem.flops))
    return {problem: problems[problem] for problem in by_work[::_SAMPLE_STEP]}


def _steady_failures(store: Store, setup: int, table: Table) -> list[Cell]:
    """The cells that have failed and never worked, but for those that would cost a wait to try again."""
    cells = list(
        store.results(setup, [problem for problem, row in table.times.items() if math.inf in row.values()])
    )
    worked = {(cell.problem, cell.candidate) for cell in cells if cell.time_us < math.inf}
    return [
        cell
        for cell in cells
        if isinstance(cell.result, Failure)
        and not (cell.result.skip or cell.result.hung or (cell.problem, cell.candidate) in worked)
    ]


def _report(found: Recheck, dtype: str, listener: Listener) -> None:
    if found.stale:
        evidence = first_few([f"{label} {why}" for label, why in found.stale.items()], _NAMED, "; ")
        listener.say(
            f"The stored {dtype} timings of {count(len(found.stale), 'candidate')} no longer reproduce, so "
            f"they are dropped and taken again: {evidence}."
        )
    for cell in found.failures[:1]:
        listener.warn(
            printable(f"{cell.candidate} ran on {cell.problem} before, and now gives {cell.result}")
        )
    if found.unchecked:
        listener.warn(
            f"the time ran out before the stored {dtype} timings of "
            f"{count(len(found.unchecked), 'candidate')} were checked: if the kernels have changed, "
            "give a larger --budget"
        )


def _further_problems(dtype: str, flops_per_us: float) -> dict[Problem, Usage]:
    return {replace(problem, dtype=dtype): RANDOM for problem in further_problems(flops_per_us)}


def _remark_on_a_new_setup(setup: Setup, store: Store, options: CollectOptions, listener: Listener) -> None:
    others = {number: other for number, other in store.setups().items() if other.kernel == setup.kernel}
    if not others or setup in others.values():
        return
    number, nearest = min(reversed(others.items()), key=lambda other: len(setup.differences(other[1])))
    others_are = (
        "another version of it, or another GPU" if setup.kernel else "other kernels, drivers or devices"
    )
    listener.say(f"The timings in {options.store} are of {others_are}: none is used.")
    listener.detail(
        f"This is a new setup, and shares no timing with setup {number}: "
        f"{setup.news_since(nearest)}. Other commands choose with --setup."
    )
