"""`mlgo tune`: reads the incumbent, has each device tuned, and writes the files that have changed."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mlgo.acl.files import add_work_groups
from mlgo.benches.base import Bench
from mlgo.collect.progress import SILENT, Listener
from mlgo.errors import MlgoError
from mlgo.files import Kind, StrPath, locked, require_outputs, together
from mlgo.options import CODE, HEURISTICS, PICKS, CollectOptions
from mlgo.outputs import Output, output_at, warnings_of
from mlgo.report.page import write_report
from mlgo.shapes.suites import SUITES
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from mlgo.store.verdicts import Verdict
from mlgo.store.workload import problems_of
from mlgo.trees.entry import Entry, in_order
from mlgo.trees.model import write_model
from mlgo.workflows.challenge import with_decision
from mlgo.workflows.incumbent import read_incumbent
from mlgo.workflows.tuning import SetupResult, train_and_race


@dataclass(frozen=True, slots=True)
class Tuned:
    output: Output
    entries: list[Entry]  # as the model has them
    results: list[SetupResult]
    written: list[Path]  # of the file, ACL's table and the model, those that have changed
    is_new: bool  # there was no incumbent

    @property
    def is_unchanged(self) -> bool:
        return self.output.path not in self.written

    @property
    def work_groups(self) -> Path | None:
        """ACL's table, if real layers were raced."""
        return self.output.work_groups if any(result.work_groups for result in self.results) else None

    @property
    def verdicts(self) -> list[tuple[Setup, Verdict]]:
        return verdicts_of(self.results)


def tune(
    options: CollectOptions,
    path: Path | None = None,
    listener: Listener = SILENT,
    *,
    name: str | None = None,
    fresh: bool = False,
    bench: Bench | None = None,
) -> Tuned:
    """Add to the file at `path`, or with `fresh` replace it, and write its model and report.

    A .mlgo file also gets its card and, where real layers are raced, ACL's work-group table. `name` is that
    of the function in code.
    """
    output = checked_output(
        options, path or (PICKS if options.triton else CODE if options.bench else HEURISTICS), name
    )
    _require_files(output, options)
    with locked(output.path):
        earlier = _entries_now(output, fresh=fresh)
    _require_files(output, options)  # again, since the model may have been found under its other name
    results = train_and_race(options, output, [] if fresh else earlier, listener, fresh=fresh, bench=bench)

    with locked(output.path), together(), Store(options.store, write=True) as store:
        # Another run may have written meanwhile. Even `fresh` drops only what was there at the start.
        before = [entry for entry in _entries_now(output, fresh=fresh) if not (fresh and entry in earlier)]
        entries, written = _with_results(before, earlier, results, store), []
        if fresh or _as_exported(output, entries) != _as_exported(output, before) or output.is_renamed:
            export(output, entries, results, listener)
            written.append(output.path)
        if export_work_groups(output, results) and output.work_groups:
            written.append(output.work_groups)
        if entries != before:
            write_model(output.model, entries)
            written.append(output.model)
        summary = results[0].summary
        raced = [
            e if e.kernel else replace(e, setup=summary.setup)
            for e in entries
            if e.ip in (summary.setup.ip, "")
        ]
        flags = _bench_flags(options)
        write_report(
            output.report, store, summary.setup_id, raced, model=output.model, output=output, tuned_with=flags
        )
    return Tuned(output, entries, results, written, is_new=not before)


def verdicts_of(results: Sequence[SetupResult]) -> list[tuple[Setup, Verdict]]:
    """Of two verdicts on the same network, as from two processes of a Triton program, the later."""
    pairs = ((result.summary.setup, verdict) for result in results for verdict in result.verdicts)
    return list(
        {(setup, verdict.network, verdict.dtype): (setup, verdict) for setup, verdict in pairs}.values()
    )


def checked_output(options: CollectOptions, path: Path, name: str | None) -> Output:
    """The output at `path`. Raises if the flags alone show that it cannot hold the trees."""
    output = output_at(path, name)
    remedy = "give the output another name. Even --fresh replaces only mlgo's own files"
    require_outputs(*output.files, inputs=_inputs(options), remedy=remedy)
    if options.bench:
        output.require_any_candidate(options.bench.name)
    if options.triton and (path.suffix != ".py" or not path.stem.isidentifier() or name):
        raise MlgoError(
            f"Triton's picks are a module with the function `install`: give no --name, and -o such as {PICKS}"
        )
    return output


def export(
    output: Output, entries: Sequence[Entry], results: Sequence[SetupResult], listener: Listener
) -> None:
    """Write the trees, with the warnings for the devices of `results`. Code takes the first device."""
    if len(held := output.share_of(entries)) < len(entries):
        listener.warn(
            f"code is for one device, so {output.path} has only the trees of {held[0].setup}. "
            "The model has them all: `mlgo export` chooses with --ip"
        )
    ips = {result.summary.setup.ip for result in results}
    for warning in warnings_of([entry for entry in output.write(held) if entry.ip in ips]):
        listener.warn(warning)


def export_work_groups(output: Output, results: Sequence[SetupResult]) -> bool:
    """Give ACL's table the sizes with which real layers were raced, and say whether that changed it."""
    sizes = {kernel: size for result in results for kernel, size in result.work_groups.items()}
    afresh = any(result.is_upgrade for result in results)
    return bool(sizes and output.work_groups and add_work_groups(output.work_groups, sizes, afresh=afresh))


def _require_files(output: Output, options: CollectOptions) -> None:
    beside = (output.model, Kind.MODEL), (output.report, Kind.PAGE)
    require_outputs(*beside, remedy="give -o another name, which gets its own model and report")
    require_outputs((options.store, Kind.STORE), *beside, *output.files, inputs=_inputs(options))


def _entries_now(output: Output, *, fresh: bool) -> list[Entry]:
    """The incumbent's entries. Only a fresh start may go past one that cannot be read."""
    with suppress(MlgoError) if fresh else nullcontext():
        return read_incumbent(output)
    return []


def _with_results(
    entries: list[Entry], earlier: Sequence[Entry], results: Sequence[SetupResult], store: Store
) -> list[Entry]:
    """A file's entries with this run's. Where two runs' trees are joined, the store learns of that too."""
    for result in results:
        for decision in result.decisions:
            entries, entry = with_decision(entries, earlier, decision)
            if entry is not decision.entry:
                problems = (*decision.choices, *problems_of(entry.networks))
                store.set_choices(
                    result.summary.setup_id, entry.dtype, entry.choices(problems), entry.networks
                )
    return in_order(entries)


def _as_exported(output: Output, entries: Sequence[Entry]) -> list[Entry]:
    return [replace(entry, networks=()) for entry in output.share_of(entries)]


def _bench_flags(options: CollectOptions) -> list[str]:
    """For the page's commands. A Triton program's is left out, since it may hold a secret."""
    if options.triton:
        return []
    names = "device", "replay", "bench", "acl", "ssh", "adb", "scheduler", "ip"
    given = {f"--{name}": getattr(options, name) for name in names} | {"--for": options.reader}
    flags = [word for flag, value in given.items() if value for word in (flag, str(value))]
    return flags + ["--no-images"] * options.no_images


def _inputs(options: CollectOptions) -> list[StrPath]:
    return [path for path in (*options.sources, options.replay, options.bench) if path and path not in SUITES]
