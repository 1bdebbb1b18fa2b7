"""`mlgo tune`: collect, train, race, export and report."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlgo.acl.work_groups import add_work_groups
from mlgo.collect.summary import Summary
from mlgo.errors import MlgoError
from mlgo.files import require_outputs, write_file
from mlgo.gemm.candidate import Candidate
from mlgo.gemm.problem import DTYPES
from mlgo.heuristics.choosers import Chooser
from mlgo.heuristics.export import exported_files, require_named
from mlgo.heuristics.model import Entry, write_model
from mlgo.kinds import Kind
from mlgo.learn.dataset import dataset
from mlgo.learn.overrule import overrule
from mlgo.options import HEURISTICS, MODEL, REPORT, CollectOptions
from mlgo.shapes.sources import Workload
from mlgo.shapes.suites import SUITES
from mlgo.timings.bench import Bench, WorkGroups
from mlgo.timings.records import Table
from mlgo.timings.setup import Setup
from mlgo.timings.store import Store
from mlgo.timings.verdicts import Verdict, add_verdict
from mlgo.workflows.benches import on_each_bench
from mlgo.workflows.collect import collect_on, require_a_success, seconds_left
from mlgo.workflows.deploying import deploy, deployed_work_groups, work_groups_path
from mlgo.workflows.export import export_with_warnings
from mlgo.workflows.listener import SILENT, Listener
from mlgo.workflows.racing import Referee, Window
from mlgo.workflows.workload import named_workload

# Collection leaves training and the race the usual time of a race and a fifth of the budget, or else a third.
_RACE_SHARE, _MOST_RACE_SHARE = 1 / 5, 1 / 3
_LEAST_RACE_S = 2.0  # even if training has used up a short budget


@dataclass(frozen=True, slots=True)
class Tuned:
    entries: list[Entry]  # as exported
    verdicts: list[tuple[Setup, Verdict]]
    work_groups: Path | None  # ACL's table, if real layers were raced


@dataclass(frozen=True, slots=True)
class _SetupResult:
    summary: Summary
    entries: Sequence[Entry] = ()
    verdicts: Sequence[Verdict] = ()
    work_groups: WorkGroups = field(default_factory=dict)


def tune(options: CollectOptions, output: Path = HEURISTICS, listener: Listener = SILENT) -> Tuned:
    """Writes `output`, and beside it its card, model and report. The working folder gets a copy of those two.

    Where real layers are raced, ACL's work-group table goes beside `output` too.
    """
    started = time.monotonic()
    _check_outputs(options, output)
    results = on_each_bench(
        options, lambda bench: _tune_on(bench, options, output, started, listener), listener
    )
    require_a_success([result.summary for result in results], options)
    # A farm has a setup for each model of GPU. If one comes with two drivers, the first has its say.
    trained = {result.summary.setup.ip: result for result in reversed(results) if result.entries}
    if not (kept := list(reversed(trained.values()))):
        raise MlgoError("no problem has a time, so there is nothing to train on")

    from mlgo.report.page import write_report  # matplotlib takes a second, so mistakes are told first

    entries = [entry for result in kept for entry in result.entries]
    model, report = beside(output, MODEL), beside(output, REPORT)
    write_model(MODEL, entries)
    exported = export_with_warnings(output, entries)
    write_model(model, entries)  # only now, so that a file that could not be replaced keeps its own
    table = work_groups_path(output) if kept[0].work_groups else None
    if table:
        add_work_groups(table, kept[0].work_groups)
    with Store(options.store) as store:
        write_report(report, store, kept[0].summary.setup_id, entries, model=model, heuristics=output)
    write_file(REPORT, report.read_bytes())  # not a link, through which `mlgo report` would replace it
    return Tuned(
        exported, [(result.summary.setup, verdict) for result in kept for verdict in result.verdicts], table
    )


def beside(output: Path, name: Path) -> Path:
    """Where a .mlgo file keeps its own model or report, so that networks can share a folder."""
    return Path(f"{output}.{name}")


def _tune_on(
    bench: Bench, options: CollectOptions, output: Path, started: float, listener: Listener
) -> _SetupResult:
    require_named(bench.setup.ip)
    workload = named_workload(options, bench, listener)
    work_groups = deployed_work_groups(bench, workload, output, adding=True)
    seconds = seconds_left(bench, options, started)
    end = math.inf if seconds is None else time.monotonic() + seconds
    if seconds and bench.traits.on_device:
        seconds -= min(bench.traits.race_s + _RACE_SHARE * seconds, _MOST_RACE_SHARE * seconds)
    summary = collect_on(bench, workload, options, seconds, listener)
    if not summary.timed:
        return _SetupResult(summary)

    from mlgo.learn.training import train  # scikit-learn takes a second too

    with Store(options.store, write=True) as store:
        table = store.table_with_noise(summary.setup_id)
        entries = train(table, reader=options.reader, images=not options.no_images, seed=options.seed)
        listener.say(f"Racing the file on {workload.name}.")
        referee = Referee(bench, options, options.seed, _race_window(bench, end), listener)
        verdicts = list(
            referee.verdicts(workload, _choosers(workload, entries), table, work_groups, concede=True)
        )
        entries = [_as_raced(entry, verdicts, table, options) for entry in entries]
        verdicts, work_groups = deploy(bench, _choosers(workload, entries), verdicts)
        for verdict in verdicts:
            add_verdict(store, summary.setup_id, verdict)
    return _SetupResult(summary, entries, verdicts, work_groups)


def _race_window(bench: Bench, end: float) -> Window:
    """With no budget, the race takes its usual time, or as long as an interval needs."""
    now = time.monotonic()
    if end == math.inf:
        return Window(now + bench.traits.race_s)
    end = max(end, now + _LEAST_RACE_S)
    return Window(end, end)


def _choosers(workload: Workload, entries: Sequence[Entry]) -> dict[str, Chooser | str]:
    trained = {entry.dtype: Chooser.of(entry) for entry in entries}
    named = {problem.dtype for problem in workload.problems}
    return {
        dtype: trained.get(dtype, f"no {dtype} problem has a time yet") for dtype in DTYPES if dtype in named
    }


def _as_raced(entry: Entry, verdicts: Sequence[Verdict], table: Table, options: CollectOptions) -> Entry:
    """With the baseline on each problem where the race gave it that."""
    raced = (x for verdict in verdicts if verdict.dtype == entry.dtype for x in verdict.race.problems)
    if changes := {
        x.problem: Candidate(x.candidate)
        for x in raced
        if x.candidate == x.baseline != entry.choose(x.problem)
    }:
        return overrule(entry, changes, dataset(table, entry.dtype, entry.reader, not options.no_images))
    return entry


def _check_outputs(options: CollectOptions, output: Path) -> None:
    """Find now what could fail at the end, so that no measuring is wasted."""
    require_outputs(
        (options.store, Kind.STORE),
        (MODEL, Kind.MODEL),
        (REPORT, Kind.PAGE),
        *exported_files(output),
        (beside(output, MODEL), Kind.MODEL),
        (beside(output, REPORT), Kind.PAGE),
        inputs=[path for path in (*options.sources, options.replay) if path and path not in SUITES],
    )
