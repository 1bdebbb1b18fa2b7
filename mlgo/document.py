"""Versioned JSON files, read into dataclasses whose annotations are the schema."""

import json
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import StrEnum
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin

from mlgo.errors import FormatError, MlgoError
from mlgo.files import StrPath, read_file

T = TypeVar("T")

ADDED = {"added": True}
"""The metadata of a dataclass's field that earlier releases did not write. A file may lack it."""

MAX_BYTES = 1 << 27
MAX_VALUES = 8_000_000  # each takes far more memory and time than its few bytes suggest
_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_SURROGATE = re.compile("[\ud800-\udfff]")


def format_document(kind: str, record: object, *, version: int = 1) -> str:
    text = _layout({"format": f"mlgo-{kind}", "version": version, **encode(record)}, "") + "\n"
    if len(text) > MAX_BYTES or _count_values(text.encode()) > MAX_VALUES:
        raise MlgoError(
            f"the {kind} would pass the limit of {MAX_BYTES >> 20} MiB or {MAX_VALUES:,} values: "
            "train on fewer problems"
        )
    return text


def read_document(path: StrPath, kind: str, *schemas: type[T]) -> T:
    """Raises `FormatError`, naming the file and the field, unless all of it fits its version's schema.

    `schemas` are those of versions 1, 2 and so on.
    """
    text = read_file(path, limit=MAX_BYTES)
    if (values := _count_values(text)) > MAX_VALUES:
        raise FormatError(
            f"{path} has about {values:,} values, and the limit for a {kind} is {MAX_VALUES:,}: "
            "check the path, or train and export again"
        )
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not an mlgo {kind}: it is not valid JSON ({error})") from None
    found = content.get("format") if isinstance(content, dict) else None
    if found != f"mlgo-{kind}":
        raise FormatError(f"{path} is not an mlgo {kind}: its format is {found!r:.40}, not 'mlgo-{kind}'")
    if type(version := content.get("version")) is not int or not 1 <= version <= len(schemas):
        raise FormatError(
            f"{path} is a {kind} of version {version!r:.20}, but this mlgo reads up to version "
            f"{len(schemas)}: upgrade mlgo, or train and export again"
        )
    try:
        record: T = decode(schemas[version - 1], content, kind)
    except ValueError as error:
        raise FormatError(f"{path} is damaged: {error}") from None
    return record


def encode(value: Any) -> Any:
    """`value` in JSON's own types. A class whose fields vary has `to_plain` and `from_plain`."""
    if hasattr(value, "to_plain"):
        return value.to_plain()
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    return [encode(item) for item in value] if isinstance(value, tuple | list) else value


def _count_values(text: bytes) -> int:
    """A bound on the values inside some JSON, without parsing it: each follows a comma or a bracket."""
    return sum(map(text.count, b",[{"))


def _layout(value: Any, indent: str) -> str:
    """Indented JSON that keeps a node, a shape or a problem on one line."""
    inner = indent + "  "
    if isinstance(value, dict) and any(isinstance(item, dict | list) for item in value.values()):
        ends, lines = "{}", [f"{json.dumps(key)}: {_layout(item, inner)}" for key, item in value.items()]
    elif isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        ends, lines = "[]", [_layout(item, inner) for item in value]
    else:
        return json.dumps(value, allow_nan=False)
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{ends[1]}"


def decode(schema: Any, value: Any, where: str) -> Any:
    """What `encode` was given. Raises ValueError, naming the field, unless it fits `schema`."""
    origin, parts = get_origin(schema), get_args(schema)
    if origin is UnionType:
        kind = tuple if isinstance(value, list) else type(value)
        return decode(next((x for x in parts if (get_origin(x) or x) is kind), parts[0]), value, where)
    if origin is Literal:
        _require(value in parts, where, " or ".join(parts), value)
    elif origin is tuple:
        _require(isinstance(value, list), where, "a list", value)
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        _require(len(value) == len(parts), where, f"a list of {len(parts)}", value)
        return tuple(decode(parts[i], item, f"{where}[{i}]") for i, item in enumerate(value))
    elif origin is dict:
        _require(isinstance(value, dict), where, "an object", value)
        return {decode(parts[0], k, where): decode(parts[1], v, f"{where}.{k}") for k, v in value.items()}
    elif issubclass(schema, StrEnum):
        _require(value in list(schema), where, " or ".join(schema), value)
        return schema(value)
    elif is_dataclass(schema):
        return _record(schema, value, where)
    elif schema is float:
        _require(type(value) in (int, float) and abs(value) < 3e38, where, _NAMES[float], value)
        return float(value)
    elif value is not None or schema is not type(None):
        printable = not (isinstance(value, str) and _SURROGATE.search(value))
        _require(type(value) is schema and printable, where, _NAMES[schema], value)
    return value


def _record(schema: Any, value: Any, where: str) -> Any:
    _require(isinstance(value, dict), where, "an object", value)
    if hasattr(schema, "from_plain"):
        return _made(lambda: schema.from_plain(value), where)
    types = {x.name: x.type for x in fields(schema) if x.name in value or x.metadata != ADDED}
    if missing := [name for name in types if name not in value]:
        raise ValueError(f"{where} has no {missing[0]!r}")
    values = {name: decode(kind, value[name], f"{where}.{name}") for name, kind in types.items()}
    return _made(lambda: schema(**values), where)


def _made(make: Callable[[], Any], where: str) -> Any:
    try:
        return make()
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _require(holds: bool, where: str, expected: str, value: object) -> None:
    if not holds:
        raise ValueError(f"{where} should be {expected}, not {value!r:.40}")
