"""One subgraph of a TFLite file, as layers. Its tensors carry their shapes."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import tflite

from mlgo.gemm.layers import Conv, Dense, Layer, Sizes, TransposedConv
from mlgo.shapes.network import DEPTHWISE, LeftOut, layer_dtype, matmul, same_padding

_MAX_RANK = 32
_TYPES = {code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()}
_ACTIVATIONS = {
    tflite.ActivationFunctionType.RELU: "relu",
    tflite.ActivationFunctionType.RELU_N1_TO_1: "clip",
    tflite.ActivationFunctionType.RELU6: "clip",
    tflite.ActivationFunctionType.TANH: "tanh",
}
_UNREAD = re.compile(r"CONV(?!ERT)|LSTM|RNN|SVDF|MATMUL|DOT_GENERAL|EINSUM", re.IGNORECASE)


class Subgraph:
    def __init__(self, graph: Any, buffers: list[Any], kinds: list[str]) -> None:
        self._graph = graph
        operators = map(graph.Operators, range(graph.OperatorsLength()))
        self._operators = [(kinds[operator.OpcodeIndex()], operator) for operator in operators]
        self._tensors = [graph.Tensors(i) for i in range(graph.TensorsLength())]
        self._data = {
            i: buffers[t.Buffer()]
            for i, t in enumerate(self._tensors)
            if t.Buffer() and buffers[t.Buffer()].size
        }
        self._constant = set(self._data)
        self._padded: dict[int, Sizes] = {}  # what a PAD put around each image that it made
        self.widened = False  # whether some weights are converted to f32 before use

    def free_inputs(self) -> dict[int, Any]:
        """The inputs that have a free axis, by their index."""
        inputs = {i: self._tensors[i] for i in vector(self._graph, "Inputs")}
        return {i: tensor for i, tensor in inputs.items() if -1 in vector(tensor, "ShapeSignature")}

    def stored_shapes_agree(self) -> bool:
        """The converter stores 1 for any free axis, even where a reshape merges the batch with others."""
        for kind, operator in self._operators:
            if kind == "RESHAPE":
                ends = (self._tensors[vector(operator, side)[0]] for side in ("Inputs", "Outputs"))
                before, after = (math.prod(shape_of(tensor)) for tensor in ends)
                if before != after:
                    return False
        return True

    def layers(self, resized: Mapping[int, Sizes]) -> Iterator[Layer | LeftOut]:
        """`resized` has the shapes that replace the stored ones."""
        for kind, operator in self._operators:
            inputs, outputs = vector(operator, "Inputs"), vector(operator, "Outputs")
            if all(i in self._constant for i in inputs if i >= 0) and kind != "VAR_HANDLE":
                self._constant.update(outputs)
                self.widened |= kind == "DEQUANTIZE"
            elif kind == "PAD" and inputs[1] in self._data:
                self._note_padding(inputs[1], outputs[0])
            if kind in ("CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"):
                yield self._layer(kind, operator, inputs, outputs[0], resized)
            elif _UNREAD.search(kind):
                reason = DEPTHWISE if kind == "DEPTHWISE_CONV_2D" else f"{kind}, which mlgo does not read"
                yield LeftOut(name_of(self._tensors[outputs[0]]) or kind, reason)

    def _note_padding(self, amounts: int, output: int) -> None:
        wide = self._tensors[amounts].Type() == tflite.TensorType.INT64
        match self._data[amounts].view("<i8" if wide else "<i4")[:9].tolist():
            case [0, 0, top, bottom, left, right, 0, 0]:
                self._padded[output] = top, left, bottom, right

    def _layer(
        self, kind: str, operator: Any, inputs: Sizes, result: int, resized: Mapping[int, Sizes]
    ) -> Layer | LeftOut:
        indices = inputs[2 if kind == "TRANSPOSE_CONV" else 0], inputs[1], result
        source, weights, output = (self._tensors[i] for i in indices)
        source_shape, weights_shape, output_shape = (
            resized.get(i) or shape_of(self._tensors[i]) for i in indices
        )
        name, dtype = name_of(output) or kind, _dtype(source)
        if not (source_shape and weights_shape and output_shape):
            return LeftOut(name, "the file does not hold its shapes")
        self.widened |= dtype == "f32" != _dtype(weights)
        if kind == "BATCH_MATMUL":
            options = _options(operator, tflite.BatchMatMulOptions())
            transposed = (options.AdjX(), options.AdjY()) if options else (False, False)
            return matmul(name, dtype, source_shape, weights_shape, transposed)
        bias_at = 3 if kind == "TRANSPOSE_CONV" else 2
        weighted: dict[str, Any] = {
            "name": name,
            "dtype": dtype,
            "bias": len(inputs) > bias_at and inputs[bias_at] >= 0,
            "per_channel": bool(weights.Quantization()) and weights.Quantization().ScaleLength() > 1,
        }
        if kind == "FULLY_CONNECTED":
            weighted["activation"] = _activation(_options(operator, tflite.FullyConnectedOptions()))
            outputs, depth = weights_shape
            rows, constant = math.prod(source_shape) // depth, inputs[1] in self._constant
            return Dense(**weighted, rows=rows, inputs=depth, outputs=outputs, constant=constant)

        (batch, height, width, channels), (outputs, kh, kw, depth) = source_shape, weights_shape
        _, output_height, output_width, _ = output_shape
        common: dict[str, Any] = {
            **weighted,
            "batch": batch,
            "output_size": (output_height, output_width),
            "inputs": channels,
            "outputs": outputs,
            "kernel": (kh, kw),
        }
        if kind == "TRANSPOSE_CONV":
            options = _options(operator, tflite.TransposeConvOptions())
            return TransposedConv(
                **common,
                size=(height, width),
                stride=(options.StrideH(), options.StrideW()),
            )
        options = _options(operator, tflite.Conv2DOptions())
        stride = options.StrideH(), options.StrideW()
        dilation = options.DilationHFactor(), options.DilationWFactor()
        if options.Padding() == tflite.Padding.SAME:
            padding = same_padding((height, width), (kh, kw), stride, dilation)
        else:  # Arm NN folds a PAD into the convolution after it, and ACL's method depends on the result
            top, left, bottom, right = padding = self._padded.get(inputs[0], (0, 0, 0, 0))
            height, width = height - top - bottom, width - left - right
        return Conv(
            **common,
            size=(height, width),
            stride=stride,
            dilation=dilation,
            padding=padding,
            groups=channels // depth or 1,
            activation=_activation(options),
        )


def _options(operator: Any, options: Any) -> Any:
    if table := operator.BuiltinOptions():
        options.Init(table.Bytes, table.Pos)
        return options
    return None


def _activation(options: Any) -> str | None:
    return _ACTIVATIONS.get(options.FusedActivationFunction()) if options else None


def vector(table: Any, field: str) -> Sizes:
    return tuple(getattr(table, f"{field}AsNumpy")().tolist()) if getattr(table, f"{field}Length")() else ()


def shape_of(tensor: Any) -> Sizes:
    if tensor.ShapeLength() > _MAX_RANK or min(shape := vector(tensor, "Shape"), default=0) < 0:
        raise ValueError("a tensor has an impossible shape")
    return shape


def name_of(tensor: Any) -> str:
    """The converter joins the names of all the operators that it fused. The first is enough."""
    return bytes(tensor.Name() or b"").decode(errors="replace").partition(";")[0]


def _dtype(tensor: Any) -> str:
    return layer_dtype(_TYPES.get(tensor.Type(), "unknown"))
