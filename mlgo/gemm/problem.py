"""A problem: a value for each key, and a data type. With the usual keys, it is a matrix product."""

import math
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache, total_ordering
from typing import Any, ClassVar

from mlgo.errors import MlgoError
from mlgo.gemm.keys import GEMM, MAX_DIMENSION, Keys, Shape, Value, kind_of_value

ITEM_SIZE = {"f32": 4, "f16": 2, "qasymm8": 1}
DTYPES = tuple(ITEM_SIZE)  # those of our kernels and of DotMLGO
MAX_DTYPE_LENGTH = 40
DTYPE_RULE = (
    f"one word, such as f32, bf16 or f16-nt: up to {MAX_DTYPE_LENGTH} of a-z, 0-9 and _.+-, with a letter "
    "among them and no sign first"
)

_shared_keys = lru_cache(maxsize=256)(Keys)


class DtypeError(MlgoError, ValueError):
    """Our kernels were asked for a data type that they do not run."""


@total_ordering
@dataclass(frozen=True)
class Problem:
    """`b` independent products of an m×k and a k×n matrix of `dtype`.

    Our kernels run f32, f16 and qasymm8. For a user's own, the type is any lower-case word, such as
    `bf16` or `f16-nt`. Trees can be asked whatever ACL can ask them, which includes a zero and a type that
    no file can name. Whatever means to run a problem on our kernels calls `require_runnable`.

    A user's kernels may have other keys than m, n, k and b. `Problem.of` makes such a problem, which has an
    attribute for each.
    """

    m: int
    n: int
    k: int
    _: KW_ONLY
    b: int = 1
    dtype: str = "f32"
    keys: ClassVar[Keys] = GEMM  # unless the problem has its own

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

    @staticmethod
    def of(*, dtype: str = "f32", **values: Value) -> "Problem":
        """A problem with any keys, as in `Problem.of(seq=512, causal=True, layout="nt")`."""
        kinds = []
        for name, value in values.items():
            try:
                kinds.append(kind_of_value(value))
            except ValueError as error:
                raise ValueError(f"{name} is {value!r:.40}, but {error}") from None
        return _unchecked(_shared_keys(tuple(values), tuple(kinds)), tuple(values.values()), dtype)

    def changed(self, **values: Any) -> "Problem":
        """The same problem with other values for some keys, or another `dtype`."""
        dtype = values.pop("dtype", self.dtype)
        return problem_of(self.keys, tuple((self.values | values).values()), dtype)

    def __str__(self) -> str:
        if self.keys is GEMM:
            return f"{self.m},{self.n},{self.k},{self.b} {self.dtype}"
        return f"{','.join(f'{name}={value}' for name, value in self.values.items())} {self.dtype}"

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.to_plain().items())
        return f"Problem({arguments})" if self.keys is GEMM else f"Problem.of({arguments})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Problem):
            return NotImplemented
        return (self.shape, self.dtype, self.keys) == (other.shape, other.dtype, other.keys)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __lt__(self, other: "Problem") -> bool:
        if not isinstance(other, Problem):
            return NotImplemented
        return (self.shape, self.dtype) < (other.shape, other.dtype)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The keys' values, in order."""
        if self.keys is GEMM:
            return self.m, self.n, self.k, self.b
        return tuple(getattr(self, name) for name in self.keys.names)

    @property
    def values(self) -> dict[str, Any]:
        return dict(zip(self.keys.names, self.shape, strict=True))

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """M, N, K and the batch, of a problem whose keys have sizes."""
        return self.m, self.n, self.k, self.b if "b" in self.keys.sizes else 1

    @property
    def flops(self) -> int:
        """The arithmetic of a matrix product; zero for any other problem."""
        return 2 * math.prod(self.sizes) if self.keys.sizes else 0

    @property
    def work(self) -> int:
        """What tells long problems from short ones with no timing: the flops, or the numbers' product."""
        return max(self.flops, 0) or math.prod(max(abs(getattr(self, name)), 1) for name in self.keys.numbers)

    def to_plain(self) -> dict[str, Value]:
        return self.values | {"dtype": self.dtype}

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "Problem":
        if not isinstance(plain.get("dtype"), str):
            raise ValueError("it should have a dtype")
        return Problem.of(**plain)

    def require_runnable(self) -> None:
        if not (self.m and self.n and self.k and self.b):
            raise ValueError(_bad_dimension("mnkb"[self.shape.index(0)], 0))
        if self.dtype not in ITEM_SIZE:
            raise DtypeError(f"unknown dtype {self.dtype!r}: mlgo's kernels run only {', '.join(DTYPES)}")


def problem_of(keys: Keys, shape: Sequence[Value], dtype: str) -> Problem:
    """Raises ValueError unless `shape` has a value of the right kind for each key."""
    if tuple(map(kind_of_value, shape)) != keys.kinds:
        raise ValueError(f"{list(shape)!r:.80} is not a value of the right kind for each of {keys}")
    return _unchecked(keys, tuple(shape), dtype)


def keys_of(problems: Iterable[Problem]) -> Keys:
    """The keys that `problems` share. It is an error if they differ, since no tree could serve them all."""
    first, *others = dict.fromkeys(problem.keys for problem in problems) or [GEMM]
    if not others:
        return first
    if others[0].names != first.names:
        raise MlgoError(f"some problems have the keys {first}, and others {others[0]}: keep them apart")
    pairs = zip(first.names, first.kinds, others[0].kinds, strict=True)
    name, one, other = next(pair for pair in pairs if pair[1] != pair[2])
    raise MlgoError(
        f"the key {name} is a {one} in some problems, and a {other} in others: write it one way in every "
        "file, or start another store and output"
    )


def dtypes_of(problems: Iterable[Problem]) -> list[str]:
    """The data types of `problems`: ours first, and then the user's by name."""
    present = {problem.dtype for problem in problems}
    return [dtype for dtype in DTYPES if dtype in present] + sorted(present.difference(DTYPES))


def is_dtype(word: str) -> bool:
    """Whether a file may name `word` as a data type. Such a word needs no quoting in a table or in code."""
    return len(word) <= MAX_DTYPE_LENGTH and bool(re.fullmatch(r"(?=.*[a-z])[a-z0-9][a-z0-9_.+-]*", word))


def _bad_dimension(name: str, size: object) -> str:
    return f"{name} is {size!r}, but a dimension is a whole number from 1 to {MAX_DIMENSION}"


def _unchecked(keys: Keys, shape: Shape, dtype: str) -> Problem:
    values: dict[str, Any] = dict(zip(keys.names, shape, strict=True))
    if keys == GEMM:
        return Problem(**values, dtype=dtype)
    problem = object.__new__(Problem)
    vars(problem).update(values, keys=keys, dtype=dtype)
    return problem
