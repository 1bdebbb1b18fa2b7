"""An ONNX file as a network, once for each combination of the sizes given to its symbolic axes."""

import math
from functools import cache
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import inliner

from mlgo.errors import FormatError, MlgoError
from mlgo.gemm.layers import Conv, LeftOut
from mlgo.shapes.network import MAX_LAYERS, Dims, Network, bindings, unbound_axes
from mlgo.shapes.onnx.graph import Step, Walk
from mlgo.shapes.onnx.layers import Unsized, fused_layers
from mlgo.shapes.onnx.nodes import MAX_VALUES, fed_inputs, nodes_within
from mlgo.shapes.onnx.sample import check_sample, read_sample, steps_on
from mlgo.text import count

_MAX_NODES = 2_000_000  # once its functions are written out


def read_onnx(path: str, content: bytes, dims: Dims, sample: Path | None) -> Network:
    try:
        # Parsing bytes, rather than loading a path, never opens the files of external weights.
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        raise FormatError(f"{path} is truncated, damaged or not an ONNX network") from None
    _share_opsets(model)
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    if not model.HasField("graph") or not model.opset_import:
        raise FormatError(f"{path} is truncated or not an ONNX network: it has no graph or no operator set")
    try:
        if sample:
            network = _from_run(path, model, opset, sample)
        else:
            network = _from_file(path, _inlined(path, model, keep_weights=False).graph, opset, dims)
    except MlgoError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
        onnx.checker.ValidationError,
    ) as error:
        raise FormatError(f"{path} is not a valid ONNX network: {error}") from None
    if any(isinstance(layer, Conv) for layer in network.layers):
        network.assumed_for["acl"] = ["Arm NN's own ONNX parser keeps NCHW: --layout nchw matches it."]
    return network


def _from_file(path: str, graph: onnx.GraphProto, opset: int, dims: Dims) -> Network:
    free = _name_free_axes(graph)
    declared = (axis.dim_param for info in graph.value_info for axis in info.type.tensor_type.shape.dim)
    axes = [*free, *sorted(set(declared) - {*free, ""})]
    network = Network(axes=set(axes))
    unsized: list[Unsized] = []
    for binding in bindings(dims, axes):
        unsized += _add_layers(network, path, Walk(opset, binding).steps(graph, {}))
    if unsized and (unbound := [axis for axis in free if axis not in dims]):
        raise unbound_axes(path, unbound)
    if by_data := {layer.name for layer in unsized if layer.doubt.by_data}:
        arrays = ", ".join(given.name for given in fed_inputs(graph))
        network.assumed.append(
            f"{path} has {count(len(by_data), 'layer')} that only a run can size, so much of its work may be "
            f"missing. Save a typical input with numpy.savez ({arrays}), and add --input SAMPLE.npz."
        )
    return network


def _from_run(path: str, model: onnx.ModelProto, opset: int, source: Path) -> Network:
    check_sample(sample := read_sample(source), source, path, model.graph)
    network = Network(assumed=[f"{path} has the shapes of one run on {source}."], ran=True)
    whole = _inlined(path, model, keep_weights=True)
    _add_layers(network, path, list(steps_on(sample, path, whole, opset, inlined=whole is not model)))
    if unused := sorted(set(sample) - {given.name for given in fed_inputs(model.graph)}):
        network.assumed.append(f"{source} also holds {', '.join(unused)}, which {path} does not take.")
    network.axes = set(_name_free_axes(model.graph))
    return network


def _add_layers(network: Network, path: str, steps: list[Step]) -> list[Unsized]:
    """Add the layers of `steps` and any guesses to the network, and return the layers that have no size."""
    unsized = []
    for layer, times in fused_layers(steps):
        if len(network.layers) + times > MAX_LAYERS:
            raise MlgoError(f"{path} runs more than the limit of {MAX_LAYERS:,} layers: give smaller sizes")
        if isinstance(layer, Unsized):
            unsized.append(layer)
            network.layers.append(LeftOut(layer.name, f"of unknown shape ({layer.doubt.text})"))
        elif isinstance(layer, LeftOut):
            network.layers.append(layer)
        else:
            network.layers += [layer] * times
    guessed = {step.node.op_type: step.unknown_operator for step in steps if step.unknown_operator}
    for operator, why in guessed.items():
        network.assumed.append(
            f"{path}: {operator} is taken to keep the shape of its first input ({why.text})."
        )
    return unsized


def _name_free_axes(graph: onnx.GraphProto) -> list[str]:
    """The symbolic axes of the inputs. A nameless one becomes `batch` if it is first, else `input:axis`."""
    names = []
    for given in fed_inputs(graph):
        for i, axis in enumerate(given.type.tensor_type.shape.dim):
            if not axis.HasField("dim_value") or axis.dim_value < 0:
                axis.dim_param = axis.dim_param.strip("?") or (f"{given.name}:{i}" if i else "batch")
                names.append(axis.dim_param)
    return list(dict.fromkeys(names))


def _share_opsets(model: onnx.ModelProto) -> None:
    """Give functions the model's operator sets, with which ONNX has them agree. The inliner skips others."""
    versions = {opset.domain: opset.version for opset in model.opset_import}
    for opset in (opset for function in model.functions for opset in function.opset_import):
        if opset.domain not in versions:
            versions[opset.domain] = opset.version
            model.opset_import.append(opset)
        opset.version = versions[opset.domain]


def _inlined(path: str, model: onnx.ModelProto, *, keep_weights: bool) -> onnx.ModelProto:
    if not model.functions:
        return model
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}

    @cache
    def size(function: tuple[str, str, str] | None) -> int:
        nodes = nodes_within(bodies[function] if function else model.graph.node)
        return sum(size(key) if (key := (n.domain, n.op_type, n.overload)) in bodies else 1 for n in nodes)

    if size(None) > _MAX_NODES:
        raise MlgoError(f"{path} has functions that expand past the limit of {_MAX_NODES} nodes")
    for tensor in model.graph.initializer:  # the inliner copies the model, twice
        if math.prod(tensor.dims) > MAX_VALUES and not keep_weights:
            tensor.ClearField("raw_data")
    return inliner.inline_local_functions(model)
