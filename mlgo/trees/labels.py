"""Labels for the candidates of a bench file, which may be any plain data.

A string is its own label. Other data is `py:` and its Python literal, as in `py:{'block_m': 64}`. So a label
alone gives its candidate back, and text that merely looks like a dict stays text.
"""

import ast
import math
from contextlib import suppress

from mlgo.gemm.config import ACL_DEFAULT

_MARK = "py:"
_MOST_CHARACTERS, _MOST_DEPTH = 10_000, 20
_PLAIN = "strings, finite numbers, True, False and None, and dicts, lists and tuples of them"


def label_of(candidate: object) -> str:
    """A candidate's label, whatever the order of a dict's keys. Raises ValueError unless it is plain data."""
    label = candidate if type(candidate) is str and _is_label(candidate) else _MARK + _literal(candidate, 0)
    if len(label) > _MOST_CHARACTERS:
        raise ValueError(f"it is {len(label):,} characters long, and the limit is {_MOST_CHARACTERS:,}")
    return label


def listed(label: str) -> object:
    """The candidate that `label_of` was given. Any label that it did not write is a string."""
    if label.startswith(_MARK) and len(label) <= _MOST_CHARACTERS:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            candidate = ast.literal_eval(label.removeprefix(_MARK))
            if label_of(candidate) == label:
                return candidate
    return str(label)


def _is_label(text: str) -> bool:
    """Whether a string can stand for itself: in a terminal, in a store and in a timing table."""
    reserved = text.startswith(_MARK) or text.lower().replace("_", "-") == ACL_DEFAULT
    return bool(text) and text.isprintable() and not reserved


def _literal(data: object, depth: int) -> str:
    """A Python literal. Subclasses are refused, since a named tuple or an enum would not come back as one."""
    if depth > _MOST_DEPTH:
        raise ValueError(f"it is nested more than {_MOST_DEPTH} deep")
    if type(data) is dict:
        pairs = sorted((_literal(key, depth + 1), _literal(value, depth + 1)) for key, value in data.items())
        return "{" + ", ".join(f"{key}: {value}" for key, value in pairs) + "}"
    if type(data) is list:
        return "[" + ", ".join(_literal(item, depth + 1) for item in data) + "]"
    if type(data) is tuple:
        items = ", ".join(_literal(item, depth + 1) for item in data)
        return f"({items},)" if len(data) == 1 else f"({items})"
    if data is None or type(data) in (str, int, bool) or (type(data) is float and math.isfinite(data)):
        return repr(data)
    raise ValueError(f"{data!r:.60}, of type {type(data).__name__}, is not plain data: use {_PLAIN}")
