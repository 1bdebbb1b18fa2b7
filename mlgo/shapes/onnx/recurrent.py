"""The products inside LSTM, GRU and RNN."""

from functools import partial

from mlgo.gemm.layers import Dense, Layer
from mlgo.shapes.network import MAX_LAYERS
from mlgo.shapes.onnx.graph import Step
from mlgo.shapes.onnx.nodes import attributes, name_of
from mlgo.shapes.onnx.tensors import dtype_of


def recurrent(step: Step) -> list[Layer]:
    """In each direction, one product projects every input, and then each time step multiplies the state."""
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
