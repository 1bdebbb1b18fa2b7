"""`mlgo tune`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from mlgo.cli import options
from mlgo.cli.export import print_export
from mlgo.cli.job import takes_job
from mlgo.cli.output import next_step, print_text
from mlgo.cli.train import print_training
from mlgo.errors import MlgoError

if TYPE_CHECKING:
    from mlgo.workflows.collect import Job


@takes_job
def command(
    job: "Job",
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="The .mlgo file to write.")
    ] = options.HEURISTICS,
) -> None:
    """Collect, train, export and report in one go, for the problems of each SOURCE, `general` by default.

    Example: mlgo tune model.tflite --budget 5m
    """
    from mlgo.cli.collecting import collect_aloud
    from mlgo.workflows.tune import Pipeline

    pipeline = Pipeline(job, options.MODEL, output, options.REPORT)
    if not (setups := [summary.setup_id for summary in collect_aloud(job) if summary.timed]):
        raise MlgoError("no problem has a time, so there is nothing to train on")
    print(flush=True)
    entries, verdict = pipeline.finish(setups)
    # The warnings come once, with the export.
    print_training([replace(entry, warnings=()) for entry in entries], pipeline.model)
    print_export(output, entries)
    print_text("\n".join(("", *verdict, f"\nWrote {pipeline.report}.")))
    next_step(f"open {shlex.quote(str(pipeline.report))} in a browser")
