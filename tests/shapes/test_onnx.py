import math
from pathlib import Path

import numpy as np
import pytest

from mlgo import MlgoError
from tests.shapes.workloads import workload_of

onnx = pytest.importorskip("onnx", reason="needs the onnx extra")
LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


def model(inputs, body, functions="", **weights):
    """A model from ONNX's text syntax. A weight is an array, or the shape of one in an absent file."""
    header = '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1, "own": 1]>'
    built = onnx.parser.parse_model(f"{header} g ({inputs}) => () {{ {body} }} {functions}")
    for name, weight in weights.items():
        if isinstance(weight, tuple):
            tensor = built.graph.initializer.add(name=name, dims=weight, data_type=onnx.TensorProto.FLOAT)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="absent.bin")
        else:
            built.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(weight), name))
    return built.SerializeToString()


@pytest.mark.skipif(not LIGHT.is_dir(), reason="this onnx release has no light models")
@pytest.mark.parametrize("name", ["resnet50", "bvlc_alexnet", "shufflenet", "inception_v2"])
def test_multiply_adds_equal_a_count_from_the_tensors(name):
    path = LIGHT / f"light_{name}.onnx"
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), data_prop=True).graph
    infos = (*graph.input, *graph.value_info, *graph.output)
    shape = {i.name: [axis.dim_value for axis in i.type.tensor_type.shape.dim] for i in infos}
    # Each output value takes one multiply-add for each weight of its channel.
    expected = sum(
        math.prod(shape[node.output[0]]) * math.prod(shape[node.input[1]]) // shape[node.output[0]][1]
        for node in graph.node
        if node.op_type in ("Conv", "Gemm") and shape[node.input[1]][1] > 1
    )
    counts = {p: usage.count for p, usage in workload_of([str(path)]).problems.items()}
    assert sum(p.m * p.n * p.k * p.b * count for p, count in counts.items()) == expected
    if name == "resnet50":
        assert counts == {p: usage.count for p, usage in workload_of([name]).problems.items()}


def test_six_layers_with_uneven_axes(load):
    body = """a = Conv<strides=[2,1], pads=[0,1,1,1]>(x, w1)
        b = Conv<group=8, pads=[1,1,1,1]>(a, w2)
        c = Conv(b, w3)
        d = ConvTranspose<strides=[2,2]>(c, w4)
        e = Reshape(d, to)
        t = Transpose<perm=[0,2,1]>(y)
        f = MatMul(e, t)
        g = Flatten(f)
        h = Gemm<transB=1>(g, w5)"""
    weights = {
        "w1": (8, 3, 3, 3),
        "w2": (8, 1, 3, 3),
        "w3": (16, 8, 1, 1),
        "w4": (16, 4, 2, 2),
        "w5": (10, 120),
    }
    workload = load(model("float[2,3,16,12] x, float[2,5,64] y", body, to=[0, 24, -1], **weights))
    expected = [(96, 8, 27, 2), (96, 16, 8, 2), (96, 16, 16, 2), (24, 5, 64, 2), (2, 10, 120, 1)]
    assert [problem.shape for problem in workload.problems] == expected
    assert [layer.name for layer in workload.left_out] == ["b"]


@pytest.mark.parametrize(
    ("x", "node", "w", "shape"),
    [
        ("3,8,9,11", "Conv<group=2, dilations=[2,1]>", (6, 4, 3, 2), (5 * 10, 3, 24, 6)),
        ("1,4,9,11", 'Conv<auto_pad="SAME_UPPER", strides=[2,3]>', (6, 4, 3, 3), (5 * 4, 6, 36, 1)),
        ("1,4,9,11", 'Conv<auto_pad="VALID">', (6, 4, 3, 3), (7 * 9, 6, 36, 1)),
        ("1,1,20", "Conv<strides=[2], pads=[1,1]>", (6, 1, 3), (10, 6, 3, 1)),
        ("1,2,4,5,6", "Conv", (7, 2, 3, 3, 3), (2 * 3 * 4, 7, 54, 1)),
        ("1,8,5,6", "ConvTranspose<group=2, strides=[2,2]>", (8, 3, 4, 4), (30, 48, 4, 2)),
        ("5,3", "Gemm<transA=1>", (5, 7), (3, 7, 5, 1)),
        ("2,1,3,5", "MatMul", (4, 5, 7), (3, 7, 5, 8)),
        ("2,3,5", "MatMul", (5, 7), (6, 7, 5, 1)),
        ("5", "MatMul", (4, 5, 7), (1, 7, 5, 4)),
        ("3,5", "MatMul", (5,), (3, 1, 5, 1)),
    ],
)
def test_one_operator(shapes, x, node, w, shape):
    assert shapes(model(f"float[{x}] x", f"y = {node}(x, w)", w=w)) == [shape]


def test_auto_pad_reaches_the_rules_of_acl(shapes):
    def stem(mode):
        return model(
            "float[1,3,224,224] x", f'y = Conv<auto_pad="{mode}", strides=[2,2]>(x, w)', w=(32, 3, 3, 3)
        )

    assert shapes(stem("SAME_UPPER"), reader="acl") == [(12544, 32, 27, 1)]
    with pytest.raises(MlgoError, match="direct"):
        shapes(stem("SAME_LOWER"), reader="acl")


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("y = QLinearConv(x, s, z, w, s, z, s, z)", "16,6,4,1 qasymm8"),
        ("y = ConvInteger(x, w)", "16,6,4,1 qasymm8"),
        ("y = QLinearMatMul(x, s, z, v, s, z, s, z)", "16,5,4,1 qasymm8"),
        ("y = MatMulInteger(x, v)", "16,5,4,1 qasymm8"),
        ("a = DequantizeLinear(x, s) b = DequantizeLinear(w, s) y = Conv(a, b)", "16,6,4,1 qasymm8"),
        ("a = Cast<to=1>(x) b = DequantizeLinear(w, s) y = Conv(a, b)", "16,6,4,1 f32"),
        ("a = Cast<to=10>(x) b = Cast<to=10>(v) y = MatMul(a, b)", "16,5,4,1 f16"),
        (
            """a = com.microsoft.QLinearAdd(x, s, z, x, s, z, s, z)
            b = com.microsoft.QLinearGlobalAveragePool<channels_last=0>(a, s, z, s, z)
            c = Flatten(b)
            y = com.microsoft.QGemm(c, s, z, v, s, z)""",
            "1,5,4,1 qasymm8",
        ),
    ],
)
def test_quantised_forms(load, body, problem):
    weights = {"w": np.zeros((6, 4, 1, 1), np.uint8), "v": np.zeros((4, 5), np.uint8)}
    content = model("uint8[1,4,4,4] x", body, s=np.float32(1), z=np.uint8(0), **weights)
    assert list(map(str, load(content).problems)) == [problem]


ATTENTION = model(
    "float[batch,seq,32] x",
    """q = MatMul(x, w)
    s = Shape(q)
    outer = Slice(s, zero, two)
    width = Gather(s, two)
    head = Div(width, four)
    free = Equal(minus, minus)
    heads = Where(free, four, minus)
    to = Concat<axis=0>(outer, heads, head)
    r = Reshape(q, to)
    a = Transpose<perm=[0,2,1,3]>(r)
    b = Transpose<perm=[0,2,3,1]>(r)
    y = MatMul(a, b)""",
    w=(32, 32),
    zero=[0],
    two=[2],
    four=[4],
    minus=[-1],
)


def test_shapes_computed_in_the_graph(shapes):
    expected = [(10, 32, 32, 1), (5, 5, 8, 8), (14, 32, 32, 1), (7, 7, 8, 8)]
    assert shapes(ATTENTION, dims=["batch=2", "seq=5,7"]) == expected


def test_an_unbound_axis_is_named(shapes):
    with pytest.raises(MlgoError, match=r"no size: seq\. Bind them with --dim seq=N$"):
        shapes(ATTENTION, dims=["batch=2"])
    nameless = model("float[?,?,5] x", "y = MatMul(x, w)", w=(5, 7))
    with pytest.raises(MlgoError, match="--dim batch=N --dim x:1=N"):
        shapes(nameless)
    assert shapes(nameless, dims=["batch=2", "x:1=3"]) == [(6, 7, 5, 1)]


def test_functions_branches_and_nodes_out_of_order(shapes):
    function = (
        '<domain: "own", opset_import: ["": 17]> Twice (a, b) => (d) { c = MatMul(a, b) d = MatMul(c, b) }'
    )
    body = """z = MatMul(u, v)
    y = own.Twice(x, w)
    u = If(yes) <then_branch = t () => (p) { p = Transpose(y) },
        else_branch = e () => (q) { q = MatMul(w, w) }>"""
    assert shapes(model("float[3,5] x", body, function, w=(5, 5), v=(3, 2), yes=True)) == [
        (3, 5, 5, 1),
        (5, 2, 3, 1),
    ]


def test_a_layer_that_cannot_be_sized_is_listed_with_the_cause(load):
    body = """a = MatMul(x, w)
    b = own.Mystery(a)
    c = Relu(b)
    d = MatMul(c, w)
    e = Einsum<equation="ij,jk->ik">(x, w)
    f = If(maybe) <then_branch = t () => (p) { p = MatMul(x, w) },
        else_branch = e () => (q) { q = Relu(x) }>"""
    left_out = {
        layer.name: layer.reason for layer in load(model("float[3,5] x, bool maybe", body, w=(5, 5))).left_out
    }
    assert list(left_out) == ["d", "e", "p"]
    assert "Mystery b: not a standard operator" in left_out["d"]
    assert "depends on the data" in left_out["p"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(ATTENTION[:200], "truncated", id="cut"),
        pytest.param(b"", "truncated or not an ONNX model", id="empty"),
        pytest.param(b"<html></html>", "not an ONNX model", id="foreign"),
        pytest.param(model("float[3] x", "y = Relu(x)"), "has no GEMM", id="no GEMM"),
        pytest.param(model("double[3,3] x", "y = MatMul(x, x)"), "of type double", id="double"),
        pytest.param(model("float[3,3] x", "y = MatMul(x, z) z = Relu(y)"), "not a valid ONNX", id="cycle"),
        pytest.param(
            model("float[1,3,4,4] x", "y = Conv<group=0>(x, w)", w=(2, 3, 1, 1)), "", id="no groups"
        ),
    ],
)
def test_what_cannot_be_read_says_why(load, content, cause):
    with pytest.raises(MlgoError, match=f"(?s)model.onnx.*{cause}"):
        load(content, "model.onnx")


def test_a_layer_takes_the_bias_and_the_activation_that_follow_it_alone(tmp_path):
    body = """a = Conv(x, w) a1 = BatchNormalization(a, c, c, c, c) a2 = Relu(a1)
        b = Conv(a2, w, c) b1 = Sigmoid(b) b2 = Mul(b, b1)
        d = MatMul(y, v) d1 = Add(d, c) d2 = Clip(d1)
        e = MatMul(d2, v) e1 = Add(e, y) e2 = Relu(e1)
        f = com.microsoft.FusedConv<activation="Tanh">(x, w)"""
    weights = {"w": (16, 16, 1, 1), "c": (16,), "v": (16, 16)}
    (tmp_path / "m.onnx").write_bytes(model("float[1,16,8,8] x, float[1,16] y", body, **weights))
    layers = workload_of([str(tmp_path / "m.onnx")], reader="acl").layers
    assert [(layer.bias, layer.activation) for layer, _ in layers] == [
        (True, "relu"), (True, None), (True, "clip"), (False, None), (False, "tanh"),
    ]  # fmt: skip
