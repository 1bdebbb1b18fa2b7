"""`mlgo verify`: race a file against no file."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlgo.benches.base import Bench
from mlgo.collect.progress import SILENT, Listener
from mlgo.collect.referee import Contest, Entrant, Referee, Window
from mlgo.errors import MlgoError
from mlgo.gemm.problem import keys_of
from mlgo.options import VerifyOptions
from mlgo.outputs import DotMlgoFile
from mlgo.store.records import Table, Usage
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from mlgo.store.verdicts import Stop, Verdict
from mlgo.store.workload import NAMED, Workload, each_by_type, names_of, problems_of
from mlgo.text import first_few
from mlgo.trees.load import Chooser, TreeFile
from mlgo.workflows.agenda import file_networks, say_what_changed, with_networks
from mlgo.workflows.incumbent import trees_at
from mlgo.workflows.measuring import (
    deployed_work_groups,
    introduce,
    keep_failures,
    named_workloads,
    on_each_bench,
)


def verify(
    path: Path, options: VerifyOptions, listener: Listener = SILENT, *, bench: Bench | None = None
) -> list[tuple[Setup, Verdict]]:
    """A verdict for each setup, network and data type. Only a store that knows the setup is written."""
    file, entries = trees_at(path)
    for warning in file.warnings:
        listener.warn(warning)
    facts = [chooser.facts for chooser in file.choosers]
    if not (options.bench or options.replay) and any(x and x.setup and not x.setup.readers for x in facts):
        raise MlgoError(f"{path} chooses among your own kernels: name their file with --bench FILE.py")
    if {x and x.reader for x in facts} == {"acl"}:
        options = replace(options, reader=options.reader or "acl")

    if any(entry.networks for entry in entries):
        entries = with_networks(entries, (), options.store)
    elif not (entries or options.sources):
        listener.warn(f"the model of {path} is not at hand, so its networks are not known: name them")

    def work(bench: Bench, started: float) -> list[tuple[Setup, Verdict]]:
        description = bench.describe()
        setup_id, table, earlier = _stored(options.store, setup := description.setup)
        ip = file.ips[0] if not setup.ip and len(file.ips) == 1 else setup.ip  # a table names no device
        if other := next((x.keys for x in facts if x and x.keys.names != description.keys), None):
            raise MlgoError(f"{path} has the keys {other}, but the bench has {','.join(description.keys)}")
        networks = [] if options.sources else file_networks(entries, ip, options)
        if not networks:
            networks = each_by_type(_workloads(options, bench, file.choosers, table, earlier, listener))
        keys_of([*problems_of(networks), *(problem for x in facts if x for problem in x.problems[:1])])
        listener.say(f"Racing {path} on {names_of(networks)}, on {setup}.")
        say_what_changed([x for x in facts if x and x.ip == ip], setup, path, listener)
        introduce(description, listener)
        window = Window(
            started + (options.budget or description.race_s), started + (options.budget or math.inf)
        )
        work_groups = deployed_work_groups(bench, networks, DotMlgoFile(path)) or {}
        referee = Referee(bench, options, work_groups, listener)
        entrants = [Entrant(network, _trees_for(file, ip, network.dtype)) for network in networks]
        contests, found = referee.hold(entrants, table, window), []
        for entrant, contest in zip(entrants, contests, strict=True):
            if isinstance(entrant.trees, str):
                found.append(contest.verdict)
            else:
                found.append(referee.deployed(entrant.network, contest.verdict, entrant.trees)[0])
        if setup_id is not None:
            _keep(options.store, setup_id, contests, found, description.cautions, listener)
        return [(setup, verdict) for verdict in found]

    return [verdict for some in on_each_bench(options, work, listener, bench=bench) for verdict in some]


def require_a_pass(path: Path, found: Sequence[Verdict]) -> None:
    """Raise unless every network was raced, and the file worked on it and was no slower than none."""
    if not (failed := [verdict for verdict in found if not verdict.passes]):
        return
    if all(verdict.race.stop is Stop.ALL_LEFT_OUT for verdict in found):
        raise MlgoError("every problem was left out, so nothing was raced: name some that can run here")
    raise MlgoError(f"{path} does not pass: {first_few(list(map(_fault, failed)), NAMED, '; ')}")


def _fault(verdict: Verdict) -> str:
    race = verdict.race
    if race.gain:
        fault = "is slower" if race.outcome == "slower" else "fails on a new shape"
    else:
        fault = "fails" if race.outcome == "slower" else "could not be raced"
    return f"for {verdict.network} in {verdict.dtype}, it {fault}"


def _stored(path: Path, setup: Setup) -> tuple[int | None, Table, list[Verdict]]:
    """The setup's id, timings and verdicts, if there is a store and it knows the setup."""
    if path.exists():
        with Store(path) as store:
            if (number := store.find(setup)) is not None:
                return number, store.table(number), store.verdicts(number)
    return None, Table(), []


def _workloads(
    options: VerifyOptions,
    bench: Bench,
    choosers: Sequence[Chooser],
    table: Table,
    earlier: Sequence[Verdict],
    listener: Listener,
) -> list[Workload]:
    """What to race where no model says. With no SOURCE: the last one raced, those collected, or `general`."""
    if not (options.sources or options.dtypes):
        if raced := [verdict for verdict in earlier if verdict.race.problems]:
            latest = {
                verdict.dtype: verdict for verdict in reversed(raced) if verdict.network == raced[0].network
            }
            problems = {x.problem: Usage(x.count, x.names) for v in latest.values() for x in v.race.problems}
            return [Workload(raced[0].network, problems, left_out=list(raced[0].left_out))]
        if table.usage:
            return [Workload(f"the problems in {options.store.name}", table.usage)]
        if bench.describe().on_device:
            options = replace(options, dtypes=sorted({chooser.dtype for chooser in choosers}))
    return named_workloads(options, bench, listener)


def _trees_for(file: TreeFile, ip: str, dtype: str) -> Chooser | str:
    """The file's trees for this device and type, or the reason why there are none."""
    ips = file.ips
    ours = [chooser for chooser in file.choosers if chooser.ip in (ip, "")]  # a table's serve any
    if not ours:
        held = f"It has them for {', '.join(ips)}, which --ip can name" if ips else "It has none at all"
        return f"{file.path} has no trees for this device{f', {ip}' if ip else ''}. {held}"
    return next((chooser for chooser in ours if chooser.dtype == dtype), f"{file.path} has no {dtype} trees")


def _keep(
    path: Path,
    setup_id: int,
    contests: Sequence[Contest],
    found: Sequence[Verdict],
    cautions: Sequence[str],
    listener: Listener,
) -> None:
    try:
        with Store(path, write=True) as store:
            store.set_cautions(setup_id, cautions)
            keep_failures(contests, store, setup_id, listener)
            store.add_losses(setup_id, [loss for contest in contests for loss in contest.unseen_losses])
            for verdict in found:
                store.add_verdict(setup_id, verdict)
    except MlgoError as error:
        listener.say(f"The verdict is not kept for `mlgo report`: {error}")
