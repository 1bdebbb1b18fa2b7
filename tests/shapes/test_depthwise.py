"""Depthwise convolutions give no problem, but each reader gives their sizes, so that ACL can time them."""

import random

import numpy as np
import pytest

from mlgo.gemm.layers import SIGNED, Conv, LeftOut, Omission
from tests.shapes.profiles import document, entry
from tests.shapes.test_profiles import RECORDED
from tests.shapes.test_tflite import SIX_LAYERS, model, strides, tensor, tflite, weights
from tests.shapes.workloads import workload_of

DENSE = entry("ClFullyConnected", 2, {"Input 0": (2, 5), "Input 1": (7, 5), "Output 0": (2, 7)})


def depthwise_of(workload):
    """The one depthwise layer, which is still left out as such; None if it has no sizes."""
    (left_out,) = (x for x in workload.left_out if x.omission is Omission.NO_GEMM)
    assert left_out == LeftOut(left_out.name, "depthwise, which is no GEMM", Omission.NO_GEMM)
    return next((x for x, problem in workload.layers if x.name == left_out.name and not problem), None)


def network(tensors, inputs, options, *before, dense_inputs="xv"):
    """The depthwise operator writes `y`. A dense layer beside it gives the network a GEMM."""
    dense = {"v": tensor(4, 1, data=bytes(16)), "z": tensor(1, 4)}
    depthwise = "DEPTHWISE_CONV_2D", inputs, "y", "DepthwiseConv2DOptions", options
    return model(tensors | dense, ("FULLY_CONNECTED", dense_inputs, "z"), *before, depthwise)


def computed(layer, image, kernel, bias):
    """What the layer's fields say that it gives."""
    assert image.shape == (layer.batch, *layer.size, layer.inputs)
    assert (kernel.shape, layer.groups) == ((1, *layer.kernel, layer.outputs), layer.inputs)
    top, left, bottom, right = layer.padding
    padded = np.pad(image, ((0, 0), (top, bottom), (left, right), (0, 0)))
    padded = padded.repeat(layer.outputs // layer.inputs, axis=3)
    reach = [(k - 1) * d + 1 for k, d in zip(layer.kernel, layer.dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, axis=(1, 2))
    taps = windows[:, :: layer.stride[0], :: layer.stride[1], :, :: layer.dilation[0], :: layer.dilation[1]]
    sums = np.einsum("nyxcij,ijc->nyxc", taps, kernel[0]) + (bias if layer.bias else 0)
    assert sums.shape[1:3] == layer.output_size
    return {None: sums, "relu": sums.clip(0), "clip": sums.clip(0, 6)}[layer.activation]


@pytest.mark.parametrize("seed", range(20))
def test_a_tflite_layer_computes_what_litert_does(load, seed):
    litert = pytest.importorskip("ai_edge_litert.interpreter", reason="needs the litert extra")
    draw, values = random.Random(seed).randint, np.random.default_rng(seed)
    inputs, multiplier = draw(1, 3), draw(1, 3)
    image, kernel, bias = (
        values.integers(-3, 4, shape).astype("<f4")
        for shape in (
            (draw(1, 2), draw(9, 14), draw(9, 14), inputs),
            (1, draw(1, 4), draw(1, 4), inputs * multiplier),
            inputs * multiplier,
        )
    )
    options = strides(draw(1, 3), draw(1, 3), DilationHFactor=draw(1, 2), DilationWFactor=draw(1, 2))
    options |= {"DepthMultiplier": multiplier, "FusedActivationFunction": (0, 1, 3)[draw(0, 2)]}
    options["Padding"] = tflite.Padding.VALID if seed % 3 else tflite.Padding.SAME
    amounts = np.array([(0, 0), (draw(0, 2), draw(0, 2)), (draw(0, 2), draw(0, 2)), (0, 0)], "<i4")
    tensors = {
        "x": tensor(*image.shape),
        "p": tensor(4, 2, kind="INT32", data=amounts.tobytes()),
        "a": tensor(*np.pad(image, amounts).shape),
        "w": tensor(*kernel.shape, data=kernel.tobytes()),
        "b": tensor(*bias.shape, data=bias.tobytes()),
    }
    rest = "awb" if seed % 3 == 1 else "xwb", options, ("PAD", "xp", "a")

    resolver = litert.OpResolverType.BUILTIN_REF
    content = network(tensors | {"y": tensor(1, 1, 1, 1)}, *rest)
    interpreter = litert.Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, image)
    interpreter.invoke()
    result = interpreter.get_tensor(len(tensors))

    layer = depthwise_of(load(network(tensors | {"y": tensor(*result.shape)}, *rest), reader="acl"))
    np.testing.assert_array_equal(computed(layer, image, kernel, bias), result)


def test_a_tflite_layer_has_its_type_and_no_bias_unless_given(load):
    tensors = {
        "x": tensor(1, 8, 8, 4, kind="INT8"),
        "w": weights(1, 3, 3, 4, kind="INT8"),
        "y": tensor(1, 8, 8, 4),
    }
    layer = depthwise_of(load(network(tensors, "xw", strides(1, 1)), reader="acl"))
    assert (layer.dtype, layer.bias) == (SIGNED, False)


@pytest.mark.parametrize(
    ("changed", "stride"),
    [
        ({"x": tensor()}, 1),
        ({"x": tensor(1, 8, 8, 0)}, 1),
        ({"w": weights(3, 3, 4)}, 1),
        ({"w": weights(1, 3, 3, 6)}, 1),
        ({}, 0),
    ],
)
def test_a_tflite_layer_that_cannot_be_sized_fails_no_network(load, changed, stride):
    tensors = {"x": tensor(1, 8, 8, 4), "w": weights(1, 3, 3, 4), "y": tensor(1, 6, 6, 4)} | changed
    options = strides(stride, stride, Padding=tflite.Padding.VALID)
    assert depthwise_of(load(network(tensors, "xw", options, dense_inputs="yv"), reader="acl")) is None


def test_one_with_no_options_or_no_details_fails_no_network(load):
    assert depthwise_of(load(SIX_LAYERS, reader="acl", ip="g71")) is None
    assert depthwise_of(load(document([entry("ClDepthwiseConvolution", 1, {}), DENSE]), reader="acl")) is None


def test_a_recorded_profile(load):
    assert depthwise_of(load(RECORDED, reader="acl", ip="g71")) == Conv(
        name="depthwise", batch=2, size=(8, 12), output_size=(8, 12), inputs=8, outputs=8, groups=8,
        kernel=(3, 3), padding=(1, 1, 1, 1), bias=False, layout="nhwc", method="depthwise",
    )  # fmt: skip


@pytest.mark.parametrize("stored", [(1, 3, 5, 16), (1, 16, 3, 5)], ids=["as given", "permuted for ACL"])
def test_a_profile_in_nchw(load, stored):
    tensors = {"Input 0": (1, 8, 12, 10), "Input 1": stored, "Output 0": (1, 16, 5, 2)}
    descriptor = ("Stride(X,Y)", "(1,2)"), ("Dilation(X,Y)", "(2,1)"), ("DataLayout", "NCHW")
    workload = load(document([entry("ClDepthwiseConvolution", 1, tensors, descriptor), DENSE]), reader="acl")
    layer = depthwise_of(workload)
    assert (layer.layout, layer.groups, layer.outputs) == ("nchw", 8, 16)
    assert (layer.kernel, layer.stride, layer.dilation) == ((3, 5), (2, 1), (1, 2))
    assert workload.assumed == load(document([DENSE]), reader="acl").assumed


def test_mobilenet_gives_acl_every_layer():
    layers = workload_of(["mobilenet-v2"], reader="acl").layers
    # The published network has 64,224 weights in its 3×3 depthwise kernels.
    assert sum(9 * x.outputs for x, problem in layers if not problem and x.groups > 1) == 64_224
