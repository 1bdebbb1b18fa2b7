"""numpy's rules for `matmul`: from two operands' shapes and types to a problem."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from mlgo.gemm.problem import Problem
from mlgo.opencl.driver.dtypes import INPUT_TYPES

ArrayShape = tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    problem: Problem
    shared_rhs: bool
    lhs: ArrayShape  # the shape to which each operand is broadcast
    rhs: ArrayShape
    out: ArrayShape
    size: int  # of the product
    batch: ArrayShape
    has_rows: bool  # unless the left operand is a vector
    has_columns: bool


def dtype_name(dtype: np.dtype[Any], quantized: bool) -> str:
    if quantized:
        return "qasymm8"
    for name in ("f32", "f16"):
        if dtype.newbyteorder("=") == INPUT_TYPES[name]:
            return name
    hint = "wrap it in mlgo.Quantized, or " * (dtype in (np.uint8, np.int8))
    raise TypeError(f"matmul takes float32 or float16, not {dtype}: {hint}convert with .astype(np.float32)")


@lru_cache(maxsize=1024)
def signature(
    a: ArrayShape, b: ArrayShape, a_type: np.dtype[Any], b_type: np.dtype[Any], quantized: bool
) -> Signature:
    if (dtype := dtype_name(a_type, quantized)) != dtype_name(b_type, quantized):
        raise TypeError(f"matmul's operands are {a_type} and {b_type}: give them one type with .astype")
    if not a or not b:
        raise ValueError(f"matmul: Input operand {int(bool(a))} does not have enough dimensions")
    # A vector is a row on the left and a column on the right, and that axis is left out of the product.
    rows, columns = a[-2:-1], b[-1:] if len(b) > 1 else ()
    k, b_k = a[-1], b[-2:][0]
    if k != b_k:
        raise ValueError(
            f"matmul: Input operand 1 has a mismatch in its core dimension 0 (size {b_k}, not {k})"
        )
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"matmul: operands could not be broadcast together with shapes {a} {b}") from None
    problem = Problem(math.prod(rows), math.prod(columns), k, b=math.prod(batch), dtype=dtype)
    shared = math.prod(b[:-2]) == 1
    rhs = b if shared else batch + b[-2:]
    out = batch + rows + columns
    return Signature(
        problem, shared, batch + a[-2:], rhs, out, math.prod(out), batch, bool(rows), bool(columns)
    )
