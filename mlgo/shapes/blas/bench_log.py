"""Logs of hipBLASLt and rocBLAS: the CSV lines that their benches print, or the commands that they log."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from mlgo.errors import FormatError
from mlgo.gemm.problem import Problem
from mlgo.kinds import BLAS_SPEED, lenient_text
from mlgo.shapes.blas.calls import row_major, swap_remark
from mlgo.shapes.network import EMPTY, LeftOut, Network
from mlgo.tables.header import heading_key
from mlgo.tables.sheet import MAX_LINE
from mlgo.tables.text import line_numbers
from mlgo.timings.records import Usage

_HEADER = re.compile(BLAS_SPEED)
_COMMAND = re.compile(r"blas(lt)?-bench(?= +-)")
_FLAG = re.compile(r" --?([a-z_]+)[ =]+(?!-[-a-z])(\S+)")
_FLAGS = {"sizem": "m", "sizen": "n", "sizek": "k", "batch": "batchcount", "f": "function", "r": "precision"}
_GROUP = re.compile(r"\(([\d,]+)\)")  # a grouped GEMM prints each size as (64,128), with no quotes
_IN_GROUP = "&"  # parts the sizes of a group in a field
# Early hipBLASLt printed only d_type, the output's. rocBLAS prints no type unless it is asked to.
_TYPES = "atype", "btype", "precision", "dtype"
_NEEDED = {"m", "n", "k", "batchcount", *_TYPES}
_LETTERS = {"h": "f16", "s": "f32", "d": "f64", "c": "f32_c", "z": "f64_c"}


@dataclass(frozen=True, slots=True)
class _LoggedCall:
    line: int
    fields: dict[str, str]  # by the `heading_key` of the bench's column
    is_result: bool  # else it is a command

    @property
    def is_gemm(self) -> bool:
        function = self.fields.get("function", "gemm")
        return bool(re.search("gemm|matmul", function)) and self.fields.keys() >= {"m", "n", "k"}

    @property
    def a_type(self) -> str | None:
        return next(filter(None, map(self.fields.get, _TYPES)), None)

    def problems(self) -> list[Problem | None]:
        """One for each product of a group. A size that is given once holds for all."""
        types = self.a_type or "f32", self.fields.get("btype") or self.a_type or "f32"
        a_type, b_type = (_LETTERS.get(name, name.removesuffix("_r")) for name in types)
        groups = [self.fields[name].split(_IN_GROUP) for name in "mnk"]
        length, batch = max(map(len, groups)), self.fields.get("batchcount", "1")
        sizes = zip(
            *(group if len(group) == length else group[-1:] * length for group in groups), strict=True
        )
        return [row_major(m, n, k, batch, a_type, b_type) for m, n, k in sizes]


def read_bench_log(path: str, content: bytes) -> Network:
    """A log that holds results is read for them. Its commands then only supply missing types."""
    lines = lenient_text(content).lower().splitlines()
    has_results = any(map(_HEADER.search, lines))
    network = Network(assumed=[swap_remark(path)])
    counts: Counter[Problem] = Counter()
    others, untyped = [], []
    for call in _calls(path, lines):
        if call.is_result != has_results:
            continue
        if not call.is_gemm:
            others.append(call.line)
            continue
        if not call.a_type:
            untyped.append(call.line)
        try:
            problems = call.problems()
        except FormatError as error:
            raise FormatError(f"{path}, line {call.line}: {error}") from None
        counts.update(filter(None, problems))
        if not all(problems):
            network.layers.append(LeftOut(f"line {call.line}", EMPTY))
    if not (counts or network.layers):
        raise FormatError(f"{path} is a log of hipBLASLt or rocBLAS, but holds no GEMM's result or command")
    # A bench prints a line for each solution that it tries, so its lines do not count calls.
    network.problems = [(problem, Usage(1 if has_results else calls)) for problem, calls in counts.items()]
    network.assumed.append(
        f"{path}: read only the sizes and types of its CSV lines, each with a count of 1."
        if has_results
        else f"{path}: read only its bench commands, each as one call."
    )
    if others:
        network.assumed.append(f"{path}: skipped {line_numbers(others)}, as no GEMM with m, n and k.")
    if untyped:
        network.assumed.append(f"{path} gives no type at {line_numbers(untyped)}, so there the type is f32.")
    return network


def _calls(path: str, lines: list[str]) -> Iterator[_LoggedCall]:
    command: dict[str, str] = {}
    header: list[str] = []
    separator = ","
    for number, line in enumerate(lines, 1):
        if found := _COMMAND.search(line):
            command = _flags(line[found.end() :], default_type="f16" if found[1] else "f32")
            yield _LoggedCall(number, command, is_result=False)
        elif _HEADER.search(line):
            separator = max(",;\t", key=line.count)
            header = list(map(heading_key, _cells(line, separator)))
        elif header and separator in line:
            cells = _cells(line, separator)
            fields = dict(zip(header, cells, strict=False))
            if fields.get("transa") not in ("n", "t", "c") and not _is_numeric(cells, header):
                continue  # the text around the CSV lines
            if len(cells) < len(header) and _NEEDED.intersection(header[len(cells) - 1 :]):
                raise FormatError(f"{path}, line {number}: a truncated row, of {len(cells)} cells")
            if fields.keys().isdisjoint(_TYPES):
                fields |= {name: command[name] for name in _TYPES if name in command}
            yield _LoggedCall(number, fields, is_result=True)


def _flags(text: str, default_type: str) -> dict[str, str]:
    given = defaultdict(list, precision=[default_type])
    for flag, value in _FLAG.findall(text):
        given[_FLAGS.get(flag, heading_key(flag))].append(value)
    return {
        name: _IN_GROUP.join(all_) if name in ("m", "n", "k") else all_[-1] for name, all_ in given.items()
    }


def _cells(line: str, separator: str) -> list[str]:
    """The first cell loses what ends in a colon or a bracket, such as `[0]:` or a logger's prefix."""
    line = _GROUP.sub(lambda group: group[1].replace(",", _IN_GROUP), line[: MAX_LINE - 1])
    first, *rest = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) or [""]
    return [cell.strip() for cell in (re.split(r"[]:]", first)[-1], *rest)]


def _is_numeric(cells: list[str], header: list[str]) -> bool:
    return len(cells) == len(header) and 2 * sum(cell[:1].isdigit() for cell in cells) > len(cells)
