"""ONNX Runtime's own operators, and `--input`."""

from pathlib import Path

import numpy as np
import pytest

from mlgo import MlgoError
from tests.shapes.onnx_models import counts, model, onnx
from tests.shapes.workloads import workload_of

NETWORKS = Path(__file__).parents[1] / "data/networks"


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.fixture
def run(load, tmp_path):
    """The workload of a model, from a run on these arrays."""

    def on_sample(content, **arrays):
        np.savez(tmp_path / "sample.npz", **arrays)
        return load(content, "model.onnx", input=tmp_path / "sample.npz")

    return on_sample


@pytest.mark.parametrize(
    ("name", "expected"), [("four_bit", [(8, 16, 32, 1), (8, 4, 16, 1)]), ("fused_norm", [(8, 4, 32, 1)])]
)
def test_the_layer_after_a_fused_one_is_sized_with_no_guess(name, expected):
    workload = workload_of([str(NETWORKS / f"{name}.onnx")])
    assert (list(counts(workload)), workload.assumed[1:]) == (expected, [])


# The input, x, is 2 sequences of 3 tokens of 32 values.
WEIGHTS = {
    "one": np.float32(1),
    "q": zeros(32, 96, dtype=np.uint8),
    "w": zeros(32, 96),
    "bias": zeros(96),
    "other": zeros(2, 5, 32),
    "narrow": zeros(2, 5, 16),
    "by_head": zeros(2, 4, 5, 8),
    "both": zeros(2, 2, 4, 5, 8),
    "kv": zeros(2, 3, 16),
    "buffer": zeros(2, 2, 50, 8),
    "lengths": np.int32([6, 6]),
    "total": np.int32(7),
    "short": np.int32([2, 2]),
    "three": np.int32(3),
    "wide": zeros(2, 1, 64),
    "gates": zeros(1, 32, 20, dtype=np.uint8),
    "state": zeros(1, 5, 20, dtype=np.uint8),
    "scale": np.float32([1]),
    "zero": np.uint8([0]),
    "packed": zeros(24, 1, 16, dtype=np.uint8),
    "scales": zeros(24),
}


@pytest.mark.parametrize(
    ("node", "width", "expected"),
    [
        ("y = FusedMatMul<transB=1>(x, other)", 5, ["3,5,32,2 f32"]),
        ("y = FusedMatMul<transA=1>(x, kv)", 16, ["32,16,3,2 f32"]),
        ("y = FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, x)", 2, ["2,2,32,3 f32"]),
        ("y = DynamicQuantizeMatMul(x, q, one)", 96, ["6,96,32,1 qasymm8"]),
        ("y = MatMulIntegerToFloat(u, q, one, one)", 96, ["6,96,32,1 qasymm8"]),
        ("y = MatMulNBits<K=32, N=24, bits=4, block_size=32>(x, packed, scales)", 24, ["6,24,32,1 f32"]),
        ("y = Attention<num_heads=4>(x, w, bias)", 32, ["6,96,32,1 f32", "3,3,8,8 f32", "3,8,3,8 f32"]),
        (
            "y = Attention<num_heads=4, qkv_hidden_sizes=[40,40,16]>(x, w, bias)",
            16,
            ["6,96,32,1 f32", "3,3,10,8 f32", "3,4,3,8 f32"],
        ),
        (
            'y, p = Attention<num_heads=4>(x, w, bias, "", both)',
            32,
            ["6,96,32,1 f32", "3,8,8,8 f32", "3,8,8,8 f32"],
        ),
        (
            "y = QAttention<num_heads=4>(u, q, bias, one, one)",
            32,
            ["6,96,32,1 qasymm8", "3,3,8,8 f32", "3,8,3,8 f32"],
        ),
        ("y = MultiHeadAttention<num_heads=4>(x, other, narrow)", 16, ["3,5,8,8 f32", "3,4,5,8 f32"]),
        ("y = MultiHeadAttention<num_heads=4>(x, by_head, by_head)", 32, ["3,5,8,8 f32", "3,8,5,8 f32"]),
        (
            'y, k, v = MultiHeadAttention<num_heads=4>(x, other, other, "", "", "", by_head, by_head)',
            32,
            ["3,10,8,8 f32", "3,8,10,8 f32"],
        ),
        (
            'y, k, v = GroupQueryAttention<num_heads=4, kv_num_heads=2>(x, kv, kv, "", "", short, three)',
            32,
            ["3,3,8,8 f32", "3,8,3,8 f32"],
        ),
        (
            "y, k, v = GroupQueryAttention<num_heads=4, kv_num_heads=2>"
            '(token, "", "", buffer, buffer, lengths, total)',
            32,
            ["1,7,8,8 f32", "1,8,7,8 f32"],
        ),
        (
            "y = DynamicQuantizeLSTM<hidden_size=5>"
            '(x, gates, state, "", "", "", "", "", scale, zero, scale, zero)',
            5,
            ["6,20,32,1 qasymm8", "3,20,5,1 qasymm8"],
        ),
    ],
)
def test_an_operator_and_the_layer_after_it_from_the_file_and_from_a_run(load, run, node, width, expected):
    body = "u = Cast<to=2>(x) top = ReduceMax(x) token = Add(wide, top) "
    body += node.replace("= ", "= com.microsoft.", 1) + " z = MatMul(y, last)"
    content = model("float[2,3,32] x", body, outputs="z", last=zeros(width, 11), **WEIGHTS)
    workload = load(content)
    *found, last = workload.problems
    assert list(map(str, found)) == list(dict.fromkeys(expected))
    assert (last.n, last.k, workload.assumed[1:]) == (11, width, [])
    assert run(content, x=zeros(2, 3, 32)).problems == workload.problems


@pytest.mark.skipif(not onnx.defs.has("Attention"), reason="this onnx release has no Attention")
def test_onnx_s_own_attention(load):
    body = 'y, k, v = Attention<q_num_heads=4, kv_num_heads=2>(x, kv, kv, "", buffer, buffer)'
    assert counts(load(model("float[2,3,32] x", body, opset=23, **WEIGHTS))) == {
        (3, 53, 8, 8): 1,
        (3, 8, 53, 8): 1,
    }


def test_a_convolution_with_its_channels_last(load):
    body = "y = com.microsoft.QLinearConv<channels_last=1>(x, s, z, w, s, z, s, z)"
    weights = {"w": zeros(6, 4, 3, 3, dtype=np.uint8), "s": np.float32(1), "z": np.uint8(0)}
    assert counts(load(model("uint8[1,9,7,4] x", body, **weights))) == {(35, 6, 36, 1): 1}


def selecting(kind="float", **weights):
    """Multiplies the rows that `keep` selects."""
    body = "rows = Compress<axis=0>(x, keep) y = MatMul(rows, w)"
    return model(f"{kind}[tokens,5] x, bool[tokens] keep", body, outputs="y", **{"w": zeros(5, 7)} | weights)


KEEP = np.array([True, False, True, True])


def test_a_run_gives_the_lengths_that_depend_on_the_data(load, run):
    with pytest.raises(MlgoError, match="depends on the data, so give --input"):
        load(selecting(), dims=["tokens=4"])
    workload = run(selecting(), x=zeros(4, 5), keep=KEEP, spare=zeros(1))
    assert counts(workload) == {(3, 7, 5, 1): 1}
    assert "also holds spare" in workload.assumed[-1]
    half = selecting("float16", w=zeros(5, 7, dtype=np.float16))
    assert list(map(str, run(half, x=zeros(4, 5, dtype=np.float16), keep=KEEP).problems)) == ["3,7,5,1 f16"]


def test_a_run_reads_external_weights_and_functions(run, tmp_path):
    function = '<domain: "own", opset_import: ["": 17]> Layer (a, b) => (c) { c = MatMul(a, b) }'
    body = "a = own.Layer(x, w) y = own.Layer(a, v)"
    (tmp_path / "absent.bin").write_bytes(bytes(4 * 5 * 300))
    content = model("float[n,5] x", body, function, outputs="y", w=(5, 300), v=zeros(300, 7))
    assert counts(run(content, x=zeros(4, 5))) == {(4, 300, 5, 1): 1, (4, 7, 300, 1): 1}


def test_a_run_reads_a_model_and_weights_that_are_links(run, tmp_path):
    (blobs := tmp_path.with_name(f"{tmp_path.name}_blobs")).mkdir()
    for name in ("model.onnx", "absent.bin"):
        (blobs / f"{name}.blob").write_bytes(bytes(4 * 5 * 300))
        (tmp_path / name).symlink_to(blobs / f"{name}.blob")
    content = model("float[n,5] x", "[dense] y = MatMul(x, w)", outputs="y", w=(5, 300))
    assert counts(run(content, x=zeros(4, 5))) == {(4, 300, 5, 1): 1}


@pytest.mark.parametrize(("turns", "grown"), [(0, []), (3, [2, 4, 8])])
def test_a_body_counts_as_often_as_it_runs(run, turns, grown):
    body = """y = Loop(turns, yes, x) <body = b (int64 i, bool c, float[?,5] s) => (bool d, float[?,5] t) {
        p = MatMul(s, w)
        size = Size(s)
        first = Equal(size, ten)
        o = If(first) <then_branch = t () => (float[2,7] e) { e = MatMul(x, v) },
            else_branch = e () => (float[2,7] f) { g = MatMul(x, v) f = MatMul(g, square) }>
        t = Concat<axis=0>(p, p)
        d = Identity(c) }>
    z = MatMul(x, last)"""
    weights = {"w": zeros(5, 5), "v": zeros(5, 7), "square": zeros(7, 7), "last": zeros(5, 1)}
    content = model("float[2,5] x, int64 turns", body, outputs="y z", yes=True, ten=10, **weights)
    workload = run(content, x=zeros(2, 5), turns=np.int64(turns))
    expected = {(rows, 5, 5, 1): 1 for rows in grown} | {(2, 1, 5, 1): 1}
    assert counts(workload) == expected | ({(2, 7, 5, 1): 3, (2, 7, 7, 1): 2} if turns else {})
    assert not workload.left_out


@pytest.mark.parametrize(
    ("arrays", "fault"),
    [
        ({"x": zeros(4, 5)}, "keep is missing"),
        ({"x": np.zeros((4, 5)), "keep": KEEP}, "x is float64"),
        ({"x": zeros(4, 6), "keep": KEEP}, r"x has the shape \[4, 6\]"),
        ({"x": zeros(5), "keep": KEEP}, r"x has the shape \[5\]"),
    ],
)
def test_a_sample_that_does_not_fit_names_the_inputs(run, arrays, fault):
    with pytest.raises(MlgoError, match=rf"{fault}.*\n  x: float32 \[tokens, 5\]\n  keep: bool \[tokens\]$"):
        run(selecting(), **arrays)


def test_a_sample_is_never_unpickled(run, tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    with pytest.raises(MlgoError, match="Python objects, which are never unpickled"):
        run(selecting(), x=np.array([Marker()]), keep=KEEP)
    assert not (tmp_path / "unpickled").exists()


def test_a_damaged_sample_and_a_failed_run_say_so(load, run, tmp_path):
    with pytest.raises(MlgoError, match=r"ONNX Runtime cannot run .*model\.onnx on the sample: .*Mystery"):
        run(model("float[3] x", "y = own.Mystery(x)", outputs="y"), x=zeros(3))
    sample = tmp_path / "sample.npz"
    sample.write_bytes(sample.read_bytes()[:-30])
    with pytest.raises(MlgoError, match=r"sample\.npz is not a whole \.npz file.*numpy\.savez"):
        load(selecting(), input=sample)
