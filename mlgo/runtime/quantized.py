"""Quantised operands, and the integer arithmetic that stands for their scales."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlgo.opencl.plan.plan import Quantization


@dataclass(frozen=True, eq=False)
class Quantized:
    """The real numbers `scale * (values - zero_point)`. `values` is a numpy or pyopencl array of uint8."""

    values: Any
    scale: float
    zero_point: int

    def __post_init__(self) -> None:
        if (dtype := getattr(self.values, "dtype", type(self.values).__name__)) != np.uint8:
            raise TypeError(f"quantised values must be an array of uint8, not {dtype}")
        _check(self.scale, self.zero_point)


def quantization(a: Quantized, b: Quantized, output: tuple[float, int] | None) -> Quantization:
    if output is None:
        return Quantization(int(a.zero_point), int(b.zero_point))
    scale, zero_point = output
    _check(scale, zero_point)
    # The factor as 31 bits and a shift. Past either end of the shift, a product saturates or vanishes anyway.
    factor = min(float(a.scale) * float(b.scale) / float(scale), 2.0**30)
    shift = min(31 - math.frexp(factor)[1], 62)
    multiplier = min(round(factor * 2**shift), 2**31 - 1)
    return Quantization(int(a.zero_point), int(b.zero_point), int(zero_point), multiplier, shift)


def quantize(values: NDArray[Any]) -> Quantized:
    """Over the values' own range, which is stretched to hold zero."""
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    scale = (high - low) / 255 or 1.0
    if not math.isfinite(scale):
        raise ValueError("convert_to_uint8 cannot quantise an operand that holds an infinity or a NaN")
    zero_point = round(-low / scale)
    steps = np.rint(values.astype(np.float32) / scale + zero_point)
    return Quantized(steps.clip(0, 255).astype(np.uint8), scale, zero_point)


def _check(scale: float, zero_point: object) -> None:
    if not 0 < scale < math.inf:
        raise ValueError(f"a scale must be above zero and finite, not {scale!r}")
    if not isinstance(zero_point, Integral) or not 0 <= int(zero_point) <= 255:
        raise ValueError(f"a zero point must be a whole number from 0 to 255, not {zero_point!r}")
