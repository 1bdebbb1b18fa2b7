"""The GEMM that a layer becomes, by two sets of rules.

Plain lowering gives the product that the layer's arithmetic spells, whichever library runs it. ACL's
lowering gives the GEMM, if any, that Arm Compute Library v52.3.0 asks its trees about.
"""

import math
from dataclasses import dataclass, replace

from mlgo.gemm.ip import MIDGARD_IPS
from mlgo.gemm.layers import Conv, Dense, Layer, LeftOut, MatMul, Omission, Sizes, TransposedConv, WithWeights
from mlgo.shapes.network import depthwise_layer, is_depthwise

_FLOATS = "f32", "f16"
_OLD_IPS = (*MIDGARD_IPS, "g71", "g72")
_MATMUL = "ACL runs it with its MatMul kernels, which no tree chooses"

# Layers that ACL knows by heart: (input size, kernel, inputs, outputs, stride, padding).
_DIRECT_IN_NCHW = (
    ((27, 27), (5, 5), 48, 128, (1, 1), (2, 2, 2, 2)),
    ((224, 224), (3, 3), 3, 64, (1, 1), (1, 1, 1, 1)),
)
_ALWAYS_GEMM = (
    ((224, 224), (3, 3), 3, 32, (2, 2), (0, 0, 1, 1)),
    ((160, 160), (3, 3), 3, 24, (2, 2), (0, 0, 1, 1)),
)

Shape = tuple[int, int, int, int]  # m, n, k, b


@dataclass(frozen=True, slots=True)
class Target:
    """How ACL will run. An ip that it does not know is treated as its newest GPU, as ACL treats it."""

    ip: str | None
    layout: str
    fast_math: bool


def lower_plainly(layer: Layer) -> Shape | LeftOut:
    """The layer's GEMM, or the reason why it has none."""
    match layer:
        case Dense():
            return layer.rows, layer.outputs, layer.inputs, 1
        case MatMul():
            return layer.m, layer.n, layer.k, layer.batch
        case _ if is_depthwise(layer):
            return depthwise_layer(layer.name)
    groups, taps = layer.groups, math.prod(layer.kernel)
    inputs, outputs, batch = layer.inputs // groups, layer.outputs // groups, layer.batch * groups
    if isinstance(layer, Conv):
        return math.prod(layer.output_size), outputs, taps * inputs, batch
    return math.prod(layer.size), taps * outputs, inputs, batch


def lower_for_acl(layer: Layer, target: Target) -> Shape | LeftOut:
    """The layer's GEMM, or the reason why no tree is asked."""
    match layer:
        case MatMul():
            return LeftOut(layer.name, _MATMUL)
        case Dense():
            by_matmul = not layer.constant and layer.rows == 1 and target.ip not in MIDGARD_IPS
            return LeftOut(layer.name, _MATMUL) if by_matmul else lower_plainly(layer)
        case _ if is_depthwise(layer):
            return depthwise_layer(layer.name)
        case _ if len(layer.size) > 2:
            return LeftOut(layer.name, "a 3-D convolution, which ACL runs with no GEMM", Omission.NO_GEMM)
    target = replace(target, layout=layer.layout or target.layout)
    return _lower_acl_conv(layer, target) if isinstance(layer, Conv) else _lower_acl_transposed(layer, target)


def as_acl_runs_it(layer: Layer, target: Target) -> WithWeights | None:
    """The layer with the target's settings, or None unless ACL has it as a convolution or dense layer."""
    if isinstance(layer, Dense):
        return layer
    if isinstance(layer, MatMul) or len(layer.size) > 2:
        return None
    layer = replace(layer, layout=layer.layout or target.layout)
    if isinstance(layer, Conv):
        return replace(layer, fast_math=target.fast_math)
    return None if is_depthwise(layer) else layer


def _lower_acl_conv(conv: Conv, target: Target) -> Shape | LeftOut:
    if conv.groups > 1:
        if target.layout != "nchw":
            return LeftOut(conv.name, "grouped, which ACL runs only in NCHW")
        depth = math.prod(conv.kernel) * conv.inputs // conv.groups + conv.bias
        return math.prod(conv.output_size), conv.outputs // conv.groups, depth, conv.groups
    method = conv.method or _conv_method(conv, target)
    if method == "gemm":
        return lower_plainly(conv)
    if method == "winograd" and (tile := _winograd_tile(conv, target)):
        tiles = math.prod(-(-size // side) for size, side in zip(conv.output_size, tile, strict=True))
        points = math.prod(side + k - 1 for side, k in zip(tile, conv.kernel, strict=True))
        return tiles, conv.outputs, conv.inputs, points
    return _run_without_gemm(conv, method)


def _lower_acl_transposed(layer: TransposedConv, target: Target) -> Shape | LeftOut:
    """The layer's GEMM, after CLDeconvolutionLayer::get_deconvolution_method."""
    if layer.groups > 1:
        return LeftOut(layer.name, "grouped and transposed, which ACL cannot run")
    if not layer.per_channel:
        if layer.kernel == layer.stride:
            return lower_plainly(layer)
        if target.layout == "nhwc" and layer.outputs <= {"f32": 16, "f16": 32}.get(layer.dtype, math.inf):
            return _run_without_gemm(layer, "direct")
    upsampled = Conv(
        name=layer.name,
        dtype=layer.dtype,
        batch=layer.batch,
        size=tuple(size + k - 1 for size, k in zip(layer.output_size, layer.kernel, strict=True)),
        output_size=layer.output_size,
        inputs=layer.inputs,
        outputs=layer.outputs,
        kernel=layer.kernel,
    )
    return _lower_acl_conv(upsampled, replace(target, fast_math=False))  # ACL does not pass the option on


def _run_without_gemm(layer: Conv | TransposedConv, method: str) -> LeftOut:
    return LeftOut(layer.name, f"ACL runs it by its {method} method, with no GEMM", Omission.NO_GEMM)


def _conv_method(conv: Conv, target: Target) -> str:
    """The method that ACL picks, after ClConv2d::get_convolution_method."""
    nchw = target.layout == "nchw"
    key = conv.size, conv.kernel, conv.inputs, conv.outputs, conv.stride, conv.padding
    if nchw and key in _DIRECT_IN_NCHW:
        return "direct"
    if key in _ALWAYS_GEMM or conv.dilation != (1, 1):
        return "gemm"
    tall = min(conv.size[0], conv.output_size[0]) > 720 and conv.kernel[0] == 9 and conv.padding[0] < 3
    floats = conv.dtype in _FLOATS
    if tall and (not nchw or (not floats and conv.kernel == (9, 9) and conv.stride[1] <= 2)):
        return "direct"
    if not nchw:
        return _nhwc_method(conv, target) if floats else "gemm"
    if conv.kernel[0] > 5 and conv.inputs > conv.outputs and _fft_is_valid(conv, target):
        return "fft"
    return "winograd" if conv.inputs >= 16 and _winograd_is_valid(conv, target) else "gemm"


def _nhwc_method(conv: Conv, target: Target) -> str:
    old, few_outputs, deep = target.ip in _OLD_IPS, conv.outputs <= 8, conv.inputs >= 16
    if _winograd_is_valid(conv, target) and conv.inputs >= 8 and (old or not few_outputs):
        return "winograd"
    pixels, taps = math.prod(conv.output_size), math.prod(conv.kernel)
    large = min(conv.kernel) >= (7 if target.ip in ("midgard", "bifrost", "g71", "g72") else 5)
    heavy = pixels * conv.outputs >= 131072
    if old:
        direct = large and deep and conv.inputs > conv.outputs
    elif target.ip == "g76":
        direct = deep and ((large and heavy) or few_outputs)
    else:
        first_layer = not deep and conv.stride != (1, 1) and conv.outputs < 64
        direct = few_outputs or (heavy and (first_layer or (deep and (large or pixels == 1))))
    if not direct:
        return "gemm"
    return "indirect" if target.ip in ("g77", "g78") and taps % 2 and 1 < taps <= 81 else "direct"


def _winograd_tile(conv: Conv, target: Target) -> Sizes | None:
    """The outputs that one transform gives, if ACL has one for this kernel."""
    nchw, side = target.layout == "nchw", max(conv.kernel)
    if side not in ((3, 5) if nchw else (3, 5, 7)) or min(conv.kernel) not in (1, side):
        return None
    small = side == 7 or (side == 3 and nchw and max(conv.size) <= 4)
    return tuple(1 if k == 1 else 2 if small else 4 for k in conv.kernel)


def _winograd_is_valid(conv: Conv, target: Target) -> bool:
    exact = conv.dtype == "f32" and min(conv.kernel) < 5
    return (
        (exact or (target.fast_math and conv.dtype in _FLOATS))
        and conv.stride == (1, 1)
        and all(pad <= k // 2 for pad, k in zip(conv.padding, conv.kernel * 2, strict=True))
        and _winograd_tile(conv, target) is not None
    )


def _fft_is_valid(conv: Conv, target: Target) -> bool:
    return (
        (conv.dtype == "f32" or (conv.dtype == "f16" and target.fast_math))
        and conv.kernel[0] == conv.kernel[1]
        and conv.output_size == conv.size
        and set(conv.padding) == {conv.kernel[0] // 2}
    )
