"""The GEMM operator: enqueues the kernels of a plan."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from mlgo.gemm.problem import ITEM_SIZE
from mlgo.opencl.driver.context import Context
from mlgo.opencl.driver.kernel import WorkSizes
from mlgo.opencl.plan.layout import OperandLayout, ceil_div, round_up
from mlgo.opencl.plan.plan import Plan, Quantization
from mlgo.opencl.plan.variant import variant_of

INPUT_TYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype("float32"),
    "f16": np.dtype("float16"),
    "qasymm8": np.dtype("uint8"),
}
OUTPUT_TYPES = INPUT_TYPES | {"qasymm8": np.dtype("int32")}

Allocator = Callable[[int], cl.Buffer]
ClEvents = list[cl.Event]

# Fixed, because PoCL compiles a kernel again for each work-group size that it meets.
_PACK_GROUP = (16, 4, 1)


class Packed(NamedTuple):
    """A right operand as the multiply reads it."""

    memory: cl.Buffer | cl.Image
    events: ClEvents  # of the packing
    backing: cl.Buffer | None = None  # the buffer that an image views, kept alive with it


class Gemm:
    """Queues must run their commands in order."""

    def __init__(self, context: Context, plan: Plan) -> None:
        self.plan, self._context = plan, context
        self.kernels = context.kernels(variant_of(plan))
        self._item = ITEM_SIZE[plan.problem.dtype]
        self._lhs_bytes = plan.lhs.values * plan.problem.b * self._item
        self._rhs_bytes = plan.rhs.values * plan.rhs_batches * self._item
        self._job, self._scratch = plan.job(Quantization()), cl.LocalMemory(plan.local_bytes)
        group = plan.launch.group
        if plan.launch.group_is_optional and plan.launch.group_size > self.kernels["multiply"].max_group:
            group = None
        self.sizes: dict[str, WorkSizes] = {
            "pack_lhs": _pack_sizes(*_lines(plan.lhs)[::-1], plan.problem.b),
            "pack_rhs": _pack_sizes(*_lines(plan.rhs), plan.rhs_batches),
            "multiply": (plan.grid, group),
        }

    def pack_rhs(
        self, queue: cl.CommandQueue, rhs: cl.Buffer, allocate: Allocator, wait_for: ClEvents | None = None
    ) -> Packed:
        """A native operand is its own packing. Then nothing is enqueued, and nothing is waited for."""
        layout = self.plan.rhs
        if not layout.packed:
            return Packed(rhs, [])
        packed = allocate(self._rhs_bytes)
        events = [self._pack("pack_rhs", queue, rhs, packed, wait_for)]
        if not layout.image:
            return Packed(packed, events)

        size = layout.pitch // 4, layout.rows * self.plan.rhs_batches
        viewed = packed if self.plan.device.image_pitch else None
        image = self._context.image(self._pixel(), size, viewed, layout.pitch * self._item)
        if viewed is None:
            copy = cl.enqueue_copy(queue, image, packed, offset=0, origin=(0, 0), region=size)  # type: ignore[call-overload]
            events.append(copy)
        return Packed(image, events, viewed)

    def run(
        self,
        queue: cl.CommandQueue,
        lhs: cl.Buffer,
        rhs: Packed,
        out: cl.Buffer,
        allocate: Allocator,
        quantization: Quantization | None = None,
        wait_for: ClEvents | None = None,
    ) -> ClEvents:
        """Enqueue all that runs on every call."""
        events = []
        if self.plan.lhs.packed:
            matrix, lhs = lhs, allocate(self._lhs_bytes)
            events.append(self._pack("pack_lhs", queue, matrix, lhs, wait_for))
        constants = self.plan.job(quantization) if quantization else self._job, self._scratch
        multiply, sizes = self.kernels["multiply"], self.sizes["multiply"]
        events.append(multiply.enqueue(queue, sizes, (lhs, rhs.memory, out), constants, wait_for))
        return events

    def _pack(
        self,
        name: str,
        queue: cl.CommandQueue,
        matrix: cl.Buffer,
        packed: cl.Buffer,
        wait_for: ClEvents | None,
    ) -> cl.Event:
        return self.kernels[name].enqueue(queue, self.sizes[name], (matrix, packed), (self._job,), wait_for)

    def _pixel(self) -> cl.ImageFormat:
        if self.plan.tiling.lanes.size == 2:
            return cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT16)
        channel = cl.channel_type.FLOAT if self._item == 4 else cl.channel_type.HALF_FLOAT
        return cl.ImageFormat(cl.channel_order.RGBA, channel)


def _lines(layout: OperandLayout) -> tuple[int, int]:
    """How many lines a packed operand has along i and along K."""
    steps = ceil_div(layout.k, layout.k0)
    return (layout.tiles * layout.size, steps) if layout.k_fast else (layout.tiles, steps * layout.k0)


def _pack_sizes(*lines: int) -> WorkSizes:
    return tuple(map(round_up, lines, _PACK_GROUP)), _PACK_GROUP
