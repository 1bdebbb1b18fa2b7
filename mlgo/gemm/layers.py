"""The layers that can become GEMMs, in words that belong to no network format."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from mlgo.gemm.problem import Problem

Sizes = tuple[int, ...]  # one for each spatial axis, height before width

# A layer's dtype is a problem's, or this, or its format's name for a type that has no kernels.
SIGNED = "qasymm8_signed"


@dataclass(frozen=True, slots=True, kw_only=True)
class _Weighted:
    name: str
    dtype: str = "f32"
    bias: bool = True
    per_channel: bool = False  # the weights are quantised with a scale for each output channel
    # The one that runs within the layer: relu, clip, leaky_relu, sigmoid, tanh or hard_swish.
    activation: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class _Sliding(_Weighted):
    """A kernel that slides over images."""

    batch: int
    size: Sizes  # of the input
    output_size: Sizes
    inputs: int  # channels, over all groups
    outputs: int
    kernel: Sizes
    stride: Sizes = (1, 1)
    groups: int = 1
    layout: str | None = None  # where a profile shows which one ran, or once it is lowered for ACL


@dataclass(frozen=True, slots=True, kw_only=True)
class Conv(_Sliding):
    dilation: Sizes = (1, 1)
    padding: Sizes = (0, 0, 0, 0)  # every axis's start, then every axis's end: top, left, bottom, right
    fast_math: bool = False
    method: str | None = None  # if the source says: gemm, winograd, direct, indirect, fft, depthwise


@dataclass(frozen=True, slots=True, kw_only=True)
class TransposedConv(_Sliding):
    pass


@dataclass(frozen=True, slots=True, kw_only=True)
class Dense(_Weighted):
    """A fully connected layer. Every row, of whichever batch, meets the same weights."""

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


WithWeights = Conv | TransposedConv | Dense
Layer = WithWeights | MatMul


class Lowered(NamedTuple):
    layer: WithWeights
    problem: Problem | None  # None if it runs with no GEMM


class Omission(StrEnum):
    """Why a layer gives no problem. A store keeps these words."""

    NO_GEMM = "no-gemm"  # it runs as none, so no file could speed it up
    UNSUPPORTED = "unsupported"  # it may hold a GEMM, which could not be read, sized or run


@dataclass(frozen=True, slots=True)
class LeftOut:
    name: str
    reason: str  # for the user
    omission: Omission = Omission.UNSUPPORTED


def problem_dtype(layer: Layer) -> str:
    """DotMLGO has no name for signed bytes, and ACL looks them up as unsigned."""
    return "qasymm8" if layer.dtype == SIGNED else layer.dtype
