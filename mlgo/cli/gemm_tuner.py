"""`mlgo gemm-tuner`"""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from mlgo.cli.output import next_step, print_table, print_text, warn
from mlgo.errors import MlgoError
from mlgo.files import write_files


class Format(StrEnum):
    JSON = "json"
    CSV = "csv"


class Method(StrEnum):
    MEAN = "mean"
    MIN = "min"


def command(
    results: Annotated[
        Path, Option("-b", "--benchmark_results", metavar="DIR", help="The folder of benchmark files.")
    ],
    output: Annotated[
        Path | None, Option("-o", "--output_dir", metavar="DIR", help="Save the near-best configs here.")
    ] = None,
    tolerance: Annotated[
        float,
        Option("-t", "--tolerance", metavar="MS", help="A config this close to the fastest gets a vote."),
    ] = 0.01,
    debug: Annotated[bool, Option("-D", "--debug", help="Print every vote, and save every record.")] = False,
    layout: Annotated[Format, Option("--format", help="Today's JSON files, or 19.11's CSVs.")] = Format.JSON,
    method: Annotated[
        Method, Option("--method", help="How a file's iterations give one time.")
    ] = Method.MEAN,
) -> None:
    """Find the most-voted config of each strategy, as Arm's GemmTuner.py does.

    Example: mlgo gemm-tuner -b results/ -o best/ -t 0.05
    """
    from mlgo.acl import gemm_tuner
    from mlgo.acl.files import read_runs

    if not tolerance >= 0:
        raise MlgoError(f"--tolerance is {tolerance}, but it must be zero or more milliseconds")
    if output and output.is_file():
        raise MlgoError(f"-o {output} is a file, but the results go into a folder: choose another name")
    runs, skipped = read_runs(results)
    for remark in skipped:
        warn(remark)
    if not (ranked := gemm_tuner.records(runs, minimum=method is Method.MIN)):
        raise MlgoError(f"no file in {results} holds a time: ACL rejected or failed to run every config")
    if len({(run.version, run.driver) for run in runs}) > 1:
        warn("these files come from more than one ACL release or driver, and are all counted together")
    voters = gemm_tuner.near_best(ranked, tolerance)
    polls = gemm_tuner.polls(voters)

    print_text(f"Results: {len(ranked):,}. Rejected or failed, and left out: {len(runs) - len(ranked):,}.\n")
    if debug:
        rows = [
            (gemm_tuner.NAMES[p.strategy], gemm_tuner.spell(config), n)
            for p in polls
            for config, n in p.votes
        ]
        print_table(("strategy", "config", "votes"), rows, align="<<>")
        print_text("")
    print_table(
        ("strategy", "shapes", "best config", "votes", "std"),
        [
            (
                gemm_tuner.NAMES[p.strategy],
                p.shapes,
                gemm_tuner.spell(p.votes[0][0]),
                p.votes[0][1],
                p.deviation,
            )
            for p in polls
        ],
        align="<><>",
    )
    if output is not None:
        output.mkdir(parents=True, exist_ok=True)
        files = (gemm_tuner.csv_files if layout is Format.CSV else gemm_tuner.json_files)(
            ranked if debug else voters
        )
        write_files({output / name: content for name, content in files.items()})
        print_text(f"\nWrote {', '.join(files)} in {output}.")
    next_step(f"mlgo import {shlex.quote(str(results))} --ip NAME, to train a .mlgo file on these timings")
