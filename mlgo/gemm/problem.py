"""A product to run, and the nine numbers that a DotMLGO tree can ask about it."""

import math
import operator
import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from mlgo.errors import MlgoError

ITEM_SIZE = {"f32": 4, "f16": 2, "qasymm8": 1}
DTYPES = tuple(ITEM_SIZE)  # those of our kernels and of DotMLGO
MAX_DTYPE_LENGTH = 40
DTYPE_RULE = (
    f"one word, such as f32, bf16 or f16-nt: up to {MAX_DTYPE_LENGTH} of a-z, 0-9 and _.+-, with a letter "
    "among them and no sign first"
)
MAX_DIMENSION = 2**32 - 1

FEATURES = ("m", "n", "k", "b", "r_mn", "r_mk", "r_nk", "r_mnk", "workload")


class DtypeError(MlgoError, ValueError):
    """Our kernels were asked for a data type that they do not run."""


@dataclass(frozen=True, order=True)
class Problem:
    """`b` independent products of an m×k and a k×n matrix of `dtype`.

    Our kernels run f32, f16 and qasymm8. For a user's own, the type is any lower-case word, such as
    `bf16` or `f16-nt`. Trees can be asked whatever ACL can ask them, which includes a zero and a type that
    no file can name. Whatever means to run a problem on our kernels calls `require_runnable`.
    """

    m: int
    n: int
    k: int
    _: KW_ONLY
    b: int = 1
    dtype: str = "f32"

    def __post_init__(self) -> None:
        m, n, k, b = self.m, self.n, self.k, self.b
        if type(m) is type(n) is type(k) is type(b) is int and 0 <= m | n | k | b <= MAX_DIMENSION:
            return  # the usual case, and a list may have a million
        for name in "mnkb":
            size = getattr(self, name)
            if type(size) is not int and hasattr(size, "__index__"):  # numpy's integers
                object.__setattr__(self, name, size := operator.index(size))
            if type(size) is not int or not 0 <= size <= MAX_DIMENSION:
                raise ValueError(_bad_dimension(name, size))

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
            raise DtypeError(f"unknown dtype {self.dtype!r}: mlgo's kernels run only {', '.join(DTYPES)}")


def dtypes_of(problems: Iterable[Problem]) -> list[str]:
    """The data types of `problems`: ours first, and then the user's by name."""
    present = {problem.dtype for problem in problems}
    return [dtype for dtype in DTYPES if dtype in present] + sorted(present.difference(DTYPES))


def is_dtype(word: str) -> bool:
    """Whether a file may name `word` as a data type. Such a word needs no quoting in a table or in code."""
    return len(word) <= MAX_DTYPE_LENGTH and bool(re.fullmatch(r"(?=.*[a-z])[a-z0-9][a-z0-9_.+-]*", word))


def _bad_dimension(name: str, size: object) -> str:
    return f"{name} is {size!r}, but a dimension is a whole number from 1 to {MAX_DIMENSION}"


def float32(value: float) -> float:
    return array("f", (value,))[0]


def features(problem: Problem) -> Sequence[float]:
    """The values of `FEATURES`, rounded step by step as ACL does. The float32 array does each rounding."""
    m, n, k, b = values = array("f", problem.shape)
    divide = operator.truediv if n and k else _divide
    values.fromlist([divide(m, n), divide(m, k), divide(n, k), 0, m * n])
    values[7] = divide(m, values[6])
    values[8] *= b
    values[8] /= 20
    return values


def _divide(a: float, b: float, /) -> float:
    """Divide as C does, where `b` may be zero."""
    return a / b if b else a * math.inf
