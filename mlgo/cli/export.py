"""`mlgo export`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mlgo import options
from mlgo.cli.output import next_step, print_table, print_text, warn
from mlgo.errors import MlgoError
from mlgo.files import require_outputs

if TYPE_CHECKING:
    from mlgo.heuristics.model import Entry


def command(
    file: Annotated[Path, Argument(metavar="FILE", help="The .mlgo file to write.")] = options.HEURISTICS,
    models: Annotated[
        list[Path] | None,
        Option("--model", metavar="JSON", help="A trained model; model.json by default. May be repeated."),
    ] = None,
    ip: options.Ip = None,
) -> None:
    """Write the trees as a .mlgo file, with a card beside it. Several models merge into one file.

    --ip names the models that were trained from a table; if there are none, it renames them all.

    Example: mlgo export heuristics.mlgo --model g610.json --model g710.json
    """
    from mlgo.heuristics.export import exported_files
    from mlgo.heuristics.model import read_model
    from mlgo.workflows.export import export_with_warnings

    models = models or [options.MODEL]
    require_outputs(*exported_files(file), inputs=models)
    for model in models:
        if not model.exists():
            raise MlgoError(f"there is no model {model}: run `mlgo train` first, or name one with --model")
    entries = export_with_warnings(file, [entry for model in models for entry in read_model(model)], ip)
    print_export(file, entries)
    print_how_to_load(file, entries)
    name = shlex.quote(str(file))
    checks = any(entry.acl_may_read for entry in entries)
    next_step(
        f"mlgo check {name}" if checks else f"mlgo verify {name}, to see whether it is faster than none"
    )


def print_export(file: Path, entries: Sequence[Entry]) -> None:
    from mlgo.heuristics.card import card_path
    from mlgo.heuristics.forest import Forest
    from mlgo.heuristics.tree import Tree, leaves

    print_text(f"Wrote {file} and its card, {card_path(file)}. Read back, it gives the model's answers.\n")
    rows = []
    for entry in entries:
        forest = entry.forest or Forest()
        trees: list[tuple[str, Tree[Any] | None]] = [("strategy", forest.strategy), *forest.configs.items()]
        sizes = ", ".join(f"{name} {len(leaves(tree))}" for name, tree in trees if tree)
        rows.append((entry.ip, entry.dtype, entry.reader, len(entry.problems), sizes))
    print_table(("ip", "dtype", "for", "problems", "leaves, pins included"), rows, align="<<<>")
    print_export_warnings(entries)


def print_export_warnings(entries: Sequence[Entry]) -> None:
    for warning in dict.fromkeys(warning for entry in entries for warning in entry.warnings):
        warn(warning)


def print_how_to_load(file: Path, entries: Sequence[Entry], work_groups: Path | None = None) -> None:
    from mlgo.acl.advice import how_to_load

    in_python = f"To load it in Python: mlgo.Predictor({str(file)!r})"
    print_text(
        "\n" + (how_to_load(file, work_groups) if any(entry.acl_may_read for entry in entries) else in_python)
    )
