"""Plain questions about the nodes of an ONNX graph."""

from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter
from typing import Any

import onnx
from onnx import helper


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older files list their weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [given for given in graph.input if given.name not in weights]


def subgraphs(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {attribute.name: attribute.g for attribute in node.attribute if attribute.HasField("g")}


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), node.op_type))


def in_order(nodes: Sequence[onnx.NodeProto]) -> Sequence[onnx.NodeProto]:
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


def nodes_within(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for body in subgraphs(node).values():
            yield from nodes_within(body.node)


def is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")


def is_of_runtime(node: onnx.NodeProto) -> bool:
    return node.domain in ("com.microsoft", "com.microsoft.nchwc")


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
