"""The one CSV reader, for tables as people and spreadsheets save them.

A file may be gzipped, in any Unicode encoding, with any usual separator and with titles above its header.
Its headings may be other names for our columns. `Sheet` gives each row's cells by column.
"""

import csv
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import islice
from operator import itemgetter
from typing import NamedTuple
from unicodedata import normalize

from mlgo.errors import FormatError, MlgoError
from mlgo.files import Kind, StrPath, read_file, write_file
from mlgo.gemm.keys import SIZES, Keys, Value, kind_of_value
from mlgo.gemm.problem import Problem
from mlgo.tables.dtypes import holds_usual_dtype, parse_dtype
from mlgo.tables.headings import Columns, heading_key, unit_of
from mlgo.tables.numbers import Numbers, is_number
from mlgo.text import count, first_few

# A usual table reaches these three at about the same size. Each is checked before any row is read.
MAX_BYTES = 256 << 20
MAX_LINES = 5_000_000
_MAX_CELLS = 50_000_000
_MAX_CELLS_BETWEEN_ROWS = 100_000  # of titles, comments and headers, which are slower to read than rows

# A spreadsheet runs what starts with one of =+-@, and a reader trims spaces. An apostrophe stops both.
_FRAGILE = re.compile(r"\A'*[=+\-@\s]|\s\Z")

_VAGUE_HEADINGS = frozenset({"precision", "type"})  # may head data types, or such words as `conv` and `high`

_TABLE_SUFFIXES = ".csv", ".tsv", ".xlsx", ".xls"
_TEXT_SUFFIXES = "", ".txt", ".md", ".dat", ".log", ".out"
_ODD_SPACES = str.maketrans("\xa0\u2007\u202f", "   ", "\u200b\u2060\ufeff")  # no-break, and of no width
_SEPARATORS = ",;\t| "
_COMMENT = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?])|```)")  # but #N/A and #REF! are broken cells

MAX_LINE = 1 << 17  # characters; the csv module's own limit for a cell
_BLANK = re.compile(r"[\s:=-]*")  # or a rule, as under a header in Markdown
_TOTAL = frozenset({"Total", "TOTAL", "total", "Grand Total"})
_HEAD = 1000  # lines searched for the header, and rows searched for the decimal mark
_HEAD_CHARACTERS = 1 << 19  # in which the header must start
_NUMERIC_COLUMNS = ("count", "time_us", "acl_default_us", "Runtime")
_FLAGS: dict[str, Value] = {"true": True, "false": False, "yes": True, "no": False}
_DEFAULTS = {"b": "1", "dtype": "f32", "count": "1"}
_WORKBOOK_STARTS = b"PK\3\4", b"\xd0\xcf\x11\xe0"


class NoHeaderError(FormatError):
    """Nothing shows that the file is a table."""


class _TableStart(NamedTuple):
    separator: str
    headings: Sequence[str]
    skip: int  # lines before the first row
    titles: list[int]  # the numbers of those that hold other words than the header


class Sheet:
    """One table, whose rows are read in `with sheet.rows() as rows`.

    An error raised in that block gains the file's name and line.
    """

    def __init__(self, path: StrPath, content: bytes, columns: Columns) -> None:
        if content.startswith(_WORKBOOK_STARTS):
            raise FormatError(f"{path} is a workbook or another archive: save the {columns.kind} as CSV")
        self.path, self._content, self.columns = path, content, columns
        self._encoding = _encoding_of(path, content)
        self._separator, self._headings, self._skip, self._titles = _find_start(path, self._head(), columns)
        self._is_indexed = self._separator == " " and self._headings[0] == ""  # as pandas prints its rows
        self._unit_us = 1.0  # of the times under the present header
        self.line, self._line_count = 0, _count_lines(content)
        self._separator_count = content.count(self._separator.encode())
        self._not_dtypes: Collection[str] = ()
        self.key_count = len(columns.keys)
        self._sizes, self._anchor = columns.sizes, columns.required[0]
        with self.rows() as rows:
            sample = [dict(zip(columns.names, row, strict=True)) for row in islice(rows, _HEAD)]
        if not any(holds_usual_dtype(row["dtype"]) for row in sample):
            self._not_dtypes = _VAGUE_HEADINGS
        numeric = {*columns.keys, *_NUMERIC_COLUMNS}
        self.numbers = Numbers(self._separator, (row.get(name, "") for row in sample for name in numeric))
        # A line is surely a row if it has digits in this column, which is quick to see.
        self._anchor = next((x for x in columns.required if sample and sample[0][x].isdigit()), self._anchor)
        self._first: tuple[Keys, int] | None = None  # the first row's keys, and its line
        self.whole = lru_cache(maxsize=1 << 16)(self.numbers.whole)  # a long list repeats its sizes

    @contextmanager
    def rows(self, *extra: str) -> Iterator[Iterator[tuple[str, ...]]]:
        """Each row's cells in the order of `Columns.names` and then `extra`. A missing column is empty."""
        self._names: dict[str, str] = {}  # of each heading met so far
        self._skipped = list(self._titles)
        self._new_headers: list[int] = []
        try:
            yield self._rows((*self.columns.names, *extra))
        except MlgoError as error:
            raise type(error)(f"{self.path}, line {self.line}: {error}") from None
        except csv.Error as error:
            raise FormatError(f"{self.path}, after line {self.line}: unbalanced quotes ({error})") from None

    @property
    def ignored(self) -> list[str]:
        """The headings of the file's other columns."""
        return [heading for heading, name in self._names.items() if name not in self.columns.names]

    def remarks(self) -> list[str]:
        """How the columns were taken and which lines were skipped, once the rows have been read."""
        renamed = [
            f"{old} as {new}" for old, new in self._names.items() if heading_key(old) != heading_key(new)
        ]
        remarks = []
        if renamed:
            remarks.append(f"read {', '.join(renamed)}")
        if ignored := self.ignored:
            noun = "columns" if len(ignored) > 1 else "column"
            remarks.append(f"ignored the {noun} {', '.join(ignored):.1000}")
        if self._new_headers:
            remarks.append(f"read on under another header at {line_numbers(self._new_headers)}")
        if self._skipped:
            remarks.append(
                f"skipped {line_numbers(self._skipped)}, as a title, comment, total or row with no shape"
            )
        return [f"{self.path}: {remark}." for remark in remarks]

    def default_remarks(self, empty: Mapping[str, int]) -> list[str]:
        """The defaults that were taken. `empty` counts the rows that have no value, by column."""
        optional = [name for name in _DEFAULTS if name in (*self._sizes, *self.columns.others)]
        missing = [name for name in optional if name not in self._names.values()]
        taken = ", ".join(f"{name} = {_DEFAULTS[name]}" for name in missing)
        remarks = [f"{self.path}: took {taken}, since no column says otherwise."] if missing else []
        remarks += (
            f"{self.path}: took {name} = {_DEFAULTS[name]} in {count(rows, 'row')} with none."
            for name, rows in empty.items()
            if rows and name not in missing
        )
        return remarks

    def problem(self, *cells: str) -> Problem:
        """The problem of a row's first cells: one for each key, and then the data type's."""
        dtype, whole = parse_dtype(cells[-1].strip() or "f32"), self.whole
        if self.columns.keys == SIZES:  # a list may have a million, and `Problem.of` is slow
            m, n, k, b, _ = cells
            b = b.strip() or "1"
            return Problem(whole("m", m), whole("n", n), whole("k", k), b=whole("b", b), dtype=dtype)
        values = {key: self._value(key, cell) for key, cell in zip(self.columns.keys, cells, strict=False)}
        problem = Problem.of(**values, dtype=dtype)
        first, line = self._first = self._first or (problem.keys, self.line)
        for key, was, kind in zip(first.names, first.kinds, problem.keys.kinds, strict=True):
            if kind is not was:
                raise FormatError(
                    f"{key} is {values[key]!r:.40}, a {kind}, but in line {line} it is a {was}: "
                    "a key's values must be of one type"
                )
        return problem

    def time_us(self, cell: str) -> float:
        """The time in a cell of the present row, or NaN if it holds none."""
        time = self.numbers.real("time_us", cell)
        return time if self._unit_us == 1 else float(f"{time * self._unit_us:.12g}")

    def _value(self, key: str, cell: str) -> Value:
        if key in self._sizes:
            return self.whole(key, cell if key != "b" else cell.strip() or "1")
        return int(cell) if cell.isdecimal() and len(cell) < 10 else parse_value(key, cell, self.numbers)

    def _rows(self, names: Sequence[str]) -> Iterator[tuple[str, ...]]:
        self.line = self._skip
        headings, header = self._headings, self._header(self._headings)
        width, anchor, pick = _layout(header, names, self._anchor)
        lines = islice(self._lines(), self._skip, None)
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        between_rows = 0
        for row in filter(any, reader):
            self.line = self._skip + reader.line_num
            if row[0] in _TOTAL:
                self._skipped.append(self.line)
                continue
            if len(row) != width or not row[anchor].isdigit():
                if _BLANK.fullmatch("".join(row)):
                    continue
                if not any(map(is_number, row[anchor : anchor + 1])):
                    if (between_rows := between_rows + len(row)) > _MAX_CELLS_BETWEEN_ROWS:
                        raise FormatError(
                            f"the titles, comments and headers up to here pass the limit of "
                            f"{_MAX_CELLS_BETWEEN_ROWS:,} cells with no row among them: remove them"
                        )
                    if self._separator == " ":
                        _require_all_printed(row)
                        row = [""] * self._is_indexed + _with_units_joined(row)
                    # Tables that were joined end to end each have a header.
                    if row == headings:
                        continue
                    if set(self.columns.required) <= set(self.columns.name(row)):
                        previous, headings, header = header, row, self._header(row)
                        width, anchor, pick = _layout(header, names, self._anchor)
                        if header != previous:
                            self._new_headers.append(self.line)
                        continue
                    if _COMMENT.match(row[0]) or self._is_caption(row, header):
                        self._skipped.append(self.line)
                        continue
                if any(map(str.strip, row[width:])):
                    raise FormatError(
                        f"{len(row)} cells under {width} columns ({', '.join(header)[:200]}): "
                        f"a value that holds {self._separator!r} needs quotes"
                    )
                row += [""] * (width - len(row))
            between_rows = 0
            row.append("")
            yield pick(row)

    def _header(self, headings: Sequence[str]) -> list[str]:
        # A short row is filled out to the header's width, and a long one may end in empty cells.
        if (cells := max(len(headings) * self._line_count, self._separator_count)) > _MAX_CELLS:
            raise FormatError(
                f"the table has {cells:,} cells, empty ones included, and the limit is {_MAX_CELLS:,}: "
                "remove the columns that mlgo does not read"
            )
        header = self.columns.name(headings, self._not_dtypes)
        if twice := [name for name in self.columns.names if header.count(name) > 1]:
            raise FormatError(f"two columns are named {twice[0]}")
        if "time_us" in header:
            self._unit_us = unit_of(headings[header.index("time_us")]) or 1.0
        self._names |= {old.strip(): new for old, new in zip(headings, header, strict=True) if new}
        return header

    def _is_caption(self, row: Sequence[str], header: Sequence[str]) -> bool:
        """Whether a row is a title between tables, or a layer that has no shape."""
        needed = (cell for cell, name in zip(row, header, strict=False) if name in self.columns.required)
        filled = [cell.strip() for cell in needed if cell.strip()]
        return len(filled) < min(len(self.columns.required), 2) and not any(
            cell[0].isdigit() for cell in filled
        )

    def _lines(self) -> Iterator[str]:
        text = io.TextIOWrapper(io.BytesIO(self._content), self._encoding, newline="")
        while line := text.readline(MAX_LINE):
            if len(line) == MAX_LINE:
                raise FormatError(f"a line is longer than the limit of {MAX_LINE} characters")
            yield line if line.isascii() else normalize("NFC", line.translate(_ODD_SPACES))

    def _head(self) -> list[str]:
        head, characters = [], 0
        try:
            for line in islice(self._lines(), _HEAD):
                head.append(line)
                if (characters := characters + len(line)) > _HEAD_CHARACTERS:
                    break
        except FormatError as error:
            raise FormatError(f"{self.path} is not a {self.columns.kind}: {error}") from None
        return head


def telling_columns(sheets: Sequence[Sheet], identity: Callable[[Sheet, Sequence[str]], object]) -> list[str]:
    """The ignored columns that differ among rows of one `identity`, and so would have told them apart."""
    first: dict[object, Sequence[str]] = {}
    ignored, telling = list(dict.fromkeys(name for sheet in sheets for name in sheet.ignored)), set[str]()
    for sheet in sheets if ignored else ():
        with sheet.rows(*ignored) as rows:
            for row in rows:
                cells = [cell.strip() for cell in row[-len(ignored) :]]
                if (others := first.setdefault(identity(sheet, row), cells)) != cells:
                    telling.update(x for x, a, b in zip(ignored, cells, others, strict=True) if a != b)
    return [name for name in ignored if name in telling]


def headings_beside(content: bytes, columns: Columns) -> list[str]:
    """The header of a table that has the `needed` columns, with our names in it; or else nothing."""
    text = io.TextIOWrapper(io.BytesIO(content[:_HEAD_CHARACTERS]), json.detect_encoding(content), "replace")
    with suppress(csv.Error):
        for _, separator, row in _splits(list(islice(text, _HEAD)), _SEPARATORS):
            names = columns.name(_with_units_joined(row) if separator == " " else row)
            if set(columns.needed) <= set(names) and not (
                separator == " " and re.search("[,;]", "".join(row))
            ):
                return names
    return []


def is_meant_as_table(path: StrPath, kind: Kind | None, error: FormatError) -> bool:
    """Whether a file that failed to read as a table should get that error, and not a list of kinds."""
    suffix = os.path.splitext(os.fspath(path).lower().removesuffix(".gz"))[1]
    is_text = suffix in _TEXT_SUFFIXES and kind is None
    return suffix in _TABLE_SUFFIXES or (is_text and not isinstance(error, NoHeaderError))


def parse_value(key: str, text: str, numbers: Numbers | None = None) -> Value:
    """A key's value: a flag if it reads as true or false, a whole number, or else a word."""
    value: Value | float = _FLAGS.get(text.strip().lower(), parse_text(text))
    if is_number(text):
        value = (numbers or Numbers(",", ())).read(key, text, whole=True)
        value = int(value) if value.is_integer() else value
    try:
        kind_of_value(value)
    except ValueError as error:
        raise FormatError(
            f"{key} is {repr(text.strip()[:40]) if text.strip() else 'empty'}, but {error}"
        ) from None
    assert not isinstance(value, float)
    return value


def format_shape(problem: Problem) -> str:
    """The cells of a problem's keys and its data type."""
    cells = (format_text(x) if isinstance(x, str) else str(x).lower() for x in problem.shape)
    return f"{','.join(cells)},{problem.dtype}"


def read_content(path: StrPath) -> bytes:
    """The bytes of a table or a log, gzipped or not."""
    content = read_file(path, limit=MAX_BYTES)
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BYTES + 1)
        except (EOFError, OSError, zlib.error) as error:
            raise FormatError(f"{path} is a truncated or damaged gzip file: {error}") from None
        if len(content) > MAX_BYTES:
            raise FormatError(f"{path} expands past the limit of {MAX_BYTES >> 20} MiB for a table or a log")
    if (lines := _count_lines(content)) > MAX_LINES:
        raise FormatError(
            f"{path} has {lines:,} lines, blank ones included, and the limit for a table or a log is "
            f"{MAX_LINES:,}: remove some, or split it"
        )
    return content


def write_content(path: StrPath, kind: Kind, text: str) -> None:
    """Write a table, gzipped if its name ends in .gz. With no time stamp, equal tables are equal files."""
    if len(content := text.encode()) > MAX_BYTES or _count_lines(content) > MAX_LINES:
        raise MlgoError(
            f"cannot write {path}: mlgo could not read it back, since it would pass the limit of "
            f"{MAX_BYTES >> 20} MiB or {MAX_LINES:,} lines. To print it instead, leave out -o"
        )
    zipped = os.fspath(path).lower().endswith(".gz")
    write_file(path, kind, gzip.compress(text.encode(), compresslevel=6, mtime=0) if zipped else text)


def format_text(text: str) -> str:
    """A cell for free text. It stays text in a spreadsheet, and `parse_text` gives it back as it was."""
    if _FRAGILE.search(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text


def parse_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FRAGILE.search(cell[1:]) else cell.strip()


def line_numbers(lines: Sequence[int]) -> str:
    """The words for some lines: `line 3`, or `lines 3, 4, 5, 6, 7 and 2 more`."""
    return f"{'lines' if len(lines) > 1 else 'line'} {first_few(lines, 5)}"


def _count_lines(content: bytes) -> int:
    return max(content.count(b"\n"), content.count(b"\r"))


def _encoding_of(path: StrPath, content: bytes) -> str:
    """The encoding, which is UTF-8, UTF-16 or UTF-32. Any other could only be guessed, so it is refused."""
    encoding = json.detect_encoding(content)
    try:
        content.decode(encoding)
    except UnicodeDecodeError as error:
        line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        raise FormatError(
            f"{path}, line {line}: the byte 0x{byte:02X} is not {error.encoding.upper()}, so the file has "
            "another encoding, such as Windows-1252, or is damaged. Save it as UTF-8 (in Excel, CSV UTF-8)"
        ) from None
    return encoding


def _find_start(path: StrPath, head: Sequence[str], columns: Columns) -> _TableStart:
    """The separator, the header and the titles above it, from `head`, the file's first lines."""
    nearest: tuple[int, list[str]] = 0, []  # the line with most of the required columns, and those
    for number, separator, row in _splits(head, _SEPARATORS):
        row = _with_units_joined(row) if separator == " " else row
        names = columns.name(row)
        if separator == " " and set(columns.required) <= set(names):
            row = _printed_header(row, names, head[number - 1 :], columns)
            names = columns.name(row)
        elif separator == " " and not all(name in columns.names for name in names if heading_key(name)):
            continue
        found = [name for name in columns.required if name in names]
        if len(found) == len(columns.required):
            return _TableStart(separator, row, number, _with_words(head[: number - 1]))
        nearest = max(nearest, (number, found), key=lambda line: len(line[1]))
    if (
        columns.may_lack_header
        and columns.keys == SIZES
        and not nearest[1]
        and (start := _headerless_start(head))
    ):
        separator, skip = start
        return _TableStart(separator, SIZES, skip, _with_words(head[:skip]))
    raise (FormatError if nearest[1] else NoHeaderError)(f"{path} {_why_no_header(head, columns, *nearest)}")


def _printed_header(row: list[str], names: list[str], lines: Sequence[str], columns: Columns) -> list[str]:
    """The headings of a line that spaces part, with an empty one over pandas' row numbers. A title has none.

    A title may well hold the words M, N and K. So a line with other words too needs a row that fits it.
    """
    below = next((cells for *_, cells in _splits(lines[1:], " ") if not _BLANK.fullmatch("".join(cells))), [])
    is_indexed = len(below) == len(row) + 1 and lines[0][0].isspace() and below[0].isdecimal()
    cells = dict(zip(names, below[is_indexed:], strict=False))
    numeric = [cells.get(name, "") for name in (*columns.sizes, "time_us") if name in names]
    fits = len(below) == len(row) + is_indexed and any(numeric) and all(map(is_number, numeric[:3]))
    if fits or all(name in columns.names for name in names if heading_key(name)):
        _require_all_printed(row)
        return [""] * is_indexed + row
    return []


def _with_units_joined(words: Sequence[str]) -> list[str]:
    """Headings that spaces part, such as `Time (ms)`."""
    return re.split(r" (?![(\[])", " ".join(filter(None, words)))


def _require_all_printed(row: Sequence[str]) -> None:
    if "..." in row or ".." in row or row[-1] == "\\":
        raise FormatError("pandas has cut this table short to print it: save it with to_csv, or to_string")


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


def _why_no_header(head: Sequence[str], columns: Columns, line: int, found: list[str]) -> str:
    kind, required = columns.kind, columns.required
    needs = f"a {kind} needs a header with {', '.join(required)}"
    if not any(map(str.strip, head)):
        return f"is empty: {needs}"
    if any("\0" in line for line in head):
        return f"is not UTF-8 text: save the {kind} as CSV UTF-8"
    if found:
        missing = ", ".join(name for name in required if name not in found)
        if "time_us" in required and "time_us" not in found:
            needs += ". A time may be in another unit, which its heading must give, as in time_ms"
        elif "candidate" in required and "candidate" not in found:
            needs += ". If several columns make up a candidate, name them with --candidate"
        return f"has no column {missing} in line {line}: {needs}"
    return f"has no header: {needs}"


def _with_words(lines: Sequence[str]) -> list[int]:
    return [number for number, line in enumerate(lines, 1) if heading_key(line) not in ("", "sep")]


def _splits(lines: Sequence[str], separators: str) -> Iterator[tuple[int, str, list[str]]]:
    for number, line in enumerate(lines, 1):
        for separator in separators:
            if separator in line or separator == ",":  # a table may have one column
                cells = csv.reader([line.rstrip()], delimiter=separator, skipinitialspace=True)
                yield number, separator, next(cells, [])


def _is_remark(row: Sequence[str]) -> bool:
    return not any(map(str.strip, row)) or bool(_COMMENT.match(row[0]))


def _layout(
    header: list[str], names: Sequence[str], anchor: str
) -> tuple[int, int, Callable[[list[str]], tuple[str, ...]]]:
    """The width, the place of `anchor`, and what picks `names` from a row that ends in a spare empty cell."""
    places = (header.index(name) if name in header else -1 for name in names)
    return len(header), header.index(anchor), itemgetter(*places)
