"""An ONNX file as a network, once for each combination of the sizes given to its symbolic axes."""

import math
import shlex
from functools import cache

import onnx
from google.protobuf.message import DecodeError
from onnx import inliner

from mlgo.errors import FormatError, MlgoError
from mlgo.gemm.layers import Conv
from mlgo.shapes.dims import Dims, bindings
from mlgo.shapes.network import LeftOut, Network
from mlgo.shapes.onnx.fusion import fused_layers
from mlgo.shapes.onnx.graph import nodes_within, walk
from mlgo.shapes.onnx.layers import UNKNOWN_SHAPE
from mlgo.shapes.onnx.tensors import MAX_VALUES

MAX_NODES = 2_000_000  # once its functions are written out


def read_onnx(path: str, content: bytes, dims: Dims) -> Network:
    try:
        # Parsing bytes, rather than loading a path, never opens the files of external weights.
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        raise FormatError(f"{path} is truncated, damaged or not an ONNX model") from None
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    if not model.HasField("graph") or not model.opset_import:
        raise FormatError(f"{path} is truncated or not an ONNX model: it has no graph or no operator set")
    try:
        return _network(path, _inlined(path, model).graph, opset, dims)
    except MlgoError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        OverflowError,
        RuntimeError,
        onnx.checker.ValidationError,
    ) as error:
        raise FormatError(f"{path} is not a valid ONNX model: {error}") from None


def _network(path: str, graph: onnx.GraphProto, opset: int, dims: Dims) -> Network:
    free = _name_free_axes(graph)
    declared = (axis.dim_param for info in graph.value_info for axis in info.type.tensor_type.shape.dim)
    axes = [*free, *sorted(set(declared) - {*free, ""})]
    network = Network(axes=set(axes))
    for binding in bindings(dims, axes):
        network.layers += fused_layers(walk(graph, opset, binding))
    unknown = any(isinstance(layer, LeftOut) and UNKNOWN_SHAPE in layer.reason for layer in network.layers)
    if unknown and (unbound := [axis for axis in free if axis not in dims]):
        flags = " ".join(f"--dim {shlex.quote(f'{axis}=N')}" for axis in unbound)
        raise MlgoError(
            f"{path} has symbolic axes with no size: {', '.join(unbound)}. Bind them with {flags}"
        )
    if any(isinstance(layer, Conv) for layer in network.layers):
        network.assumed_for["acl"] = ["Arm NN's own ONNX parser keeps NCHW: --layout nchw matches it."]
    return network


def _name_free_axes(graph: onnx.GraphProto) -> list[str]:
    """The symbolic axes of the inputs. A nameless one becomes `batch` if it is first, else `input:axis`."""
    weights = {tensor.name for tensor in graph.initializer}
    names = []
    for given in graph.input:
        for i, axis in enumerate(() if given.name in weights else given.type.tensor_type.shape.dim):
            if not axis.HasField("dim_value") or axis.dim_value < 0:
                axis.dim_param = axis.dim_param.strip("?") or (f"{given.name}:{i}" if i else "batch")
                names.append(axis.dim_param)
    return list(dict.fromkeys(names))


def _inlined(path: str, model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.functions:
        return model
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}

    @cache
    def size(function: tuple[str, str, str] | None) -> int:
        nodes = nodes_within(bodies[function] if function else model.graph.node)
        return sum(size(key) if (key := (n.domain, n.op_type, n.overload)) in bodies else 1 for n in nodes)

    if size(None) > MAX_NODES:
        raise MlgoError(f"{path} has functions that expand past the limit of {MAX_NODES} nodes")
    for tensor in model.graph.initializer:  # the inliner copies the model, twice
        if math.prod(tensor.dims) > MAX_VALUES:
            tensor.ClearField("raw_data")
    return inliner.inline_local_functions(model)
