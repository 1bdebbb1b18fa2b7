"""Bias, activation, views and 8-bit scales in every family, against float64."""

import math
import re
from functools import partial

import numpy as np
import pyopencl as cl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyopencl.array import to_device

from mlgo import Quantized
from mlgo.gemm.config import from_label
from mlgo.opencl.families.matrix import matrix_config
from mlgo.runtime.matmul import Engine
from mlgo.runtime.predictor import Options
from mlgo.runtime.sources import Choice
from mlgo.runtime.stream import shared_context
from tests.opencl import products

# A launch that cannot run gives way to the default config, with only a warning.
pytestmark = pytest.mark.filterwarnings("error::mlgo.errors.MlgoWarning")

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}
STEEPEST = 1.13  # of any activation
FAMILIES = {
    "plain 1 32 1 0": "reshaped-only-rhs[4 8 4 1 0 0 0]",
    "plain 1 8 1 0": "native[3 3 4]",
    "split 2 2 4 0": "reshaped-only-rhs[4 4 4 2 1 1 0]",
    "staged 4 2 1 8": "reshaped[4 4 4 2 3 1 1 0 0]",
    "matrix 32 1 2 2": None,
    "matrix-staged 64 1 1 2": None,
}
LAYOUTS = st.sampled_from(["dense", "transposed", "inset", "reversed", "heads"])
SHAPES = st.tuples(st.integers(1, 20), st.sampled_from([1, 7, 16, 24, 37]), st.sampled_from([16, 23, 32, 80]))


@pytest.fixture(scope="module", params=FAMILIES)
def run(request):
    """`matmul` or `bind` with one family's launch. Its arrays must be on `run.queue`."""
    launch, label = request.param, FAMILIES[request.param]
    if not label:
        products.require_matrix_family()
    device = products.context().cl_device
    engine, context = Engine(device, False, True, True, False), shared_context(device, cl.Context([device]))
    if not launch.startswith("plain"):
        context.device = products.as_gpu(context.device)

    def predict(problem):
        return Choice(
            from_label(label) if label else matrix_config(problem.dtype, 2, 2), "tree", "", launch=launch
        )

    def multiply(way, a, b, bias=None, activation=None, out=None, output=None):
        b = engine.prepare(b) if way == "prepared" else b
        options = Options(bias, activation, out, output, "")
        return (
            engine.bind(a, b, options, predict)() if way == "bound" else engine.matmul(a, b, options, predict)
        )

    multiply.queue, multiply.launch = context.queue, launch
    yield multiply
    engine.close()


def laid_out(queue, values, layout):
    """A (2, 3, rows, columns) array as a view on the device, and a function that reads it back."""
    shape, view = {
        "dense": (values.shape, lambda x: x),
        "transposed": ((2, 3, *values.shape[:1:-1]), lambda x: x.transpose((0, 1, 3, 2))),
        "inset": ((2, 3, values.shape[2] + 2, values.shape[3] + 3), lambda x: x[:, :, 1:-1, 1:-2]),
        "reversed": (values.shape, lambda x: x[:, :, ::-1]),
        "heads": ((2, values.shape[2], 3, values.shape[3]), lambda x: x.transpose((0, 2, 1, 3))),
    }[layout]
    host = np.full(shape, 77, values.dtype)
    view(host)[...] = values
    whole = to_device(queue, host)

    def read():
        """The view's values, once it is seen that nothing around them has changed."""
        found = whole.get()
        inside = view(found).copy()
        view(found)[...] = 77
        assert (found == 77).all()
        return inside

    return view(whole), read


def strided(queue, bias):
    return to_device(queue, np.repeat(bias, 2))[1::2]


WAYS = st.sampled_from(["arrays", "prepared", "bound"])
BIASES = st.sampled_from([None, lambda _, bias: bias, strided, to_device])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@settings(max_examples=25)
@given(SHAPES, st.tuples(LAYOUTS, LAYOUTS, LAYOUTS), WAYS, BIASES, st.sampled_from(list(ACTIVATIONS)))
def test_a_float_layer(run, dtype, shape, layouts, way, place_bias, activation):
    (m, n, k), rng = shape, np.random.default_rng(shape)
    # Eighths, whose sums are exact, so that the tolerance is the epilogue's alone.
    a, b = ((rng.integers(-8, 9, (2, 3, *s)) / 8).astype(dtype) for s in ((m, k), (k, n)))
    bias = (rng.standard_normal(n) * 4).astype(dtype)
    place = partial(laid_out, run.queue)
    (left, _), (right, _), (out, read) = map(place, (a, b, np.zeros((2, 3, m, n), dtype)), layouts)
    assert run(way, left, right, place_bias and place_bias(run.queue, bias), activation, out) is out

    sums = a.astype(float) @ b.astype(float) + (bias if place_bias else 0)
    expected = ACTIVATIONS[activation](sums)
    bound = 1e-6 * np.maximum(np.abs(sums), 1) + np.finfo(dtype).eps / 2 * np.abs(expected)
    np.testing.assert_array_less(np.abs(read() - expected), bound)


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ([1e-5] * 8192, [2e-3] * 8192),  # each product is below the least half
        ([3e-4] * 512, [3e-4] * 512),  # each keeps only a bit or two
        ([300] * 16, [300, -300] * 8),  # each is past the greatest half
        ([50] * 64, [50] * 32 + [-49] * 32),  # and here a partial sum is
    ],
    ids=["vanishing", "small", "large products", "large sums"],
)
def test_f16_is_multiplied_and_summed_in_float(run, row, column):
    a, b = np.float16([row] * 3), np.float16([column] * 8).T
    exact = a.astype(float) @ b.astype(float)
    found = run("arrays", to_device(run.queue, a), b).get()
    np.testing.assert_allclose(found, exact, rtol=2.0**-11 + len(row) * 2.0**-23)


BYTES = st.sampled_from([np.uint8, np.int8])


@settings(max_examples=40)
@given(SHAPES, st.tuples(LAYOUTS, LAYOUTS, LAYOUTS), WAYS, st.tuples(BYTES, BYTES), st.booleans(), st.data())
def test_an_8_bit_layer(run, shape, layouts, way, types, per_column, data):
    if run.launch.startswith("split") and re.search(r"PoCL.*, 3\.1\b", products.context().device.driver):
        pytest.skip("PoCL 3.1 miscompiles this launch, which no CPU is given: Intel's runtime runs this")
    (m, n, k), rng = shape, np.random.default_rng(shape)
    result = data.draw(st.sampled_from(["sums", "reals", "bytes"]))
    bias_type = data.draw(st.sampled_from([None, np.int32, *[np.float32] * (result != "sums")]))
    activation = None if result == "sums" else data.draw(st.sampled_from(list(ACTIVATIONS)))
    draws = [partial(rng.integers, np.iinfo(t).min, np.iinfo(t).max + 1) for t in types]
    a, b = (draw((2, 3, *s), t) for draw, s, t in zip(draws, ((m, k), (k, n)), types, strict=True))
    a_zero, b_zero, out_zero = (int(draws[side]()) for side in (0, 1, 0))
    b_scale = rng.uniform(0.001, 0.003, n).astype(np.float32) if per_column else 0.002
    bias = bias_type and (rng.standard_normal(n) * (2 if bias_type == np.float32 else 9999)).astype(bias_type)
    output, out_type = {
        "sums": (None, np.int32),
        "reals": (np.float32, np.float32),
        "bytes": ((0.1, out_zero), types[0]),
    }[result]
    place = partial(laid_out, run.queue)
    (left, _), (right, _), (out, read) = map(place, (a, b, np.zeros((2, 3, m, n), out_type)), layouts)
    run(way, Quantized(left, 0.02, a_zero), Quantized(right, b_scale, b_zero), bias, activation, out, output)

    sums = (a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero) + (
        bias if bias_type == np.int32 else 0
    )
    scaled = sums * 0.02 * b_scale
    reals = ACTIVATIONS[activation](scaled + (bias if bias_type == np.float32 else 0))
    bound = 1e-6 * STEEPEST * (np.abs(scaled) + 8)
    if result == "sums":
        np.testing.assert_array_equal(read(), sums)
    elif result == "reals":
        np.testing.assert_array_less(np.abs(read() - reals), bound)
    else:
        steps = np.clip(reals / 0.1 + out_zero, np.iinfo(out_type).min, np.iinfo(out_type).max)
        np.testing.assert_array_less(np.abs(read() - steps), 0.5 + bound / 0.1)


@pytest.mark.parametrize("output", [np.float32, (1e-3, 128), (1e3, 128)])
def test_an_int32_bias_does_not_wrap_a_sum(run, output):
    a, b = np.full((3, 64), 255, np.uint8), np.tile(np.int8([127, -128]), (64, 9))
    bias = np.tile(np.int32([2**31 - 1, -(2**31)]), 9)
    x, w = Quantized(to_device(run.queue, a), 0.02, 0), Quantized(b, 1e-9, 0)
    found = run("arrays", x, w, to_device(run.queue, bias), output=output).get()
    reals = (a.astype(np.int64) @ b + bias) * 0.02e-9
    if output is np.float32:
        np.testing.assert_allclose(found, reals, rtol=1e-6)
    else:
        np.testing.assert_array_equal(found, np.rint(reals / output[0] + 128))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_is_right_far_out_and_keeps_a_nan(run, activation):
    bias = np.array([*np.linspace(-12, 12, 97), -100, 100, -1e30, 1e30, np.inf, np.nan], np.float32)
    a = to_device(run.queue, np.zeros((2, 16), np.float32))
    found = run("arrays", a, np.zeros((16, len(bias)), np.float32), bias, activation).get()
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(
            found[1], ACTIVATIONS[activation](bias.astype(float)), rtol=1e-6, atol=1e-6
        )
