"""The arguments of one `matmul` or `bind`, checked before anything is enqueued."""

from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.array import Array

from mlgo.opencl.driver.dtypes import OUTPUT_TYPES
from mlgo.opencl.plan.job import ACTIVATIONS, REALS, SUMS, Quantization, View
from mlgo.runtime.matmul.options import Options
from mlgo.runtime.matmul.signature import Signature, signature
from mlgo.runtime.matmul.views import overlap, view_of
from mlgo.runtime.matmul.weights import Weights
from mlgo.runtime.quantized import Quantized, column_scales, quantization, require_sums_fit

_FLOAT32, _INT32 = np.dtype(np.float32), np.dtype(np.int32)
_NOT_QUANTIZED = Quantization()


class Call(NamedTuple):
    signature: Signature
    a: Any  # a numpy or pyopencl array
    b: Any  # the same, or Weights
    bias: Any
    activation: int
    out: Any
    out_type: np.dtype[Any]
    out_view: View | None  # of an `out` on the device
    quantization: Quantization
    scales: NDArray[np.float32] | None
    queue: cl.CommandQueue | None  # None if every array is on the host
    name: str


def check(a: Any, b: Any, options: Options) -> Call:
    (a, a_scaled), (b, b_scaled) = unwrap(a), unwrap(b)
    bias, activation, out, output, name = options
    if isinstance(a, Weights):
        raise TypeError("prepared weights can only be the right operand")
    if bool(a_scaled) != bool(b_scaled) or (output is not None and not a_scaled):
        raise TypeError("a quantised product, and its `output`, need both operands to be mlgo.Quantized")
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, not one of {', '.join(map(str, ACTIVATIONS))}")
    sign = signature(a.shape, b.shape, a.dtype, b.dtype, bool(a_scaled))
    out_type, scaling, scales = OUTPUT_TYPES[sign.problem.dtype], _NOT_QUANTIZED, None
    if bias is not None:
        bias = _checked_bias(bias, sign.problem.n, (_FLOAT32, _INT32) if a_scaled else (out_type,))
    if a_scaled and b_scaled:
        needs_reals = activation is not None or (bias is not None and bias.dtype.kind == "f")
        scaling = quantization(a_scaled, b_scaled, output, needs_reals=needs_reals)
        out_type = {SUMS: _INT32, REALS: _FLOAT32}.get(scaling.result, a.dtype)
        scales = column_scales(b_scaled) if scaling.per_column else None
        require_sums_fit(a_scaled, b_scaled, sign.problem.k)
    queue = queue_of(a, b, out, bias)
    out_view = None if out is None else _checked_out(out, sign, out_type, queue, (a, b, bias))
    kind = ACTIVATIONS.index(activation)
    return Call(sign, a, b, bias, kind, out, out_type, out_view, scaling, scales, queue, name)


def unwrap(operand: Any) -> tuple[Any, Quantized | None]:
    """An operand's values, and its scale and zero point if it has them."""
    if isinstance(operand, Array):
        return operand, None
    if isinstance(operand, Weights):
        return operand, operand.quantized
    if isinstance(operand, Quantized):
        return operand.values, operand
    return np.asarray(operand), None


def queue_of(*arrays: Any) -> cl.CommandQueue | None:
    """The first queue of the pyopencl arrays among them; None if there are no such arrays."""
    context = queue = None
    for array in arrays:
        if isinstance(array, Array):
            if not array.dtype.isnative:
                raise TypeError(
                    f"a pyopencl array must have the host's byte order, not {array.dtype.str}: "
                    "convert it with .astype(dtype.newbyteorder('=')) before you upload it"
                )
            context, queue = context or array.context, queue or array.queue
            if array.context is not context and array.context != context:
                raise ValueError("matmul's arrays belong to different OpenCL contexts")
    if context and not queue:
        raise ValueError("a pyopencl operand needs a queue: use its .with_queue(queue)")
    return queue


def _checked_bias(bias: Any, n: int, types: tuple[np.dtype[Any], ...]) -> Any:
    bias = bias if isinstance(bias, Array) else np.asarray(bias)
    if bias.dtype not in types and bias.dtype.newbyteorder("=") not in types:
        raise TypeError(
            f"bias must be {' or '.join(map(str, types))}, not {bias.dtype}: convert with .astype"
        )
    if bias.shape != (n,):
        raise ValueError(f"bias has shape {bias.shape}, but must be ({n},): one value for each column")
    return bias


def _checked_out(
    out: Any, sign: Signature, dtype: np.dtype[Any], queue: cl.CommandQueue | None, inputs: tuple[Any, ...]
) -> View | None:
    if not isinstance(out, Array if queue else np.ndarray):
        wanted = "a pyopencl array, as the inputs are" if queue else "a numpy or pyopencl array"
        raise TypeError(f"out must be {wanted}, not {type(out).__name__}")
    if out.dtype != dtype:
        raise TypeError(f"out is {out.dtype}, but the product is {dtype}")
    if out.shape != sign.out:
        raise ValueError(f"out has shape {out.shape}, but the product has {sign.out}")
    for array in inputs:
        if overlap(out, array):
            raise ValueError("out overlaps an input, which would be overwritten while it is still being read")
    if isinstance(out, np.ndarray):
        if not out.flags.writeable:
            raise ValueError("out is read-only")
        return None
    view = view_of(out, sign.batch, sign.has_rows, sign.has_columns)
    repeats = 0 in out.strides and any(
        n > 1 and not step for n, step in zip(out.shape, out.strides, strict=True)
    )
    if out.size and (repeats or view is None):
        raise ValueError(
            f"the kernels cannot write to an out with strides {out.strides}: give a contiguous one"
        )
    return view
