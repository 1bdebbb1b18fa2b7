"""One self-contained page. The templates escape every value, so names and labels stay text."""

import math
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

import mlgo
from mlgo import text
from mlgo.acl.advice import export_warnings, how_to_load
from mlgo.errors import MlgoError
from mlgo.files import Kind, StrPath, write_file
from mlgo.gemm.config import ACL_DEFAULT, FIELDS, Strategy, from_leaf
from mlgo.gemm.expression import ALWAYS
from mlgo.gemm.features import features
from mlgo.gemm.ip import device_ip
from mlgo.gemm.keys import GEMM
from mlgo.gemm.problem import Problem
from mlgo.options import CODE, HEURISTICS, MODEL, PICKS, STORE, WORK_GROUPS
from mlgo.outputs import Output, for_acl, output_at
from mlgo.report import plots
from mlgo.report.verdict import (
    KEEP,
    Statement,
    interval,
    not_raced,
    state,
    terms_of,
    verify_command,
    worth_installing,
)
from mlgo.store.records import Cell, Chosen, Failure, Fault, Table, Usage
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from mlgo.store.verdicts import RacedProblem, Verdict
from mlgo.text import count
from mlgo.trees.entry import Entry
from mlgo.trees.forest import CONFIG_KINDS, STRATEGY_KIND, deferring_leaves
from mlgo.trees.formula import is_shortlist
from mlgo.trees.scores import Times
from mlgo.trees.tree import Leaf, Tree, answer, assemble, leaves, nodes, outline

_MOST_LINES = 200  # of a tree
_NUMPY_TYPES = {"f32": "float32", "f16": "float16", "qasymm8": "uint8"}


_TEMPLATES = Environment(
    loader=PackageLoader("mlgo.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True, slots=True)
class Line:
    depth: int
    keyword: str  # if, elif or else; empty for a tree of one leaf
    condition: str
    leaf: Sequence[str]  # a ranking, or a .mlgo file's one answer; empty where a further test follows
    problems: int


@dataclass(frozen=True, slots=True)
class Listing:
    lines: list[Line]
    leaves: int
    omitted: int  # leaves beyond the last line


@dataclass(frozen=True, slots=True)
class _NetworkSection:
    """What the page shows of one network in one data type."""

    verdict: Verdict | None
    statement: Statement
    layers: list[RacedProblem]


@dataclass(frozen=True, slots=True)
class _TypeSection:
    """What the page shows of one data type."""

    entry: Entry
    networks: list[_NetworkSection]
    verdict: Verdict | None  # the one that tried new shapes, if any did
    cells: int
    failures: Mapping[Fault, Sequence[Cell]]
    territories: list[plots.Territory]
    marks: dict[str | None, plots.Mark]
    maps: dict[plots.Plane, str]
    tree: Listing
    written: dict[str, Listing]


def write_report(
    path: StrPath,
    store: Store,
    setup: int,
    entries: Sequence[Entry],
    *,
    model: StrPath = MODEL,
    output: Output | None = None,
) -> list[str]:
    """Write the page, and return its verdict as plain sentences. That is the latest race of these trees.

    `model` and `output` are the files that the instructions name, which need not exist yet.
    """
    origin, parts, remarks = store.setups()[setup], [], list[str]()
    flags = ["--store", str(store.path)] if store.path.resolve() != STORE.resolve() else []
    command, matched = verify_command(os.fspath(model), origin, flags), list[Entry]()
    for number, own in _by_setup(entries, store, setup).items():
        table, races = store.table(number), store.verdicts(number)
        matched += (found := _matching(own, store, number, table))
        parts += [_part(entry, store, number, table, _verdicts_on(entry, races), command) for entry in found]
        remarks += _notices(own, found, table, store.choices(number))
    networks = [network for part in parts for network in part.networks]
    raced = [network.verdict for network in networks if network.verdict]
    keep = KEEP if raced and not worth_installing(raced) else None
    is_file = origin.readers and all(entry.forest for entry in matched)
    output = output or output_at(HEURISTICS if is_file else PICKS if origin.kernel else CODE)
    page = _TEMPLATES.get_template("page.html").render(
        parts=parts,
        keep=keep,
        verify=None if raced else command,
        notices=remarks,
        cautions=_cautions(matched, origin, table.cautions),
        setup=origin,
        setup_id=setup,
        store=store.path.name,
        noise=table.noise,
        model=os.fspath(model),
        terms=terms_of(origin),
        output=output,
        how_to_call=output.call(matched),
        for_acl=for_acl(matched),
        how_to_load=how_to_load(
            output.path, WORK_GROUPS if any(verdict.programs for verdict in raced) else None
        ),
        snippet=partial(_snippet, str(output.path), matched[0].ip, origin, networks[0].layers[0].problem),
    )
    write_file(path, Kind.PAGE, page.encode(errors="backslashreplace"))  # a name may hold a lone surrogate
    sentences = [sentence for network in networks for sentence in network.statement.sentences]
    return [*sentences, *filter(None, [keep]), *remarks]


def load_templates() -> None:
    """Compile the templates ahead of the first page, which takes longer than filling them."""
    for name in _TEMPLATES.list_templates(["html"]):
        _TEMPLATES.get_template(name)


def _by_setup(entries: Sequence[Entry], store: Store, setup: int) -> dict[int, list[Entry]]:
    """The setups on the page, with their entries. Each of Triton's kernels on that GPU has one of its own."""
    origin, found = store.setups()[setup], defaultdict(list)
    for entry in entries if origin.kernel else ():
        if entry.setup and entry.setup.device == origin.device and (number := store.find(entry.setup)):
            found[number].append(entry)
    return found or {setup: list(entries)}


def _part(
    entry: Entry, store: Store, setup: int, table: Table, verdicts: Sequence[Verdict], command: str
) -> _TypeSection:
    times = {problem: row for problem, row in table.times.items() if problem.dtype == entry.dtype}
    networks = [
        _NetworkSection(verdict, state(verdict, store.setups()[setup]), _layers(entry, verdict, table))
        for verdict in verdicts
    ] or [_NetworkSection(None, not_raced(entry.dtype, command), _layers(entry, None, table))]
    territories = plots.territories(times, (layer.candidate for x in networks for layer in x.layers))
    return _TypeSection(
        entry,
        networks,
        max(verdicts, key=lambda verdict: verdict.unseen is not None, default=None),
        cells=sum(map(len, times.values())),
        failures=_failures(store, setup, times),
        territories=territories,
        marks={territory.label: territory.mark for territory in territories},
        maps={
            plane: plots.winner_map(territories, plane) for plane in plots.planes(list(times)) if territories
        },
        tree=_listing(entry.tree, entry.problems),
        written=_as_written(entry),
    )


def _cautions(entries: Sequence[Entry], setup: Setup, of_bench: Sequence[str]) -> list[str]:
    """The page's warnings. A model trained on a dump has lost its setup, so the store's stands in."""
    placed = [replace(entry, setup=setup, ip=entry.ip or setup.ip) for entry in entries]
    lines = (line for e in placed for line in (*e.warnings, *(export_warnings(e) if e.ip else ())))
    return list(dict.fromkeys((*of_bench, *lines)))


_TEMPLATES.globals.update(version=mlgo.__version__, fields=FIELDS, other=plots.OTHER, tie=plots.TIE)
_TEMPLATES.globals.update(gemm=GEMM, always=ALWAYS)
_TEMPLATES.globals.update(no_score=text.NO_SCORE, failure_counts=text.FAILURE_COUNTS)
_TEMPLATES.tests.update(shortlist=is_shortlist)
_TEMPLATES.filters.update(
    counted=text.count,
    duration=text.duration,
    figure=text.figure,
    interval=interval,
    label=text.label,
    percent=text.percent,
    ratio=text.ratio,
    shape=text.shape,
    quote=shlex.quote,
)


def _verdicts_on(entry: Entry, verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Of the verdicts on just the choices that `entry` makes: the first, and that on each of its networks."""
    found: dict[str, Verdict] = {}
    remembered = {network.name for network in entry.networks}
    for verdict in verdicts:
        raced = verdict.raced
        is_wanted = verdict.dtype == entry.dtype and (verdict.network in remembered or not found)
        if is_wanted and raced and all(entry.choose(x.problem) == x.candidate for x in raced):
            found.setdefault(verdict.network, verdict)
    return list(reversed(found.values()))


def _layers(entry: Entry, verdict: Verdict | None, table: Table) -> list[RacedProblem]:
    """The raced problems, the costliest first. With no race, the collected ones, by their work."""
    if verdict:
        rows = list(verdict.race.problems)
    else:
        asked = {problem: usage for problem, usage in table.usage.items() if problem.dtype == entry.dtype}
        rows = [
            RacedProblem(
                problem=p, count=use.count, names=use.names, baseline="", candidate=entry.choose(p) or ""
            )
            for p, use in (asked or dict.fromkeys(entry.problems, Usage())).items()
        ]
    return sorted(rows, key=lambda row: (-row.count * (row.file_us or 0), -row.count * row.problem.work))


def _failures(store: Store, setup: int, times: Times) -> Mapping[Fault, Sequence[Cell]]:
    found = defaultdict(list)
    with store.together():
        for cell in store.cells(
            setup, [problem for problem, row in times.items() if math.inf in row.values()]
        ):
            if isinstance(cell.result, Failure):
                found[cell.result.fault].append(cell)
    return found


def _matching(entries: Sequence[Entry], store: Store, setup: int, table: Table) -> list[Entry]:
    """The entries that `table`, the times of `setup`, can judge. It is an error if there is none."""
    path, setups = store.path, store.setups()
    ours = [entry for entry in entries if entry.setup in (None, setups[setup])]
    if not ours and (theirs := entries[0].setup):
        numbers = {other: number for number, other in setups.items()}
        remedy = f"give --setup {numbers[theirs]}" if theirs in numbers else "name its store with --store"
        raise MlgoError(
            f"the model was trained on {theirs}, but setup {setup} of {path} is {setups[setup]}. Timings "
            f"do not carry over: {remedy}, or run `mlgo train` again"
        )
    timed = {problem.dtype for problem in table.times}
    if not (found := [entry for entry in ours if entry.dtype in timed]):
        wanted = " or ".join(entry.dtype for entry in ours)
        raise MlgoError(
            f"the model has trees for {wanted}, but setup {setup} of {path} has no such timings: "
            "name the model's store with --store, or run `mlgo train` again"
        )
    return found


def _notices(
    entries: Sequence[Entry], matched: Sequence[Entry], table: Table, chosen: Mapping[Problem, Chosen]
) -> Iterator[str]:
    """Where the model and the store have parted ways."""
    judged = {entry.dtype for entry in matched}
    for dtype in sorted({problem.dtype for problem in table.times} - judged):
        yield f"The store has {dtype} timings, but the model has no trees from them: run `mlgo train` again."
    for dtype in sorted({entry.dtype for entry in entries} - judged):
        yield f"The model's {dtype} trees are left out, since this setup has no timings to judge them by."
    if any(entry.setup is None for entry in matched):
        yield "The model was trained on a table, which names no device; the times here are the store's."
    for entry in matched:
        # Where `tune` kept the incumbent, it has weighed every timing, and found nothing better.
        is_current = all(
            chosen.get(p) == Chosen(entry.choose(p) or "", True)
            for p in table.times
            if p.dtype == entry.dtype
        )
        if entry.setup and not is_current and (news := _unlearnt(entry, table)):
            yield f"The store has {news} that the model did not learn from: run `mlgo train` again."


def _unlearnt(entry: Entry, table: Table) -> str | None:
    rows = {problem: row for problem, row in table.times.items() if problem.dtype == entry.dtype}
    if entry.left_out:  # the model does not count the cells of candidates that it barred
        trained = set(entry.problems)
        noun, more = "problem", sum(p not in trained and entry.choose(p) in row for p, row in rows.items())
    else:
        noun, more = "cell", sum(map(len, rows.values())) - entry.scores.cells
    return count(more, f"{entry.dtype} {noun}") if more > 0 else None


def _listing(
    tree: Tree[Any], problems: Iterable[Problem] = (), label: Callable[[Any], Sequence[str]] = tuple
) -> Listing:
    """A tree as lines of if, elif and else. Each leaf comes with the number of `problems` that reach it."""
    labels = [label(leaf.value) for leaf in leaves(tree)]
    # Leaves are numbered, so that two with one label are counted apart.
    numbers = iter(range(len(labels)))
    numbered = assemble(
        Leaf(next(numbers)) if isinstance(n, Leaf) else (n.feature, n.op, n.threshold) for n in nodes(tree)
    )
    reached = Counter(answer(numbered, features(problem)) for problem in problems)
    lines = []
    for line in islice(outline(numbered), _MOST_LINES):
        leaf, through = (labels[line.leaf.value], reached[line.leaf.value]) if line.leaf else ((), 0)
        lines.append(Line(line.depth, line.keyword, line.condition, leaf, through))
    return Listing(lines, len(labels), len(labels) - sum(bool(line.leaf) for line in lines))


def _as_written(entry: Entry) -> dict[str, Listing]:
    """The trees of the .mlgo file, by the names that it gives them."""
    if not (entry.forest and entry.forest.strategy):
        return {}
    deferring = deferring_leaves(entry.dtype) if entry.forest.may_defer(entry.dtype) else None

    def strategy_label(strategy: Strategy) -> list[str]:
        return [ACL_DEFAULT if deferring and strategy is deferring.strategy else strategy]

    def config_label(strategy: Strategy, leaf: tuple[int, ...]) -> list[str]:
        defers = deferring and leaf == deferring.configs.get(strategy)
        return [ACL_DEFAULT if defers else str(from_leaf(strategy, leaf))]

    found = {STRATEGY_KIND: _listing(entry.forest.strategy, label=strategy_label)}
    for strategy, tree in entry.forest.configs.items():
        found[CONFIG_KINDS[strategy]] = _listing(tree, label=partial(config_label, strategy))
    return found


def _snippet(file: str, ip: str, setup: Setup, problem: Problem) -> str:
    """One call of `problem`, with its weights prepared beforehand, as every timing assumes."""
    m, n, k, b = problem.shape
    batch = (b,) if b > 1 else ()
    a, w = (f"np.ones({(*batch, *size)}, np.{_NUMPY_TYPES[problem.dtype]})" for size in ((m, k), (k, n)))
    if problem.dtype == "qasymm8":
        a, w = (f"mlgo.Quantized({values}, scale=1.0, zero_point=0)" for values in (a, w))
    named = f", ip={ip!r}" if ip and ip != device_ip(setup.device) else ""
    return f"""\
import mlgo
import numpy as np

a = {a}
w = {w}
with mlgo.Predictor({file!r}{named}) as predictor:
    weights = predictor.prepare(w)  # once: the times above do not count packing the weights
    c = predictor.matmul(a, weights)"""
