import gzip
import json
from pathlib import Path

import pytest

from mlgo import FormatError, MlgoError, Problem
from mlgo.gemm.layers import Omission
from mlgo.store.records import Usage
from tests.shapes.profiles import document, entry, event

DATA = Path(__file__).parents[1] / "data"
RECORDED = (DATA / "armnn/details.json").read_text()
CONVOLUTIONS = [(96, 8, 27, 2), (96, 16, 8, 2)]


def conv(backend="Cl", method="GEMM", layout="NHWC"):
    image, weights = (
        ((1, 56, 56, 64), (64, 3, 3, 64)) if layout == "NHWC" else ((1, 64, 56, 56), (64, 64, 3, 3))
    )
    descriptor = ("Convolution Method", method), ("Padding(T,L,B,R)", "(1,1,1,1)"), ("DataLayout", layout)
    return entry(
        f"{backend}Convolution2d", 1, {"Input 0": image, "Input 1": weights, "Output 0": image}, descriptor
    )


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(RECORDED, id="as recorded"),
        pytest.param((DATA / "armnn/details_only.json").read_bytes(), id="details only"),
        pytest.param(f'Info: "x {{ [\nout: [1 2\n{RECORDED}Info: }} bye\n' * 3, id="several, in a log"),
        pytest.param(RECORDED.replace("\n", "\r\n").replace("\t", "    "), id="pasted"),
        pytest.param(json.dumps(json.loads(RECORDED)), id="on one line"),
        pytest.param(RECORDED.encode().replace(b"dense_", b'\xff\0"}'), id="stray bytes"),
        pytest.param(RECORDED.replace('"NHWC"\n', '"NHWC",\nWarning: "a" ]\n'), id="trailing comma"),
        pytest.param(gzip.compress(RECORDED.encode()), id="gzip"),
    ],
)
def test_a_recorded_profile(load, content):
    assert [(p.shape, usage.count) for p, usage in load(content).problems.items()] == [
        (s, 1) for s in CONVOLUTIONS
    ]


def test_layers_are_named_and_none_vanishes(load):
    workload = load((DATA / "armnn/quote_in_name.txt").read_bytes())
    assert [usage.names for usage in workload.problems.values()] == [('a"b\\c',), ("conv1x1",)]
    assert [layer.name for layer in workload.left_out] == ["depthwise", "deconv", "matmul", "dense"]


def test_the_layers_that_only_a_gpu_details(load):
    deconv = {"Input 0": (2, 8, 12, 16), "Output 0": (2, 16, 24, 4), "Weights 0": (4, 2, 2, 16)}
    matmul = {"Input 0": (2, 24, 64), "Input 1": (2, 5, 64), "Output 0": (2, 24, 5)}
    twice = entry("ClBatchMatMul", 2, matmul, [("TransposeX", "false"), ("TransposeX", "true")])
    text = document(
        [
            entry("ClTransposeConvolution2d", 1, deconv, [("Stride(X,Y)", "(2,2)"), ("DataLayout", "NHWC")]),
            twice,
            twice,
            entry("ClFullyConnected", 3, {"Input 0": (2, 24, 5), "Input 1": (10, 120), "Output 0": (2, 10)}),
            entry("ClDepthwiseConvolution", 4, {}),
            entry("ClSoftmax", 5, {}),
        ]
    )
    found = [(p.shape, usage.count) for p, usage in load(text).problems.items()]
    assert found == [((96, 16, 16, 2), 1), ((24, 5, 64, 2), 1), ((2, 10, 120, 1), 1)]
    assert [layer.omission for layer in load(text).left_out] == [Omission.NO_GEMM]
    assert [p.shape for p in load(text, reader="acl").problems] == [(96, 16, 16, 2), (2, 10, 120, 1)]


def test_entries_with_no_guid_each_count(load):
    def tensor(shape):
        return {"Shape": shape, "DataType": "Float16"}

    tensors = {"Input 0": tensor("[3,4,5]"), "Input 1": tensor("[5,6]"), "Output 0": tensor("[3,4,6]")}
    graph = [{"Name": "ClBatchMatMulWorkload_Construct", **tensors, "Reason": 'a "b" {'}] * 2
    problems = load(json.dumps({"ArmNN": {"Graph": graph}}, indent=2)).problems
    assert {p: usage.count for p, usage in problems.items()} == {Problem(4, 6, 5, b=3, dtype="f16"): 2}


def test_details_as_21_08_printed_them(shapes):
    old = conv().replace("\t{\n", "", 1).replace('Construct",', 'Construct" {')
    assert shapes(f"{old}\n{document(events=[event('ClConvolution2dWorkload', 1, [1])])}") == [
        (3136, 64, 576, 1)
    ]


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_the_method_of_the_gpu_is_trusted(shapes, layout):
    def lowered(*arguments):
        return shapes(document([conv(*arguments, layout)]), reader="acl", ip="g710")

    assert lowered("Cl", "GEMM") == [(3136, 64, 576, 1)]
    assert lowered("Cl", "Winograd") == lowered("Neon", "GEMM") == [(196, 64, 64, 36)]
    with pytest.raises(MlgoError, match="indirect"):
        lowered("Cl", "Unknown")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(
            (DATA / "armnn/no_details.txt").read_bytes(), "-e --output-network-details", id="events"
        ),
        pytest.param(RECORDED[:900], "truncated", id="cut"),
        pytest.param(RECORDED.replace("[8,3,3,3]", "[8,3]"), "details of conv3x3 are damaged", id="shape"),
        pytest.param(RECORDED.replace("NHWC", "HWNC"), "unknown DataLayout", id="layout"),
        pytest.param('"Graph":' + "[" * 10_000, "nests deeper", id="deep"),
    ],
)
def test_a_profile_with_no_usable_shapes_says_why(load, content, cause):
    with pytest.raises(MlgoError, match=f"source.*{cause}"):
        load(content)


def test_a_profile_cut_after_its_details_is_read_and_said_to_be_cut(load):
    workload = load(RECORDED[:5000])
    assert [problem.shape for problem in workload.problems] == CONVOLUTIONS
    assert any("truncated" in line for line in workload.assumed)


def test_a_recorded_tuner_file(load):
    assert set(map(str, load((DATA / "acl_tuner/acl_tuner.csv").read_bytes()).problems)) == {
        *("100,100,30,1 f32", "49,64,32,1 f32", "1,256,128,1 f16", "2,4,64,1 f32"),
        *("100,100,30,3 f32", "64,48,32,1 f32", "64,48,32,2 f32", "64,48,32,1 qasymm8"),
    }


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (
            "gemm_mm_reshaped_only_rhs_t_no_pad_y_add_bias_broadcast_bias_3di_3do_f16_56_64_576_28_4_4_4_2_true",
            Problem(56 * 28, 64, 576, dtype="f16"),
        ),
        (
            "gemm_mm_reshaped_lhs_t_rhs_nt_f16_mixed_precision_9_8_7_6_4_4_4_1_1_true_true",
            Problem(9, 8, 7, b=6, dtype="f16"),
        ),
        ("gemmlowp_mm_native__dot8_3do_7_32_16_5_2_4_16", Problem(35, 32, 16, dtype="qasymm8")),
        ("gemm_mm_reshaped_only_rhs_nt_mmul_texture_f32_64_48_32_4_4_1", Problem(64, 48, 32)),
    ],
)
def test_ids_written_from_the_source_of_acl(load, kernel, problem):
    assert load(f"{kernel}_5th Gen_MP7;8;1;1;0\r\n").problems == {problem: Usage()}


def test_a_truncated_tuner_file(load):
    with pytest.raises(FormatError, match="line 2: a truncated"):
        load("lws\ngemm_mm_native_f32_64_48_32_2")
