"""Timing tables: a column for each key, `candidate` and `time_us`, and optionally `dtype` and `status`."""

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice, pairwise
from statistics import median

from mlgo.errors import FormatError
from mlgo.files import StrPath
from mlgo.gemm.config import ACL_DEFAULT
from mlgo.gemm.keys import SIZES, require_key_names
from mlgo.gemm.problem import Problem, keys_of
from mlgo.store.records import Cell, Failure, Fault, Table, Timing
from mlgo.store.setup import TABLE, Setup
from mlgo.tables.limits import require_countable
from mlgo.tables.reader import (
    Columns,
    Sheet,
    format_shape,
    format_text,
    headings_beside,
    line_numbers,
    parse_text,
    read_content,
)
from mlgo.text import count, first_few

_WRITTEN = "dtype", "candidate", "time_us", "status"
_COLUMNS = Columns("timing table", SIZES, (*_WRITTEN, "acl_default_us"), needed=("candidate", "time_us"))
_OK = "ok"
_DISCORD = 2.5  # repeats further apart than this factor are not noise, even on a busy CPU
_MOST_EXAMINED = 1000  # discordant cells; so many show the cause
_MAD_TO_STD = 1.4826  # for a normal distribution
_MAD_ERROR = 1.2  # its relative error from one sample; a few repeats get the upper end
_FEWEST_PAIRS = 2  # a rough figure is better than none
_FAULTS = {fault.value: Failure(fault) for fault in Fault}
_WRONG = _FAULTS[Fault.WRONG]
_IMPOSSIBLE = Failure(Fault.RUN, "its time is zero, negative or not a number")
_UNKNOWN = Failure(Fault.RUN, f"its status is none of {', '.join((_OK, *_FAULTS))}")

# A cell is one time, the times of its repeats, or a failure. Most are one time, which needs no list.
_RawCell = float | list[float] | Failure
_RawCells = dict[Problem, dict[str, _RawCell]]
_Repeats = dict[tuple[Problem, str], list[float]]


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

    def label(self, cell: str) -> str:
        self.labels.add(label := _label(cell))
        self._check()
        return label

    def _check(self) -> None:
        require_countable(len(self.entries), len(self.labels), len(self.dtypes))


def read_timings(path: StrPath, keys: Sequence[str] = ()) -> tuple[list[Cell], list[str]]:
    """The cells, and remarks to print. Repeats give their median, and fail only if all of them do."""
    entries, remarks = _read([path], keys)
    return [Cell(p, label, _result(e)) for p, row in entries.items() for label, e in row.items()], remarks


def read_table(paths: Iterable[StrPath], keys: Sequence[str] = ()) -> tuple[Table, list[str]]:
    """The times and their noise in several files taken as one, and remarks to print."""
    entries, remarks = _read(paths, keys)
    times = {p: {label: _time(e) for label, e in row.items()} for p, row in entries.items()}
    repeats = _repeats(entries)
    rounds = {cell: len(found) for cell, found in repeats.items()}
    defaults: dict[str, str] = {p.dtype: ACL_DEFAULT for p, row in times.items() if ACL_DEFAULT in row}
    wrong = {label for row in entries.values() for label, entry in row.items() if entry is _WRONG}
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


def _read(paths: Iterable[StrPath], keys: Sequence[str]) -> tuple[_RawCells, list[str]]:
    read = _Rows()
    remarks: list[str] = []
    discordant: dict[tuple[Problem, str], float] = {}
    for path in paths:
        content = read_content(path)
        names = tuple(keys) or _keys_in(path, content)
        doubts, repeats = _add_rows(sheet := Sheet(path, content, replace(_COLUMNS, keys=names)), read)
        keys_of(read.entries)
        spreads = {cell: max(times) / min(times) for cell, times in repeats.items()}
        if news := {cell: x for cell, x in spreads.items() if x > _DISCORD and cell not in discordant}:
            remarks.append(_discord_remark(sheet, news))
            discordant |= news
        elif repeats and (telling := sheet.telling_columns(partial(_cell_of, sheet))):
            remarks.append(
                f"{path}: rows that differ in {first_few(telling, 5)} were taken for repeats, since that "
                "is no key. If the best candidate depends on it, name it with --keys."
            )
        for failure, lines in doubts.items():
            remarks.append(f"{path}, {line_numbers(lines)}: taken as failed: {failure.detail}")
        remarks += sheet.remarks()
        if sheet.ignored:  # one of them may hold the batch or the type. Else a warning would be only noise.
            remarks += sheet.default_remarks({})
    return read.entries, remarks


def _keys_in(path: StrPath, content: bytes) -> tuple[str, ...]:
    """The columns before the candidate's, unless the table is of GEMMs."""
    if not (names := headings_beside(content, _COLUMNS)):
        return SIZES
    keys = tuple(name for name in names[: names.index("candidate")] if name and name not in _COLUMNS.others)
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
    return sheet.problem(*row[: sheet.key_count + 1]), _label(row[sheet.key_count + 1])


def _add_rows(sheet: Sheet, read: _Rows) -> tuple[dict[Failure, list[int]], _Repeats]:
    """Add the sheet's rows to `read`.

    Returns the lines taken as failures that do not say so, and the times of the cells that it repeats.
    """
    doubts = defaultdict(list)
    repeats: _Repeats = {}
    # Only the time differs from row to row, so every other cell is parsed once.
    row_of = cache(lambda *cells: read.row(sheet.problem(*cells)))
    label_of, failure_of, real = cache(read.label), cache(_failure), sheet.numbers.real
    with sheet.rows() as rows:
        for *shape, candidate, time_us, status, acl_us in rows:
            (problem, row), label = row_of(*shape), label_of(candidate)
            entry = failure_of(status) or real("time_us", time_us)
            if isinstance(entry, float) and not 0 < entry < math.inf:
                entry = _IMPOSSIBLE
            if isinstance(entry, Failure) and entry in (_IMPOSSIBLE, _UNKNOWN):
                doubts[entry].append(sheet.line)
            row[label] = cell = _with_repeat(row[label], entry) if label in row else entry
            if isinstance(cell, list):
                repeats[problem, label] = cell
            if acl_us and ACL_DEFAULT not in row and acl_us.strip():  # every row of a problem repeats it
                own = real("acl_default_us", acl_us)
                row[ACL_DEFAULT] = own if 0 < own < math.inf else _IMPOSSIBLE
    if not row_of.cache_info().currsize:
        raise FormatError(f"{sheet.path} has a header but no timings")
    return doubts, repeats


def _repeats(entries: _RawCells) -> _Repeats:
    return {(p, label): e for p, row in entries.items() for label, e in row.items() if isinstance(e, list)}


def _repeat_noise(repeats: Iterable[Sequence[float]]) -> float | None:
    """The standard deviation of a timing's logarithm, from cells' repeats. A few wild ones do not count."""
    steps = [abs(math.log(later / earlier)) for times in repeats for earlier, later in pairwise(times)]
    if len(steps) < _FEWEST_PAIRS:
        return None
    return _MAD_TO_STD * median(steps) / math.sqrt(2) * (1 + _MAD_ERROR / math.sqrt(len(steps)))


def _discord_remark(sheet: Sheet, spreads: dict[tuple[Problem, str], float]) -> str:
    """A warning of rows too far apart to be repeats. Often, a column that we ignore tells them apart."""
    column = _separating_column(sheet, set(islice(spreads, _MOST_EXAMINED)))
    cause = f"along the ignored column {column}" if column else "for no cause that the table shows"
    remedy = (
        f"Name {column} among the --keys, or train on each value apart"
        if column
        else "Check that they timed the same thing"
    )
    return (
        f"{sheet.path}: repeats of {count(len(spreads), 'cell')} differ up to {max(spreads.values()):.0f}"
        f"-fold {cause}. Each cell gets their median, so the trees and scores may be far off. {remedy}"
    )


def _separating_column(sheet: Sheet, cells: Collection[tuple[Problem, str]]) -> str | None:
    """The ignored column, of the fewest values, within each value of which most of `cells` agree."""
    groups: dict[str, dict[tuple[object, str], list[float]]] = {
        name: defaultdict(list) for name in sheet.ignored
    }
    with sheet.rows(*groups) as rows:
        for row in rows:
            cell, (time_us, status, _, *others) = _cell_of(sheet, row), row[sheet.key_count + 2 :]
            if (
                cell in cells
                and not _failure(status)
                and (time := sheet.numbers.real("time_us", time_us)) > 0
            ):
                for times, value in zip(groups.values(), others, strict=True):
                    times[cell, value].append(time)
    separating = {}
    for name, by_value in groups.items():
        still_apart = {cell for (cell, _), times in by_value.items() if max(times) > _DISCORD * min(times)}
        if by_value and 2 * len(still_apart) < len(cells):
            separating[name] = len({value for _, value in by_value})
    return min(separating, key=separating.__getitem__, default=None)


def _label(cell: str) -> str:
    if label := parse_text(cell):
        return ACL_DEFAULT if label.lower().replace("_", "-") == ACL_DEFAULT else label
    raise FormatError("the candidate is empty")


def _failure(status: str) -> Failure | None:
    word = status.strip().lower() or _OK
    return None if word == _OK else _FAULTS.get(word, _UNKNOWN)


def _with_repeat(known: _RawCell, repeat: float | Failure) -> _RawCell:
    if known is _WRONG or repeat is _WRONG:  # a product that is right only sometimes is wrong
        return _WRONG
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
