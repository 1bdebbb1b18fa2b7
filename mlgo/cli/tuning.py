"""The commands that measure: `tune`, `collect` and `verify`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mlgo.cli.terminal import next_step, note, print_json, print_table, print_text
from mlgo.cli.trees import print_contents, print_training
from mlgo.options import CODE, HEURISTICS, PICKS, STORE, CollectOptions, FunctionName, Json, VerifyOptions
from mlgo.outputs import DotMlgoFile, for_triton
from mlgo.report import autotune
from mlgo.report.verdict import KEEP, autotune_remarks, plain_verdict, state, worth_installing
from mlgo.store.setup import Setup
from mlgo.store.verdicts import Stop, Verdict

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
            help=f"A .mlgo file, or code: .py or .h. By default {HEURISTICS}, or {CODE} with --bench, or "
            f"{PICKS} with --triton.",
        ),
    ] = None,
    name: FunctionName = None,
    fresh: Annotated[
        bool, Option("--fresh", help="Start a new file, and forget the networks and devices of the old one.")
    ] = False,
    json: Json = False,
) -> None:
    """Time the GEMMs of each SOURCE, write a file that picks their kernels, and say if it beats no file.

    A file that is already there is added to, and changes only where a new choice won. With no SOURCE, it
    takes the file's networks, or with no file the built-in suite `general`. With --bench, it times your own
    kernels, and writes a function that picks among them. With --triton, it runs your program, and
    writes the picks for its autotuned kernels. The same command again resumes.

    Example: mlgo tune network.tflite --budget 5m
    """
    from mlgo.cli.progress import CollectionPrinter
    from mlgo.workflows.tune import tune

    with CollectionPrinter(options, verbose=options.verbose, json=json) as printer:
        tuned = tune(options, output, printer, name=name, fresh=fresh)
    if json:
        print_json([plain_verdict(*pair) for pair in tuned.verdicts])
    else:
        note("")
        _print_verdicts(tuned.verdicts, _conclusion(tuned), verbose=options.verbose)
        print()
        if options.verbose:
            _print_details(tuned)
        _print_files(tuned, options.store)
    next_step(_advice(tuned))
    if stopped := tuned.results[0].stopped:
        raise stopped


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
    train = ["mlgo", "train"]
    train += ["--store", str(options.store)] if options.store != STORE else []
    train += ["--setup", str(summaries[0].setup_id)] if len(summaries) > 1 and not options.triton else []
    train += (
        ["--for", options.reader] if options.reader and options.reader != summaries[0].setup.reader else []
    )
    next_step(shlex.join(train + ["--no-images"] * options.no_images))


def verify(
    file: Annotated[Path, Argument(metavar="FILE", help="A .mlgo file, a model, or code beside its model.")],
    options: VerifyOptions,
    json: Json = False,
) -> None:
    """Race a file against no file on the problems of each SOURCE, and say whether it is faster.

    Everything is timed afresh, in shuffled rounds. With no SOURCE, it takes the file's networks. The exit
    code is 1 if the file is slower, fails or could not be raced.

    Example: mlgo verify heuristics.mlgo resnet50
    """
    from mlgo.cli.progress import ProgressPrinter
    from mlgo.workflows.verify import require_a_pass, verify

    with ProgressPrinter() as printer:
        verdicts = verify(file, options, printer)
    if json:
        print_json([plain_verdict(*pair) for pair in verdicts])
    else:
        _print_verdicts(
            verdicts, "" if options.triton or _is_worth_installing(verdicts) else KEEP, verbose=True
        )
    if _ran_out_of_time(verdicts):
        next_step("the same command with a larger --budget")
    require_a_pass(file, [verdict for _, verdict in verdicts])


def _print_verdicts(verdicts: Sequence[tuple[Setup, Verdict]], conclusion: str, *, verbose: bool) -> None:
    if any(setup.kernel for setup, _ in verdicts):
        print_table(autotune.HEADER, autotune.rows(verdicts), align="<<>")
        print_text("\n".join(["", *autotune_remarks(verdicts), *filter(None, [conclusion])]))
        return
    several = len({setup for setup, _ in verdicts}) > 1
    paragraphs = []
    for setup, verdict in verdicts:
        statement = state(verdict, setup)
        heading = [f"On {setup}:"] if several else []
        paragraphs.append(heading + (statement.sentences if verbose else statement.essentials))
    if conclusion:
        paragraphs.append([conclusion])
    print_text("\n\n".join(map("\n".join, paragraphs)))


def _conclusion(tuned: Tuned) -> str:
    """What became of the file, where the verdicts leave that open."""
    if tuned.is_unchanged:
        return f"Nothing beat {tuned.output.path}, so it is as it was."
    if _is_repaired(tuned):
        return f"{tuned.output.path} has changed, since a choice failed, was slower, or the bench file has."
    return KEEP if tuned.is_new and not _is_worth_installing(tuned.verdicts) else ""


def _print_details(tuned: Tuned) -> None:
    entries = tuned.output.share_of(tuned.entries)
    print_training(entries, gains=False)  # only the race may claim a gain
    if not tuned.is_unchanged:
        print_contents(tuned.output, entries)
    if _is_worth_installing(tuned.verdicts):
        print_text(f"\n{tuned.output.instructions(entries, tuned.work_groups)}")
    print()


def _print_files(tuned: Tuned, store: Path) -> None:
    output = tuned.output
    purposes = {
        output.path: output.purpose(tuned.entries),
        output.work_groups: "has the work-group sizes that those times assume",
    }
    files = {str(path): purpose for path, purpose in purposes.items() if path in tuned.written}
    row = "layer" if isinstance(output, DotMlgoFile) else "shape"
    shown = "key's config" if for_triton(tuned.entries) else f"{row}'s gain"
    files[str(output.report)] = f"shows each {shown}, and how to use the result"
    if output.model in tuned.written:
        files[f"{output.model}, {store}"] = "keep the trees and timings, for later commands"
    else:
        files[str(store)] = "keeps the timings, for later commands"
    first, *others = files.items()
    print_table(("Wrote", *first), (("", *file) for file in others))


def _advice(tuned: Tuned) -> str:
    has_gained = any(decision.displaced for result in tuned.results for decision in result.decisions)
    if _ran_out_of_time(tuned.verdicts) and not has_gained:
        return "the same command with a larger --budget: it resumes, and races again"
    if any(verdict.race.outcome == "slower" and not verdict.challenge for _, verdict in tuned.verdicts):
        return "the same command with no SOURCE, which tunes all the file's networks"
    if _is_worth_installing(tuned.verdicts) or _is_repaired(tuned):
        return tuned.output.how_to_install(tuned.output.share_of(tuned.entries), tuned.work_groups)
    if all(result.summary.complete for result in tuned.results):
        return f"open {shlex.quote(str(tuned.output.report))} in a browser, to see each layer"
    return "the same command with a larger --budget: it resumes, and more timings may find a gain"


def _ran_out_of_time(verdicts: Sequence[tuple[Setup, Verdict]]) -> bool:
    return any((x.autotune or x).race.stop is Stop.OUT_OF_TIME for _, x in verdicts)


def _is_worth_installing(verdicts: Sequence[tuple[Setup, Verdict]]) -> bool:
    return worth_installing(verdict for _, verdict in verdicts)


def _is_repaired(tuned: Tuned) -> bool:
    return any(decision.is_repair for result in tuned.results for decision in result.decisions)
