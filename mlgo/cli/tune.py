"""`mlgo tune`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from mlgo.cli.export import print_export, print_export_warnings, print_how_to_load
from mlgo.cli.output import next_step, print_text
from mlgo.cli.train import print_training
from mlgo.options import CODE, HEURISTICS, MODEL, REPORT, CollectOptions, FunctionName, Json


def command(
    options: CollectOptions,
    output: Annotated[
        Path | None,
        Option(
            "-o",
            "--output",
            metavar="FILE",
            help=f"A .mlgo file, or code: .py or .h. By default {HEURISTICS}, or {CODE} with --bench.",
        ),
    ] = None,
    name: FunctionName = None,
    json: Json = False,
) -> None:
    """Collect, train, race, export and report, for the problems of each SOURCE, `general` by default.

    The race times the file afresh against no file, within the budget. A layer that loses gets the baseline.
    With --bench, it times your own kernels, and writes a function that picks among them.

    Example: mlgo tune model.tflite --budget 5m
    """
    from mlgo.cli.collecting import CollectionPrinter
    from mlgo.cli.verdicts import print_verdicts, print_verdicts_as_json
    from mlgo.report.verdict import worth_installing
    from mlgo.workflows.tune import beside, default_output, tune

    output = output or default_output(options)
    with CollectionPrinter(options, json=json) as printer:
        tuned = tune(options, output, printer, name=name)
    report = beside(output, REPORT)
    if json:
        print_export_warnings(tuned.entries)
        print_verdicts_as_json(tuned.verdicts)
    else:
        print()
        # The warnings come once, with the export. The gain comes once too, from the race.
        print_training([replace(entry, warnings=()) for entry in tuned.entries], gains=False)
        print_text(f"Wrote {beside(output, MODEL)}, and a copy as {MODEL}.")
        print_export(output, tuned.entries)
        if tuned.work_groups:
            print_text(
                f"Wrote {tuned.work_groups}, with the work-group sizes of these layers under that file."
            )
        print()
        print_verdicts(tuned.verdicts)
        if worth_installing(verdict for _, verdict in tuned.verdicts):
            print_how_to_load(output, tuned.entries, tuned.work_groups, name=name)
        print_text(f"\nWrote {report}, and a copy as {REPORT}.")
    if any(verdict.race.out_of_time for _, verdict in tuned.verdicts):
        next_step("the same command with a larger --budget: it resumes, and races again")
    else:
        next_step(f"open {shlex.quote(str(report))} in a browser")
