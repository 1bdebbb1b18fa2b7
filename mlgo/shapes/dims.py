"""`--dim`: sizes for the symbolic axes of a network."""

import math
import shlex
from collections.abc import Iterable, Sequence
from itertools import product

from mlgo.errors import MlgoError
from mlgo.gemm.problem import MAX_DIMENSION

MAX_BINDINGS = 1000
_RANGE_POINTS = 16
_SMALL = 8  # up to here, one more row changes which block sizes fit
Dims = dict[str, list[int]]  # the sizes of each axis


def parse_dims(dims: Sequence[str]) -> Dims:
    """Zero is a size: a decoder's cache starts empty."""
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
        given = (size for low, high in ranges for size in _sampled(low, high))
        sizes[name.strip()] = list(dict.fromkeys((*sizes.get(name.strip(), ()), *given)))
    if (count := math.prod(map(len, sizes.values()))) > MAX_BINDINGS:
        raise MlgoError(f"--dim gives {count} combinations of sizes, and the limit is {MAX_BINDINGS}")
    return sizes


def _is_size(word: str) -> bool:
    return word.isdecimal() and len(word) < 11 and int(word) <= MAX_DIMENSION


def _sampled(low: int, high: int) -> list[int]:
    """Kernels treat round sizes differently, so both the powers of two and uneven sizes between are taken."""
    if high - low < _RANGE_POINTS:
        return list(range(low, high + 1))
    start = max(low, 1)
    spread = (round(start * (high / start) ** (i / (_RANGE_POINTS - 1))) for i in range(_RANGE_POINTS))
    powers = (1 << i for i in range(high.bit_length()))
    return sorted(size for size in {*range(_SMALL + 1), *spread, *powers} if low <= size <= high)


def unbound_axes(path: str, axes: Sequence[str]) -> MlgoError:
    flags = " ".join(f"--dim {shlex.quote(f'{axis}=N')}" for axis in axes)
    return MlgoError(f"{path} has symbolic axes with no size: {', '.join(axes)}. Bind them with {flags}")


def bindings(sizes: Dims, axes: Iterable[str]) -> list[dict[str, int]]:
    """Every combination of the sizes given for `axes`; one, empty, if none is given."""
    bound = [axis for axis in axes if axis in sizes]
    return [dict(zip(bound, values, strict=True)) for values in product(*(sizes[axis] for axis in bound))]
