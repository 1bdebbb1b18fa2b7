"""`mlgo export`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mlgo import options
from mlgo.cli.output import next_step, print_table, print_text, warn
from mlgo.files import require_outputs

if TYPE_CHECKING:
    from mlgo.trees.entry import Entry


def command(
    file: Annotated[
        Path, Argument(metavar="FILE", help="A .mlgo file, or code: .py or .h.")
    ] = options.HEURISTICS,
    models: Annotated[
        list[Path] | None,
        Option("--model", metavar="JSON", help="A trained model; model.json by default. May be repeated."),
    ] = None,
    ip: options.Ip = None,
    name: options.FunctionName = None,
) -> None:
    """Write the trees as a .mlgo file and its card, or as Python or C. Several models merge into one file.

    --ip names the models that were trained from a table; if there are none, it renames them all. For
    code, it also chooses among several devices.

    Example: mlgo export heuristics.mlgo --model g610.json --model g710.json
    """
    from mlgo.cli.inputs import load_model
    from mlgo.trees.export import exported_files, is_code
    from mlgo.workflows.export import export_with_warnings

    models = models or [options.MODEL]
    require_outputs(*exported_files(file), inputs=models)
    trained = [entry for model in models for entry in load_model(model)]
    entries = export_with_warnings(file, trained, ip, name=name)
    print_export(file, entries)
    print_warnings(entries)
    print_how_to_load(file, entries, name=name)
    if is_code(file):
        bench = "" if all(entry.forest for entry in entries) else " --bench FILE.py"
        next_step(f"mlgo verify {shlex.quote(str(models[0]))}{bench}, to race these choices")
    elif any(entry.acl_may_read for entry in entries):
        next_step(f"mlgo check {shlex.quote(str(file))}")
    else:
        next_step(f"mlgo verify {shlex.quote(str(file))}, to see whether it is faster than none")


def print_export(file: Path, entries: Sequence[Entry]) -> None:
    from mlgo.trees.export import is_code

    (_print_code if is_code(file) else _print_dotmlgo)(file, entries)


def _print_code(file: Path, entries: Sequence[Entry]) -> None:
    from mlgo.trees.tree import leaves

    print_text(f"Wrote {file}.\n")
    rows = ((e.dtype, len(e.problems), len(leaves(e.tree)), len(e.pins), len(e.answers)) for e in entries)
    print_table(("dtype", "problems", "leaves", "pins", "candidates"), rows, align="<>>>>")


def _print_dotmlgo(file: Path, entries: Sequence[Entry]) -> None:
    from mlgo.trees.entry import card_path
    from mlgo.trees.tree import leaves

    print_text(
        f"Wrote {file}, and {card_path(file)} with the shapes that it was trained on and its scores.\n"
    )
    rows = []
    for entry in entries:
        trees = entry.forest.trees if entry.forest else {}
        sizes = ", ".join(f"{strategy or 'strategy'} {len(leaves(tree))}" for strategy, tree in trees.items())
        rows.append((entry.ip, entry.dtype, entry.reader, len(entry.problems), sizes))
    print_table(("GPU's name (ip)", "dtype", "for", "problems", "leaves in the file"), rows, align="<<<>")
    print("The file spells the tree several times over, and each pin as further leaves.")


def print_warnings(entries: Sequence[Entry]) -> None:
    from mlgo.workflows.export import warnings_of

    for warning in warnings_of(entries):
        warn(warning)


def print_how_to_load(
    file: Path, entries: Sequence[Entry], work_groups: Path | None = None, *, name: str | None = None
) -> None:
    from mlgo.acl.advice import how_to_load
    from mlgo.report.usage import how_to_call
    from mlgo.trees.export import is_code

    if is_code(file):
        print_text(f"\nTo call it:\n{indent(how_to_call(file, entries, name=name), '  ')}")
    elif any(entry.acl_may_read for entry in entries):
        print_text(f"\n{how_to_load(file, work_groups)}")
    else:
        print_text(f"\nTo load it in Python: mlgo.Predictor({str(file)!r})")
