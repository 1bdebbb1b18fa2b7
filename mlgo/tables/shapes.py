"""Shape CSVs: a column for each key, and optionally `dtype`, `count` and `name`. ACL's have no header."""

import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from mlgo.errors import FormatError
from mlgo.files import StrPath
from mlgo.gemm.keys import SIZES
from mlgo.gemm.problem import Problem, keys_of
from mlgo.store.records import Usage
from mlgo.tables import cutlass
from mlgo.tables.headings import Columns, heading_key
from mlgo.tables.reader import Sheet, format_shape, format_text, parse_text, read_content, telling_columns
from mlgo.text import first_few

_OTHERS = "dtype", "count", "name"
_BETWEEN_NAMES = " | "
_MAX_CELL = 32_000  # characters; a spreadsheet's cell holds little more


def read_shapes(path: StrPath) -> dict[Problem, Usage]:
    """Problems in the order first seen. Equal rows merge."""
    return parse_shapes(path, read_content(path))[0]


def parse_shapes(
    path: StrPath, content: bytes, keys: Sequence[str] = SIZES, *, typed: bool = True
) -> tuple[dict[Problem, Usage], list[str]]:
    """The problems, and what was assumed. Unless `typed`, the cells of `dtype` are not read."""
    if cutlass.is_profile(content):
        return dict.fromkeys((run.problem for run in cutlass.runs(path, content)), Usage()), []
    sheet = Sheet(path, content, Columns("shape CSV", tuple(keys), _OTHERS, may_lack_header=True))
    empty, row_count = Counter[str](), 0
    batch = keys.index("b") if "b" in keys else None

    @lru_cache(maxsize=1024)  # so that the rows of a long list share their usages
    def usage(count: str, names: str) -> Usage:
        named = parse_text(names).split(_BETWEEN_NAMES)
        return Usage(sheet.whole("count", count.strip() or "1"), tuple(filter(None, named)))

    def uses(rows: Iterable[tuple[str, ...]]) -> Iterator[tuple[Problem, Usage]]:
        nonlocal row_count
        for *shape, dtype, count, names in rows:
            row_count += 1
            if batch is not None and not shape[batch]:
                empty["b"] += 1
            if not dtype:
                empty["dtype"] += 1
            if not count:
                empty["count"] += 1
            yield sheet.problem(*shape, dtype if typed else ""), usage(count, names)

    with sheet.rows() as rows:
        problems = merge(uses(rows))
    if not problems:
        raise FormatError(f"{path} has a header but no shapes")
    assumed = [*sheet.remarks(), *sheet.default_remarks(empty)]
    if row_count > len(problems) and (
        telling := telling_columns(
            [sheet], lambda _, row: sheet.problem(*row[: len(keys)], row[len(keys)] * typed)
        )
    ):
        assumed.append(
            f"{path}: rows that differ in {first_few(telling, 5)} were merged, since that is no key. If "
            f"the best kernel depends on it, a bench file can say so: "
            f"keys = {json.dumps([*keys, *telling[:5]])}"
        )
    if any(heading_key(heading) in ("transa", "lda") for heading in sheet.ignored):
        assumed.append(
            f"{path}: m and n are taken as written. If it is column-major, swap those two headings."
        )
    return problems, assumed


def format_shapes(problems: Mapping[Problem, Usage]) -> str:
    text = io.StringIO()
    text.write(",".join((*keys_of(problems).names, *_OTHERS)) + "\n")
    for p, usage in problems.items():
        names = format_text(_BETWEEN_NAMES.join(usage.names)[:_MAX_CELL]) if usage.names else ""
        text.write(f"{format_shape(p)},{usage.count},{names}\n")
    return text.getvalue()


def merge(uses: Iterable[tuple[Problem, Usage]]) -> dict[Problem, Usage]:
    """Merge equal problems into one, with the sum of their counts and each of their names once."""
    problems: dict[Problem, Usage] = {}
    counts: Counter[Problem] = Counter()  # only of those that need merging, which in a long list are few
    names: dict[Problem, dict[str, None]] = {}
    for problem, usage in uses:
        known = len(problems)
        first = problems.setdefault(problem, usage)
        if len(problems) > known:
            if len(usage.names) > 1:
                problems[problem] = Usage(usage.count, tuple(dict.fromkeys(usage.names)))
            continue
        counts[problem] += usage.count
        if usage.names:
            if problem not in names:
                names[problem] = dict.fromkeys(first.names)
            names[problem].update(dict.fromkeys(usage.names))
    for problem, count in counts.items():
        first = problems[problem]
        problems[problem] = Usage(first.count + count, tuple(names.get(problem, first.names)))
    return problems
