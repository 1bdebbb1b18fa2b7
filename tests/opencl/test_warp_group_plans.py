"""What is worked out for warp groups with no GPU: who takes a problem, its launch, and how it falls back."""

from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyopencl.array import to_device

from mlgo import Problem
from mlgo.errors import MlgoWarning
from mlgo.gemm.config import config_obstacle
from mlgo.gemm.problem import DTYPES, ITEM_SIZE
from mlgo.opencl.context import Prober
from mlgo.opencl.families import parse_launch
from mlgo.opencl.families.warp_group import all_configs, warp_group_config
from mlgo.opencl.gemm import Gemm
from mlgo.opencl.plan import Unrunnable, make_plan, variant_of
from mlgo.opencl.space import candidates, default, rivals
from mlgo.runtime.sources import Choice
from tests.opencl import layers, products
from tests.opencl.test_rules import CPU, DESKTOP, HOPPER, MATRIX

TILE = warp_group_config("f32", 64, 32)
SIZES = st.integers(2, 300) | st.integers(2, 9000)


def up(a, b):
    return -(-a // b)


@given(
    SIZES, SIZES, st.integers(16, 9000), st.sampled_from([1, 1, 3, 12]), st.sampled_from(DTYPES), st.data()
)
def test_every_launch_covers_the_product_once_and_has_room(m, n, k, b, dtype, data):
    config, item = data.draw(st.sampled_from(all_configs(dtype))), ITEM_SIZE[dtype]
    derived = make_plan(HOPPER, problem := Problem(m, n, k, b=b, dtype=dtype), config)
    height, width, parts = 64 * config.m0, 16 * config.h0, 2 if dtype == "f32" else 1
    for launch in derived.launch, *rivals(derived, "exhaustive"):
        plan = make_plan(HOPPER, problem, config, launch)
        walkers, across, depth = plan.grid[0] // 384, *plan.grid[1:]
        assert (across, depth) == (up(n, width), b * launch.splits)
        assert 1 <= walkers <= up(m, height)
        # The struct in warp_group.cl, to which the driver adds one alignment.
        ring = launch.depth * (128 * (height + width * parts) + 16)
        assert ring + 12 * width + (height == 64) * 256 * width + 1024 <= 232_448
        assert launch.depth >= 4
        assert height == 128 or launch.depth % 2 == 0  # or two slices would share a stage
        if launch.splits > 1:  # each has a place of its own in the workspace, and at least one step
            groups = walkers * across * depth
            assert (walkers, groups <= 132, launch.splits <= up(k * item, 128)) == (up(m, height), True, True)
            assert launch.workspace_bytes(plan.tiling) == 8192 + groups * height * width * 4
    padded = up(n, 32) * 32 * up(k * item, 128) * 128
    assert derived.rhs.values * item == padded * parts + (item == 1) * up(n, 32) * 32 * 4


def test_a_thin_layer_splits_k_and_a_large_product_walks():
    thin = make_plan(HOPPER, Problem(49, 512, 4608), TILE)
    large = make_plan(HOPPER, Problem(4096, 4096, 4096, dtype="f16"), warp_group_config("f16", 128, 256))
    assert (thin.grid, large.grid) == ((384, 16, 8), (8 * 384, 16, 1))
    # One walker for each of 140 columns of tiles would leave most of the GPU idle in its second turn.
    assert make_plan(HOPPER, Problem(640, 140 * 32, 64), TILE).grid == (10 * 384, 140, 1)


def test_one_build_serves_every_shape_and_split():
    shapes = (2, 1, 16), (49, 512, 4608), (4096, 4096, 4096), (1001, 33, 77)
    assert len({variant_of(make_plan(HOPPER, Problem(*shape), TILE)) for shape in shapes}) == 1


@pytest.mark.parametrize(
    ("device", "problem", "family"),
    [
        (HOPPER, Problem(2, 64, 16), "warp-group"),
        (HOPPER, Problem(1, 2048, 2048), "matrix"),
        (HOPPER, Problem(64, 64, 15), "staged"),
        (HOPPER, Problem(2, 2, 2**21 + 1), "matrix"),
        (replace(HOPPER, max_buffer_bytes=100 << 20), Problem(512, 4096, 4096), "matrix"),
        (MATRIX, Problem(512, 512, 512), "matrix"),
        (DESKTOP, Problem(64, 64, 512), "split"),
        (CPU, Problem(512, 512, 512), "plain"),
    ],
)
def test_a_problem_that_warp_groups_cannot_take_goes_to_another_family(device, problem, family):
    assert make_plan(device, problem, TILE).launch.family == family


@pytest.mark.parametrize(
    ("device", "config", "launch", "reason"),
    [
        (MATRIX, TILE, "warp-group 384 1 1 12 1", "no warp groups"),
        (HOPPER, TILE, "warp-group 384 1 1 11 1", "not one of this tile's launches"),
        (HOPPER, TILE, "warp-group 384 1 1 12 2", "too many tiles"),
        (HOPPER, replace(TILE, h0=3), "warp-group 384 1 1 12 1", "not a tile"),
    ],
)
def test_a_stored_launch_that_does_not_suit_is_refused(device, config, launch, reason):
    with pytest.raises(Unrunnable, match=reason):
        make_plan(device, Problem(2048, 2048, 2048), config, parse_launch(launch))


@pytest.mark.parametrize("dtype", DTYPES)
def test_their_configs_are_valid_leaves_that_mean_nothing_else(dtype):
    others = candidates(MATRIX, dtype, "exhaustive", images=True)
    assert set(candidates(HOPPER, dtype, "exhaustive", images=True)) == {*others, *all_configs(dtype)}
    assert not any(config in others or config_obstacle(config, dtype) for config in all_configs(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_default_suits_its_tile_to_the_shape(dtype):
    def tile(device, *shape):
        plan = make_plan(device, Problem(*shape, dtype=dtype), default(dtype, device))
        return plan.launch.family, plan.config.m0

    assert tile(HOPPER, 1, 2048, 2048) == tile(MATRIX, 1, 2048, 2048) == ("matrix", 1)
    assert tile(HOPPER, 128, 2048, 2048) == ("warp-group", 1)
    assert tile(HOPPER, 4096, 4096, 4096) == ("warp-group", 2)
    assert tile(MATRIX, 4096, 4096, 4096) == ("matrix", 4)


def test_where_the_family_does_not_build_the_probe_says_so_and_matmul_falls_back():
    context = products.context()
    if context.device_for("f32").warp_groups:
        pytest.skip("it builds on this device")
    assert not Prober(context.device, context.queue, context.build).has_warp_groups("f32")
    a, b = (x[0] for x in products.operands(Problem(70, 40, 50)))
    with layers.runner(lambda _: Choice(TILE, "tree", "")) as run:
        run.context.device_for = lambda _: replace(run.context.device, warp_groups=True)
        with pytest.warns(MlgoWarning, match="is faulty") as warnings:
            found = [run("arrays", to_device(run.queue, a[:rows]), b).get() for rows in (70, 9)]
    assert len(warnings) == 1
    np.testing.assert_allclose(found[0], a @ b, atol=1e-4)


def test_each_queue_keeps_a_workspace_of_its_own(monkeypatch):
    given, multiply = [], Gemm.multiply

    def watched(gemm, lhs, rhs, target, *others):
        given.append(target.workspace.at_least(8192).int_ptr)
        return multiply(gemm, lhs, rhs, target, *others)

    monkeypatch.setattr(Gemm, "multiply", watched)
    with layers.runner(lambda _: Choice(default("f32", CPU), "tree", "")) as run:
        for queue in [run.queue, cl.CommandQueue(run.queue.context)] * 2:
            run("arrays", to_device(queue, np.ones((8, 8), np.float32)), np.ones((8, 8), np.float32))
    first, second, *again = given
    assert (first != second, again) == (True, [first, second])
