"""The candidate of a timing table's row, which is in one column or is spread over several."""

import re
from collections import defaultdict
from collections.abc import Sequence

from mlgo.errors import FormatError
from mlgo.gemm.config import ACL_DEFAULT
from mlgo.tables.numbers import is_number
from mlgo.tables.reader import Sheet, parse_text, parse_value
from mlgo.text import first_few
from mlgo.trees.labels import label_of

# Headings of what is measured, or of when and where, are no parameters of a kernel.
_NO_PARAMETER = re.compile(
    r"(?i)flop|tops|gb_?p?/?s|bandwidth|throughput|speed_?up|time|latency|cycles|(?<![a-z])"
    r"(run|rep|repeat|trial|seed|iter|iteration|id|index|unnamed|std|err|error|date|device|gpu|host|name|note|"
    r"comment|version|rank|bytes)s?(?![a-z])"
)


def label_from(columns: Sequence[str], cells: Sequence[str], sheet: Sheet) -> str:
    """One column's text; or else a dict, with a field for each cell that is filled."""
    if len(columns) == 1 and (label := parse_text(cells[0])):
        return ACL_DEFAULT if label.lower().replace("_", "-") == ACL_DEFAULT else label
    fields = {
        name: _field(name, cell, sheet) for name, cell in zip(columns, cells, strict=True) if cell.strip()
    }
    if not fields:
        raise FormatError("the candidate is empty")
    try:
        return label_of(fields)
    except ValueError as error:
        raise FormatError(f"the candidate is of no use: {error}") from None


def parameters_in(sheet: Sheet) -> list[str]:
    """The columns that make up the candidates of a table that names none.

    Those hold no fractions, and vary among the rows of one problem or else are one number throughout.
    """
    names = [name for name in sheet.ignored if not _NO_PARAMETER.search(name)]
    seen: dict[str, set[str]] = defaultdict(set)
    firsts: dict[Sequence[str], Sequence[str]] = {}
    varied, row_count = set[str](), 0
    with sheet.rows(*names) as rows:
        for row in rows if names else ():
            cells, row_count = [cell.strip() for cell in row[-len(names) :]], row_count + 1
            others = firsts.setdefault(row[: sheet.key_count + 1], cells)
            varied.update(name for name, a, b in zip(names, cells, others, strict=True) if a != b)
            for name, cell in zip(names, cells, strict=True):
                seen[name].add(cell)
    if not varied:
        return []
    kept = [x for x in names if x in varied or (len(seen[x]) == 1 and all(map(is_number, seen[x])))]
    kept = [
        name for name in kept if not any(isinstance(_field(name, x, sheet), float) for x in seen[name] if x)
    ]
    if len(firsts) > 1 and (unlike := [name for name in kept if 2 * len(seen[name]) > row_count]):
        raise FormatError(
            f"{sheet.path} has no column `candidate`, and {first_few(unlike, 5)} may be a parameter or a "
            "result: name the columns that make up a candidate, as in --candidate BLOCK_M,BLOCK_N"
        )
    return kept if varied.intersection(kept) else []


def _field(name: str, cell: str, sheet: Sheet) -> object:
    if is_number(cell):
        number = sheet.numbers.read(name, cell, whole=True)
        return int(number) if number.is_integer() else number
    return parse_value(name, cell)
