"""`mlgo tune`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mlgo.options import CODE, HEURISTICS, CollectOptions, FunctionName, Json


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
    verbose: Annotated[
        bool,
        Option("--verbose", help="Also show what was measured, the trees' scores and the whole verdict."),
    ] = False,
    json: Json = False,
) -> None:
    """Time the GEMMs of each SOURCE, write a file that picks their kernels, and say if it beats no file.

    With no SOURCE, it takes the built-in suite `general`. With --bench, it times your own kernels, and
    writes a function that picks among them. The same command again resumes.

    Example: mlgo tune network.tflite --budget 5m
    """
    from mlgo.cli.collecting import CollectionPrinter
    from mlgo.cli.tuned import print_tuned
    from mlgo.workflows.export import warnings_of
    from mlgo.workflows.tune import tune
    from mlgo.workflows.tune_files import default_output

    output = output or default_output(options)
    with CollectionPrinter(options, verbose=verbose, json=json) as printer:
        tuned = tune(options, output, printer, name=name)
        for warning in warnings_of(tuned.entries):
            printer.warn(warning)
    print_tuned(tuned, options, output, name=name, verbose=verbose, json=json)
