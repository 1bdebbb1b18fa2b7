"""The layers that can become GEMMs, in words that belong to no model format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from mlgo.gemm.problem import Problem
from mlgo.timings.records import Usage

Sizes = tuple[int, ...]  # one for each spatial axis, height before width

# A layer's dtype is a problem's, or this, or its format's name for a type that has no kernels.
SIGNED = "qasymm8_signed"
DEPTHWISE = "depthwise, which is no GEMM"


@dataclass(frozen=True, slots=True, kw_only=True)
class _Sliding:
    """A kernel that slides over images."""

    name: str
    dtype: str = "f32"
    batch: int
    size: Sizes  # of the input
    output_size: Sizes
    inputs: int  # channels, over all groups
    outputs: int
    kernel: Sizes
    stride: Sizes = (1, 1)
    groups: int = 1
    layout: str | None = None  # where a profile shows which one ran


@dataclass(frozen=True, slots=True, kw_only=True)
class Conv(_Sliding):
    dilation: Sizes = (1, 1)
    padding: Sizes = (0, 0, 0, 0)  # every axis's start, then every axis's end: top, left, bottom, right
    bias: bool = True
    method: str | None = None  # where a profile shows it: gemm, winograd, direct, indirect or fft


@dataclass(frozen=True, slots=True, kw_only=True)
class TransposedConv(_Sliding):
    per_channel: bool = False  # the weights are quantised with a scale for each output channel


@dataclass(frozen=True, slots=True, kw_only=True)
class Dense:
    """A fully connected layer. Every row, of whichever batch, meets the same weights."""

    name: str
    dtype: str = "f32"
    rows: int
    inputs: int
    outputs: int
    constant: bool = True  # the weights are known before the network runs


@dataclass(frozen=True, slots=True, kw_only=True)
class MatMul:
    """A batched matrix product, as in attention."""

    name: str
    dtype: str = "f32"
    m: int
    n: int
    k: int
    batch: int


@dataclass(frozen=True, slots=True)
class LeftOut:
    name: str
    reason: str


Layer = Conv | TransposedConv | Dense | MatMul


@dataclass(slots=True)
class Network:
    """What a reader found in one source."""

    layers: list[Layer | LeftOut] = field(default_factory=list)
    problems: list[tuple[Problem, Usage]] = field(default_factory=list)  # given outright, with no layer
    assumed: list[str] = field(default_factory=list)
    assumed_for: dict[str, list[str]] = field(default_factory=dict)  # what concerns one `--for` alone
    axes: set[str] = field(default_factory=set)  # the symbolic axes that --dim can bind


def same_padding(size: Sizes, kernel: Sizes, stride: Sizes, dilation: Sizes) -> Sizes:
    """The padding that gives ceil(size / stride) outputs. An odd one out goes at the end."""
    axes = zip(size, kernel, stride, dilation, strict=True)
    totals = [max(0, (-(-n // s) - 1) * s + d * (k - 1) + 1 - n) for n, k, s, d in axes]
    return (*(total // 2 for total in totals), *(total - total // 2 for total in totals))


def matmul(
    name: str,
    dtype: str,
    left: Sequence[int],
    right: Sequence[int],
    transposed: Sequence[bool] = (False, False),
) -> MatMul:
    """The product of tensors of these shapes, broadcast as numpy does."""
    *left_batch, m, k = left if len(left) > 1 else (1, *left)
    *right_batch, depth, n = right if len(right) > 1 else (*right, 1)
    m, k = (k, m) if transposed[0] else (m, k)
    depth, n = (n, depth) if transposed[1] else (depth, n)
    pairs = list(zip_longest(reversed(left_batch), reversed(right_batch), fillvalue=1))
    if depth != k or any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(f"{name} multiplies shapes {list(left)} and {list(right)}, which do not fit")
    return MatMul(
        name=name, dtype=dtype, m=m, n=n, k=k, batch=math.prod(b if a == 1 else a for a, b in pairs)
    )
