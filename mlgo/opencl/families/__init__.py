"""The kernel families, and the launch rule: of all that they offer for a config, take the cheapest."""

from functools import lru_cache

from mlgo.opencl.device import Device
from mlgo.opencl.families.direct import DeepLaunch, PlainLaunch, SplitLaunch, StagedLaunch
from mlgo.opencl.families.launch import Launch, Tiling
from mlgo.opencl.families.matrix import MatrixDirectLaunch, MatrixStagedLaunch
from mlgo.opencl.layout import ceil_div, power_of_two

FAMILIES: tuple[type[Launch], ...] = (
    PlainLaunch,
    DeepLaunch,
    SplitLaunch,
    StagedLaunch,
    MatrixDirectLaunch,
    MatrixStagedLaunch,
)

_MANY = 64  # tiles along a side, or steps of K: no group has more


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
    x, y, z, depth = map(int, numbers)
    (family,) = (family for family in FAMILIES if family.family == name)
    if min(x, y, z) < 1:
        raise ValueError(f"the launch {text!r} has an empty work-group")
    return family((x, y, z), depth)


@lru_cache(maxsize=4096)
def _options(device: Device, tiling: Tiling) -> tuple[Launch, ...]:
    families = (family for family in FAMILIES if family.on_matrix_units == tiling.on_matrix_units)
    return tuple(launch for family in families for launch in family.options(device, tiling))
