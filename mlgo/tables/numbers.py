"""Numbers as spreadsheets save them, with either decimal mark and grouped digits."""

import math
import re
from collections.abc import Iterable

from mlgo.errors import FormatError
from mlgo.gemm.keys import MAX_DIMENSION

_DIGIT_GAP = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_TWO_WAY = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")  # 1,024 is about one or about a thousand
_NUMBER_BY_MARK = {
    mark: re.compile(rf"[+-]?(\d*|[1-9]\d?\d?(\{group}\d{{3}})+)(\{mark}\d*)?([eE][+-]?\d+)?")
    for mark, group in (".,", ",.")
}


class Numbers:
    """The reader of one table's numbers. A cell that could mean two things is settled by the others."""

    def __init__(self, separator: str, sample: Iterable[str]) -> None:
        self._separator = separator
        shown = {marks[0] for cell in sample if len(marks := _decimal_marks(_without_gaps(cell))) == 1}
        self._shown = shown.pop() if len(shown) == 1 else None
        self._mark = self._shown or ("," if separator == ";" else ".")

    def real(self, column: str, cell: str) -> float:
        """The number in a cell, or NaN if it holds none."""
        if self._mark == ".":
            try:
                return float(cell)
            except ValueError:
                pass
        return self.read(column, cell, whole=False)

    def whole(self, column: str, cell: str) -> int:
        value = float(cell) if cell.isdecimal() else self.read(column, cell, whole=True)
        if not (value.is_integer() and 1 <= value <= MAX_DIMENSION):
            found = repr(cell.strip()[:40]) if cell.strip() else "empty"
            raise FormatError(f"{column} is {found}, but must be a whole number from 1 to {MAX_DIMENSION}")
        return int(value)

    def read(self, column: str, cell: str, *, whole: bool) -> float:
        if not (marks := _decimal_marks(text := _without_gaps(cell))):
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
    return any(map(str.isdigit, cell)) and bool(_decimal_marks(_without_gaps(cell)))


def _without_gaps(cell: str) -> str:
    return _DIGIT_GAP.sub("", cell.strip()).replace("\uff0e", ".")  # a full-width point


def _decimal_marks(text: str) -> list[str]:
    """The decimal marks under which `text` is a number."""
    return [mark for mark, pattern in _NUMBER_BY_MARK.items() if pattern.fullmatch(text)]
