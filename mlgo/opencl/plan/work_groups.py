"""The launches that the work-group tuner tries: the sizes in the three lists of ACL's CLTuner."""

import math
from itertools import product

from mlgo.opencl.plan.families import options
from mlgo.opencl.plan.families.direct import PlainLaunch, SplitLaunch, acl_grid
from mlgo.opencl.plan.launch import Launch
from mlgo.opencl.plan.layout import ceil_div, power_of_two
from mlgo.opencl.plan.plan import Plan
from mlgo.options import Level

_LIMITS = (64, 32, 32)


def sizes(grid: tuple[int, int, int], level: Level) -> list[tuple[int, ...]]:
    """ACL's list for a global size, less (1, 1, 1), which it skips."""
    axes = []
    for axis, (extent, limit) in enumerate(zip(grid, _LIMITS, strict=True)):
        values = list(range(1, min(extent, limit) + 1))
        if level == "rapid":
            values = [size for size in values if size in ((1, 2, 8) if axis == 0 else (1, 2))]
        elif level == "normal":
            remainders = (0, 1) if axis < 2 and grid[2] > 16 else (0,)
            values = [size for size in values if size == power_of_two(size) or extent % size in remainders]
        axes.append(values)
    return [group for group in product(*axes) if group != (1, 1, 1)]


def rivals(plan: Plan, level: Level) -> list[Launch]:
    """Other launches for a plan, most promising first: those that the rule weighed, then the nearest."""
    device, derived = plan.device, plan.launch
    if derived.on_matrix_units:  # each of whose groups is a build
        others = (launch for launch in options(device, plan.tiling) if launch != derived)
        return sorted(others, key=lambda launch: launch.cycles(device, plan.tiling))
    across, down, batches = acl_grid(plan.tiling)
    # Where a launch splits K, its third axis counts slices.
    third = power_of_two(ceil_div(plan.problem.k, plan.config.k0)) if derived.splits_k else batches

    def distance(group: tuple[int, ...]) -> tuple[bool, float]:
        octaves = (abs(math.log2(a / b)) for a, b in zip(group, derived.group or group, strict=True))
        return math.prod(group).bit_count() > 1, sum(octaves)

    groups = sorted(
        (g for g in sizes((across, down, third), level) if math.prod(g) <= device.max_group), key=distance
    )
    family = SplitLaunch if derived.splits_k else PlainLaunch  # the two that take any group with one build
    listed = (family((x, y, z)) for x, y, z in groups)
    return [launch for launch in dict.fromkeys((*options(device, plan.tiling), *listed)) if launch != derived]
