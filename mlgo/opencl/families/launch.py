"""What a kernel family must say. A family is a subclass of `Launch`, and its instances are its launches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar, NamedTuple

from mlgo.gemm.config import Config
from mlgo.gemm.problem import ITEM_SIZE, Problem
from mlgo.opencl.device import Device
from mlgo.opencl.layout import LANE_BYTES, LINE_BYTES, ceil_div, fold_of, output_item_size, round_up

Macros = dict[str, int | str]

WARP_SIDE = 8  # on matrix units, a warp's tile is this many times a config's, each way
GROUP_ROWS = 64  # of a warp group's tile
SUM_BYTES = 4  # a float or an int

_PASS_SUMS = 32  # that a work-item puts in local memory at once, when slices of K are added up
_BANKS = 32  # of local memory; kernels/tile.cl pads its sums by this
_LEAST_LOCAL_BYTES = 16  # a kernel's local argument cannot be empty


class Team(Enum):
    """Who works out a tile. The last two do so on matrix units."""

    WORK_ITEM = "work-item"
    WARP = "warp"
    WARP_GROUP = "warp group"


class Tiling(NamedTuple):
    """A problem cut into the tiles of a clamped config. K and its step are counted in lanes."""

    across: int  # tiles along N
    down: int  # tiles along M
    batches: int
    k: int
    m0: int
    n0: int  # for warp groups, the tile's whole width
    step: int
    fold: int  # values of K in a lane
    team: Team = Team.WORK_ITEM
    ragged_n: bool = False  # whether the rows of a dense product are not whole chunks of 16 bytes
    ragged_k: bool = False  # and those of a dense left operand

    @classmethod
    def of(cls, device: Device, problem: Problem, config: Config, team: Team) -> "Tiling":
        (m, n, k, b), m0, n0, item = problem.shape, config.m0, config.n0, ITEM_SIZE[problem.dtype]
        if team is Team.WORK_ITEM:
            fold = fold_of(device, problem.dtype, config)
            return cls(
                ceil_div(n, n0), ceil_div(m, m0), b, ceil_div(k, fold), m0, n0, config.k0 // fold, fold
            )
        if team is Team.WARP:
            height, width, step = WARP_SIDE * m0, WARP_SIDE * n0, 16
        else:
            n0 *= config.h0
            height, width, step = GROUP_ROWS * m0, n0, LINE_BYTES // LANE_BYTES
        tiles, fold = (ceil_div(n, width), ceil_div(m, height), b), LANE_BYTES // item
        ragged = n * output_item_size(problem.dtype) % 16 > 0, k * item % 16 > 0
        return cls(*tiles, ceil_div(k, fold), m0, n0, step, fold, team, *ragged)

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
    team: ClassVar[Team] = Team.WORK_ITEM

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
        """A rough cost, to rank a config's options or the tiles on matrix units. A sole option has none."""
        return 0.0

    def macros(self, tiling: Tiling) -> Macros:
        """What its sources need defined. Each distinct value costs a build."""
        return {"SPLIT": self.splits_k, "PASS_ROWS": tiling.pass_rows}

    def grid(self, device: Device, tiling: Tiling) -> tuple[int, ...]:
        """The global size: whole work-groups, whose surplus items do nothing."""
        slices = self.group[2] if self.splits_k else 1
        return tuple(map(round_up, (tiling.across, tiling.down, tiling.batches * slices), self.group))

    def local_bytes(self, tiling: Tiling) -> int:
        """The local memory of one work-group, in which the slices of K are added up."""
        x, y, slices = self.group
        if not self.splits_k or slices == 1:
            return _LEAST_LOCAL_BYTES
        pitch = x * y * slices + x * y % _BANKS
        return max(pitch * tiling.pass_rows * tiling.n0 * SUM_BYTES, _LEAST_LOCAL_BYTES)

    def workspace_bytes(self, tiling: Tiling) -> int:
        """The global memory that it needs for itself."""
        return 0

    def obstacle(self, device: Device, tiling: Tiling) -> str | None:
        """Why the device cannot run it, if it cannot."""
        if self.group_size > device.max_group:
            return f"the device's work-groups hold at most {device.max_group} items"
        if (size := self.local_bytes(tiling)) > device.local_bytes:
            return f"it needs {size:,} bytes of local memory, and the device has {device.local_bytes:,}"
        return None

    @property
    def group_size(self) -> int:
        return math.prod(self.group)
