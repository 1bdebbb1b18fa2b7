"""The families on matrix units. Where a device has none, a warp's runs through their plain twin."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from mlgo import Problem
from mlgo.opencl.context import Prober
from mlgo.opencl.families import parse_launch
from mlgo.opencl.families.matrix import keeps_precision, matrix_config
from mlgo.opencl.families.warp_group import warp_group_config
from mlgo.opencl.plan import make_plan
from mlgo.opencl.space import candidates
from tests.opencl import products
from tests.opencl.products import TYPES, check


@pytest.fixture(autouse=True, scope="module")
def _device():
    products.require_matrix_family()


@pytest.fixture(params=["matrix 32 1 2 2", "warp-group 384 1 1 12 1", "warp-group 384 1 1 12 3"])
def launch(request):
    if request.param.startswith("warp-group"):
        products.require_warp_groups()
    return request.param


def product(a, b, launch):
    context, dtype = products.context(), {np.float32: "f32", np.float16: "f16"}[a.dtype.type]
    problem = Problem(len(a), b.shape[1], len(b), dtype=dtype)
    device = products.as_gpu(context.device_for(dtype))
    config = matrix_config(dtype, 2, 2) if launch.startswith("matrix") else warp_group_config(dtype, 64, 32)
    plan = make_plan(device, problem, config, parse_launch(launch) if keeps_precision(problem) else None)
    return products.multiply(context, plan, a[None], b[None])[0]


def assert_within_the_bound(found, a, b):
    """That of a float sum in any order, whose last steps may be below the normal range."""
    a, b = a.astype(float), b.astype(float)
    bound = len(b) * (2.0**-23 * (np.abs(a) @ np.abs(b)) + 2.0**-149)
    assert (np.abs(found - a @ b) <= bound).all()


@pytest.mark.parametrize("dtype", TYPES)
@settings(max_examples=4, phases=[Phase.generate])  # each example is a build
@given(st.integers(1, 4), st.sampled_from([2, 4]), st.data(), st.integers(0, 2**32))
def test_any_tile_and_launch_is_right_on_ragged_shapes(dtype, m0, n0, data, seed):
    x, y, slices, depth = (data.draw(st.integers(1, 2)) for _ in range(4))
    rng = np.random.default_rng(seed)
    for round_ in range(6):
        m, n, k, b = rng.integers((1, 1, 16, 1), (70, 70, 400, 3))
        problem = Problem(m, n, k if round_ % 3 == 0 else k // 16 * 16, b=b, dtype=dtype)
        launch = f"matrix {32 * x} {y} {slices} {depth}"
        check(str(matrix_config(dtype, m0, n0)), problem, launch, like_gpu=True, shared_rhs=round_ % 2 == 1)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_candidate_is_right_under_its_own_launch(dtype):
    if not (device := products.context().device_for(dtype)).matrix:
        pytest.skip("this device has no matrix units")
    rng = np.random.default_rng(0)
    for config in candidates(device, dtype, "normal", images=False):
        if config == matrix_config(dtype, config.m0, config.n0):
            for whole in (1, 16):
                m, n, k = np.exp(rng.uniform((0, 0, 2.8), (7.5, 7.5, 7.5))).astype(int)
                plan = check(str(config), Problem(m, n, k // whole * whole, dtype=dtype))
                assert plan.launch.family == "matrix"


@pytest.mark.parametrize("dtype", TYPES)
def test_the_probe_takes_a_right_instruction_and_not_a_wrong_one(dtype):
    context = products.context()
    spelling = products.as_gpu(context.device_for(dtype)).matrix

    def misplaced(code):
        return context.build(
            code.replace("(Sum4)(x, y,", "(Sum4)(y, x,").replace("return result.v", "return result.v.yxzw")
        )

    assert Prober(context.device, context.queue, context.build).multiplies_matrices(spelling, dtype)
    assert not Prober(context.device, context.queue, misplaced).multiplies_matrices(spelling, dtype)


@pytest.mark.parametrize("k", [*range(1, 19), 31, 64])
def test_f32_keeps_its_bound_from_the_shortest_sum(k, launch):
    rng = np.random.default_rng(k)
    # Of one sign, and with a remainder that is nearly half of a TF32's last place, which is the worst case.
    a, b = ((1 + 2.0**-11 * rng.uniform(0.9, 1.1, shape)).astype(np.float32) for shape in ((16, k), (k, 16)))
    assert_within_the_bound(product(a, b, launch), a, b)


def test_f32_keeps_its_bound_over_the_whole_range_of_exponents(launch):
    rng = np.random.default_rng(0)
    for exponent in (*range(-149, -100, 4), *range(-100, 110, 21), *range(110, 127, 2)):
        a = np.ldexp(rng.uniform(-2, 2, (9, 32)), exponent).astype(np.float32)
        b = np.ldexp(rng.uniform(-2, 2, (32, 20)), np.clip(-exponent, -120, 100)).astype(np.float32)
        assert_within_the_bound(product(a, b, launch), a, b)
        assert_within_the_bound(product(b.T, a.T, launch), b.T, a.T)
    for exponent in range(-76, -50, 2):  # only the products are tiny
        a, b = (
            np.ldexp(rng.uniform(-2, 2, shape), exponent).astype(np.float32) for shape in ((9, 32), (32, 20))
        )
        assert_within_the_bound(product(a, b, launch), a, b)
    a, b = (
        np.ldexp(rng.uniform(1, 2, s), rng.integers(-149, 60, s)).astype(np.float32)
        for s in ((9, 48), (48, 20))
    )
    assert_within_the_bound(product(a, b, launch), a, b)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("k", [40, 43])
def test_infinities_and_nans_are_numpys(dtype, k, launch):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(dtype) for shape in ((20, k), (k, 21)))
    a[1, 3], a[2, k - 1], a[5, 7], a[5, 8], a[19, 0] = np.inf, -np.inf, np.inf, -np.inf, np.nan
    b[4, 2], b[k - 1, 20], b[9, 11] = np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = np.einsum("mk,kn->mn", a.astype(float), b.astype(float))
    assert all(kind(expected).any() for kind in (np.isnan, np.isposinf, np.isneginf, np.isfinite))
    np.testing.assert_array_equal(product(a, b, launch), expected)


def test_a_sum_that_overflows_is_infinite(launch):
    a, b = np.full((8, 32), 2.0**100, np.float32), np.full((32, 16), -(2.0**40), np.float32)
    assert (product(a, b, launch) == -np.inf).all()


def test_split_sums_repeat_to_the_bit(launch):
    a, b = (x[0] for x in products.operands(Problem(40, 50, 800)))
    assert len({product(a, b, launch).tobytes() for _ in range(5)}) == 1
