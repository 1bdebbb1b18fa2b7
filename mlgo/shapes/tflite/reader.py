"""A TFLite file as a network, once for each combination of the sizes given to its free axes."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import tflite

from mlgo.errors import FormatError, MlgoError
from mlgo.gemm.layers import Sizes
from mlgo.shapes.dims import Dims, bindings, unbound_axes
from mlgo.shapes.network import Network
from mlgo.shapes.tflite.graph import Subgraph, name_of, shape_of, vector
from mlgo.shapes.tflite.run import shapes_at

_OPERATORS = {code: name for name, code in vars(tflite.BuiltinOperator).items() if name.isupper()}
# A TFLite file names no axis. These are the usual ones, by the rank of the input.
_AXIS_NAMES = {2: ("batch", "seq"), 3: ("batch", "seq"), 4: ("batch", "height", "width")}


def read_tflite(path: str, content: bytes, dims: Dims) -> Network:
    if content[4:8] != b"TFL3":
        raise FormatError(f"{path} is not a TFLite network: it lacks the mark TFL3 at its start")
    network = Network()
    try:
        model = tflite.Model.GetRootAs(content)
        buffers = [_data(model.Buffers(i), content) for i in range(model.BuffersLength())]
        operators = [_operator_name(model.OperatorCodes(i)) for i in range(model.OperatorCodesLength())]
        graphs = [Subgraph(model.Subgraphs(i), buffers, operators) for i in range(model.SubgraphsLength())]
        for resized in _sizings(path, content, graphs[0], dims, network):
            for i, graph in enumerate(graphs):
                network.layers += graph.layers(resized[i] if resized else {})
        if any(graph.widened for graph in graphs):
            network.assumed.append(
                f"{path} stores narrower weights than it computes with, so its type is f32. "
                "Add --dtype f16 if it runs in half precision, as with --fp16-turbo-mode."
            )
    # A flatbuffer is read where it lies, so damage shows as an offset that leads nowhere.
    except (struct.error, LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = "it points outside itself" if isinstance(error, struct.error) else error
        raise FormatError(f"{path} is a truncated or damaged TFLite network: {cause}") from None
    if model.SubgraphsLength() > 1:
        network.assumed.append(f"Each of the {model.SubgraphsLength()} subgraphs of {path} counts once.")
    return network


def _sizings(
    path: str, content: bytes, graph: Subgraph, dims: Dims, network: Network
) -> Iterator[list[dict[int, Sizes]] | None]:
    """The shapes in each subgraph, for each combination of sizes; None where the stored ones serve."""
    inputs = graph.free_inputs()
    stored = {index: shape_of(tensor) for index, tensor in inputs.items()}
    axes = {
        (index, axis): _axis_name(tensor, axis, dims)
        for index, tensor in inputs.items()
        for axis, size in enumerate(vector(tensor, "ShapeSignature"))
        if size < 0
    }
    network.axes.update(axes.values())
    unbound = {place: name for place, name in axes.items() if name not in dims}
    # The converter stores 1 for a free axis. That is a usual batch, but no usual height or length.
    if needed := {name: None for (index, axis), name in unbound.items() if axis and stored[index][axis] == 1}:
        raise unbound_axes(path, list(needed))
    network.assumed += (
        f"{path} has the free axis {name}, which is taken as {stored[index][axis]}; --dim gives other sizes."
        for (index, axis), name in unbound.items()
    )
    as_stored = all(
        name not in dims or (axis == 0 and dims[name] == [stored[index][0]])
        for (index, axis), name in axes.items()
    )
    if not inputs or (as_stored and graph.stored_shapes_agree()):
        yield None
        return
    for binding in bindings(dims, dict.fromkeys(axes.values())):
        sizes = {place: binding[name] for place, name in axes.items() if name in binding}
        shapes = {
            index: tuple(sizes.get((index, axis), size) for axis, size in enumerate(shape))
            for index, shape in stored.items()
        }
        try:
            yield shapes_at(path, content, shapes)
        except MlgoError as error:
            if not as_stored:
                raise
            network.assumed.append(
                f"The shapes that {path} stores disagree, so some may be too small: {error}"
            )
            yield None


def _axis_name(tensor: Any, axis: int, dims: Dims) -> str:
    """`INPUT:AXIS` singles one out. Otherwise all inputs share the usual names."""
    own, usual = f"{name_of(tensor)}:{axis}", _AXIS_NAMES.get(tensor.ShapeLength(), ("batch",))
    return own if own in dims or axis >= len(usual) else usual[axis]


def _data(buffer: Any, content: bytes) -> Any:
    """A view of a buffer's bytes. A large network keeps them after the flatbuffer, at an offset."""
    if buffer.Offset() > 1:
        return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    return buffer.DataAsNumpy() if buffer.DataLength() else np.empty(0, np.uint8)


def _operator_name(code: Any) -> str:
    # Codes above 127 moved to a wider field, and old files leave that one at 0.
    builtin = _OPERATORS.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "")
    return (code.CustomCode() or b"").decode(errors="replace") or builtin
