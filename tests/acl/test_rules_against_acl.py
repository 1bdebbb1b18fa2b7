"""Our rules about ACL, held against the kernels that the real one makes. Nothing here is built."""

import random
import re
from dataclasses import replace

import pytest

from mlgo import Problem
from mlgo.benches.acl import compiler, jobs
from mlgo.benches.acl.agent import Agent, Runner, multiply
from mlgo.benches.acl.shell import Shell, memory_bytes
from mlgo.gemm.config import FIELDS, Strategy, from_leaf
from mlgo.gemm.layers import SIGNED, Conv, Dense, LeftOut, TransposedConv
from mlgo.learn.forest import deferring_forest
from mlgo.options import ShapeOptions
from mlgo.shapes.lowering import Target, as_acl_runs_it, lower_for_acl
from mlgo.shapes.workload import load_workload
from mlgo.trees.dotmlgo import render
from mlgo.trees.forest import Forest
from mlgo.trees.tree import Leaf
from mlgo.workflows.tools import check

ODD = "reshaped-only-rhs[7 3 3 1 0 1 0]"  # no choice of ACL's has these sizes


@pytest.fixture
def planner(acl):
    shells = []

    def opened(ip):
        shells.append(shell := Shell(["sh"], str(acl)))
        plan = Runner(Agent(shell, compiler.compile_once(shell), ip, memory_bytes(shell))).plan
        return lambda function, forest=None, dtype=None: plan(
            jobs.Job(function, render({(ip, dtype): forest}) if forest else "")
        )

    yield opened
    for shell in shells:
        shell.close()


def block_sizes(kernels):
    """The block sizes of the multiply, if there is one."""
    for name, options in kernels:
        if "_mm_" in name:
            return tuple(int(re.search(rf"-D{size}=(\d+)", options)[1]) for size in ("M0", "N0", "K0"))
    return None


@pytest.mark.parametrize("ip", ["g710", "g71", "g76", "midgard"])
def test_a_deferring_file_gives_just_the_kernels_of_no_file(planner, ip):
    plan, draw = planner(ip), random.Random(ip)
    shapes = [(1, 1000, 512), *([round(2 ** draw.uniform(1, 11)) for _ in "mnk"] for _ in range(12))]
    for dtype, signed in ("f32", False), ("f16", False), ("qasymm8", False), ("qasymm8", True):
        forest = deferring_forest(Leaf("acl-default"), {}, dtype)
        functions = [
            jobs.gemm(Problem(*shape, b=draw.choice([1, 36]), dtype=dtype), signed=signed) for shape in shapes
        ]
        functions.append(
            jobs.layer_function(Dense(name="", dtype=dtype, rows=9, inputs=64, outputs=32, constant=False))
        )
        for function in functions:
            assert block_sizes(plan(function))
            assert plan(function, forest, dtype) == plan(function)


def varied_layers(dtype):
    def conv(size, inputs, outputs, k, stride=1, **more):
        out = (size + 2 * (k // 2) - k) // stride + 1
        sizes = {"size": (size, size + stride), "output_size": (out, out + 1), "kernel": (k, k)}
        return Conv(
            name="", dtype=dtype, batch=2, inputs=inputs, outputs=outputs, **sizes,
            stride=(stride, stride), padding=(k // 2,) * 4, **more,
        )  # fmt: skip

    yield from (conv(28, 32, 64, 1), conv(28, 32, 64, 3), conv(28, 32, 64, 3, 2), conv(28, 64, 32, 5))
    yield from (conv(28, 32, 4, 3), conv(112, 3, 32, 3, 2), conv(14, 8, 16, 3), conv(56, 64, 32, 7, 2))
    yield Dense(name="", dtype=dtype, rows=9, inputs=64, outputs=32)
    for k, outputs in (2, 8), (4, 64):
        sizes = {"size": (9, 10), "output_size": (18, 20), "kernel": (k, k), "stride": (2, 2)}
        yield TransposedConv(name="", dtype=dtype, batch=1, inputs=16, outputs=outputs, **sizes)


def assert_acl_asks_for(plan, layer, problem):
    """A pin on `problem` alone must reach the layer; with no problem, the layer must have no multiply."""
    dtype = "qasymm8" if layer.dtype == SIGNED else layer.dtype
    forest = deferring_forest(Leaf("acl-default"), {problem: ODD} if problem else {}, dtype)
    found = block_sizes(plan(jobs.layer_function(layer), forest, dtype))
    assert (found and found[1:]) == (problem and (3, 3)), layer


@pytest.mark.parametrize("ip", ["g710", "g71"])
def test_acl_asks_the_trees_about_the_shapes_of_our_lowering(planner, ip):
    plan = planner(ip)
    for dtype, layout, fast_math in (
        ("f32", "nhwc", False), ("f32", "nchw", False), ("f16", "nhwc", True), ("qasymm8", "nhwc", False),
    ):  # fmt: skip
        target = Target(ip, layout, fast_math)
        for layer in varied_layers(dtype):
            shape = lower_for_acl(layer, target)
            problem = None if isinstance(shape, LeftOut) else Problem(*shape[:3], b=shape[3], dtype=dtype)
            assert_acl_asks_for(plan, as_acl_runs_it(layer, target), problem)
    for suite in "resnet50", "mobilenet-v2":
        layers = load_workload(ShapeOptions(sources=[suite], reader="acl", ip=ip)).layers
        for layer, problem in {(replace(layer, name=""), problem) for layer, problem in layers}:
            assert_acl_asks_for(plan, layer, problem)


@pytest.mark.parametrize("dtype", ["f32", "qasymm8"])
def test_acl_obeys_and_ignores_the_leaves_that_check_says(planner, tmp_path, dtype):
    plan, draw, seen = planner("g710"), random.Random(0), set()
    function = jobs.gemm(Problem(256, 256, 256, dtype=dtype))
    own = block_sizes(plan(function))
    for _ in range(150):
        strategy = draw.choice(list(Strategy))
        sizes = draw.choice([1, 3, 5, 7, 8, 9]), draw.choice([1, 3, 5, 8, 16]), draw.choice([1, 3, 5, 8])
        leaf = (*sizes, *(draw.randint(0, 1) if "_" in name else 2 for name in FIELDS[strategy][3:]))
        forest = Forest(Leaf(strategy), {strategy: Leaf(leaf)})
        (tmp_path / "f.mlgo").write_text(render({("g710", dtype): forest}))
        effects = {finding.effect for finding in check(tmp_path / "f.mlgo").findings} - {"clamped"}
        seen |= effects or {"obeyed"}
        if "crash" not in effects and sizes != own:
            ran = block_sizes(plan(function, forest, dtype))
            assert (ran == sizes) == (not effects), from_leaf(strategy, leaf)
    assert seen == {"obeyed", "ignored", "crash"}


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_a_cell_has_the_very_multiply_of_its_layer(planner, layout):
    plan, target = planner("g710"), Target("g710", layout, False)
    options = ShapeOptions(sources=["resnet50", "mobilenet-v2"], reader="acl", ip="g710", layout=layout)
    # A problem does not show Winograd's images, so there is one.
    layers = [
        as_acl_runs_it(replace(x, batch=1), target) for x in varied_layers("f32") if isinstance(x, Conv)
    ]
    for layer in {
        replace(layer, name="") for layer in (*layers, *(x for x, _ in load_workload(options).layers))
    }:
        if not isinstance(shape := lower_for_acl(layer, target), LeftOut):
            alone = plan(jobs.gemm(Problem(*shape[:3], b=shape[3]), layer=layer))
            assert multiply(alone) == multiply(plan(jobs.layer_function(layer))), layer
