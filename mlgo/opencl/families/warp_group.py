"""The family of kernels/warp_group.cl, which multiplies with Hopper's wgmma.

The costs are round figures, fitted to a sweep of tiles and splits on an NVIDIA H200.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from mlgo.gemm.config import Config, Strategy
from mlgo.gemm.problem import ITEM_SIZE, Problem
from mlgo.opencl.device import Device
from mlgo.opencl.families.launch import GROUP_ROWS, SUM_BYTES, Launch, Macros, Team, Tiling
from mlgo.opencl.families.matrix import keeps_precision
from mlgo.opencl.layout import LINE_BYTES, ceil_div

LOCAL_BYTES = 225 << 10  # of the 227 KiB that a work-group may have; the driver takes some
WIDEST = {"f32": 128, "f16": 256, "qasymm8": 256}  # that the registers hold: f32 keeps its sums twice

_GROUP = 3 * 128, 1, 1  # two warp groups multiply, and one loads
_N0 = 16
_MOST_K = 1 << 21  # see quotient() and patience() in ring.cl
_LEAST_STAGES, _MOST_STAGES = 4, 12
_SIGNAL_BYTES = 16
_COLUMN_BYTES = 12  # a bias, a scale and an offset
_SPLITS = (1, 2, 3, 4, 5, 6, 8)
_STRIPS = 2048  # of 16 rows of a tile, that have a count in the workspace

# By the values in a word: f32, f16 and 8-bit. Floats must also say that neither operand is negated.
_OPERANDS = {1: "k8.f32.tf32.tf32", 2: "k16.f32.f16.f16", 4: "k32.s32.u8.u8"}
_MODIFIERS = {1: ", 1, 1", 2: ", 1, 1, 0", 4: ""}

_START_CYCLES, _TILE_CYCLES = 4000, 2000
_PRODUCT_CYCLES = {1: 6, 2: 2, 4: 2}  # of a warp group's step, for each column
_STORE_CYCLES, _RAGGED_STORE_CYCLES = 5, 60  # for each column of a warp group's tile
_SPLIT_CYCLES, _GATHER_CYCLES = 3400, 3  # the second for each column of each split
_COPY_CYCLES = 4000  # of a launch that aligns the left operand
_UNIT_BYTES, _MEMORY_BYTES, _COPY_BYTES = 60, 2500, 400  # a cycle: into a compute unit, from memory, copied


@cache
def warp_group_config(dtype: str, height: int, width: int) -> Config:
    """The config of a work-group's tile: m0 warp groups of 64 rows, by h0 blocks of 16 columns.

    A device without matrix units runs it like any other.
    """
    m0, k0 = height // GROUP_ROWS, 16 // ITEM_SIZE[dtype]
    return Config(Strategy.RESHAPED_ONLY_RHS, m0, _N0, k0, h0=width // _N0, transpose_rhs=True)


@cache
def all_configs(dtype: str) -> tuple[Config, ...]:
    """A tile of 64 rows also keeps a slice's sums in local memory, which leaves no room for the widest."""
    tiles = ((height, width) for height in (64, 128) for width in range(32, WIDEST[dtype] + 1, 32))
    return tuple(warp_group_config(dtype, *tile) for tile in tiles if tile[1] <= 2 * tile[0])


def takes(device: Device, problem: Problem) -> bool:
    """Whether the family runs this problem. A single row is faster on the others."""
    return device.warp_groups and problem.m > 1 and problem.k <= _MOST_K and keeps_precision(problem)


def instruction(fold: int, width: int) -> Macros:
    """The macros of wgmma.cl, for words of `fold` values."""
    count, constraint = width // 2, "+r" if fold == 4 else "+f"
    sums, a = (",".join(f"%{i}" for i in places) for places in (range(count), range(count, count + 4)))
    name, b, keep = f"wgmma.mma_async.sync.aligned.m64n{width}{_OPERANDS[fold]}", count + 4, count + 5
    product = f"{name} {{{sums}}}, {{{a}}}, %{b}, p{_MODIFIERS[fold]};"
    return {
        "WIDTH": width,
        "WGMMA": f'"{{ .reg .pred p; setp.ne.b32 p, %{keep}, 0; {product} }}"',
        "PINNED(sums)": ",".join(f'"{constraint}"(sums[{i}])' for i in range(count)),
    }


@dataclass(frozen=True)
class WarpGroupLaunch(Launch):
    """One work-group to a compute unit, around a ring of `depth` stages. Its `splits` cost no build."""

    family = "warp-group"
    sources = ("tf32", "swizzle", "wgmma", "ring", "group_tile", "warp_group")
    team = Team.WARP_GROUP

    splits: int = 1  # work-groups that share out a tile's K

    def __str__(self) -> str:
        return f"{super().__str__()} {self.splits}"

    @classmethod
    def options(cls, device: Device, tiling: Tiling) -> Iterator[Launch]:
        depths = range(_LEAST_STAGES, _MOST_STAGES + 1, _slices(tiling))
        depth = max(depth for depth in depths if cls(_GROUP, depth).local_bytes(tiling) <= LOCAL_BYTES)
        yield from (cls(_GROUP, depth, splits) for splits in _SPLITS)

    def cycles(self, device: Device, tiling: Tiling) -> float:
        """The time of the busiest compute unit, or of reading the weights. Splits must all run at once."""
        tiles, steps, columns = _tiles(tiling), ceil_div(tiling.k, tiling.step), tiling.m0 * tiling.n0
        if self.splits > min(steps, max(1, device.compute_units // tiles)):
            return math.inf
        step = math.hypot(_stage_bytes(tiling) / _UNIT_BYTES, columns * _PRODUCT_CYCLES[tiling.fold])
        storing = columns * (_RAGGED_STORE_CYCLES if tiling.ragged_n else _STORE_CYCLES)
        tile = ceil_div(steps, self.splits) * step + storing + _TILE_CYCLES
        reading = tiling.across * tiling.batches * steps * _weight_bytes(tiling) / _MEMORY_BYTES
        cycles = _START_CYCLES + math.hypot(ceil_div(tiles, device.compute_units) * tile, reading)
        if self.splits > 1:
            cycles += _SPLIT_CYCLES + _GATHER_CYCLES * self.splits * columns
        if tiling.ragged_k:
            rows = tiling.down * tiling.batches * tiling.m0 * GROUP_ROWS
            cycles += _COPY_CYCLES + rows * steps * LINE_BYTES / _COPY_BYTES
        return cycles

    def macros(self, tiling: Tiling) -> Macros:
        sizes = {"STAGES": self.depth, "COUNTS": _STRIPS, "OUT_UNIT": 8 if tiling.fold == 2 else 4}
        return {**sizes, **instruction(tiling.fold, tiling.n0)}

    def grid(self, device: Device, tiling: Tiling) -> tuple[int, ...]:
        """Work-groups stay and walk down their column of tiles, unless that would take more turns."""
        walkers = device.compute_units // (tiling.across * tiling.batches)
        turns = ceil_div(_tiles(tiling), device.compute_units)
        walks = self.splits == 1 and walkers * turns >= tiling.down
        down = ceil_div(tiling.down, turns) if walks else tiling.down
        return down * self.group_size, tiling.across, tiling.batches * self.splits

    def local_bytes(self, tiling: Tiling) -> int:
        ring = self.depth * (_stage_bytes(tiling) + _SIGNAL_BYTES)
        return ring + tiling.n0 * _COLUMN_BYTES + (_slices(tiling) - 1) * _sum_bytes(tiling)

    def workspace_bytes(self, tiling: Tiling) -> int:
        shares = _tiles(tiling) * self.splits if self.splits > 1 else 0
        return 4 * _STRIPS + shares * _sum_bytes(tiling)

    def obstacle(self, device: Device, tiling: Tiling) -> str | None:
        if not device.warp_groups:
            return "the device has no warp groups"
        if self not in self.options(device, tiling):
            return "it is not one of this tile's launches"
        if self.splits > 1 and _tiles(tiling) * tiling.m0 * GROUP_ROWS // 16 > _STRIPS:
            return "it has too many tiles to split K"
        return None


def _tiles(tiling: Tiling) -> int:
    return tiling.across * tiling.down * tiling.batches


def _slices(tiling: Tiling) -> int:
    return 2 // tiling.m0


def _weight_bytes(tiling: Tiling) -> int:
    """Of one step of a tile. A float has two parts."""
    return tiling.n0 * LINE_BYTES * (2 if tiling.fold == 1 else 1)


def _stage_bytes(tiling: Tiling) -> int:
    return tiling.m0 * GROUP_ROWS * LINE_BYTES + _weight_bytes(tiling)


def _sum_bytes(tiling: Tiling) -> int:
    return tiling.m0 * GROUP_ROWS * tiling.n0 * SUM_BYTES
