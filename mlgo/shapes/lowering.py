"""Plain lowering: a layer is the product that its arithmetic spells, whichever library runs it."""

import math

from mlgo.gemm.layers import Conv, Dense, Layer, MatMul, TransposedConv
from mlgo.shapes.network import DEPTHWISE

Shape = tuple[int, int, int, int]  # m, n, k, b


def lower_plainly(layer: Layer) -> Shape | str:
    """The layer's GEMM, or the reason why it has none."""
    match layer:
        case Dense():
            return layer.rows, layer.outputs, layer.inputs, 1
        case MatMul():
            return layer.m, layer.n, layer.k, layer.batch
        case _ if is_depthwise(layer):
            return DEPTHWISE
    groups, taps = layer.groups, math.prod(layer.kernel)
    inputs, outputs, batch = layer.inputs // groups, layer.outputs // groups, layer.batch * groups
    if isinstance(layer, Conv):
        return math.prod(layer.output_size), outputs, taps * inputs, batch
    return math.prod(layer.size), taps * outputs, inputs, batch


def is_depthwise(layer: Conv | TransposedConv) -> bool:
    return 1 < layer.groups == layer.inputs
