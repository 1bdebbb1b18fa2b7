"""`mlgo dump`: a store's measured cells as a timing table."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from mlgo import options
from mlgo.cli.output import next_step, note, print_text
from mlgo.errors import MlgoError
from mlgo.files import Kind, require_outputs


def command(
    store: options.StorePath = options.STORE,
    setup: options.SetupId = None,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="CSV", help="A .csv or .csv.gz file, in place of standard output."),
    ] = None,
) -> None:
    """Write the measured cells of one setup as a timing table, failures included.

    Example: mlgo dump -o timings.csv.gz
    """
    from mlgo.cli.inputs import choose_setup
    from mlgo.store.store import Store
    from mlgo.tables.reader import write_content
    from mlgo.tables.timings import format_timings

    if output:
        require_outputs((output, Kind.TIMINGS))
    with Store(store) as opened:
        chosen = choose_setup(opened, setup)
        cells, described = list(opened.cells(chosen)), opened.setups()[chosen]
    if not cells:
        raise MlgoError(f"setup {chosen} of {store} has no cells: run `mlgo collect` or `mlgo import` first")
    if output:
        write_content(output, format_timings(cells))
        note(f"Wrote {len(cells):,} cells of {described} to {output}.")
        next_step(f"mlgo train {shlex.quote(str(output))}")
    elif sys.stdout.isatty():
        print_text(format_timings(cells).rstrip())
    else:
        sys.stdout.buffer.write(format_timings(cells).encode())
        sys.stdout.buffer.flush()
