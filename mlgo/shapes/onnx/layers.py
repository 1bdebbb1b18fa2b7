"""The ONNX operators that multiply matrices, as layers."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mlgo.gemm.layers import Conv, Dense, Layer, Sizes, TransposedConv
from mlgo.shapes.network import LeftOut, matmul, same_padding
from mlgo.shapes.onnx import attention
from mlgo.shapes.onnx.einsum import einsum
from mlgo.shapes.onnx.graph import Step
from mlgo.shapes.onnx.nodes import attributes, is_of_runtime, is_standard, name_of
from mlgo.shapes.onnx.recurrent import recurrent
from mlgo.shapes.onnx.tensors import dtype_of

UNKNOWN_SHAPE = "of unknown shape"
_UNREAD = re.compile("Conv(?!ert)|Gemm|MatMul|Einsum|Attention|LSTM|GRU|RNN|MoE")


def layers_of(step: Step) -> Sequence[Layer | LeftOut]:
    """The layers of one run of a node. Raises ValueError if its tensors do not fit one another."""
    node, name = step.node, name_of(step.node)
    readers = _STANDARD if is_standard(node) else _OF_ONNX_RUNTIME if is_of_runtime(node) else {}
    if not (read := readers.get(node.op_type)):
        unread = _UNREAD.search(node.op_type)
        return [LeftOut(name, f"{node.op_type}, which mlgo does not read")] if unread else []
    tensors = zip((*node.input, *node.output), (*step.inputs, *step.outputs), strict=True)
    causes = [tensor.lost for given, tensor in tensors if given and tensor.shape is None]
    causes += (tensor.guess for tensor in step.inputs if tensor.guess)
    try:
        layers = read(step)
    except (ValueError, LookupError, ArithmeticError):
        if not causes:
            raise
        return [LeftOut(name, f"{UNKNOWN_SHAPE} ({step.undecided or causes[0]})")]
    return [LeftOut(name, f"{UNKNOWN_SHAPE} ({step.undecided})")] if layers and step.undecided else layers


def _weighted(step: Step, weights_at: int, bias_at: int | None) -> dict[str, Any]:
    source, weights = step.inputs[0], step.inputs[weights_at]
    # This one takes floats, and quantises them itself.
    dtype = "qasymm8" if step.node.op_type == "DynamicQuantizeMatMul" else dtype_of(source, weights)
    return {
        "name": name_of(step.node),
        "dtype": dtype,
        "bias": step.input(bias_at) is not None,
        "per_channel": weights.per_channel and dtype != "f32",
    }


def _product(step: Step, weights_at: int = 1, bias_at: int | None = None) -> list[Layer]:
    options, weighted = attributes(step.node), _weighted(step, weights_at, bias_at)
    left, right = _operand(step.shape(0), options, "A"), _operand(step.shape(weights_at), options, "B")
    product = matmul(weighted["name"], weighted["dtype"], left, right)
    constant = step.inputs[weights_at].constant
    # ONNX spells a dense layer over a sequence as a MatMul with one constant matrix.
    if len(right) > 2 or not (constant or "Gemm" in step.node.op_type):
        return [product]
    rows = product.batch * product.m
    return [Dense(**weighted, rows=rows, inputs=product.k, outputs=product.n, constant=constant)]


def _operand(shape: Sizes, options: dict[str, Any], side: str) -> Sizes:
    """The shape once the operator has transposed it."""
    if options.get(f"transBatch{side}") and len(shape) > 2:  # the rows come first, before the batch
        shape = (*shape[1:-1], shape[0], shape[-1])
    if options.get(f"trans{side}") and len(shape) > 1:
        shape = (*shape[:-2], shape[-1], shape[-2])
    return shape


def _packed_product(step: Step, bias_at: int | None = None) -> list[Layer]:
    """Weights of a few bits are packed into bytes, so attributes give their shape."""
    options = attributes(step.node)
    k, n = options["K"], options["N"]
    k, n = (k, n) if options.get("transB", 1) else (n, k)
    weighted = _weighted(step, 1, bias_at)
    product = matmul(weighted["name"], weighted["dtype"], step.shape(0), (k, n))
    return [Dense(**weighted, rows=product.batch * product.m, inputs=k, outputs=n)]


def _conv(step: Step, weights_at: int = 1, bias_at: int | None = 2) -> list[Layer]:
    options, transposed = attributes(step.node), step.node.op_type == "ConvTranspose"
    source, weights, output = step.shape(0), step.shape(weights_at), step.outputs[0].shape
    if output is None:
        raise ValueError(f"{name_of(step.node)} has no output")
    if options.get("channels_last"):
        source, output = ((shape[0], shape[-1], *shape[1:-1]) for shape in (source, output))

    def spatial(sizes: Sizes, filler: int = 1) -> Sizes:
        """A 1-D convolution is a 2-D one of height 1."""
        return (filler, *sizes) if len(sizes) == 1 else tuple(sizes)

    (batch, inputs), outputs, groups = source[:2], output[1], options.get("group", 1)
    size, kernel, output_size = (spatial(shape[2:]) for shape in (source, weights, output))
    stride, dilation = (spatial(options.get(key) or (1,) * len(size)) for key in ("strides", "dilations"))
    depth = weights[0] if transposed else weights[1] * groups
    if groups < 1 or depth != inputs or outputs % groups or min(stride + dilation) < 1:
        raise ValueError(
            f"the weights {list(weights)} of {name_of(step.node)} do not fit its input {list(source)}"
        )
    common: dict[str, Any] = {
        **_weighted(step, weights_at, bias_at),
        "batch": batch,
        "size": size,
        "output_size": output_size,
        "inputs": inputs,
        "outputs": outputs,
        "kernel": kernel,
        "stride": stride,
        "groups": groups,
    }
    if transposed:
        return [TransposedConv(**common)]
    pads, mode = options.get("pads") or (0,) * 2 * len(size), options.get("auto_pad")
    if mode in (b"SAME_UPPER", b"SAME_LOWER"):
        pads = same_padding(size, kernel, stride, dilation)
    start, end = spatial(pads[: len(pads) // 2], 0), spatial(pads[len(pads) // 2 :], 0)
    padding = end + start if mode == b"SAME_LOWER" else start + end
    return [Conv(**common, dilation=dilation, padding=padding)]


_Readers = dict[str, Callable[[Step], list[Layer]]]
_STANDARD: _Readers = {
    "Conv": _conv,
    "ConvInteger": partial(_conv, bias_at=None),
    "QLinearConv": partial(_conv, weights_at=3, bias_at=8),
    "ConvTranspose": _conv,
    "Gemm": partial(_product, bias_at=2),
    "MatMul": _product,
    "MatMulInteger": _product,
    "QLinearMatMul": partial(_product, weights_at=3),
    "Einsum": einsum,
    "Attention": attention.standard,
    **dict.fromkeys(("LSTM", "GRU", "RNN"), recurrent),
}
_OF_ONNX_RUNTIME: _Readers = {
    **dict.fromkeys(("Conv", "FusedConv"), _conv),
    "QLinearConv": _STANDARD["QLinearConv"],
    **dict.fromkeys(("FusedGemm", "GemmFastGelu"), _STANDARD["Gemm"]),
    "QGemm": partial(_product, weights_at=3, bias_at=6),
    **dict.fromkeys(("FusedMatMul", "FusedMatMulActivation", "TransposeMatMul"), _product),
    "DynamicQuantizeMatMul": partial(_product, bias_at=4),
    "MatMulIntegerToFloat": partial(_product, bias_at=6),
    "MatMulNBits": partial(_packed_product, bias_at=5),
    "MatMulBnb4": _packed_product,
    "Attention": attention.with_projection,
    "QAttention": attention.with_projection,
    "MultiHeadAttention": attention.multi_head,
    "GroupQueryAttention": attention.group_query,
    "DynamicQuantizeLSTM": recurrent,
}
