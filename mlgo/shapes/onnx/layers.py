"""The ONNX operators that multiply matrices, as layers."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mlgo.gemm.layers import Conv, Dense, Layer, LeftOut, MatMul, Sizes, TransposedConv
from mlgo.shapes.network import MAX_LAYERS, matmul, same_padding
from mlgo.shapes.onnx.graph import Step
from mlgo.shapes.onnx.nodes import Doubt, attributes, dtype_of, is_of_runtime, is_standard, name_of
from mlgo.shapes.onnx.operators import has_no_product

_ACTIVATIONS = {
    "Relu": "relu",
    "Clip": "clip",
    "LeakyRelu": "leaky_relu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "HardSwish": "hard_swish",
}

_Readers = dict[str, Callable[[Step], list[Layer]]]


@dataclass(frozen=True, slots=True)
class Unsized:
    """A layer whose shape, or how often it runs, is not known."""

    name: str
    doubt: Doubt


def fused_layers(steps: Sequence[Step]) -> Iterator[tuple[Layer | LeftOut | Unsized, int]]:
    """Each layer, and how often it runs."""
    consumers: defaultdict[str, dict[int, Step]] = defaultdict(dict)
    for step in steps:
        for name in step.node.input:
            consumers[name][id(step.node)] = step  # a node in a loop has a step for each of its shapes
    for step in steps:
        layers = _layers_of(step)
        for layer, times in Counter(layers).items():
            # The nodes after an attention or an LSTM do not follow the layers inside it.
            if isinstance(layer, Conv | Dense) and len(layers) == 1:
                layer = _fused(layer, step, consumers)
            yield layer, times * step.times


def _layers_of(step: Step) -> Sequence[Layer | LeftOut | Unsized]:
    """The layers of one run of a node. Raises ValueError if its tensors do not fit one another."""
    node, name = step.node, name_of(step.node)
    readers = _STANDARD if is_standard(node) else _OF_ONNX_RUNTIME if is_of_runtime(node) else {}
    if not (read := readers.get(node.op_type)):
        return [] if has_no_product(node) else [LeftOut(name, f"{node.op_type}, which mlgo does not read")]
    if all(tensor.constant for given, tensor in zip(node.input, step.inputs, strict=True) if given):
        return []  # a runtime works it out once, as it loads
    tensors = zip((*node.input, *node.output), (*step.inputs, *step.outputs), strict=True)
    doubts = [tensor.lost for given, tensor in tensors if given and tensor.shape is None]
    doubts += (tensor.guess for tensor in step.inputs if tensor.guess)
    try:
        layers = read(step)
    except (ValueError, LookupError, ArithmeticError):
        if not doubts:
            raise
        return [Unsized(name, step.undecided or doubts[0])]
    return [Unsized(name, step.undecided)] if layers and step.undecided else layers


def _fused(layer: Conv | Dense, step: Step, consumers: Mapping[str, Mapping[int, Step]]) -> Conv | Dense:
    """The layer with the bias and the activation that a runtime folds in from the nodes after it."""
    if own := attributes(step.node).get("activation"):  # ONNX Runtime's optimiser has fused it already
        return replace(layer, activation=_ACTIVATIONS.get(own.decode(errors="replace")))
    # A result that a second node reads too must be written as it is.
    while len(following := consumers.get(step.node.output[0], {})) == 1:
        (step,) = following.values()
        if not _adds_a_bias(step, layer.outputs):
            return replace(layer, activation=_ACTIVATIONS.get(step.node.op_type))
        layer = replace(layer, bias=True)
    return layer


def _adds_a_bias(step: Step, channels: int) -> bool:
    constants = (tensor.shape for tensor in step.inputs if tensor.constant and tensor.shape)
    by_channel = any(math.prod(shape) == channels for shape in constants)
    return bool(step.node.op_type == "BatchNormalization" or (step.node.op_type == "Add" and by_channel))


def _weighted(step: Step, weights_at: int, bias_at: int | None) -> dict[str, Any]:
    source, weights = step.inputs[0], step.inputs[weights_at]
    # This one takes floats, and quantises them itself.
    dtype = "qasymm8" if step.node.op_type == "DynamicQuantizeMatMul" else dtype_of(source, weights)
    return {
        "name": name_of(step.node),
        "dtype": dtype,
        "bias": step.input(bias_at) is not None,
        "per_channel": weights.per_channel and dtype != "f32",
    }


def _product(step: Step, weights_at: int = 1, bias_at: int | None = None) -> list[Layer]:
    options, weighted = attributes(step.node), _weighted(step, weights_at, bias_at)
    left, right = _operand(step.shape(0), options, "A"), _operand(step.shape(weights_at), options, "B")
    product = matmul(weighted["name"], weighted["dtype"], left, right)
    constant = step.inputs[weights_at].constant
    # ONNX spells a dense layer over a sequence as a MatMul with one constant matrix.
    if len(right) > 2 or not (constant or "Gemm" in step.node.op_type):
        return [product]
    rows = product.batch * product.m
    return [Dense(**weighted, rows=rows, inputs=product.k, outputs=product.n, constant=constant)]


def _operand(shape: Sizes, options: dict[str, Any], side: str) -> Sizes:
    """The shape once the operator has transposed it."""
    if options.get(f"transBatch{side}") and len(shape) > 2:  # the rows come first, before the batch
        shape = (*shape[1:-1], shape[0], shape[-1])
    if options.get(f"trans{side}") and len(shape) > 1:
        shape = (*shape[:-2], shape[-1], shape[-2])
    return shape


def _packed_product(step: Step, bias_at: int | None = None) -> list[Layer]:
    """A dense layer whose weights of a few bits are packed into bytes, so attributes give their shape."""
    options = attributes(step.node)
    k, n = options["K"], options["N"]
    k, n = (k, n) if options.get("transB", 1) else (n, k)
    weighted = _weighted(step, 1, bias_at)
    product = matmul(weighted["name"], weighted["dtype"], step.shape(0), (k, n))
    return [Dense(**weighted, rows=product.batch * product.m, inputs=k, outputs=n)]


def _conv(step: Step, weights_at: int = 1, bias_at: int | None = 2) -> list[Layer]:
    options, transposed = attributes(step.node), step.node.op_type == "ConvTranspose"
    source, weights, output = step.shape(0), step.shape(weights_at), step.outputs[0].shape
    if output is None:
        raise ValueError(f"{name_of(step.node)} has no output")
    if options.get("channels_last"):
        source, output = ((shape[0], shape[-1], *shape[1:-1]) for shape in (source, output))

    def spatial(sizes: Sizes, filler: int = 1) -> Sizes:
        """Sizes for at least two axes: a 1-D convolution is a 2-D one of height 1."""
        return (filler, *sizes) if len(sizes) == 1 else tuple(sizes)

    (batch, inputs), outputs, groups = source[:2], output[1], options.get("group", 1)
    size, kernel, output_size = (spatial(shape[2:]) for shape in (source, weights, output))
    stride, dilation = (spatial(options.get(key) or (1,) * len(size)) for key in ("strides", "dilations"))
    depth = weights[0] if transposed else weights[1] * groups
    if groups < 1 or depth != inputs or outputs % groups or min(stride + dilation) < 1:
        raise ValueError(
            f"the weights {list(weights)} of {name_of(step.node)} do not fit its input {list(source)}"
        )
    common: dict[str, Any] = {
        **_weighted(step, weights_at, bias_at),
        "batch": batch,
        "size": size,
        "output_size": output_size,
        "inputs": inputs,
        "outputs": outputs,
        "kernel": kernel,
        "stride": stride,
        "groups": groups,
    }
    if transposed:
        return [TransposedConv(**common)]
    pads, mode = options.get("pads") or (0,) * 2 * len(size), options.get("auto_pad")
    if mode in (b"SAME_UPPER", b"SAME_LOWER"):
        pads = same_padding(size, kernel, stride, dilation)
    start, end = spatial(pads[: len(pads) // 2], 0), spatial(pads[len(pads) // 2 :], 0)
    padding = end + start if mode == b"SAME_LOWER" else start + end
    return [Conv(**common, dilation=dilation, padding=padding)]


def _einsum(step: Step) -> list[Layer]:
    """The products of an Einsum, from left to right. A pair that sums over no common index is no GEMM."""
    given, arrow, result = attributes(step.node)["equation"].decode().replace(" ", "").partition("->")
    terms = given.split(",")
    if not arrow:
        result = "".join(index for index in given if given.count(index) == 1)
    if not {index for index in given if index.isalpha() and sum(index in t for t in terms) > 1} - {*result}:
        return []
    left, *others = (_einsum_axes(term, step.shape(i)) for i, term in enumerate(terms))
    layers: list[Layer] = []
    for position, right in enumerate(others, 1):
        later = {*result, *(index for axes in others[position:] for index in axes)}
        sizes = left | right
        kept = {index for index in sizes if index in later or not index.isalpha()}
        shared = left.keys() & right.keys()
        if any(left[index] != right[index] for index in shared):
            raise ValueError(f"the operands of {name_of(step.node)} do not fit its equation")
        groups = kept - right.keys(), kept - left.keys(), shared - kept, shared & kept
        m, n, k, batch = (math.prod(sizes[index] for index in group) for group in groups)
        left = {index: sizes[index] for index in kept}
        if not shared - kept:
            continue
        name, dtype = name_of(step.node), dtype_of(step.inputs[0], step.inputs[position])
        if step.inputs[position].constant and batch == 1:
            layers.append(Dense(name=name, dtype=dtype, bias=False, rows=m, inputs=k, outputs=n))
        else:
            layers.append(MatMul(name=name, dtype=dtype, m=m, n=n, k=k, batch=batch))
    return layers


def _einsum_axes(term: str, shape: Sizes) -> dict[str, int]:
    """The size of each index of an operand.

    An ellipsis stands for axes that are numbered from its end. An axis of 1 broadcasts, so is dropped.
    """
    before, _, after = term.partition("...")
    unnamed = map(str, range(len(shape) - len(before) - len(after), 0, -1))
    return {index: size for index, size in zip((*before, *unnamed, *after), shape, strict=True) if size != 1}


def _standard_attention(step: Step) -> list[Layer]:
    """ONNX's own Attention."""
    options = attributes(step.node)
    query = _by_head(step.shape(0), options.get("q_num_heads", 0))
    value = _by_head(step.shape(2), options.get("kv_num_heads", 0))
    return _attention_products(step, query, value[2] + _cached_keys(step, 4), value[3])


def _projecting_attention(step: Step) -> list[Layer]:
    """ONNX Runtime's Attention and QAttention, which first project one input to Q, K and V."""
    options, quantized = attributes(step.node), step.node.op_type == "QAttention"
    (batch, length, inputs), (depth, outputs) = step.shape(0), step.shape(1)
    if depth != inputs:
        raise ValueError(f"the weights of {name_of(step.node)} do not fit its input")
    projection = Dense(
        name=name_of(step.node),
        dtype=dtype_of(step.inputs[0], step.inputs[1]),
        bias=step.input(2) is not None,
        rows=batch * length,
        inputs=inputs,
        outputs=outputs,
    )
    heads = options["num_heads"]
    query_width, _, value_width = options.get("qkv_hidden_sizes") or [outputs // 3] * 3
    query = _by_head((batch, length, query_width), heads)
    keys = length + (_cached_keys(step, 8) if quantized else _cached_keys(step, 4, length_at=6))
    # QAttention attends in the type of its scales.
    return [
        projection,
        *_attention_products(step, query, keys, value_width // heads, typed_by=3 if quantized else 0),
    ]


def _multi_head_attention(step: Step) -> list[Layer]:
    heads = attributes(step.node)["num_heads"]
    query = _by_head(step.shape(0), heads)
    # With no value of its own, that is packed with the key, or with both the key and the query.
    value = _by_head(step.shape(2 if step.input(2) else 1 if step.input(1) else 0), heads)
    return _attention_products(step, query, value[2] + _cached_keys(step, 6, length_at=8), value[3])


def _group_query_attention(step: Step) -> list[Layer]:
    options = attributes(step.node)
    heads, (batch, length, width) = options["num_heads"], step.shape(0)
    packed_heads = 0 if step.input(1) else 2 * options["kv_num_heads"]
    size = width // (heads + packed_heads)
    # The cache may be a buffer that is longer than its content, so the stated length comes first.
    keys = step.inputs[6].number or length + _cached_keys(step, 3)
    if options.get("sliding_window_cache"):  # which has dropped the older keys
        keys = min(keys, max(_cached_keys(step, 3), length))
    return _attention_products(step, (batch, heads, length, size), keys, size)


def _attention_products(
    step: Step, query: Sizes, keys: int, value_size: int, typed_by: int = 0
) -> list[Layer]:
    """The scores of each head, then their product with the values. A mask saves nothing: all scores count."""
    batch, heads, length, size = query
    name, dtype = name_of(step.node), dtype_of(step.inputs[typed_by], step.inputs[typed_by])
    return [
        MatMul(name=name, dtype=dtype, m=length, n=keys, k=size, batch=batch * heads),
        MatMul(name=name, dtype=dtype, m=length, n=value_size, k=keys, batch=batch * heads),
    ]


def _by_head(shape: Sizes, heads: int) -> Sizes:
    """An operand's shape as (batch, heads, length, size of a head)."""
    match shape:
        case (batch, length, width):
            return batch, heads, length, width // heads
        case (batch, length, _, _, size):  # several operands in one
            return batch, heads, length, size
    return shape


def _cached_keys(step: Step, cache_at: int, length_at: int | None = None) -> int:
    """How many keys come from the cache."""
    if (stated := step.input(length_at)) and stated.number is not None:
        return stated.number
    return step.shape(cache_at)[-2] if step.input(cache_at) else 0


def _recurrent(step: Step) -> list[Layer]:
    """The products inside LSTM, GRU and RNN.

    In each direction, one product projects every input, and then each time step multiplies the state.
    """
    options = attributes(step.node)
    length, batch, inputs = step.shape(0)
    if options.get("layout"):
        length, batch = batch, length
    directions, gates, hidden = step.shape(2)
    dtype = dtype_of(step.inputs[0], step.inputs[1])
    if step.node.op_type == "DynamicQuantizeLSTM":  # which also stores its weights transposed
        gates, hidden, dtype = hidden, gates, "qasymm8"
    widths = [gates]
    if step.node.op_type == "GRU" and not options.get("linear_before_reset"):
        widths = [2 * hidden, hidden]  # the third gate waits for the reset gate
    dense = partial(Dense, name=name_of(step.node), dtype=dtype, constant=step.inputs[1].constant)
    projection = dense(rows=length * batch, inputs=inputs, outputs=gates, bias=step.input(3) is not None)
    time_step = [dense(rows=batch, inputs=hidden, outputs=width, bias=False) for width in widths]
    # A longer sequence is past the limit anyway, and the reader refuses it.
    return [projection, *time_step * min(length, MAX_LAYERS)] * min(directions, 2)


_STANDARD: _Readers = {
    "Conv": _conv,
    "ConvInteger": partial(_conv, bias_at=None),
    "QLinearConv": partial(_conv, weights_at=3, bias_at=8),
    "ConvTranspose": _conv,
    "Gemm": partial(_product, bias_at=2),
    "MatMul": _product,
    "MatMulInteger": _product,
    "QLinearMatMul": partial(_product, weights_at=3),
    "Einsum": _einsum,
    "Attention": _standard_attention,
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent),
}
_OF_ONNX_RUNTIME: _Readers = {
    **dict.fromkeys(("Conv", "FusedConv"), _conv),
    "QLinearConv": _STANDARD["QLinearConv"],
    **dict.fromkeys(("FusedGemm", "GemmFastGelu"), _STANDARD["Gemm"]),
    "QGemm": partial(_product, weights_at=3, bias_at=6),
    **dict.fromkeys(("FusedMatMul", "FusedMatMulActivation", "TransposeMatMul"), _product),
    "DynamicQuantizeMatMul": partial(_product, bias_at=4),
    "MatMulIntegerToFloat": partial(_product, bias_at=6),
    "MatMulNBits": partial(_packed_product, bias_at=5),
    "MatMulBnb4": _packed_product,
    "Attention": _projecting_attention,
    "QAttention": _projecting_attention,
    "MultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _group_query_attention,
    "DynamicQuantizeLSTM": _recurrent,
}
