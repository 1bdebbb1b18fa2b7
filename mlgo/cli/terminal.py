"""How every command prints. Results go to standard output; remarks about them go to standard error."""

import io
import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from mlgo.collect.progress import Listener
from mlgo.text import printable


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, align: str = "") -> None:
    """Print plain columns. `align` has a < or > for each of the first columns; the rest go left."""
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


class Printer(Listener):
    """Prints a workflow's remarks, and each of its warnings once."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def say(self, remark: str) -> None:
        note(remark)

    def warn(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            warn(warning)


def guard_streams() -> None:
    """Let only `sys.stdout` reach standard output. What C code or a child prints goes to standard error."""
    if not (sys.stdout and sys.stderr):  # the caller closed one
        return
    results = os.dup(1)
    os.dup2(2, 1)  # never undone, since C may flush a driver's banner only at exit
    sys.stdout, sys.stderr = _PrintableStream(results, sys.stdout), _PrintableStream(2, sys.stderr)


class _PrintableStream(io.TextIOWrapper):
    """Escapes control characters, and what its encoding lacks, whichever library writes them."""

    def __init__(self, descriptor: int, like: TextIO) -> None:
        super().__init__(
            open(descriptor, "wb", closefd=False),  # noqa: SIM115
            like.encoding,
            "backslashreplace",
            line_buffering=True,
        )

    def write(self, text: str) -> int:
        super().write(printable(text))
        return len(text)
