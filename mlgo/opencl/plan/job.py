"""What one call tells the kernels beside its buffers: `Job` in kernels/job.cl. None of it costs a build."""

import struct
from typing import NamedTuple

JOB = struct.Struct("32i4I6i2f")

NO_BIAS, REAL_BIAS, INTEGER_BIAS = range(3)  # an integer bias counts in the units of an 8-bit product's sums
ACTIVATIONS = (None, "relu", "relu6", "gelu", "silu")
# What an 8-bit product leaves. Sums are requantised in integers, and real numbers in float.
SUMS, SUMS_AS_BYTES, REALS, REALS_AS_BYTES = range(4)
FLIP = 0x80808080  # makes signed bytes unsigned, and back


class View(NamedTuple):
    """Where a batch of matrices lies in a buffer, counted in values. With integer division, [z, i, j] is at

    offset + z / period * outer + z % period * inner + i * row + j * col
    """

    offset: int
    period: int
    outer: int
    inner: int
    row: int
    col: int

    @classmethod
    def dense(cls, batches: int, rows: int, cols: int, *, shared: bool = False) -> "View":
        """Row-major. If `shared`, one matrix serves every batch."""
        return cls(0, batches, 0, 0 if shared or batches == 1 else rows * cols, cols, 1)


class Epilogue(NamedTuple):
    """What is done to each sum before it is stored."""

    bias: int = NO_BIAS
    bias_offset: int = 0
    bias_stride: int = 1
    activation: int = 0  # its place in ACTIVATIONS


class Quantization(NamedTuple):
    """Zero points are those of unsigned bytes: a signed operand has a flip, and 128 more.

    Sums as bytes are ((sum * multiplier + half) >> shift) + out_zero. Real numbers are sum * scale, times the
    column's own if `per_column`; as bytes, they are then multiplied by `inverse_out_scale`.
    """

    lhs_zero: int = 0
    rhs_zero: int = 0
    lhs_flip: int = 0
    rhs_flip: int = 0
    result: int = SUMS
    out_zero: int = 0
    out_flip: int = 0
    multiplier: int = 0
    shift: int = 0
    per_column: bool = False
    scale: float = 1.0
    inverse_out_scale: float = 1.0


class KernelJob(NamedTuple):
    """The default is the bare product of row-major matrices."""

    lhs: View | None = None
    rhs: View | None = None
    out: View | None = None
    epilogue: Epilogue = Epilogue()
    quantization: Quantization = Quantization()
