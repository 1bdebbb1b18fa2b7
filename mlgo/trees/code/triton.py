"""Picks for Triton's kernels: the fixed code of `mlgo/guest/picks.py`, and a tree for each kernel and GPU."""

from collections.abc import Iterator, Sequence
from importlib.resources import files

from mlgo.errors import MlgoError
from mlgo.gemm.keys import KeyKind
from mlgo.trees.code.common import heading, identifiers
from mlgo.trees.code.python import guard_lines, helpers_of, rank_function
from mlgo.trees.entry import Entry
from mlgo.trees.labels import listed

_TYPES = {KeyKind.NUMBER: "int", KeyKind.FLAG: "bool", KeyKind.WORD: "str"}


def render_picks(entries: Sequence[Entry]) -> str:
    if not all(entry.ip for entry in entries):
        raise MlgoError("Triton's cache names no GPU: say which it was, as in --ip nvidia-h100-80gb-hbm3")
    keys = [_key(entry) for entry in entries]
    if len(set(keys)) < len(keys):
        raise MlgoError(
            "two models have a tree for the same kernel, GPU and data type: give only one of them"
        )
    suffixes = identifiers(keys)
    trees = "\n".join(line for entry in entries for line in _tree(entry, suffixes[_key(entry)]))
    lines = [f"# {line}".rstrip() for line in heading(entries, ascii)]
    fixed = files("mlgo.guest").joinpath("picks.py").read_text(encoding="utf-8")
    return "\n".join((*lines, "", fixed, *helpers_of(trees), trees))


def _key(entry: Entry) -> str:
    assert entry.setup
    words = entry.setup.function, entry.setup.launch, entry.ip, entry.dtype
    return " ".join("_".join(word.split()) or "_" for word in words)


def _tree(entry: Entry, suffix: str) -> Iterator[str]:
    """Every config that is right is there, since any may stand in for one that the GPU cannot hold."""
    labels = dict.fromkeys([*entry.last_resorts, *entry.pins.values()])
    index = {label: number for number, label in enumerate(labels)}
    yield from rank_function(entry, index, suffix)
    yield f"\n_TREES[{_key(entry)!a}] = ("
    yield f"    [{', '.join(_TYPES[kind] for kind in entry.keys.kinds)}],  # the kinds of the keys"
    yield "    {"
    yield from (f"        {number}: {listed(label)!a}," for label, number in index.items())
    yield "    },"
    yield f"    _rank_{suffix},"
    yield from (f"    {line}" for line in guard_lines(entry, index, labels))
    yield f"    range({len(entry.last_resorts)}),  # last resorts"
    yield ")\n"
