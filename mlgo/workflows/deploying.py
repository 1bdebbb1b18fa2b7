"""After a race on real layers: what the file costs at start-up, and its work-group table."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mlgo.acl.work_groups import read_work_groups
from mlgo.files import require_outputs
from mlgo.heuristics.choosers import Chooser
from mlgo.heuristics.dotmlgo.writer import render
from mlgo.heuristics.forest import Forest
from mlgo.kinds import Kind
from mlgo.options import WORK_GROUPS
from mlgo.shapes.sources import Workload
from mlgo.timings.bench import Application, Bench, DeviceLostError, WorkGroups
from mlgo.timings.verdicts import Verdict
from mlgo.wording import printable


def work_groups_path(heuristics: Path) -> Path:
    return heuristics.with_name(WORK_GROUPS)


def deployed_work_groups(bench: Bench, workload: Workload, heuristics: Path, *, adding: bool) -> WorkGroups:
    """The rows already beside the file. They stay, so the race must run with them.

    With `adding`, the table is to gain rows after the race, and it is refused now if it could not.
    """
    if not (bench.traits.runs_layers and workload.layers):
        return {}
    path = work_groups_path(heuristics)
    if adding:
        require_outputs((path, Kind.WORK_GROUPS), inputs=[heuristics])
    return read_work_groups(path)


def application_of(bench: Bench, chooser: Chooser, work_groups: WorkGroups) -> Application | None:
    if not isinstance(chooser.trees, Forest) or not bench.traits.runs_layers:
        return None
    return bench.application(render({(bench.setup.ip, chooser.dtype): chooser.trees}), work_groups)


def deploy(
    bench: Bench, choosers: Mapping[str, Chooser | str], verdicts: Iterable[Verdict]
) -> tuple[list[Verdict], WorkGroups]:
    """`choosers` are the file as it will be used, by data type, and `verdicts` raced their choices."""
    completed: list[Verdict] = []
    work_groups: dict[str, str] = {}
    for verdict in verdicts:
        chooser = choosers[verdict.dtype]
        if (
            verdict.layers
            and isinstance(chooser, Chooser)
            and (application := application_of(bench, chooser, {}))
        ):
            with suppress(DeviceLostError):  # the verdict stands without a table
                found = application.deployment(
                    verdict.dtype, {x.problem: x.candidate for x in verdict.race.problems}
                )
                work_groups |= found.work_groups
                verdict = replace(
                    verdict, programs=found.programs, surprises=tuple(map(printable, found.surprises))
                )
        completed.append(verdict)
    return completed, work_groups
