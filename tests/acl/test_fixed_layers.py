"""The layers that no file can change: their times, and their work-group sizes."""

import re
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from mlgo.acl.files import format_work_groups
from mlgo.benches.acl.bench import open_acl_bench
from mlgo.gemm.config import ACL_DEFAULT
from mlgo.gemm.layers import SIGNED, Conv, Lowered, Omission
from mlgo.learn.forest import deferring_forest
from mlgo.options import BenchOptions
from mlgo.trees.dotmlgo import render
from mlgo.trees.tree import Leaf
from tests.shapes.onnx_models import model
from tests.shapes.workloads import workload_of

FILE = render({("g710", "f32"): deferring_forest(Leaf(ACL_DEFAULT), {}, "f32")})
NETWORK = model(
    "float[1,64,28,28] x, float[1,8,12,10] y",
    """wide = Conv(x, w1, b1)
    active = Relu(wide)
    direct = Conv<strides=[4,4]>(active, w2, b2)
    flat = Flatten(direct)
    dense = Gemm<transB=1>(flat, w3, b3)
    depthwise = Conv<group=8, strides=[2,1], dilations=[1,2], pads=[1,2,1,2]>(y, w4, b4)
    again = Conv<group=8, strides=[2,1], dilations=[1,2], pads=[1,2,1,2]>(y, w4, b4)""",
    w1=(128, 64, 1, 1), b1=(128,), w2=(4, 128, 1, 1), b2=(4,), w3=(512, 196), b3=(512,),
    w4=(16, 1, 3, 3), b4=(16,),
)  # fmt: skip
DEPTHWISE = Conv(
    name="plain", batch=1, size=(12, 10), output_size=(12, 10), inputs=8, outputs=8, groups=8,
    kernel=(3, 3), padding=(1, 1, 1, 1), layout="nhwc",
)  # fmt: skip


def deployed(bench, layers, dtype="f32"):
    bench.use_layers([Lowered(layer, None) for layer in layers])
    return bench.application("", {}).deployment(dtype, {})


def test_they_are_timed_and_an_application_finds_their_rows(open_agent, compile_with_acl, tmp_path):
    (tmp_path / "net.onnx").write_bytes(NETWORK)
    bench = open_agent()
    bench.use_layers(workload_of([str(tmp_path / "net.onnx")], reader="acl", ip="g710").layers)
    found = bench.application(FILE, {}).deployment("f32", {})
    times = dict(found.fixed_us)
    assert (list(times), found.untimed, found.surprises) == (["direct", "depthwise", "again"], [], [])
    assert min(times.values()) > 0
    assert times["again"] == times["depthwise"]

    program = compile_with_acl(Path(__file__).parents[1] / "fixtures" / "application.cpp")
    (tmp_path / "heuristics.mlgo").write_text(FILE)

    def run(table):
        (tmp_path / "acl_tuner.csv").write_text(format_work_groups(table))
        command = [program, "depthwise"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    assert sorted(re.findall("^miss (.*)", run({}), re.MULTILINE)) == sorted(found.work_groups)
    programs = run(found.work_groups).splitlines()
    assert {line.split()[0] for line in programs} == {"wide", "direct", "dense", "depthwise"}  # and no miss
    assert found.programs == (len(programs), len(programs))


@pytest.mark.parametrize(
    ("dtype", "own", "word"),
    [
        ("f32", "f32", "F32"),
        ("f16", "f16", "F16"),
        ("qasymm8", "qasymm8", "QASYMM8"),
        ("qasymm8", SIGNED, "QASYMM8_SIGNED"),
    ],
)
def test_a_depthwise_layer_runs_in_each_type_and_layout(open_agent, dtype, own, word):
    plain = replace(DEPTHWISE, dtype=own, activation="clip")
    layers = [
        plain,
        replace(plain, name="nchw", layout="nchw", outputs=16, per_channel=True, activation="hard_swish"),
        replace(plain, name="one channel", inputs=1, groups=1, method="depthwise", bias=False, batch=2),
    ]
    found = deployed(open_agent(), layers, dtype)
    assert ([name for name, _ in found.fixed_us], found.untimed) == (["plain", "nchw", "one channel"], [])
    for inputs, outputs in (8, 8), (8, 16), (1, 8):
        assert any(f"_{inputs}_10_12_{outputs}_10_12_{word}_g710" in row for row in found.work_groups)


def test_one_that_cannot_run_says_why_and_spoils_no_other(open_agent):
    layers = [
        replace(DEPTHWISE, name="grouped", groups=2),
        replace(DEPTHWISE, name="huge", batch=10**6),
        replace(DEPTHWISE, name="empty", batch=0),
        replace(DEPTHWISE, name="of another type", dtype="f16"),
        DEPTHWISE,
    ]
    found = deployed(open_agent(), layers)
    assert [name for name, _ in found.fixed_us] == ["plain"]
    causes = {"grouped": "NHWC", "huge": "too large for ACL", "empty": "ACL cannot run it"}
    assert [(x.name, causes[x.name] in x.reason, x.omission) for x in found.untimed] == [
        (name, True, Omission.NO_GEMM) for name in causes
    ]


@pytest.mark.parametrize(
    ("fault", "timed", "causes"),
    [("overrun", ["plain"], ["killed after"]), ("break", [], ["device was lost"] * 2)],
)
def test_a_hang_a_lost_device_and_want_of_memory_raise_nothing(board, fault, timed, causes):
    board.install("cat", "echo 'MemTotal: 1000000 kB'")
    board.play(faults={2: fault})
    layers = [replace(DEPTHWISE, name="bad", batch=2), DEPTHWISE, replace(DEPTHWISE, batch=10**5)]
    with closing(open_acl_bench(str(board.folder), BenchOptions())) as bench:
        found = deployed(bench, layers)
    assert [name for name, _ in found.fixed_us] == timed
    for layer, cause in zip(found.untimed, [*causes, "half of the device's memory"], strict=True):
        assert cause in layer.reason
