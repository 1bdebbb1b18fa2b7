"""The warp-group family, on a GPU that has it. test_matrix.py and test_fused.py run it too."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from pyopencl.array import to_device

from mlgo import Problem
from mlgo.errors import MlgoWarning
from mlgo.opencl.context import Prober
from mlgo.opencl.families.warp_group import all_configs, warp_group_config
from mlgo.opencl.plan import make_plan
from mlgo.opencl.space import rivals
from mlgo.runtime.predictor import Options
from mlgo.runtime.sources import Choice
from tests.opencl import layers, products
from tests.opencl.products import TYPES, check

pytestmark = pytest.mark.filterwarnings("error::mlgo.errors.MlgoWarning")


@pytest.fixture(autouse=True, scope="module")
def _device():
    products.require_warp_groups()


def smallest_tile(problem):
    return Choice(warp_group_config(problem.dtype, 64, 32), "tree", "")


@pytest.mark.parametrize(("dtype", "config"), [(d, str(config)) for d in TYPES for config in all_configs(d)])
def test_every_tile_is_right_when_it_walks_and_when_it_splits(dtype, config):
    for m, n, k, b in (2, 1, 16, 1), (5000, 1104, 208, 1), (3001, 1501, 97, 2), (131, 72, 3001, 2):
        plan = check(config, Problem(m, n, k, b=b, dtype=dtype), shared_rhs=m == 3001)
        assert plan.launch.family == "warp-group"
    for launch in rivals(plan, "exhaustive"):
        check(config, plan.problem, str(launch))


@pytest.mark.parametrize("seed", range(20))
def test_a_thousand_random_ragged_fused_products(seed):
    draw, dtype = random.Random(seed), list(TYPES)[seed % 3]
    choose = draw.choice
    configs = [all_configs(dtype)[(seed // 3 + 7 * turn) % len(all_configs(dtype))] for turn in range(2)]

    def predict(problem):
        plan = make_plan(run.context.device_for(dtype), problem, choose(configs))
        assert plan.launch.family == "warp-group"
        return Choice(plan.config, "tree", "", launch=str(choose([plan.launch, *rivals(plan, "normal")])))

    with layers.runner(predict) as run:
        for _ in range(50):
            m, n, k = (int(2 ** draw.uniform(low, high)) for low, high in ((1, 10), (0, 9), (4, 11)))
            shape = m, *(choose([size, -(-size // 16) * 16]) for size in (n, k))
            layouts, way = [choose(["dense", choose(layers.LAYOUTS)]) for _ in range(3)], choose(layers.WAYS)
            if dtype == "qasymm8":
                types = [choose([np.uint8, np.int8]) for _ in range(2)]
                layers.check_8_bit_layer(run, shape, layouts, way, types, choose([False, True]), choose)
            else:
                fused = choose(layers.BIASES), choose([None, choose(list(layers.ACTIVATIONS))])
                layers.check_float_layer(run, TYPES[dtype], shape, layouts, way, *fused)


@pytest.mark.parametrize("shape", [(2, 3, 16, 70_000), (2, 2_200_000, 16, 1), (2, 2, 2**21, 1)])
def test_the_longest_axes(shape):
    plan = check(str(warp_group_config("f16", 64, 32)), Problem(*shape[:3], b=shape[3], dtype="f16"))
    assert plan.launch.family == "warp-group"


def test_no_wait_gives_up_while_tiles_of_nans_are_worked_out_again():
    problem = Problem(2 * 128, 132 * 128, 2048)
    a, b = products.operands(problem)
    a[..., 0] = np.nan
    plan = make_plan(products.context().device_for("f32"), problem, warp_group_config("f32", 128, 128))
    assert plan.grid[0] == 384  # so the loaders wait with the next tile
    assert np.isnan(products.multiply(products.context(), plan, a, b)).all()


def test_split_products_on_two_queues_repeat_to_the_bit():
    a, b = (x[0] for x in products.operands(Problem(49, 128, 4608)))
    with layers.runner(smallest_tile) as run:
        queues, options = (
            [cl.CommandQueue(run.queue.context) for _ in range(2)],
            Options(None, None, None, None, ""),
        )
        lefts = [to_device(queue, a * scale) for queue, scale in zip(queues, (1, -3), strict=True)]
        weights = run.engine.prepare(to_device(run.queue, b))
        alone = [run("arrays", left, weights).get() for left in lefts]
        calls = [run.engine.bind(left, weights, options, smallest_tile) for _ in range(200) for left in lefts]
        outs = [call() for call in calls]
        for number, out in enumerate(outs):
            np.testing.assert_array_equal(out.get(), alone[number % 2])


@pytest.mark.parametrize("dtype", TYPES)
def test_the_probe_takes_a_right_instruction_and_not_a_wrong_one(dtype):
    context = products.context()

    def misplaced(code):
        return context.build(code.replace('"r"(a.x), "r"(a.y)', '"r"(a.y), "r"(a.x)'))

    assert Prober(context.device, context.queue, context.build).has_warp_groups(dtype)
    assert not Prober(context.device, context.queue, misplaced).has_warp_groups(dtype)


def test_a_build_that_loses_one_low_part_is_never_used():
    a, b = (x[0] for x in products.operands(Problem(70, 40, 64)))
    with layers.runner(smallest_tile) as run:
        build = run.context.build
        run.context.build = lambda code: build(
            code.replace("pinned(a[i].low)", "pinned(i == 3 ? 0 : a[i].low)")
        )
        with pytest.warns(MlgoWarning, match="is faulty .a product is off by"):
            found = run("arrays", to_device(run.queue, a), b).get()
    np.testing.assert_allclose(found, a.astype(float) @ b, rtol=0, atol=2e-5)


def test_a_signal_that_never_comes_ends_in_an_error():
    program = """
from tests.opencl.products import *
build = context().build
context().build = lambda code: build(code.replace("LOADERS + 1)", "LOADERS + 2)"))
check("reshaped-only-rhs[1 16 4 2 0 1 0]", Problem(64, 32, 64))"""
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=root, capture_output=True, text=True, timeout=60
    )
    assert "pyopencl._cl." in done.stderr.splitlines()[-1]
