"""One self-contained page."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from mlgo.files import StrPath, write_file
from mlgo.heuristics.model import Entry
from mlgo.report.matching import matching, notices
from mlgo.report.survey import survey
from mlgo.report.verdict import judge
from mlgo.timings.store import Store


def write_report(
    path: StrPath,
    store: Store,
    setup: int,
    entries: Sequence[Entry],
    *,
    heuristics: StrPath = "heuristics.mlgo",
) -> list[str]:
    """Write the page, and return its verdict as plain sentences."""
    table, measured_on = store.table(setup), store.setups()[setup]
    matched = matching(entries, store, setup, table)
    verdicts = [judge(survey(store, setup, table, entry), measured_on) for entry in matched]
    sentences = [*(s for verdict in verdicts for s in verdict.sentences), *notices(entries, matched, table)]
    templates = Environment(loader=PackageLoader("mlgo.report"), autoescape=True, undefined=StrictUndefined)
    write_file(path, templates.get_template("page.html").render(sentences=sentences))
    return sentences
