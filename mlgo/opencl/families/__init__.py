"""The kernel families, and the launch rule: of all that they offer for a config, take the cheapest."""

from dataclasses import fields, replace
from functools import cache, lru_cache

from mlgo.gemm.config import Config
from mlgo.gemm.problem import Problem
from mlgo.opencl.device import Device
from mlgo.opencl.families import matrix, warp_group
from mlgo.opencl.families.direct import DeepLaunch, PlainLaunch, SplitLaunch, StagedLaunch
from mlgo.opencl.families.launch import Launch, Team, Tiling
from mlgo.opencl.families.matrix import MatrixLaunch, matrix_config
from mlgo.opencl.families.warp_group import WarpGroupLaunch, warp_group_config
from mlgo.opencl.layout import ceil_div, power_of_two

FAMILIES: tuple[type[Launch], ...] = (
    PlainLaunch,
    DeepLaunch,
    SplitLaunch,
    StagedLaunch,
    MatrixLaunch,
    WarpGroupLaunch,
)

_MANY = 64  # tiles along a side, or steps of K: no group has more

# Thin layers want a small tile, to fill the GPU, and large ones the biggest that the registers hold.
_WARP_TILES, _LARGE_WARP_TILE = ((2, 4), (1, 2), (2, 2), (4, 4)), (4, 8)
_GROUP_TILES = (64, 32), (64, 64), (64, 96), (128, 96)


@cache
def any_tile(dtype: str) -> Config:
    """The config that leaves its tile on the matrix units to the rule, as h0 = 0 leaves h0 to the shape."""
    return replace(matrix_config(dtype, 2, 4), h0=0)


@cache
def usual_tiles(dtype: str, *, warp_groups: bool) -> tuple[Config, ...]:
    """The few configs on matrix units of which one is near the best on most shapes."""
    warps = [matrix_config(dtype, *tile) for tile in _WARP_TILES]
    if not warp_groups:
        return *warps, matrix_config(dtype, *_LARGE_WARP_TILE)
    tiles = *_GROUP_TILES, (128, warp_group.WIDEST[dtype])
    return *warps, *(warp_group_config(dtype, *tile) for tile in tiles)


def team_of(device: Device, problem: Problem, config: Config) -> Team:
    if warp_group.takes(device, problem) and config in warp_group.all_configs(problem.dtype):
        return Team.WARP_GROUP
    return Team.WARP if matrix.takes(device, problem, config) else Team.WORK_ITEM


def settle(device: Device, problem: Problem, config: Config) -> Config:
    """What a config comes to. The rule picks the tile for `any_tile`, and where warp groups cannot run."""
    if not device.matrix:
        return config
    declined = config in warp_group.all_configs(problem.dtype) and not warp_group.takes(device, problem)
    return _cheapest_tile(device, problem) if declined or config == any_tile(problem.dtype) else config


def options(device: Device, tiling: Tiling) -> tuple[Launch, ...]:
    """Every family's launches. They depend on a problem only through rough counts, so most are cached."""
    counts = tiling.across, tiling.down, ceil_div(tiling.k, tiling.step)
    across, down, steps = (min(power_of_two(count), _MANY) for count in counts)
    return _options(device, tiling._replace(across=across, down=down, batches=1, k=steps * tiling.step))


@lru_cache(maxsize=1024)
def derive(device: Device, tiling: Tiling) -> Launch:
    """The cheapest launch."""
    return min(options(device, tiling), key=lambda launch: launch.cycles(device, tiling))


def parse_launch(text: str) -> Launch:
    """The launch whose `str()` is `text`. Raises `ValueError` if there is none."""
    name, *numbers = text.split()
    x, y, z, *others = map(int, numbers)
    (family,) = (f for f in FAMILIES if f.family == name and len(fields(f)) == 1 + len(others))
    if min(x, y, z) < 1:
        raise ValueError(f"the launch {text!r} has an empty work-group")
    return family((x, y, z), *others)


@lru_cache(maxsize=4096)
def _options(device: Device, tiling: Tiling) -> tuple[Launch, ...]:
    families = (family for family in FAMILIES if family.team is tiling.team)
    return tuple(launch for family in families for launch in family.options(device, tiling))


@lru_cache(maxsize=4096)
def _cheapest_tile(device: Device, problem: Problem) -> Config:
    def cycles(config: Config) -> float:
        tiling = Tiling.of(device, problem, config, team_of(device, problem, config))
        return derive(device, tiling).cycles(device, tiling)

    tiles = usual_tiles(problem.dtype, warp_groups=warp_group.takes(device, problem))
    return min(tiles, key=cycles) if matrix.keeps_precision(problem) else tiles[0]
