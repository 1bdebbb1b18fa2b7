"""How values lie in registers and in memory, and what one call tells the kernels beside its buffers."""

import math
import struct
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from mlgo.gemm.config import Config, Strategy
from mlgo.gemm.problem import ITEM_SIZE, Problem
from mlgo.opencl.device import Device

LANE_BYTES = 4  # a lane is what one register holds: a float, a byte, or four bytes of K
LINE_BYTES = 128  # of K, that a warp group takes at a step
_GPU_LOAD_BYTES = 16

JOB = struct.Struct("32i4I6i2f")

NO_BIAS, REAL_BIAS, INTEGER_BIAS = range(3)  # an integer bias counts in the units of an 8-bit product's sums
ACTIVATIONS = (None, "relu", "relu6", "gelu", "silu")
# What an 8-bit product leaves. Sums are requantised in integers, and real numbers in float.
SUMS, SUMS_AS_BYTES, REALS, REALS_AS_BYTES = range(4)
FLIP = 0x80808080  # makes signed bytes unsigned, and back


@dataclass(frozen=True)
class OperandLayout:
    """The shape of one operand in memory. kernels/operand.cl gives the formula for each value's place.

    Equal layouts hold equal bytes, so a packing can be reused wherever the layout is the same.
    """

    extent: int  # M on the left, N on the right
    k: int
    size: int  # m0 or n0
    k0: int
    k_fast: bool  # a block's lines run along K
    packed: bool = False
    blocks: int = 1  # v0 or h0
    interleave: bool = False
    image: bool = False
    alignment: int = 1  # of a packed row, in values

    # Fixed, because PoCL compiles a kernel again for each work-group size that it meets.
    pack_group: ClassVar[tuple[int, int, int]] = (16, 4, 1)

    @property
    def line(self) -> int:
        return self.k0 if self.k_fast else self.size

    @property
    def tiles(self) -> int:
        return ceil_div(self.extent, self.size)

    @property
    def rows(self) -> int:
        """Packed rows in one batch."""
        return ceil_div(self.tiles, self.blocks)

    @property
    def pitch(self) -> int:
        """Values in a packed row."""
        return round_up(round_up(self.k, self.k0) * self.blocks * self.size, self.alignment)

    @property
    def packers(self) -> tuple[int, int]:
        """The work-items that pack it, along i and along K. Each writes a line."""
        steps = ceil_div(self.k, self.k0)
        return (self.tiles * self.size, steps) if self.k_fast else (self.tiles, steps * self.k0)

    @property
    def values(self) -> int:
        """The values in one batch."""
        return self.rows * self.pitch if self.packed else self.extent * self.k

    def in_place(self, view: "View | None") -> bool:
        """Whether the multiply reads the operand where it lies. With no `view`, it is row-major."""
        return not self.packed


class FragmentLayout(OperandLayout):
    """The right operand of a warp: strips of 16 columns, in steps of 64 bytes. See kernels/fragment.cl."""

    @classmethod
    def of(cls, problem: Problem) -> "FragmentLayout":
        return cls(problem.n, problem.k, 16, 64 // ITEM_SIZE[problem.dtype], k_fast=True, packed=True)

    @property
    def packers(self) -> tuple[int, int]:
        """Each writes 16 bytes of a fragment."""
        return self.tiles * 8, ceil_div(self.k, self.k0) * 8


class SwizzledLayout(OperandLayout):
    """The right operand of a warp group, as one row: steps of 128 bytes. See kernels/swizzle.cl."""

    pack_group = (16, 32, 1)

    @classmethod
    def of(cls, problem: Problem) -> "SwizzledLayout":
        step, blocks = LINE_BYTES // ITEM_SIZE[problem.dtype], ceil_div(problem.n, 32)
        return cls(problem.n, problem.k, 32, step, k_fast=True, packed=True, blocks=blocks)

    @property
    def pitch(self) -> int:
        item = LINE_BYTES // self.k0
        if item == 1:  # each column's sum follows
            return super().pitch + 4 * self.blocks * self.size
        return super().pitch * (2 if item == 4 else 1)  # a float has two parts

    @property
    def packers(self) -> tuple[int, int]:
        """Each writes 16 bytes. Bytes are also summed, so there one work-group goes along all of K."""
        is_summed, chunks = self.k0 == LINE_BYTES, ceil_div(self.k, self.k0) * 8
        return self.blocks * self.size, self.pack_group[1] if is_summed else chunks


class AlignedLayout(OperandLayout):
    """The left operand of a warp group: rows of whole, aligned chunks. Only others need to be packed."""

    @classmethod
    def of(cls, problem: Problem) -> "AlignedLayout":
        return cls(problem.m, problem.k, 1, 16 // ITEM_SIZE[problem.dtype], k_fast=True, packed=True)

    def in_place(self, view: "View | None") -> bool:
        offset, _, outer, inner, row, col = view or View.dense(1, self.extent, self.k)
        return col == 1 and math.gcd(self.k, offset, outer, inner, row) % self.k0 == 0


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
        """A row-major view. If `shared`, one matrix serves every batch."""
        return cls(0, batches, 0, 0 if shared or batches == 1 else rows * cols, cols, 1)


class Epilogue(NamedTuple):
    """What is done to each sum before it is stored."""

    bias: int = NO_BIAS
    bias_offset: int = 0
    bias_stride: int = 1
    activation: int = 0  # its place in ACTIVATIONS


class Quantization(NamedTuple):
    """How an 8-bit product is read and stored.

    Zero points are those of unsigned bytes: a signed operand has a flip, and 128 more.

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
    """What one call tells the kernels: `Job` in kernels/job.cl. None of it costs a build.

    The default is the bare product of row-major matrices.
    """

    lhs: View | None = None
    rhs: View | None = None
    out: View | None = None
    epilogue: Epilogue = Epilogue()
    quantization: Quantization = Quantization()


def fold_of(device: Device, dtype: str, config: Config) -> int:
    """The values of K in each lane."""
    # A dot product takes four neighbours along K, which only a transposed right operand has.
    return 4 if dtype == "qasymm8" and device.dot and config.transpose_rhs and config.k0 % 4 == 0 else 1


def output_item_size(dtype: str) -> int:
    return 2 if dtype == "f16" else 4


def chunk(count: int) -> int:
    """The most lanes that a GPU moves at once, among `count` that start aligned."""
    return math.gcd(count, _GPU_LOAD_BYTES // LANE_BYTES)


def lhs_layout(problem: Problem, config: Config) -> OperandLayout:
    sizes = problem.m, problem.k, config.m0, config.k0
    if config.strategy is not Strategy.RESHAPED:
        return OperandLayout(*sizes, k_fast=True)
    # ACL transposes exactly one side, which leaves the lines of both running the same way.
    return OperandLayout(*sizes, config.transpose_rhs, True, config.v0, config.interleave_lhs)


def rhs_layout(device: Device, problem: Problem, config: Config) -> OperandLayout:
    sizes = problem.n, problem.k, config.n0, config.k0
    if config.strategy is Strategy.NATIVE:
        return OperandLayout(*sizes, k_fast=False)
    image = config.export_cl_image
    alignment = 4 * (device.image_pitch or 1) if image else 1
    return OperandLayout(
        *sizes, config.transpose_rhs, True, config.h0, config.interleave_rhs, image, alignment
    )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def power_of_two(count: int) -> int:
    """The least power of two that is `count` or more."""
    return 1 << (count - 1).bit_length()
