"""A picker as a header for C99 and C++: a function for each data type, and the candidates as data."""

import re
from collections.abc import Iterator, Mapping, Sequence

from mlgo.errors import MlgoError
from mlgo.gemm.expression import ALWAYS, all_of, equality, negation
from mlgo.gemm.keys import GEMM, KeyKind
from mlgo.trees.code.c_expression import c_expression, c_helpers, c_name, c_string
from mlgo.trees.code.common import (
    RESERVED_IN_C,
    Answer,
    Question,
    exact_test,
    heading,
    identifiers,
    listed_cost,
    numbering,
    tree_lines,
)
from mlgo.trees.entry import Entry, Ranking
from mlgo.trees.formula import is_shortlist
from mlgo.trees.labels import listed
from mlgo.trees.tree import Branch, leaves, nodes, spell

_MOST_BYTES = 4095  # in a string that every C99 compiler must take
_TYPES = {KeyKind.NUMBER: "long long ", KeyKind.FLAG: "int ", KeyKind.WORD: "const char *"}
_TEXT = "const char *"
_TEN = f"#define MLGO_10(...) {', '.join(['__VA_ARGS__'] * 10)}"

_GEMM_RATIOS = {
    "r_mn": "fm / fn",
    "r_mk": "fm / fk",
    "r_nk": "fn / fk",
    "r_mnk": "fm / (float)(fn / fk)",
    "workload": "(float)((float)(fm * fn) * fb) / 20.0f",
}

_FORMULA = """\
// Each candidate's index, whether it runs here, its tile, and the weights of its estimated time.
const struct {{
    int index, runs;
    long long rows, columns;
    double call, tile, work, output, row_edge, column_edge;
}} costs[] = {{
{rows}
}};
int cheapest = {otherwise};
double least = 1e300;
for (int i = 0; i < {number}; i++) {{
    const double down = (double)((m + costs[i].rows - 1) / costs[i].rows);
    const double across = (double)((n + costs[i].columns - 1) / costs[i].columns);
    const double tiles = {b} * down * across;
    const double cost = costs[i].call + costs[i].tile * tiles + costs[i].work * (tiles * (double)k)
        + costs[i].output * ({b} * (double)m * (double)n)
        + (m % costs[i].rows ? costs[i].row_edge * ({b} * across) : 0)
        + (n % costs[i].columns ? costs[i].column_edge * ({b} * down) : 0);
    if (costs[i].runs && cost < least) {{
        cheapest = costs[i].index;
        least = cost;
    }}
}}"""


def render_c(entries: Sequence[Entry], name: str) -> str:
    index = numbering(entries, (label for entry in entries for label in entry.answers))
    if not index:
        raise MlgoError("no header was written: `valid` allows no candidate that is known to work")
    data = [f"// An index is a candidate's {_meaning_of_index(entries)}."]
    data += _array(f"static const char *const {name}_labels", {i: _label(c) for c, i in index.items()}, '""')
    arrays = [f"{name}_labels"]
    if types := struct_fields(entries):
        data += "", *_configs(name, types, index)
        arrays.append(f"{name}_configs")
    names = function_names(entries, name)
    functions = [
        line for pair in zip(entries, names, strict=True) for line in _function(*pair, index, arrays)
    ]
    lines = [f"// {line}".rstrip() for line in heading(entries, c_string)]
    lines += "", f"#ifndef MLGO_{name}_H", f"#define MLGO_{name}_H", ""
    lines += [_TEN, ""] if any(line.startswith("    MLGO_10(") for line in data) else []
    return "\n".join((*lines, *data, *c_helpers("".join(functions)), *functions, "", "#endif", ""))


def function_names(entries: Sequence[Entry], name: str) -> list[str]:
    suffixes = identifiers([entry.dtype for entry in entries], taken=["labels", "config", "configs"])
    return [f"{name}_{suffixes[entry.dtype]}" if len(entries) > 1 else name for entry in entries]


def struct_fields(entries: Sequence[Entry]) -> dict[str, str]:
    """The C type of each field of the dict candidates. All count, so that another tuning keeps the struct."""
    values: dict[str, list[object]] = {}
    for label in dict.fromkeys(label for entry in entries for label in entry.conditions):
        for path, value in _fields(label).items():
            values.setdefault(path, []).append(value)
    return {path: _type_of(values[path]) for path in sorted(values)}


def _meaning_of_index(entries: Sequence[Entry]) -> str:
    if any(entry.rules for entry in entries):
        return "place in `candidates`. Those that cannot be chosen are left empty"
    return "place in this list, which another export may change"


def _array(declaration: str, items: Mapping[int, str], empty: str) -> Iterator[str]:
    """An array with `empty` between its items. C++ has no initialisers by index."""
    yield f"{declaration}[] = {{"
    filled = 0
    for place, item in items.items():
        for power, digit in enumerate(reversed(str(place - filled))):
            if int(digit):
                yield "    " + " ".join([f"{'MLGO_10(' * power}{empty}{')' * power},"] * int(digit))
        yield f"    {item},  // {place}"
        filled = place + 1
    yield "};"


def _label(label: str) -> str:
    """A candidate that was listed as a string is that string. Other data stays its label."""
    return _text(candidate if isinstance(candidate := listed(label), str) else label)


def _text(text: str) -> str:
    if len(text.encode(errors="surrogatepass")) > _MOST_BYTES:
        raise MlgoError(
            f"the label {text[:40]!r}... is longer than the {_MOST_BYTES:,} bytes of a string in C99: "
            "shorten it, or export Python"
        )
    return c_string(text)


def _configs(name: str, types: Mapping[str, str], index: Mapping[str, int]) -> Iterator[str]:
    def row(fields: Mapping[str, object]) -> str:
        return f"{{{', '.join(_value(fields.get(path), kind) for path, kind in types.items())}}}"

    members = identifiers(list(types))
    yield f"struct {name}_config {{"
    for path, kind in types.items():
        member = members[path] if members[path][:1].isalpha() else f"field_{members[path]}"
        while RESERVED_IN_C.fullmatch(member) or (member != members[path] and member in members.values()):
            member = f"{member}_" if not re.match("(?i)mlgo_", member) else f"field_{member}"
        yield f"    {kind}{member};"
    yield "};"
    rows = {place: row(_fields(label)) for label, place in index.items()}
    yield from _array(f"static const struct {name}_config {name}_configs", rows, row({}))


def _fields(label: str) -> dict[str, object]:
    """A dict's plain values. Those inside a list or another dict are named by their path, as `tile_0` is."""

    def flattened(path: str, value: object) -> Iterator[tuple[str, object]]:
        if isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from flattened(f"{path}_{key}" if path else str(key), item)
        else:
            yield path, value

    candidate, fields = listed(label), {}
    for path, value in flattened("", candidate) if isinstance(candidate, dict) else ():
        while path in fields:
            path += "_"
        fields[path] = value
    return fields


def _type_of(values: Sequence[object]) -> str:
    if any(isinstance(x, str) or (isinstance(x, int) and abs(x) >= 2**63) for x in values):
        return _TEXT
    if any(isinstance(x, float) for x in values):
        return "double "
    return "long long " if any(isinstance(x, int) and abs(x) >= 2**31 for x in values) else "int "


def _value(value: object, kind: str) -> str:
    """None, or a field that this candidate lacks, is zero or empty."""
    if kind == _TEXT:
        return _text("" if value is None else str(value))
    assert isinstance(value, int | float | None)
    return repr(float(value or 0) if kind == "double " else int(value or 0))


def _function(entry: Entry, name: str, index: Mapping[str, int], arrays: Sequence[str]) -> Iterator[str]:
    keys = entry.keys
    subject = "b products of an m x k and a k x n matrix" if keys == GEMM else "a problem"
    may_refuse = entry.may_fall_back and all(option.condition != ALWAYS for option in entry.fallbacks)
    parameters = (_TYPES[kind] + c_name(key) for key, kind in zip(keys.names, keys.kinds, strict=True))
    yield ""
    yield f"// The index of the candidate for {subject} of {c_string(entry.dtype)}."
    if may_refuse:
        yield "// It is -1 where no candidate is known to be valid."
    yield f"static inline int {name}({', '.join(parameters)})"
    yield "{"
    yield f"    {', '.join(f'(void){unused}' for unused in (*map(c_name, keys.names), *arrays))};"
    yield from (f"    {line}" for line in (*_preamble(entry, index), *_tree(entry, index)))
    yield "}"


def _preamble(entry: Entry, index: Mapping[str, int]) -> Iterator[str]:
    """The values that the tree's lines name."""
    asked = {node.feature for node in nodes(entry.tree) if isinstance(node, Branch)}
    if entry.keys == GEMM and (ratios := [name for name in _GEMM_RATIOS if name in asked]):
        used = [size for size in "mnkb" if any(f"f{size}" in _GEMM_RATIOS[name] for name in ratios)]
        yield f"const float {', '.join(f'f{size} = {size} ? (float){size} : 1' for size in used)};"
        yield from (f"const float {name} = {_GEMM_RATIOS[name]};" for name in ratios)
    rankings = {leaf.value for leaf in leaves(entry.tree)}
    options = {option for ranking in rankings for option in entry.options(ranking)}
    for number, condition in sorted((index[c], condition) for c, condition in options if condition != ALWAYS):
        yield f"const int runs_{number} = {c_expression(condition)};"
    if entry.may_fall_back:
        steps = [(c_expression(condition), index[label]) for label, condition in entry.fallbacks]
        yield f"const int otherwise = {_first_of(steps, '-1')};"
    if entry.familiar != ALWAYS:
        yield f"if ({c_expression(negation(entry.familiar))}) {{  // training never saw that"
        yield from ("    return otherwise;", "}")
    if tuple(entry.formula) in rankings and (offered := entry.options(tuple(entry.formula))):
        rows = (
            f"    {{{index[c]}, {_runs(index[c], x)}, {listed_cost(entry.formula[c])}}}," for c, x in offered
        )
        yield from _FORMULA.format(
            rows="\n".join(rows),
            number=len(offered),
            otherwise="otherwise" if entry.may_fall_back else -1,
            b="(double)b" if "b" in entry.keys.sizes else "1.0",
        ).splitlines()


def _tree(entry: Entry, index: Mapping[str, int]) -> Iterator[str]:
    for line in tree_lines(entry):
        indent = "    " * line.depth
        if isinstance(line, Answer):
            for problem, label in line.pins.items():
                test = c_expression(all_of(equality(*key) for key in problem.values.items()))
                yield f"{indent}if ({test}) {{ return {index[label]}; }}  // measured"
            yield f"{indent}return {_answer(entry, line.ranking, index)};"
            if line.depth:
                yield "    " * (line.depth - 1) + "}"
        else:
            yield f"{indent}if ({_test(line, entry)}) {{"


def _answer(entry: Entry, ranking: Ranking, index: Mapping[str, int]) -> str:
    options = entry.options(ranking)
    if options and is_shortlist(ranking, entry.formula):
        return "cheapest"
    return _first_of([(_runs(index[c], condition), index[c]) for c, condition in options], "otherwise")


def _runs(number: int, condition: str) -> str:
    return "1" if condition == ALWAYS else f"runs_{number}"


def _first_of(steps: Sequence[tuple[str, int]], otherwise: str) -> str:
    """The number of the first step whose test passes."""
    if steps and steps[-1][0] == "1":
        steps, otherwise = steps[:-1], str(steps[-1][1])
    return "".join(f"{test} ? {number} : " for test, number in steps) + otherwise


def _test(question: Question, entry: Entry) -> str:
    if test := exact_test(question, entry.keys):
        return c_expression(test)
    feature = question.branch.feature
    value = feature if entry.keys == GEMM else f"(float)({c_expression(feature)})"
    return f"{value} {'>' if question.is_opposite else '<='} {spell(question.branch.threshold)}f"
