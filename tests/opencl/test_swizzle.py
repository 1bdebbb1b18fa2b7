"""The warp-group family's packing, against the formula in swizzle.cl. Any device runs it."""

from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

from mlgo import Problem
from mlgo.opencl.commands import enqueue
from mlgo.opencl.families.warp_group import warp_group_config
from mlgo.opencl.gemm import Destination, Gemm, Packed, Workspace
from mlgo.opencl.layout import FLIP, KernelJob, Quantization, View
from mlgo.opencl.plan import Variant, make_plan, variant_of
from tests.opencl import products
from tests.opencl.products import TYPES


def packers(problem):
    """The operator of a warp-group plan, built without its multiply."""
    context = products.context()
    device = replace(context.device, matrix="PTX", warp_groups=True)
    plan = make_plan(device, problem, warp_group_config(problem.dtype, 64, 32))
    sources, macros = variant_of(plan)
    packing = Variant(sources[: sources.index("swizzle") + 1], macros)
    kernels = context.kernels(packing)
    kernels.setdefault("multiply", kernels["pack_lhs"])
    return Gemm(context, plan, packing)


def poisoned(size):
    return products.upload(products.context(), np.full(size, 77, np.uint8))


def read(buffer):
    cl.enqueue_copy(products.context().queue, found := np.empty(buffer.size, np.uint8), buffer)
    return found


def pack(weights, dtype, job=None):
    """The bytes of each batch."""
    (b, k, n), context = weights.shape, products.context()
    gemm = packers(Problem(2, n, k, b=b, dtype=dtype))
    packed = gemm.pack_rhs(products.upload(context, weights), job or KernelJob(), poisoned)
    enqueue(context.queue, packed.commands)
    return read(packed.memory).reshape(b, -1)


def places(k, n, item):
    """Where each value of a padded matrix lies, counted in values. For a float, that is its high part."""
    unit, parts, per_chunk = (8 if item == 2 else 4), (2 if item == 4 else 1), 16 // item
    depth, col = np.indices((-(-k // (8 * per_chunk)) * 8 * per_chunk, lines := -(-n // 32) * 32))
    step, chunk = depth // per_chunk // 8, depth // per_chunk % 8
    line = col // (4 * unit) * 4 * unit + col % unit // 2 * 8 + col // unit % 4 * 2 + col % 2
    place = (step * lines + line) // 8 * parts * 64 + line % 8 * 8 + (chunk ^ line % 8)
    return place * per_chunk + depth % per_chunk


def padded(matrix, shape):
    return np.pad(matrix, [(0, whole - part) for whole, part in zip(shape, matrix.shape, strict=True)])


SHAPES = [(16, 1, 1), (77, 45, 2), (700, 64, 1)]


@pytest.mark.parametrize(("k", "n", "b"), SHAPES)
def test_halves_follow_the_formula(k, n, b):
    _, weights = products.operands(Problem(2, n, k, b=b, dtype="f16"))
    at = places(k, n, 2)
    for packed, matrix in zip(pack(weights, "f16").view(np.float16), weights, strict=True):
        assert sorted(at.ravel()) == list(range(len(packed)))
        np.testing.assert_array_equal(packed[at], padded(matrix, at.shape))


@pytest.mark.parametrize(("k", "n", "b"), SHAPES)
@pytest.mark.parametrize("flip", [0, FLIP])
def test_bytes_follow_the_formula_and_then_their_sums(k, n, b, flip):
    _, weights = products.operands(Problem(2, n, k, b=b, dtype="qasymm8"))
    at, job = places(k, n, 1), KernelJob(quantization=Quantization(rhs_flip=flip))
    for packed, matrix in zip(pack(weights, "qasymm8", job), weights, strict=True):
        unsigned = padded(matrix ^ (flip & 255), at.shape)
        np.testing.assert_array_equal(packed[at], unsigned)
        np.testing.assert_array_equal(packed[at.size :].view(np.uint32), unsigned.sum(axis=0))


@pytest.mark.parametrize(("k", "n", "b"), SHAPES)
def test_a_float_is_a_tf32_and_an_exact_remainder(k, n, b):
    _, weights = products.operands(Problem(2, n, k, b=b))
    at = places(k, n, 4)
    for packed, matrix in zip(pack(weights, "f32").view(np.float32), weights, strict=True):
        high, low = packed[at], packed[at + 256]
        assert len(packed) == 2 * at.size
        np.testing.assert_array_equal(high.astype(float) + low, padded(matrix, at.shape))
        assert not (high.view(np.uint32) & 0x1FFF).any()
        assert (np.abs(low) <= 2.0**-11 * np.abs(high)).all()


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 2.0**116, -(2.0**127), 2.0**-114, 2.0**-149])
def test_a_float_that_cannot_be_split_stays_whole_beside_a_nan(value):
    weights = np.ones((1, 16, 2), np.float32)
    weights[0, 5, 1] = value
    (packed,), at = pack(weights, "f32").view(np.float32), places(16, 2, 4)
    np.testing.assert_array_equal(packed[[at[5, 1], at[5, 1] + 256]], np.float32([value, np.nan]))
    assert not np.isnan(packed[at[:, 0] + 256]).any()


@pytest.mark.parametrize("dtype", TYPES)
def test_only_a_left_operand_that_is_not_in_aligned_rows_is_copied(dtype):
    context, per_chunk = products.context(), 16 // np.dtype(TYPES[dtype]).itemsize
    whole, _ = products.operands(Problem(64, 1, 64, b=2, dtype=dtype))
    for k, view, part, copied in [
        (32, View(16, 2, 0, 4096, 64, 1), whole[:, :5, 16:48], False),
        (32, View(1, 2, 0, 4096, 64, 1), whole[:, :5, 1:33], True),
        (32, View(0, 2, 0, 4096, 1, 64), whole.transpose(0, 2, 1)[:, :5, :32], True),
        (19, View(0, 2, 0, 4096, 64, 1), whole[:, :5, :19], True),
    ]:
        gemm = packers(Problem(5, 1, k, b=2, dtype=dtype))
        lhs, target = products.upload(context, whole), Destination(poisoned(64), Workspace(context))
        *copies, _ = gemm.multiply(lhs, Packed(lhs, []), target, KernelJob(lhs=view), poisoned)
        assert len(copies) == copied
        for copy in copies:
            copy.enqueue(context.queue)
            rows = read(copy.buffers[1]).view(TYPES[dtype]).reshape(2, 5, -1)
            np.testing.assert_array_equal(rows, padded(part, (2, 5, -(-k // per_chunk) * per_chunk)))
