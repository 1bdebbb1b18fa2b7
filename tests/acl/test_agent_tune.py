"""From a network to both files on real ACL, and then an application of the tests' own that loads them."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from mlgo import Problem
from mlgo.gemm.config import ACL_DEFAULT, Candidate
from mlgo.gemm.layers import Dense, Lowered
from mlgo.learn.forest import deferring_forest
from mlgo.trees.dotmlgo import render
from mlgo.trees.forest import Forest
from mlgo.trees.tree import Leaf
from tests.shapes.test_onnx import model

WIDE, DENSE = Problem(784, 128, 64), Problem(1, 512, 196)
NETWORK = model(
    "float[1,64,28,28] x",
    """wide = Conv(x, w1, b1)
    active = Relu(wide)
    direct = Conv<strides=[4,4]>(active, w2, b2)
    flat = Flatten(direct)
    dense = Gemm<transB=1>(flat, w3, b3)""",
    w1=(128, 64, 1, 1), b1=(128,), w2=(4, 128, 1, 1), b2=(4,), w3=(512, 196), b3=(512,),
)  # fmt: skip


@pytest.fixture
def application(compile_with_acl, tmp_path):
    """Runs it in a fresh process. Returns the block sizes of each layer's multiply, and the misses."""
    program = compile_with_acl(Path(__file__).parents[1] / "fixtures" / "application.cpp")

    def run():
        printed = subprocess.run([program], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
        sizes = {
            line.split()[0]: [int(re.search(rf"-D{size}=(\d+)", line)[1]) for size in ("N0", "K0")]
            for line in printed.splitlines()
            if "-DGEMM_MM_" in line
        }
        return sizes, re.findall("^miss (.*)", printed, re.MULTILINE)

    return run


def test_one_command_gives_both_files_and_an_application_obeys_them(
    acl, ssh, application, tmp_path, mlgo_cli
):
    (tmp_path / "net.onnx").write_bytes(NETWORK)
    (tmp_path / "acl_tuner.csv").write_text(theirs := "lws\nanother_kernel_g710_MP2;8;1;1\n")
    flags = "net.onnx", "--acl", acl, "--ssh", "board", "--ip", "g710", "--json"
    done = mlgo_cli("tune", *flags, "--max-measurements", 14, "--budget", "45s")
    (verdict,) = json.loads(done.stdout)
    assert (verdict["reason"], verdict["layers"], verdict["surprises"]) == (None, 2, [])
    assert verdict["verdict"] != "slower"
    assert {problem["baseline"] for problem in verdict["problems"]} == {"acl-default"}
    assert verdict["kernels_built"]["baseline"] >= 5
    assert "`general`" not in done.stderr
    assert "set_target(GPUTarget::G710)" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "acl_tuner.csv").read_text().startswith(theirs)
    assert application()[1] == []

    # Whatever won, a file with a known choice shows that `verify` tunes for it and that ACL takes both.
    forest = deferring_forest(Leaf(ACL_DEFAULT), {WIDE: "reshaped[2 3 3 2 2 0 0 1 0]"}, "f32")
    (tmp_path / "heuristics.mlgo").write_text(render({("g710", "f32"): forest}))
    sizes, misses = application()
    assert (sizes["wide"], bool(misses)) == ([3, 3], True)
    (verdict,) = json.loads(mlgo_cli("verify", "heuristics.mlgo", *flags, "--budget", "10s").stdout)
    assert [problem["candidate"] for problem in verdict["problems"]] == [
        "reshaped[2 3 3 2 2 0 0 1 0]",
        ACL_DEFAULT,
    ]
    assert application() == (sizes, [])


def test_a_layer_that_acl_lowers_otherwise_is_raced_as_it_runs_and_named(open_agent):
    bench, layer = open_agent(), Dense(name="odd", rows=1, inputs=196, outputs=512)
    mistaken, label = Problem(2, 512, 196), "reshaped-only-rhs[1 3 3 1 0 1 0]"
    bench.use_layers([Lowered(layer, mistaken)])
    file = render({("g710", "f32"): deferring_forest(Leaf(ACL_DEFAULT), {DENSE: label}, "f32")})
    application = bench.application(file, {})
    assert application.choice(mistaken, ACL_DEFAULT) == label
    assert application.deployment("f32", {mistaken: ACL_DEFAULT}).surprises == ["odd"]


def test_an_answer_that_acl_ignores_is_raced_as_its_own_choice(open_agent):
    label = Candidate("reshaped-only-rhs[9 4 4 1 1 1 0]")
    strategy = label.config.strategy
    forest = Forest(Leaf(strategy), {strategy: Leaf(label.config.leaf)})
    application = open_agent().application(render({("g710", "f32"): forest}), {})
    assert application.choice(DENSE, label) == ACL_DEFAULT
