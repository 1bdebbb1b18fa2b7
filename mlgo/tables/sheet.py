"""The one CSV reader. It gives each row's cells by column."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from operator import itemgetter

from mlgo.errors import FormatError
from mlgo.files import StrPath
from mlgo.gemm.problem import Problem
from mlgo.tables.content import require_text
from mlgo.tables.dtypes import holds_usual_dtype, parse_dtype
from mlgo.tables.header import VAGUE, Columns, heading_key
from mlgo.tables.numbers import Numbers, is_number
from mlgo.tables.start import COMMENT, find_start
from mlgo.tables.text import line_numbers
from mlgo.wording import count

MAX_LINE = 1 << 17  # characters; the csv module's own limit for a cell
_BLANK = re.compile(r"[\s:=-]*")  # or a rule, as under a header in Markdown
_TOTAL = frozenset({"Total", "TOTAL", "total", "Grand Total"})
_HEAD = 1000  # lines searched for the header, and rows searched for the decimal mark
_MOST_KNOWN = 1 << 16
_NUMERIC = ("m", "n", "k", "b", "count", "time_us", "acl_default_us")
_DEFAULTS = {"b": "1", "dtype": "f32", "count": "1"}
_WORKBOOKS = b"PK\3\4", b"\xd0\xcf\x11\xe0"


class Sheet:
    """Use as `with sheet.rows() as rows`: an error raised in the block gains the file's name and line."""

    def __init__(self, path: StrPath, content: bytes, columns: Columns) -> None:
        if content.startswith(_WORKBOOKS):
            raise FormatError(f"{path} is a workbook or another archive: save the {columns.kind} as CSV")
        self.path, self._content, self._columns = path, content, columns
        self._encoding = require_text(path, content)
        self._separator, self._headings, self._skip, self._titles = find_start(path, self._head(), columns)
        self.line = 0
        self._not_dtypes: Collection[str] = ()
        with self.rows() as rows:
            sample = [dict(zip(columns.names, row, strict=True)) for row in islice(rows, _HEAD)]
        if not any(holds_usual_dtype(row["dtype"]) for row in sample):
            self._not_dtypes = VAGUE
        self.numbers = Numbers(self._separator, (row.get(name, "") for row in sample for name in _NUMERIC))
        self._known: dict[str, int] = {}  # sizes by their text, which a long list repeats

    @contextmanager
    def rows(self, *extra: str) -> Iterator[Iterator[tuple[str, ...]]]:
        """Each row's cells in the order of `Columns.names` and then `extra`. A missing column is empty."""
        self._names: dict[str, str] = {}  # of each heading met so far
        self._skipped = list(self._titles)
        self._new_headers: list[int] = []
        try:
            yield self._rows((*self._columns.names, *extra))
        except FormatError as error:
            raise type(error)(f"{self.path}, line {self.line}: {error}") from None
        except csv.Error as error:
            raise FormatError(f"{self.path}, after line {self.line}: unbalanced quotes ({error})") from None

    @property
    def ignored(self) -> list[str]:
        """The headings of the file's other columns."""
        return [heading for heading, name in self._names.items() if name not in self._columns.names]

    def remarks(self) -> list[str]:
        """How the columns were taken and which lines were skipped, once the rows have been read."""
        renamed = [
            f"{old} as {new}" for old, new in self._names.items() if heading_key(old) != heading_key(new)
        ]
        remarks = []
        if renamed:
            remarks.append(f"read {', '.join(renamed)}")
        if ignored := self.ignored:
            remarks.append(f"ignored the {'columns' if ignored[1:] else 'column'} {', '.join(ignored):.1000}")
        if self._new_headers:
            remarks.append(f"read on under another header at {line_numbers(self._new_headers)}")
        if self._skipped:
            remarks.append(
                f"skipped {line_numbers(self._skipped)}, as a title, comment, total or row with no shape"
            )
        return [f"{self.path}: {remark}." for remark in remarks]

    def default_remarks(self, empty: Mapping[str, int]) -> list[str]:
        """The defaults that were taken. `empty` counts the rows that have no value, by column."""
        missing = [
            name for name in _DEFAULTS if name in self._columns.names and name not in self._names.values()
        ]
        taken = ", ".join(f"{name} = {_DEFAULTS[name]}" for name in missing)
        remarks = [f"{self.path}: took {taken}, since no column says otherwise."] if missing else []
        remarks += (
            f"{self.path}: took {name} = {_DEFAULTS[name]} in {count(rows, 'row')} with none."
            for name, rows in empty.items()
            if rows and name not in missing
        )
        return remarks

    def problem(self, m: str, n: str, k: str, b: str, dtype: str) -> Problem:
        known = self._known.get
        return Problem(
            known(m) or self.whole("m", m),
            known(n) or self.whole("n", n),
            known(k) or self.whole("k", k),
            b=known(b) or self.whole("b", b.strip() or "1"),
            dtype=parse_dtype(dtype.strip() or "f32"),
        )

    def whole(self, column: str, cell: str) -> int:
        if size := self._known.get(cell):
            return size
        size = self.numbers.whole(column, cell)
        if len(self._known) < _MOST_KNOWN:
            self._known[cell] = size
        return size

    def _rows(self, names: Sequence[str]) -> Iterator[tuple[str, ...]]:
        self.line = self._skip
        header = self._header(self._headings)
        width, m, pick = _layout(header, names)
        lines = islice(self._lines(), self._skip, None)
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        for row in reader:
            self.line = self._skip + reader.line_num
            if row and row[0] in _TOTAL:
                self._skipped.append(self.line)
                continue
            if len(row) != width or not row[m].isdigit():
                if not any(map(is_number, row[m : m + 1])):
                    if _BLANK.fullmatch("".join(row)):
                        continue
                    # Tables that were joined end to end each have a header.
                    if set(self._columns.required) <= set(self._columns.name(row)):
                        previous, header = header, self._header(row)
                        width, m, pick = _layout(header, names)
                        if header != previous:
                            self._new_headers.append(self.line)
                        continue
                    if COMMENT.match(row[0]) or self._is_caption(row, header):
                        self._skipped.append(self.line)
                        continue
                if any(map(str.strip, row[width:])):
                    raise FormatError(
                        f"{len(row)} cells under {width} columns ({', '.join(header)[:200]}): "
                        f"a value that holds {self._separator!r} needs quotes"
                    )
                row += [""] * (width - len(row))
            row.append("")
            yield pick(row)

    def _header(self, headings: Sequence[str]) -> list[str]:
        header = self._columns.name(headings, self._not_dtypes)
        if twice := [name for name in self._columns.names if header.count(name) > 1]:
            raise FormatError(f"two columns are named {twice[0]}")
        self._names |= {old.strip(): new for old, new in zip(headings, header, strict=True) if new}
        return header

    def _is_caption(self, row: Sequence[str], header: Sequence[str]) -> bool:
        """Whether a row is a title between tables, or a layer that has no shape."""
        needed = (cell for cell, name in zip(row, header, strict=False) if name in self._columns.required)
        filled = [cell.strip() for cell in needed if cell.strip()]
        return len(filled) <= 1 and not any(cell[0].isdigit() for cell in filled)

    def _lines(self) -> Iterator[str]:
        text = io.TextIOWrapper(io.BytesIO(self._content), self._encoding, newline="")
        while line := text.readline(MAX_LINE):
            if len(line) == MAX_LINE:
                raise FormatError(f"a line is longer than the limit of {MAX_LINE} characters")
            yield line

    def _head(self) -> list[str]:
        try:
            return list(islice(self._lines(), _HEAD))
        except FormatError as error:
            raise FormatError(f"{self.path} is not a {self._columns.kind}: {error}") from None


def _layout(
    header: list[str], names: Sequence[str]
) -> tuple[int, int, Callable[[list[str]], tuple[str, ...]]]:
    """The width, the place of m, and what picks `names` from a row that ends in a spare empty cell."""
    places = (header.index(name) if name in header else -1 for name in names)
    return len(header), header.index("m"), itemgetter(*places)
