"""`mlgo tune`: collect, train, race, export and report."""

import math
import time
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path

from mlgo.acl.files import add_work_groups
from mlgo.benches.base import Bench, WorkGroups
from mlgo.collect.progress import SILENT, Listener, Summary
from mlgo.collect.race import Referee, Window, deploy, deployed_work_groups, work_groups_path
from mlgo.errors import MlgoError
from mlgo.files import write_file
from mlgo.gemm.config import Candidate
from mlgo.gemm.problem import dtypes_of
from mlgo.learn.dataset import dataset
from mlgo.learn.forest import overrule
from mlgo.options import MODEL, REPORT, CollectOptions
from mlgo.report.page import load_templates, write_report
from mlgo.shapes.workload import Workload
from mlgo.store.records import Setup, Table
from mlgo.store.store import Store
from mlgo.store.verdicts import Verdict, add_verdict
from mlgo.trees.entry import Entry
from mlgo.trees.export import is_code
from mlgo.trees.load import Chooser
from mlgo.trees.model import write_model
from mlgo.workflows.benches import on_each_bench
from mlgo.workflows.collect import collect_on, require_a_success, seconds_left
from mlgo.workflows.export import export_with_warnings
from mlgo.workflows.trainer import Trainer
from mlgo.workflows.tune_files import (
    beside,
    default_output,
    require_dotmlgo,
    require_exportable,
    require_tune_outputs,
)
from mlgo.workflows.workload import named_workload

# Collection leaves training and the race the usual time of a race and a fifth of the budget, or else a third.
_RACE_SHARE, _MOST_RACE_SHARE = 1 / 5, 1 / 3
_LEAST_RACE_S = 2.0  # even if training has used up a short budget


@dataclass(frozen=True, slots=True)
class SetupResult:
    summary: Summary
    entries: Sequence[Entry] = ()
    verdicts: Sequence[Verdict] = ()
    work_groups: WorkGroups = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Tuned:
    entries: list[Entry]  # as exported
    results: list[SetupResult]
    work_groups: Path | None  # ACL's table, if real layers were raced

    @property
    def verdicts(self) -> list[tuple[Setup, Verdict]]:
        return [(result.summary.setup, verdict) for result in self.results for verdict in result.verdicts]


def tune(
    options: CollectOptions,
    output: Path | None = None,
    listener: Listener = SILENT,
    *,
    name: str | None = None,
) -> Tuned:
    """Writes `output`, and beside it its model and report. The working folder gets a copy of those two.

    A .mlgo file also gets its card and, where real layers are raced, ACL's work-group table. `name` is that
    of the function in code.
    """
    output = output or default_output(options)
    require_exportable(options, output, name)
    require_tune_outputs(options, output)
    results = train_and_race(options, output, listener)

    entries = [entry for result in results for entry in result.entries]
    model, report = beside(output, MODEL), beside(output, REPORT)
    write_model(MODEL, entries)
    exported, table = export_results(output, results, name, listener)
    write_model(model, entries)  # only now, so that a file that could not be replaced keeps its own
    with Store(options.store) as store:
        setup_id = results[0].summary.setup_id
        write_report(report, store, setup_id, entries, model=model, heuristics=output, name=name)
    write_file(REPORT, report.read_bytes())  # not a link, through which `mlgo report` would replace it
    return Tuned(exported, results, table)


def train_and_race(options: CollectOptions, output: Path | None, listener: Listener) -> list[SetupResult]:
    """One result for each model of device. Only the store is written. `output` is where the trees will go."""
    started = time.monotonic()
    with closing(Trainer()) as trainer:
        results = on_each_bench(
            options,
            lambda bench: _tune_on(bench, trainer, options, output, started, listener),
            listener,
            _load_ahead,
        )
    require_a_success([result.summary for result in results], options)
    # A farm has a setup for each model of GPU. If one comes with two drivers, the first has its say.
    trained = {result.summary.setup.ip: result for result in reversed(results) if result.entries}
    if not trained:
        raise MlgoError("no problem has a time, so there is nothing to train on")
    return list(reversed(trained.values()))


def export_results(
    output: Path, results: Sequence[SetupResult], name: str | None, listener: Listener
) -> tuple[list[Entry], Path | None]:
    """The entries as exported, and ACL's work-group table if one was written. Code takes the first device."""
    if is_code(output) and results[1:]:
        results = results[:1]
        listener.warn(
            f"code is for one device, so {output} has only the trees of {results[0].summary.setup}. "
            "The model has them all: `mlgo export` chooses with --ip"
        )
    exported = export_with_warnings(output, [e for result in results for e in result.entries], name=name)
    if is_code(output) or not results[0].work_groups:
        return exported, None
    add_work_groups(work_groups_path(output), results[0].work_groups)
    return exported, work_groups_path(output)


def _load_ahead() -> None:
    import_module("scipy.spatial.distance")  # for the race's single candidate, and its interval
    load_templates()


def _tune_on(
    bench: Bench,
    trainer: Trainer,
    options: CollectOptions,
    output: Path | None,
    started: float,
    listener: Listener,
) -> SetupResult:
    workload = named_workload(options, bench, listener)
    work_groups: WorkGroups = {}
    if output and not is_code(output):
        require_dotmlgo(bench, workload, options, output)
        work_groups = deployed_work_groups(bench, workload, output, adding=True)
    seconds = seconds_left(bench, options, started)
    end = math.inf if seconds is None else time.monotonic() + seconds
    if seconds and bench.traits.on_device:
        seconds -= min(bench.traits.race_s + _RACE_SHARE * seconds, _MOST_RACE_SHARE * seconds)
    summary = collect_on(bench, workload, options, seconds, listener, for_file=True)
    if not summary.timed:
        return SetupResult(summary)

    with Store(options.store, write=True) as store:
        table = _without(store.table_with_noise(summary.setup_id), summary.unlisted)
        entries = trainer.train(table, reader=options.reader, images=not options.no_images, seed=options.seed)
        if summary.unlisted:
            unlisted = {"are no longer listed": len(summary.unlisted)}
            entries = [replace(entry, left_out=entry.left_out | unlisted) for entry in entries]
        listener.say("Checking the result on fresh timings.")
        referee = Referee(bench, options, options.seed, _race_window(bench, end), listener)
        verdicts = list(
            referee.verdicts(workload, _choosers(workload, entries), table, work_groups, concede=True)
        )
        entries = [_as_raced(entry, verdicts, table, options) for entry in entries]
        verdicts, work_groups = deploy(bench, _choosers(workload, entries), verdicts)
        for verdict in verdicts:
            add_verdict(store, summary.setup_id, verdict)
    return SetupResult(summary, entries, verdicts, work_groups)


def _without(table: Table, labels: Collection[str]) -> Table:
    if not labels:
        return table
    rows = ((p, {c: time for c, time in row.items() if c not in labels}) for p, row in table.times.items())
    return replace(table, times={problem: row for problem, row in rows if row})


def _race_window(bench: Bench, end: float) -> Window:
    """With no budget, the race takes its usual time, or as long as an interval needs."""
    now = time.monotonic()
    if end == math.inf:
        return Window(now + bench.traits.race_s)
    end = max(end, now + _LEAST_RACE_S)
    return Window(end, end)


def _choosers(workload: Workload, entries: Sequence[Entry]) -> dict[str, Chooser | str]:
    trained = {entry.dtype: Chooser.of(entry) for entry in entries}
    named = dtypes_of(workload.problems)
    return {dtype: trained.get(dtype, f"no {dtype} problem has a time yet") for dtype in named}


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
