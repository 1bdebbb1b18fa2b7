"""`tune` after its collection: train, export and report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlgo.acl.cautions import export_with_warnings
from mlgo.errors import MlgoError
from mlgo.files import require_writable
from mlgo.heuristics.card import card_path
from mlgo.heuristics.dotmlgo.writer import require_ip
from mlgo.heuristics.model import Entry, write_model
from mlgo.timings.store import Store
from mlgo.workflows.collect import Job


@dataclass(frozen=True, slots=True)
class Pipeline:
    """Making one checks what could fail at the end, so that no measuring is wasted."""

    job: Job
    model: Path
    heuristics: Path
    report: Path

    def __post_init__(self) -> None:
        paths = self.job.store, self.model, self.heuristics, Path(card_path(self.heuristics)), self.report
        for path in paths:
            require_writable(path)
        inputs = {Path(source).resolve() for source in (*self.job.sources, self.job.replay) if source}
        if len({path.resolve() for path in paths} - inputs) < len(paths):
            raise MlgoError(f"{', '.join(map(str, paths))} must be five different files, and none an input")
        if self.job.ip:
            require_ip(self.job.ip)
        elif self.job.replay:
            raise MlgoError("a timing table names no device: say which GPU it is for, as in --ip g710")

    def finish(self, setups: Sequence[int]) -> tuple[list[Entry], list[str]]:
        """The entries as exported, and the report's verdict. A farm has a setup for each model of GPU."""
        from mlgo.learn.training import train
        from mlgo.report.page import write_report

        job, entries = self.job, dict[tuple[str, str], Entry]()
        with Store(job.store) as store:
            for setup in setups:
                for entry in train(store.table(setup), reader=job.reader, images=job.images, seed=job.seed):
                    entries.setdefault((entry.ip, entry.dtype), entry)  # one GPU may come with two drivers
            write_model(self.model, entries.values())
            exported = export_with_warnings(self.heuristics, list(entries.values()))
            verdict = write_report(
                self.report, store, setups[0], [*entries.values()], heuristics=self.heuristics
            )
        return exported, verdict
