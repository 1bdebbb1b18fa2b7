"""A command's flags as the keywords of a Python function, with the checks that the command line makes."""

import keyword
import operator
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from mlgo.options import CollectOptions, Flag


def collect_options(sources: Sequence[str], keywords: Mapping[str, object]) -> CollectOptions:
    """`--max-measurements` is `max_measurements`, and `--for` is `for_`. None leaves a flag out."""
    flags = {}
    for field in fields(CollectOptions):
        kind, flag = get_args(field.type)
        if flag.spelling.startswith("--"):
            word = flag.spelling.split()[0].removeprefix("--").replace("-", "_")
            flags[word + "_" * keyword.iskeyword(word)] = field.name, kind, flag
    values: dict[str, Any] = {}
    for word, value in keywords.items():
        if word not in flags:
            raise TypeError(f"there is no keyword {word!r}: use one of {', '.join(sorted(flags))}")
        name, kind, flag = flags[word]
        try:
            values |= {} if value is None else {name: _converted(value, kind, flag)}
        except (TypeError, ValueError) as error:
            raise type(error)(f"{word}={value!r:.60}: {error}") from None
    return CollectOptions(sources=sources, **values)


def _converted(value: Any, kind: Any, flag: Flag) -> object:
    if kind == Sequence[str]:
        return _repeated(value)
    kind = get_args(kind)[0] if type(None) in get_args(kind) else kind
    if flag.parse:
        return flag.parse(value if isinstance(value, str) else f"{float(value):f}")
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise ValueError(f"use one of {', '.join(get_args(kind))}")
    if kind is int and flag.least is not None and operator.index(value) < flag.least:
        raise ValueError(f"the least is {flag.least}")
    return kind(value) if kind in (Path, str, int, bool) else value


def _repeated(value: Any) -> list[str]:
    """One text or several. A dict is for `dim`: `{"seq": [32, 64]}` is `seq=32,64`."""
    if isinstance(value, Mapping):
        return [f"{name}={','.join(_repeated(sizes))}" for name, sizes in value.items()]
    return list(map(str, value)) if isinstance(value, list | tuple | range | set) else [str(value)]
