import json
import sys

import pytest

from mlgo import MlgoError, Problem
from mlgo.gemm.layers import Omission
from mlgo.tables.shapes import read_shapes
from tests.shapes.workloads import workload_of

NETWORKS = ["resnet50", "mobilenet-v2", "bert-base", "decoder-prefill", "decoder-decode"]


def multiply_adds(*arguments, **options):
    problems = workload_of(*arguments, **options).problems
    return sum(p.m * p.n * p.k * p.b * usage.count for p, usage in problems.items())


def test_bert_has_the_arithmetic_of_its_formula():
    seq, width = 384, 768
    expected = 12 * (12 * seq * width**2 + 2 * seq**2 * width) + width**2
    assert multiply_adds(["bert-base"], dims=["seq=384", "batch=2"]) == 2 * expected


def test_a_decoder_step_reads_each_weight_once():
    # TinyLlama has 1,100,048,384 parameters, less an embedding and 45 norms, which multiply no matrix.
    weights = 1_100_048_384 - 32000 * 2048 - 45 * 2048
    assert multiply_adds(["decoder-decode"], dims=["seq=100"]) == weights + 22 * 2 * 100 * 2048


def test_mobilenet_has_the_weights_of_the_published_network():
    workload = workload_of(["mobilenet-v2"])
    # 3,504,872 parameters, less its depthwise kernels, batch norms and the classifier's bias.
    assert (
        sum(p.n * p.k * u.count for p, u in workload.problems.items()) == 3_504_872 - 64_224 - 34_112 - 1000
    )
    assert [layer.omission for layer in workload.left_out] == [Omission.NO_GEMM] * 17


def test_general_is_the_union_and_more_yet_light():
    general = workload_of(["general"]).problems
    networks = workload_of(NETWORKS).problems
    extra = set(general) - set(networks)
    assert set(networks) < set(general)
    assert 200 <= len(general) <= 250
    assert sum(problem.flops for problem in general) < 150e9
    assert sum(problem.n % 2 for problem in extra) > 20
    assert {len(str(problem.m)) for problem in extra} == {1, 2, 3, 4, 5}


def test_each_dtype_is_lowered_by_its_own_rules():
    problems = workload_of(["resnet50"], dtypes=["float32", "FP16"], reader="acl", ip="g710").problems
    assert (
        problems[Problem(196, 64, 64, b=36)].count == problems[Problem(3136, 64, 576, dtype="f16")].count == 3
    )
    assert Problem(3136, 64, 576) not in problems


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("resnet51", {}, "resnet51 is neither.*resnet50, mobilenet-v2, bert-base"),
        ("resnet50", {"dims": ["batch"]}, "--dim batch: give a name"),
        ("resnet50", {"dims": ["batch=-1"]}, "--dim batch=-1"),
        ("resnet50", {"dims": ["batch=0"]}, "no GEMM to tune:\n  54 left out: empty"),
        ("resnet50", {"dtypes": ["f16,f32"]}, "the dtype is 'f16,f32'"),
        ("resnet50", {"dtypes": ["bf16"], "reader": "acl"}, "ACL's trees are for f32, f16, qasymm8 only"),
    ],
)
def test_bad_arguments(source, options, cause):
    with pytest.raises(MlgoError, match=cause):
        workload_of([source], **options)


def test_a_foreign_file(load):
    with pytest.raises(MlgoError, match=r"model\.pt is of no kind"):
        load(b"PK\3\4\0\0", "model.pt")


@pytest.mark.parametrize("extra", ["onnx", "tflite"])
def test_a_missing_extra_gives_the_install_command(load, monkeypatch, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(MlgoError, match=rf'model.{extra} needs.*pip install "\.\[{extra}\]"'):
        load(b"", f"model.{extra}")


def test_the_command(mlgo_cli, tmp_path):
    done = mlgo_cli("shapes", "mobilenet-v2", "--json", "-o", "out.csv", "--dim", "seq=3")
    assert json.loads(done.stdout)[0] == {"m": 12544, "n": 32, "k": 27, "b": 1, "dtype": "f32", "count": 1}
    assert read_shapes(tmp_path / "out.csv") == workload_of(["mobilenet-v2"]).problems
    for said in (
        "Each convolution is taken as one GEMM",
        "Left out 17 layers: depthwise",
        "--dim seq is unused",
        "Next: mlgo tune out.csv",
    ):
        assert said in done.stderr

    (tmp_path / "two.csv").write_text("m,n,k,count,name\n1,1,1,1,\x1b[31m\n1,1,1,0003,b\n2,2,3,1,big\n")
    done = mlgo_cli("shapes", "two.csv", "--for", "acl")
    assert "Next: mlgo tune two.csv --acl DIR" in done.stderr
    lines = done.stdout.splitlines()
    assert [line.split()[5:] for line in lines[1:3]] == [
        ["1", "75.0%", "big"],
        ["4", "25.0%", "\\x1b[31m,", "b"],
    ]
    assert "overwrite an input" in mlgo_cli("shapes", "two.csv", "-o", "two.csv", fails=True).stderr
