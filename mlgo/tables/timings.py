"""Timing tables: a column for each key, `candidate` and `time_us`, and optionally `dtype` and `status`."""

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice, pairwise
from statistics import median

from mlgo.errors import FormatError
from mlgo.files import StrPath, kind_of
from mlgo.gemm.config import ACL_DEFAULT
from mlgo.gemm.keys import SIZES, require_key_names
from mlgo.gemm.problem import Problem, keys_of
from mlgo.store.records import Cell, Failure, Fault, Table, Timing
from mlgo.store.setup import TABLE, Setup
from mlgo.tables import cutlass
from mlgo.tables.candidates import label_from, parameters_in
from mlgo.tables.headings import Columns, heading_key
from mlgo.tables.limits import require_countable
from mlgo.tables.outcomes import UNKNOWN, WRONG, failure_of
from mlgo.tables.reader import (
    Sheet,
    format_shape,
    format_text,
    headings_beside,
    is_meant_as_table,
    line_numbers,
    read_content,
    telling_columns,
)
from mlgo.text import count, first_few

_WRITTEN = "dtype", "candidate", "time_us", "status"
_RESULTS = "time_us", "status", "correct", "acl_default_us"
_OK = "ok"
_DISCORD = 2.5  # repeats further apart than this factor are not noise, even on a busy CPU
_MOST_EXAMINED = 1000  # discordant cells; so many show the cause
_MAD_TO_STD = 1.4826  # for a normal distribution
_MAD_ERROR = 1.2  # its relative error from one sample; a few repeats get the upper end
_FEWEST_PAIRS = 2  # a rough figure is better than none
_IMPOSSIBLE = Failure(Fault.RUN, "its time is zero, negative or not a number")

# A cell is one time, the times of its repeats, or a failure. Most are one time, which needs no list.
_RawCell = float | list[float] | Failure
_RawCells = dict[Problem, dict[str, _RawCell]]
_Repeats = dict[tuple[Problem, str], list[float]]
_Run = tuple[int, Problem, dict[str, _RawCell], str, float | Failure]  # with its line, and its problem's row


@dataclass(slots=True)
class _Rows:
    """What has been read so far, of all the files. It refuses to grow past the limits."""

    entries: _RawCells = field(default_factory=dict)
    labels: set[str] = field(default_factory=set)
    dtypes: set[str] = field(default_factory=set)

    def row(self, problem: Problem) -> tuple[Problem, dict[str, _RawCell]]:
        row = self.entries.setdefault(problem, {})
        self.dtypes.add(problem.dtype)
        self._check()
        return problem, row

    def label(self, label: str) -> str:
        self.labels.add(label)
        self._check()
        return label

    def _check(self) -> None:
        require_countable(len(self.entries), len(self.labels), len(self.dtypes))


def read_timings(
    path: StrPath, keys: Sequence[str] = (), candidate: Sequence[str] = ()
) -> tuple[list[Cell], list[str]]:
    """The cells, and remarks to print. Repeats give their median, and fail only if all of them do."""
    entries, remarks = _read([path], keys, candidate)
    return [Cell(p, label, _result(e)) for p, row in entries.items() for label, e in row.items()], remarks


def read_table(
    paths: Iterable[StrPath], keys: Sequence[str] = (), candidate: Sequence[str] = ()
) -> tuple[Table, list[str]]:
    """The times and their noise in several files taken as one, and remarks to print."""
    entries, remarks = _read(paths, keys, candidate)
    times = {p: {label: _time(e) for label, e in row.items()} for p, row in entries.items()}
    repeats = {(p, label): e for p, row in entries.items() for label, e in row.items() if isinstance(e, list)}
    rounds = {cell: len(found) for cell, found in repeats.items()}
    defaults: dict[str, str] = {p.dtype: ACL_DEFAULT for p, row in times.items() if ACL_DEFAULT in row}
    wrong = {label for row in entries.values() for label, entry in row.items() if entry is WRONG}
    noise = _repeat_noise(repeats.values())
    return Table(times, defaults=defaults, noise=noise, rounds=rounds, wrong=wrong), remarks


def table_defaults(cells: Iterable[Cell]) -> dict[str, str]:
    """The baseline of each data type. The only one that a table can name is ACL's own choice."""
    return {cell.problem.dtype: ACL_DEFAULT for cell in cells if cell.candidate == ACL_DEFAULT}


def table_setup(path: StrPath, ip: str | None, cells: Iterable[Cell]) -> Setup:
    """The setup of a table. It names no device, so its content tells it from another table."""
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:8]
    name = os.path.basename(path).encode(errors="backslashreplace").decode()  # a store holds only UTF-8
    return Setup(TABLE, digest, "acl" if table_defaults(cells) else "", name, "", ip or "")


def format_timings(cells: Iterable[Cell]) -> str:
    label, shape, cells = cache(format_text), cache(format_shape), list(cells)
    lines = [",".join((*keys_of(cell.problem for cell in cells[:1]).names, *_WRITTEN))]
    for cell in cells:
        p, result = cell.problem, cell.result
        outcome = f"{result.time_us},{_OK}" if isinstance(result, Timing) else f",{result.fault}"
        lines.append(f"{shape(p)},{label(cell.candidate)},{outcome}")
    return "\n".join(lines) + "\n"


def _read(
    paths: Iterable[StrPath], keys: Sequence[str], candidate: Sequence[str]
) -> tuple[_RawCells, list[str]]:
    read = _Rows()
    remarks: list[str] = []
    sheets: list[Sheet] = []
    discordant: dict[tuple[Problem, str], float] = {}
    for path in paths:
        if cutlass.is_profile(content := read_content(path)):
            if candidate or tuple(keys) not in ((), SIZES):
                raise FormatError(f"{path} is from CUTLASS's profiler: leave out --keys and --candidate")
            runs = (
                (x.line, *read.row(x.problem), read.label(x.label), x.result)
                for x in cutlass.runs(path, content)
            )
            remarks += _doubts(path, _add_runs(runs)[0])
            continue
        sheets.append(sheet := _sheet(path, content, keys, candidate))
        doubts, repeats = _add_runs(_runs_of(sheet, read))
        spreads = {cell: max(times) / min(times) for cell, times in repeats.items()}
        if news := {cell: x for cell, x in spreads.items() if x > _DISCORD and cell not in discordant}:
            remarks.append(_discord_remark(sheets, news))
            discordant |= news
        elif repeats and (telling := telling_columns(list(dict.fromkeys((sheets[0], sheet))), _cell_of)):
            remarks.append(
                f"{path}: rows that differ in {first_few(telling, 5)} were taken for repeats. If the best "
                "candidate depends on that, name it with --keys; if it is a parameter, with --candidate."
            )
        remarks += (*_doubts(path, doubts), *sheet.remarks())
        if not candidate and (parts := _parts(sheet)) != ("candidate",):
            remarks.append(f"{path}: took {', '.join(parts)} for the candidate; --candidate names others.")
        if sheet.ignored:  # one of them may hold the batch or the type. Else a warning would be only noise.
            remarks += sheet.default_remarks({})
    keys_of(read.entries)  # which refuses tables whose keys differ
    return read.entries, remarks


def _sheet(path: StrPath, content: bytes, keys: Sequence[str], candidate: Sequence[str]) -> Sheet:
    try:
        return Sheet(path, content, _columns_of(path, content, keys, candidate))
    except FormatError as error:
        if is_meant_as_table(path, kind_of(content), error):
            raise
    raise FormatError(
        f"{path} is of no kind that holds timings. Give a timing table, or the CSV of CUTLASS's profiler. "
        "`mlgo import` also takes a store, or a folder of ACL's benchmark files or of Triton's cache"
    )


def _columns(keys: Sequence[str], candidate: Sequence[str]) -> Columns:
    return Columns("timing table", tuple(keys), ("dtype", *candidate, *_RESULTS), (*candidate, "time_us"))


def _parts(sheet: Sheet) -> tuple[str, ...]:
    """The columns that make up a candidate."""
    return sheet.columns.needed[:-1]


def _columns_of(path: StrPath, content: bytes, keys: Sequence[str], candidate: Sequence[str]) -> Columns:
    parts = candidate or ["candidate"]
    if names := headings_beside(content, _columns(keys or SIZES, parts)):
        columns = _columns(keys or _keys_among(path, names, parts), parts)
        if len(set(map(heading_key, columns.names))) < len(columns.names):
            raise FormatError(
                f"{path}: --keys and --candidate must name other columns than each other, or the time"
            )
        return columns
    unnamed = _columns(keys or SIZES, ())
    if not candidate and set(unnamed.required) <= set(headings_beside(content, unnamed)):
        parts = parameters_in(Sheet(path, content, unnamed)) or parts
    return _columns(keys or SIZES, parts)


def _keys_among(path: StrPath, names: Sequence[str], parts: Sequence[str]) -> tuple[str, ...]:
    """The columns before the candidate's, unless the table is of GEMMs."""
    before = names[: min(map(names.index, parts))]
    keys = tuple(name for name in before if name and name not in ("dtype", *_RESULTS))
    is_dump = tuple(names) == (*keys, *_WRITTEN)
    if set("mnk") <= set(names):  # another column may be anything, unless it stands where `dump` has a key
        if not (is_dump and keys[:3] == SIZES[:3] and set(keys) - set(SIZES)):
            return SIZES
    elif not is_dump and len(keys) != 1 and set(keys) <= set(SIZES):  # so a column is missing
        return SIZES
    try:
        require_key_names(keys)
    except ValueError as error:
        raise FormatError(f"{path}, in its header: {error}, or name the keys with --keys") from None
    return keys


def _cell_of(sheet: Sheet, row: Sequence[str]) -> tuple[Problem, str]:
    start, parts = sheet.key_count + 1, _parts(sheet)
    return sheet.problem(*row[:start]), label_from(parts, row[start : start + len(parts)], sheet)


def _runs_of(sheet: Sheet, read: _Rows) -> Iterator[_Run]:
    # Only the time differs from row to row, so every other cell is parsed once.
    row_of = cache(lambda cells: read.row(sheet.problem(*cells)))
    label_of = cache(lambda cells: read.label(label_from(_parts(sheet), cells, sheet)))
    failure, start, end = cache(failure_of), sheet.key_count + 1, -len(_RESULTS)
    with sheet.rows() as rows:
        for cells in rows:
            (problem, row), (time, status, correct, acl_us) = row_of(cells[:start]), cells[end:]
            yield (
                sheet.line,
                problem,
                row,
                label_of(cells[start:end]),
                failure(status, correct) or sheet.time_us(time),
            )
            if acl_us and ACL_DEFAULT not in row and acl_us.strip():  # every row of a problem repeats it
                own = sheet.numbers.real("acl_default_us", acl_us)
                row[ACL_DEFAULT] = own if 0 < own < math.inf else _IMPOSSIBLE
    if not row_of.cache_info().currsize:
        raise FormatError(f"{sheet.path} has a header but no timings")


def _add_runs(runs: Iterable[_Run]) -> tuple[dict[Failure, list[int]], _Repeats]:
    """Add each to its row. Returns the lines taken as failures that do not say so, and the repeated cells."""
    doubts = defaultdict(list)
    repeats: _Repeats = {}
    for line, problem, row, label, entry in runs:
        if isinstance(entry, float) and not 0 < entry < math.inf:
            entry = _IMPOSSIBLE
        if isinstance(entry, Failure) and entry in (_IMPOSSIBLE, UNKNOWN):
            doubts[entry].append(line)
        row[label] = cell = _with_repeat(row[label], entry) if label in row else entry
        if isinstance(cell, list):
            repeats[problem, label] = cell
    return doubts, repeats


def _doubts(path: StrPath, doubts: dict[Failure, list[int]]) -> list[str]:
    return [f"{path}, {line_numbers(lines)}: taken as failed: {x.detail}" for x, lines in doubts.items()]


def _repeat_noise(repeats: Iterable[Sequence[float]]) -> float | None:
    """The standard deviation of a timing's logarithm, from cells' repeats. A few wild ones do not count."""
    steps = [abs(math.log(later / earlier)) for times in repeats for earlier, later in pairwise(times)]
    if len(steps) < _FEWEST_PAIRS:
        return None
    return _MAD_TO_STD * median(steps) / math.sqrt(2) * (1 + _MAD_ERROR / math.sqrt(len(steps)))


def _discord_remark(sheets: Sequence[Sheet], spreads: dict[tuple[Problem, str], float]) -> str:
    """A warning of rows too far apart to be repeats. Often, a column that we ignore tells them apart."""
    cause, remedy = "for no cause that the table shows", "Check that they timed the same thing"
    if column := _separating_column(sheets, set(islice(spreads, _MOST_EXAMINED))):
        cause = f"along the ignored column {column}"
        remedy = f"Name {column} in --candidate if it is a kernel's parameter, or else among the --keys"
    return (
        f"{sheets[-1].path}: repeats of {count(len(spreads), 'cell')} differ up to "
        f"{max(spreads.values()):.0f}-fold {cause}. Each cell gets their median, so the trees and scores may "
        f"be far off. {remedy}"
    )


def _separating_column(sheets: Sequence[Sheet], cells: Collection[tuple[Problem, str]]) -> str | None:
    """The ignored column, of the fewest values, within each value of which most of `cells` agree."""
    groups: dict[str, dict[tuple[object, str], list[float]]] = {
        name: defaultdict(list) for sheet in sheets for name in sheet.ignored
    }
    for sheet in sheets:
        with sheet.rows(*groups) as rows:
            for row in rows:
                cell, (time, status, correct, _, *others) = (
                    _cell_of(sheet, row),
                    row[-len(_RESULTS) - len(groups) :],
                )
                if cell in cells and not failure_of(status, correct) and (time_us := sheet.time_us(time)) > 0:
                    for times, value in zip(groups.values(), others, strict=True):
                        times[cell, value.strip()].append(time_us)
    separating = {}
    for name, by_value in groups.items():
        still_apart = {cell for (cell, _), times in by_value.items() if max(times) > _DISCORD * min(times)}
        if by_value and 2 * len(still_apart) < len(cells):
            separating[name] = len({value for _, value in by_value})
    return min(separating, key=separating.__getitem__, default=None)


def _with_repeat(known: _RawCell, repeat: float | Failure) -> _RawCell:
    if known is WRONG or repeat is WRONG:  # a product that is right only sometimes is wrong
        return WRONG
    if isinstance(repeat, Failure):
        return known
    if isinstance(known, list):
        known.append(repeat)
        return known
    return repeat if isinstance(known, Failure) else [known, repeat]


def _time(entry: _RawCell) -> float:
    if isinstance(entry, list):
        return median(entry)
    return math.inf if isinstance(entry, Failure) else entry


def _result(entry: _RawCell) -> Timing | Failure:
    if isinstance(entry, Failure):
        return entry
    return Timing(_time(entry), tuple(entry) if isinstance(entry, list) else ())
