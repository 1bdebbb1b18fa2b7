"""The results and untuned files of PyTorch's TunableOp. A row starts with an operator and its key:

GemmStridedBatchedTunableOp_Half_TN,tn_M_N_K_B_BATCH_ld_LDA_LDB_LDC
"""

import re

from mlgo.errors import FormatError
from mlgo.gemm.problem import Problem
from mlgo.kinds import lenient_text
from mlgo.shapes.blas.calls import row_major, swap_remark
from mlgo.shapes.network import EMPTY, LeftOut, Network
from mlgo.tables.shapes import merge
from mlgo.tables.text import line_numbers
from mlgo.timings.records import Usage

_ROW = re.compile(r"(?i)\b(?P<kind>[a-z]+)TunableOp_(?P<types>\S{1,200}?)_[NTC]{2}\W{1,5}(?P<key>\w+)")
# A scaled GEMM's key goes on to its scaling and bias. Early keys have no leading dimensions.
_KEY = re.compile(r"(?i)[ntc]{2}_(\d+)_(\d+)_(\d+)(?:_B_(\d+))?(?:_(?!B_)[a-z]\w+)?")
_KINDS = "gemm", "gemmandbias", "gemmstridedbatched", "scaledgemm"
# A scaled GEMM names the types of A, B and C, and the names of small floats hold underscores too.
_TYPE = re.compile(r"[^_]+(?:_e\dm\d[a-z]*(?:_x\d)?)?")
_DTYPES = {"tf32": "f32", "c10::complex<float>": "complex64", "c10::complex<double>": "complex128"}


def read_tunableop(path: str, content: bytes) -> Network:
    network = Network(assumed=[swap_remark(path), f"{path} does not count calls, so every count is 1."])
    uses: list[tuple[Problem, Usage]] = []
    skipped = []
    for number, line in enumerate(lenient_text(content).splitlines(), 1):
        if "tunableop_" not in line.lower():
            if re.search(r"\w", line) and "validator" not in line.lower():
                skipped.append(number)
        elif (row := _ROW.search(line)) and row["kind"].lower() not in _KINDS:
            network.layers.append(
                LeftOut(f"line {number}", f"{row['kind']}TunableOp, which mlgo does not know")
            )
        elif not row or not (key := _KEY.fullmatch(row["key"])):
            raise FormatError(
                f"{path}, line {number}: a truncated or damaged row; rows are `operator,key,...`"
            )
        else:
            types = [_DTYPES.get(name, name) for name in _TYPE.findall(row["types"].lower())]
            a_type, b_type, *_ = [*types, *types, "", ""]
            try:
                problem = row_major(key[1], key[2], key[3], key[4] or "1", a_type, b_type)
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
