"""`--dim`: sizes for the symbolic axes of a network."""

import math
from collections.abc import Iterable, Sequence
from itertools import product

from mlgo.errors import MlgoError
from mlgo.gemm.problem import MAX_DIMENSION

MAX_BINDINGS = 1000
Dims = dict[str, list[int]]  # the sizes of each axis


def parse_dims(dims: Sequence[str]) -> Dims:
    """Zero is a size: a decoder's cache starts empty."""
    sizes: Dims = {}
    for dim in dims:
        name, _, values = dim.rpartition("=")
        words = [word.strip() for word in values.split(",")]
        if not name.strip() or not all(
            w.isdecimal() and len(w) < 11 and int(w) <= MAX_DIMENSION for w in words
        ):
            raise MlgoError(f"--dim {dim}: give a name and whole numbers, as in batch=1 or seq=32,64,128")
        sizes[name.strip()] = list(dict.fromkeys((*sizes.get(name.strip(), ()), *map(int, words))))
    if (count := math.prod(map(len, sizes.values()))) > MAX_BINDINGS:
        raise MlgoError(f"--dim gives {count} combinations of sizes, and the limit is {MAX_BINDINGS}")
    return sizes


def bindings(sizes: Dims, axes: Iterable[str]) -> list[dict[str, int]]:
    """Every combination of the sizes given for `axes`; one, empty, if none is given."""
    bound = [axis for axis in axes if axis in sizes]
    return [dict(zip(bound, values, strict=True)) for values in product(*(sizes[axis] for axis in bound))]
