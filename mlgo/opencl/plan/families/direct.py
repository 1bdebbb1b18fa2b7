"""The families of kernels/direct.cl, which reads its blocks straight from global memory. Any config runs."""

from collections.abc import Iterator

from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.families import gpu
from mlgo.opencl.plan.launch import Launch, Tiling
from mlgo.opencl.plan.layout import ceil_div, power_of_two, round_up

_SOURCES = ("dot", "operand", "tile", "direct")

# Tiles along N and M; the rest of the group splits K. Eight tiles across read whole cache lines.
_SPLIT_SHAPES = ((4, 1), (8, 1), (8, 2), (8, 4), (16, 1), (16, 2), (16, 4), (16, 8))
_MOST_SLICES = 64  # NVIDIA's limit on a group's third axis
_CACHE_LINE = 32  # values
_LOAD_OPERATIONS = 0.5  # for each value, where a row of tiles fills a cache line
_WAIT_CYCLES = 500  # the latency of global memory


class PlainLaunch(Launch):
    """For a CPU, whose cores run a group's work-items in turn."""

    family = "plain"
    sources = _SOURCES

    @classmethod
    def options(cls, device: Device, tiling: Tiling) -> Iterator[Launch]:
        # A column of tiles keeps its weights in cache. One shape serves all problems, because PoCL compiles
        # the kernel again for each.
        if device.kind == "CPU":
            yield cls((1, 32, 1))


class SplitLaunch(Launch):
    """For a GPU. A group's third axis splits K, which a thin layer needs to fill the device."""

    family = "split"
    sources = _SOURCES
    splits_k = True

    @classmethod
    def options(cls, device: Device, tiling: Tiling) -> Iterator[Launch]:
        if device.kind == "CPU":
            return
        largest = gpu.largest_group(device)
        yield cls((min(8, largest), max(1, min(8, largest // 8)), 1))  # unsplit, so that one always fits
        across, down, steps = map(power_of_two, (tiling.across, tiling.down, ceil_div(tiling.k, tiling.step)))
        for x, y in dict.fromkeys((min(x, across), min(y, down)) for x, y in _SPLIT_SHAPES):
            filling = (min(size // (x * y), steps, _MOST_SLICES) for size in (largest // 2, largest))
            for slices in dict.fromkeys(filling):
                if slices and gpu.fits(launch := cls((x, y, slices)), device, tiling):
                    yield launch

    def cycles(self, device: Device, tiling: Tiling) -> float:
        x, _, slices = self.group or (1, 1, 1)
        return gpu.cycles(
            self,
            device,
            tiling,
            turns=ceil_div(tiling.k, slices * tiling.step),
            depth=round_up(tiling.k, tiling.step) / slices,
            # A row of tiles narrower than a cache line wastes part of each load.
            load_operations=_LOAD_OPERATIONS * max(1, _CACHE_LINE / (x * tiling.n0)),
            wait_cycles=_WAIT_CYCLES,
        )


class AclLaunch(Launch):
    """ACL's own grid and work-group, for timings that stand in for ACL's."""

    family = "acl"
    sources = _SOURCES
    group_is_optional = True

    @classmethod
    def options(cls, device: Device, tiling: Tiling) -> Iterator[Launch]:
        yield from ()  # the launch rule never chooses it: `--for acl` asks for `default`

    @classmethod
    def default(cls, tiling: Tiling) -> Launch:
        """ACL's default work-group. ACL drops one that exceeds its grid."""
        grid = acl_grid(tiling)
        group = (4, 4, 2) if tiling.batches > 1 else (2, 16, 1) if grid[0] > 256 else (32, 4, 1)
        return cls(group if all(size <= limit for size, limit in zip(group, grid, strict=True)) else None)

    def grid(self, tiling: Tiling) -> tuple[int, ...]:
        return tuple(map(round_up, acl_grid(tiling), self.group or (1, 1, 1)))


def acl_grid(tiling: Tiling) -> tuple[int, int, int]:
    return power_of_two(tiling.across), power_of_two(tiling.down), tiling.batches
