import math
from pathlib import Path

import numpy as np
import pytest

from mlgo import MlgoError
from mlgo.gemm.layers import Omission
from tests.shapes.onnx_models import counts, model, onnx
from tests.shapes.workloads import workload_of

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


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
    found = {p: usage.count for p, usage in workload_of([str(path)]).problems.items()}
    assert sum(p.m * p.n * p.k * p.b * count for p, count in found.items()) == expected
    if name == "resnet50":
        assert found == {p: usage.count for p, usage in workload_of([name]).problems.items()}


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
    assert [(layer.name, layer.omission) for layer in workload.left_out] == [("b", Omission.NO_GEMM)]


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
    b = own.MysteryPool(a)
    d = MatMul(b, w)
    e = own.SparseAttention(x, w)
    f = If(maybe) <then_branch = t () => (p) { p = MatMul(x, w) },
        else_branch = e () => (q) { q = Relu(x) }>
    after = MatMul(f, w)"""
    workload = load(model("float[3,5] x, bool maybe", body, w=(5, 5)))
    left_out = {layer.name: layer.reason for layer in workload.left_out}
    assert list(left_out) == ["b", "d", "e", "p"]
    assert "MysteryPool b: not a standard operator" in left_out["d"]
    assert "depends on the data" in left_out["p"]
    assert counts(workload) == {(3, 5, 5, 1): 2}
    assert "has 1 layer that only a run can size" in workload.assumed[-1]
    assert "(x, maybe), and add --input" in workload.assumed[-1]


def test_an_unknown_operator_keeps_the_layers_after_it_and_says_how(load):
    body = "a = own.Mystery(x) b = Relu(a) fits = MatMul(b, w) narrower = MatMul(b, v)"
    content = model("float[3,5] x", body, w=(5, 7), v=(4, 7))
    workload = load(content)
    assert counts(workload) == {(3, 7, 5, 1): 1}
    assert "Mystery is taken to keep the shape of its first input" in workload.assumed[-1]
    assert [(x.name, "Mystery a" in x.reason) for x in workload.left_out] == [
        ("a", False),
        ("narrower", True),
    ]
    for name, shape, found in [("a", ["rows", 4], (3, 7, 4, 1)), ("b", [9, 5], (9, 7, 5, 1))]:
        declared = onnx.ModelProto.FromString(content)
        declared.graph.value_info.append(onnx.helper.make_tensor_value_info(name, 1, shape))
        assert counts(load(declared.SerializeToString())) == {found: 1}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("greaterorequal_opset14", [(8, 32, 16, 1)]),
        ("split_to_sequence", [(8, 32, 16, 1)]),
        ("groupnorm18", [(64, 16, 8, 1)]),
        ("function_other_opset", [(8, 16, 16, 1), (8, 32, 16, 1)]),
        ("gqa_window", [(1, 64, 16, 2), (1, 16, 64, 2)]),
        ("ceil_pool", [(9, 16, 8, 1)]),
    ],
)
def test_shapes_are_those_of_a_run_where_inference_has_none_or_others(name, expected):
    workload = workload_of([str(Path(__file__).parents[1] / f"data/networks/{name}.onnx")])
    assert (list(counts(workload)), workload.left_out) == (expected, [])


def test_a_value_that_only_a_run_gives_still_sets_a_shape(shapes):
    body = """s = Shape(x) big = GreaterOrEqual(s, four) to = Where(big, four, minus)
    r = Reshape(x, to) y = MatMul(r, w)"""
    assert shapes(model("float[3,8] x", body, opset=14, four=[4, 4], minus=[-1, -1], w=(4, 7))) == [
        (6, 7, 4, 1)
    ]


@pytest.mark.parametrize(
    "node",
    [
        "i = NonZero(v) r = Gather(x, i)",
        "u = Unique(v) i = Cast<to=7>(u) r = Gather(x, i)",
        "r = Slice(x, start, end)",
        "n = RandomUniform<shape=[1], high=6.0>() e = Cast<to=7>(n) r = Slice(x, zero, e)",
        "i = NonMaxSuppression(boxes, scores, most, overlap) r = Gather(x, i)",
    ],
)
def test_a_run_on_made_up_values_never_sizes_what_the_data_decides(load, node):
    inputs = (
        "float[6,5] x, float[6] v, int64[1] start, int64[1] end, float[1,50,4] boxes, float[1,1,50] scores"
    )
    weights = {"w": (5, 7), "zero": [0], "most": [5], "overlap": np.float32([0.5])}
    with pytest.raises(MlgoError, match=r"no GEMM to tune:\n  1 left out: .* depends on the data"):
        load(model(inputs, f"{node} y = MatMul(r, w)", **weights))


def test_a_product_of_two_constants_is_no_layer_but_one_of_noise_is(load):
    body = "w = MatMul(p, q) y = MatMul(x, w) noise = RandomNormalLike(p) z = MatMul(noise, q)"
    workload = load(model("float[8,64] x", body, p=(64, 256), q=(256, 64)))
    assert (counts(workload), workload.left_out) == ({(8, 64, 64, 1): 1, (64, 64, 256, 1): 1}, [])


def test_an_operator_that_is_not_known_to_be_free_of_products_is_listed(load):
    body = """y = MatMul(x, x) a = com.microsoft.CDist(x, x) b = own.Relu(x) c = Det(x)
    d = com.microsoft.SkipSimplifiedLayerNormalization(x, x, v) e = Softmax(x)"""
    assert [layer.name for layer in load(model("float[3,3] x", body, v=(3,))).left_out] == ["a", "b", "c"]


def test_a_type_with_no_kernels_has_its_usual_word(load):
    assert list(map(str, load(model("bfloat16[3,3] x", "y = Gemm(x, x)")).problems)) == ["3,3,3,1 bf16"]


@pytest.mark.parametrize(
    ("equation", "operands", "expected"),
    [
        ("ij,jk->ik", ["3,5", "5,7"], [(3, 7, 5, 1)]),
        ("ij, kj", ["3,5", "7,5"], [(3, 7, 5, 1)]),
        ("bqhd,bkhd->bhqk", ["2,3,4,5", "2,7,4,5"], [(3, 7, 5, 8)]),
        ("bshd,hde->bse", ["2,3,4,5", "4,5,7"], [(6, 7, 20, 1)]),
        ("...ij,...jk->...ik", ["2,4,3,5", "4,5,7"], [(6, 7, 5, 4)]),
        ("bij,bjk->bik", ["2,3,5", "1,5,7"], [(6, 7, 5, 1)]),
        ("ij,jk,kl->il", ["3,5", "5,7", "7,2"], [(3, 7, 5, 1), (3, 2, 7, 1)]),
        ("i,j->ij", ["3", "5"], []),
        ("ij,ij->ij", ["3,5", "3,5"], []),
        ("ij->j", ["3,5"], []),
    ],
)
def test_einsum(load, equation, operands, expected):
    inputs = ", ".join(f"float[{shape}] x{i}" for i, shape in enumerate(operands))
    names = ", ".join(f"x{i}" for i in range(len(operands)))
    workload = load(
        model(f"float[1,1] o, {inputs}", f'p = MatMul(o, o) y = Einsum<equation="{equation}">({names})')
    )
    assert (list(counts(workload))[1:], workload.left_out) == (expected, [])


@pytest.mark.parametrize(
    ("node", "gates", "directions", "expected"),
    [
        ("LSTM<", 4, 1, {(18, 20, 7, 1): 1, (2, 20, 5, 1): 9}),
        ('LSTM<direction="bidirectional",', 4, 2, {(18, 20, 7, 1): 2, (2, 20, 5, 1): 18}),
        ("LSTM<layout=1,", 4, 1, {(18, 20, 7, 1): 1, (9, 20, 5, 1): 2}),
        ("GRU<", 3, 1, {(18, 15, 7, 1): 1, (2, 10, 5, 1): 9, (2, 5, 5, 1): 9}),
        ("GRU<linear_before_reset=1,", 3, 1, {(18, 15, 7, 1): 1, (2, 15, 5, 1): 9}),
        ("RNN<", 1, 1, {(18, 5, 7, 1): 1, (2, 5, 5, 1): 9}),
    ],
)
def test_recurrent_layers(load, node, gates, directions, expected):
    weights = {"w": (directions, gates * 5, 7), "r": (directions, gates * 5, 5)}
    assert counts(load(model("float[9,2,7] x", f"y = {node} hidden_size=5>(x, w, r)", **weights))) == expected


def loop(turns, state="MatMul(s, w)", goes_on="Identity(c)"):
    body = f"""last, all = Loop(turns, yes, x) <body = b (int64 i, bool c, float[?,?] s) => (d, t, u) {{
        t = {state} u = MatMul(s, v) d = {goes_on} }}>
    z = MatMul(all, x) end = MatMul(x, x)"""
    return model("float[3,3] x, bool maybe", body, turns=turns, yes=True, w=(3, 3), v=(3, 3))


def test_a_loop_of_fixed_length_counts_each_turn(load):
    assert counts(load(loop(4))) == {(3, 3, 3, 1): 9, (3, 3, 3, 4): 1}
    with pytest.raises(MlgoError, match="limit of 1,000,000 layers"):
        load(loop(2**62))
    scan = """last, all = Scan(x, xs) <num_scan_inputs=1, scan_input_axes=[1], body = b (s, one) => (t, u) {
        t = MatMul(s, w) u = MatMul(one, w) }>
    z = MatMul(all, w)"""
    expected = {(3, 5, 5, 1): 6, (2, 5, 5, 1): 6, (12, 5, 5, 1): 1}
    assert counts(load(model("float[3,5] x, float[2,6,5] xs", scan, w=(5, 5)))) == expected


@pytest.mark.parametrize("varying", [{"state": "Concat<axis=0>(s, s)"}, {"goes_on": "Identity(maybe)"}])
def test_a_loop_whose_turns_are_not_alike_or_not_fixed_is_left_to_a_run(load, varying):
    workload = load(loop(4, **varying))
    assert counts(workload) == {(3, 3, 3, 1): 1}
    assert {"u", "z"} <= {layer.name for layer in workload.left_out if "--input" in layer.reason}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(ATTENTION[:200], "truncated", id="cut"),
        pytest.param(b"", "truncated or not an ONNX network", id="empty"),
        pytest.param(b"<html></html>", "not an ONNX network", id="foreign"),
        pytest.param(model("float[3,5] x", 'y = Einsum<equation="ij,jk">(x, x)'), "", id="einsum"),
        pytest.param(model("float[3] x", "y = Relu(x)"), "has no GEMM", id="no GEMM"),
        pytest.param(model("double[3,3] x", "y = MatMul(x, x)"), "of type f64", id="double"),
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
