"""One self-contained page. The templates escape every value, so names and labels stay text."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from jinja2 import Environment, PackageLoader, StrictUndefined

import mlgo
from mlgo import wording
from mlgo.acl.advice import export_warnings, how_to_load
from mlgo.files import StrPath, write_file
from mlgo.gemm.config import FIELDS
from mlgo.heuristics.entry import Entry
from mlgo.heuristics.export import is_code
from mlgo.options import CODE, HEURISTICS, MODEL, STORE, WORK_GROUPS
from mlgo.report import evidence, plots, trees, winners
from mlgo.report.matching import matching, notices
from mlgo.report.usage import how_to_call, snippet
from mlgo.report.verdict import KEEP, Statement, interval, not_raced, state, verify_command, worth_installing
from mlgo.timings.records import Cell, Fault, Table
from mlgo.timings.setup import Setup
from mlgo.timings.store import Store
from mlgo.timings.verdicts import RacedProblem, Verdict, verdicts


@dataclass(frozen=True, slots=True)
class _TypeSection:
    """What the page shows of one data type."""

    entry: Entry
    verdict: Verdict | None
    statement: Statement
    layers: list[RacedProblem]
    cells: int
    failures: Mapping[Fault, Sequence[Cell]]
    territories: list[winners.Territory]
    marks: dict[str | None, winners.Mark]
    maps: dict[str, str]
    tree: trees.Listing
    written: dict[str, trees.Listing]


def write_report(
    path: StrPath,
    store: Store,
    setup: int,
    entries: Sequence[Entry],
    *,
    model: StrPath = MODEL,
    heuristics: StrPath | None = None,
    name: str | None = None,
) -> list[str]:
    """Write the page, and return its verdict as plain sentences. That is the latest race of these trees.

    `model` and `heuristics` are what the instructions call the files, which need not exist yet. `name` is
    that of the function, if the trees are exported as code.
    """
    table, origin = store.table_with_noise(setup), store.setups()[setup]
    matched = matching(entries, store, setup, table)
    flags = ["--store", str(store.database.path)] if store.database.path.resolve() != STORE.resolve() else []
    command, races = verify_command(os.fspath(model), origin, flags), verdicts(store, setup)
    parts = [
        _part(entry, store, setup, table, evidence.verdict_on(entry, races), command) for entry in matched
    ]
    raced = [part.verdict for part in parts if part.verdict]
    keep = KEEP if raced and not worth_installing(raced) else None
    remarks = list(notices(entries, matched, table))
    fits_dotmlgo = not origin.is_bench_file and all(entry.forest for entry in matched)
    heuristics = heuristics or (HEURISTICS if fits_dotmlgo else CODE)
    slowdowns = [slowdown for _, slowdown in store.drift(setup)]
    page = _TEMPLATES.get_template("page.html").render(
        parts=parts,
        keep=keep,
        verify=None if raced else command,
        notices=remarks,
        cautions=_cautions(matched, origin, table.cautions),
        setup=origin,
        setup_id=setup,
        store=store.database.path.name,
        noise=table.noise,
        slowdowns=slowdowns,
        drift=plots.drift_plot(slowdowns) if len(slowdowns) > 1 else None,
        model=os.fspath(model),
        heuristics=os.fspath(heuristics),
        name=name,
        how_to_call=how_to_call(heuristics, matched, name=name) if is_code(heuristics) else None,
        acl_may_read=any(entry.acl_may_read for entry in matched),
        how_to_load=how_to_load(
            heuristics, WORK_GROUPS if any(verdict.programs for verdict in raced) else None
        ),
        snippet=partial(snippet, os.fspath(heuristics), matched[0].ip, origin, parts[0].layers[0].problem),
    )
    write_file(path, page.encode(errors="backslashreplace"))  # a name may hold half a surrogate pair
    sentences = [sentence for part in parts for sentence in part.statement.sentences]
    return [*sentences, *filter(None, [keep]), *remarks]


def load_templates() -> None:
    """Compile them ahead of the first page, which takes longer than filling them."""
    for name in _TEMPLATES.list_templates(["html"]):
        _TEMPLATES.get_template(name)


def _part(
    entry: Entry, store: Store, setup: int, table: Table, verdict: Verdict | None, command: str
) -> _TypeSection:
    times = {problem: row for problem, row in table.times.items() if problem.dtype == entry.dtype}
    layers = evidence.layers(entry, verdict, table)
    territories = winners.territories(times, (layer.candidate for layer in layers))
    return _TypeSection(
        entry,
        verdict,
        state(verdict, store.setups()[setup]) if verdict else not_raced(entry.dtype, command),
        layers,
        cells=sum(map(len, times.values())),
        failures=evidence.failures(store, setup, times),
        territories=territories,
        marks={territory.label: territory.mark for territory in territories},
        maps={plane: plots.winner_map(territories, plane) for plane in plots.PLANES if territories},
        tree=trees.listing(entry.tree, entry.problems),
        written=trees.as_written(entry),
    )


def _cautions(entries: Sequence[Entry], setup: Setup, of_bench: Sequence[str]) -> list[str]:
    """A model trained on a dump has forgotten whose kernels were timed, but the store has not."""
    placed = [replace(entry, setup=setup, ip=entry.ip or setup.ip) for entry in entries]
    lines = (line for e in placed for line in (*e.warnings, *(export_warnings(e) if e.ip else ())))
    return list(dict.fromkeys((*of_bench, *lines)))


_TEMPLATES = Environment(
    loader=PackageLoader("mlgo.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(version=mlgo.__version__, fields=FIELDS, other=winners.OTHER, tie=winners.TIE)
_TEMPLATES.globals.update(no_score=wording.NO_SCORE, failure_counts=wording.FAILURE_COUNTS)
_TEMPLATES.filters.update(
    counted=wording.count,
    duration=wording.duration,
    figure=wording.figure,
    interval=interval,
    label=wording.label,
    percent=wording.percent,
    ratio=wording.ratio,
    shape=wording.shape,
    quote=shlex.quote,
)
