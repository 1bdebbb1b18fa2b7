"""The CSV that CUTLASS's profiler writes with --output."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from mlgo.errors import FormatError
from mlgo.files import StrPath, lenient_text
from mlgo.gemm.problem import Problem
from mlgo.store.records import Failure
from mlgo.tables.candidates import label_from
from mlgo.tables.dtypes import parse_dtype
from mlgo.tables.headings import Columns
from mlgo.tables.outcomes import failure_of
from mlgo.tables.reader import Sheet, headings_beside

_MARKS = "Provider", "Operation", "Disposition", "Runtime"
_KNOBS = "split_k_mode", "split_k_slices", "raster_order", "swizzle_size"  # which a kernel takes as it runs
_OTHERS = "dtype", *_MARKS, "Status", "batch_count", "A", "B", "C", *_KNOBS
_COLUMNS = Columns("CUTLASS profile", ("m", "n", "k"), _OTHERS, needed=_MARKS)
_HEAD_BYTES = 1 << 16


class Run(NamedTuple):
    line: int
    problem: Problem
    label: str
    result: float | Failure  # microseconds


def is_profile(content: bytes) -> bool:
    head = content[:_HEAD_BYTES]
    return "disposition" in lenient_text(head).lower() and bool(headings_beside(head, _COLUMNS))


def runs(path: StrPath, content: bytes) -> Iterator[Run]:
    """Kernels for other layouts or outputs are no rivals. If a type has several, each gets its own word."""
    sheet = Sheet(path, content, _COLUMNS)
    operands, knobs = defaultdict(set), defaultdict(set)
    with sheet.rows() as rows:
        for row in map(_by_name, rows):
            operands[_type_of(row["A"])].add(_operands_of(row))
            for knob in _KNOBS:
                knobs[knob].add(row[knob])
    if not operands:
        raise FormatError(f"{path} has a header but no runs")
    varied = [knob for knob in _KNOBS if len(knobs[knob]) > 1]
    with sheet.rows() as rows:
        for row in map(_by_name, rows):
            dtype = _operands_of(row) if len(operands[_type_of(row["A"])]) > 1 else _type_of(row["A"])
            m, n, k, b = *(sheet.whole(x, row[x]) for x in "mnk"), sheet.whole("b", row["batch_count"] or "1")
            kernel = "cuBLAS" if row["Provider"].lower() == "cublas" else row["Operation"]
            label = label_from(("kernel", *varied), (kernel, *(row[knob] for knob in varied)), sheet)
            failure = failure_of(row["Status"], row["Disposition"])
            time_us = (
                math.nan if failure else float(f"{1000 * sheet.numbers.real('Runtime', row['Runtime']):.12g}")
            )
            yield Run(sheet.line, Problem(m, n, k, b=b, dtype=dtype), label, failure or time_us)


def _by_name(row: tuple[str, ...]) -> dict[str, str]:
    return dict(zip(_COLUMNS.names, map(str.strip, row), strict=True))


def _type_of(operand: str) -> str:
    return parse_dtype(operand.partition(":")[0] or "f32")


def _operands_of(row: dict[str, str]) -> str:
    """One word, such as `f16.row-f16.col-f32.col`."""
    return parse_dtype(
        "-".join(row[name] for name in "ABC").lower().replace(":", ".").replace("column", "col")
    )
