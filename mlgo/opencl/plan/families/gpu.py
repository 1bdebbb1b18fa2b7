"""What the families know of a GPU: which groups fit, and roughly what they cost.

The constants are round figures for a desktop GPU, chosen on an NVIDIA H200 with scripts/bench_gemm.py.
"""

from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.launch import Launch, Tiling
from mlgo.opencl.plan.layout import ceil_div

_LARGEST_GROUP = 256  # a larger one leaves too few registers for a tile
_LARGEST_MOBILE_GROUP = 64  # a GPU without local memory has few registers to a core too

_OPERATIONS_PER_CYCLE = 128  # of one compute unit
_SETUP_OPERATIONS = 30  # for a work-item to find its tile and store it
_REDUCE_OPERATIONS, _REDUCE_OPERATIONS_PER_SUM = 20, 10  # to add up slices of K through local memory
_FETCH_CYCLES = 0.03  # for each value that a group brings in from global memory
_REGISTERS = 65536  # of one compute unit
_BASE_REGISTERS, _REGISTERS_PER_SUM = 40, 2  # of one work-item: addresses; then a sum and its operands


def largest_group(device: Device) -> int:
    return min(device.max_group, _LARGEST_GROUP if device.real_local else _LARGEST_MOBILE_GROUP)


def fits(launch: Launch, device: Device, tiling: Tiling) -> bool:
    return launch.group_size <= largest_group(device) and launch.local_bytes(tiling) < device.local_bytes


def cycles(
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
    x, y, slices = launch.group or (1, 1, 1)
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
