"""The program's standard output and error, made safe for whatever names and drivers send to them."""

import io
import os
import sys
from typing import TextIO

from mlgo.text import printable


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


def guard_streams() -> None:
    """Only `sys.stdout` reaches standard output. What C code or a child prints goes to standard error."""
    if not (sys.stdout and sys.stderr):  # the caller closed one
        return
    results = os.dup(1)
    os.dup2(2, 1)  # never undone, since C may flush a driver's banner only at exit
    sys.stdout, sys.stderr = _PrintableStream(results, sys.stdout), _PrintableStream(2, sys.stderr)
