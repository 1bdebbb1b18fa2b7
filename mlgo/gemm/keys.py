"""Keys: the named values that the best candidate may depend on. A GEMM's are m, n, k and b."""

import keyword
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

Value = int | bool | str
Shape = tuple[Value, ...]
"""A value for each key, in their order."""

SIZES = ("m", "n", "k", "b")
MAX_DIMENSION = 2**32 - 1
MAX_KEYS = 32
MAX_WORD = 200  # characters

_TAKEN = {
    "a problem": "dtype shape keys values sizes flops work of changed require_runnable",
    "a column of mlgo's tables": "count name candidate time_us status device source",
    "a field of --json": "baseline baseline_us file_us gain low high layers old new",
    "exported code": "valid abs bool max min",
}


class KeyKind(StrEnum):
    NUMBER = "whole number"
    FLAG = "flag"
    WORD = "word"


@dataclass(frozen=True)
class Keys:
    names: tuple[str, ...]
    kinds: tuple[KeyKind, ...]

    def __post_init__(self) -> None:
        require_key_names(self.names)
        if len(self.kinds) != len(self.names):
            raise ValueError("each key should have a kind")

    def __str__(self) -> str:
        return ",".join(self.names)

    @cached_property
    def numbers(self) -> tuple[str, ...]:
        return self.of_kind(KeyKind.NUMBER)

    @cached_property
    def sizes(self) -> tuple[str, ...]:
        return sizes_among(self.numbers)

    @property
    def ends_with_batch(self) -> bool:
        """Whether the last key is a product's b, which a caller may then leave out."""
        return bool(self.sizes) and self.names[-1] == "b"

    def of_kind(self, wanted: KeyKind) -> tuple[str, ...]:
        return tuple(name for name, kind in zip(self.names, self.kinds, strict=True) if kind is wanted)


def sizes_among(names: Sequence[str]) -> tuple[str, ...]:
    """The names that are the sizes of a matrix product. There are none unless m, n and k all are."""
    sizes = tuple(name for name in SIZES if name in names)
    return sizes if sizes[:3] == SIZES[:3] else ()


def kind_of_value(value: object) -> KeyKind:
    """Raises ValueError, with words to follow "but", unless a key may have this value."""
    if type(value) is bool:
        return KeyKind.FLAG
    if type(value) is int and abs(value) <= MAX_DIMENSION:
        return KeyKind.NUMBER
    if type(value) is str and 0 < len(value) <= MAX_WORD and value.isprintable():
        return KeyKind.WORD
    raise ValueError(
        f"must be a whole number within ±{MAX_DIMENSION}, true or false, "
        f"or a word of up to {MAX_WORD} printable characters"
    )


def require_key_names(names: Sequence[object]) -> None:
    """Raise ValueError unless each name could be an attribute, a parameter and a column of its own."""
    if not 0 < len(names) <= MAX_KEYS:
        raise ValueError(f"there are {len(names):,} keys: name from 1 to {MAX_KEYS}")
    headings: dict[str, str] = {}
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
            raise ValueError(
                f"the key {name!r:.70} is not an identifier: use a letter, then letters, digits and _"
            )
        if keyword.iskeyword(name):
            raise ValueError(f"the key {name!r} is not an identifier, since Python reserves it: rename it")
        for owner, taken in _TAKEN.items():
            if name.lower() in taken.split():
                raise ValueError(f"the key {name!r} has a name that {owner} uses: rename it")
        if (heading := name.lower().replace("_", "")) in headings:
            raise ValueError(f"the keys {headings[heading]!r} and {name!r} would be one column: rename one")
        headings[heading] = name


GEMM = Keys(SIZES, (KeyKind.NUMBER,) * len(SIZES))
