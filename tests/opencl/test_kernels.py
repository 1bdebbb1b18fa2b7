import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from mlgo import Config, Problem
from mlgo.gemm.config import FIELDS, FLAGS, config_obstacle, from_label
from mlgo.opencl.commands import enqueue
from mlgo.opencl.context import Context
from mlgo.opencl.discovery import all_devices
from mlgo.opencl.families import parse_launch
from mlgo.opencl.gemm import Destination, Gemm, Workspace
from mlgo.opencl.layout import SUMS_AS_BYTES, KernelJob, Quantization
from mlgo.opencl.plan import make_plan
from tests.opencl import products
from tests.opencl.products import CPU_LAUNCH, check

WIDTHS = st.sampled_from([4, 1, 2, 3, 8, 16])
SIZES = {
    "m0": st.integers(1, 8),
    "n0": WIDTHS,
    "k0": WIDTHS,
    "v0": st.integers(0, 5),
    "h0": st.integers(0, 5),
}
CONFIGS = st.one_of(
    st.builds(partial(Config, strategy), **{f: st.booleans() if f in FLAGS else SIZES[f] for f in fields})
    for strategy, fields in FIELDS.items()
)


@pytest.mark.parametrize("dtype", ["f32", "f16", "qasymm8"])
@settings(max_examples=6, phases=[Phase.generate])  # each example is a build
@given(CONFIGS, st.booleans(), st.integers(0, 2**32))
def test_any_valid_config_is_right_on_ragged_shapes(dtype, config, like_gpu, seed):
    assume(not config_obstacle(config, dtype))
    rng = np.random.default_rng(seed)
    for round_ in range(8):
        m, n, k, b = rng.integers((config.m0, 1, 1, 1), (40, 70, 70, 4))
        whole = 16 if round_ % 3 == 0 else 1  # which takes the kernels' aligned path
        if config.export_cl_image and not config.h0:  # all the weights make one row of an image
            n, k = n % 12 + 1, k % 12 + 1
        problem = Problem(m, n * whole, k * whole, b=b, dtype=dtype)
        check(str(config), problem, "plain 1 8 1 0", like_gpu=like_gpu, shared_rhs=round_ % 2 == 1)


@pytest.mark.parametrize(
    ("label", "dtype", "launch"),
    [
        ("native[4 4 4]", "f32", "split 4 2 8 0"),
        ("reshaped-only-rhs[2 4 16 2 1 1 0]", "qasymm8", "split 2 1 4 0"),
        ("reshaped[4 4 4 2 2 1 1 0 0]", "f16", "staged 4 2 2 8"),
    ],
)
def test_split_and_staged_launches_are_right_and_repeat_to_the_bit(label, dtype, launch):
    plan = check(label, Problem(21, 30, 203, b=2, dtype=dtype), launch, like_gpu=True)
    a, b = products.operands(plan.problem)
    assert len({products.multiply(products.context(), plan, a, b).tobytes() for _ in range(5)}) == 1


@pytest.mark.parametrize("shape", [(1024, 1024, 3072, 1), (1, 1, 1, 1), (17, 33, 5, 3), (16, 200704, 27, 1)])
def test_a_config_for_large_products_is_right_on_any(shape):
    check("reshaped[8 8 4 16 16 1 1 0 0]", Problem(*shape[:3], b=shape[3]))


@pytest.fixture(params=["as found", "without wide calls"])
def either_spelling(request):
    """The second is what a Zen 4 gets from pip's PoCL, where the first must find that out."""
    context = Context.on(products.context().cl_device)
    if request.param != "as found":
        context.device = replace(context.device, wide_calls=False)
    return context


@pytest.mark.parametrize("dtype", ["f16", "qasymm8"])
def test_the_widest_vectors_are_converted_rightly(dtype, either_spelling):
    check("native[2 16 4]", Problem(4, 32, 8, dtype=dtype), on=either_spelling)


@pytest.mark.parametrize("n0", [8, 16])
def test_the_widest_vectors_are_requantized_rightly(n0, either_spelling):
    context, problem = either_spelling, Problem(4, 32, 8, dtype="qasymm8")
    config = from_label(f"native[2 {n0} 4]")
    plan = make_plan(context.device_for("qasymm8"), problem, config)
    a, b = products.operands(problem)
    quantization = Quantization(128, 128, result=SUMS_AS_BYTES, out_zero=100, multiplier=3, shift=8)
    scaled = np.floor((a - 128.0) @ (b - 128.0) * 3 / 256 + 0.5) + 100
    assert scaled.min() < 0 < 255 < scaled.max()
    found = products.multiply(context, plan, a, b, quantization)
    np.testing.assert_array_equal(found, scaled.clip(0, 255))


def test_a_long_sum_in_half_stays_close():
    problem = Problem(4, 8, 4608, dtype="f16")
    plan = check("reshaped-only-rhs[4 8 4 1 0 0 0]", problem)
    ones = np.ones((1, 4, 4608), np.float16), np.ones((1, 4608, 8), np.float16)
    # A sum kept in half would stall at 2048.
    assert (products.multiply(products.context(), plan, *ones) == 4608).all()


@pytest.mark.parametrize("device", range(len(all_devices())))
def test_images_on_every_device(device):
    on = products.context(device)
    if not on.device.max_image:
        pytest.skip("this device has no images")
    check("reshaped-only-rhs[3 4 8 2 1 1 1]", Problem(10, 21, 19, b=2, dtype="f16"), on=on)


def packed_as_documented(matrix, size, k0, blocks, k_fast, interleave):
    """`matrix` is indexed [i, k]. NaN marks the slots of blocks that do not exist."""
    tiles, steps = -(-matrix.shape[0] // size), -(-matrix.shape[1] // k0)
    packed = np.full((-(-tiles // blocks), steps * blocks * size * k0), np.nan, np.float32)
    for i in range(tiles * size):
        for k in range(steps * k0):
            line, pos, w = (i % size, k % k0, k0) if k_fast else (k % k0, i % size, size)
            j, row = i // size % blocks, i // size // blocks
            within = (line * blocks + j) * w + pos if interleave else j * size * k0 + line * w + pos
            inside = i < matrix.shape[0] and k < matrix.shape[1]
            packed[row, k // k0 * blocks * size * k0 + within] = matrix[i, k] if inside else 0
    return packed


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("interleave_lhs", [0, 1])
def test_packed_layouts_follow_acls_formula(transposed, interleave_lhs):
    config = from_label(f"reshaped[3 4 2 2 3 {interleave_lhs} {1 - interleave_lhs} {transposed} 0]")
    context, problem = products.context(), Problem(14, 18, 7, b=2)
    a, b = products.operands(problem)
    gemm, made = Gemm(context, make_plan(context.device, problem, config, parse_launch("plain 1 8 1 0"))), []

    def allocate(size):
        made.append(products.upload(context, np.full(size // 4, np.nan, np.float32)))
        return made[-1]

    lhs, rhs = products.upload(context, a), products.upload(context, b)
    packed, out = gemm.pack_rhs(rhs, KernelJob(), allocate), allocate(14 * 18 * 8)
    target = Destination(out, Workspace(context))
    enqueue(context.queue, packed.commands + gemm.multiply(lhs, packed, target, KernelJob(), allocate))
    for buffer, expected in (
        (made[0], [packed_as_documented(x.T, 4, 2, 3, transposed, not interleave_lhs) for x in b]),
        (made[2], [packed_as_documented(x, 3, 2, 2, transposed, interleave_lhs) for x in a]),
    ):
        cl.enqueue_copy(context.queue, found := np.empty(buffer.size // 4, np.float32), buffer)
        np.testing.assert_array_equal(found, np.ravel(expected))


def test_f16_under_every_launch():
    if "PoCL" in products.context().device.driver:
        pytest.skip("PoCL is slow to build so many: Intel's runtime runs this")
    for label, launch in products.CASES[::2]:  # each is a build
        check(label, Problem(7, 11, 75, b=2, dtype="f16"), launch, like_gpu=launch != CPU_LAUNCH)


@pytest.mark.parametrize("file", ["test_kernels.py", "test_matrix.py", "test_fused.py"])
def test_all_of_these_on_intels_runtime(intel_opencl, file):
    """It has half arithmetic, views of a buffer as an image, and splits into many slices that are right."""
    chosen = "not oclgrind and not intels_runtime and not under_its_own_launch and not warp-group"
    command = [sys.executable, "-m", "pytest", Path(__file__).with_name(file), "-qx", "-k", chosen]
    environment = os.environ | intel_opencl | {"MLGO_TEST_PLATFORM": "Intel"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert (done.returncode, "skipped" in done.stdout) == (0, False), done.stdout + done.stderr


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="oclgrind is not installed")
def test_oclgrind_finds_no_bad_access_or_race():
    # Unoptimised, since Oclgrind lacks some of the intrinsics that inlining and optimising make.
    options, environment = "-cl-opt-disable -Dalways_inline=", os.environ | {"PYOPENCL_NO_CACHE": "1"}
    command = ["oclgrind", "--data-races", "--build-options", options, sys.executable, products.__file__]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=500)
    assert (done.stdout, done.stderr) == ("checked\n", "")
