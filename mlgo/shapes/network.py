"""What the readers of networks share: their result, the arithmetic of layers, and the sizes of `--dim`."""

import math
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, product, zip_longest

from mlgo.errors import MlgoError
from mlgo.gemm.keys import MAX_DIMENSION
from mlgo.gemm.layers import SIGNED, Conv, Layer, LeftOut, MatMul, Omission, Sizes, TransposedConv
from mlgo.gemm.problem import Problem
from mlgo.store.records import Usage
from mlgo.tables.dtypes import parse_dtype

EMPTY = "empty: an axis has size 0"
MAX_LAYERS = 1_000_000  # in a source, each as often as it runs

_MAX_BINDINGS = 1000
_RANGE_POINTS = 16
_SMALL = 8  # up to here, one more row changes which block sizes fit

Dims = dict[str, list[int]]  # the sizes that --dim gives to each symbolic axis


@dataclass(slots=True)
class Network:
    """What a reader found in one source."""

    layers: list[Layer | LeftOut] = field(default_factory=list)
    problems: list[tuple[Problem, Usage]] = field(default_factory=list)  # given outright, with no layer
    assumed: list[str] = field(default_factory=list)
    assumed_for: dict[str, list[str]] = field(default_factory=dict)  # what concerns one `--for` alone
    axes: set[str] = field(default_factory=set)  # the symbolic axes that --dim can bind
    ran: bool = False  # its shapes are those of a run on a sample


def depthwise_layer(name: str) -> LeftOut:
    return LeftOut(name, "depthwise, which is no GEMM", Omission.NO_GEMM)


def as_depthwise(conv: Conv) -> Conv | LeftOut:
    """The layer of a depthwise operator, if its sizes make one."""
    sizes = conv.batch, conv.inputs, conv.outputs, *conv.size, *conv.output_size, *conv.kernel
    if min(*sizes, *conv.stride, *conv.dilation) < 1 or min(conv.padding) < 0 or conv.outputs % conv.inputs:
        return depthwise_layer(conv.name)
    # With one input channel, its groups alone would not tell it from a plain convolution.
    return replace(conv, groups=conv.inputs, method="depthwise")


def is_depthwise(layer: Conv | TransposedConv) -> bool:
    return 1 < layer.groups == layer.inputs or (isinstance(layer, Conv) and layer.method == "depthwise")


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


def parse_dims(dims: Sequence[str]) -> Dims:
    """The sizes in the values of `--dim`. Zero is a size: a decoder's cache starts empty."""
    sizes: Dims = {}
    for dim in dims:
        name, _, values = dim.rpartition("=")
        spans = [[word.strip() for word in span.split("..", 1)] for span in values.split(",")]
        if not name.strip() or not all(_is_size(word) for span in spans for word in span):
            raise MlgoError(
                f"--dim {dim}: give a name and whole numbers, as in batch=1, seq=32,64,128 or seq=1..512"
            )
        ranges = [(int(span[0]), int(span[-1])) for span in spans]
        if any(low > high for low, high in ranges):
            raise MlgoError(f"--dim {dim}: a range goes from its smallest size to its largest, as in 1..512")
        given = (size for low, high in ranges for size in _sample_range(low, high))
        sizes[name.strip()] = list(dict.fromkeys((*sizes.get(name.strip(), ()), *given)))
    if (count := math.prod(map(len, sizes.values()))) > _MAX_BINDINGS:
        raise MlgoError(f"--dim gives {count} combinations of sizes, and the limit is {_MAX_BINDINGS}")
    return sizes


def bindings(sizes: Dims, axes: Iterable[str]) -> list[dict[str, int]]:
    """Every combination of the sizes given for `axes`; one, empty, if none is given."""
    bound = [axis for axis in axes if axis in sizes]
    return [dict(zip(bound, values, strict=True)) for values in product(*(sizes[axis] for axis in bound))]


def built_network(
    name: str, build: Callable[..., Iterable[Layer]], defaults: dict[str, int], dims: Dims
) -> Network:
    """The layers that `build` gives for each combination of sizes. It takes each axis by name."""
    network = Network(axes=set(defaults))
    for binding in bindings(dims, defaults):
        network.layers += islice(build(**defaults | binding), MAX_LAYERS + 1)
        if len(network.layers) > MAX_LAYERS:
            raise MlgoError(f"{name} runs more than the limit of {MAX_LAYERS:,} layers: give fewer sizes")
    if unbound := [f"{axis}={size}" for axis, size in defaults.items() if axis not in dims]:
        network.assumed.append(f"{name} has {', '.join(unbound)}; --dim gives other sizes.")
    return network


def unbound_axes(path: str, axes: Sequence[str]) -> MlgoError:
    flags = " ".join(f"--dim {shlex.quote(f'{axis}=N')}" for axis in axes)
    return MlgoError(f"{path} has symbolic axes with no size: {', '.join(axes)}. Bind them with {flags}")


def _is_size(word: str) -> bool:
    return word.isdecimal() and len(word) < 11 and int(word) <= MAX_DIMENSION


def _sample_range(low: int, high: int) -> list[int]:
    """Sizes from a range: the powers of two, which kernels treat differently, and uneven sizes between."""
    if high - low < _RANGE_POINTS:
        return list(range(low, high + 1))
    start = max(low, 1)
    spread = (round(start * (high / start) ** (i / (_RANGE_POINTS - 1))) for i in range(_RANGE_POINTS))
    powers = (1 << i for i in range(high.bit_length()))
    return sorted(size for size in {*range(_SMALL + 1), *spread, *powers} if low <= size <= high)
