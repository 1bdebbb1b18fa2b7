"""One self-contained page. The templates escape every value, so names and labels stay text."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

import mlgo
from mlgo import text
from mlgo.acl.advice import export_warnings
from mlgo.errors import MlgoError
from mlgo.files import Kind, StrPath, write_file
from mlgo.gemm.config import ACL_DEFAULT, FIELDS, Strategy, from_leaf
from mlgo.gemm.expression import ALWAYS
from mlgo.gemm.features import features
from mlgo.gemm.keys import GEMM, MAX_DIMENSION
from mlgo.gemm.problem import Problem
from mlgo.options import MODEL, WORK_GROUPS
from mlgo.outputs import DotMlgoFile, Output, for_acl, output_at
from mlgo.report import plots
from mlgo.report.failures import Failures, failures_of, grave_failures
from mlgo.report.install import Instructions, Step, default_output, stored_flags
from mlgo.report.lookup import lookup_data
from mlgo.report.verdict import (
    KEEP,
    Statement,
    Terms,
    baseline_title,
    not_raced,
    state,
    terms_of,
    worth_installing,
)
from mlgo.shapes.suites import RANDOM
from mlgo.store.records import Chosen, Table, Usage
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from mlgo.store.verdicts import CLEAR_LOSS, RacedProblem, Verdict
from mlgo.text import count
from mlgo.trees.entry import Entry
from mlgo.trees.forest import CONFIG_KINDS, STRATEGY_KIND, deferring_leaves
from mlgo.trees.formula import is_shortlist
from mlgo.trees.scores import Score, score
from mlgo.trees.tree import Leaf, OutlineLine, Tree, answer, assemble, leaves, nodes, outline

_MOST_LINES = 200  # of a tree
_STALE = "The stored timings promised more than the race found, so they are stale."

_TEMPLATES = Environment(
    loader=PackageLoader("mlgo.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(slots=True)
class Answer:
    labels: Sequence[str]  # a ranking, or a .mlgo file's one answer
    problems: int = 0  # that reach it


@dataclass(frozen=True, slots=True)
class Listing:
    lines: list[OutlineLine[Answer]]
    leaves: int
    omitted: int  # leaves beyond the last line


class _ScoreRow(NamedTuple):
    name: str
    score: Score
    candidate: str | None = None


@dataclass(frozen=True, slots=True)
class _NetworkSection:
    """What the page shows of one network in one data type."""

    title: str
    verdict: Verdict | None
    statement: Statement
    next_step: Step | None  # where there is no gain
    layers: list[RacedProblem]

    @property
    def tone(self) -> str:
        if self.verdict and self.verdict.autotune:
            return "faster" if self.verdict.passes else "slower"
        return self.verdict.race.outcome if self.verdict else ""


@dataclass(frozen=True, slots=True)
class _TypeSection:
    """What the page shows of one data type."""

    entry: Entry
    networks: list[_NetworkSection]
    verdict: Verdict | None  # the one that tried new shapes, if any did
    scores: list[_ScoreRow]
    is_stale: bool  # a race contradicts the stored timings
    cells: int  # less those that were declined
    failures: list[Failures]
    declined: list[Failures]
    territories: list[plots.Territory]
    marks: dict[str | None, plots.Mark]
    maps: dict[plots.Plane, str]
    tree: Listing
    written: dict[str, Listing]
    lookup: dict[str, Any]


def write_report(
    path: StrPath,
    store: Store,
    setup: int,
    entries: Sequence[Entry],
    *,
    model: StrPath = MODEL,
    output: Output | None = None,
    tuned_with: Sequence[str] | None = None,
) -> list[str]:
    """Write the page, and return its verdict as plain sentences. That is the latest race of these trees.

    `model` and `output` are the files that the instructions name, which need not exist yet. `tuned_with` is
    the flags that named the bench, if `tune` is writing the output along with the page.
    """
    setups = store.setups()
    origin = setups[setup]
    output = output or output_at(default_output([replace(entry, setup=origin) for entry in entries]))
    instructions = Instructions(
        store=store.path,
        model=Path(model),
        output=output,
        is_written=tuned_with is not None or output.path.exists(),
        entries=list(entries),
        setup=origin,
        setup_id=setup if len(setups) > 1 else None,
        bench_flags=tuned_with or stored_flags(origin),
    )
    terms, is_picker = terms_of(origin), not isinstance(output, DotMlgoFile)
    if is_picker and not origin.kernel:
        terms = replace(terms, file="the picker", layer="shape")
    parts, remarks = list[_TypeSection](), list[str]()
    for number, own in _by_setup(entries, store, setup).items():
        table, races = store.table(number), store.verdicts(number)
        found = _matching(own, store, number, table)
        parts += (_part(x, store, number, table, _verdicts_on(x, races), terms, instructions) for x in found)
        remarks += _notices(own, found, table, store.choices(number))
    matched, networks = [part.entry for part in parts], [x for part in parts for x in part.networks]
    if any(layer.names for network in networks for layer in network.layers):
        terms = replace(terms, layer="layer")
    elif not origin.kernel:
        terms = replace(terms, layer="shape")
    raced = [network.verdict for network in networks if network.verdict]
    keep = KEEP if raced and not worth_installing(raced) else None
    work_groups = WORK_GROUPS if any(verdict.programs for verdict in raced) else None
    steps = instructions.install(matched[0], networks[0].layers[0].problem, work_groups)
    page = _TEMPLATES.get_template("page.html").render(
        parts=parts,
        networks=networks,
        keep=keep,
        steps=steps if raced else [instructions.race(), *steps],
        notices=remarks,
        cautions=_cautions(matched, origin, table.cautions),
        setup=origin,
        setup_id=setup,
        store=store.path.name,
        noise=table.noise,
        terms=terms,
        is_picker=is_picker,
        for_predictor=not (is_picker or for_acl(matched)),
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
    entry: Entry,
    store: Store,
    setup: int,
    table: Table,
    verdicts: Sequence[Verdict],
    terms: Terms,
    instructions: Instructions,
) -> _TypeSection:
    times = {problem: row for problem, row in table.times.items() if problem.dtype == entry.dtype}
    failures = failures_of(entry, store, setup, times, terms)
    declined = [x for x in failures if x.is_declined]
    networks = [_network(entry, verdict, table, terms, instructions) for verdict in verdicts] or [
        _NetworkSection(
            entry.title, None, not_raced(entry.title, instructions.verify), None, _layers(entry, None, table)
        )
    ]
    first = networks[0].statement
    cautions = *first.cautions, *grave_failures(entry, failures, terms)
    networks[0] = replace(networks[0], statement=replace(first, cautions=cautions))
    territories = plots.territories(times, (layer.candidate for x in networks for layer in x.layers))
    return _TypeSection(
        entry,
        networks,
        max(verdicts, key=lambda verdict: verdict.unseen is not None, default=None),
        scores=list(_scores(entry, verdicts, table, terms)),
        is_stale=any(_contradicts(verdict, table) for verdict in verdicts),
        cells=sum(map(len, times.values())) - sum(len(x.problems) for x in declined),
        failures=[x for x in failures if not x.is_declined],
        declined=declined,
        territories=territories,
        marks={territory.label: territory.mark for territory in territories},
        maps={
            plane: plots.winner_map(territories, plane) for plane in plots.planes(list(times)) if territories
        },
        tree=_listing(entry.tree, entry.problems),
        written=_as_written(entry),
        lookup=lookup_data(entry),
    )


def _network(
    entry: Entry, verdict: Verdict, table: Table, terms: Terms, instructions: Instructions
) -> _NetworkSection:
    statement = state(verdict, instructions.setup, terms)
    if _contradicts(verdict, table):
        statement = replace(statement, cautions=(*statement.cautions, _STALE))
    next_step = statement.remedy and instructions.tune(statement.remedy, verdict, entry)
    title = f"{verdict.network}, {entry.dtype}"
    return _NetworkSection(title, verdict, statement, next_step, _layers(entry, verdict, table))


def _contradicts(verdict: Verdict, table: Table) -> bool:
    """Whether a race shows that the timings which chose and scored the trees no longer hold."""
    if not (gain := verdict.race.gain) or verdict.autotune:
        return False
    before = after = 0.0
    for raced in verdict.race.problems:
        if not (row := table.times.get(raced.problem)):  # so the race was of other shapes than were stored
            return False
        if raced.gain and row.get(raced.baseline, inf) + row.get(raced.candidate, inf) < inf:
            before += raced.count * row[raced.baseline]
            after += raced.count * row[raced.candidate]
    if before <= after:
        return False
    # Whole layers have other kernels too, so they always gain less than their GEMMs.
    falls_short = not verdict.layers and (gain.high or gain.ratio) < CLEAR_LOSS * before / after
    return falls_short or gain.outcome == "slower"


def _scores(entry: Entry, verdicts: Sequence[Verdict], table: Table, terms: Terms) -> Iterator[_ScoreRow]:
    """The best single candidate is the one that raced, so that the verdict and these scores name the same."""
    scores = entry.scores
    for which, own in ("unseen", scores.unseen), ("measured", scores.measured):
        if own:
            yield _ScoreRow(f"Trees, {which} {terms.shape}s", own)
    singles = defaultdict(list)
    for verdict in verdicts:
        stand_in = verdict.race.problems[0].baseline if verdict.baseline_is_single else None
        if single := verdict.race.single or stand_in:
            singles[single].append(verdict.network)
    if scores.single and not singles:
        yield _ScoreRow("Best single", scores.single.score, scores.single.candidate)
    known = set(entry.candidates)
    times = {p: {c: t for c, t in table.times.get(p, {}).items() if c in known} for p in entry.problems}
    for single, networks in singles.items():
        if own := score(times, dict.fromkeys(times, single)):
            where = f" for {text.first_few(networks, 2)}" if len(singles) > 1 else ""
            yield _ScoreRow(f"Best single{where}", own, single)
    if scores.default:
        yield _ScoreRow("Default", scores.default.score, scores.default.candidate)


def _cautions(entries: Sequence[Entry], setup: Setup, of_bench: Sequence[str]) -> list[str]:
    """The page's warnings. A model trained on a dump has lost its setup, so the store's stands in."""
    placed = [replace(entry, setup=setup, ip=entry.ip or setup.ip) for entry in entries]
    lines = (line for e in placed for line in (*e.warnings, *(export_warnings(e) if e.ip else ())))
    return list(dict.fromkeys((*of_bench, *lines)))


_TEMPLATES.globals.update(version=mlgo.__version__, fields=FIELDS, other=plots.OTHER, tie=plots.TIE)
_TEMPLATES.globals.update(gemm=GEMM, always=ALWAYS, largest=MAX_DIMENSION, baseline_title=baseline_title)
_TEMPLATES.globals.update(no_score=text.NO_SCORE, failure_counts=text.FAILURE_COUNTS)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
_TEMPLATES.tests.update(shortlist=is_shortlist)
_TEMPLATES.filters.update(
    counted=text.count,
    duration=text.duration,
    figure=text.figure,
    label=text.label,
    percent=text.percent,
    ratio=text.ratio,
    shape=text.shape,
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
    # A shape that was drawn at random is known by its sizes.
    rows = [replace(row, names=()) if row.names == RANDOM.names else row for row in rows]
    return sorted(rows, key=lambda row: (-row.count * (row.file_us or 0), -row.count * row.problem.work))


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
    counted = assemble(
        Leaf(Answer(label(n.value))) if isinstance(n, Leaf) else (n.feature, n.op, n.threshold)
        for n in nodes(tree)
    )
    for reached in filter(None, (answer(counted, features(problem)) for problem in problems)):
        reached.problems += 1
    lines, total = list(islice(outline(counted), _MOST_LINES)), len(leaves(tree))
    return Listing(lines, total, total - sum(bool(line.leaf) for line in lines))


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
