"""The ONNX operators that multiply matrices, as layers."""

import re
from typing import Any

import onnx

from mlgo.gemm.layers import SIGNED, Conv, Dense, Layer, Sizes, TransposedConv
from mlgo.shapes.network import LeftOut, matmul, same_padding
from mlgo.shapes.onnx.graph import Step, name_of
from mlgo.shapes.onnx.operators import attributes, is_standard
from mlgo.shapes.onnx.tensors import Tensor

UNKNOWN_SHAPE = "of unknown shape"
# What each operator does, and which of its inputs are the weights and the bias.
_STANDARD = {
    "Conv": ("Conv", 1, 2),
    "ConvInteger": ("Conv", 1, None),
    "QLinearConv": ("Conv", 3, 8),
    "ConvTranspose": ("ConvTranspose", 1, 2),
    "Gemm": ("Gemm", 1, 2),
    "MatMul": ("MatMul", 1, None),
    "MatMulInteger": ("MatMul", 1, None),
    "QLinearMatMul": ("MatMul", 3, None),
}
_OF_ONNX_RUNTIME = {"FusedConv": ("Conv", 1, 2), "FusedGemm": ("Gemm", 1, 2), "QGemm": ("Gemm", 3, 6)}
_UNREAD = re.compile("Conv(?!ert)|Gemm|MatMul|Einsum|Attention|LSTM|GRU|RNN")
_DTYPES = {"float": "f32", "float16": "f16", "uint8": "qasymm8", "int8": SIGNED}


def layer_of(step: Step) -> Layer | LeftOut | None:
    node, name = step.node, name_of(step.node)
    if not (known := (_STANDARD if is_standard(node) else _OF_ONNX_RUNTIME).get(node.op_type)):
        return (
            LeftOut(name, f"{node.op_type}, which mlgo does not read")
            if _UNREAD.search(node.op_type)
            else None
        )
    kind, weights_at, bias_at = known
    source, weights, output = step.inputs[0], step.inputs[weights_at], step.outputs[0]
    if source.shape is None or weights.shape is None or output.shape is None:
        return LeftOut(name, f"{UNKNOWN_SHAPE} ({output.lost})")
    dtype, options = _dtype(source, weights), attributes(node)
    weighted: dict[str, Any] = {
        "name": name,
        "dtype": dtype,
        "bias": bias_at is not None and any(node.input[bias_at : bias_at + 1]),
        "per_channel": weights.per_channel and dtype != "f32",
    }
    if kind in ("Gemm", "MatMul"):
        transposed = bool(options.get("transA")), bool(options.get("transB"))
        product = matmul(name, dtype, source.shape, weights.shape, transposed)
        # ONNX spells a dense layer over a sequence as a MatMul with one constant matrix.
        if kind == "MatMul" and not (weights.constant and len(weights.shape) <= 2):
            return product
        rows = product.batch * product.m
        return Dense(**weighted, rows=rows, inputs=product.k, outputs=product.n, constant=weights.constant)

    def spatial(sizes: Sizes, filler: int = 1) -> Sizes:
        """A 1-D convolution is a 2-D one of height 1."""
        return (filler, *sizes) if len(sizes) == 1 else tuple(sizes)

    (batch, inputs), outputs, groups = source.shape[:2], output.shape[1], options.get("group", 1)
    size, kernel, output_size = (spatial(shape[2:]) for shape in (source.shape, weights.shape, output.shape))
    stride, dilation = (spatial(options.get(key) or (1,) * len(size)) for key in ("strides", "dilations"))
    depth = weights.shape[1] * groups if kind == "Conv" else weights.shape[0]
    if groups < 1 or depth != inputs or outputs % groups or min(stride + dilation) < 1:
        raise ValueError(
            f"the weights {list(weights.shape)} of {name} do not fit its input {list(source.shape)}"
        )
    common: dict[str, Any] = {
        **weighted,
        "batch": batch,
        "size": size,
        "output_size": output_size,
        "inputs": inputs,
        "outputs": outputs,
        "kernel": kernel,
        "stride": stride,
        "groups": groups,
    }
    if kind == "ConvTranspose":
        return TransposedConv(**common)
    pads, mode = options.get("pads") or (0,) * 2 * len(size), options.get("auto_pad")
    if mode in (b"SAME_UPPER", b"SAME_LOWER"):
        pads = same_padding(size, kernel, stride, dilation)
    start, end = spatial(pads[: len(pads) // 2], 0), spatial(pads[len(pads) // 2 :], 0)
    return Conv(
        **common,
        dilation=dilation,
        padding=end + start if mode == b"SAME_LOWER" else start + end,
    )


def _dtype(source: Tensor, weights: Tensor) -> str:
    """A product runs in 8 bits if both operands were just dequantised. Narrow weights alone are widened."""
    element = source.quantized if source.quantized and weights.quantized else source.element
    name = onnx.TensorProto.DataType.Name(element).lower()
    return _DTYPES.get(name, name)
