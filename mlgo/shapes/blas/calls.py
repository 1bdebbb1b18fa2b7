"""A call of a column-major GEMM, as one of our row-major problems."""

import re

from mlgo.errors import FormatError
from mlgo.gemm.problem import MAX_DIMENSION, Problem
from mlgo.tables.dtypes import parse_dtype


def row_major(m: str, n: str, k: str, b: str, a_type: str, b_type: str) -> Problem | None:
    """None for an empty product.

    Column-major C = A·B is, in the same memory, row-major Cᵀ = Bᵀ·Aᵀ. So m and n change places, as do the
    operands. Operands of two types give a type such as `f8+bf8`.
    """
    for name, size in ("m", m), ("n", n), ("k", k), ("the batch", b):
        if not re.fullmatch(r"[0-9]{1,10}", size) or int(size) > MAX_DIMENSION:
            raise FormatError(f"{name} is {size[:40]!r}, but must be a whole number up to {MAX_DIMENSION}")
    dtype = parse_dtype("+".join(dict.fromkeys(map(parse_dtype, (b_type, a_type)))))
    problem = Problem(int(n), int(m), int(k), b=int(b), dtype=dtype)
    return problem if problem.flops else None


def swap_remark(path: str) -> str:
    return f"{path} is column-major, so its m and n change places. Its transposes and strides are ignored."
