"""`mlgo tune`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from mlgo.cli.export import print_export
from mlgo.cli.output import next_step, print_text
from mlgo.cli.train import print_training
from mlgo.options import HEURISTICS, MODEL, REPORT, CollectOptions


def command(
    options: CollectOptions,
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="The .mlgo file to write.")
    ] = HEURISTICS,
) -> None:
    """Collect, train, export and report in one go, for the problems of each SOURCE, `general` by default.

    Example: mlgo tune model.tflite --budget 5m
    """
    from mlgo.cli.collecting import CollectionPrinter
    from mlgo.workflows.tune import tune

    with CollectionPrinter(options) as printer:
        tuned = tune(options, output, printer)
    print()
    # The warnings come once, with the export.
    print_training([replace(entry, warnings=()) for entry in tuned.entries], MODEL)
    print_export(output, tuned.entries)
    print_text("\n".join(("", *tuned.verdict, f"\nWrote {REPORT}.")))
    next_step(f"open {shlex.quote(str(REPORT))} in a browser")
