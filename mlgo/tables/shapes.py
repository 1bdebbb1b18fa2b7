"""Shape CSVs: `m,n,k` and optionally `b`, `dtype`, `count` and `name`; with no header, ACL's `M,N,K,B`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from mlgo.errors import FormatError
from mlgo.files import StrPath
from mlgo.gemm.problem import Problem
from mlgo.tables.content import read_content
from mlgo.tables.sheet import Columns, Sheet
from mlgo.tables.text import format_text, parse_text
from mlgo.timings.records import Usage

_COLUMNS = Columns(
    "shape CSV",
    names=("m", "n", "k", "b", "dtype", "count", "name"),
    required=("m", "n", "k"),
    headerless=("m", "n", "k", "b"),
)
_BETWEEN_NAMES = " | "
_MAX_CELL = 32_000  # characters; a spreadsheet's cell holds little more


def read_shapes(path: StrPath) -> dict[Problem, Usage]:
    """Problems in the order first seen. Equal rows merge."""
    return parse_shapes(path, read_content(path))


def parse_shapes(path: StrPath, content: bytes) -> dict[Problem, Usage]:
    sheet = Sheet(path, content, _COLUMNS)
    with sheet.rows() as rows:
        problems = merge(
            (
                sheet.problem(m, n, k, b, dtype),
                Usage(
                    sheet.numbers.whole("count", count.strip() or "1"),
                    tuple(filter(None, parse_text(names).split(_BETWEEN_NAMES))),
                ),
            )
            for m, n, k, b, dtype, count, names in rows
        )
    if not problems:
        raise FormatError(f"{path} has a header but no shapes")
    return problems


def format_shapes(problems: Mapping[Problem, Usage]) -> str:
    lines = [",".join(_COLUMNS.names)]
    for p, usage in problems.items():
        names = format_text(_BETWEEN_NAMES.join(usage.names)[:_MAX_CELL])
        lines.append(f"{p.m},{p.n},{p.k},{p.b},{p.dtype},{usage.count},{names}")
    return "\n".join(lines) + "\n"


def merge(uses: Iterable[tuple[Problem, Usage]]) -> dict[Problem, Usage]:
    """Equal problems become one, with the sum of their counts and each of their names once."""
    groups: defaultdict[Problem, list[Usage]] = defaultdict(list)
    for problem, usage in uses:
        groups[problem].append(usage)
    return {problem: _combined(group) for problem, group in groups.items()}


def _combined(usages: list[Usage]) -> Usage:
    if len(usages) == 1 and len(usages[0].names) <= 1:  # as most rows of a long file are
        return usages[0]
    names = dict.fromkeys(name for usage in usages for name in usage.names)
    return Usage(sum(usage.count for usage in usages), tuple(names))
