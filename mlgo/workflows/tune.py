"""`mlgo tune`: collect, train, export and report."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlgo.collect.summary import Summary
from mlgo.errors import MlgoError
from mlgo.files import require_writable
from mlgo.heuristics.card import card_path
from mlgo.heuristics.export import require_named
from mlgo.heuristics.model import Entry, write_model
from mlgo.options import HEURISTICS, MODEL, REPORT, CollectOptions
from mlgo.timings.bench import Bench
from mlgo.timings.store import Store
from mlgo.workflows.benches import on_each_bench
from mlgo.workflows.collect import collect_on, require_a_success, seconds_left
from mlgo.workflows.export import export_with_warnings
from mlgo.workflows.listener import SILENT, Listener
from mlgo.workflows.workload import named_workload


@dataclass(frozen=True, slots=True)
class Tuned:
    entries: list[Entry]  # as exported
    verdict: list[str]


def tune(options: CollectOptions, output: Path = HEURISTICS, listener: Listener = SILENT) -> Tuned:
    """Writes `output` with its card, and the model and the report in the working folder."""
    started = time.monotonic()
    _check_outputs(options, output)

    def work(bench: Bench) -> Summary:
        require_named(bench.setup.ip)
        workload = named_workload(options, bench, listener)
        return collect_on(bench, workload, options, seconds_left(options, started), listener)

    summaries = on_each_bench(options, work, listener)
    require_a_success(summaries, options)
    if not (setups := [summary.setup_id for summary in summaries if summary.timed]):
        raise MlgoError("no problem has a time, so there is nothing to train on")

    from mlgo.report.page import write_report  # matplotlib takes a second, so mistakes are told first

    with Store(options.store) as store:
        entries = _train(store, setups, options)
        write_model(MODEL, entries)
        exported = export_with_warnings(output, entries)
        return Tuned(exported, write_report(REPORT, store, setups[0], entries, heuristics=output))


def _check_outputs(options: CollectOptions, output: Path) -> None:
    """Find now what could fail at the end, so that no measuring is wasted."""
    paths = options.store, MODEL, output, Path(card_path(output)), REPORT
    for path in paths:
        require_writable(path)
    inputs = {Path(source).resolve() for source in (*options.sources, options.replay) if source}
    if len({path.resolve() for path in paths} - inputs) < len(paths):
        raise MlgoError(f"{', '.join(map(str, paths))} must be five different files, and none an input")


def _train(store: Store, setups: Sequence[int], options: CollectOptions) -> list[Entry]:
    """A farm has a setup for each model of GPU. If one comes with two drivers, the first has its say."""
    from mlgo.learn.training import train

    entries: dict[tuple[str, str], Entry] = {}
    for table in map(store.table, setups):
        for entry in train(table, reader=options.reader, images=not options.no_images, seed=options.seed):
            entries.setdefault((entry.ip, entry.dtype), entry)
    return list(entries.values())
