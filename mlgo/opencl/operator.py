"""The GEMM operator: enqueues the kernels of a plan."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from mlgo.gemm.problem import ITEM_SIZE
from mlgo.opencl.context import Context
from mlgo.opencl.layout import Layout, ceil_div, round_up
from mlgo.opencl.plan import Plan, Quantization
from mlgo.opencl.variant import variant_of

INPUT_TYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype("float32"),
    "f16": np.dtype("float16"),
    "qasymm8": np.dtype("uint8"),
}
OUTPUT_TYPES = INPUT_TYPES | {"qasymm8": np.dtype("int32")}


Allocator = Callable[[int], cl.Buffer]

# Fixed, because PoCL compiles a kernel again for each work-group size that it meets.
_PACK_GROUP = (16, 4, 1)


@dataclass(frozen=True, slots=True)
class Packed:
    """A right operand as the multiply reads it."""

    memory: cl.Buffer | cl.Image
    events: list[cl.Event]  # of the packing
    backing: cl.Buffer | None = None  # the buffer that an image views, kept alive with it


class Gemm:
    def __init__(self, context: Context, plan: Plan) -> None:
        self.plan, self._context = plan, context
        self.kernels = context.kernels(variant_of(plan))
        self._multiply = self.kernels["multiply"]
        self._item = ITEM_SIZE[plan.problem.dtype]
        self._job = plan.job(Quantization())
        self._scratch: Any = cl.LocalMemory(plan.local_bytes)
        group = plan.launch.group
        if plan.launch.style == "acl" and group:
            info = cl.kernel_work_group_info.WORK_GROUP_SIZE
            limit: Any = self._multiply.get_work_group_info(info, context.cl_device)
            group = group if math.prod(group) <= limit else None  # as ACL does: the driver chooses
        # The global and local size of each kernel.
        self.sizes: dict[str, tuple[tuple[int, ...], tuple[int, ...] | None]] = {
            "pack_lhs": (_pack_grid(*_lines(plan.lhs)[::-1], plan.problem.b), _PACK_GROUP),
            "pack_rhs": (_pack_grid(*_lines(plan.rhs), plan.rhs_batches), _PACK_GROUP),
            "multiply": (plan.grid, group),
        }

    def pack_rhs(self, queue: cl.CommandQueue, rhs: cl.Buffer, allocate: Allocator) -> Packed:
        layout, batches = self.plan.rhs, self.plan.rhs_batches
        if not layout.packed:
            return Packed(rhs, [])
        packed = allocate(layout.values * batches * self._item)
        events = [self._pack(queue, "pack_rhs", rhs, packed, None)]
        if not layout.image:
            return Packed(packed, events)

        size, viewed = (layout.pitch // 4, layout.rows * batches), self.plan.device.image_pitch is not None
        image = self._context.image(
            self._pixel(), size, packed if viewed else None, layout.pitch * self._item
        )
        if not viewed:
            copy = cl.enqueue_copy(queue, image, packed, offset=0, origin=(0, 0), region=size)  # type: ignore[call-overload]
            events.append(copy)
        return Packed(image, events, packed if viewed else None)

    def run(
        self,
        queue: cl.CommandQueue,
        lhs: cl.Buffer,
        rhs: Packed,
        out: cl.Buffer,
        allocate: Allocator,
        quantization: Quantization | None = None,
        wait_for: list[cl.Event] | None = None,
    ) -> list[cl.Event]:
        """Enqueue all that runs on every call. `queue` must run its commands in order."""
        events, layout = [], self.plan.lhs
        if layout.packed:
            matrix, lhs = lhs, allocate(layout.values * self.plan.problem.b * self._item)
            events.append(self._pack(queue, "pack_lhs", matrix, lhs, wait_for))
        job = self.plan.job(quantization) if quantization else self._job
        with self._context.lock:
            self._multiply.set_args(lhs, rhs.memory, out, job, self._scratch)
            events.append(
                cl.enqueue_nd_range_kernel(queue, self._multiply, *self.sizes["multiply"], None, wait_for)
            )
        return events

    def _pack(
        self,
        queue: cl.CommandQueue,
        name: str,
        matrix: cl.Buffer,
        packed: cl.Buffer,
        wait_for: list[cl.Event] | None,
    ) -> cl.Event:
        with self._context.lock:
            self.kernels[name].set_args(matrix, packed, self._job)
            return cl.enqueue_nd_range_kernel(queue, self.kernels[name], *self.sizes[name], None, wait_for)

    def _pixel(self) -> cl.ImageFormat:
        if self.plan.lanes.size == 2:
            return cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT16)
        channel = cl.channel_type.FLOAT if self._item == 4 else cl.channel_type.HALF_FLOAT
        return cl.ImageFormat(cl.channel_order.RGBA, channel)


def _lines(layout: Layout) -> tuple[int, int]:
    """How many lines a packed operand has along i and along K."""
    steps = ceil_div(layout.k, layout.k0)
    return (layout.tiles * layout.size, steps) if layout.k_fast else (layout.tiles, steps * layout.k0)


def _pack_grid(*lines: int) -> tuple[int, ...]:
    return tuple(map(round_up, lines, _PACK_GROUP))
