"""The question that everything here answers: which way to run this product?"""

import operator
from typing import TYPE_CHECKING

from mlgo.value import Value

if TYPE_CHECKING:
    from dataclasses import KW_ONLY

ITEM_SIZE = {"f32": 4, "f16": 2, "qasymm8": 1}
DTYPES = tuple(ITEM_SIZE)
MAX_DIMENSION = 2**32 - 1


class Problem(Value):
    """`b` independent products of an m×k and a k×n matrix of `dtype`: f32, f16 or qasymm8.

    Trees can be asked whatever ACL can ask them, which includes a zero and a type that no file can
    name. Whatever means to run a problem calls `require_runnable`.
    """

    m: int
    n: int
    k: int
    _: "KW_ONLY"
    b: int = 1
    dtype: str = "f32"

    def __post_init__(self) -> None:
        for name in "mnkb":
            size = getattr(self, name)
            if type(size) is not int and hasattr(size, "__index__"):  # numpy's integers
                object.__setattr__(self, name, size := operator.index(size))
            if type(size) is not int or not 0 <= size <= MAX_DIMENSION:
                raise ValueError(_bad_dimension(name, size))

    def __lt__(self, other: "Problem") -> bool:
        return (*self.shape, self.dtype) < (*other.shape, other.dtype)

    def __str__(self) -> str:
        return f"{self.m},{self.n},{self.k},{self.b} {self.dtype}"

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.m, self.n, self.k, self.b

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * self.b

    def require_runnable(self) -> None:
        if not (self.m and self.n and self.k and self.b):
            raise ValueError(_bad_dimension("mnkb"[self.shape.index(0)], 0))
        if self.dtype not in ITEM_SIZE:
            raise ValueError(f"unknown dtype {self.dtype!r}: use one of {', '.join(DTYPES)}")


def _bad_dimension(name: str, size: object) -> str:
    return f"{name} is {size!r}, but a dimension is a whole number from 1 to {MAX_DIMENSION}"
