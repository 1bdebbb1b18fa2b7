import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from mlgo import MlgoError
from mlgo.gemm.layers import Omission
from tests.shapes.workloads import workload_of

tflite = pytest.importorskip("tflite", reason="needs the tflite extra")
flatbuffers = pytest.importorskip("flatbuffers")
needs_litert = pytest.mark.skipif(not find_spec("ai_edge_litert"), reason="needs the tflite extra")


def tensor(*shape, kind="FLOAT32", data=None, signature=None):
    return shape, kind, data, signature


def weights(*shape, kind="FLOAT32"):
    return tensor(*shape, kind=kind, data=bytes(64))


def model(tensors, *operators):
    """An operator is (its name, input names, output name, options). The first tensor is the input."""
    builder, names = flatbuffers.Builder(), list(tensors)

    def table(kind, **fields):
        getattr(tflite, f"{kind}Start")(builder)
        for field, value in fields.items():
            getattr(tflite, f"{kind}Add{field}")(builder, value)
        return builder.EndObject()

    def tables(offsets):
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def ints(values):
        return builder.CreateNumpyVector(np.array(values, np.int32))

    buffers, built, codes, nodes = [table("Buffer")], [], [], []
    for name, (shape, kind, data, signature) in tensors.items():
        buffers.append(table("Buffer", Data=builder.CreateByteVector(data)) if data else table("Buffer"))
        fields = {
            "Name": builder.CreateString(name),
            "Shape": ints(shape),
            "ShapeSignature": ints(signature or shape),
        }
        built.append(
            table("Tensor", Type=getattr(tflite.TensorType, kind), Buffer=len(buffers) - 1, **fields)
        )
    for index, (operator, inputs, output, *options) in enumerate(operators):
        codes.append(table("OperatorCode", DeprecatedBuiltinCode=getattr(tflite.BuiltinOperator, operator)))
        fields = {"BuiltinOptions": table(options[0], **options[1])} if options else {}
        ends = {"Inputs": ints(list(map(names.index, inputs))), "Outputs": ints([names.index(output)])}
        if options:
            fields["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, options[0])
        nodes.append(table("Operator", OpcodeIndex=index, **ends, **fields))
    graph = table(
        "SubGraph", Tensors=tables(built), Operators=tables(nodes), Inputs=ints([0]), Outputs=ends["Outputs"]
    )
    root = table(
        "Model", Version=3, OperatorCodes=tables(codes), Subgraphs=tables([graph]), Buffers=tables(buffers)
    )
    builder.Finish(root, b"TFL3")
    return bytes(builder.Output())


def strides(height, width, **more):
    return {"StrideH": height, "StrideW": width, **more}


SIX_LAYERS = model(
    {
        **{"x": tensor(2, 16, 12, 3), "1": weights(8, 3, 3, 3), "a": tensor(2, 8, 12, 8)},
        **{
            "2": weights(1, 3, 3, 8),
            "b": tensor(2, 8, 12, 8),
            "3": weights(16, 1, 1, 8),
            "c": tensor(2, 8, 12, 16),
        },
        **{"s": weights(4, kind="INT32"), "4": weights(4, 2, 2, 16), "d": tensor(2, 16, 24, 4)},
        **{"e": tensor(2, 24, 64), "y": tensor(2, 5, 64), "f": tensor(2, 24, 5)},
        **{"5": weights(10, 120), "g": tensor(2, 10)},
    },
    ("CONV_2D", "x1", "a", "Conv2DOptions", strides(2, 1)),
    ("DEPTHWISE_CONV_2D", "a2", "b"),
    ("CONV_2D", "b3", "c", "Conv2DOptions", strides(1, 1)),
    ("TRANSPOSE_CONV", "s4c", "d", "TransposeConvOptions", strides(2, 2)),
    ("RESHAPE", "d", "e"),
    ("BATCH_MATMUL", "ey", "f", "BatchMatMulOptions", {"AdjY": True}),
    ("FULLY_CONNECTED", "f5", "g"),
)


def dense(x, w):
    tensors = {"x": x, "w": w, "v": tensor(7, 5, kind=x[1]), "y": tensor(1, 7)}
    return model(
        tensors, ("DEQUANTIZE" if x[1] != w[1] else "RESHAPE", "w", "v"), ("FULLY_CONNECTED", "xv", "y")
    )


def test_six_layers_with_uneven_axes(load):
    workload = load(SIX_LAYERS)
    expected = [(96, 8, 27, 2), (96, 16, 8, 2), (96, 16, 16, 2), (24, 5, 64, 2), (2, 10, 120, 1)]
    assert [problem.shape for problem in workload.problems] == expected
    assert [(layer.name, layer.omission) for layer in workload.left_out] == [("b", Omission.NO_GEMM)]


@pytest.mark.parametrize(
    ("activations", "stored", "dtype", "said"),
    [
        ("FLOAT32", "FLOAT16", "f32", "--dtype f16"),
        ("FLOAT16", "FLOAT16", "f16", "GEMMs that ACL makes on g710"),
        ("UINT8", "UINT8", "qasymm8", "GEMMs that ACL makes on g710"),
        ("INT8", "INT8", "qasymm8", "built-in strategy"),
    ],
)
def test_types(load, activations, stored, dtype, said):
    # With one row, ACL's rules keep the layer only if its weights are seen to be constant.
    workload = load(
        dense(tensor(1, 5, kind=activations), weights(7, 5, kind=stored)), reader="acl", ip="g710"
    )
    assert list(map(str, workload.problems)) == [f"1,7,5,1 {dtype}"]
    assert said in workload.assumed[-1]


def test_a_pad_folds_into_its_convolution(shapes):
    amounts = tensor(4, 2, kind="INT32", data=np.array([0, 0, 0, 1, 0, 1, 0, 0], "<i4").tobytes())
    tensors = {"x": tensor(1, 224, 224, 3), "p": amounts, "a": tensor(1, 225, 225, 3)}
    tensors |= {"w": weights(32, 3, 3, 3), "y": tensor(1, 112, 112, 32)}
    conv = "CONV_2D", "aw", "y", "Conv2DOptions", strides(2, 2, Padding=tflite.Padding.VALID)
    # ACL runs this layer as a GEMM only if it sees the padding.
    assert shapes(model(tensors, ("PAD", "xp", "a"), conv), reader="acl") == [(12544, 32, 27, 1)]


def image_model(*stored, signature):
    """A strided convolution, and a dense layer on each of its pixels. Free axes are stored as 1."""
    tensors = {
        "x": tensor(*stored, signature=signature),
        "w": tensor(8, 3, 3, 3, data=bytes(4 * 216)),
        "c": tensor(8, data=bytes(4 * 8)),
        "a": tensor(1, (stored[1] + 1) // 2, (stored[2] + 1) // 2, 8),
        "s": tensor(2, kind="INT32", data=np.array([-1, 8], "<i4").tobytes()),
        "r": tensor(1, 8, signature=(-1, 8)),
        "v": tensor(7, 8, data=bytes(4 * 56)),
        "y": tensor(1, 7, signature=(-1, 7)),
    }
    conv = "CONV_2D", "xwc", "a", "Conv2DOptions", strides(2, 2)
    return model(tensors, conv, ("RESHAPE", "as", "r"), ("FULLY_CONNECTED", "rv", "y"))


FREE_IMAGE = image_model(1, 1, 1, 3, signature=(-1, -1, -1, 3))
FREE_BATCH = image_model(1, 8, 8, 3, signature=(-1, 8, 8, 3))


def test_with_no_litert_only_the_layers_with_a_free_axis_are_left_out(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(MlgoError, match=r'1 left out: .* pip install "\.\[tflite\]"'):
        load(dense(tensor(1, 5, signature=(-1, 5)), weights(7, 5)))
    with pytest.raises(MlgoError, match=r"Bind them with --dim height=N --dim width=N$"):
        load(FREE_IMAGE)
    assert len(load(SIX_LAYERS).problems) == 5


@needs_litert
def test_dim_binds_free_axes(shapes):
    expected = [(5 * 3, 8, 27, 2), (30, 7, 8, 1), (5 * 10, 8, 27, 2), (100, 7, 8, 1)]
    assert shapes(FREE_IMAGE, dims=["batch=2", "height=9", "width=6,20"]) == expected
    assert shapes(FREE_IMAGE, dims=["batch=2", "x:1=9", "height=1", "width=6,20"]) == expected
    # The file stores one row for the dense layer, which is wrong even at the stored batch.
    assert shapes(FREE_BATCH) == [(16, 8, 27, 1), (16, 7, 8, 1)]
    with pytest.raises(MlgoError, match=r"left out: .*LiteRT cannot load the network"):
        shapes(dense(tensor(1, 5, signature=(-1, 5)), weights(7, 5)), dims=["batch=2"])
    with pytest.raises(MlgoError, match=r"2 left out: .*LiteRT cannot run on \[1, 8, 8, 4\]"):
        shapes(image_model(1, 8, 8, 3, signature=(1, 8, 8, -1)), dims=["x:3=4"])


@needs_litert
def test_files_from_the_converter(shapes):
    dilated, two, by_data = (
        (Path(__file__).parents[1] / f"data/networks/{name}.tflite").read_bytes()
        for name in ("keras_dilated2d", "both_signatures_free", "rows_by_data")
    )
    assert shapes(dilated) == [(256, 16, 72, 4), (1024, 8, 16, 1)]
    assert shapes(dilated, dims=["batch=3"]) == [(256, 16, 72, 12), (1024, 8, 16, 3)]
    assert shapes(two, dims=["seq=128"]) == [(128, 32, 16, 1), (128, 48, 16, 1)]
    with pytest.raises(MlgoError, match=r"1 left out: of unknown shape \(it depends on the data\)"):
        shapes(by_data)


def test_what_cannot_be_read_says_why(load):
    with pytest.raises(MlgoError, match="not a TFLite network"):
        load(b"<html></html>", "model.tflite")
    with pytest.raises(MlgoError, match="has no GEMM"):
        load(model({"x": tensor(3), "y": tensor(3)}, ("RELU", "x", "y")))
    for length in range(8, len(SIX_LAYERS) - 64, 37):
        with pytest.raises(MlgoError, match="source is a truncated"):
            load(SIX_LAYERS[:length])


def test_a_layer_has_its_bias_its_activation_and_the_layout_asked_for(tmp_path):
    tensors = {
        "x": tensor(1, 8, 8, 16),
        "w": weights(16, 1, 1, 16),
        "c": weights(16),
        "y": tensor(1, 8, 8, 16),
    }
    (tmp_path / "m.tflite").write_bytes(
        model(
            tensors | {"v": weights(10, 1024), "z": tensor(1, 10)},
            ("CONV_2D", "xwc", "y", "Conv2DOptions", strides(1, 1, FusedActivationFunction=3)),
            ("FULLY_CONNECTED", "yv", "z", "FullyConnectedOptions", {"FusedActivationFunction": 1}),
        )
    )
    (conv, _), (dense, _) = workload_of([str(tmp_path / "m.tflite")], reader="acl", layout="nchw").layers
    assert (conv.bias, conv.activation, conv.layout) == (True, "clip", "nchw")
    assert (dense.bias, dense.activation) == (False, "relu")
