"""Everything about running one config on one problem that can be worked out without a driver."""

import math
import re
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from mlgo.gemm.config import Config, clamp, config_obstacle
from mlgo.gemm.ip import device_ip
from mlgo.gemm.problem import ITEM_SIZE, Problem
from mlgo.opencl.device import Device
from mlgo.opencl.families import derive, settle, team_of, warp_group
from mlgo.opencl.families.launch import Launch, Macros, Team, Tiling
from mlgo.opencl.layout import (
    JOB,
    AlignedLayout,
    FragmentLayout,
    KernelJob,
    OperandLayout,
    SwizzledLayout,
    View,
    chunk,
    lhs_layout,
    output_item_size,
    rhs_layout,
)
from mlgo.store.setup import OUR_KERNELS, Setup

MAX_VALUES = 2**31 - 2**24  # in a buffer: the kernels index with an int, and look a little past the edge

# Part of every setup. Raise it with any change to the kernels or the launch rule that can move a time:
# tests/opencl/test_version.py fails until that is decided.
KERNEL_VERSION = "4"

_COMMON_SOURCES = ("types", "job", "output")


class Unrunnable(Exception):  # noqa: N818
    """This device cannot run this config on this problem. The message says why."""


@dataclass(frozen=True)  # with slots, it would take ten times as long to pickle
class Plan:
    device: Device
    problem: Problem
    config: Config  # clamped to the problem
    tiling: Tiling
    launch: Launch
    lhs: OperandLayout
    rhs: OperandLayout
    shared_rhs: bool = False  # one right operand serves every batch

    @property
    def local_bytes(self) -> int:
        return self.launch.local_bytes(self.tiling)

    @property
    def rhs_batches(self) -> int:
        return 1 if self.shared_rhs else self.problem.b

    @property
    def grid(self) -> tuple[int, ...]:
        return self.launch.grid(self.device, self.tiling)

    def encode(self, job: KernelJob) -> bytes:
        (m, n, k, b), lhs, rhs = self.problem.shape, self.lhs, self.rhs
        return JOB.pack(
            *(m, n, k, b),
            *(job.lhs or View.dense(b, m, k)),
            *(lhs.blocks, lhs.pitch if lhs.packed else 0, lhs.rows),
            *(job.rhs or View.dense(b, k, n, shared=self.shared_rhs)),
            *(rhs.blocks, rhs.pitch if rhs.packed else 0, 0 if self.shared_rhs else rhs.rows),
            *(job.out or View.dense(b, m, n)),
            *job.epilogue,
            *job.quantization,
        )


class Variant(NamedTuple):
    """One build of the kernels. It knows no M, N, K, B, v0 or h0, so it serves every shape."""

    sources: tuple[str, ...]  # files in kernels/
    macros: tuple[tuple[str, int | str], ...]


def make_plan(
    device: Device,
    problem: Problem,
    config: Config,
    launch: Launch | None = None,
    *,
    shared_rhs: bool = False,
) -> Plan:
    """Plan a config on a problem, or raise `Unrunnable`. With no `launch`, one is derived."""
    if reason := config_obstacle(config, problem.dtype):
        raise Unrunnable(reason)
    if not (launch and launch.team is Team.WARP_GROUP and config in warp_group.all_configs(problem.dtype)):
        config = settle(device, problem, config)
    team = launch.team if launch else team_of(device, problem, config)
    if team is Team.WARP_GROUP and config not in warp_group.all_configs(problem.dtype):
        raise Unrunnable("it is not a tile of warp groups")
    config = fit(config, problem) if team is Team.WORK_ITEM else config
    tiling, layouts = Tiling.of(device, problem, config, team), _layouts(device, problem, config, team)
    plan = Plan(device, problem, config, tiling, launch or derive(device, tiling), *layouts, shared_rhs)
    if not (reason := _obstacle(plan)):
        return plan
    if team is Team.WARP_GROUP and not launch:  # the weights of a warp may fit where these do not
        return without_warp_groups(plan)
    raise Unrunnable(reason)


def without_warp_groups(plan: Plan) -> Plan:
    device = replace(plan.device, warp_groups=False)
    return make_plan(device, plan.problem, plan.config, shared_rhs=plan.shared_rhs)


def fit(config: Config, problem: Problem) -> Config:
    """The config as ACL clamps it, but with m0 cut down for a single row alone: each height is a build."""
    clamped = clamp(config, problem)
    stands = problem.m == 1 or clamped.m0 == config.m0
    return clamped if stands else replace(clamped, m0=config.m0)


def buffer_obstacle(device: Device, values: int, item_size: int) -> str | None:
    if values > MAX_VALUES:
        return f"a matrix of {values:,} values is past the kernels' limit of {MAX_VALUES:,}"
    if values * item_size > device.max_buffer_bytes:
        size, limit = values * item_size >> 20, device.max_buffer_bytes >> 20
        return f"a matrix of {size:,} MiB is past the device's largest buffer, {limit:,} MiB"
    return None


def setup_of(device: Device) -> Setup:
    # A CPU device can be given fewer threads, and its timings then differ.
    driver = device.driver + (f", {device.compute_units} threads" if device.kind == "CPU" else "")
    return Setup(OUR_KERNELS, KERNEL_VERSION, "derived", device.name, driver, device_ip(device.name))


def variant_of(plan: Plan) -> Variant:
    config, launch = plan.config, plan.launch
    macros: Macros = {
        plan.problem.dtype.upper(): True,
        "CPU": plan.device.kind == "CPU",
        "M0": config.m0,
        "N0": config.n0,
        "K0": config.k0,
        **launch.macros(plan.tiling),
    }
    if launch.team is Team.WARP:
        macros[f"MATRIX_{plan.device.matrix}"] = True
    elif launch.team is Team.WORK_ITEM:
        macros |= _work_item_macros(plan)
    workaround = () if plan.device.wide_calls else ("wide",)
    return Variant((*workaround, *_COMMON_SOURCES, *launch.sources), tuple(macros.items()))


def source(variant: Variant) -> str:
    values = ((name, value if isinstance(value, str) else int(value)) for name, value in variant.macros)
    defines = (f"#define {name} {value}" for name, value in values)
    return "\n".join((*defines, *map(kernel_file, variant.sources)))


@cache
def kernel_file(name: str) -> str:
    """The text of kernels/<name>.cl; once for each side if it speaks of `side`."""
    text = (files("mlgo.opencl") / "kernels" / f"{name}.cl").read_text()
    if "SIDE_" not in text:
        return text
    word = re.compile(r"(?<![a-z])side(?![a-z])")
    return "".join(word.sub(side, text).replace("SIDE", side.upper()) for side in ("lhs", "rhs"))


def _layouts(
    device: Device, problem: Problem, config: Config, team: Team
) -> tuple[OperandLayout, OperandLayout]:
    if team is Team.WARP_GROUP:
        return AlignedLayout.of(problem), SwizzledLayout.of(problem)
    rhs = FragmentLayout.of(problem) if team is Team.WARP else rhs_layout(device, problem, config)
    return lhs_layout(problem, config), rhs


def _obstacle(plan: Plan) -> str | None:
    device, problem = plan.device, plan.problem
    if reason := plan.launch.obstacle(device, plan.tiling):
        return reason
    if plan.rhs.image:
        size = plan.rhs.pitch // 4, plan.rhs.rows * plan.rhs_batches
        if device.max_image is None:
            return "the device has no images"
        if size[0] > device.max_image[0] or size[1] > device.max_image[1]:
            return "an image of {}×{} pixels is past the device's {}×{}".format(*size, *device.max_image)
    operand = max(plan.lhs.values * problem.b, plan.rhs.values * plan.rhs_batches)
    return buffer_obstacle(device, operand, ITEM_SIZE[problem.dtype]) or buffer_obstacle(
        device, problem.m * problem.n * problem.b, output_item_size(problem.dtype)
    )


def _work_item_macros(plan: Plan) -> Macros:
    """The macros of operand.cl and tile.cl, in which a work-item has a tile of its own."""
    macros: Macros = {
        "FOLD": plan.tiling.fold,
        "OUT_UNIT": math.gcd(plan.config.n0, 16 if plan.device.kind == "CPU" else 4),
    }
    if plan.tiling.fold > 1:
        macros[f"DOT_{plan.device.dot}"] = True
    for side, layout in (("LHS", plan.lhs), ("RHS", plan.rhs)):
        macros |= {
            f"{side}_{name}": value for name, value in _operand_macros(plan, layout, side == "LHS").items()
        }
    return macros


def _operand_macros(plan: Plan, layout: OperandLayout, left: bool) -> Macros:
    lanes = layout.line // plan.tiling.fold
    if layout.image:
        unit = 4
    elif plan.device.kind == "CPU":  # whose multiply-add takes a scalar on the left and a row on the right
        unit = 1 if left else math.gcd(lanes, 16)
    else:
        unit = chunk(lanes)
    return {
        "IS_LEFT": left,
        "EXTENT": "m" if left else "n",
        "SIZE": layout.size,
        "K_FAST": layout.k_fast,
        "PACKED": layout.packed,
        "INTERLEAVE": layout.interleave,
        "IMAGE": layout.image,
        "UNIT": unit,
        "PACK_UNIT": math.gcd(layout.line, 16),
        "CHUNK": chunk(layout.size),
    }
