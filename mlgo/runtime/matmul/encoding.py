"""Turns a checked call into the commands that carry it out."""

from typing import Any, NamedTuple

import pyopencl as cl
from pyopencl.array import Array

from mlgo.opencl.driver.commands import Command, Enqueued
from mlgo.opencl.driver.operator import Allocator, Destination, Gemm
from mlgo.opencl.plan.job import INTEGER_BIAS, NO_BIAS, REAL_BIAS, Epilogue, KernelJob, View
from mlgo.runtime.matmul.call import Call
from mlgo.runtime.matmul.signature import ArrayShape
from mlgo.runtime.matmul.stream import Stream
from mlgo.runtime.matmul.views import view_of
from mlgo.runtime.matmul.weights import Weights

_NO_EPILOGUE = Epilogue()


class Encoded(NamedTuple):
    commands: list[Command]
    out: cl.Buffer
    packing: Enqueued  # of prepared weights, which has already run
    keep: object  # memory that the commands reach without naming it


def encode(stream: Stream, gemm: Gemm, call: Call, allocate: Allocator, reuse: bool) -> Encoded:
    """Host arrays are uploaded now, and with `reuse` prepared weights are packed now, if they never were."""
    sign, a, b, bias, activation, out, out_type, out_view, quantization, scales, _, _ = call
    commands: list[Command] = []
    epilogue = Epilogue(NO_BIAS, 0, 1, activation) if activation else _NO_EPILOGUE
    if bias is not None:
        kind = REAL_BIAS if bias.dtype.kind == "f" else INTEGER_BIAS
        if isinstance(bias, Array):
            bias, view = _place(stream, bias, bias.shape, False, True, allocate, commands)
        else:
            bias, view = stream.constant(bias), None
        epilogue = Epilogue(kind, view.offset if view else 0, view.col if view else 1, activation)

    lhs, lhs_view = _place(stream, a, sign.lhs, sign.has_rows, True, allocate, commands)
    if isinstance(b, Weights):
        job = KernelJob(lhs_view, None, out_view, epilogue, quantization)
        packed, packing = b.packed(stream, gemm, sign.rhs, reuse)
        scales_buffer = None if scales is None else b.scales(stream, scales)
    else:
        rhs, rhs_view = _place(stream, b, sign.rhs, True, sign.has_columns, allocate, commands)
        job = KernelJob(lhs_view, rhs_view, out_view, epilogue, quantization)
        packed, packing = gemm.pack_rhs(rhs, job, allocate), []
        scales_buffer = None if scales is None else stream.constant(scales)

    product = out.base_data if out_view else allocate(sign.size * out_type.itemsize)
    commands += packed.commands
    commands += gemm.multiply(lhs, packed, Destination(product, bias, scales_buffer), job, allocate)
    return Encoded(commands, product, packing, packed)


def _place(
    stream: Stream,
    array: Any,
    shape: ArrayShape,
    rows: bool,
    columns: bool,
    allocate: Allocator,
    commands: list[Command],
) -> tuple[Any, View | None]:
    """In its own buffer if the kernels can read it there. Else row-major, which may add to `commands`."""
    if not isinstance(array, Array):
        return stream.upload(array, shape, allocate), None
    if view := view_of(array, shape[: len(shape) - rows - columns], rows, columns):
        return array.base_data, view
    buffer, gather = stream.gather(array, shape, allocate)
    commands.append(gather)
    return buffer, None
