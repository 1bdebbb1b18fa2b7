"""Free text in a cell. It stays text in a spreadsheet, and comes back as it was."""

import re
from collections.abc import Sequence

from mlgo.wording import first_few

# A spreadsheet runs what starts with one of =+-@, and a reader trims spaces. An apostrophe stops both.
_FRAGILE = re.compile(r"\A'*[=+\-@\s]|\s\Z")


def format_text(text: str) -> str:
    if _FRAGILE.search(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text


def parse_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FRAGILE.search(cell[1:]) else cell.strip()


def line_numbers(lines: Sequence[int]) -> str:
    """`line 3`, or `lines 3, 4, 5, 6, 7 and 2 more`."""
    return f"{'lines' if lines[1:] else 'line'} {first_few(lines, 5)}"
