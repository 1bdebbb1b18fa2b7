"""Plain questions about the nodes of an ONNX graph, and what is known of a tensor before it runs."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

import onnx
from onnx import helper, numpy_helper

from mlgo.gemm.layers import Sizes
from mlgo.shapes.network import layer_dtype

MAX_VALUES = 1024  # a larger tensor holds weights or activations, and no shape depends on its values


@dataclass(frozen=True, slots=True)
class Doubt:
    """Why a shape, or how often a node runs, is not known."""

    text: str = ""  # for the user
    by_data: bool = False  # so a run on a sample would tell


@dataclass(frozen=True, slots=True)
class Tensor:
    element: int = onnx.TensorProto.UNDEFINED
    shape: Sizes | None = None
    value: onnx.TensorProto | None = None
    constant: bool = False
    quantized: int | None = None  # the element type that it was dequantised from
    per_channel: bool = False
    lost: Doubt = Doubt()  # why there is no shape, if there is none
    guess: Doubt | None = None  # why the shape is only a guess, if it is
    items: "tuple[Tensor, ...] | None" = None  # of a sequence, which has no shape

    @property
    def is_sized(self) -> bool:
        return self.shape is not None or self.items is not None

    @property
    def is_small(self) -> bool:
        return self.shape is not None and math.prod(self.shape) <= MAX_VALUES

    @property
    def type(self) -> onnx.TypeProto:
        own = helper.make_tensor_type_proto(self.element, self.shape)
        return own if self.items is None else helper.make_sequence_type_proto(own)

    @property
    def number(self) -> int | None:
        """The tensor's value, if that is known and is a single one."""
        if self.value is None or math.prod(self.value.dims) != 1:
            return None
        return int(numpy_helper.to_array(self.value).item())


def stored(proto: onnx.TensorProto) -> Tensor:
    """A tensor of the file's own. If its values are in another file, they stay there."""
    usable = math.prod(proto.dims) <= MAX_VALUES and proto.data_location != onnx.TensorProto.EXTERNAL
    return Tensor(proto.data_type, tuple(proto.dims), proto if usable else None, constant=True)


def typed(proto: onnx.TypeProto, binding: Mapping[str, int]) -> Tensor:
    """A tensor of this type, with a shape if every axis is a number or is bound."""
    tensor = proto.tensor_type
    sizes = [
        axis.dim_value if axis.HasField("dim_value") else binding.get(axis.dim_param, -1)
        for axis in tensor.shape.dim
    ]
    known = tensor.HasField("shape") and min(sizes, default=0) >= 0
    return Tensor(tensor.elem_type, tuple(sizes) if known else None)


def dtype_of(source: Tensor, weights: Tensor) -> str:
    """A product's type: 8 bits if both operands were just dequantised. Narrow weights alone are widened."""
    element = source.quantized if source.quantized and weights.quantized else source.element
    return layer_dtype(onnx.TensorProto.DataType.Name(element))


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller feeds. Older files list their weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [given for given in graph.input if given.name not in weights]


def subgraphs(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {attribute.name: attribute.g for attribute in node.attribute if attribute.HasField("g")}


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), node.op_type))


def in_order(nodes: Sequence[onnx.NodeProto]) -> Sequence[onnx.NodeProto]:
    """The nodes in running order. ONNX asks for it but runtimes do not, so some converters ignore it."""
    makers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    needs = {i: [makers[name] for name in _reads(node) if name in makers] for i, node in enumerate(nodes)}
    if all(maker < i for i, needed in needs.items() for maker in needed):
        return nodes
    return [nodes[i] for i in TopologicalSorter(needs).static_order()]


def nodes_within(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for body in subgraphs(node).values():
            yield from nodes_within(body.node)


def is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")


def is_of_runtime(node: onnx.NodeProto) -> bool:
    return node.domain in ("com.microsoft", "com.microsoft.nchwc")


def is_random(node: onnx.NodeProto) -> bool:
    return bool(re.match("Random|Bernoulli|Multinomial", node.op_type))


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _reads(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and what its bodies take from around them."""
    inside = list(nodes_within([node]))[1:]
    made = {name for each in inside for name in each.output}
    return [*node.input, *(name for each in inside for name in each.input if name not in made)]
