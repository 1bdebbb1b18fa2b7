"""Writes a model as a header for C99 and C++."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from mlgo.errors import MlgoError
from mlgo.heuristics.code.common import heading, identifiers, steps
from mlgo.heuristics.dotmlgo.writer import spell
from mlgo.heuristics.entry import Entry, Ranking
from mlgo.heuristics.guards import SIZES
from mlgo.heuristics.labels import listed
from mlgo.heuristics.tree import EPSILON, Branch, leaves, nodes

_MOST_BYTES = 4095  # in a string that every C99 compiler must take
_MULTIPLIER = 0x9E3779B97F4A7C15  # 2**64 ÷ the golden ratio, which spreads sizes evenly over the top bits
_FEATURES = {
    "r_mn": "fm / fn",
    "r_mk": "fm / fk",
    "r_nk": "fn / fk",
    "r_mnk": "fm / (float)(fn / fk)",
    "workload": "(float)((float)(fm * fn) * fb) / 20.0f",
}

_LOOK_UP = """\
const long long pm = (long long)fm, pn = (long long)fn, pk = (long long)fk, pb = (long long)fb;
const unsigned long long mix = {multiplier:#x}ull;
unsigned long long hash = (unsigned long long)pm * mix;
hash = (hash ^ (unsigned long long)pn) * mix;
hash = (hash ^ (unsigned long long)pk) * mix;
hash = (hash ^ (unsigned long long)pb) * mix >> {shift};
for (int i = starts[hash]; i < starts[hash + 1]; i++) {{
    if (pins[i][0] == pm && pins[i][1] == pn && pins[i][2] == pk && pins[i][3] == pb) {{
        return (int)pins[i][4];
    }}
}}"""


def render_c(entries: Sequence[Entry], name: str) -> str:
    labels = sorted({label for entry in entries for label in entry.answers})
    index = {label: number for number, label in enumerate(labels)}
    lines = [f"// {line}".rstrip() for line in heading(entries, _string)]
    lines += "", f"#ifndef MLGO_{name}_H", f"#define MLGO_{name}_H", ""
    lines.append(f"static const char *const {name}_labels[] = {{")
    lines += *(f"    {_label(label)},  // {index[label]}" for label in labels), "};"
    for entry, function in zip(entries, function_names(entries, name), strict=True):
        lines += (
            "",
            f"// For b products of an m x k and a k x n matrix of {_string(entry.dtype)}: "
            f"an index into {name}_labels.",
            f"static inline int {function}(long long m, long long n, long long k, long long b)",
            "{",
            "    const float fm = (float)m, fn = (float)n, fk = (float)k, fb = (float)b;",
            f"    (void)fm, (void)fn, (void)fk, (void)fb, (void){name}_labels;",
            *(f"    {line}".rstrip() for line in (*_pins(entry, index), "", *_tree(entry, index))),
            "}",
        )
    return "\n".join((*lines, "", "#endif", ""))


def function_names(entries: Sequence[Entry], name: str) -> list[str]:
    suffixes = identifiers([entry.dtype for entry in entries], taken=["labels"])
    return [f"{name}_{suffixes[entry.dtype]}" if entries[1:] else name for entry in entries]


def _pins(entry: Entry, index: Mapping[str, int]) -> Iterator[str]:
    """A hash table, since a search through hundreds of pins would take longer than the tree."""
    if not (pins := entry.pinned_shapes):
        return
    bits = len(pins).bit_length()
    buckets: list[list[str]] = [[] for _ in range(1 << bits)]
    for shape, label in pins.items():
        mixed = 0
        for size in shape:
            mixed = (mixed ^ size) * _MULTIPLIER % 2**64
        buckets[mixed >> (64 - bits)].append(f"    {{{', '.join(map(str, (*shape, index[label])))}}},")
    starts = ", ".join(map(str, accumulate(map(len, buckets), initial=0)))
    yield ""
    yield "// Pins: m, n, k, b and the answer, for measured shapes on which the tree is overruled."
    yield "static const long long pins[][5] = {"
    yield from (row for bucket in buckets for row in bucket)
    yield "};"
    yield "// Where the pins of each hash start."
    yield from textwrap.wrap(f"static const int starts[] = {{{starts}}};", 104, subsequent_indent="    ")
    yield from _LOOK_UP.format(multiplier=_MULTIPLIER, shift=64 - bits).splitlines()


def _tree(entry: Entry, index: Mapping[str, int]) -> Iterator[str]:
    needed = {node.feature for node in nodes(entry.tree) if isinstance(node, Branch)}
    yield from (f"const float {name} = {value};" for name, value in _FEATURES.items() if name in needed)
    guarded = {label for leaf in leaves(entry.tree) for label in entry.possible_answers(leaf.value)[:-1]}
    for label in sorted(guarded):
        conditions = " && ".join(entry.guards[label].conditions(double="(double){}")) or "1"
        yield f"const int runs_{index[label]} = {conditions};"
    for depth, node, op in steps(entry.tree):
        if isinstance(node, Branch):
            yield "    " * depth + f"if ({_test(node, op)}) {{"
        else:
            *first, last = (index[label] for label in entry.possible_answers(node.value))
            yield "    " * depth + f"return {''.join(f'runs_{i} ? {i} : ' for i in first)}{last};"
            if depth:
                yield "    " * (depth - 1) + "}"


def _test(branch: Branch[Ranking], op: str) -> str:
    feature = f"f{branch.feature}" if branch.feature in SIZES else branch.feature
    threshold = f"{spell(branch.threshold)}f"
    if op not in ("==", "!="):
        return f"{feature} {op} {threshold}"
    near = f"{feature} - {threshold} < {spell(EPSILON)}f && {threshold} - {feature} < {spell(EPSILON)}f"
    return near if op == "==" else f"!({near})"


def _label(label: str) -> str:
    """A candidate that was listed as a string is that string. Other data stays its label."""
    text = candidate if isinstance(candidate := listed(label), str) else label
    if len(text.encode(errors="surrogatepass")) > _MOST_BYTES:
        raise MlgoError(
            f"the label {text[:40]!r}... is longer than the {_MOST_BYTES:,} bytes of a string in C99: "
            "shorten it, or export Python"
        )
    return _string(text)


def _string(text: str) -> str:
    """A literal that holds UTF-8 in plain ASCII, and is safe in a // comment too. `??` starts a trigraph."""
    content = text.encode(errors="surrogatepass").decode("latin-1")
    escaped = re.sub(r'["\\?]', r"\\\g<0>", content)
    return '"' + re.sub(r"[^ -~]", lambda byte: f"\\{ord(byte[0]):03o}", escaped) + '"'
