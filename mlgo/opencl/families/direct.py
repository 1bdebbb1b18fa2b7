"""The families in which each work-item has a tile of its own.

kernels/direct.cl reads its blocks straight from global memory, and runs any config. In kernels/staged.cl, a
work-group shares panels of both operands through local memory.

The costs are round figures for a desktop GPU, chosen on an NVIDIA H200 with bench_gemm.py.
"""

from collections.abc import Iterator

from mlgo.opencl.device import Device
from mlgo.opencl.families.launch import Launch, Macros, Tiling
from mlgo.opencl.layout import LANE_BYTES, ceil_div, chunk, power_of_two, round_up

_LARGEST_GROUP = 256  # a larger one leaves too few registers for a tile
_LARGEST_MOBILE_GROUP = 64  # a GPU without local memory has few registers to a core too

_OPERATIONS_PER_CYCLE = 128  # of one compute unit
_SETUP_OPERATIONS = 30  # for a work-item to find its tile and store it
_REDUCE_OPERATIONS, _REDUCE_OPERATIONS_PER_SUM = 20, 10  # to add up slices of K through local memory
_FETCH_CYCLES = 0.03  # for each value that a group brings in from global memory
_REGISTERS = 65536  # of one compute unit
_BASE_REGISTERS, _REGISTERS_PER_SUM = 40, 2  # of one work-item: addresses; then a sum and its operands

_DIRECT_SOURCES = ("dot", "operand", "tile", "direct")

# Tiles along N and M; the rest of the group splits K. Eight tiles across read whole cache lines.
_SPLIT_SHAPES = ((4, 1), (8, 1), (8, 2), (8, 4), (16, 1), (16, 2), (16, 4), (16, 8))
_MOST_SLICES = 64  # NVIDIA's limit on a group's third axis
_CACHE_LINE = 32  # values
_SPLIT_LOAD_OPERATIONS = 0.5  # for each value, where a row of tiles fills a cache line
_SPLIT_WAIT_CYCLES = 500  # the latency of global memory

# A group, and a panel's depth in bytes. Each is a build of its own, so there are few.
_STAGED_SHAPES = (((16, 8, 1), 32), ((16, 8, 1), 64), ((8, 8, 2), 64), ((8, 4, 4), 128))
_SMALLEST_STAGED_TILE = 8  # sums; a smaller one reuses too little of a panel to pay for the barriers
_STAGED_LOAD_OPERATIONS = 0.6  # for each value read from a panel, with a share of putting it there
_STAGED_WAIT_CYCLES = 250  # half the latency of global memory, since the next panel is already on its way


class PlainLaunch(Launch):
    """The launch for a CPU, whose cores run a group's work-items in turn."""

    family = "plain"
    sources = _DIRECT_SOURCES

    @classmethod
    def options(cls, device: Device, tiling: Tiling) -> Iterator[Launch]:
        # A column of tiles keeps its weights in cache. One shape serves all problems, because PoCL compiles
        # the kernel again for each.
        if device.kind == "CPU":
            yield cls((1, 32, 1))


class DeepLaunch(Launch):
    """The launch for an 8-bit product whose sums could pass an int32. It keeps them in 64 bits."""

    family = "deep"
    sources = _DIRECT_SOURCES

    @classmethod
    def options(cls, device: Device, tiling: Tiling) -> Iterator[Launch]:
        """It offers none, since it is slow. `matmul` asks for it when the operands call for it."""
        yield from ()

    def macros(self, tiling: Tiling) -> Macros:
        return {**super().macros(tiling), "DEEP": True}


class SplitLaunch(Launch):
    """A launch for a GPU. A group's third axis splits K, which a thin layer needs to fill the device."""

    family = "split"
    sources = _DIRECT_SOURCES
    splits_k = True

    @classmethod
    def options(cls, device: Device, tiling: Tiling) -> Iterator[Launch]:
        if device.kind == "CPU":
            return
        largest = _largest_group(device)
        yield cls((min(8, largest), max(1, min(8, largest // 8)), 1))  # unsplit, so that one always fits
        across, down, steps = map(power_of_two, (tiling.across, tiling.down, ceil_div(tiling.k, tiling.step)))
        for x, y in dict.fromkeys((min(x, across), min(y, down)) for x, y in _SPLIT_SHAPES):
            filling = (min(size // (x * y), steps, _MOST_SLICES) for size in (largest // 2, largest))
            for slices in dict.fromkeys(filling):
                if slices and _fits(launch := cls((x, y, slices)), device, tiling):
                    yield launch

    def cycles(self, device: Device, tiling: Tiling) -> float:
        x, _, slices = self.group
        return _gpu_cycles(
            self,
            device,
            tiling,
            turns=ceil_div(tiling.k, slices * tiling.step),
            depth=round_up(tiling.k, tiling.step) / slices,
            # A row of tiles narrower than a cache line wastes part of each load.
            load_operations=_SPLIT_LOAD_OPERATIONS * max(1, _CACHE_LINE / (x * tiling.n0)),
            wait_cycles=_SPLIT_WAIT_CYCLES,
        )


class StagedLaunch(Launch):
    """A launch for large products, on a GPU whose local memory is real."""

    family = "staged"
    sources = ("dot", "operand", "tile", "panel", "staged")
    splits_k = True

    @classmethod
    def options(cls, device: Device, tiling: Tiling) -> Iterator[Launch]:
        whole_steps = tiling.step.bit_count() == 1  # every depth is a power of two
        if (
            device.kind != "CPU"
            and device.real_local
            and tiling.m0 * tiling.n0 >= _SMALLEST_STAGED_TILE
            and whole_steps
        ):
            for group, depth_bytes in _STAGED_SHAPES:
                launch = cls(group, max(tiling.step, depth_bytes // LANE_BYTES))
                if _fits(launch, device, tiling):
                    yield launch

    def cycles(self, device: Device, tiling: Tiling) -> float:
        turns, slices = ceil_div(tiling.k, self.depth), self.group[2]
        return _gpu_cycles(
            self,
            device,
            tiling,
            turns=turns,
            depth=turns * self.depth / slices,
            load_operations=_STAGED_LOAD_OPERATIONS,
            wait_cycles=_STAGED_WAIT_CYCLES,
        )

    def macros(self, tiling: Tiling) -> Macros:
        x, y, slices = self.group
        sizes = {"RHS_TILES": x, "LHS_TILES": y, "SLICES": slices, "DEPTH": self.depth}
        return {**super().macros(tiling), **sizes}

    def local_bytes(self, tiling: Tiling) -> int:
        """Two pairs of padded panels, whose memory the slices' sums then reuse."""
        x, y, _ = self.group
        m0, n0 = tiling.m0, tiling.n0
        panels = 2 * self.depth * (y * m0 + chunk(m0) + x * n0 + chunk(n0)) * LANE_BYTES
        return max(panels, super().local_bytes(tiling))


def _largest_group(device: Device) -> int:
    return min(device.max_group, _LARGEST_GROUP if device.real_local else _LARGEST_MOBILE_GROUP)


def _fits(launch: Launch, device: Device, tiling: Tiling) -> bool:
    return launch.group_size <= _largest_group(device) and launch.local_bytes(tiling) < device.local_bytes


def _gpu_cycles(
    launch: Launch,
    device: Device,
    tiling: Tiling,
    *,
    turns: int,
    depth: float,
    load_operations: float,
    wait_cycles: int,
) -> float:
    """The time of the busiest compute unit: its arithmetic, its traffic and its waits for memory.

    A work-item goes `turns` times round its loop, waiting `wait_cycles` in each, and so covers `depth` lanes
    of K. Loading one value of an operand costs it `load_operations`.
    """
    x, y, slices = launch.group
    sums, items = tiling.m0 * tiling.n0, launch.group_size
    all_groups = ceil_div(tiling.across, x) * ceil_div(tiling.down, y) * tiling.batches
    groups = ceil_div(all_groups, device.compute_units)

    loads = (tiling.m0 + tiling.n0) * load_operations
    reducing = _REDUCE_OPERATIONS_PER_SUM * sums + _REDUCE_OPERATIONS if slices > 1 else 0
    operations = depth * (sums + loads) + _SETUP_OPERATIONS + reducing
    arithmetic = groups * items * operations / _OPERATIONS_PER_CYCLE

    # Each group fetches its own rows and columns, so a small one fetches more for each result.
    traffic = groups * (x * tiling.n0 + y * tiling.m0) * tiling.k * _FETCH_CYCLES

    # Only groups that fit in the registers together share a wait. Each slice adds a cycle, as it is added up.
    resident = max(1, _REGISTERS // (items * (_BASE_REGISTERS + _REGISTERS_PER_SUM * sums)))
    waiting = ceil_div(groups, resident) * (turns * wait_cycles + slices)
    return arithmetic + traffic + waiting
