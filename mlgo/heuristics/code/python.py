"""Writes a model as a Python module."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from decimal import ROUND_CEILING, Context

from mlgo.gemm.features import float32
from mlgo.heuristics.code.common import heading, identifiers, steps
from mlgo.heuristics.entry import Entry, Ranking
from mlgo.heuristics.guards import SIZES
from mlgo.heuristics.labels import listed
from mlgo.heuristics.tree import EPSILON, Branch, Leaf

_FEATURES = {
    "r_mn": "_f32(m / n)",
    "r_mk": "_f32(m / k)",
    "r_nk": "_f32(n / k)",
    "r_mnk": "_f32(m / _f32(n / k))",
    "workload": "_f32(_f32(_f32(float(m) * n) * b) / 20)",
}

_FUNCTIONS = '''
def {name}(m, n, k, b=1, dtype="f32", valid=None):
    """The candidate for `b` products of an m x k and a k x n matrix. Calls share it, so do not change it.

    `valid(candidate)` may turn one down, to get the next best. ValueError is raised if it turns down all.
    """
    if dtype not in _TYPES:
        raise ValueError(f"there is no tree for {{dtype!r}}: give one of {{[*_TYPES]}} as the dtype")
    pins, rank, guards, everything = _TYPES[dtype]
    shape = m, n, k, b
    if not (0 < m <= 2**24 and 0 < n <= 2**24 and 0 < k <= 2**24 and 0 < b <= 2**24):
        shape = _f32(m) or 1, _f32(n) or 1, _f32(k) or 1, _f32(b) or 1
    if shape in pins and (valid is None or valid(_CANDIDATES[pins[shape]])):
        return _CANDIDATES[pins[shape]]
    for index in rank(*shape):
        if index in guards and not guards[index](m, n, k, b, valid):
            continue
        if valid is None or valid(_CANDIDATES[index]):
            return _CANDIDATES[index]
    for index in everything:
        if valid is None or valid(_CANDIDATES[index]):
            return _CANDIDATES[index]
    raise ValueError(f"every candidate was turned down for {{m}},{{n}},{{k}},{{b}} {{dtype}}")


def _f32(x):
    """Rounds to float32, as training did, by Veltkamp's splitting."""
    scaled = x * 536870913.0
    return scaled - (scaled - x)
'''


def render_python(entries: Sequence[Entry], name: str) -> str:
    labels = dict.fromkeys(label for entry in entries for label in entry.candidates)
    index = {label: number for number, label in enumerate(labels)}
    suffixes = identifiers([entry.dtype for entry in entries])
    lines = [f"# {line}".rstrip() for line in heading(entries, ascii)]
    lines += "", _FUNCTIONS.format(name=name)
    for entry in entries:
        lines += "", f"def _rank_{suffixes[entry.dtype]}(m, n, k, b):", *_tree(entry, index), ""
    lines += "", "_CANDIDATES = (", *(f"    {listed(label)!a},  # {index[label]}" for label in labels), ")"
    lines += "", "_TYPES = {"
    for entry in entries:
        tables = (f"        {line}" for line in _tables(entry, index, suffixes[entry.dtype]))
        lines += f"    {entry.dtype!a}: (", *tables, "    ),"
    return "\n".join((*lines, "}", ""))


def _tree(entry: Entry, index: Mapping[str, int]) -> Iterator[str]:
    """Rounding is most of a call's time, so a feature is worked out only when a path first asks about it."""
    known = dict.fromkeys(SIZES, 0)  # features, with the depth of the block that has them
    for depth, node, op in steps(entry.tree):
        indent = "    " * (depth + 1)
        if isinstance(node, Leaf):
            yield f"{indent}return {tuple(index[label] for label in node.value)}"
            known = {feature: block for feature, block in known.items() if block < depth}
            continue
        if node.feature not in known:
            yield f"{indent}{node.feature} = {_FEATURES[node.feature]}"
            known[node.feature] = depth
        yield f"{indent}if {_test(node, op)}:"


def _test(branch: Branch[Ranking], op: str) -> str:
    feature, threshold = branch.feature, branch.threshold
    if op in ("==", "!="):
        return f"{'not ' * (op == '!=')}-{EPSILON} < _f32({feature} - {threshold}) < {EPSILON}"
    if op in ("<", ">="):
        return f"{feature} {op} {threshold}"
    return f"{feature} {op} {math.floor(threshold) if feature in SIZES else _not_below(threshold)}"


def _not_below(threshold: float) -> float:
    """A short number that <= cannot tell from this float32. Python's 0.1 is less than float32's."""
    rounded_up = (float(Context(digits, ROUND_CEILING).create_decimal(threshold)) for digits in range(1, 18))
    return next(short for short in rounded_up if float32(short) == threshold)


def _tables(entry: Entry, index: Mapping[str, int], suffix: str) -> Iterator[str]:
    pins = [f"{shape}: {index[label]}," for shape, label in entry.pinned_shapes.items()]
    guards = []
    for label, guard in entry.guards.items():
        conditions = ["valid is not None"] * guard.erratic + guard.conditions(double="float({})")
        guards.append(f"{index[label]}: lambda m, n, k, b, valid: {' and '.join(conditions) or True},")
    yield from _dict(pins, "pins: measured shapes on which the tree is overruled")
    yield f"_rank_{suffix},"
    yield from _dict(guards, "guards: where a candidate that may fail is offered")
    yield from textwrap.wrap(f"{[index[label] for label in entry.candidates]},", 100, subsequent_indent=" ")


def _dict(items: Sequence[str], comment: str) -> list[str]:
    return [f"{{  # {comment}", *(f"    {item}" for item in items), "},"] if items else ["{},"]
