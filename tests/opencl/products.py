"""Runs any config under any launch, and checks it against a float64 product.

Run as a script, it checks the cases of the families named, or of all: that is how Oclgrind gets them.
"""

import os
import sys
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pyopencl as cl
import pytest

from mlgo import Problem
from mlgo.gemm.config import from_label
from mlgo.opencl.commands import enqueue
from mlgo.opencl.context import Context
from mlgo.opencl.discovery import all_devices, find_device
from mlgo.opencl.families import FAMILIES, parse_launch
from mlgo.opencl.families.matrix import matrix_config
from mlgo.opencl.gemm import Destination, Gemm, Workspace
from mlgo.opencl.layout import SUMS, KernelJob, Quantization
from mlgo.opencl.plan import make_plan

TYPES = {"f32": np.float32, "f16": np.float16, "qasymm8": np.uint8}
ZERO_POINTS = Quantization(3, 200)


@cache
def context(device=None):
    """By default on the best device, or on the first of the platform that MLGO_TEST_PLATFORM names."""
    if device is None and (name := os.environ.get("MLGO_TEST_PLATFORM")):
        return Context.on(next(found for found in all_devices() if name in found.platform.name))
    return Context.on(find_device(device))


def upload(context, array):
    return cl.Buffer(context.cl, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.ascontiguousarray(array))


def operands(problem, shared_rhs=False):
    (m, n, k, b), rng = problem.shape, np.random.default_rng(problem.shape)
    draw = partial(rng.integers, 0, 256) if problem.dtype == "qasymm8" else rng.standard_normal
    return (draw(shape).astype(TYPES[problem.dtype]) for shape in ((b, m, k), (1 if shared_rhs else b, k, n)))


def multiply(context, plan, a, b, quantization=ZERO_POINTS):
    gemm, allocate = Gemm(context, plan), partial(cl.Buffer, context.cl, cl.mem_flags.READ_WRITE)
    raw_sums = a.dtype == np.uint8 and quantization.result == SUMS
    product = np.full((*a.shape[:2], b.shape[2]), 77, np.int32 if raw_sums else a.dtype)
    lhs, rhs, out = (upload(context, array) for array in (a, b, product))
    job = KernelJob(quantization=quantization)
    packed = gemm.pack_rhs(rhs, job, allocate)
    enqueue(
        context.queue,
        packed.commands + gemm.multiply(lhs, packed, Destination(out, Workspace(context)), job, allocate),
    )
    cl.enqueue_copy(context.queue, product, out)
    return product


def as_gpu(device):
    """With the plain twins of whatever instructions it lacks."""
    twins = {"dot": device.dot or "PLAIN", "matrix": device.matrix or "PLAIN"}
    return replace(device, kind="discrete GPU", real_local=True, **twins)


def require_matrix_family():
    if "PoCL" in context().device.driver:
        pytest.skip(
            "PoCL takes minutes over the barriers of the matrix units' twin: Intel's runtime runs this"
        )


def require_warp_groups():
    if not context().device_for("f16").warp_groups:
        pytest.skip("this device has no warp groups: an H100 or H200 runs this")


def check(label, problem, launch=None, *, like_gpu=False, shared_rhs=False, on=None):
    """`like_gpu` compiles the kernels as for a GPU with a dot product and matrix units, and
    derives a GPU's launch."""
    on = on or context()
    device = on.device_for(problem.dtype)
    if like_gpu:
        device = as_gpu(device)
    launch = launch and parse_launch(launch)
    plan = make_plan(device, problem, from_label(label), launch, shared_rhs=shared_rhs)
    a, b = operands(problem, shared_rhs)
    product = multiply(on, plan, a, b)
    if problem.dtype == "qasymm8":
        np.testing.assert_array_equal(product, (a - 3.0) @ (b - 200.0))
        return plan
    exact, size = a.astype(float) @ b.astype(float), np.abs(a).astype(float) @ np.abs(b).astype(float)
    # A k-term sum in float, in any order, and a last rounding to half, whose least step is 2^-24.
    bound = problem.k * 2.0**-23 * size
    if problem.dtype == "f16":
        bound += 2.0**-11 * (np.abs(exact) + bound) + 2.0**-25
    np.testing.assert_array_less(np.abs(product - exact), bound + 1e-30)
    return plan


LABELS = [
    "native[3 4 4]",
    "native[4 3 2]",
    "reshaped-only-rhs[4 4 4 2 1 1 0]",
    "reshaped-only-rhs[5 8 2 3 0 0 0]",
    "reshaped[4 4 4 2 3 1 1 0 0]",
    "reshaped[3 2 8 2 0 1 0 1 0]",
    "reshaped-only-rhs[2 4 4 2 1 0 1]",
]
CPU_LAUNCH = "plain 1 8 1 0"  # the one that is compiled as for a CPU
LAUNCHES = [
    CPU_LAUNCH,
    "plain 4 4 2 0",
    "split 2 2 4 0",
    "split 3 1 5 0",
    "staged 4 2 1 8",
    "staged 2 2 2 8",
]
# Each config meets a plain, a split and a staged launch.
CASES = [(label, launch) for number, label in enumerate(LABELS) for launch in LAUNCHES[number % 2 :: 2]]

CASES.append(("reshaped-only-rhs[1 2 2 1 0 0 0]", "split 2 2 4 0"))  # more slices than sums

# m0, n0 and a launch: lone and split warps, and each depth.
MATRIX_CASES = [
    (1, 2, "matrix 32 1 1 1"),
    (2, 4, "matrix 32 2 2 2"),
    (3, 2, "matrix 64 1 2 1"),
    (1, 2, "matrix 32 3 1 2"),
]


def check_cases(families):
    for number, (label, launch) in enumerate(CASES):
        dtype = list(TYPES)[(number + number // 3) % (2 if label.endswith("1]") else 3)]
        for m, n, k, b in ((1, 1, 1, 1), (7, 11, 19, 2), (5, 8, 32, 1)) * (launch.split()[0] in families):
            problem = Problem(m, n, k, b=b, dtype=dtype)
            check(label, problem, launch, like_gpu=launch != CPU_LAUNCH)
    if "deep" in families:
        check("native[4 1 4]", Problem(7, 11, 19, b=2, dtype="qasymm8"), "deep 32 1 1 0", like_gpu=True)
    for number, (m0, n0, launch) in enumerate(MATRIX_CASES * 2):
        dtype = list(TYPES)[number % 3]
        for m, n, k, b in ((9, 19, 35, 1), (3, 5, 176, 2)) * (launch.split()[0] in families):
            problem = Problem(m, n, k, b=b, dtype=dtype)
            check(str(matrix_config(dtype, m0, n0)), problem, launch, like_gpu=True)


if __name__ == "__main__":
    check_cases(sys.argv[1:] or [family.family for family in FAMILIES])
    print("checked")
