"""The launch rule: the work-group's shape, the split of K and the staging, derived rather than tuned."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, cast

from mlgo.gemm.config import Config
from mlgo.gemm.problem import Problem
from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.lanes import Lanes
from mlgo.opencl.plan.layout import ceil_div, round_up

Style = Literal["plain", "acl", "split", "staged"]
_PASS_SUMS = 32  # that a work-item puts in local memory at once, when slices of K are added up


@dataclass(frozen=True, slots=True)
class Launch:
    """`group` counts tiles along N, tiles along M, and then slices of K if it `splits`, else batches."""

    style: Style
    group: tuple[int, int, int] | None  # None leaves it to the driver, as ACL sometimes does
    depth: int = 0  # lanes of K in a staged panel

    def __str__(self) -> str:
        return " ".join(map(str, (self.style, *(self.group or (0, 0, 0)), self.depth)))

    @classmethod
    def parse(cls, text: str) -> "Launch":
        style, *numbers = text.split()
        x, y, z, depth = map(int, numbers)
        return cls(cast(Style, style), (x, y, z) if x else None, depth)

    @property
    def splits(self) -> bool:
        return self.style in ("split", "staged")

    def local_bytes(self, m0: int, n0: int, lanes: Lanes) -> int:
        """For two pairs of padded panels, and then for the slices' sums."""
        x, y, z = self.group or (1, 1, 1)
        panels = 2 * self.depth * (y * m0 + lanes.chunk(m0) + x * n0 + lanes.chunk(n0)) * lanes.size
        sums = (x * y * z + x * y % 32) * pass_rows(m0, n0) * n0 * 4 if self.splits and z > 1 else 0
        return max(panels, sums, 16)


def pass_rows(m0: int, n0: int) -> int:
    return min(m0, _PASS_SUMS // n0)


def derive(device: Device, problem: Problem, config: Config) -> Launch:
    """The launch of a clamped config."""
    if device.kind == "CPU":
        # A core runs a group's work-items in turn, so a column of tiles keeps its weights in cache.
        # One shape serves all problems, because PoCL compiles the kernel again for each.
        return Launch("plain", (1, 32, 1))
    return _cheapest(device, _Work.of(device, problem, config))


def as_acl(problem: Problem, config: Config) -> Launch:
    """ACL's default work-group for a clamped config. ACL drops one that exceeds its grid."""
    grid = acl_grid(problem, config)
    group = (4, 4, 2) if problem.b > 1 else (2, 16, 1) if grid[0] > 256 else (32, 4, 1)
    return Launch(
        "acl", group if all(size <= limit for size, limit in zip(group, grid, strict=True)) else None
    )


def acl_grid(problem: Problem, config: Config) -> tuple[int, int, int]:
    return (
        power_of_two(ceil_div(problem.n, config.n0)),
        power_of_two(ceil_div(problem.m, config.m0)),
        problem.b,
    )


def options(device: Device, problem: Problem, config: Config) -> list[Launch]:
    """The launches among which `derive` chooses on a GPU."""
    return list(_options(device, _Work.of(device, problem, config)))


class _Work(NamedTuple):
    """A product as a GPU sees it. K and its step are in lanes."""

    across: int  # tiles along N
    down: int  # and along M
    batches: int
    k: int
    m0: int
    n0: int
    step: int
    lanes: Lanes

    @classmethod
    def of(cls, device: Device, problem: Problem, config: Config) -> "_Work":
        lanes = Lanes.of(device, problem.dtype, config)
        tiles = ceil_div(problem.n, config.n0), ceil_div(problem.m, config.m0)
        k, step = ceil_div(problem.k, lanes.fold), config.k0 // lanes.fold
        return cls(*tiles, problem.b, k, config.m0, config.n0, step, lanes)


@lru_cache(maxsize=1 << 14)
def _cheapest(device: Device, work: _Work) -> Launch:
    return min(_options(device, work), key=lambda launch: _cycles(device, work, launch))


def _options(device: Device, work: _Work) -> Iterator[Launch]:
    # A GPU without local memory has few registers to a core too, and takes only small groups.
    largest = min(device.max_group, 256 if device.real_local else 64)
    yield Launch("split", (min(8, largest), max(1, min(8, largest // 8)), 1))
    across, down, steps = map(power_of_two, (work.across, work.down, ceil_div(work.k, work.step)))
    shapes = dict.fromkeys((min(x, across), min(y, down)) for x, y in _DIRECT_SHAPES)
    launches = [
        Launch("split", (x, y, z))
        for x, y in shapes
        for z in dict.fromkeys(min(size // (x * y), steps, 64) for size in (largest // 2, largest))
        if z
    ]
    if device.real_local and work.m0 * work.n0 >= 8 and work.step != 3:
        for group, depth in _STAGED_SHAPES:
            launches.append(Launch("staged", group, max(work.step, depth * 4 // work.lanes.size)))
    for launch in launches:
        fits = launch.local_bytes(work.m0, work.n0, work.lanes) < device.local_bytes
        if fits and math.prod(launch.group or ()) <= largest:
            yield launch


# Tiles along N and M; the rest of the group splits K. Eight tiles across read whole cache lines.
_DIRECT_SHAPES = ((4, 1), (8, 1), (8, 2), (8, 4), (16, 1), (16, 2), (16, 4), (16, 8))
# Each of these is a build of its own, so there are few. The depth is for lanes of 4 bytes.
_STAGED_SHAPES = (((16, 8, 1), 8), ((16, 8, 1), 16), ((8, 8, 2), 16), ((8, 4, 4), 32))


def _cycles(device: Device, work: _Work, launch: Launch) -> float:
    """A rough cost on the busiest compute unit, good only for ranking the launches of one config.

    The constants are round figures in cycles for a desktop GPU, checked by scripts/bench_gemm.py.
    """
    x, y, z = launch.group or (1, 1, 1)
    staged, tile, size = launch.style == "staged", work.m0 * work.n0, x * y * z
    groups = ceil_div(ceil_div(work.across, x) * ceil_div(work.down, y) * work.batches, device.compute_units)
    turns = ceil_div(work.k, launch.depth or z * work.step)  # round a work-item's loop
    depth = (turns * launch.depth if staged else round_up(work.k, work.step)) / z

    # A row of tiles narrower than a cache line wastes part of each load.
    loads = (work.m0 + work.n0) * (0.6 if staged else 0.5 * max(1, 32 / (x * work.n0)))
    adding_up = 10 * tile + 20 if z > 1 else 0
    arithmetic = groups * size * (depth * (tile + loads) + 30 + adding_up) / 128
    # Each group fetches its own rows and columns, so a small one fetches more for each result.
    traffic = groups * (x * work.n0 + y * work.m0) * work.k * 0.03
    # Every turn waits for memory, and only groups that fit in the registers together share the wait.
    waves = ceil_div(groups, max(1, 65536 // (size * (40 + 2 * tile))))
    return arithmetic + traffic + waves * (turns * (250 if staged else 500) + z)


def power_of_two(count: int) -> int:
    """The least that is `count` or more."""
    return 1 << (count - 1).bit_length()
