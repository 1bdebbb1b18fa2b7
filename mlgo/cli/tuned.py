"""What `tune` prints when it ends: the verdict, the files and the next step."""

import shlex
from pathlib import Path

from mlgo.cli.export import print_export, print_how_to_load
from mlgo.cli.output import next_step, note, print_table
from mlgo.cli.train import print_training
from mlgo.cli.verdicts import print_verdicts, print_verdicts_as_json
from mlgo.options import MODEL, REPORT, CollectOptions
from mlgo.report.usage import how_to_call
from mlgo.report.verdict import worth_installing
from mlgo.trees.entry import card_path
from mlgo.trees.export import is_code
from mlgo.workflows.tune import Tuned
from mlgo.workflows.tune_files import beside, default_output


def print_tuned(
    tuned: Tuned, options: CollectOptions, output: Path, *, name: str | None, verbose: bool, json: bool
) -> None:
    # Whoever names an output may tune several in one folder, so they are shown its own model and report.
    model, report = (p if output == default_output(options) else beside(output, p) for p in (MODEL, REPORT))
    if json:
        print_verdicts_as_json(tuned.verdicts)
    else:
        note("")
        print_verdicts(tuned.verdicts, verbose=verbose)
        print()
        if verbose:
            _print_details(tuned, output, name)
        _print_files(tuned, output, report, model, options.store)
    next_step(_advice(tuned, output, report, name))


def _print_details(tuned: Tuned, output: Path, name: str | None) -> None:
    print_training(tuned.entries, gains=False)  # only the race may claim a gain
    print_export(output, tuned.entries)
    if _is_worth_installing(tuned):
        print_how_to_load(output, tuned.entries, tuned.work_groups, name=name)
    print()


def _print_files(tuned: Tuned, output: Path, report: Path, model: Path, store: Path) -> None:
    if is_code(output):
        files = {str(output): "picks a candidate for any shape"}
    elif any(entry.acl_may_read for entry in tuned.entries):
        files = {str(output): "picks a config for each GEMM"}
    else:
        files = {str(output): f"picks a config for each GEMM; keep {Path(card_path(output)).name} beside it"}
    if tuned.work_groups:
        files[str(tuned.work_groups)] = "has the work-group sizes that those times assume"
    files[str(report)] = "shows each layer's gain, and how to use the result"
    files[f"{model}, {store}"] = "keep the trees and timings, for later commands"
    first, *others = files.items()
    print_table(("Wrote", *first), (("", *file) for file in others))


def _advice(tuned: Tuned, output: Path, report: Path, name: str | None) -> str:
    page = shlex.quote(str(report))
    if any(verdict.race.out_of_time for _, verdict in tuned.verdicts):
        return "the same command with a larger --budget: it resumes, and races again"
    if not _is_worth_installing(tuned):
        if all(result.summary.complete for result in tuned.results):
            return f"open {page} in a browser, to see each layer"
        return "the same command with a larger --budget: it resumes, and more timings may find a gain"
    if is_code(output):
        load, *calls = (f"`{line}`" for line in how_to_call(output, tuned.entries, name=name).splitlines())
        return f"use it with {load}, then {' or '.join(calls)}"
    if any(entry.acl_may_read for entry in tuned.entries):
        files = " and ".join(str(path) for path in (output, tuned.work_groups) if path)
        return f"copy {files} to the device, and follow Install in {page}"
    return f"use it from Python, with mlgo.Predictor({str(output)!r}).matmul(a, b)"


def _is_worth_installing(tuned: Tuned) -> bool:
    return worth_installing(verdict for _, verdict in tuned.verdicts)
