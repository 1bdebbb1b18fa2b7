"""The family of kernels/matrix.cl, which multiplies on a GPU's matrix units.

The costs are round figures, fitted to half of a sweep of launches on an NVIDIA H200.
"""

import math
from collections.abc import Iterator
from functools import cache

from mlgo.gemm.config import Config, Strategy
from mlgo.gemm.problem import ITEM_SIZE, Problem
from mlgo.opencl.device import Device
from mlgo.opencl.families.launch import SUM_BYTES, WARP_SIDE, Launch, Macros, Team, Tiling
from mlgo.opencl.layout import ceil_div

_WARP = 32  # work-items
_LEAST_F32_K = 16  # three TF32 products err as much as a dozen float additions, which a shorter sum may not
_MOST_SUMS = 128  # of a work-item, which has 255 registers
_SUM_PADDING = 4
_PASS_BYTES = 36 << 10

# Warps along N and M, and slices of K. Each is a build of its own, so there are few.
_SHAPES = ((2, 2, 1), (4, 1, 1), (2, 1, 2), (1, 1, 4), (1, 1, 8), (1, 1, 16))
_SMALL_TILE = 8  # m0 × n0, up to which it always loads two turns ahead

_SCHEDULERS = 4  # warps that a compute unit runs at once
_LANE_REGISTERS = 2048  # of a compute unit, for each lane of a warp
_MOST_REGISTERS, _BASE_REGISTERS = 255, 30  # of a work-item
_SPILL_ALLOWED = 1.1  # the estimate is rough, and the compiler finds a few
_STEP_CYCLES = {1: 35, 2: 7, 4: 12}  # for each of m0 × n0, by the values in a word: f32, f16 and 8-bit
_SETUP_CYCLES, _STORE_CYCLES = 170, 28  # of a warp; the second for each of m0 × n0
_FETCH_CYCLES = 8  # for each fragment that a group brings in
_START_CYCLES, _LOAD_WAIT_CYCLES = 5400, 520
_RAGGED_SLOWDOWN = {1: 1.5, 2: 2, 4: 3.5}  # from a left operand that is read a value at a time
_FINISH_WAIT_CYCLES = 160  # for each of m0 × n0, which the slices share out


@cache
def matrix_config(dtype: str, m0: int, n0: int) -> Config:
    """The config of a warp's tile of 8·m0 rows and 8·n0 columns. It spells what a warp reads at once: 16
    bytes along K from each of 8 columns. A device without matrix units runs it like any other.
    """
    k0 = 16 // ITEM_SIZE[dtype]
    return Config(Strategy.RESHAPED_ONLY_RHS, m0, n0, k0, h0=8, interleave_rhs=True, transpose_rhs=True)


def takes(device: Device, problem: Problem, config: Config) -> bool:
    """Whether this config, before it is clamped, runs on the device's matrix units."""
    return (
        device.matrix is not None
        and config == matrix_config(problem.dtype, config.m0, config.n0)
        and config.n0 % 2 == 0
        and 2 * config.m0 * config.n0 <= _MOST_SUMS
        and keeps_precision(problem)
    )


def keeps_precision(problem: Problem) -> bool:
    return problem.dtype != "f32" or problem.k >= _LEAST_F32_K


class MatrixLaunch(Launch):
    """A launch on matrix units, in which every warp loads for itself.

    `group` counts work-items: a warp for each tile along N, then tiles along M and slices of K.
    `depth` counts the turns of K that are on their way from global memory at once.
    """

    family = "matrix"
    sources = ("mma", "tf32", "fragment", "warp_tile", "matrix_direct", "matrix")
    splits_k = True
    team = Team.WARP

    @classmethod
    def options(cls, device: Device, tiling: Tiling) -> Iterator[Launch]:
        depths = (2,) if tiling.m0 * tiling.n0 <= _SMALL_TILE else (1, 2)
        launches = [cls((_WARP * x, y, slices), depth) for x, y, slices in _SHAPES for depth in depths]
        # A tile too large for the registers is slow, but it runs.
        yield from [launch for launch in launches if launch.fits(device, tiling)] or [cls((_WARP, 1, 1), 1)]

    @property
    def warps(self) -> tuple[int, int, int]:
        return self.group[0] // _WARP, self.group[1], self.group[2]

    def cycles(self, device: Device, tiling: Tiling) -> float:
        """The time of the busiest compute unit: its arithmetic and traffic, which overlap, and its waits."""
        x, y, slices = self.warps
        warps, area, steps = x * y * slices, tiling.m0 * tiling.n0, ceil_div(tiling.k, tiling.step)
        all_groups = ceil_div(tiling.across, x) * ceil_div(tiling.down, y) * tiling.batches
        groups, turns = ceil_div(all_groups, device.compute_units), ceil_div(steps, slices)

        warp_cycles = area * (turns * _STEP_CYCLES[tiling.fold] + _STORE_CYCLES) + _SETUP_CYCLES
        arithmetic = groups * warps / _SCHEDULERS * warp_cycles
        traffic = groups * (x * tiling.n0 + y * tiling.m0) * steps * _FETCH_CYCLES
        # Only groups that fit in the registers together share a wait.
        resident = max(1, _LANE_REGISTERS // (warps * min(self._registers(tiling), _MOST_REGISTERS)))
        wait = ceil_div(turns, self.depth) * _LOAD_WAIT_CYCLES + _FINISH_WAIT_CYCLES * area / slices
        cycles = math.hypot(arithmetic, traffic) + ceil_div(groups, resident) * wait
        return _START_CYCLES + cycles * (_RAGGED_SLOWDOWN[tiling.fold] if tiling.ragged_k else 1)

    def macros(self, tiling: Tiling) -> Macros:
        x, y, slices = self.warps
        sizes = {"WARPS_N": x, "WARPS_M": y, "SLICES": slices, "DEPTH": self.depth}
        passes = {"PASS_ROWS": self._pass_rows(tiling), "OUT_UNIT": 4}
        return {**sizes, **passes, "LOCAL_BYTES": self.local_bytes(tiling)}

    def grid(self, device: Device, tiling: Tiling) -> tuple[int, ...]:
        return super().grid(device, tiling._replace(across=tiling.across * _WARP))

    def local_bytes(self, tiling: Tiling) -> int:
        return self._pass_rows(tiling) * self._row_bytes(tiling)

    def obstacle(self, device: Device, tiling: Tiling) -> str | None:
        return super().obstacle(device, tiling) if device.matrix else "the device has no matrix units"

    def fits(self, device: Device, tiling: Tiling) -> bool:
        registers = min(_MOST_REGISTERS, _LANE_REGISTERS // math.prod(self.warps))
        return self._registers(tiling) <= _SPILL_ALLOWED * registers and not self.obstacle(device, tiling)

    def _registers(self, tiling: Tiling) -> int:
        """A work-item's registers. Beside each fragment, f32 keeps its remainders, 8-bit its sums along K."""
        copies = self.depth + (tiling.fold != 2)
        return _BASE_REGISTERS + 2 * tiling.m0 * tiling.n0 + 4 * copies * (tiling.m0 + tiling.n0)

    def _pass_rows(self, tiling: Tiling) -> int:
        """The rows of each warp's tile that go through local memory together, on their way to the output."""
        heights = (WARP_SIDE * part for part in range(1, tiling.m0 + 1) if tiling.m0 % part == 0)
        return max(
            (rows for rows in heights if rows * self._row_bytes(tiling) <= _PASS_BYTES), default=WARP_SIDE
        )

    def _row_bytes(self, tiling: Tiling) -> int:
        x, y, slices = self.warps
        return y * slices * (x * WARP_SIDE * tiling.n0 + _SUM_PADDING) * SUM_BYTES
