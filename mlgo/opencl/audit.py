"""The check of a warp-group build against numpy, before `matmul` first uses it.

NVIDIA's assembler has given wrong products for some tiles, with no warning. The timer's whole numbers
would not show all such faults, since in f32 they have no low parts.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from mlgo.errors import warn
from mlgo.gemm.problem import Problem
from mlgo.opencl.commands import INPUT_TYPES, OUTPUT_TYPES, enqueue
from mlgo.opencl.context import Context
from mlgo.opencl.families.launch import GROUP_ROWS
from mlgo.opencl.families.warp_group import WarpGroupLaunch
from mlgo.opencl.gemm import Destination, Gemm, Workspace
from mlgo.opencl.layout import KernelJob, Quantization
from mlgo.opencl.plan import Plan, make_plan, variant_of

_ZERO_POINTS = Quantization(lhs_zero=119, rhs_zero=131)
# Of the largest value. In f32 that is ten times the usual error, and a tenth of that of one lost low part.
_TOLERANCES = {"f32": 3e-6, "f16": 2.0**-10, "qasymm8": 0}


def is_sound(context: Context, plan: Plan) -> bool:
    """Whether the plan's build may be used. Those of the other families always may."""
    if not isinstance(launch := plan.launch, WarpGroupLaunch):
        return True
    if (variant := variant_of(plan)) not in context.audited:
        try:
            fault = next(filter(None, (_fault(context, trial) for trial in _trials(plan, launch))), None)
        except cl.Error as error:
            fault = str(error).splitlines()[0]
        context.audited[variant] = fault is None
        if fault:
            warn(f"this driver's build of {plan.config} is faulty ({fault}): a slower kernel runs instead")
    return context.audited[variant]


def _trials(plan: Plan, launch: WarpGroupLaunch) -> list[Plan]:
    """One in which work-groups walk down tiles and lap the ring, and a ragged one in which they split K."""
    tiling, small_device = plan.tiling, replace(plan.device, compute_units=2)
    m, n = 2 * tiling.m0 * GROUP_ROWS + 5, tiling.n0 + 8
    k = (launch.depth + 3) * tiling.step * tiling.fold
    whole, ragged = (Problem(m, n + odd, k + odd, dtype=plan.problem.dtype) for odd in (0, 1))
    return [
        make_plan(small_device, whole, plan.config, replace(launch, splits=1)),
        make_plan(small_device, ragged, plan.config, replace(launch, splits=3)),
    ]


def _fault(context: Context, plan: Plan) -> str | None:
    (m, n, k, _), dtype, rng = plan.problem.shape, plan.problem.dtype, np.random.default_rng(0)
    low, high, zeros = (0, 256, _ZERO_POINTS[:2]) if dtype == "qasymm8" else (-1, 1, (0, 0))
    a, b = (rng.uniform(low, high, shape).astype(INPUT_TYPES[dtype]) for shape in ((m, k), (k, n)))
    expected = (a.astype(float) - zeros[0]) @ (b.astype(float) - zeros[1])
    error = np.abs(_product(context, plan, a, b) - expected).max() / np.abs(expected).max()
    return None if error <= _TOLERANCES[dtype] else f"a product is off by {error:.1e} of its size"


def _product(context: Context, plan: Plan, a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """On a queue of its own, since the caller's may be waiting for something."""
    queue, gemm = context.new_queue(profiling=False), Gemm(context, plan)
    product = np.zeros((len(a), b.shape[1]), OUTPUT_TYPES[plan.problem.dtype])
    lhs, rhs, out = (cl.Buffer(context.cl, cl.mem_flags.COPY_HOST_PTR, hostbuf=x) for x in (a, b, product))
    job, target = KernelJob(quantization=_ZERO_POINTS), Destination(out, Workspace(context))
    allocate = partial(cl.Buffer, context.cl, cl.mem_flags.READ_WRITE)
    packed = gemm.pack_rhs(rhs, job, allocate)
    enqueue(queue, packed.commands + gemm.multiply(lhs, packed, target, job, allocate))
    cl.enqueue_copy(queue, product, out)
    return product
