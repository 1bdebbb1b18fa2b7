"""How every command prints. Results go to standard output; remarks about them go to standard error."""

import json
import sys
from collections.abc import Iterable, Sequence

from mlgo.text import printable


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, align: str = "") -> None:
    """Plain columns. `align` has a < or > for each of the first columns; the rest go left."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, align.ljust(len(widths), "<"), widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())


def print_text(text: str) -> None:
    print(printable(text))


def note(message: str) -> None:
    sys.stdout.flush()
    print(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


def next_step(command: str) -> None:
    note(f"Next: {command}")
