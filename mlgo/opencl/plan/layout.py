"""The shape of one operand in memory. kernels/operand.cl gives the formula for each value's place."""

from dataclasses import dataclass

from mlgo.gemm.config import Config, Strategy
from mlgo.gemm.problem import ITEM_SIZE, Problem
from mlgo.opencl.plan.device import Device


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def power_of_two(count: int) -> int:
    """The least power of two that is `count` or more."""
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class OperandLayout:
    """Equal layouts hold equal bytes, so a packing can be reused wherever the layout is the same."""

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
    fragments: bool = False  # packed for matrix units, by the formula in kernels/fragment.cl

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
        """The work-items that pack it, along i and along K. Each writes a line, or 16 bytes of a fragment."""
        steps = ceil_div(self.k, self.k0)
        if self.fragments:
            return self.tiles * 8, steps * 8
        return (self.tiles * self.size, steps) if self.k_fast else (self.tiles, steps * self.k0)

    @property
    def values(self) -> int:
        """In one batch."""
        return self.rows * self.pitch if self.packed else self.extent * self.k


def lhs_layout(problem: Problem, config: Config) -> OperandLayout:
    sizes = problem.m, problem.k, config.m0, config.k0
    if config.strategy is not Strategy.RESHAPED:
        return OperandLayout(*sizes, k_fast=True)
    # ACL transposes exactly one side, which leaves the lines of both running the same way.
    return OperandLayout(*sizes, config.transpose_rhs, True, config.v0, config.interleave_lhs)


def fragment_layout(problem: Problem) -> OperandLayout:
    """Strips of 16 columns, in steps of 64 bytes."""
    step = 64 // ITEM_SIZE[problem.dtype]
    return OperandLayout(problem.n, problem.k, 16, step, k_fast=True, packed=True, fragments=True)


def rhs_layout(device: Device, problem: Problem, config: Config) -> OperandLayout:
    sizes = problem.n, problem.k, config.n0, config.k0
    if config.strategy is Strategy.NATIVE:
        return OperandLayout(*sizes, k_fast=False)
    image = config.export_cl_image
    alignment = 4 * (device.image_pitch or 1) if image else 1
    return OperandLayout(
        *sizes, config.transpose_rhs, True, config.h0, config.interleave_rhs, image, alignment
    )
