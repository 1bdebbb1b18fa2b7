"""Turns a checked call into the commands that carry it out."""

from typing import Any, NamedTuple, cast

import pyopencl as cl
from pyopencl.array import Array

from mlgo.opencl.driver.commands import Command, Enqueued
from mlgo.opencl.driver.operator import Allocator, Destination, Gemm
from mlgo.opencl.plan.job import INTEGER_BIAS, REAL_BIAS, Epilogue, KernelJob, View
from mlgo.runtime.matmul.call import Call
from mlgo.runtime.matmul.signature import ArrayShape
from mlgo.runtime.matmul.stream import Stream
from mlgo.runtime.matmul.views import view_of
from mlgo.runtime.matmul.weights import Weights


class Encoded(NamedTuple):
    commands: list[Command]
    out: cl.Buffer
    packing: Enqueued  # of prepared weights, which has already run
    keep: object  # memory that the commands reach without naming it


def encode(stream: Stream, gemm: Gemm, call: Call, allocate: Allocator, *, reuse: bool) -> Encoded:
    """Host arrays are uploaded now, and with `reuse` prepared weights are packed now, if they never were."""
    sign = call.signature
    commands: list[Command] = []

    def place(array: Any, shape: ArrayShape, rows: bool, columns: bool) -> tuple[cl.Buffer, View | None]:
        """In its own buffer if the kernels can read it there, and else row-major in another."""
        if not isinstance(array, Array):
            return stream.upload(array, shape, allocate), None
        batch = shape[: len(shape) - rows - columns]
        if view := view_of(array, batch, rows=rows, columns=columns):
            return cast(cl.Buffer, array.base_data), view
        buffer, gather = stream.gather(array, shape, allocate)
        commands.append(gather)
        return buffer, None

    bias, epilogue = None, Epilogue(activation=call.activation)
    if call.bias is not None:
        if isinstance(call.bias, Array):
            bias, view = place(call.bias, call.bias.shape, False, True)
        else:
            bias, view = stream.constant(call.bias), None
        kind = REAL_BIAS if call.bias.dtype.kind == "f" else INTEGER_BIAS
        epilogue = Epilogue(kind, view.offset if view else 0, view.col if view else 1, call.activation)

    lhs, lhs_view = place(call.a, sign.lhs, sign.has_rows, True)
    if isinstance(call.b, Weights):
        job = KernelJob(lhs_view, None, call.out_view, epilogue, call.quantization)
        packed, packing = call.b.packed(stream, gemm, sign.rhs, reuse)
        scales = None if call.scales is None else call.b.scales(stream, call.scales)
    else:
        rhs, rhs_view = place(call.b, sign.rhs, True, sign.has_columns)
        job = KernelJob(lhs_view, rhs_view, call.out_view, epilogue, call.quantization)
        packed, packing = gemm.pack_rhs(rhs, job, allocate), []
        scales = None if call.scales is None else stream.constant(call.scales)

    out = call.out.base_data if call.out_view else allocate(sign.size * call.out_type.itemsize)
    commands += packed.commands + gemm.multiply(lhs, packed, Destination(out, bias, scales), job, allocate)
    return Encoded(commands, out, packing, packed)
