"""Quantised operands, and the integer arithmetic that stands for their scales."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlgo.opencl.layout import FLIP, REALS, REALS_AS_BYTES, SUMS_AS_BYTES, Quantization

Output = tuple[float, int] | type[np.float32] | None
"""What a quantised product comes out as: bytes of this (scale, zero_point), real numbers, or exact sums."""

_INT32_MAX = 2**31 - 1
_LARGEST_TERM = 255**2


@dataclass(frozen=True, eq=False)
class Quantized:
    """The real numbers `scale * (values - zero_point)`.

    `values` is a numpy or pyopencl array of uint8 or int8. A right operand may have a scale for each column.
    """

    values: Any
    scale: float | NDArray[Any]
    zero_point: int

    def __post_init__(self) -> None:
        if (dtype := getattr(self.values, "dtype", type(self.values).__name__)) not in (np.uint8, np.int8):
            raise TypeError(f"quantised values must be an array of uint8 or int8, not {dtype}")
        if np.ndim(self.scale):
            object.__setattr__(self, "scale", _column_scales(self.scale, self.values.shape))
        else:
            _check_scale(self.scale)
        if not isinstance(self.zero_point, Integral):
            object.__setattr__(self, "zero_point", _sole_zero_point(self.zero_point))
        _check_zero_point(self.zero_point, dtype)


def column_scales(operand: Quantized) -> NDArray[np.float32] | None:
    return operand.scale if isinstance(operand.scale, np.ndarray) and operand.scale.ndim else None


def flip(dtype: np.dtype[Any]) -> int:
    return FLIP if dtype == np.int8 else 0


def quantization(a: Quantized, b: Quantized, output: Output, *, needs_reals: bool) -> Quantization:
    """The steps from sums to `output`. With `needs_reals`, they cannot be taken in integers."""
    if column_scales(a) is not None:
        raise ValueError("only the right operand may have a scale for each column")
    a_type, b_type = a.values.dtype, b.values.dtype
    zeros = _unsigned(a.zero_point, a_type), _unsigned(b.zero_point, b_type)
    sums = Quantization(*zeros, flip(a_type), flip(b_type))
    if output is None:
        if needs_reals:
            raise TypeError("a float bias or an activation needs output=np.float32, or a (scale, zero_point)")
        return sums
    per_column = column_scales(b) is not None
    factor = float(a.scale) * (1.0 if per_column else float(b.scale))
    if _is_float32(output):
        return sums._replace(result=REALS, per_column=per_column, scale=factor)

    scale, zero_point = _output_pair(output)
    _check_scale(scale)
    _check_zero_point(zero_point, a_type)
    bytes_ = sums._replace(out_zero=_unsigned(zero_point, a_type), out_flip=flip(a_type) & 0xFF)
    if needs_reals or per_column:
        reals = {"per_column": per_column, "scale": factor, "inverse_out_scale": 1 / float(scale)}
        return bytes_._replace(result=REALS_AS_BYTES, **reals)  # type: ignore[arg-type]
    # The factor as 31 bits and a shift. Past either end of the shift, a product saturates or vanishes anyway.
    factor = min(factor / float(scale), 2.0**29)
    shift = min(31 - math.frexp(factor)[1], 62)
    multiplier = min(round(factor * 2**shift), _INT32_MAX)
    return bytes_._replace(result=SUMS_AS_BYTES, multiplier=multiplier, shift=shift)


def sums_fit(a: Quantized, b: Quantized, k: int, largest_bias: int = 0) -> bool:
    """Whether every sum surely fits an int32. None exceeds the length of its row times that of its column."""
    room = _INT32_MAX - largest_bias
    return k * _LARGEST_TERM <= room or _longest(a, k, axis=-1) * _longest(b, k, axis=-2) <= room**2


def quantize(values: NDArray[Any]) -> Quantized:
    """The values as bytes over their own range, which is stretched to hold zero."""
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    scale = (high - low) / 255 or 1.0
    if not math.isfinite(scale):
        raise ValueError("convert_to_uint8 cannot quantise an operand that holds an infinity or a NaN")
    zero_point = round(-low / scale)
    steps = np.rint(values.astype(np.float32) / scale + zero_point)
    return Quantized(steps.clip(0, 255).astype(np.uint8), scale, zero_point)


def _is_float32(output: object) -> bool:
    return isinstance(output, type | str | np.dtype) and np.dtype(np.float32) == output


def _longest(operand: Quantized, k: int, axis: int) -> int:
    """The greatest sum of squares along `axis`. Values on the device are taken at their worst."""
    values, zero = operand.values, int(operand.zero_point)
    if isinstance(values, np.ndarray):
        squares = np.square(values.astype(np.int32) - zero).sum(max(axis, -values.ndim), np.int64)
        return int(squares.max(initial=0))
    limits = np.iinfo(values.dtype)
    return k * max(limits.max - zero, zero - limits.min) ** 2


def _unsigned(zero_point: int, dtype: np.dtype[Any]) -> int:
    return int(zero_point) + (128 if dtype == np.int8 else 0)


def _output_pair(output: Any) -> tuple[float, int]:
    try:
        scale, zero_point = output
    except (TypeError, ValueError):
        raise TypeError(f"output is {output!r}, but must be np.float32 or a (scale, zero_point)") from None
    return scale, zero_point


def _column_scales(scale: Any, shape: tuple[int, ...]) -> NDArray[np.float32]:
    scales, columns = np.array(scale, np.float32), shape[-1] if len(shape) > 1 else 1
    if scales.shape != (columns,):
        raise ValueError(
            f"the scale has shape {scales.shape}, but must be one number or one for each of {columns} columns"
        )
    _check_scale(float(scales.min(initial=1)))
    _check_scale(float(scales.max(initial=1)))
    scales.flags.writeable = False
    return scales


def _sole_zero_point(zero_point: Any) -> Any:
    """The one zero point, which an exported model may repeat for each column."""
    if len(distinct := np.unique(zero_point)) != 1:
        raise ValueError("the columns' zero points differ, but the kernels take one for the whole operand")
    return distinct.item()


def _check_scale(scale: Any) -> None:
    if not 0 < scale < math.inf:
        raise ValueError(f"a scale must be above zero and finite, not {scale!r}")


def _check_zero_point(zero_point: object, dtype: Any) -> None:
    low, high = (-128, 127) if dtype == np.int8 else (0, 255)
    if not isinstance(zero_point, Integral) or not low <= int(zero_point) <= high:
        raise ValueError(f"a zero point must be a whole number from {low} to {high}, not {zero_point!r}")
