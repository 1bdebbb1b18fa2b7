"""One self-contained page. The templates escape every value, so names and labels stay text."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jinja2 import Environment, PackageLoader, StrictUndefined

import mlgo
from mlgo import wording
from mlgo.acl.advice import how_to_load
from mlgo.acl.cautions import export_warnings
from mlgo.files import StrPath, write_file
from mlgo.gemm.config import FIELDS
from mlgo.heuristics.model import Entry
from mlgo.report import plots, trees, winners
from mlgo.report.matching import matching, notices
from mlgo.report.survey import Survey, survey
from mlgo.report.verdict import Verdict, judge
from mlgo.timings.setup import Setup
from mlgo.timings.store import Store


@dataclass(frozen=True, slots=True)
class _Part:
    """What the page shows of one data type."""

    entry: Entry
    survey: Survey
    verdict: Verdict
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
    heuristics: StrPath = "heuristics.mlgo",
) -> list[str]:
    """Write the page, and return its verdict as plain sentences.

    `heuristics` is what the instructions call the file, which need not exist yet.
    """
    table, origin = store.table(setup), store.setups()[setup]
    matched = matching(entries, store, setup, table)
    parts = [_part(survey(store, setup, table, entry), origin) for entry in matched]
    remarks = list(notices(entries, matched, table))
    slowdowns = [slowdown for _, slowdown in store.drift(setup)]
    page = _TEMPLATES.get_template("page.html").render(
        parts=parts,
        notices=remarks,
        cautions=_cautions(matched, origin),
        setup=origin,
        setup_id=setup,
        store=store.database.path.name,
        slowdowns=slowdowns,
        drift=plots.drift_plot(slowdowns) if len(slowdowns) > 1 else None,
        heuristics=os.fspath(heuristics),
        acl_may_read=any(entry.acl_may_read for entry in matched),
        how_to_load=how_to_load(heuristics),
    )
    write_file(path, page.encode(errors="backslashreplace"))  # a name may hold half a surrogate pair
    return [*(sentence for part in parts for sentence in part.verdict.sentences), *remarks]


def _part(survey: Survey, setup: Setup) -> _Part:
    entry = survey.entry
    territories = winners.territories(survey.times, (row.chosen.label for row in survey.rows))
    return _Part(
        entry,
        survey,
        judge(survey, setup),
        territories,
        marks={territory.label: territory.mark for territory in territories},
        maps={plane: plots.winner_map(territories, plane) for plane in plots.PLANES if territories},
        tree=trees.listing(entry.tree, entry.problems),
        written=trees.as_written(entry),
    )


def _cautions(entries: Sequence[Entry], setup: Setup) -> list[str]:
    """A model trained on a dump has forgotten whose kernels were timed, but the store has not."""
    placed = [replace(entry, setup=setup, ip=entry.ip or setup.ip) for entry in entries]
    lines = (line for e in placed for line in (*e.warnings, *(export_warnings(e) if e.ip else ())))
    return list(dict.fromkeys(lines))


_TEMPLATES = Environment(
    loader=PackageLoader("mlgo.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(version=mlgo.__version__, fields=FIELDS, other=winners.OTHER, tie=winners.TIE)
_TEMPLATES.filters.update(
    counted=wording.count,
    duration=wording.duration,
    figure=wording.figure,
    percent=wording.percent,
    ratio=wording.ratio,
    shape=wording.shape,
    quote=shlex.quote,
    literal=repr,
)
