"""The products inside fused attention operators. A mask saves nothing: every score counts."""

from mlgo.gemm.layers import Dense, Layer, MatMul, Sizes
from mlgo.shapes.onnx.graph import Step
from mlgo.shapes.onnx.nodes import attributes, name_of
from mlgo.shapes.onnx.tensors import dtype_of


def standard(step: Step) -> list[Layer]:
    """ONNX's own Attention."""
    options = attributes(step.node)
    query = _by_head(step.shape(0), options.get("q_num_heads", 0))
    value = _by_head(step.shape(2), options.get("kv_num_heads", 0))
    return _products(step, query, value[2] + _past(step, 4), value[3])


def with_projection(step: Step) -> list[Layer]:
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
    keys = length + (_past(step, 8) if quantized else _past(step, 4, length_at=6))
    # QAttention attends in the type of its scales.
    return [projection, *_products(step, query, keys, value_width // heads, typed_by=3 if quantized else 0)]


def multi_head(step: Step) -> list[Layer]:
    heads = attributes(step.node)["num_heads"]
    query = _by_head(step.shape(0), heads)
    # With no value of its own, that is packed with the key, or with both the key and the query.
    value = _by_head(step.shape(2 if step.input(2) else 1 if step.input(1) else 0), heads)
    return _products(step, query, value[2] + _past(step, 6, length_at=8), value[3])


def group_query(step: Step) -> list[Layer]:
    options = attributes(step.node)
    heads, (batch, length, width) = options["num_heads"], step.shape(0)
    packed_heads = 0 if step.input(1) else 2 * options["kv_num_heads"]
    size = width // (heads + packed_heads)
    # The cache may be a buffer that is longer than its content, so the stated length comes first.
    keys = step.inputs[6].number or length + _past(step, 3)
    return _products(step, (batch, heads, length, size), keys, size)


def _products(step: Step, query: Sizes, keys: int, value_size: int, typed_by: int = 0) -> list[Layer]:
    """The scores of each head, and then their product with the values."""
    batch, heads, length, size = query
    name, dtype = name_of(step.node), dtype_of(step.inputs[typed_by], step.inputs[typed_by])
    return [
        MatMul(name=name, dtype=dtype, m=length, n=keys, k=size, batch=batch * heads),
        MatMul(name=name, dtype=dtype, m=length, n=value_size, k=keys, batch=batch * heads),
    ]


def _by_head(shape: Sizes, heads: int) -> Sizes:
    """As (batch, heads, length, size of a head)."""
    match shape:
        case (batch, length, width):
            return batch, heads, length, width // heads
        case (batch, length, _, _, size):  # several operands in one
            return batch, heads, length, size
    return shape


def _past(step: Step, cache_at: int, length_at: int | None = None) -> int:
    """How many keys come from the cache."""
    if (stated := step.input(length_at)) and stated.number is not None:
        return stated.number
    return step.shape(cache_at)[-2] if step.input(cache_at) else 0
