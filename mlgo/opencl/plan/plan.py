"""Everything about running one config on one problem that can be worked out without a driver."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from mlgo.gemm.config import Config, clamp, config_obstacle
from mlgo.gemm.ip import Reader
from mlgo.gemm.problem import ITEM_SIZE, Problem
from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.families import derive
from mlgo.opencl.plan.families.direct import AclLaunch
from mlgo.opencl.plan.launch import Launch, Tiling
from mlgo.opencl.plan.layout import OperandLayout, lhs_layout, rhs_layout

JOB = struct.Struct("15i")  # `Job` in kernels/types.cl
_MAX_VALUES = 2**31 - 2**24  # in a buffer: the kernels index with an int, and look a little past the edge


class Unrunnable(Exception):  # noqa: N818
    """This device cannot run this config on this problem. The message says why."""


class Quantization(NamedTuple):
    """A requantised output is ((product * multiplier + half) >> shift) + out_zero."""

    lhs_zero: int = 0
    rhs_zero: int = 0
    out_zero: int = 0
    multiplier: int = 0
    shift: int = 0


@dataclass(frozen=True, slots=True)
class Plan:
    device: Device
    problem: Problem
    config: Config  # clamped to the problem
    tiling: Tiling
    launch: Launch
    lhs: OperandLayout
    rhs: OperandLayout
    shared_rhs: bool = False  # one right operand serves every batch
    requantize: bool = False

    @property
    def local_bytes(self) -> int:
        return self.launch.local_bytes(self.tiling)

    @property
    def rhs_batches(self) -> int:
        return 1 if self.shared_rhs else self.problem.b

    @property
    def grid(self) -> tuple[int, ...]:
        return self.launch.grid(self.tiling)

    def job(self, quantization: Quantization) -> bytes:
        sides: list[int] = []
        for layout, shared in ((self.lhs, False), (self.rhs, self.shared_rhs)):
            batch = layout.rows if layout.packed else layout.values
            sides += layout.blocks, layout.pitch if layout.packed else 0, 0 if shared else batch
        return JOB.pack(*self.problem.shape, *sides, *quantization)


def make_plan(
    device: Device,
    problem: Problem,
    config: Config,
    launch: Launch | None = None,
    *,
    reader: Reader = "mlgo",
    shared_rhs: bool = False,
    requantize: bool = False,
) -> Plan:
    """Raises `Unrunnable`. Without `launch`, it is derived, or is ACL's own if ACL is the `reader`."""
    if reason := config_obstacle(config, problem.dtype):
        raise Unrunnable(reason)
    config = clamp(config, problem)
    tiling = Tiling.of(device, problem, config)
    launch = launch or (AclLaunch.default(tiling) if reader == "acl" else derive(device, tiling))
    layouts = lhs_layout(problem, config), rhs_layout(device, problem, config)
    plan = Plan(device, problem, config, tiling, launch, *layouts, shared_rhs, requantize)
    if reason := _obstacle(plan):
        raise Unrunnable(reason)
    return plan


def buffer_obstacle(device: Device, values: int, item_size: int) -> str | None:
    if values > _MAX_VALUES:
        return f"a matrix of {values:,} values is past the kernels' limit of {_MAX_VALUES:,}"
    if values * item_size > device.max_buffer_bytes:
        size, limit = values * item_size >> 20, device.max_buffer_bytes >> 20
        return f"a matrix of {size:,} MiB is past the device's largest buffer, {limit:,} MiB"
    return None


def output_item_size(dtype: str) -> int:
    return 2 if dtype == "f16" else 4


def _obstacle(plan: Plan) -> str | None:
    device, problem = plan.device, plan.problem
    if plan.rhs.image:
        size = plan.rhs.pitch // 4, plan.rhs.rows * plan.rhs_batches
        if device.max_image is None:
            return "the device has no images"
        if size[0] > device.max_image[0] or size[1] > device.max_image[1]:
            return "an image of {}×{} pixels is past the device's {}×{}".format(*size, *device.max_image)
    if not plan.launch.group_is_optional and plan.launch.group_size > device.max_group:
        return f"the device's work-groups hold at most {device.max_group} items"
    if plan.local_bytes > device.local_bytes:
        return (
            f"it needs {plan.local_bytes:,} bytes of local memory, and the device has {device.local_bytes:,}"
        )
    operand = max(plan.lhs.values * problem.b, plan.rhs.values * plan.rhs_batches)
    return buffer_obstacle(device, operand, ITEM_SIZE[problem.dtype]) or buffer_obstacle(
        device, problem.m * problem.n * problem.b, output_item_size(problem.dtype)
    )
