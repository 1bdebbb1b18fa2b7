"""A variant is one build of the kernels. It knows no M, N, K, B, v0 or h0, so it serves every shape."""

import math
import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from mlgo.gemm.ip import Reader, device_ip
from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.lanes import HALF_RUN
from mlgo.opencl.plan.launch import Macros
from mlgo.opencl.plan.layout import OperandLayout
from mlgo.opencl.plan.plan import Plan
from mlgo.timings.setup import Setup

# Part of every setup. Raise it with any change to the kernels or the launch rule that can move a time:
# tests/opencl/test_version.py fails until that is decided.
KERNEL_VERSION = "2"

_COMMON_SOURCES = ("types", "job", "output")


class Variant(NamedTuple):
    sources: tuple[str, ...]  # files in kernels/
    macros: tuple[tuple[str, int | str], ...]


def setup_of(device: Device, reader: Reader = "mlgo") -> Setup:
    # A CPU device can be given fewer threads, and its timings then differ.
    driver = device.driver + (f", {device.compute_units} threads" if device.kind == "CPU" else "")
    launch = "acl" if reader == "acl" else "derived"
    return Setup("mlgo", KERNEL_VERSION, launch, device.name, driver, device_ip(device.name))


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
    if launch.on_matrix_units:
        macros |= {f"MATRIX_{plan.device.matrix}": True, "OUT_UNIT": 4}
    else:
        macros |= _work_item_macros(plan)
    workaround = () if plan.device.wide_calls else ("wide",)
    return Variant((*workaround, *_COMMON_SOURCES, *launch.sources), tuple(macros.items()))


def _work_item_macros(plan: Plan) -> Macros:
    """For operand.cl and tile.cl, in which a work-item has a tile of its own."""
    lanes = plan.tiling.lanes
    macros: Macros = {
        "FOLD": lanes.fold,
        "HALF_MATH": lanes.size == 2,
        "HALF_RUN": HALF_RUN,
        "OUT_UNIT": math.gcd(plan.config.n0, 16 if plan.device.kind == "CPU" else 4),
    }
    if lanes.fold > 1:
        macros[f"DOT_{plan.device.dot}"] = True
    for side, layout in (("LHS", plan.lhs), ("RHS", plan.rhs)):
        macros |= {f"{side}_{name}": value for name, value in _side(plan, layout, side == "LHS").items()}
    return macros


def _side(plan: Plan, layout: OperandLayout, left: bool) -> Macros:
    lanes = plan.tiling.lanes
    if layout.image:
        unit = 4
    elif plan.device.kind == "CPU":  # whose multiply-add takes a scalar on the left and a row on the right
        unit = 1 if left else math.gcd(layout.line // lanes.fold, 16)
    else:
        unit = lanes.chunk(layout.line // lanes.fold)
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
        "CHUNK": lanes.chunk(layout.size),
    }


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
