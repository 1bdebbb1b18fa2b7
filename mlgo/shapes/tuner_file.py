"""`acl_tuner.csv`, ACL's table of work-group sizes: the id of each GEMM kernel in it spells a shape."""

import re

from mlgo.errors import FormatError
from mlgo.gemm.problem import MAX_DIMENSION, Problem
from mlgo.kinds import WORK_GROUP_ROW
from mlgo.shapes.network import Network
from mlgo.timings.records import Usage

_ROW = re.compile(WORK_GROUP_ROW)
# Words hold no leading digit, bar the flags 3di and 3do, so the first run of numbers is the shape.
_GEMM = re.compile(r"gemm(lowp)?_mm_(\w*?)_(\d+)_(\d+)_(\d+)_(\d+)_")


def read_tuner_file(path: str, content: bytes) -> Network:
    problems: dict[Problem, Usage] = {}
    assumed = {f"{path} has each kernel once, however often it runs, so every count is 1.": None}
    for number, line in enumerate(_lines(content), 1):
        if "gemm_mm_" not in line and "gemmlowp_mm_" not in line:
            continue
        if not (row := _ROW.match(line)) or not (gemm := _GEMM.match(row[1])):
            raise FormatError(f"{path}, line {number}: a truncated or damaged row; rows are `id;x;y;z`")
        words = gemm[2].split("_")
        m, n, k, b = (int(size[:11]) for size in gemm.groups()[2:])
        if "mmul" in words:
            b = 1  # the fourth number is a block size
            assumed["The ids of MMUL kernels hold no batch, so it is taken as 1."] = None
        elif "3do" in words:
            m, b = m * b, 1  # they were the output's width and height
            assumed["The ids of NHWC convolutions hold no batch, so it is taken as 1."] = None
        elif b > 1 and (gemm[1] or "native" in words):
            assumed[_AMBIGUOUS] = None
        if not all(1 <= size <= MAX_DIMENSION for size in (m, n, k, b)):
            raise FormatError(f"{path}, line {number}: a dimension is outside 1 to {MAX_DIMENSION}")
        dtype = "qasymm8" if gemm[1] else "f16" if "f16" in words else "f32"
        problems[Problem(m, n, k, b=b, dtype=dtype)] = Usage()
    return Network(problems=list(problems.items()), assumed=list(assumed))


_AMBIGUOUS = (
    "A native or quantised kernel with B above 1 is taken as a batch. It may be a 1×1 NHWC convolution of "
    "M·B rows, whose id is the same: the model or a profile would tell."
)


def _lines(content: bytes) -> list[str]:
    return [line.strip() for line in content.decode("utf-8-sig", "replace").splitlines()]
