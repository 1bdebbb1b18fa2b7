"""`mlgo import`"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from mlgo import options
from mlgo.cli.output import next_step, note, print_text, warn
from mlgo.text import count


def command(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="A folder of ACL's benchmark files, a timing table or another store.",
            show_default=False,
        ),
    ],
    store: options.StorePath = options.STORE,
    ip: options.Ip = None,
) -> None:
    """Add timings made elsewhere to the store.

    Benchmark files and tables name no GPU, so --ip says which it was. A damaged benchmark file is named
    and skipped. A cell that the store already has is kept, so importing twice adds nothing.

    Example: mlgo import results/ --ip g710
    """
    from mlgo.workflows.importing import import_paths

    imported = import_paths(paths, store, ip=ip)
    for remark in imported.remarks:
        warn(remark)
    print_text(f"Added {count(imported.added, 'new cell')} to {store}.")
    for number, setup in imported.setups.items():
        print_text(f"  setup {number}: {setup}")
    if not all(setup.ip for setup in imported.setups.values()):
        note("No GPU is named, so `mlgo export` will need --ip.")
    next_step("mlgo train" + ("" if store == options.STORE else f" --store {shlex.quote(str(store))}"))
