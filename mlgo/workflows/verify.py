"""`mlgo verify`: race a file against no file."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlgo.acl.files import add_work_groups
from mlgo.benches.base import Bench
from mlgo.collect.progress import SILENT, Listener
from mlgo.collect.race import Referee, Window
from mlgo.errors import MlgoError
from mlgo.gemm.problem import dtypes_of
from mlgo.options import VerifyOptions
from mlgo.outputs import DotMlgoFile
from mlgo.shapes.workload import Workload
from mlgo.store.records import Table, Usage
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from mlgo.store.verdicts import Stop, Verdict
from mlgo.trees.load import Chooser, TreeFile, load_trees
from mlgo.workflows.measuring import deployed_work_groups, introduce, named_workload, on_each_bench


def verify(
    path: Path, options: VerifyOptions, listener: Listener = SILENT, *, bench: Bench | None = None
) -> list[tuple[Setup, Verdict]]:
    """A verdict for each setup and data type. A store that knows the setup keeps them, for `mlgo report`.

    Where real layers are raced, ACL's work-group table beside a .mlgo file gains the rows that it lacks.
    """
    file, deployed = load_trees(path), DotMlgoFile(path)
    for warning in file.warnings:
        listener.warn(warning)
    facts = [chooser.facts for chooser in file.choosers]
    if not (options.bench or options.replay) and any(x and x.setup and not x.setup.readers for x in facts):
        raise MlgoError(f"{path} chooses among your own kernels: name their file with --bench FILE.py")
    if {x and x.reader for x in facts} == {"acl"}:
        options = replace(options, reader=options.reader or "acl")

    def work(bench: Bench, started: float) -> list[tuple[Setup, Verdict]]:
        description = bench.describe()
        setup_id, table, earlier = _stored(options.store, setup := description.setup)
        workload = _workload(options, bench, file.choosers, table, earlier, listener)
        listener.say(f"Racing {path} on {workload.name}, on {setup}.")
        introduce(description, listener)
        window = Window(
            started + (options.budget or description.race_s), started + (options.budget or math.inf)
        )
        referee = Referee(bench, options, window, listener)
        trees = {dtype: _trees_for(file, setup.ip, dtype) for dtype in dtypes_of(workload.problems)}
        work_groups = deployed_work_groups(bench, workload, deployed, adding=not file.is_model)
        found, work_groups = referee.verdicts(workload, trees, table, work_groups)
        if work_groups and not file.is_model:
            add_work_groups(deployed.work_groups, work_groups)
            listener.say(f"{deployed.work_groups} has the work-group sizes of these layers under this file.")
        if setup_id is not None:
            _keep(options.store, setup_id, found, description.cautions, listener)
        return [(setup, verdict) for verdict in found]

    return [verdict for some in on_each_bench(options, work, listener, bench=bench) for verdict in some]


def require_a_race(found: Sequence[Verdict]) -> None:
    """Raise if the device could run none of the problems."""
    races = [verdict.race for verdict in found]
    if any(race.stop is Stop.ALL_LEFT_OUT for race in races) and not any(race.problems for race in races):
        raise MlgoError("every problem was left out, so nothing was raced: name some that can run here")


def _stored(path: Path, setup: Setup) -> tuple[int | None, Table, list[Verdict]]:
    """The setup's id, timings and verdicts, if there is a store and it knows the setup."""
    if path.exists():
        with Store(path) as store:
            if (number := store.find(setup)) is not None:
                return number, store.table(number), store.verdicts(number)
    return None, Table(), []


def _workload(
    options: VerifyOptions,
    bench: Bench,
    choosers: Sequence[Chooser],
    table: Table,
    earlier: Sequence[Verdict],
    listener: Listener,
) -> Workload:
    """What to race. With no SOURCE: the network last raced, or the problems collected, or `general`."""
    if not (options.sources or options.dtypes):
        if raced := [verdict for verdict in earlier if verdict.race.problems]:
            latest = {
                verdict.dtype: verdict for verdict in reversed(raced) if verdict.network == raced[0].network
            }
            problems = {x.problem: Usage(x.count, x.names) for v in latest.values() for x in v.race.problems}
            return Workload(raced[0].network, problems, [], list(raced[0].left_out))
        if table.usage:
            return Workload(f"the problems in {options.store.name}", table.usage, [], [])
        if bench.describe().on_device:
            options = replace(options, dtypes=sorted({chooser.dtype for chooser in choosers}))
    return named_workload(options, bench, listener)


def _trees_for(file: TreeFile, ip: str, dtype: str) -> Chooser | str:
    """The file's trees for this device and type, or the reason why there are none.

    A table names no device, so its bench takes a file's only ip, and its model serves any device.
    """
    ips = file.ips
    ours = [chooser for chooser in file.choosers if chooser.ip in (ip, "") or (not ip and len(ips) == 1)]
    if not ours:
        held = f"It has them for {', '.join(ips)}, which --ip can name" if ips else "It has none at all"
        return f"{file.path} has no trees for this device{f', {ip}' if ip else ''}. {held}"
    return next((chooser for chooser in ours if chooser.dtype == dtype), f"{file.path} has no {dtype} trees")


def _keep(
    path: Path, setup_id: int, found: Sequence[Verdict], cautions: Sequence[str], listener: Listener
) -> None:
    try:
        with Store(path, write=True) as store:
            store.set_cautions(setup_id, cautions)
            for verdict in found:
                store.add_verdict(setup_id, verdict)
    except MlgoError as error:
        listener.say(f"The verdict is not kept for `mlgo report`: {error}")
