"""`mlgo verify`: race a file against no file."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from mlgo.benches.base import Bench
from mlgo.collect.progress import SILENT, Listener
from mlgo.collect.referee import Contest, Entrant, Referee, Window
from mlgo.errors import MlgoError
from mlgo.gemm.expression import holds
from mlgo.gemm.layers import LeftOut
from mlgo.gemm.problem import keys_of
from mlgo.options import VerifyOptions
from mlgo.outputs import DotMlgoFile, for_triton
from mlgo.store.records import Table, Usage
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from mlgo.store.verdicts import RaceResult, Stop, Verdict
from mlgo.store.workload import NAMED, Workload, each_by_type, names_of, problems_of
from mlgo.tables.triton import ANY_VERSION
from mlgo.text import first_few, shape
from mlgo.trees.entry import Entry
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
from mlgo.workflows.triton import against_autotune

_NO_PICKS = "the picks have no tree for this version of it on this GPU"
_UNSEEN = "a flag or word that was not tuned for, so Triton tunes by itself"


def verify(
    path: Path, options: VerifyOptions, listener: Listener = SILENT, *, bench: Bench | None = None
) -> list[tuple[Setup, Verdict]]:
    """A verdict for each setup, network and data type. Only a store that knows the setup is written."""
    file, entries = trees_at(path)
    for warning in file.warnings:
        listener.warn(warning)
    if options.triton is not None or for_triton(entries):
        return _verify_picks(path, entries, options, listener)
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


def _verify_picks(
    path: Path, entries: Sequence[Entry], options: VerifyOptions, listener: Listener
) -> list[tuple[Setup, Verdict]]:
    """Race each Triton kernel's picks against its own tuning, on the keys that the program meets."""
    if options.triton is None:
        raise MlgoError(f'{path} has picks for Triton: name the program with --triton "COMMAND"')
    if not for_triton(entries):
        raise MlgoError(f"{path} has no picks for Triton: make them with `mlgo tune --triton`")

    def work(bench: Bench, started: float) -> Iterator[tuple[Setup, Verdict]]:
        description = bench.describe()
        setup, networks = description.setup, each_by_type(named_workloads(options, bench, listener))
        seconds = min(description.allowance_s or math.inf, description.race_s) / len(networks)
        for network in networks:
            verdict = Verdict(network=network.name, dtype=network.dtype, race=RaceResult(reason=_NO_PICKS))
            if picks := next((x for x in entries if _serves(x, setup, network)), None):
                served = [problem for problem in network.problems if holds(picks.familiar, problem.values)]
                new = [problem for problem in served if problem not in picks.measured]
                choices, enough = picks.choices(new or served), bench.clock() + seconds
                found = against_autotune(
                    bench, picks, choices, left_out=bool(new), enough=enough, seed=options.seed
                )
                wrong = {(x.problem, x.candidate): x for x in description.failures}
                if failed := next(filter(None, map(wrong.get, picks.choices(served).items())), None):
                    reason = f"{failed.candidate} on {failed.problem} gave {failed.result}"
                    found = replace(found, race=RaceResult(reason=reason))
                unserved = (LeftOut(shape(p), _UNSEEN) for p in network.problems.keys() - served)
                verdict = replace(verdict, race=found.race, autotune=found, left_out=tuple(unserved))
            yield setup, verdict

    return [x for some in on_each_bench(options, lambda *given: list(work(*given)), listener) for x in some]


def _serves(entry: Entry, setup: Setup, network: Workload) -> bool:
    """Whether picks.py would give a kernel this entry's tree."""
    assert entry.setup
    is_kernel = entry.setup.function == setup.function and entry.keys == keys_of(network.problems)
    is_version = entry.setup.launch in (setup.launch, ANY_VERSION)
    return is_kernel and is_version and (entry.ip, entry.dtype) == (setup.ip, network.dtype)


def _fault(verdict: Verdict) -> str:
    race = verdict.race
    if race.gain and verdict.autotune:
        fault = "has under 90 % of the speed of autotune's winners"
    elif race.gain:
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
