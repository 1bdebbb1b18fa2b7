"""The commands that need no store: `devices`, `shapes`, `check`, `compare`, `agent` and `gemm-tuner`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mlgo.acl import check as acl_check
from mlgo.acl import gemm_tuner as votes
from mlgo.acl.files import read_runs
from mlgo.benches.opening import compile_agent
from mlgo.collect.progress import SILENT, Listener
from mlgo.errors import FormatError, MlgoError
from mlgo.files import Kind, replacing, require_outputs, together, write_file
from mlgo.options import ShapeOptions
from mlgo.shapes.armnn import comparison
from mlgo.shapes.suites import SUITES
from mlgo.shapes.workload import load_workload
from mlgo.store.workload import Workload
from mlgo.tables.reader import write_content
from mlgo.tables.shapes import format_shapes
from mlgo.trees.dotmlgo import read_forests

if TYPE_CHECKING:
    from mlgo.opencl.device import Device


class Check(NamedTuple):
    """What ACL would do with a file."""

    error: str | None  # why it would reject the whole of it
    leaves: int = 0
    findings: Sequence[acl_check.Finding] = ()
    warnings: Sequence[str] = ()


class Votes(NamedTuple):
    polls: list[votes.Poll]
    results: int
    failures: int  # files that hold no time
    written: list[str]  # the names of the output files


def devices(listener: Listener = SILENT) -> list[Device]:
    """The OpenCL devices, best first."""
    from mlgo.opencl.discovery import all_devices, describe, skipped_platforms  # which loads the drivers

    found = list(map(describe, all_devices()))
    for warning in skipped_platforms():
        listener.warn(warning)
    return found


def shapes(options: ShapeOptions, output: Path | None = None) -> Workload:
    """The problems of the sources, which are also written to `output` if that is given."""
    if not (sources := options.sources):
        raise MlgoError(f"name a SOURCE: a model, a profile, a CSV or a built-in suite ({', '.join(SUITES)})")
    if output:
        require_outputs((output, Kind.SHAPES), inputs=[source for source in sources if source not in SUITES])
    workload = load_workload(options)
    if output:
        write_content(output, Kind.SHAPES, format_shapes(workload.problems))
    return workload


def check(path: Path) -> Check:
    try:
        forests = read_forests(path)
    except FormatError as error:
        return Check(str(error))
    return Check(
        None, acl_check.count_leaves(forests), acl_check.findings(forests), acl_check.warnings(forests)
    )


def compare(before: str, after: str | None = None) -> comparison.Breakdown | comparison.Comparison:
    """Where the time of one Arm NN profile goes, or what changed between two."""
    return comparison.break_down(before) if after is None else comparison.compare(before, after)


def agent(installation: str, output: Path) -> list[str]:
    """Compile the agent, and return the shared libraries of ACL's that it needs."""
    with replacing((output, Kind.AGENT)) as (draft,):
        return compile_agent(installation, Path(draft))


def gemm_tuner(
    results: Path,
    output: Path | None,
    listener: Listener = SILENT,
    *,
    tolerance_ms: float,
    minimum: bool,
    as_csv: bool,
    save_all: bool,
) -> Votes:
    """Count the votes in a folder of benchmark files, and save the near-best configs in `output`."""
    if not tolerance_ms >= 0:
        raise MlgoError(f"--tolerance is {tolerance_ms}, but it must be zero or more milliseconds")
    if output and output.is_file():
        raise MlgoError(f"-o {output} is a file, but the results go into a folder: choose another name")
    runs, skipped = read_runs(results)
    for remark in skipped:
        listener.warn(remark)
    if not (ranked := votes.records(runs, minimum=minimum)):
        raise MlgoError(f"no file in {results} holds a time: ACL rejected or failed to run every config")
    if len({(run.version, run.driver) for run in runs}) > 1:
        listener.warn(
            "these files come from more than one ACL release or driver, and are all counted together"
        )
    voters, files = votes.near_best(ranked, tolerance_ms), {}
    if output:
        output.mkdir(parents=True, exist_ok=True)
        files = (votes.csv_files if as_csv else votes.json_files)(ranked if save_all else voters)
        with together():
            for name, content in files.items():
                write_file(output / name, Kind.VOTES, content)
    return Votes(votes.polls(voters), len(ranked), len(runs) - len(ranked), list(files))
