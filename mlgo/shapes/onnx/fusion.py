"""The bias and the activation that a runtime folds into a layer from the nodes after it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from mlgo.gemm.layers import Conv, Dense, Layer
from mlgo.shapes.network import LeftOut
from mlgo.shapes.onnx.graph import Step
from mlgo.shapes.onnx.layers import layers_of
from mlgo.shapes.onnx.nodes import attributes

_ACTIVATIONS = {
    "Relu": "relu",
    "Clip": "clip",
    "LeakyRelu": "leaky_relu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "HardSwish": "hard_swish",
}


def fused_layers(steps: Sequence[Step]) -> Iterator[tuple[Layer | LeftOut, int]]:
    """Each layer, and how often it runs."""
    readers: defaultdict[str, dict[int, Step]] = defaultdict(dict)
    for step in steps:
        for name in step.node.input:
            readers[name][id(step.node)] = step  # a node in a loop has a step for each of its shapes
    for step in steps:
        layers = layers_of(step)
        for layer, times in Counter(layers).items():
            # The nodes after an attention or an LSTM do not follow the layers inside it.
            if isinstance(layer, Conv | Dense) and len(layers) == 1:
                layer = _fused(layer, step, readers)
            yield layer, times * step.times


def _fused(layer: Conv | Dense, step: Step, readers: Mapping[str, Mapping[int, Step]]) -> Conv | Dense:
    if own := attributes(step.node).get("activation"):  # ONNX Runtime's optimiser has fused it already
        return replace(layer, activation=_ACTIVATIONS.get(own.decode(errors="replace")))
    # A result that a second node reads too must be written as it is.
    while len(following := readers.get(step.node.output[0], {})) == 1:
        (step,) = following.values()
        if not _adds_a_bias(step, layer.outputs):
            return replace(layer, activation=_ACTIVATIONS.get(step.node.op_type))
        layer = replace(layer, bias=True)
    return layer


def _adds_a_bias(step: Step, channels: int) -> bool:
    constants = (tensor.shape for tensor in step.inputs if tensor.constant and tensor.shape)
    by_channel = any(math.prod(shape) == channels for shape in constants)
    return bool(step.node.op_type == "BatchNormalization" or (step.node.op_type == "Add" and by_channel))
