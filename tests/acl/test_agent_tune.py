"""From a network to both files on real ACL, and then an application of the tests' own that loads them."""

import itertools
import json
import random
import re
import subprocess
from pathlib import Path

import pytest

from mlgo import Problem
from mlgo.gemm.config import ACL_DEFAULT, Candidate
from mlgo.gemm.layers import Dense, Lowered
from mlgo.learn.forest import deferring_forest
from mlgo.trees.dotmlgo import read_forests, render
from mlgo.trees.forest import Forest
from mlgo.trees.model import read_model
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

    assert (verdict["whole"]["fixed_layers"], verdict["left_out"]) == (1, [])
    assert 1 <= verdict["whole"]["gain"] <= verdict["gain"]

    # Whatever won, a file with a known choice shows that ACL obeys it, and that `verify` deploys nothing.
    forest = deferring_forest(Leaf(ACL_DEFAULT), {WIDE: "reshaped[2 3 3 2 2 0 0 1 0]"}, "f32")
    (tmp_path / "heuristics.mlgo").write_text(render({("g710", "f32"): forest}))
    sizes, misses = application()
    assert (sizes["wide"], bool(misses)) == ([3, 3], True)
    table = (tmp_path / "acl_tuner.csv").read_text()
    done = mlgo_cli("verify", "heuristics.mlgo", *flags, "--budget", "10s", fails=None)
    (verdict,) = json.loads(done.stdout)
    assert [problem["candidate"] for problem in verdict["problems"]] == [
        "reshaped[2 3 3 2 2 0 0 1 0]",
        ACL_DEFAULT,
    ]
    assert (done.returncode == 0, (tmp_path / "acl_tuner.csv").read_text()) == (verdict["passes"], table)


def test_two_networks_types_and_targets_go_into_one_file_that_outlives_an_upgrade(acl, tmp_path, mlgo_cli):
    (tmp_path / "net.onnx").write_bytes(NETWORK)
    (tmp_path / "small.onnx").write_bytes(model("float[1,32,16,16] x", "y = Conv(x, w)", w=(64, 32, 1, 1)))
    networks, dtypes, targets = ("net.onnx", "small.onnx"), ("f32", "qasymm8"), ("g710", "g76")
    runs = list(itertools.product(networks, dtypes, targets))
    random.Random(0).shuffle(runs)

    def trees():
        return read_forests(tmp_path / "heuristics.mlgo") if (tmp_path / "model.json").exists() else {}

    for network, dtype, ip in runs:
        others = {key: forest for key, forest in trees().items() if key != (ip, dtype)}
        flags = "--acl", acl, "--ip", ip, "--dtype", dtype, "--max-measurements", 12, "--budget", "12s"
        mlgo_cli("tune", network, *flags)
        assert trees().items() >= others.items()
    assert trees().keys() == set(itertools.product(targets, dtypes))
    assert any(entry.answers != {ACL_DEFAULT} for entry in read_model(tmp_path / "model.json"))
    mlgo_cli("check", "heuristics.mlgo")
    for name in networks:
        (tmp_path / name).unlink()  # the file has all that it needs of them
    for ip in targets:
        done = mlgo_cli("verify", "heuristics.mlgo", "--acl", acl, "--ip", ip, "--budget", "25s", "--json")
        raced = {(x["network"], x["dtype"]) for x in json.loads(done.stdout) if x["passes"] and x["layers"]}
        assert raced == set(itertools.product(networks, dtypes))

    # As if it had been tuned with an older release, whose work-group sizes no longer suit.
    stored, table = tmp_path / "model.json", tmp_path / "acl_tuner.csv"
    stored.write_text(re.sub(r'"kernels": "[^"]+"', '"kernels": "v21.02"', stored.read_text()))
    table.write_text(re.sub(r"(;\d+){3}", ";3;3;3", table.read_text()))
    done = mlgo_cli("tune", "--acl", acl, "--ip", "g710", "--max-measurements", 1, "--budget", "24s")
    assert "ACL's release has changed from 'v21.02'" in done.stderr
    rows = table.read_text().splitlines()[1:]
    assert all(row.endswith(";3;3;3") for row in rows if "_g76_" in row)
    assert any(not row.endswith(";3;3;3") for row in rows if "_g710_" in row)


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
