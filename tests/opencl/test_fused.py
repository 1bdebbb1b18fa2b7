"""Bias, activation, views and 8-bit scales in every family, against float64."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyopencl.array import to_device

from mlgo import Quantized
from mlgo.gemm.config import from_label
from mlgo.opencl.families.matrix import matrix_config
from mlgo.opencl.families.warp_group import warp_group_config
from mlgo.runtime.sources import Choice
from tests.opencl import layers, products
from tests.opencl.layers import ACTIVATIONS

# A launch that cannot run gives way to the default config, with only a warning.
pytestmark = pytest.mark.filterwarnings("error::mlgo.errors.MlgoWarning")

FAMILIES = {
    "plain 1 32 1 0": "reshaped-only-rhs[4 8 4 1 0 0 0]",
    "plain 1 8 1 0": "native[3 3 4]",
    "split 2 2 4 0": "reshaped-only-rhs[4 4 4 2 1 1 0]",
    "staged 4 2 1 8": "reshaped[4 4 4 2 3 1 1 0 0]",
    "matrix 32 1 2 2": None,
    "warp-group 384 1 1 12 2": None,
}
LAYOUTS, WAYS, BIASES = map(st.sampled_from, (layers.LAYOUTS, layers.WAYS, layers.BIASES))
SHAPES = st.tuples(st.integers(1, 20), st.sampled_from([1, 7, 16, 24, 37]), st.sampled_from([16, 23, 32, 80]))


@pytest.fixture(scope="module", params=FAMILIES)
def run(request):
    """`matmul` or `bind` with one family's launch."""
    launch, family = request.param, request.param.split()[0]
    if family == "matrix":
        products.require_matrix_family()
    if family == "warp-group":
        products.require_warp_groups()

    def predict(problem):
        tiles = {
            "matrix": matrix_config(problem.dtype, 2, 2),
            "warp-group": warp_group_config(problem.dtype, 64, 32),
        }
        return Choice(tiles.get(family) or from_label(FAMILIES[launch]), "tree", "", launch=launch)

    with layers.runner(
        predict, lambda device: device if family == "plain" else products.as_gpu(device)
    ) as run:
        run.launch = launch
        yield run


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@settings(max_examples=25)
@given(SHAPES, st.tuples(LAYOUTS, LAYOUTS, LAYOUTS), WAYS, BIASES, st.sampled_from(list(ACTIVATIONS)))
def test_a_float_layer(run, dtype, shape, layouts, way, place_bias, activation):
    layers.check_float_layer(run, dtype, shape, layouts, way, place_bias, activation)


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
    layers.check_8_bit_layer(
        run, shape, layouts, way, types, per_column, lambda x: data.draw(st.sampled_from(x))
    )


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
