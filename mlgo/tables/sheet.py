"""The one CSV reader. It finds the separator and the header, and gives each row's cells by column."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter

from mlgo.errors import FormatError
from mlgo.files import StrPath
from mlgo.gemm.problem import Problem
from mlgo.tables.dtypes import parse_dtype
from mlgo.tables.numbers import Numbers, is_number

MAX_LINE = 1 << 17  # characters; the csv module's own limit for a cell
_SEPARATORS = ",;\t| "
_REMARK = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?])|```)")  # but #N/A and #REF! are broken cells
_HEAD = 1000  # lines searched for the header, and rows searched for the decimal mark
_NUMERIC = ("m", "n", "k", "b", "count", "time_us", "acl_default_us")
_ALIASES = {"batch": "b", "batch_size": "b", "data_type": "dtype", "timeus": "time_us"}


@dataclass(frozen=True, slots=True)
class Columns:
    kind: str  # what to call the table in a message
    names: tuple[str, ...]
    required: tuple[str, ...]
    headerless: tuple[str, ...] = ()  # the order in a file that has no header, if one may lack it


class Sheet:
    """Use as `with sheet.rows() as rows`: an error raised in the block gains the file's name and line."""

    def __init__(self, path: StrPath, content: bytes, columns: Columns) -> None:
        self.path, self._content, self._columns = path, content, columns
        self._separator, self._header, self._skip = self._find_header()
        self.line = 0
        numeric = [i for i, name in enumerate(columns.names) if name in _NUMERIC]
        with self.rows() as rows:
            self.numbers = Numbers(self._separator, (row[i] for row in islice(rows, _HEAD) for i in numeric))

    @contextmanager
    def rows(self, *extra: str) -> Iterator[Iterator[tuple[str, ...]]]:
        """Each row's cells in the order of `Columns.names` and then `extra`. A missing column is empty."""
        try:
            yield self._rows((*self._columns.names, *extra))
        except FormatError as error:
            raise FormatError(f"{self.path}, line {self.line}: {error}") from None
        except csv.Error as error:
            raise FormatError(f"{self.path}, after line {self.line}: unbalanced quotes ({error})") from None

    @property
    def ignored(self) -> list[str]:
        """The names of the file's other columns."""
        return [name for name in self._header if name and name not in self._columns.names]

    def problem(self, m: str, n: str, k: str, b: str, dtype: str) -> Problem:
        whole = self.numbers.whole
        return Problem(
            whole("m", m),
            whole("n", n),
            whole("k", k),
            b=whole("b", b.strip() or "1"),
            dtype=parse_dtype(dtype.strip() or "f32"),
        )

    def _rows(self, names: Sequence[str]) -> Iterator[tuple[str, ...]]:
        header, width = self._header, len(self._header)
        pick = itemgetter(*(header.index(name) if name in header else -1 for name in names))
        m = header.index("m")
        lines = islice(self._lines(), self._skip, None)
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        self.line = self._skip
        for row in reader:
            self.line = self._skip + reader.line_num
            if len(row) != width or not row[m].isdigit():
                # Tables that were joined end to end repeat their header.
                if not any(map(is_number, row[m : m + 1])) and (_is_remark(row) or _names(row) == header):
                    continue
                if any(map(str.strip, row[width:])):
                    raise FormatError(
                        f"{len(row)} cells under {width} columns ({', '.join(header)[:200]}): "
                        f"a value that holds {self._separator!r} needs quotes"
                    )
                row += [""] * (width - len(row))
            row.append("")
            yield pick(row)

    def _lines(self) -> Iterator[str]:
        text = io.TextIOWrapper(io.BytesIO(self._content), "utf-8-sig", "backslashreplace", newline="")
        while line := text.readline(MAX_LINE):
            if len(line) == MAX_LINE:
                raise FormatError(f"a line is longer than the limit of {MAX_LINE} characters")
            yield line

    def _find_header(self) -> tuple[str, list[str], int]:
        """The separator, the name of each column, and how many lines come before the first row."""
        columns = self._columns
        try:
            head = list(islice(self._lines(), _HEAD))
        except FormatError as error:
            raise FormatError(f"{self.path} is not a {columns.kind}: {error}") from None
        nearest: list[str] = []
        for number, separator, row in _splits(head, _SEPARATORS):
            names = _names(row)
            # A title may well hold the words M, N and K, so spaces part only a line of nothing else.
            if separator == " " and not set(names) <= {*columns.names, ""}:
                continue
            found = [name for name in columns.required if name in names]
            if len(found) == len(columns.required):
                if twice := [name for name in columns.names if names.count(name) > 1]:
                    raise FormatError(f"{self.path}, line {number}: two columns are named {twice[0]}")
                return separator, names, number
            nearest = max(nearest, found, key=len)
        if columns.headerless and not nearest and (start := _headerless_start(head)):
            return start[0], list(columns.headerless), start[1]
        raise FormatError(f"{self.path} {self._why_no_header(nearest)}")

    def _why_no_header(self, found: list[str]) -> str:
        kind, required = self._columns.kind, self._columns.required
        needs = f"a {kind} needs a header with {', '.join(required)}"
        if not self._content.strip():
            return f"is empty: {needs}"
        if self._content.startswith(b"PK\3\4"):
            return f"is a workbook or another zip archive: save the {kind} as CSV"
        if b"\0" in self._content[:4096]:
            return f"is not UTF-8 text: save the {kind} as CSV UTF-8"
        if found:
            return f"has no column {', '.join(name for name in required if name not in found)}: {needs}"
        return f"has no header: {needs}"


def _splits(lines: Sequence[str], separators: str) -> Iterator[tuple[int, str, list[str]]]:
    for number, line in enumerate(lines, 1):
        for separator in separators:
            if separator in line:
                cells = csv.reader([line.rstrip()], delimiter=separator, skipinitialspace=True)
                yield number, separator, next(cells, [])


def _names(row: Sequence[str]) -> list[str]:
    """`Time (µs)` is `time_us`."""
    names = ["_".join(re.findall(r"[^\W_]+", re.sub("[µμ]", "u", cell.lower()))) for cell in row]
    return [name if _ALIASES.get(name) in names else _ALIASES.get(name, name) for name in names]


def _is_remark(row: Sequence[str]) -> bool:
    return not any(map(str.strip, row)) or bool(_REMARK.match(row[0]))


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
