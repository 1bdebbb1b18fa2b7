"""`mlgo tune`: collect, train, race against the incumbent, export and report."""

import math
import threading
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from mlgo.acl.files import WorkGroups, add_work_groups
from mlgo.benches.base import Bench
from mlgo.benches.worker import ProcessLostError, Worker
from mlgo.collect.progress import SILENT, Listener, Summary
from mlgo.collect.referee import Contest, Entrant, Referee, Window
from mlgo.errors import MlgoError
from mlgo.files import Kind, StrPath, locked, require_outputs, together
from mlgo.host import usable_cores
from mlgo.options import CODE, HEURISTICS, CollectOptions
from mlgo.outputs import Output, output_at, warnings_of
from mlgo.report.page import load_templates, write_report
from mlgo.shapes.suites import SUITES
from mlgo.shapes.workload import joined
from mlgo.store.records import Table
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from mlgo.store.verdicts import Verdict
from mlgo.store.workload import Workload, problems_of
from mlgo.trees.entry import Entry, in_order
from mlgo.trees.load import Chooser
from mlgo.trees.model import write_model
from mlgo.workflows.challenge import Challenger, Decision, with_decision
from mlgo.workflows.collect import collect_on, require_a_success, seconds_left
from mlgo.workflows.incumbent import Agenda, agenda_for, read_incumbent
from mlgo.workflows.measuring import deployed_work_groups, keep_failures, on_each_bench

# Collection leaves training and the race the usual time of a race, within these shares of the budget.
_RACE_SHARE, _MOST_RACE_SHARE = 1 / 5, 1 / 3
_FEWEST_TRAINING_CORES = 4  # with fewer, a process for training would only take them from the builds
_MOST_RACES = 3  # each after the first follows a failure
_LEAST_RACE_S = 2.0  # even if training has used up a short budget


@dataclass(frozen=True, slots=True)
class SetupResult:
    summary: Summary
    decisions: Sequence[Decision] = ()  # for the data types that were tuned
    verdicts: Sequence[Verdict] = ()  # for every network and type that the file has for this device
    work_groups: WorkGroups = field(default_factory=dict)
    is_upgrade: bool = False  # so those sizes take the place of the ones that were deployed


@dataclass(frozen=True, slots=True)
class Tuned:
    output: Output
    entries: list[Entry]  # as the model has them
    results: list[SetupResult]
    written: list[Path]  # of the file and ACL's table, those that have changed
    is_new: bool  # there was no incumbent

    @property
    def is_unchanged(self) -> bool:
        return self.output.path not in self.written

    @property
    def work_groups(self) -> Path | None:
        """ACL's table, if real layers were raced."""
        return self.output.work_groups if any(result.work_groups for result in self.results) else None

    @property
    def verdicts(self) -> list[tuple[Setup, Verdict]]:
        return [(result.summary.setup, verdict) for result in self.results for verdict in result.verdicts]


def tune(
    options: CollectOptions,
    path: Path | None = None,
    listener: Listener = SILENT,
    *,
    name: str | None = None,
    fresh: bool = False,
    bench: Bench | None = None,
) -> Tuned:
    """Add to the file at `path`, or with `fresh` replace it, and write its model and report.

    A .mlgo file also gets its card and, where real layers are raced, ACL's work-group table. `name` is that
    of the function in code.
    """
    output = checked_output(options, path or (CODE if options.bench else HEURISTICS), name)
    _require_files(output, options)
    with locked(output.path):
        earlier = _entries_now(output, fresh=fresh)
    _require_files(output, options)  # again, since the model may have been found under its other name
    results = train_and_race(options, output, [] if fresh else earlier, listener, fresh=fresh, bench=bench)

    with locked(output.path), together(), Store(options.store, write=True) as store:
        # Another run may have written meanwhile. Even `fresh` drops only what was there at the start.
        before = [entry for entry in _entries_now(output, fresh=fresh) if not (fresh and entry in earlier)]
        entries, written = _with_results(before, earlier, results, store), []
        if fresh or _as_exported(output, entries) != _as_exported(output, before) or output.is_renamed:
            export(output, entries, results, listener)
            written.append(output.path)
        if export_work_groups(output, results) and output.work_groups:
            written.append(output.work_groups)
        if entries != before:
            write_model(output.model, entries)
        summary = results[0].summary
        raced = [replace(e, setup=summary.setup) for e in entries if e.ip in (summary.setup.ip, "")]
        write_report(output.report, store, summary.setup_id, raced, model=output.model, output=output)
    return Tuned(output, entries, results, written, is_new=not before)


def checked_output(options: CollectOptions, path: Path, name: str | None) -> Output:
    """The output at `path`. Raises if the flags alone show that it cannot hold the trees."""
    output = output_at(path, name)
    remedy = "give the output another name. Even --fresh replaces only mlgo's own files"
    require_outputs(*output.files, inputs=_inputs(options), remedy=remedy)
    if options.bench:
        output.require_any_candidate(options.bench.name)
    return output


def train_and_race(
    options: CollectOptions,
    output: Output | None,
    incumbent: Sequence[Entry],
    listener: Listener,
    *,
    fresh: bool = False,
    bench: Bench | None = None,
) -> list[SetupResult]:
    """One result for each model of device. Only the store is written. `output` is where the trees will go."""
    with closing(Trainer(own_process=usable_cores() >= _FEWEST_TRAINING_CORES)) as trainer:

        def work(bench: Bench, started: float) -> SetupResult:
            agenda = agenda_for(bench, options, output, incumbent, listener)
            return _Tuning(bench, trainer, options, agenda, listener).run(output, started, fresh=fresh)

        results = on_each_bench(options, work, listener, bench=bench, meanwhile=_load_ahead)
    require_a_success([result.summary for result in results], options)
    # A farm has a setup for each model of GPU. If one comes with two drivers, the first has its say.
    trained = {result.summary.setup.ip: result for result in reversed(results) if result.decisions}
    if not trained:
        raise MlgoError("no problem has a time, so there is nothing to train on")
    return list(reversed(trained.values()))


def export(
    output: Output, entries: Sequence[Entry], results: Sequence[SetupResult], listener: Listener
) -> None:
    """Write the trees, with the warnings for the devices of `results`. Code takes the first device."""
    if len(held := output.share_of(entries)) < len(entries):
        listener.warn(
            f"code is for one device, so {output.path} has only the trees of {held[0].setup}. "
            "The model has them all: `mlgo export` chooses with --ip"
        )
    ips = {result.summary.setup.ip for result in results}
    for warning in warnings_of([entry for entry in output.write(held) if entry.ip in ips]):
        listener.warn(warning)


def export_work_groups(output: Output, results: Sequence[SetupResult]) -> bool:
    """Give ACL's table the sizes with which real layers were raced, and say whether that changed it."""
    sizes = {kernel: size for result in results for kernel, size in result.work_groups.items()}
    afresh = any(result.is_upgrade for result in results)
    return bool(sizes and output.work_groups and add_work_groups(output.work_groups, sizes, afresh=afresh))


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


class _Tuning:
    """The work of `tune` on one bench."""

    def __init__(
        self, bench: Bench, trainer: Trainer, options: CollectOptions, agenda: Agenda, listener: Listener
    ) -> None:
        self._bench, self._trainer, self._options = bench, trainer, options
        self._agenda, self._listener = agenda, listener

    def run(self, output: Output | None, started: float, *, fresh: bool) -> SetupResult:
        bench, options, description = self._bench, self._options, self._bench.describe()
        workload = joined(self._agenda.tuned)
        deployed = self._prepare(output, workload) if output else {}
        seconds = seconds_left(bench, options, started)
        end = math.inf if seconds is None else bench.clock() + seconds
        if seconds and description.on_device:
            seconds -= min(max(description.race_s, _RACE_SHARE * seconds), _MOST_RACE_SHARE * seconds)
        summary = collect_on(
            bench,
            workload,
            options,
            seconds,
            self._listener,
            for_file=True,
            incumbents=self._agenda.incumbents,
        )
        if not summary.timed:
            return SetupResult(summary)

        referee, setup = Referee(bench, options, deployed, self._listener), summary.setup_id
        with Store(options.store, write=True) as store:
            if fresh:
                store.forget_losses(setup)
            challengers, contests = self._race(referee, store, setup, end)
            decisions = [challenger.decide(contests) for challenger in challengers]
            verdicts, work_groups = self._deployed(referee, decisions, contests)
            with store.together(write=True):
                for decision in decisions:
                    store.add_losses(setup, decision.losses)
                    store.set_choices(setup, decision.entry.dtype, decision.choices, decision.entry.networks)
                for verdict in verdicts:
                    store.add_verdict(setup, verdict)
        return SetupResult(summary, decisions, verdicts, work_groups, self._agenda.is_upgrade)

    def _prepare(self, output: Output, workload: Workload) -> WorkGroups:
        """Raise unless the result could be written. Returns the work-group sizes that the race must keep."""
        inspected = self._bench.inspect(dict.fromkeys(workload.problems, ())).items()
        offered = {p.dtype: x.offer.levels[self._options.level] for p, x in inspected if not x.obstacle}
        output.require_room(self._bench.describe().setup.ip, offered)
        deployed = deployed_work_groups(self._bench, self._agenda.networks, output)
        if deployed is None or not output.work_groups:
            return {}
        require_outputs((output.work_groups, Kind.WORK_GROUPS), inputs=[output.path])
        return {} if self._agenda.is_upgrade else deployed

    def _race(
        self, referee: Referee, store: Store, setup: int, end: float
    ) -> tuple[list[Challenger], list[Contest]]:
        """Train and race. After a failure, train again, and race again too if half the time is left."""
        table = store.table(setup)
        challengers = self._train(table)
        halfway = (self._bench.clock() + end) / 2
        self._listener.say("Checking the result on fresh timings.")
        for _ in range(_MOST_RACES):
            contests = referee.hold(self._entrants(challengers), table, _race_window(self._bench, end))
            if not keep_failures(contests, store, setup, self._listener):
                break
            table = store.table(setup)
            challengers = self._train(table)
            if self._bench.clock() > halfway:
                break
        return challengers, contests

    def _train(self, table: Table) -> list[Challenger]:
        options, dtypes = self._options, {network.dtype for network in self._agenda.tuned}
        tuned = replace(table, times={p: row for p, row in table.times.items() if p.dtype in dtypes})
        images = not options.no_images
        entries = self._trainer.train(tuned, reader=options.reader, images=images, seed=options.seed)
        return [Challenger(entry, table, self._agenda, self._bench, images=images) for entry in entries]

    def _entrants(self, challengers: Sequence[Challenger]) -> list[Entrant]:
        """All the file's networks, those that were tuned first. The other types race as they are."""
        entrants = [entrant for challenger in challengers for entrant in challenger.entrants]
        challenged = {entrant.network.dtype for entrant in entrants}
        for network in self._agenda.networks:
            if (dtype := network.dtype) not in challenged:
                entry = self._agenda.entries.get(dtype)
                entrants.append(
                    Entrant(network, Chooser.of(entry) if entry else f"no {dtype} problem has a time yet")
                )
        return sorted(entrants, key=lambda entrant: not entrant.is_tuned)

    def _deployed(
        self, referee: Referee, decisions: Sequence[Decision], contests: Sequence[Contest]
    ) -> tuple[list[Verdict], WorkGroups]:
        """The verdicts on the file as it will be, in the order of their races, and its work-group sizes."""
        entries = self._agenda.entries | {decision.entry.dtype: decision.entry for decision in decisions}
        decided = {(x.network, x.dtype): x for decision in decisions for x in decision.verdicts}
        verdicts, work_groups = [], dict[str, str]()
        for contest in contests:
            network = contest.network
            verdict = decided.get((network.name, network.dtype), contest.verdict)
            if entry := entries.get(network.dtype):
                verdict, sizes = referee.deployed(network, verdict, Chooser.of(entry))
                work_groups |= sizes
            verdicts.append(verdict)
        return verdicts, work_groups


def _require_files(output: Output, options: CollectOptions) -> None:
    beside = (output.model, Kind.MODEL), (output.report, Kind.PAGE)
    require_outputs(*beside, remedy="give -o another name, which gets its own model and report")
    require_outputs((options.store, Kind.STORE), *beside, *output.files, inputs=_inputs(options))


def _entries_now(output: Output, *, fresh: bool) -> list[Entry]:
    """The incumbent's entries. Only a fresh start may go past one that cannot be read."""
    with suppress(MlgoError) if fresh else nullcontext():
        return read_incumbent(output)
    return []


def _with_results(
    entries: list[Entry], earlier: Sequence[Entry], results: Sequence[SetupResult], store: Store
) -> list[Entry]:
    """A file's entries with this run's. Where two runs' trees are joined, the store learns of that too."""
    for result in results:
        for decision in result.decisions:
            entries, entry = with_decision(entries, earlier, decision)
            if entry is not decision.entry:
                problems = (*decision.choices, *problems_of(entry.networks))
                store.set_choices(
                    result.summary.setup_id, entry.dtype, entry.choices(problems), entry.networks
                )
    return in_order(entries)


def _as_exported(output: Output, entries: Sequence[Entry]) -> list[Entry]:
    return [replace(entry, networks=()) for entry in output.share_of(entries)]


def _inputs(options: CollectOptions) -> list[StrPath]:
    return [path for path in (*options.sources, options.replay, options.bench) if path and path not in SUITES]


def _load_ahead() -> None:
    import_module("scipy.spatial.distance")  # for the race's single candidate, and its interval
    load_templates()


def _race_window(bench: Bench, end: float) -> Window:
    """The time for the race. With no budget, that is its usual time, or as long as an interval needs."""
    now = bench.clock()
    if end == math.inf:
        return Window(now + bench.describe().race_s)
    end = max(end, now + _LEAST_RACE_S)
    return Window(end, end)
