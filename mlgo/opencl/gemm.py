"""The GEMM operator: the commands that carry out a plan."""

from collections.abc import Callable
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import pyopencl as cl

from mlgo.gemm.problem import ITEM_SIZE, Problem
from mlgo.opencl.commands import Command, ImageCopy, KernelRun, WorkSizes, enqueue
from mlgo.opencl.context import Context
from mlgo.opencl.layout import AlignedLayout, KernelJob, OperandLayout, View, power_of_two, round_up
from mlgo.opencl.plan import Plan, Variant, make_plan, variant_of

Allocator = Callable[[int], cl.Buffer]

_TILE_BYTES = 64  # enough for a column of any tile
_JOBS = 64  # that an operator keeps ready for the driver


class Packed(NamedTuple):
    """A right operand as the multiply reads it, once `commands` have run."""

    memory: cl.Buffer | cl.Image
    commands: list[Command]
    backing: cl.Buffer | None = None  # the buffer that an image views, kept alive with it


class Workspace:
    """Memory in which work-groups add up their shares of K. Each queue needs one of its own.

    It starts with counts, which are zero before and after every launch.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._buffer: cl.Buffer | None = None

    def at_least(self, size: int) -> cl.Buffer:
        if self._buffer is None or self._buffer.size < size:
            zeros = bytes(power_of_two(size))
            self._buffer = cl.Buffer(self._context.cl, cl.mem_flags.COPY_HOST_PTR, hostbuf=zeros)
        return self._buffer


class Destination(NamedTuple):
    """The output, and what the job may need on the way there."""

    out: cl.Buffer
    workspace: Workspace
    bias: cl.Buffer | None = None
    scales: cl.Buffer | None = None


class Gemm:
    def __init__(self, context: Context, plan: Plan, variant: Variant | None = None) -> None:
        """`variant` is the plan's, if the caller already has it."""
        self.plan, self.variant, self._context = plan, variant or variant_of(plan), context
        self.kernels = context.kernels(self.variant)
        self._item = ITEM_SIZE[plan.problem.dtype]
        self._lhs_bytes = plan.lhs.values * plan.problem.b * self._item
        self.rhs_bytes = plan.rhs.values * plan.rhs_batches * self._item
        self._workspace_bytes = plan.launch.workspace_bytes(plan.tiling)
        self._encode = lru_cache(_JOBS)(plan.encode)
        multiply, group = self.kernels["multiply"], plan.launch.group
        self._scratch = (cl.LocalMemory(plan.local_bytes),) if multiply.takes_scratch else ()
        self.sizes: dict[str, WorkSizes] = {
            "pack_lhs": _pack_sizes(plan.lhs, *plan.lhs.packers[::-1], plan.problem.b),
            "pack_rhs": _pack_sizes(plan.rhs, *plan.rhs.packers, plan.rhs_batches),
            "multiply": (plan.grid, group),
        }

    def pack_rhs(self, rhs: cl.Buffer, job: KernelJob, allocate: Allocator) -> Packed:
        """The packed right operand. A native one is its own packing, which takes no command."""
        layout = self.plan.rhs
        if not layout.packed:
            return Packed(rhs, [])
        packed = allocate(self.rhs_bytes)
        pack = self._pack("pack_rhs", rhs, packed, job)
        if not layout.image:
            return Packed(packed, [pack])

        size = layout.pitch // 4, layout.rows * self.plan.rhs_batches
        viewed = packed if self.plan.device.image_pitch else None
        image = self._context.image(self._pixel(), size, viewed, layout.pitch * self._item)
        return Packed(image, [pack] if viewed else [pack, ImageCopy(packed, image, size)], viewed)

    def multiply(
        self, lhs: cl.Buffer, rhs: Packed, target: Destination, job: KernelJob, allocate: Allocator
    ) -> list[Command]:
        """The commands that run on every call."""
        commands: list[Command] = []
        if not (layout := self.plan.lhs).in_place(job.lhs):
            matrix, lhs = lhs, allocate(self._lhs_bytes)
            commands.append(self._pack("pack_lhs", matrix, lhs, job))
            if isinstance(layout, AlignedLayout):  # whose multiply reads any operand through a view
                job = job._replace(lhs=View.dense(self.plan.problem.b, layout.extent, layout.pitch))
        workspace = target.workspace.at_least(self._workspace_bytes) if self._workspace_bytes else None
        buffers = lhs, rhs.memory, target.out, target.bias, target.scales, workspace
        constants = self._encode(job), *self._scratch
        commands.append(KernelRun(self.kernels["multiply"], self.sizes["multiply"], buffers, constants))
        return commands

    def _pack(self, name: str, matrix: cl.Buffer, packed: cl.Buffer, job: KernelJob) -> KernelRun:
        return KernelRun(self.kernels[name], self.sizes[name], (matrix, packed), (self._encode(job),))

    def _pixel(self) -> cl.ImageFormat:
        channel = cl.channel_type.FLOAT if self._item == 4 else cl.channel_type.HALF_FLOAT
        return cl.ImageFormat(cl.channel_order.RGBA, channel)


def rehearse(context: Context, queue: cl.CommandQueue, operator: Gemm) -> None:
    """Run an operator once on a tile of zeros, since some drivers compile at a kernel's first launch."""
    plan = operator.plan
    if (key := (operator.variant, plan.launch)) in context.rehearsed:
        return
    problem = Problem(plan.config.m0, 1, 1, dtype=plan.problem.dtype)
    gemm = Gemm(context, make_plan(plan.device, problem, plan.config, plan.launch))

    places = count()

    def zeros(size: int = _TILE_BYTES) -> cl.Buffer:
        return context.zeros(size, next(places))

    packed = gemm.pack_rhs(zeros(), KernelJob(), zeros)
    target = Destination(zeros(), Workspace(context))
    commands = packed.commands + gemm.multiply(zeros(), packed, target, KernelJob(), zeros)
    enqueue(queue, commands)[-1].wait()
    context.rehearsed.add(key)


def _pack_sizes(layout: OperandLayout, *items: int) -> WorkSizes:
    return tuple(map(round_up, items, layout.pack_group)), layout.pack_group
