"""The GEMMs that BLAS tools record, all of them column-major.

hipBLASLt and rocBLAS log commands, and their benches print CSV lines. PyTorch's TunableOp writes a file
of results and a file of untuned calls.
"""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from mlgo.errors import FormatError
from mlgo.files import BLAS_SPEED, lenient_text
from mlgo.gemm.keys import MAX_DIMENSION
from mlgo.gemm.layers import LeftOut
from mlgo.gemm.problem import Problem
from mlgo.shapes.network import EMPTY, Network
from mlgo.store.records import Usage
from mlgo.tables.dtypes import parse_dtype
from mlgo.tables.headings import heading_key
from mlgo.tables.reader import MAX_LINE, line_numbers
from mlgo.tables.shapes import merge

_RESULTS_HEADER = re.compile(BLAS_SPEED)
_COMMAND = re.compile(r"blas(lt)?-bench(?= +-)")
_FLAG = re.compile(r" --?([a-z_]+)[ =]+(?!-[-a-z])(\S+)")
_FLAG_COLUMNS = {
    "sizem": "m",
    "sizen": "n",
    "sizek": "k",
    "batch": "batchcount",
    "f": "function",
    "r": "precision",
}
_GROUP = re.compile(r"\(([\d,]+)\)")  # a grouped GEMM prints each size as (64,128), with no quotes
_IN_GROUP = "&"  # parts the sizes of a group in a field
# Early hipBLASLt printed only d_type, the output's. rocBLAS prints no type unless it is asked to.
_TYPE_COLUMNS = "atype", "btype", "precision", "dtype"
_NEEDED_COLUMNS = {"m", "n", "k", "batchcount", *_TYPE_COLUMNS}
_TYPE_LETTERS = {"h": "f16", "s": "f32", "d": "f64", "c": "f32_c", "z": "f64_c"}

# A row starts with an operator and its key:
#   GemmStridedBatchedTunableOp_Half_TN,tn_M_N_K_B_BATCH_ld_LDA_LDB_LDC
_TUNABLEOP_ROW = re.compile(
    r"(?i)\b(?P<kind>[a-z]+)TunableOp_(?P<types>\S{1,200}?)_[NTC]{2}\W{1,5}(?P<key>[\w*]+)"
)
# A scaled GEMM's key goes on to its scaling and bias. Early keys have no leading dimensions.
_TUNABLEOP_KEY = re.compile(r"(?i)[ntc]{2}_(\d+)_(\d+)_(\d+)(?:_B_(\d+))?(?:_(?!B_)[a-z]\w+)?")
_TUNABLEOP_KINDS = "gemm", "gemmandbias", "gemmstridedbatched", "scaledgemm"
# A scaled GEMM names the types of A, B and C, and the names of small floats hold underscores too.
_TUNABLEOP_TYPE = re.compile(r"[^_]+(?:_e\dm\d[a-z]*(?:_x\d)?)?")
_TUNABLEOP_DTYPES = {"tf32": "f32", "c10::complex<float>": "complex64", "c10::complex<double>": "complex128"}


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
        return next(filter(None, map(self.fields.get, _TYPE_COLUMNS)), None)

    def problems(self) -> list[Problem | None]:
        """The problem of each product in a group. A size that is given once holds for all."""
        types = self.a_type or "f32", self.fields.get("btype") or self.a_type or "f32"
        a_type, b_type = (_TYPE_LETTERS.get(name, name.removesuffix("_r")) for name in types)
        groups = [self.fields[name].split(_IN_GROUP) for name in "mnk"]
        length, batch = max(map(len, groups)), self.fields.get("batchcount", "1")
        sizes = zip(
            *(group if len(group) == length else group[-1:] * length for group in groups), strict=True
        )
        return [_row_major(m, n, k, batch, a_type, b_type) for m, n, k in sizes]


def read_bench_log(path: str, content: bytes) -> Network:
    """The GEMMs of a log's results, or else of its commands. Beside results, commands only supply types."""
    lines = lenient_text(content).lower().splitlines()
    has_results = any(map(_RESULTS_HEADER.search, lines))
    network = Network(assumed=[_swap_remark(path)])
    counts: Counter[Problem] = Counter()
    others, untyped = [], []
    for call in _logged_calls(path, lines):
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


def read_tunableop(path: str, content: bytes) -> Network:
    network = Network(assumed=[_swap_remark(path), f"{path} does not count calls, so every count is 1."])
    uses: list[tuple[Problem, Usage]] = []
    skipped = []
    for number, line in enumerate(lenient_text(content).splitlines(), 1):
        if "tunableop_" not in line.lower():
            if re.search(r"\w", line) and "validator" not in line.lower():
                skipped.append(number)
        elif (row := _TUNABLEOP_ROW.search(line)) and row["kind"].lower() not in _TUNABLEOP_KINDS:
            network.layers.append(
                LeftOut(f"line {number}", f"{row['kind']}TunableOp, which mlgo does not know")
            )
        elif row and "*" in row["key"]:
            network.layers.append(LeftOut(f"line {number}", "of any size, since its key has a wildcard"))
        elif not row or not (key := _TUNABLEOP_KEY.fullmatch(row["key"])):
            raise FormatError(
                f"{path}, line {number}: a truncated or damaged row; rows are `operator,key,...`"
            )
        else:
            types = [
                _TUNABLEOP_DTYPES.get(name, name) for name in _TUNABLEOP_TYPE.findall(row["types"].lower())
            ]
            a_type, b_type, *_ = [*types, *types, "", ""]
            try:
                problem = _row_major(key[1], key[2], key[3], key[4] or "1", a_type, b_type)
            except FormatError as error:
                raise FormatError(f"{path}, line {number}: {error}") from None
            if problem:
                uses.append((problem, Usage(1, (row["kind"],))))
            else:
                network.layers.append(LeftOut(f"line {number}", EMPTY))
            if row["types"].lower() == "tf32":
                network.assumed.append(f"{path}: tf32 is taken as f32, the type of its tensors.")
    if skipped:
        network.assumed.append(f"{path}: skipped {line_numbers(skipped)}, with no operator of TunableOp.")
    network.problems = [(problem, Usage(1, usage.names)) for problem, usage in merge(uses).items()]
    return network


def _row_major(m: str, n: str, k: str, b: str, a_type: str, b_type: str) -> Problem | None:
    """A column-major call as one of our row-major problems, or None if the product is empty.

    Column-major C = A·B is, in the same memory, row-major Cᵀ = Bᵀ·Aᵀ. So m and n change places, as do the
    operands. Operands of two types give a type such as `f8+bf8`.
    """
    for name, size in ("m", m), ("n", n), ("k", k), ("the batch", b):
        if not re.fullmatch(r"[0-9]{1,10}", size) or int(size) > MAX_DIMENSION:
            raise FormatError(f"{name} is {size[:40]!r}, but must be a whole number up to {MAX_DIMENSION}")
    dtype = parse_dtype("+".join(dict.fromkeys(map(parse_dtype, (b_type, a_type)))))
    problem = Problem(int(n), int(m), int(k), b=int(b), dtype=dtype)
    return problem if problem.flops else None


def _swap_remark(path: str) -> str:
    return f"{path} is column-major, so its m and n change places. Its transposes and strides are ignored."


def _logged_calls(path: str, lines: list[str]) -> Iterator[_LoggedCall]:
    command: dict[str, str] = {}
    header: list[str] = []
    separator = ","
    for number, line in enumerate(lines, 1):
        if found := _COMMAND.search(line):
            command = _flags(line[found.end() :], default_type="f16" if found[1] else "f32")
            yield _LoggedCall(number, command, is_result=False)
        elif _RESULTS_HEADER.search(line):
            separator = max(",;\t", key=line.count)
            header = list(map(heading_key, _cells(line, separator)))
        elif header and separator in line:
            cells = _cells(line, separator)
            fields = dict(zip(header, cells, strict=False))
            if fields.get("transa") not in ("n", "t", "c") and not _is_numeric(cells, header):
                continue  # the text around the CSV lines
            if len(cells) < len(header) and _NEEDED_COLUMNS.intersection(header[len(cells) - 1 :]):
                raise FormatError(f"{path}, line {number}: a truncated row, of {len(cells)} cells")
            if fields.keys().isdisjoint(_TYPE_COLUMNS):
                fields |= {name: command[name] for name in _TYPE_COLUMNS if name in command}
            yield _LoggedCall(number, fields, is_result=True)


def _flags(text: str, default_type: str) -> dict[str, str]:
    given = defaultdict(list, precision=[default_type])
    for flag, value in _FLAG.findall(text):
        given[_FLAG_COLUMNS.get(flag, heading_key(flag))].append(value)
    return {
        name: _IN_GROUP.join(all_) if name in ("m", "n", "k") else all_[-1] for name, all_ in given.items()
    }


def _cells(line: str, separator: str) -> list[str]:
    """The cells of a line. The first loses what ends in a colon or a bracket, such as a logger's `[0]:`."""
    line = _GROUP.sub(lambda group: group[1].replace(",", _IN_GROUP), line[: MAX_LINE - 1])
    first, *rest = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) or [""]
    return [cell.strip() for cell in (re.split(r"[]:]", first)[-1], *rest)]


def _is_numeric(cells: list[str], header: list[str]) -> bool:
    return len(cells) == len(header) and 2 * sum(cell[:1].isdigit() for cell in cells) > len(cells)
