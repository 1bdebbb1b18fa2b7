"""Writes a model as source code that depends on nothing: a Python module, or a header for C99 and C++."""

import keyword
import math
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import ROUND_CEILING, Context
from itertools import accumulate
from typing import NamedTuple

from mlgo.errors import MlgoError
from mlgo.files import CODE_OPENING
from mlgo.gemm.problem import float32
from mlgo.text import count, percent
from mlgo.trees.entry import SIZES, Entry, Guard, Ranking, possible_answers
from mlgo.trees.formula import Cost, is_shortlist
from mlgo.trees.labels import listed
from mlgo.trees.scores import Score
from mlgo.trees.tree import EPSILON, Branch, Leaf, Tree, leaves, nodes, spell

NAME = "pick"
_OPPOSITE = {"<": ">=", "<=": ">", "==": "!=", ">=": "<", ">": "<="}
_RESERVED = re.compile(
    "alignas|alignof|and_eq|asm|auto|bitand|bitor|bool|case|catch|char(8_t|16_t|32_t)?|co_(await|return|yield)|"
    "compl|concept|const(eval|expr|init)?|(const|dynamic|reinterpret|static)_cast|decltype|default|delete|do|"
    "double|enum|explicit|export|extern|false|float|friend|goto|inline|int|long|main|mutable|namespace|new|"
    "noexcept|not_eq|nullptr|operator|or_eq|private|protected|public|register|requires|restrict|short|signed|"
    "sizeof|static(_assert)?|std|struct|switch|template|this|thread_local|throw|true|type(def|id|name|of)|"
    "union|unsigned|using|virtual|void|volatile|wchar_t|xor(_eq)?|ValueError"
)

_PYTHON_FEATURES = {
    "r_mn": "_f32(m / n)",
    "r_mk": "_f32(m / k)",
    "r_nk": "_f32(n / k)",
    "r_mnk": "_f32(m / _f32(n / k))",
    "workload": "_f32(_f32(_f32(float(m) * n) * b) / 20)",
}

_PYTHON_FUNCTIONS = '''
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

_PYTHON_FORMULA = '''
def _by_cost(formula, m, n, k, b):
    """The candidates of a formula, from the least estimated time to the most."""

    def cost(index):
        rows, columns, call, tile, work, output, row_edge, column_edge = formula[index]
        down, across = -(-m // rows), -(-n // columns)
        tiles = b * down * across
        whole = call + tile * tiles + work * (tiles * k) + output * (b * m * n)
        return whole + row_edge * (b * across * (m % rows > 0)) + column_edge * (b * down * (n % columns > 0))

    return sorted(formula, key=cost)
'''

_MOST_C_BYTES = 4095  # in a string that every C99 compiler must take
_MULTIPLIER = 0x9E3779B97F4A7C15  # 2**64 ÷ the golden ratio, which spreads sizes evenly over the top bits
_C_FEATURES = {
    "r_mn": "fm / fn",
    "r_mk": "fm / fk",
    "r_nk": "fn / fk",
    "r_mnk": "fm / (float)(fn / fk)",
    "workload": "(float)((float)(fm * fn) * fb) / 20.0f",
}

_C_LOOK_UP = """\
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

_C_FORMULA = """\
// Each candidate's index, whether it runs here, its tile, and the weights of its estimated time.
const struct {{
    int index, runs;
    long long rows, columns;
    double call, tile, work, output, row_edge, column_edge;
}} costs[] = {{
{rows}
}};
const long long sm = (long long)fm, sn = (long long)fn;
int cheapest = {otherwise};
double least = 1e300;
for (int i = 0; i < {number}; i++) {{
    const double down = (double)((sm + costs[i].rows - 1) / costs[i].rows);
    const double across = (double)((sn + costs[i].columns - 1) / costs[i].columns);
    const double tiles = (double)fb * down * across;
    const double cost = costs[i].call + costs[i].tile * tiles + costs[i].work * (tiles * (double)fk)
        + costs[i].output * ((double)fb * (double)fm * (double)fn)
        + (sm % costs[i].rows ? costs[i].row_edge * ((double)fb * across) : 0)
        + (sn % costs[i].columns ? costs[i].column_edge * ((double)fb * down) : 0);
    if (costs[i].runs && cost < least) {{
        cheapest = costs[i].index;
        least = cost;
    }}
}}"""


class TreeLine(NamedTuple):
    """A line of a tree's code: a test whose block follows, or a leaf, which ends its block."""

    depth: int
    node: Tree[Ranking]
    op: str = ""  # the test's, which may be the opposite of the branch's


def require_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z]\w{0,62}", name, re.ASCII):
        raise MlgoError(f"{name!r} cannot name a function: use a letter, then up to 62 letters, digits and _")
    if keyword.iskeyword(name) or _RESERVED.fullmatch(name):
        raise MlgoError(
            f"{name!r} cannot name a function, since Python, C or C++ reserves it: choose another"
        )


def steps(tree: Tree[Ranking]) -> Iterator[TreeLine]:
    """The lines of a tree. The smaller side of a branch is its block, so that blocks never nest deep."""
    sizes: dict[int, int] = {}
    for node in reversed(list(nodes(tree))):
        sizes[id(node)] = 1 if isinstance(node, Leaf) else sizes[id(node.yes)] + sizes[id(node.no)]
    stack = [(tree, 0)]
    while stack:
        node, depth = stack.pop()
        if isinstance(node, Leaf):
            yield TreeLine(depth, node)
        elif sizes[id(node.yes)] <= sizes[id(node.no)]:
            yield TreeLine(depth, node, node.op)
            stack += (node.no, depth), (node.yes, depth + 1)
        else:
            yield TreeLine(depth, node, _OPPOSITE[node.op])
            stack += (node.yes, depth), (node.no, depth + 1)


def heading(entries: Sequence[Entry], quote: Callable[[str], str]) -> Iterator[str]:
    """The lines of the opening comment. `quote` makes any text safe to stand in one.

    The first two hold none, since Python would take the name of an encoding from them.
    """
    yield f"{CODE_OPENING} Another export replaces this file, edits and all."
    yield "A share of best is the best time / the chosen time, as a geometric mean over stored timings."
    for entry in entries:
        scores = entry.scores
        device = str(entry.setup) if entry.setup else entry.ip
        ranges = ", ".join(f"{name} {low} to {high}" for name, (low, high) in entry.ranges.items())
        yield ""
        yield f"{quote(entry.dtype)} on {quote(device) if device else 'the unnamed device of a timing table'}"
        yield f"  Trained on {count(scores.problems, 'problem')}: {ranges}."
        yield f"  Share of best on unseen problems: {_share(scores.unseen)}"
        yield f"  On measured problems, with {count(len(entry.pins), 'pin')}: {_share(scores.measured)}"
        yield f"  The best single candidate: {_share(scores.single.score if scores.single else None)}"
        if scores.sparse:
            cells = f"{scores.cells:,} of {scores.problems * scores.candidates:,} cells"
            yield f"  Only {cells} were measured, so the true shares may be lower."
        for warning in entry.warnings:
            yield f"  Warning: {quote(warning)}"


def identifiers(dtypes: Sequence[str], *, taken: Sequence[str] = ()) -> dict[str, str]:
    """A distinct suffix for each type. One that can stand in a name keeps its spelling."""
    suffixes: dict[str, str] = {}
    spelt = {dtype: re.sub(r"\W", "_", dtype, flags=re.ASCII) for dtype in dtypes}
    for dtype in sorted(dtypes, key=lambda dtype: (spelt[dtype] != dtype or dtype in taken, dtype)):
        suffix, number = spelt[dtype], 1
        while suffix in (*taken, *suffixes.values()):
            suffix = f"{spelt[dtype]}_{(number := number + 1)}"
        suffixes[dtype] = suffix
    return suffixes


def _share(score: Score | None) -> str:
    if not score:
        return "too few timings to say."
    failed = f" The choice failed on {count(score.failed, 'problem')}." if score.failed else ""
    return f"{percent(score.mean)}, and {percent(score.worst)} at worst.{failed}"


def render_python(entries: Sequence[Entry], name: str) -> str:
    labels = dict.fromkeys(label for entry in entries for label in entry.candidates)
    index = {label: number for number, label in enumerate(labels)}
    suffixes = identifiers([entry.dtype for entry in entries])
    lines = [f"# {line}".rstrip() for line in heading(entries, ascii)]
    lines += "", _PYTHON_FUNCTIONS.format(name=name)
    if any(entry.formula for entry in entries):
        lines.append(_PYTHON_FORMULA)
    for entry in entries:
        suffix = suffixes[entry.dtype]
        if entry.formula:
            costs = (f"    {index[label]}: ({_listed_cost(cost)})," for label, cost in entry.formula.items())
            lines += "", f"_FORMULA_{suffix} = {{  # a tile's sides, and the weights", *costs, "}", ""
        lines += "", f"def _rank_{suffix}(m, n, k, b):", *_python_tree(entry, index, suffix), ""
    lines += "", "_CANDIDATES = (", *(f"    {listed(label)!a},  # {index[label]}" for label in labels), ")"
    lines += "", "_TYPES = {"
    for entry in entries:
        tables = (f"        {line}" for line in _python_tables(entry, index, suffixes[entry.dtype]))
        lines += f"    {entry.dtype!a}: (", *tables, "    ),"
    return "\n".join((*lines, "}", ""))


def _listed_cost(cost: Cost) -> str:
    return ", ".join(map(repr, (cost.rows, cost.columns, *cost.weights)))


def _python_tree(entry: Entry, index: Mapping[str, int], suffix: str) -> Iterator[str]:
    """The lines of a tree. Rounding is slow, so a feature is worked out only when a path first needs it."""
    known = dict.fromkeys(SIZES, 0)  # features, with the depth of the block that has them
    for depth, node, op in steps(entry.tree):
        indent = "    " * (depth + 1)
        if isinstance(node, Leaf):
            if is_shortlist(node.value, entry.formula):
                yield f"{indent}return _by_cost(_FORMULA_{suffix}, m, n, k, b)"
            else:
                yield f"{indent}return {tuple(index[label] for label in node.value)}"
            known = {feature: block for feature, block in known.items() if block < depth}
            continue
        if node.feature not in known:
            yield f"{indent}{node.feature} = {_PYTHON_FEATURES[node.feature]}"
            known[node.feature] = depth
        yield f"{indent}if {_python_test(node, op)}:"


def _python_test(branch: Branch[Ranking], op: str) -> str:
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


def _python_tables(entry: Entry, index: Mapping[str, int], suffix: str) -> Iterator[str]:
    pins = [f"{shape}: {index[label]}," for shape, label in entry.pinned_shapes.items()]
    guards = []
    for label, guard in entry.guards.items():
        conditions = ["valid is not None"] * guard.erratic + guard.conditions(double="float({})")
        guards.append(f"{index[label]}: lambda m, n, k, b, valid: {' and '.join(conditions) or True},")
    yield from _python_dict(pins, "pins: measured shapes on which the tree is overruled")
    yield f"_rank_{suffix},"
    yield from _python_dict(guards, "guards: where a candidate that may fail is offered")
    yield from textwrap.wrap(f"{[index[label] for label in entry.last_resorts]},", 100, subsequent_indent=" ")


def _python_dict(items: Sequence[str], comment: str) -> list[str]:
    return [f"{{  # {comment}", *(f"    {item}" for item in items), "},"] if items else ["{},"]


def render_c(entries: Sequence[Entry], name: str) -> str:
    labels = sorted({label for entry in entries for label in entry.answers})
    index = {label: number for number, label in enumerate(labels)}
    lines = [f"// {line}".rstrip() for line in heading(entries, _c_string)]
    lines += "", f"#ifndef MLGO_{name}_H", f"#define MLGO_{name}_H", ""
    lines.append(f"static const char *const {name}_labels[] = {{")
    lines += *(f"    {_c_label(label)},  // {index[label]}" for label in labels), "};"
    for entry, function in zip(entries, function_names(entries, name), strict=True):
        lines += (
            "",
            f"// For b products of an m x k and a k x n matrix of {_c_string(entry.dtype)}: "
            f"an index into {name}_labels.",
            f"static inline int {function}(long long m, long long n, long long k, long long b)",
            "{",
            "    const float fm = (float)m, fn = (float)n, fk = (float)k, fb = (float)b;",
            f"    (void)fm, (void)fn, (void)fk, (void)fb, (void){name}_labels;",
            *(f"    {line}".rstrip() for line in (*_c_pins(entry, index), "", *_c_tree(entry, index))),
            "}",
        )
    return "\n".join((*lines, "", "#endif", ""))


def function_names(entries: Sequence[Entry], name: str) -> list[str]:
    suffixes = identifiers([entry.dtype for entry in entries], taken=["labels"])
    return [f"{name}_{suffixes[entry.dtype]}" if entries[1:] else name for entry in entries]


def _c_pins(entry: Entry, index: Mapping[str, int]) -> Iterator[str]:
    """The pins as a hash table, since a search through hundreds would take longer than the tree."""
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
    yield from _C_LOOK_UP.format(multiplier=_MULTIPLIER, shift=64 - bits).splitlines()


def _c_tree(entry: Entry, index: Mapping[str, int]) -> Iterator[str]:
    needed = {node.feature for node in nodes(entry.tree) if isinstance(node, Branch)}
    yield from (f"const float {name} = {value};" for name, value in _C_FEATURES.items() if name in needed)
    rankings = [leaf.value for leaf in leaves(entry.tree)]
    fixed = [ranking for ranking in rankings if not is_shortlist(ranking, entry.formula)]
    for label in sorted({label for ranking in fixed for label in entry.possible_answers(ranking)[:-1]}):
        yield f"const int runs_{index[label]} = {_c_guard(entry, label)};"
    if fixed != rankings:
        yield from _c_formula(entry, index)
    for depth, node, op in steps(entry.tree):
        if isinstance(node, Branch):
            yield "    " * depth + f"if ({_c_test(node, op)}) {{"
        else:
            yield "    " * depth + f"return {_c_answer(entry, node.value, index)};"
            if depth:
                yield "    " * (depth - 1) + "}"


def _c_guard(entry: Entry, label: str) -> str:
    return " && ".join(entry.guards.get(label, Guard()).conditions(double="(double){}")) or "1"


def _c_answer(entry: Entry, ranking: Ranking, index: Mapping[str, int]) -> str:
    if is_shortlist(ranking, entry.formula):
        return "cheapest"
    *first, last = (index[label] for label in entry.possible_answers(ranking))
    return f"{''.join(f'runs_{i} ? {i} : ' for i in first)}{last}"


def _c_formula(entry: Entry, index: Mapping[str, int]) -> list[str]:
    rows = [
        f"    {{{index[label]}, {_c_guard(entry, label)}, {_listed_cost(cost)}}},"
        for label, cost in entry.formula.items()
        if not entry.guards.get(label, Guard()).erratic
    ]
    *_, otherwise = possible_answers(tuple(entry.formula), entry.guards, entry.candidates[0])
    return _C_FORMULA.format(rows="\n".join(rows), number=len(rows), otherwise=index[otherwise]).splitlines()


def _c_test(branch: Branch[Ranking], op: str) -> str:
    feature = f"f{branch.feature}" if branch.feature in SIZES else branch.feature
    threshold = f"{spell(branch.threshold)}f"
    if op not in ("==", "!="):
        return f"{feature} {op} {threshold}"
    near = f"{feature} - {threshold} < {spell(EPSILON)}f && {threshold} - {feature} < {spell(EPSILON)}f"
    return near if op == "==" else f"!({near})"


def _c_label(label: str) -> str:
    """A candidate that was listed as a string is that string. Other data stays its label."""
    text = candidate if isinstance(candidate := listed(label), str) else label
    if len(text.encode(errors="surrogatepass")) > _MOST_C_BYTES:
        raise MlgoError(
            f"the label {text[:40]!r}... is longer than the {_MOST_C_BYTES:,} bytes of a string in C99: "
            "shorten it, or export Python"
        )
    return _c_string(text)


def _c_string(text: str) -> str:
    """A literal that holds UTF-8 in plain ASCII, and is safe in a // comment too. `??` starts a trigraph."""
    content = text.encode(errors="surrogatepass").decode("latin-1")
    escaped = re.sub(r'["\\?]', r"\\\g<0>", content)
    return '"' + re.sub(r"[^ -~]", lambda byte: f"\\{ord(byte[0]):03o}", escaped) + '"'
