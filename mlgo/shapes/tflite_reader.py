"""TFLite models, whose tensors carry their shapes. Needs the `tflite` extra."""

import math
import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import tflite

from mlgo.errors import FormatError, MlgoError
from mlgo.gemm.layers import SIGNED, Conv, Dense, Layer, Sizes, TransposedConv
from mlgo.shapes.network import DEPTHWISE, LeftOut, Network, matmul, same_padding

_MAX_RANK = 32
_OPERATORS = {code: name for name, code in vars(tflite.BuiltinOperator).items() if name.isupper()}
_TYPES = {code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()}
_DTYPES = {"float32": "f32", "float16": "f16", "uint8": "qasymm8", "int8": SIGNED}
_ACTIVATIONS = {
    tflite.ActivationFunctionType.RELU: "relu",
    tflite.ActivationFunctionType.RELU_N1_TO_1: "clip",
    tflite.ActivationFunctionType.RELU6: "clip",
    tflite.ActivationFunctionType.TANH: "tanh",
}
_UNREAD = re.compile(r"CONV(?!ERT)|LSTM|RNN|SVDF|MATMUL|DOT_GENERAL|EINSUM", re.IGNORECASE)


def read_tflite(path: str, content: bytes) -> Network:
    if content[4:8] != b"TFL3":
        raise FormatError(f"{path} is not a TFLite model: it lacks the mark TFL3 at its start")
    network = Network()
    try:
        model = tflite.Model.GetRootAs(content)
        buffers = [_data(model.Buffers(i), content) for i in range(model.BuffersLength())]
        operators = [_operator_name(model.OperatorCodes(i)) for i in range(model.OperatorCodesLength())]
        for i in range(model.SubgraphsLength()):
            graph = _Graph(model.Subgraphs(i), buffers)
            network.assumed += graph.dynamic_inputs(path) if i == 0 else ()
            network.layers += graph.layers(operators)
            if graph.widened:
                network.assumed.append(
                    f"{path} stores narrower weights than it computes with, so its type is f32. "
                    "Add --dtype f16 if it runs in half precision, as with --fp16-turbo-mode."
                )
    # A flatbuffer is read where it lies, so damage shows as an offset that leads nowhere.
    except (struct.error, LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = "it points outside itself" if isinstance(error, struct.error) else error
        raise FormatError(f"{path} is a truncated or damaged TFLite model: {cause}") from None
    if model.SubgraphsLength() > 1:
        network.assumed.append(f"Each of the {model.SubgraphsLength()} subgraphs of {path} counts once.")
    return network


class _Graph:
    def __init__(self, graph: Any, buffers: list[Any]) -> None:
        self._graph = graph
        self._tensors = [graph.Tensors(i) for i in range(graph.TensorsLength())]
        self._data = {
            i: buffers[t.Buffer()]
            for i, t in enumerate(self._tensors)
            if t.Buffer() and buffers[t.Buffer()].size
        }
        self._constant = set(self._data)
        self._padded: dict[int, Sizes] = {}  # what a PAD put around each image that it made
        self.widened = False  # whether some weights are converted to f32 before use

    def dynamic_inputs(self, path: str) -> Iterator[str]:
        for tensor in (self._tensors[i] for i in _vector(self._graph, "Inputs")):
            signature, shape = _vector(tensor, "ShapeSignature"), _shape(tensor)
            # The converter stores 1 for a free axis. That is a usual batch, but no usual height or length.
            if any(free < 0 and size == 1 for free, size in zip(signature[1:], shape[1:], strict=False)):
                raise MlgoError(
                    f"{path}: input {_name(tensor)} has the free shape {list(signature)}, and a TFLite file "
                    "does not say how other shapes follow from it: convert the model with a fixed input shape"
                )
            if -1 in signature:
                yield f"{path}: input {_name(tensor)} has a free axis, and is taken as {list(shape)}."

    def layers(self, operators: list[str]) -> Iterator[Layer | LeftOut]:
        for operator in map(self._graph.Operators, range(self._graph.OperatorsLength())):
            kind = operators[operator.OpcodeIndex()]
            inputs, outputs = _vector(operator, "Inputs"), _vector(operator, "Outputs")
            if all(i in self._constant for i in inputs if i >= 0) and kind != "VAR_HANDLE":
                self._constant.update(outputs)
                self.widened |= kind == "DEQUANTIZE"
            elif kind == "PAD" and inputs[1] in self._data:
                self._note_padding(inputs[1], outputs[0])
            if kind in ("CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"):
                yield self._layer(kind, operator, inputs, self._tensors[outputs[0]])
            elif _UNREAD.search(kind):
                reason = DEPTHWISE if kind == "DEPTHWISE_CONV_2D" else f"{kind}, which mlgo does not read"
                yield LeftOut(_name(self._tensors[outputs[0]]) or kind, reason)

    def _note_padding(self, amounts: int, output: int) -> None:
        wide = self._tensors[amounts].Type() == tflite.TensorType.INT64
        match self._data[amounts].view("<i8" if wide else "<i4")[:9].tolist():
            case [0, 0, top, bottom, left, right, 0, 0]:
                self._padded[output] = top, left, bottom, right

    def _layer(self, kind: str, operator: Any, inputs: Sizes, output: Any) -> Layer | LeftOut:
        source, weights = (
            self._tensors[inputs[2 if kind == "TRANSPOSE_CONV" else 0]],
            self._tensors[inputs[1]],
        )
        name, dtype = _name(output) or kind, _dtype(source)
        if not all(map(_shape, (source, weights, output))):
            return LeftOut(name, "the file does not hold its shapes")
        self.widened |= dtype == "f32" != _dtype(weights)
        if kind == "BATCH_MATMUL":
            options = _options(operator, tflite.BatchMatMulOptions())
            transposed = (options.AdjX(), options.AdjY()) if options else (False, False)
            return matmul(name, dtype, _shape(source), _shape(weights), transposed)
        bias_at = 3 if kind == "TRANSPOSE_CONV" else 2
        weighted: dict[str, Any] = {
            "name": name,
            "dtype": dtype,
            "bias": len(inputs) > bias_at and inputs[bias_at] >= 0,
            "per_channel": bool(weights.Quantization()) and weights.Quantization().ScaleLength() > 1,
        }
        if kind == "FULLY_CONNECTED":
            weighted["activation"] = _activation(_options(operator, tflite.FullyConnectedOptions()))
            outputs, depth = _shape(weights)
            rows, constant = math.prod(_shape(source)) // depth, inputs[1] in self._constant
            return Dense(**weighted, rows=rows, inputs=depth, outputs=outputs, constant=constant)

        (batch, height, width, channels), (outputs, kh, kw, depth) = _shape(source), _shape(weights)
        _, output_height, output_width, _ = _shape(output)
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


def _data(buffer: Any, content: bytes) -> Any:
    """A view of a buffer's bytes. A large model keeps them after the flatbuffer, at an offset."""
    if buffer.Offset() > 1:
        return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    return buffer.DataAsNumpy() if buffer.DataLength() else np.empty(0, np.uint8)


def _operator_name(code: Any) -> str:
    # Codes above 127 moved to a wider field, and old files leave that one at 0.
    builtin = _OPERATORS.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "")
    return (code.CustomCode() or b"").decode(errors="replace") or builtin


def _options(operator: Any, options: Any) -> Any:
    if table := operator.BuiltinOptions():
        options.Init(table.Bytes, table.Pos)
        return options
    return None


def _activation(options: Any) -> str | None:
    return _ACTIVATIONS.get(options.FusedActivationFunction()) if options else None


def _vector(table: Any, field: str) -> Sizes:
    return tuple(getattr(table, f"{field}AsNumpy")().tolist()) if getattr(table, f"{field}Length")() else ()


def _shape(tensor: Any) -> Sizes:
    if tensor.ShapeLength() > _MAX_RANK or min(shape := _vector(tensor, "Shape"), default=0) < 0:
        raise ValueError("a tensor has an impossible shape")
    return shape


def _name(tensor: Any) -> str:
    """The converter joins the names of all the operators that it fused. The first is enough."""
    return bytes(tensor.Name() or b"").decode(errors="replace").partition(";")[0]


def _dtype(tensor: Any) -> str:
    name = _TYPES.get(tensor.Type(), "unknown")
    return _DTYPES.get(name, name)
