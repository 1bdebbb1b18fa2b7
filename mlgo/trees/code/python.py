"""A picker as a Python module.

Under `torch.compile`, sizes are symbols. Hashing or sorting one would tie the graph to its value, so the code
only compares them. A pin's tests are joined by `&`, which ties the graph to none of them alone.
"""

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import ROUND_CEILING, Context

from mlgo.gemm.expression import ALWAYS, NEVER, all_of, equality, negation, parse
from mlgo.gemm.features import float32
from mlgo.gemm.keys import GEMM, Keys
from mlgo.gemm.problem import Problem
from mlgo.trees.code.common import (
    Answer,
    exact_test,
    heading,
    identifiers,
    listed_cost,
    numbering,
    tree_lines,
)
from mlgo.trees.entry import Entry, Guard
from mlgo.trees.formula import is_shortlist
from mlgo.trees.labels import listed
from mlgo.trees.tree import leaves

_GEMM_RATIOS = {
    "r_mn": "_f32(fm / fn)",
    "r_mk": "_f32(fm / fk)",
    "r_nk": "_f32(fn / fk)",
    "r_mnk": "_f32(fm / _f32(fn / fk))",
    "workload": "_f32(_f32(_f32(float(fm) * fn) * fb) / 20)",
}

_FUNCTIONS = '''
def {name}({parameters}, dtype="f32", valid=None):
    """The candidate for {subject}. Calls share it, so do not change it.

    `valid(candidate)` may turn one down, to get the next best. ValueError is raised if none is left.
    """
    return _choose(({shape}), dtype, valid)


def _choose(shape, dtype, valid):
    if dtype not in _TYPES:
        raise ValueError(f"there is no tree for {{dtype!r}}: give one of {{[*_TYPES]}} as the dtype")
    rank, guards, last_resorts = _TYPES[dtype]
    pin, ranking = rank(*shape)
    if pin is not None and (valid is None or valid(_CANDIDATES[pin])):
        return _CANDIDATES[pin]
    for index in ranking:
        runs = index not in guards or guards[index](*shape, valid)
        if runs and (valid is None or valid(_CANDIDATES[index])):
            return _CANDIDATES[index]
    for index, runs in last_resorts:
        if runs(*shape) and (valid is None or valid(_CANDIDATES[index])):
            return _CANDIDATES[index]
    raise ValueError(f"every candidate was turned down for {{','.join(map(str, shape))}} {{dtype}}")
'''

_HELPERS = {
    "_f32(": '''
def _f32(x):
    """Rounds to float32, as training did, by Veltkamp's splitting."""
    scaled = x * 536870913.0
    return scaled - (scaled - x)
''',
    "_rounded(": '''
def _rounded(m, n, k, b):
    """The sizes as ratios see them: in float32, and with 1 for 0."""
    if 0 < m <= 2**24 and 0 < n <= 2**24 and 0 < k <= 2**24 and 0 < b <= 2**24:
        return m, n, k, b
    return _f32(m) or 1, _f32(n) or 1, _f32(k) or 1, _f32(b) or 1
''',
    "_by_cost(": '''
def _by_cost(formula, m, n, k, b):
    """The candidates of a formula, from the least estimated time to the most."""
    indices, costs = [*formula], []
    for rows, columns, call, tile, work, output, row_edge, column_edge in formula.values():
        down, across = -(-m // rows), -(-n // columns)
        tiles = b * down * across
        whole = call + tile * tiles + work * (tiles * k) + output * (b * m * n)
        whole += row_edge * (b * across * min(m % rows, 1))
        costs.append(whole + column_edge * (b * down * min(n % columns, 1)))
    while costs:
        least, place = min(costs), 0
        while costs[place] != least:
            place += 1
        costs.pop(place)
        yield indices.pop(place)
''',
}


def render_python(entries: Sequence[Entry], name: str) -> str:
    keys, suffixes = entries[0].keys, identifiers([entry.dtype for entry in entries])
    index = numbering(entries, (label for entry in entries for label in _offered(entry)))
    trees = "\n".join(
        line for entry in entries for line in rank_function(entry, index, suffixes[entry.dtype])
    )
    functions = _FUNCTIONS.format(
        name=name,
        parameters=", ".join(keys.names) + ("=1" if keys.ends_with_batch else ""),
        subject="`b` products of an m x k and a k x n matrix" if keys == GEMM else "one problem",
        shape=", ".join(keys.names) + ("," if len(keys.names) == 1 else ""),
    )
    lines = [f"# {line}".rstrip() for line in heading(entries, ascii)]
    lines += "", functions, trees, *helpers_of(trees)
    lines += "", "_CANDIDATES = {", *(f"    {number}: {listed(c)!a}," for c, number in index.items()), "}"
    lines += "", "_TYPES = {"
    for entry in entries:
        tables = (f"        {line}" for line in _tables(entry, index, suffixes[entry.dtype]))
        lines += f"    {entry.dtype!a}: (", *tables, "    ),"
    return "\n".join((*lines, "}", ""))


def helpers_of(code: str) -> list[str]:
    """The functions that `code` calls."""
    return [helper for call, helper in _HELPERS.items() if call in code]


def guard_lines(entry: Entry, index: Mapping[str, int], labels: Iterable[str]) -> Iterator[str]:
    yield "{  # guards: where a candidate that cannot run everywhere is offered"
    for label in labels:
        guard = entry.guards.get(label, Guard())
        condition = all_of([entry.rule(label), guard.condition, *["valid is not None"] * guard.erratic])
        if condition != ALWAYS:
            yield f"    {index[label]}: lambda {', '.join(entry.keys.names)}, valid: {_ascii(condition)},"
    yield "},"


def _offered(entry: Entry) -> list[str]:
    """All that can be the answer, for a caller who turns some down too."""
    ranked = {label for leaf in leaves(entry.tree) for label in leaf.value if entry.rule(label) != NEVER}
    named = ranked | set(entry.pins.values())
    others = (label for label in entry.candidates if label in named)
    return list(dict.fromkeys((*(option.candidate for option in entry.fallbacks), *others)))


def rank_function(entry: Entry, index: Mapping[str, int], suffix: str) -> Iterator[str]:
    if entry.formula:
        yield f"\n_FORMULA_{suffix} = {{  # a tile's sides, and the weights"
        yield from (f"    {index[c]}: ({listed_cost(x)})," for c, x in entry.formula.items() if c in index)
        yield "}\n"
    yield f"\ndef _rank_{suffix}({', '.join(entry.keys.names)}):"
    yield '    """The pin, if this measured shape overrules the tree, and the candidates, best first."""'
    if entry.familiar != ALWAYS:
        yield f"    if {_ascii(negation(entry.familiar))}:  # training never saw that"
        yield "        return None, ()"
    body = list(_tree(entry, index, suffix))
    if entry.keys == GEMM and any("_f32(" in line for line in body):
        yield "    fm, fn, fk, fb = _rounded(m, n, k, b)"
    yield from (*body, "")


def _tree(entry: Entry, index: Mapping[str, int], suffix: str) -> Iterator[str]:
    """The lines of a tree. Rounding is slow, so a GEMM's ratio is worked out when a path first needs it."""
    known: dict[str, int] = {}  # ratios, with the depth of the block that has them
    for line in tree_lines(entry):
        indent = "    " * (line.depth + 1)
        if isinstance(line, Answer):
            ranking = str(tuple(index[label] for label in line.ranking if entry.rule(label) != NEVER))
            if is_shortlist(line.ranking, entry.formula):
                ranking = f"_by_cost(_FORMULA_{suffix}, m, n, k, {'b' if 'b' in entry.keys.sizes else 1})"
            for problem, label in line.pins.items():
                yield f"{indent}if {_pin_test(problem, entry.keys)}:"
                yield f"{indent}    return {index[label]}, {ranking}"
            yield f"{indent}return None, {ranking}"
            known = {feature: block for feature, block in known.items() if block < line.depth}
        elif test := exact_test(line, entry.keys):
            yield f"{indent}if {_ascii(test)}:"
        else:
            feature = line.branch.feature
            if entry.keys != GEMM:
                feature = f"_f32({_ascii(feature)})"
            elif feature not in known:
                yield f"{indent}{feature} = {_GEMM_RATIOS[feature]}"
                known[feature] = line.depth
            comparison = ">" if line.is_opposite else "<="
            yield f"{indent}if {feature} {comparison} {_not_below(line.branch.threshold)}:"


def _pin_test(problem: Problem, keys: Keys) -> str:
    tests = {name: _ascii(equality(name, value)) for name, value in problem.values.items()}
    numbers = " & ".join(f"({tests.pop(name)})" for name in keys.numbers)
    return " and ".join(filter(None, (*tests.values(), numbers)))


def _not_below(threshold: float) -> float:
    """A short number that <= cannot tell from this float32. Python's 0.1 is less than float32's."""
    rounded_up = (float(Context(digits, ROUND_CEILING).create_decimal(threshold)) for digits in range(1, 18))
    return next(short for short in rounded_up if float32(short) == threshold)


def _tables(entry: Entry, index: Mapping[str, int], suffix: str) -> Iterator[str]:
    shape, offered = ", ".join(entry.keys.names), _offered(entry)
    yield f"_rank_{suffix},"
    yield from guard_lines(entry, index, offered)
    yield "(  # last resorts, if the whole ranking is out"
    others = [(label, entry.rule(label)) for label in offered if label not in entry.pins_only]
    for label, condition in dict.fromkeys([*entry.fallbacks, *others]):
        if condition != NEVER:
            yield f"    ({index[label]}, lambda {shape}: {_ascii(condition)}),"
    yield "),"


def _ascii(expression: str) -> str:
    """The expression in plain ASCII, and with no comment. Only a word can hold anything else."""
    return ast.unparse(parse(expression)).encode("ascii", "backslashreplace").decode()
