"""The commands that measure: `tune`, `collect` and `verify`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mlgo.cli.terminal import next_step, note, print_json, print_table, print_text, warn
from mlgo.cli.trees import print_contents, print_training
from mlgo.options import CODE, HEURISTICS, STORE, CollectOptions, FunctionName, Json, VerifyOptions
from mlgo.report.verdict import KEEP, plain_verdict, state, worth_installing
from mlgo.store.setup import Setup
from mlgo.store.verdicts import Stop, Verdict
from mlgo.text import count

if TYPE_CHECKING:
    from mlgo.workflows.tune import Tuned


def tune(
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
    from mlgo.cli.progress import CollectionPrinter
    from mlgo.workflows.tune import tune

    with CollectionPrinter(options, verbose=verbose, json=json) as printer:
        tuned = tune(options, output, printer, name=name)
    if json:
        print_json([plain_verdict(*pair) for pair in tuned.verdicts])
    else:
        note("")
        _print_verdicts(tuned.verdicts, verbose=verbose)
        print()
        if verbose:
            _print_details(tuned)
        _print_files(tuned, options.store)
    next_step(_advice(tuned))


def collect(options: CollectOptions) -> None:
    """Time candidates on the problems of each SOURCE, `general` by default.

    It measures first what matters most, stores results as they arrive, and resumes when run again.

    Example: mlgo collect resnet50 --budget 2m
    """
    from mlgo.cli.progress import CollectionPrinter
    from mlgo.workflows.collect import collect

    with CollectionPrinter(options) as printer:
        summaries = collect(options, printer)
    if not any(summary.timed for summary in summaries):
        return
    if unlisted := sorted({label for summary in summaries for label in summary.unlisted}):
        warn(
            f"{options.store} has timings of {count(len(unlisted), 'candidate')} that the bench file no "
            f"longer lists, first {unlisted[0]}, and `mlgo train` may choose them. `mlgo tune` does not"
        )
    train = ["mlgo", "train"]
    train += ["--store", str(options.store)] if options.store != STORE else []
    train += ["--setup", str(summaries[0].setup_id)] if len(summaries) > 1 else []
    train += (
        ["--for", options.reader] if options.reader and options.reader != summaries[0].setup.reader else []
    )
    next_step(shlex.join(train + ["--no-images"] * options.no_images))


def verify(
    file: Annotated[Path, Argument(metavar="FILE", help="A .mlgo file or a model.")],
    options: VerifyOptions,
    json: Json = False,
) -> None:
    """Race a file against no file on the problems of each SOURCE, and say whether it is faster.

    Everything is timed afresh, in shuffled rounds. With no SOURCE, it takes the network that was last raced
    or collected in the store, or else `general`.

    Example: mlgo verify heuristics.mlgo resnet50
    """
    from mlgo.cli.progress import ProgressPrinter
    from mlgo.workflows.verify import require_a_race, verify

    with ProgressPrinter() as printer:
        verdicts = verify(file, options, printer)
    if json:
        print_json([plain_verdict(*pair) for pair in verdicts])
    else:
        _print_verdicts(verdicts, verbose=True)
    require_a_race([verdict for _, verdict in verdicts])
    if _ran_out_of_time(verdicts):
        next_step("the same command with a larger --budget")


def _print_verdicts(verdicts: Sequence[tuple[Setup, Verdict]], *, verbose: bool) -> None:
    several = len({setup for setup, _ in verdicts}) > 1
    paragraphs = []
    for setup, verdict in verdicts:
        statement = state(verdict, setup)
        heading = [f"On {setup}:"] if several else []
        paragraphs.append(heading + (statement.sentences if verbose else statement.essentials))
    if not worth_installing(verdict for _, verdict in verdicts):
        paragraphs.append([KEEP])
    print_text("\n\n".join(map("\n".join, paragraphs)))


def _print_details(tuned: Tuned) -> None:
    print_training(tuned.entries, gains=False)  # only the race may claim a gain
    print_contents(tuned.output, tuned.entries)
    if worth_installing(verdict for _, verdict in tuned.verdicts):
        print_text(f"\n{tuned.output.instructions(tuned.entries, tuned.work_groups)}")
    print()


def _print_files(tuned: Tuned, store: Path) -> None:
    output = tuned.output
    files = {str(output.path): output.purpose(tuned.entries)}
    if tuned.work_groups:
        files[str(tuned.work_groups)] = "has the work-group sizes that those times assume"
    files[str(output.report)] = "shows each layer's gain, and how to use the result"
    files[f"{output.model}, {store}"] = "keep the trees and timings, for later commands"
    first, *others = files.items()
    print_table(("Wrote", *first), (("", *file) for file in others))


def _advice(tuned: Tuned) -> str:
    if _ran_out_of_time(tuned.verdicts):
        return "the same command with a larger --budget: it resumes, and races again"
    if worth_installing(verdict for _, verdict in tuned.verdicts):
        return tuned.output.how_to_install(tuned.entries, tuned.work_groups)
    if all(result.summary.complete for result in tuned.results):
        return f"open {shlex.quote(str(tuned.output.report))} in a browser, to see each layer"
    return "the same command with a larger --budget: it resumes, and more timings may find a gain"


def _ran_out_of_time(verdicts: Sequence[tuple[Setup, Verdict]]) -> bool:
    return any(verdict.race.stop is Stop.OUT_OF_TIME for _, verdict in verdicts)
