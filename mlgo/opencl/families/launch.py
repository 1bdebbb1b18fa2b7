"""What a kernel family must say. A family is a subclass of `Launch`, and its instances are its launches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from mlgo.gemm.config import Config
from mlgo.gemm.problem import ITEM_SIZE, Problem
from mlgo.opencl.device import Device
from mlgo.opencl.layout import LANE_BYTES, ceil_div, fold_of, round_up

Macros = dict[str, int | str]

WARP_SIDE = 8  # on matrix units, a warp's tile is this many times a config's, each way

_PASS_SUMS = 32  # that a work-item puts in local memory at once, when slices of K are added up
_SUM_BYTES = 4
_BANKS = 32  # of local memory; kernels/tile.cl pads its sums by this
_LEAST_LOCAL_BYTES = 16  # a kernel's local argument cannot be empty


class Tiling(NamedTuple):
    """A problem cut into the tiles of a clamped config. K and its step are counted in lanes.

    A tile is a work-item's, or on matrix units a warp's.
    """

    across: int  # tiles along N
    down: int  # tiles along M
    batches: int
    k: int
    m0: int
    n0: int
    step: int
    fold: int  # values of K in a lane
    on_matrix_units: bool = False

    @classmethod
    def of(cls, device: Device, problem: Problem, config: Config) -> "Tiling":
        fold = fold_of(device, problem.dtype, config)
        tiles = ceil_div(problem.n, config.n0), ceil_div(problem.m, config.m0)
        k, step = ceil_div(problem.k, fold), config.k0 // fold
        return cls(*tiles, problem.b, k, config.m0, config.n0, step, fold)

    @classmethod
    def of_warps(cls, problem: Problem, config: Config) -> "Tiling":
        tiles = ceil_div(problem.n, WARP_SIDE * config.n0), ceil_div(problem.m, WARP_SIDE * config.m0)
        fold = LANE_BYTES // ITEM_SIZE[problem.dtype]
        return cls(*tiles, problem.b, ceil_div(problem.k, fold), config.m0, config.n0, 16, fold, True)

    @property
    def pass_rows(self) -> int:
        """The rows of a tile that go through local memory together, when slices of K are added up."""
        return min(self.m0, _PASS_SUMS // self.n0)


@dataclass(frozen=True)
class Launch(ABC):
    """How the work-items of a multiply are grouped.

    `group` counts tiles along N, tiles along M, and then slices of K if it `splits_k`, else batches.
    """

    family: ClassVar[str]  # its name in a tuning file, so it never changes
    sources: ClassVar[tuple[str, ...]]  # the files in kernels/ that hold its multiply
    splits_k: ClassVar[bool] = False
    on_matrix_units: ClassVar[bool] = False

    group: tuple[int, int, int]
    depth: int = 0  # lanes of K that a group holds in local memory at once

    def __str__(self) -> str:
        return " ".join(map(str, (self.family, *self.group, self.depth)))

    @classmethod
    @abstractmethod
    def options(cls, device: Device, tiling: Tiling) -> Iterator["Launch"]:
        """The family's launches that suit this device; none if it does not take the config.

        `tiling` counts its tiles and steps only roughly: see `families.options`.
        """

    def cycles(self, device: Device, tiling: Tiling) -> float:
        """A rough cost, good only for ranking the options of one config. A sole option needs none."""
        return 0.0

    def macros(self, tiling: Tiling) -> Macros:
        """What its sources need defined. Each distinct value costs a build."""
        return {"SPLIT": self.splits_k, "PASS_ROWS": tiling.pass_rows}

    def grid(self, tiling: Tiling) -> tuple[int, ...]:
        """The global size: whole work-groups, whose surplus items do nothing."""
        slices = self.group[2] if self.splits_k else 1
        return tuple(map(round_up, (tiling.across, tiling.down, tiling.batches * slices), self.group))

    def local_bytes(self, tiling: Tiling) -> int:
        """The local memory of one work-group, in which the slices of K are added up."""
        x, y, slices = self.group
        if not self.splits_k or slices == 1:
            return _LEAST_LOCAL_BYTES
        pitch = x * y * slices + x * y % _BANKS
        return max(pitch * tiling.pass_rows * tiling.n0 * _SUM_BYTES, _LEAST_LOCAL_BYTES)

    @property
    def group_size(self) -> int:
        return math.prod(self.group)
