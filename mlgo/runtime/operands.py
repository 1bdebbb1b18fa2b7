"""The arguments of a `matmul` or `bind`, checked by numpy's rules before anything is enqueued."""

import math
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.array import Array

from mlgo.gemm.problem import Problem
from mlgo.opencl.commands import INPUT_TYPES, OUTPUT_TYPES
from mlgo.opencl.layout import ACTIVATIONS, REALS, SUMS, Quantization, View
from mlgo.opencl.plan import MAX_VALUES
from mlgo.runtime import ordering
from mlgo.runtime.predictor import Options
from mlgo.runtime.quantized import Quantized, column_scales, quantization, sums_fit
from mlgo.runtime.stream import ArrayShape, Weights

_SOME_ADDRESS = 1 << 12

_FLOAT32, _INT32 = np.dtype(np.float32), np.dtype(np.int32)
_NOT_QUANTIZED = Quantization()


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    problem: Problem
    shared_rhs: bool
    lhs: ArrayShape  # the shape to which each operand is broadcast
    rhs: ArrayShape
    out: ArrayShape
    size: int  # of the product
    batch: ArrayShape
    has_rows: bool  # unless the left operand is a vector
    has_columns: bool


def dtype_name(dtype: np.dtype[Any], quantized: bool) -> str:
    if quantized:
        return "qasymm8"
    for name in ("f32", "f16"):
        if dtype.newbyteorder("=") == INPUT_TYPES[name]:
            return name
    hint = "wrap it in mlgo.Quantized, or " if dtype in (np.uint8, np.int8) else ""
    raise TypeError(f"matmul takes float32 or float16, not {dtype}: {hint}convert with .astype(np.float32)")


@lru_cache(maxsize=1024)
def signature(
    a: ArrayShape, b: ArrayShape, a_type: np.dtype[Any], b_type: np.dtype[Any], quantized: bool
) -> Signature:
    if (dtype := dtype_name(a_type, quantized)) != dtype_name(b_type, quantized):
        raise TypeError(f"matmul's operands are {a_type} and {b_type}: give them one type with .astype")
    if not a or not b:
        raise ValueError(f"matmul: Input operand {int(bool(a))} does not have enough dimensions")
    # A vector is a row on the left and a column on the right, and that axis is left out of the product.
    rows, columns = a[-2:-1], b[-1:] if len(b) > 1 else ()
    k, b_k = a[-1], b[-2:][0]
    if k != b_k:
        raise ValueError(
            f"matmul: Input operand 1 has a mismatch in its core dimension 0 (size {b_k}, not {k})"
        )
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"matmul: operands could not be broadcast together with shapes {a} {b}") from None
    problem = Problem(math.prod(rows), math.prod(columns), k, b=math.prod(batch), dtype=dtype)
    shared = math.prod(b[:-2]) == 1
    rhs = b if shared else batch + b[-2:]
    out = batch + rows + columns
    return Signature(
        problem, shared, batch + a[-2:], rhs, out, math.prod(out), batch, bool(rows), bool(columns)
    )


def view_of(array: Array, batch: ArrayShape, rows: bool, columns: bool) -> View | None:
    """`array` broadcast over `batch`; None if a View cannot describe it. A vector lacks rows or columns."""
    return _view(array.shape, array.strides, array.offset, array.dtype.itemsize, batch, rows, columns)


@lru_cache(maxsize=4096)
def _view(
    shape: ArrayShape,
    strides: ArrayShape,
    offset: int,
    item: int,
    batch: ArrayShape,
    rows: bool,
    columns: bool,
) -> View | None:
    axes = [(size, stride if size > 1 else 0) for size, stride in zip(shape, strides, strict=True)]
    end = offset + sum((size - 1) * stride for size, stride in axes if stride > 0)
    if offset % item or any(stride % item for _, stride in axes) or end // item > MAX_VALUES:
        return None
    width, col = axes.pop() if columns else (1, 0)
    _, row = axes.pop() if rows else (1, 0)
    batch_strides = [0] * (len(batch) - len(axes)) + [stride for _, stride in axes]
    levels = _merged(list(zip(batch, batch_strides, strict=True)))
    if len(levels) > 2:
        return None
    (_, outer), (period, inner) = [(1, 0)] * (2 - len(levels)) + levels
    return View(
        offset // item, period, outer // item, inner // item, row // item, col // item if width > 1 else 1
    )


def _merged(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sizes and strides, with neighbours joined wherever one stride steps through both."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size > 1:
            merged.append((size, stride))
    return merged


def overlap(one: Any, other: Any) -> bool:
    """Whether two arrays share a byte. Slices that interleave do not."""
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return bool(np.shares_memory(one, other))
    if not (isinstance(one, Array) and isinstance(other, Array) and one.size and other.size):
        return False
    (home, start), (other_home, other_start) = _place(one.base_data), _place(other.base_data)
    return home == other_home and np.shares_memory(
        _stand_in(one.shape, one.strides, one.dtype, start + one.offset),
        _stand_in(other.shape, other.strides, other.dtype, other_start + other.offset),
    )


@lru_cache(maxsize=4096)
def _overlaps_itself(shape: ArrayShape, strides: ArrayShape, dtype: np.dtype[Any]) -> bool:
    """Whether two values share a byte. If any do, then along some axis the first slice meets the rest."""
    corners = (_stand_in(shape[axis:], strides[axis:], dtype) for axis in range(len(shape)))
    return 0 not in shape and any(np.shares_memory(corner[:1], corner[1:]) for corner in corners)


def _place(data: Any) -> tuple[int | None, int]:
    """The allocation that `data` is part of, and where in it `data` starts."""
    if not isinstance(data, cl.MemoryObjectHolder):
        return None, data.svm_ptr  # shared virtual memory has one space of addresses
    parent: Any = data.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    start: Any = data.get_info(cl.mem_info.OFFSET)
    return (parent or data).int_ptr, start


def _stand_in(shape: ArrayShape, strides: ArrayShape, dtype: np.dtype[Any], start: int = 0) -> NDArray[Any]:
    """A numpy array of that layout, at an address that is never read."""
    data = _SOME_ADDRESS + start, True
    layout = {"shape": shape, "strides": strides, "typestr": dtype.str}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": data, **layout}))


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
    deep: bool  # its sums need 64 bits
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
    queue, deep = queue_of(a, b, out, bias), False
    if a_scaled and b_scaled:
        deep = output is not None and not sums_fit(a_scaled, b_scaled, sign.problem.k)
        needs_reals = deep or activation is not None or (bias is not None and bias.dtype.kind == "f")
        scaling = quantization(a_scaled, b_scaled, output, needs_reals=needs_reals)
        out_type = {SUMS: _INT32, REALS: _FLOAT32}.get(scaling.result, a.dtype)
        scales = column_scales(b_scaled) if scaling.per_column else None
    out_view = None if out is None else _checked_out(out, sign, out_type, queue, (a, b, bias))
    if a_scaled and b_scaled and output is None:
        _require_sums_fit(a_scaled, b_scaled, sign.problem.k, bias, queue)
    kind = ACTIVATIONS.index(activation)
    return Call(sign, a, b, bias, kind, out, out_type, out_view, scaling, scales, deep, queue, name)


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


def _require_sums_fit(a: Quantized, b: Quantized, k: int, bias: Any, queue: cl.CommandQueue | None) -> None:
    """Raise unless an int32 can surely hold each value of the product."""
    largest = 0
    if bias is not None and bias.size:
        values = _download(bias, queue) if queue and isinstance(bias, Array) else bias
        largest = max(int(values.max()), -1 - int(values.min()))  # an int32 reaches one further below zero
    if not sums_fit(a, b, k, largest):
        with_bias = f" and a bias as large as {largest:,}" if largest else ""
        raise ValueError(
            f"with K = {k:,}{with_bias}, this 8-bit product could overflow an int32. "
            "Give output=np.float32 or a (scale, zero_point), which are right for any K and bias"
        )


def _download(vector: Array, queue: cl.CommandQueue) -> NDArray[Any]:
    """A vector's values, in some order. pyopencl's `get` takes no strides."""
    (count,), (stride,) = vector.shape, vector.strides
    reach = (count - 1) * stride
    span = np.empty(abs(reach) + vector.dtype.itemsize, np.uint8)
    first = vector.offset + min(reach, 0)
    pending, _ = ordering.before(queue, [vector])
    with ordering.lock_of(queue):
        cl.enqueue_copy(queue, span, vector.base_data, src_offset=first, wait_for=pending)  # type: ignore[arg-type]
    return np.ndarray(count, vector.dtype, span, strides=(abs(stride),))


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
    if _overlaps_itself(out.shape, out.strides, out.dtype):
        raise ValueError(
            f"out overlaps itself: with strides {out.strides}, some of its values share memory. "
            "Give a contiguous one"
        )
    if isinstance(out, np.ndarray):
        if not out.flags.writeable:
            raise ValueError("out is read-only")
        return None
    view = view_of(out, sign.batch, sign.has_rows, sign.has_columns)
    if out.size and view is None:
        raise ValueError(
            f"the kernels cannot write to an out with strides {out.strides}: give a contiguous one"
        )
    return view
