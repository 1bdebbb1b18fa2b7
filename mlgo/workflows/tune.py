"""`mlgo tune`: collect, train, race, export and report."""

import math
import threading
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from mlgo.acl.files import WorkGroups, add_work_groups
from mlgo.benches.base import Bench
from mlgo.benches.worker import ProcessLostError, Worker
from mlgo.collect.progress import SILENT, Listener, Summary
from mlgo.collect.race import Referee, Window
from mlgo.errors import MlgoError
from mlgo.files import Kind, StrPath, require_outputs, together
from mlgo.gemm.problem import dtypes_of
from mlgo.host import usable_cores
from mlgo.options import CODE, HEURISTICS, CollectOptions
from mlgo.outputs import Output, output_at, warnings_of
from mlgo.report.page import load_templates, write_report
from mlgo.shapes.suites import SUITES
from mlgo.shapes.workload import Workload
from mlgo.store.records import Table
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from mlgo.store.verdicts import Verdict
from mlgo.trees.entry import Entry
from mlgo.trees.load import Chooser
from mlgo.trees.model import write_model
from mlgo.workflows.collect import collect_on, require_a_success, seconds_left
from mlgo.workflows.measuring import deployed_work_groups, named_workload, on_each_bench

# Collection leaves training and the race the usual time of a race, within these shares of the budget.
_RACE_SHARE, _MOST_RACE_SHARE = 1 / 5, 1 / 3
_FEWEST_TRAINING_CORES = 4  # with fewer, a process for training would only take them from the builds
_LEAST_RACE_S = 2.0  # even if training has used up a short budget


@dataclass(frozen=True, slots=True)
class SetupResult:
    summary: Summary
    entries: Sequence[Entry] = ()
    verdicts: Sequence[Verdict] = ()
    work_groups: WorkGroups = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Tuned:
    output: Output
    entries: list[Entry]  # as exported
    results: list[SetupResult]
    work_groups: Path | None  # ACL's table, if real layers were raced

    @property
    def verdicts(self) -> list[tuple[Setup, Verdict]]:
        return [(result.summary.setup, verdict) for result in self.results for verdict in result.verdicts]


def tune(
    options: CollectOptions,
    path: Path | None = None,
    listener: Listener = SILENT,
    *,
    name: str | None = None,
    bench: Bench | None = None,
) -> Tuned:
    """Write the trees to `path`, with their model and report. `name` is that of the function in code.

    A .mlgo file also gets its card and, where real layers are raced, ACL's work-group table.
    """
    output = checked_output(options, path, name)
    beside = (output.model, Kind.MODEL), (output.report, Kind.PAGE)
    require_outputs(*beside, remedy="give -o another name, which gets its own model and report")
    require_outputs((options.store, Kind.STORE), *beside, *output.files, inputs=_inputs(options))
    results = train_and_race(options, output, listener, bench=bench)
    entries = [entry for result in results for entry in result.entries]
    with together(), Store(options.store) as store:
        tuned = export_results(output, results, listener)
        write_model(output.model, entries)
        write_report(
            output.report, store, results[0].summary.setup_id, entries, model=output.model, output=output
        )
    return tuned


def checked_output(options: CollectOptions, path: Path | None, name: str | None) -> Output:
    """The output at `path`, or the default. Raises if the flags alone show that it cannot hold the trees."""
    output = output_at(path or (CODE if options.bench else HEURISTICS), name, by_default=path is None)
    output.require_replaceable(_inputs(options))
    if options.bench:
        output.require_any_candidate(options.bench.name)
    return output


def train_and_race(
    options: CollectOptions, output: Output | None, listener: Listener, *, bench: Bench | None = None
) -> list[SetupResult]:
    """One result for each model of device. Only the store is written. `output` is where the trees will go."""
    with closing(Trainer(own_process=usable_cores() >= _FEWEST_TRAINING_CORES)) as trainer:

        def work(bench: Bench, started: float) -> SetupResult:
            return _tune_on(bench, trainer, options, output, started, listener)

        results = on_each_bench(options, work, listener, bench=bench, meanwhile=_load_ahead)
    require_a_success([result.summary for result in results], options)
    # A farm has a setup for each model of GPU. If one comes with two drivers, the first has its say.
    trained = {result.summary.setup.ip: result for result in reversed(results) if result.entries}
    if not trained:
        raise MlgoError("no problem has a time, so there is nothing to train on")
    return list(reversed(trained.values()))


def export_results(output: Output, results: list[SetupResult], listener: Listener) -> Tuned:
    """Write the trees, and ACL's work-group table if there is one. Code takes the first device."""
    written = results if output.holds_many_devices else results[:1]
    if len(written) < len(results):
        listener.warn(
            f"code is for one device, so {output.path} has only the trees of {results[0].summary.setup}. "
            "The model has them all: `mlgo export` chooses with --ip"
        )
    table = output.work_groups if results[0].work_groups else None
    with together():
        entries = output.write([entry for result in written for entry in result.entries])
        if table:
            add_work_groups(table, results[0].work_groups)
    for warning in warnings_of(entries):
        listener.warn(warning)
    return Tuned(output, entries, results, table)


class Trainer:
    """Trains here, or in a worker that loads scikit-learn while the device is still being timed."""

    def __init__(self, *, own_process: bool) -> None:
        self._worker = Worker("mlgo.learn.train", "training", {"OPENBLAS_NUM_THREADS": "1"})
        self._own_process, self._lock = own_process, threading.Lock()  # on a farm, each setup has a thread
        if own_process:
            self._worker.start()

    def train(self, table: Table, **options: Any) -> list[Entry]:
        """The entries that `learn.train.train` gives."""
        if not self._own_process:
            from mlgo.learn.train import train

            return train(table, **options)
        try:
            with self._lock:
                entries: list[Entry] = self._worker.call("train", table, options, timeout=math.inf)
        except ProcessLostError as error:
            raise MlgoError(f"{error}. The timings are stored, and `mlgo train` tries again") from None
        return entries

    def close(self) -> None:
        self._worker.close()


def _inputs(options: CollectOptions) -> list[StrPath]:
    return [path for path in (*options.sources, options.replay, options.bench) if path and path not in SUITES]


def _load_ahead() -> None:
    import_module("scipy.spatial.distance")  # for the race's single candidate, and its interval
    load_templates()


def _tune_on(
    bench: Bench,
    trainer: Trainer,
    options: CollectOptions,
    output: Output | None,
    started: float,
    listener: Listener,
) -> SetupResult:
    description, workload = bench.describe(), named_workload(options, bench, listener)
    work_groups: WorkGroups = {}
    if output:
        inspected = bench.inspect(dict.fromkeys(workload.problems, ())).items()
        offered = {p.dtype: x.offer.levels[options.level] for p, x in inspected if not x.obstacle}
        output.require_room(description.setup.ip, offered)
        work_groups = deployed_work_groups(bench, workload, output, adding=True)
    seconds = seconds_left(bench, options, started)
    end = math.inf if seconds is None else bench.clock() + seconds
    if seconds and description.on_device:
        seconds -= min(max(description.race_s, _RACE_SHARE * seconds), _MOST_RACE_SHARE * seconds)
    summary = collect_on(bench, workload, options, seconds, listener, for_file=True)
    if not summary.timed:
        return SetupResult(summary)

    with Store(options.store, write=True) as store:
        while True:
            table = _without(store.table(summary.setup_id), summary.unlisted)
            entries = trainer.train(
                table, reader=options.reader, images=not options.no_images, seed=options.seed
            )
            listener.say("Checking the result on fresh timings.")
            referee = Referee(bench, options, _race_window(bench, end), listener)
            verdicts, sizes = referee.verdicts(workload, _choosers(workload, entries), table, work_groups)
            # A choice that fails must not reach the file, and training avoids a failure that the store has.
            times, failed = table.times, referee.failed_choices
            if not (news := [x for x in failed if times.get(x.problem, {}).get(x.candidate) != math.inf]):
                break
            store.add(summary.setup_id, news)
            for cell in news:
                listener.warn(f"dropped {cell.candidate} on {cell.problem}: the race gave {cell.result}")
        if summary.unlisted:
            unlisted = {"are no longer listed": len(summary.unlisted)}
            entries = [replace(entry, left_out=entry.left_out | unlisted) for entry in entries]
        for verdict in verdicts:
            store.add_verdict(summary.setup_id, verdict)
    return SetupResult(summary, entries, verdicts, sizes)


def _without(table: Table, labels: Collection[str]) -> Table:
    if not labels:
        return table
    rows = ((p, {c: time for c, time in row.items() if c not in labels}) for p, row in table.times.items())
    return replace(table, times={problem: row for problem, row in rows if row})


def _race_window(bench: Bench, end: float) -> Window:
    """The time for the race. With no budget, that is its usual time, or as long as an interval needs."""
    now = bench.clock()
    if end == math.inf:
        return Window(now + bench.describe().race_s)
    end = max(end, now + _LEAST_RACE_S)
    return Window(end, end)


def _choosers(workload: Workload, entries: Sequence[Entry]) -> dict[str, Chooser | str]:
    trained = {entry.dtype: Chooser.of(entry) for entry in entries}
    named = dtypes_of(workload.problems)
    return {dtype: trained.get(dtype, f"no {dtype} problem has a time yet") for dtype in named}
