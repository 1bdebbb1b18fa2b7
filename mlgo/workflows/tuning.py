"""The work of `tune` on each device: collect, train, race and decide. It writes only the store."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

from mlgo.acl.files import WorkGroups
from mlgo.benches.base import Bench
from mlgo.benches.worker import ProcessLostError, Worker
from mlgo.collect.progress import Listener, Summary
from mlgo.collect.referee import Contest, Entrant, Referee, Window
from mlgo.errors import MlgoError
from mlgo.files import Kind, require_outputs
from mlgo.host import usable_cores
from mlgo.options import CollectOptions
from mlgo.outputs import Output
from mlgo.report.page import load_templates
from mlgo.shapes.workload import joined
from mlgo.store.records import Table
from mlgo.store.store import Store
from mlgo.store.verdicts import Verdict
from mlgo.store.workload import Workload
from mlgo.trees.entry import Entry
from mlgo.trees.load import Chooser
from mlgo.workflows.agenda import Agenda, agenda_for
from mlgo.workflows.challenge import Challenger, Decision
from mlgo.workflows.collect import collect_on, drop_stale_timings, require_a_success, seconds_left
from mlgo.workflows.measuring import deployed_work_groups, keep_failures, on_each_bench
from mlgo.workflows.triton import OutlastedError, against_autotune, keys_to_leave_out

# Collection leaves training and the race the usual time of a race, within these shares of the budget.
_RACE_SHARE, _MOST_RACE_SHARE = 1 / 5, 1 / 3
_RACE_S_A_PROBLEM = 0.05  # a long list needs more, since a problem that is not raced gets no new choice
_FEWEST_TRAINING_CORES = 4  # with fewer, a process for training would only take them from the builds
_AUTOTUNE_SHARE = 1 / 6  # for a Triton kernel's race against its own tuning
_MOST_RACES = 3  # each after the first follows a failure
_LEAST_RACE_S = 2.0  # even if training has used up a short budget


@dataclass(frozen=True, slots=True)
class SetupResult:
    summary: Summary
    decisions: Sequence[Decision] = ()  # for the data types that were tuned
    verdicts: Sequence[Verdict] = ()  # for every network and type that the file has for this device
    work_groups: WorkGroups = field(default_factory=dict)
    is_upgrade: bool = False  # so those sizes take the place of the ones that were deployed
    stopped: OutlastedError | None = None  # if a Triton program did not end in time, and may have other keys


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
    results: list[SetupResult] = []
    with closing(Trainer(own_process=usable_cores() >= _FEWEST_TRAINING_CORES)) as trainer:

        def work(bench: Bench, started: float) -> None:
            # A kernel that another of the program's processes has just had tuned goes on from there.
            decided = [
                decision.entry for result in results for decision in result.decisions if decision.entry.kernel
            ]
            entries = {(entry.setup, entry.ip, entry.dtype): entry for entry in (*incumbent, *decided)}
            agenda = agenda_for(bench, options, output, list(entries.values()), listener)
            if drop_stale_timings(bench, options, started, listener) and not options.triton:
                agenda = replace(agenda, tuned=agenda.networks)
            results.append(
                _Tuning(bench, trainer, options, agenda, listener).run(output, started, fresh=fresh)
            )

        stopped = None
        try:
            on_each_bench(options, work, listener, bench=bench, meanwhile=_load_ahead)
        except OutlastedError as error:
            stopped = error
            if not any(result.decisions for result in results):
                raise
    require_a_success([result.summary for result in results], options)
    if not (trained := [replace(result, stopped=stopped) for result in results if result.decisions]):
        raise MlgoError("no problem has a time, so there is nothing to train on")
    if options.triton:
        return trained
    # A farm has a setup for each model of GPU. If one comes with two drivers, the first has its say.
    by_setup = sorted(trained, key=lambda result: result.summary.setup_id)
    return list(reversed({result.summary.setup.ip: result for result in reversed(by_setup)}.values()))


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
        if seconds and options.triton:
            seconds -= (autotune_s := _AUTOTUNE_SHARE * seconds)
            end -= autotune_s
        if seconds and description.on_device:
            race_s = max(description.race_s, _RACE_S_A_PROBLEM * len(workload.problems))
            seconds -= min(max(race_s, _RACE_SHARE * seconds), _MOST_RACE_SHARE * seconds)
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
            if options.triton:
                verdicts = list(self._against_autotune(verdicts, decisions, store.table(setup)))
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
        if not self._options.triton:  # which has many kernels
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

    def _against_autotune(
        self, verdicts: Sequence[Verdict], decisions: Sequence[Decision], table: Table
    ) -> Iterator[Verdict]:
        """The verdicts on the keys that the program met, each with a race of trees that lack some of them."""
        description, seed = self._bench.describe(), self._options.seed
        seconds = _AUTOTUNE_SHARE * (description.allowance_s or description.race_s) / len(decisions)
        for entry in (decision.entry for decision in decisions):
            met = {problem for problem in description.usage or () if problem.dtype == entry.dtype}
            if not (network := next((x for x in self._agenda.tuned if x.problems.keys() == met), None)):
                continue
            enough, trees = self._bench.clock() + seconds, entry
            if left_out := keys_to_leave_out([p for p in entry.problems if p in network.problems], seed):
                rest = {
                    p: row for p, row in table.times.items() if p.dtype == entry.dtype and p not in left_out
                }
                (trees,) = self._trainer.train(replace(table, times=rest), seed=seed)
            raced = trees.choices(left_out or network.problems)
            found = against_autotune(
                self._bench, entry, raced, left_out=bool(left_out), enough=enough, seed=seed
            )
            verdict = next(x for x in verdicts if (x.network, x.dtype) == (network.name, entry.dtype))
            yield replace(verdict, autotune=found)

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
