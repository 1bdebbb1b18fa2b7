"""What a reader finds in a source, and the arithmetic that readers share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from mlgo.gemm.layers import SIGNED, Layer, MatMul, Sizes
from mlgo.gemm.problem import Problem
from mlgo.tables.dtypes import parse_dtype
from mlgo.timings.records import Usage
from mlgo.timings.verdicts import NO_GEMM

DEPTHWISE = f"depthwise, which is {NO_GEMM}"
MAX_LAYERS = 1_000_000  # in a source, each as often as it runs
EMPTY = "empty: an axis has size 0"


@dataclass(frozen=True, slots=True)
class LeftOut:
    name: str
    reason: str


@dataclass(slots=True)
class Network:
    """What a reader found in one source."""

    layers: list[Layer | LeftOut] = field(default_factory=list)
    problems: list[tuple[Problem, Usage]] = field(default_factory=list)  # given outright, with no layer
    assumed: list[str] = field(default_factory=list)
    assumed_for: dict[str, list[str]] = field(default_factory=dict)  # what concerns one `--for` alone
    axes: set[str] = field(default_factory=set)  # the symbolic axes that --dim can bind
    ran: bool = False  # its shapes are those of a run on a sample


def layer_dtype(name: str) -> str:
    """A layer's type, from a network format's name for it."""
    return SIGNED if name.lower() == "int8" else parse_dtype(name)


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
