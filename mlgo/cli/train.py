"""`mlgo train`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mlgo import options
from mlgo.cli.export import print_warnings
from mlgo.cli.output import next_step, print_json, print_text
from mlgo.cli.scores import MEASURED, UNSEEN, print_scores, table_size
from mlgo.errors import MlgoError
from mlgo.files import Kind, require_outputs
from mlgo.text import count, describe_config

if TYPE_CHECKING:
    from mlgo.trees.entry import Entry

_MOST_GUARDS_SHOWN = 5


def command(
    tables: Annotated[
        list[Path] | None,
        Argument(metavar="TABLE", help="Timing tables, in place of the store.", show_default=False),
    ] = None,
    store: options.StorePath = options.STORE,
    setup: options.SetupId = None,
    model: options.ModelPath = options.MODEL,
    reader: options.For = None,
    no_images: options.NoImages = False,
    max_leaves: Annotated[
        int | None, Option("--max-leaves", metavar="N", min=1, help="Cap each tree, pins included.")
    ] = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Learn trees that pick the fastest candidate, and score them on problems that they never saw.

    Example: mlgo train --for acl
    """
    from mlgo.cli.inputs import load_store, load_tables

    if tables and (store != options.STORE or setup is not None):
        raise MlgoError("--store and --setup choose timings from a store: leave them out, or the TABLE")
    require_outputs((model, Kind.MODEL), inputs=tables or [store])
    table = load_tables(tables) if tables else load_store(store, setup)

    from mlgo.learn.train import train
    from mlgo.trees.model import write_model

    entries = train(table, reader=reader, images=not no_images, max_leaves=max_leaves, seed=seed)
    write_model(model, entries)
    if json:
        print_json({"model": str(model), "entries": [_as_json(entry) for entry in entries]})
    else:
        print_training(entries)
        _print_a_config(entries)
        print_warnings(entries)
        print_text(f"Wrote {model}.")
    next_step(_next_command(entries, model))


def _as_json(entry: Entry) -> dict[str, object]:
    from mlgo.document import encode

    return {**encode(entry.facts), **_sizes(entry)}


def print_training(entries: Sequence[Entry], *, gains: bool = True) -> None:
    for entry in entries:
        scores, sizes = entry.scores, _sizes(entry)
        print_text(f"{entry.ip} {entry.dtype}, for {entry.reader}: {table_size(scores)}".lstrip())
        for reason, number in entry.left_out.items():
            print_text(f"Left out, also of the best times: {count(number, 'candidate')} that {reason}.")
        leaves, chosen = count(sizes["leaves"], "leaf", "leaves"), count(sizes["chosen"], "candidate")
        print(f"A tree of {leaves} and {count(sizes['pins'], 'pin')}, using {chosen}.")
        if entry.pins:
            print("A pin overrules the tree on one measured problem.")
        for label, guard in list(entry.guards.items())[:_MOST_GUARDS_SHOWN]:
            print_text(f"  {label} is chosen only where {guard}.")
        if (more := len(entry.guards) - _MOST_GUARDS_SHOWN) > 0:
            print(f"  And {count(more, 'more candidate')} with such a guard.")
        print_scores(scores, {UNSEEN: scores.unseen, MEASURED: scores.measured}, gains=gains)
        if scores.measured and not scores.unseen:
            print("\nThere are too few timings to score the trees on unseen problems.")
        print()


def _print_a_config(entries: Sequence[Entry]) -> None:
    """So that the labels in the tables can be read."""
    from mlgo.gemm.config import from_label

    labels = (entry.scores.single.candidate for entry in entries if entry.scores.single)
    if config := next(filter(None, map(from_label, labels)), None):
        print(f"The config {config} {describe_config(config)}.")


def _sizes(entry: Entry) -> dict[str, int]:
    from mlgo.trees.tree import leaves

    return {"leaves": len(leaves(entry.tree)), "pins": len(entry.pins), "chosen": len(entry.answers)}


def _next_command(entries: Sequence[Entry], model: Path) -> str:
    named = "" if model == options.MODEL else f" --model {shlex.quote(str(model))}"
    if not all(entry.forest for entry in entries):
        return f"mlgo export pick.py{named}, or pick.h for C"
    return f"mlgo export {options.HEURISTICS}{named}{'' if entries[0].ip else ' --ip NAME'}"
