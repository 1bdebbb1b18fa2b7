"""A walk through an ONNX graph, in the order in which it runs, that knows each node's tensors."""

import math
from collections import ChainMap
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter

import onnx
from onnx import numpy_helper

from mlgo.shapes.onnx.operators import apply
from mlgo.shapes.onnx.tensors import Tensor, stored, typed

_REARRANGING = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True, slots=True)
class Step:
    node: onnx.NodeProto
    inputs: Sequence[Tensor]  # an optional input that is absent is `Tensor()`
    outputs: Sequence[Tensor]


def walk(graph: onnx.GraphProto, opset: int, binding: Mapping[str, int]) -> Iterator[Step]:
    scope: ChainMap[str, Tensor] = ChainMap()
    for given in graph.input:
        scope[given.name] = replace(typed(given.type, binding), lost=f"input {given.name} has no fixed shape")
    return _walk(graph, scope, opset, binding)


def subgraphs(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {attribute.name: attribute.g for attribute in node.attribute if attribute.HasField("g")}


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), node.op_type))


def _walk(
    graph: onnx.GraphProto, scope: ChainMap[str, Tensor], opset: int, binding: Mapping[str, int]
) -> Iterator[Step]:
    scope.update({proto.name: stored(proto) for proto in graph.initializer})
    for sparse in graph.sparse_initializer:
        scope[sparse.values.name] = Tensor(sparse.values.data_type, tuple(sparse.dims), constant=True)
    declared = {info.name: info.type for info in (*graph.value_info, *graph.output)}
    for node in _in_order(graph.node):
        inputs = {
            name: scope.get(name) or Tensor(lost=f"nothing makes {name}") for name in node.input if name
        }
        if bodies := subgraphs(node):
            outputs = yield from _control_flow(node, bodies, scope, opset, binding)
        else:
            outputs = _outputs(node, inputs, opset)
        for name, tensor in zip(node.output, outputs, strict=False):
            # What the file declares may be stale, so it only fills gaps, as after a custom operator.
            if tensor.shape is None and name in declared:
                fallback = typed(declared[name], binding)
                tensor = replace(tensor, element=tensor.element or fallback.element, shape=fallback.shape)
            scope[name] = tensor
        tensors = [inputs.get(name, Tensor()) for name in node.input]
        yield Step(node, tensors, [scope.get(name, Tensor()) for name in node.output])


def _in_order(nodes: Sequence[onnx.NodeProto]) -> Sequence[onnx.NodeProto]:
    """ONNX asks for nodes in order, but runtimes do not, so some converters append theirs at the end."""
    makers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    needs = {i: [makers[name] for name in _reads(node) if name in makers] for i, node in enumerate(nodes)}
    if all(maker < i for i, needed in needs.items() for maker in needed):
        return nodes
    return [nodes[i] for i in TopologicalSorter(needs).static_order()]


def _reads(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and what its bodies take from around them."""
    inside = list(nodes_within([node]))[1:]
    made = {name for each in inside for name in each.output}
    return [*node.input, *(name for each in inside for name in each.input if name not in made)]


def _outputs(node: onnx.NodeProto, inputs: Mapping[str, Tensor], opset: int) -> list[Tensor]:
    try:
        outputs, cause = apply(node, inputs, opset), "its shape depends on the data"
    except ValueError as error:
        outputs, cause = [Tensor()] * len(node.output), str(error)
    earlier = (tensor.lost for tensor in inputs.values() if tensor.shape is None)
    lost = next(earlier, f"{node.op_type} {name_of(node)}: {cause}")
    constant = all(tensor.constant for tensor in inputs.values())
    quantized, per_channel = None, False
    if node.op_type == "DequantizeLinear":
        values, scales = (inputs[name] for name in node.input[:2])
        quantized, per_channel = values.element, math.prod(scales.shape or ()) > 1
    elif node.op_type in _REARRANGING:
        quantized, per_channel = inputs[node.input[0]].quantized, inputs[node.input[0]].per_channel
    return [
        replace(t, constant=t.constant or constant, quantized=quantized, per_channel=per_channel, lost=lost)
        for t in outputs
    ]


def _control_flow(
    node: onnx.NodeProto,
    bodies: Mapping[str, onnx.GraphProto],
    scope: ChainMap[str, Tensor],
    opset: int,
    binding: Mapping[str, int],
) -> Generator[Step, None, list[Tensor]]:
    """Follow an If whose condition is known. In any other body, the steps come with no tensors."""
    if node.op_type == "If" and (condition := scope.get(node.input[0], Tensor()).value):
        body = bodies["then_branch" if numpy_helper.to_array(condition).all() else "else_branch"]
        yield from _walk(body, inner := scope.new_child(), opset, binding)
        return [inner[output.name] for output in body.output]
    unknown = Tensor(lost=f"{node.op_type} {name_of(node)}: what it runs depends on the data")
    for body in bodies.values():
        for inside in nodes_within(body.node):
            yield Step(inside, [unknown] * len(inside.input), [unknown] * len(inside.output))
    return [unknown] * len(node.output)


def nodes_within(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for body in subgraphs(node).values():
            yield from nodes_within(body.node)
