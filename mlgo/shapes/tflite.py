"""A TFLite file as a network, once for each combination of the sizes given to its free axes.

Its tensors carry their shapes, but the converter stores 1 for every free axis, of inner tensors too. So
wherever a layer has a free axis, LiteRT runs the network to find its shapes.
"""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import tflite

from mlgo.errors import FormatError
from mlgo.gemm.layers import Conv, Dense, Layer, LeftOut, Sizes, TransposedConv
from mlgo.shapes.litert import Found, Signature, shapes_from_runs
from mlgo.shapes.network import (
    Dims,
    Network,
    as_depthwise,
    bindings,
    depthwise_layer,
    layer_dtype,
    matmul,
    same_padding,
    unbound_axes,
)

_OPERATORS = {code: name for name, code in vars(tflite.BuiltinOperator).items() if name.isupper()}
# A TFLite file names no axis. These are the usual ones, by the rank of the input.
_AXIS_NAMES = {2: ("batch", "seq"), 3: ("batch", "seq"), 4: ("batch", "height", "width")}

_MAX_RANK = 32
_TYPES = {code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()}
_ACTIVATIONS = {
    tflite.ActivationFunctionType.RELU: "relu",
    tflite.ActivationFunctionType.RELU_N1_TO_1: "clip",
    tflite.ActivationFunctionType.RELU6: "clip",
    tflite.ActivationFunctionType.TANH: "tanh",
}
_UNREAD = re.compile(r"CONV(?!ERT)|LSTM|RNN|SVDF|DOT_GENERAL|CUSTOM")  # of the built-in operators
_NO_PRODUCT = {"TFLite_Detection_PostProcess", *(x for x in _OPERATORS.values() if not _UNREAD.search(x))}
_DEPTHWISE = "DEPTHWISE_CONV_2D"
_LAYERS = "CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL", _DEPTHWISE
# A flatbuffer is read where it lies, so damage shows as an offset that leads nowhere.
_DAMAGE = struct.error, LookupError, TypeError, ValueError, AttributeError, ArithmeticError


class _Subgraph:
    """One subgraph of the file, as layers."""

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

    @property
    def inputs(self) -> dict[int, Any]:
        return {i: self._tensors[i] for i in _vector(self._graph, "Inputs")}

    @property
    def has_a_free_layer(self) -> bool:
        return any(self._is_free(kind, operator) for kind, operator in self._operators if kind in _LAYERS)

    def layers(self, found: Found, *, is_resized: bool) -> Iterator[Layer | LeftOut]:
        """The layers, with the shapes that LiteRT `found`. Unless `is_resized`, fixed ones need none."""
        for kind, operator in self._operators:
            inputs, outputs = _vector(operator, "Inputs"), _vector(operator, "Outputs")
            if all(i in self._constant for i in inputs if i >= 0) and kind != "VAR_HANDLE":
                self._constant.update(outputs)
                self.widened |= kind == "DEQUANTIZE"
                continue
            if kind == "PAD" and inputs[1] in self._data:
                self._note_padding(inputs[1], outputs[0])
            name = (_name_of(self._tensors[outputs[0]]) if outputs else "") or kind
            if kind in _LAYERS:
                is_free, indices = is_resized or self._is_free(kind, operator), _operands(kind, operator)
                shapes = [found.shape(i) if is_free else _shape_of(self._tensors[i]) for i in indices]
                why = found.why_not if is_free else "the file does not hold its shapes"
                if kind == _DEPTHWISE:
                    yield self._depthwise(name, operator, shapes)
                elif all(shapes):
                    yield self._layer(kind, name, operator, shapes)
                else:
                    yield LeftOut(name, f"of unknown shape ({why})")
            elif kind not in _NO_PRODUCT:
                yield LeftOut(name, f"{kind or 'a newer operator'}, which mlgo does not read")

    def _is_free(self, kind: str, operator: Any) -> bool:
        return any(-1 in _vector(self._tensors[i], "ShapeSignature") for i in _operands(kind, operator))

    def _depthwise(self, name: str, operator: Any, shapes: list[Sizes]) -> Conv | LeftOut:
        with suppress(*_DAMAGE):  # it holds no GEMM, so the network can be tuned without its sizes
            if isinstance(conv := self._layer(_DEPTHWISE, name, operator, shapes), Conv):
                return as_depthwise(conv)
        return depthwise_layer(name)

    def _note_padding(self, amounts: int, output: int) -> None:
        wide = self._tensors[amounts].Type() == tflite.TensorType.INT64
        match self._data[amounts].view("<i8" if wide else "<i4")[:9].tolist():
            case [0, 0, top, bottom, left, right, 0, 0]:
                self._padded[output] = top, left, bottom, right

    def _layer(self, kind: str, name: str, operator: Any, shapes: list[Sizes]) -> Layer:
        source, weights, _ = (self._tensors[i] for i in _operands(kind, operator))
        source_shape, weights_shape, output_shape = shapes
        inputs, dtype = _vector(operator, "Inputs"), _dtype(source)
        self.widened |= kind != _DEPTHWISE and dtype == "f32" and _dtype(weights) != "f32"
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
        if kind == _DEPTHWISE:  # whose weights are [1, kh, kw, outputs]
            outputs, depth = depth, outputs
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
        table = tflite.DepthwiseConv2DOptions() if kind == _DEPTHWISE else tflite.Conv2DOptions()
        options = _options(operator, table)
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


def read_tflite(path: str, content: bytes, dims: Dims) -> Network:
    if content[4:8] != b"TFL3":
        raise FormatError(f"{path} is not a TFLite network: it lacks the mark TFL3 at its start")
    network = Network()
    try:
        model = tflite.Model.GetRootAs(content)
        buffers = [_buffer_bytes(model.Buffers(i), content) for i in range(model.BuffersLength())]
        operators = [_operator_name(model.OperatorCodes(i)) for i in range(model.OperatorCodesLength())]
        graphs = [_Subgraph(model.Subgraphs(i), buffers, operators) for i in range(model.SubgraphsLength())]
        for found, is_resized in _sizings(path, content, graphs, _signatures(model, graphs), dims, network):
            for number, graph in enumerate(graphs):
                network.layers += graph.layers(found[number], is_resized=is_resized)
        if any(graph.widened for graph in graphs):
            network.assumed.append(
                f"{path} stores narrower weights than it computes with, so its type is f32. "
                "Add --dtype f16 if it runs in half precision, as with --fp16-turbo-mode."
            )
    except _DAMAGE as error:
        cause = "it points outside itself" if isinstance(error, struct.error) else error
        raise FormatError(f"{path} is a truncated or damaged TFLite network: {cause}") from None
    if model.SubgraphsLength() > 1:
        network.assumed.append(f"Each of the {model.SubgraphsLength()} subgraphs of {path} counts once.")
    return network


def _signatures(model: Any, graphs: list[_Subgraph]) -> list[Signature]:
    """The ways to run the network. A file with no signature is run from its first subgraph."""
    found = []
    for signature in map(model.SignatureDefs, range(model.SignatureDefsLength())):
        inputs = map(signature.Inputs, range(signature.InputsLength()))
        names = {given.TensorIndex(): given.Name().decode() for given in inputs}
        found.append(Signature(signature.SignatureKey().decode(), signature.SubgraphIndex(), names))
    return found or [Signature(None, 0, dict.fromkeys(graphs[0].inputs, ""))]


def _sizings(
    path: str,
    content: bytes,
    graphs: list[_Subgraph],
    signatures: list[Signature],
    dims: Dims,
    network: Network,
) -> Iterator[tuple[list[Found], bool]]:
    """For each combination of sizes: the shapes in each subgraph, and whether any input was resized."""
    inputs = {(x.subgraph, i): tensor for x in signatures for i, tensor in graphs[x.subgraph].inputs.items()}
    stored = {place: _shape_of(tensor) for place, tensor in inputs.items()}
    axes = {
        (place, axis): _axis_name(tensor, axis, dims)
        for place, tensor in inputs.items()
        for axis, size in enumerate(_vector(tensor, "ShapeSignature"))
        if size < 0
    }
    network.axes.update(axes.values())
    unbound = [(name, axis, stored[place][axis]) for (place, axis), name in axes.items() if name not in dims]
    # The converter stores 1 for a free axis. That is a usual batch, but no usual height or length.
    if needed := {name: None for name, axis, size in unbound if axis and size == 1}:
        raise unbound_axes(path, list(needed))
    network.assumed += (
        f"{path} has the free axis {name}, which is taken as {size}; --dim gives other sizes."
        for name, _, size in unbound
    )
    for binding in bindings(dims, dict.fromkeys(axes.values())):
        shapes = {
            place: tuple(binding.get(axes.get((place, axis), ""), size) for axis, size in enumerate(shape))
            for place, shape in stored.items()
        }
        if shapes != stored or any(graph.has_a_free_layer for graph in graphs):
            yield shapes_from_runs(content, signatures, shapes, len(graphs)), shapes != stored
        else:
            yield [Found()] * len(graphs), False


def _axis_name(tensor: Any, axis: int, dims: Dims) -> str:
    """The name that --dim knows an axis by. All inputs share the usual ones; `INPUT:AXIS` singles one out."""
    own, usual = f"{_name_of(tensor)}:{axis}", _AXIS_NAMES.get(tensor.ShapeLength(), ("batch",))
    return own if own in dims or axis >= len(usual) else usual[axis]


def _operands(kind: str, operator: Any) -> Sizes:
    """The tensors of a layer's input, weights and output."""
    inputs = _vector(operator, "Inputs")
    return inputs[2 if kind == "TRANSPOSE_CONV" else 0], inputs[1], _vector(operator, "Outputs")[0]


def _buffer_bytes(buffer: Any, content: bytes) -> Any:
    """A view of a buffer's bytes. A large network keeps them after the flatbuffer, at an offset."""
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


def _shape_of(tensor: Any) -> Sizes:
    if tensor.ShapeLength() > _MAX_RANK or min(shape := _vector(tensor, "Shape"), default=0) < 0:
        raise ValueError("a tensor has an impossible shape")
    return shape


def _name_of(tensor: Any) -> str:
    """A tensor's first name. The converter joins the names of all the operators that it fused."""
    return bytes(tensor.Name() or b"").decode(errors="replace").partition(";")[0]


def _dtype(tensor: Any) -> str:
    return layer_dtype(_TYPES.get(tensor.Type(), "unknown"))
