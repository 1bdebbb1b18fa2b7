"""The configs worth timing on our kernels, and the launches that the work-group tuner tries.

Each choice in a config is some steps away from what suits the class of device, for the reason given
beside it. A level holds the configs within so many steps in all, so each holds the level below.
"""

import math
from collections.abc import Iterator
from functools import cache
from itertools import product

from mlgo.gemm.config import Config, Level, Strategy, config_obstacle
from mlgo.gemm.problem import ITEM_SIZE
from mlgo.opencl.device import Device
from mlgo.opencl.families import any_tile, options, usual_tiles
from mlgo.opencl.families.direct import PlainLaunch, SplitLaunch
from mlgo.opencl.families.launch import Launch, Team
from mlgo.opencl.families.matrix import matrix_config
from mlgo.opencl.families.warp_group import all_configs, warp_group_config
from mlgo.opencl.layout import ceil_div, power_of_two
from mlgo.opencl.plan import Plan

_REACH = {"rapid": 0, "normal": 1, "exhaustive": 3}
# The tiles on matrix units beyond the usual ones, by steps. They may share the work out more evenly.
_WARP_TILES = {
    1: ((3, 4), (4, 8), (8, 4), (6, 8), (8, 8)),
    2: ((1, 4), (4, 2), (3, 8), (6, 4)),
    3: ((5, 4), (5, 8), (7, 4)),
}
_GROUP_TILES = (128, 64), (64, 128), (128, 128), (128, 192)  # one step away; the rest are three
_LARGEST_WARP_TILE = {"f32": 32, "f16": 64, "qasymm8": 48}  # m0 × n0

_GROUP_LIMITS = (64, 32, 32)  # on each axis, in ACL's CLTuner


def default(dtype: str, device: Device | None) -> Config:
    """What one would write without measuring, over packed weights. An unknown device is taken for a GPU."""
    if device and device.kind == "CPU":
        # Eight rows hide a multiply-add's latency, and each fills a vector register.
        return Config(Strategy.RESHAPED_ONLY_RHS, 8, 16 if device.vector_width >= 16 else 8, 4)
    if device and device.matrix:
        return any_tile(dtype)
    # A middling tile, as deep as one load.
    k0, transposed = 16 // ITEM_SIZE[dtype], dtype == "qasymm8"
    return Config(Strategy.RESHAPED_ONLY_RHS, 4, 4, k0, h0=16, interleave_rhs=True, transpose_rhs=transposed)


def candidates(device: Device, dtype: str, level: Level, *, images: bool) -> list[Config]:
    """The default, then the rest, most promising first."""
    cpu = device.kind == "CPU"
    within = (config for steps, config in _ranked(cpu, dtype) if steps <= _REACH[level])
    allowed = (c for c in within if (images and device.max_image) or not c.export_cl_image)
    if device.matrix and level != "exhaustive":
        allowed = (config for config in allowed if not _loses_to_matrix_units(config))
    on_matrix_units = _matrix_configs(device, dtype, level) if device.matrix else []
    return list(dict.fromkeys((default(dtype, device), *on_matrix_units, *allowed)))


def rivals(plan: Plan, level: Level) -> list[Launch]:
    """Other launches for a plan, most promising first: those that the rule weighed, then the nearest."""
    device, derived = plan.device, plan.launch
    if derived.team is not Team.WORK_ITEM:  # whose kernels are built for one group
        cycles = {launch: launch.cycles(device, plan.tiling) for launch in options(device, plan.tiling)}
        return sorted((x for x in cycles if x != derived and cycles[x] < math.inf), key=cycles.__getitem__)
    across, down = power_of_two(plan.tiling.across), power_of_two(plan.tiling.down)  # as in ACL's grid
    # Where a launch splits K, its third axis counts slices.
    third = (
        power_of_two(ceil_div(plan.problem.k, plan.config.k0)) if derived.splits_k else plan.tiling.batches
    )

    def distance(group: tuple[int, ...]) -> tuple[bool, float]:
        doublings = (abs(math.log2(a / b)) for a, b in zip(group, derived.group, strict=True))
        return math.prod(group).bit_count() > 1, sum(doublings)

    groups = sorted(
        (g for g in group_sizes((across, down, third), level) if math.prod(g) <= device.max_group),
        key=distance,
    )
    family = SplitLaunch if derived.splits_k else PlainLaunch  # the two that take any group with one build
    listed = (family((x, y, z)) for x, y, z in groups)
    return [launch for launch in dict.fromkeys((*options(device, plan.tiling), *listed)) if launch != derived]


def group_sizes(grid: tuple[int, int, int], level: Level) -> list[tuple[int, ...]]:
    """The work-groups that ACL's CLTuner lists for a global size, less (1, 1, 1), which it skips."""
    axes = []
    for axis, (extent, limit) in enumerate(zip(grid, _GROUP_LIMITS, strict=True)):
        values = list(range(1, min(extent, limit) + 1))
        if level == "rapid":
            values = [size for size in values if size in ((1, 2, 8) if axis == 0 else (1, 2))]
        elif level == "normal":
            remainders = (0, 1) if axis < 2 and grid[2] > 16 else (0,)
            values = [size for size in values if size == power_of_two(size) or extent % size in remainders]
        axes.append(values)
    return [group for group in product(*axes) if group != (1, 1, 1)]


def _loses_to_matrix_units(config: Config) -> bool:
    """Whether a tile is too large to be worth timing on a device with matrix units.

    A large tile pays only on large products, where matrix units are faster, or on a K too short for them.
    Such tiles are two fifths of the builds, and on an H200 leaving them out loses under 0.3 % in any type.
    """
    return config.m0 * config.n0 >= (64 if config.k0 == 2 else 32)


def _matrix_configs(device: Device, dtype: str, level: Level) -> list[Config]:
    """Beside warp groups, which win on all large products, a warp's large tiles wait for the last level."""
    configs, reach = list(usual_tiles(dtype, warp_groups=device.warp_groups)), _REACH[level]
    largest = 16 if device.warp_groups and level != "exhaustive" else _LARGEST_WARP_TILE[dtype]
    if device.warp_groups and reach >= 1:
        near = (warp_group_config(dtype, *tile) for tile in _GROUP_TILES)
        configs += (config for config in near if config in all_configs(dtype))
        configs += all_configs(dtype) if reach >= 3 else ()
    for steps, tiles in _WARP_TILES.items():
        configs += (matrix_config(dtype, m0, n0) for m0, n0 in tiles if steps <= reach and m0 * n0 <= largest)
    return configs


@cache
def _ranked(cpu: bool, dtype: str) -> list[tuple[int, Config]]:
    steps = _cpu_steps if cpu else _gpu_steps
    pairs = [
        (steps(config, dtype), config)
        for config in _work_item_configs()
        if not config_obstacle(config, dtype)
    ]
    return sorted(pairs, key=lambda pair: (pair[0], -pair[1].m0 * pair[1].n0))


def _work_item_configs() -> Iterator[Config]:
    for m0, n0, k0 in product(range(1, 9), (2, 4, 8, 16), (2, 4, 8, 16)):
        yield Config(Strategy.NATIVE, m0, n0, k0)
        for blocks, transposed, image in product((1, 4, 16), (False, True), (False, True)):
            # Blocks side by side gain nothing unless their lines alternate, which joins neighbours' loads.
            interleaved = blocks > 1
            for strategy, both in ((Strategy.RESHAPED_ONLY_RHS, False), (Strategy.RESHAPED, True)):
                yield Config(
                    *(strategy, m0, n0, k0),
                    v0=blocks if both else 1,
                    h0=blocks,
                    interleave_lhs=interleaved and both,
                    interleave_rhs=interleaved,
                    transpose_rhs=transposed,
                    export_cl_image=image,
                )


def _gpu_steps(config: Config, dtype: str) -> int:
    area, quantized = config.m0 * config.n0, dtype == "qasymm8"
    # A load moves 16 bytes. A small tile has registers to spare, and hides latency by taking two.
    k0 = min(16, 16 // ITEM_SIZE[dtype] * (2 if area <= 8 else 1))
    # Thin layers want narrow tiles, to fill the GPU; large ones the biggest square, to spare its memory.
    widths = (4, 8) if config.m0 == 8 else (4,)
    steps = _doublings(config.k0, k0) + min(_doublings(config.n0, n0) for n0 in widths)
    steps += 0 if config.m0 in (1, 2, 4, 8) else 3  # other heights only trim a ragged edge
    if config.strategy is Strategy.NATIVE:
        return steps + (3 if quantized else 1)  # it has no dot product
    if config.strategy is Strategy.RESHAPED:
        steps += 0 if area >= 64 else 1 if area >= 32 else 3  # a second kernel pays only on large products
    steps += {16: 0, 4: 2, 1: 2}[config.h0]  # a work-group is up to 16 tiles across
    steps += 2 * config.export_cl_image
    # A dot product needs lines along K; a float multiply-add is indifferent, but stages rows more cheaply.
    return steps + (3 * (not config.transpose_rhs) if quantized else config.transpose_rhs)


def _cpu_steps(config: Config, dtype: str) -> int:
    # A row of the tile is one or two vector registers. Eight rows hide a multiply-add's latency, six fit
    # AVX2's registers, and one suits a single row.
    steps = {8: 0, 6: 0, 1: 0, 4: 1, 7: 1, 2: 2, 3: 2, 5: 2}[config.m0]
    steps += 0 if (config.m0, config.n0) == (8, 8) else _doublings(config.n0, 16)
    steps += _doublings(config.k0, 4)  # it only unrolls the loop
    steps += config.strategy is Strategy.NATIVE  # it strides through the weights
    # A core runs one work-item at a time, which reads fastest from one unbroken run of whole rows.
    return steps + 3 * (config.h0 > 1) + 3 * config.transpose_rhs + 3 * config.export_cl_image


def _doublings(a: int, b: int) -> int:
    return round(abs(math.log2(a / b)))
