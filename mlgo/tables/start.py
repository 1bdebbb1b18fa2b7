"""Finds how a table starts: its separator, its header and the titles above it."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlgo.errors import FormatError
from mlgo.files import StrPath
from mlgo.tables.header import Columns, heading_key
from mlgo.tables.numbers import is_number

_SEPARATORS = ",;\t| "
COMMENT = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?])|```)")  # but #N/A and #REF! are broken cells


class TableStart(NamedTuple):
    separator: str
    headings: Sequence[str]
    skip: int  # lines before the first row
    titles: list[int]  # the numbers of those that hold other words than the header


def find_start(path: StrPath, head: Sequence[str], columns: Columns) -> TableStart:
    """`head` is the file's first lines."""
    nearest: list[str] = []
    for number, separator, row in _splits(head, _SEPARATORS):
        names = columns.name(row)
        # A title may well hold the words M, N and K, so spaces part only a line of nothing else.
        if separator == " " and not all(name in columns.names for name in names if heading_key(name)):
            continue
        found = [name for name in columns.required if name in names]
        if len(found) == len(columns.required):
            return TableStart(separator, row, number, _with_words(head[: number - 1]))
        nearest = max(nearest, found, key=len)
    if columns.headerless and not nearest and (start := _headerless_start(head)):
        separator, skip = start
        return TableStart(separator, columns.headerless, skip, _with_words(head[:skip]))
    raise FormatError(f"{path} {_why_no_header(head, columns, nearest)}")


def _why_no_header(head: Sequence[str], columns: Columns, found: list[str]) -> str:
    kind, required = columns.kind, columns.required
    needs = f"a {kind} needs a header with {', '.join(required)}"
    if not any(map(str.strip, head)):
        return f"is empty: {needs}"
    if any("\0" in line for line in head):
        return f"is not UTF-8 text: save the {kind} as CSV UTF-8"
    if found:
        return f"has no column {', '.join(name for name in required if name not in found)}: {needs}"
    return f"has no header: {needs}"


def _with_words(lines: Sequence[str]) -> list[int]:
    return [number for number, line in enumerate(lines, 1) if heading_key(line) not in ("", "sep")]


def _splits(lines: Sequence[str], separators: str) -> Iterator[tuple[int, str, list[str]]]:
    for number, line in enumerate(lines, 1):
        for separator in separators:
            if separator in line:
                cells = csv.reader([line.rstrip()], delimiter=separator, skipinitialspace=True)
                yield number, separator, next(cells, [])


def _is_remark(row: Sequence[str]) -> bool:
    return not any(map(str.strip, row)) or bool(COMMENT.match(row[0]))


def _headerless_start(head: Sequence[str]) -> tuple[str, int] | None:
    """The separator and the lines to skip, if numbers come before anything that could be a header."""
    for number, separator, row in _splits(head, _SEPARATORS):
        cells = [cell for cell in row if cell.strip()]
        numbers = sum(map(is_number, cells))
        # A row with a bad cell is still a row, so that the error names it. A title has many words.
        if len(row) >= 3 and numbers >= (len(cells) if separator == " " else 2) and not _is_remark(row):
            above = _splits(head[: number - 1], separator.strip(" "))
            headed = any(sum(map(bool, r)) >= len(cells) and not _is_remark(r) for *_, r in above)
            return None if headed else (separator, number - 1)
    return None
