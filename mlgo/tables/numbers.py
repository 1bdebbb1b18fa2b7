"""Numbers as a spreadsheet writes them, with either decimal mark and with digits grouped."""

import math
import re
from collections.abc import Iterable

from mlgo.errors import FormatError
from mlgo.gemm.problem import MAX_DIMENSION

_GAP = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_TWO_WAY = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")  # 1,024 is about one or about a thousand
_WITH_MARK = {
    mark: re.compile(rf"[+-]?(\d*|[1-9]\d?\d?(\{group}\d{{3}})+)(\{mark}\d*)?([eE][+-]?\d+)?")
    for mark, group in (".,", ",.")
}


class Numbers:
    """Reads the numbers of one table. A cell that could mean two things is settled by the others."""

    def __init__(self, separator: str, sample: Iterable[str]) -> None:
        self._separator = separator
        shown = {marks[0] for cell in sample if len(marks := _marks(_tidy(cell))) == 1}
        self._shown = shown.pop() if len(shown) == 1 else None
        self._mark = self._shown or ("," if separator == ";" else ".")

    def real(self, column: str, cell: str) -> float:
        """NaN for what is no number."""
        if self._mark == ".":
            try:
                return float(cell)
            except ValueError:
                pass
        return self._read(column, _tidy(cell), whole=False)

    def whole(self, column: str, cell: str) -> int:
        value = float(cell) if cell.isdecimal() else self._read(column, _tidy(cell), whole=True)
        if not (value.is_integer() and 1 <= value <= MAX_DIMENSION):
            found = repr(cell.strip()[:40]) if cell.strip() else "empty"
            raise FormatError(f"{column} is {found}, but must be a whole number from 1 to {MAX_DIMENSION}")
        return int(value)

    def _read(self, column: str, text: str, *, whole: bool) -> float:
        if not (marks := _marks(text)):
            return math.nan
        if (two_way := _TWO_WAY.fullmatch(text)) and two_way[1] != self._mark and not self._shown:
            only_thousands = whole and (self._separator == "," or not text.endswith("000"))
            if not only_thousands:
                raise FormatError(
                    f"{column} is {text!r}, and no other cell shows whether {two_way[1]!r} marks decimals "
                    "or thousands: save the numbers with no thousands separator"
                )
        mark = self._mark if self._mark in marks else marks[0]
        try:
            return float(text.replace("," if mark == "." else ".", "").replace(",", "."))
        except ValueError:
            return math.nan


def is_number(cell: str) -> bool:
    return any(map(str.isdigit, cell)) and bool(_marks(_tidy(cell)))


def _tidy(cell: str) -> str:
    return _GAP.sub("", cell.strip())


def _marks(text: str) -> list[str]:
    """The decimal marks under which `text` is a number."""
    return [mark for mark, pattern in _WITH_MARK.items() if pattern.fullmatch(text)]
