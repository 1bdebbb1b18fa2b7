"""`mlgo verify`: race a file against no file."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlgo.acl.files import add_work_groups
from mlgo.benches.base import Bench
from mlgo.collect.progress import SILENT, Listener
from mlgo.collect.race import ALL_LEFT_OUT, Referee, Window, deploy, deployed_work_groups, work_groups_path
from mlgo.errors import MlgoError
from mlgo.gemm.problem import dtypes_of
from mlgo.options import VerifyOptions
from mlgo.shapes.network import LeftOut
from mlgo.shapes.workload import Workload
from mlgo.store.records import Setup, Table, Usage
from mlgo.store.store import Store
from mlgo.store.verdicts import Verdict, add_verdict, verdicts
from mlgo.trees.load import Chooser, read_choosers
from mlgo.trees.model import is_model
from mlgo.workflows.benches import introduce, on_each_bench
from mlgo.workflows.workload import named_workload


def verify(file: Path, options: VerifyOptions, listener: Listener = SILENT) -> list[tuple[Setup, Verdict]]:
    """A verdict for each setup and data type. A store that knows the setup keeps them, for `mlgo report`.

    Where real layers are raced, ACL's work-group table beside a .mlgo file gains the rows that it lacks.
    """
    started = time.monotonic()
    choosers, is_deployed = read_choosers(file), not is_model(file)
    if not (options.bench or options.replay) and any(map(_is_for_a_bench_file, choosers)):
        raise MlgoError(f"{file} chooses among your own kernels: name their file with --bench FILE.py")
    if {chooser.facts and chooser.facts.reader for chooser in choosers} == {"acl"}:
        options = replace(options, reader=options.reader or "acl")

    def work(bench: Bench) -> list[tuple[Setup, Verdict]]:
        setup_id, table, earlier = _stored(options.store, bench.setup)
        workload = _workload(options, bench, choosers, table, earlier, listener)
        dtypes = dtypes_of(workload.problems)
        listener.say(f"Racing {file} on {workload.name}, on {bench.setup}.")
        introduce(bench, listener)
        deadline = started + (options.budget or bench.traits.race_s)
        referee = Referee(bench, options, options.seed, Window(deadline, deadline), listener)
        trees = {dtype: _trees_for(file, choosers, bench.setup.ip, dtype) for dtype in dtypes}
        work_groups = deployed_work_groups(bench, workload, file, adding=is_deployed)
        raced = referee.verdicts(workload, trees, table, work_groups, concede=False)
        found, work_groups = deploy(bench, trees, list(raced))
        if work_groups and is_deployed:
            add_work_groups(work_groups_path(file), work_groups)
            listener.say(
                f"{work_groups_path(file)} has the work-group sizes of these layers under this file."
            )
        if setup_id is not None:
            _keep(options.store, setup_id, found, bench.cautions, listener)
        return [(bench.setup, verdict) for verdict in found]

    return [verdict for some in on_each_bench(options, work, listener) for verdict in some]


def require_a_race(found: Sequence[Verdict]) -> None:
    """Raise if the device could run none of the problems."""
    races = [verdict.race for verdict in found]
    if any(race.reason == ALL_LEFT_OUT for race in races) and not any(race.problems for race in races):
        raise MlgoError("every problem was left out, so nothing was raced: name some that can run here")


def _is_for_a_bench_file(chooser: Chooser) -> bool:
    return bool(chooser.facts and chooser.facts.setup and chooser.facts.setup.is_bench_file)


def _stored(path: Path, setup: Setup) -> tuple[int | None, Table, list[Verdict]]:
    """The setup's id, timings and verdicts, if there is a store and it knows the setup."""
    if path.exists():
        with Store(path) as store:
            for number, other in store.setups().items():
                if other == setup:
                    return number, store.table(number), verdicts(store, number)
    return None, Table(), []


def _workload(
    options: VerifyOptions,
    bench: Bench,
    choosers: Sequence[Chooser],
    table: Table,
    earlier: Sequence[Verdict],
    listener: Listener,
) -> Workload:
    """With no SOURCE: the network last raced, else the problems collected, else as `collect` would."""
    if not (options.sources or options.dtypes):
        if raced := [verdict for verdict in earlier if verdict.race.problems]:
            latest = {
                verdict.dtype: verdict for verdict in reversed(raced) if verdict.network == raced[0].network
            }
            problems = {x.problem: Usage(x.count, x.names) for v in latest.values() for x in v.race.problems}
            return Workload(raced[0].network, problems, [], [LeftOut(*layer) for layer in raced[0].left_out])
        if table.usage:
            return Workload(f"the problems in {options.store.name}", table.usage, [], [])
        if bench.problems is None:
            options = replace(options, dtypes=sorted({chooser.dtype for chooser in choosers}))
    return named_workload(options, bench, listener)


def _trees_for(file: Path, choosers: Sequence[Chooser], ip: str, dtype: str) -> Chooser | str:
    """The file's trees for this device and type, or the reason why there are none.

    A table names no device, so its bench takes a file's only ip, and its model serves any device.
    """
    ips = sorted({chooser.ip for chooser in choosers})
    ours = [chooser for chooser in choosers if chooser.ip in (ip, "") or (not ip and len(ips) == 1)]
    if not ours:
        held = f"It has them for {', '.join(ips)}, which --ip can name" if ips else "It has none at all"
        return f"{file} has no trees for this device{f', {ip}' if ip else ''}. {held}"
    return next((chooser for chooser in ours if chooser.dtype == dtype), f"{file} has no {dtype} trees")


def _keep(
    path: Path, setup_id: int, found: Sequence[Verdict], cautions: Sequence[str], listener: Listener
) -> None:
    try:
        with Store(path, write=True) as store:
            store.set_cautions(setup_id, cautions)
            for verdict in found:
                add_verdict(store, setup_id, verdict)
    except MlgoError as error:
        listener.say(f"The verdict is not kept for `mlgo report`: {error}")
