"""The commands that bring timings in and out of a store: `import` and `dump`."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mlgo.acl.files import SUFFIXES, BenchmarkRun, read_runs
from mlgo.collect.progress import SILENT, Listener
from mlgo.errors import MlgoError
from mlgo.files import Kind, kind_of_file, require_outputs
from mlgo.gemm.problem import Problem
from mlgo.store.records import Cell, Failure, Timing
from mlgo.store.setup import ACL_BENCHMARKS, Setup
from mlgo.store.store import Store
from mlgo.tables.reader import write_content
from mlgo.tables.timings import format_timings, read_timings, table_defaults, table_setup
from mlgo.tables.triton import cache_files, read_cache
from mlgo.trees.dotmlgo import require_ip


@dataclass(slots=True)
class Imported:
    added: int = 0  # cells that the store did not have
    setups: dict[int, Setup] = field(default_factory=dict)  # those of the paths, by id in the store
    remarks: list[str] = field(default_factory=list)


class Dump(NamedTuple):
    table: str
    cells: int
    setup: Setup


def import_paths(
    paths: Sequence[Path],
    store_path: Path,
    *,
    ip: str | None = None,
    keys: Sequence[str] = (),
    candidate: Sequence[str] = (),
) -> Imported:
    """Add all of `paths` or, if one is unusable, nothing. What the store has is kept as it is."""
    if ip is not None:
        require_ip(ip)
    require_outputs((store_path, Kind.STORE))
    imported = Imported()
    runs: list[BenchmarkRun] = []
    cells: dict[Setup, list[Cell]] = {}
    with ExitStack() as stack:
        stores, triton_files = [], []
        for path in {path.resolve(): path for path in paths}.values():
            if of_triton := cache_files(path):
                triton_files += of_triton
                continue
            if path.is_dir() or path.suffix.lower() in SUFFIXES:
                found, remarks = read_runs(path)
                runs += found
            elif kind_of_file(str(path)) is Kind.STORE:
                stores.append(stack.enter_context(Store(path)))
                remarks = [f"{path} names its own devices, so --ip does not apply to it"] if ip else []
            else:
                rows, remarks = read_timings(path, keys, candidate)
                cells[table_setup(path, ip, rows)] = rows
            imported.remarks += remarks
        cells |= _pooled(runs, ip)
        if triton_files:
            of_kernels, remarks = read_cache(triton_files, keys, ip or "")
            cells |= of_kernels
            imported.remarks += remarks
        setups = {*cells, *(setup for other in stores for setup in other.setups().values())}
        store = stack.enter_context(Store(store_path, write=True))
        with store.together(write=True):
            known = store.cell_count()
            for other in stores:
                if not other.path.samefile(store_path):
                    store.merge(other)
            for setup, timed in cells.items():
                store.add(store.register(setup, table_defaults(timed)), timed, replace=False)
            imported.added = store.cell_count() - known
        imported.setups = {number: setup for number, setup in store.setups().items() if setup in setups}
    return imported


def dump(store: Path, setup: str | None, output: Path | None, listener: Listener = SILENT) -> Dump:
    """The cells of one setup as a timing table, which is also written to `output` if that is given."""
    if output:
        require_outputs((output, Kind.TIMINGS))
    with Store(store) as opened:
        chosen = choose_setup(opened, setup, listener)
        cells, described = list(opened.cells(chosen)), opened.setups()[chosen]
    if not cells:
        raise MlgoError(f"setup {chosen} of {store} has no cells: run `mlgo collect` or `mlgo import` first")
    table = format_timings(cells)
    if output:
        write_content(output, Kind.TIMINGS, table)
    return Dump(table, len(cells), described)


def choose_setup(store: Store, wanted: str | None, listener: Listener) -> int:
    """The id of the setup that `wanted` names. Of several, that is the one last collected."""
    setups, path = store.setups(), store.path
    if not setups:
        raise MlgoError(f"{path} is empty: run `mlgo collect` or `mlgo import` first")
    fitting = setups if wanted is None else _named(setups, wanted.strip().casefold())
    if not fitting:
        raise MlgoError(f"--setup {wanted}: {path} has only these setups:\n{_listing(setups)}")
    if wanted is not None and len({setup.device for setup in fitting.values()}) > 1:
        raise MlgoError(
            f"--setup {wanted} fits several devices in {path}: give a number.\n{_listing(fitting)}"
        )
    chosen = list(fitting)[-1]
    if len(fitting) > 1:
        listener.say(
            f"{path} holds several setups; using {chosen}, the last collected (--setup chooses):\n"
            + _listing(fitting)
        )
    return chosen


def _named(setups: dict[int, Setup], word: str) -> dict[int, Setup]:
    """The setups that have `word` as their number, or else their kernel or ip, or in their device's name."""
    by_number = {number: setup for number, setup in setups.items() if word == str(number)}
    if by_number or re.fullmatch(r"\d{1,2}", word):  # a slip in a number must not match a name, as 4090 does
        return by_number
    if by_kernel := {number: setup for number, setup in setups.items() if word == setup.function.casefold()}:
        return by_kernel
    by_ip = {number: setup for number, setup in setups.items() if word == setup.ip.casefold()}
    return by_ip or {number: setup for number, setup in setups.items() if word in setup.device.casefold()}


def _listing(setups: dict[int, Setup]) -> str:
    return "\n".join(f"  {number}: {setup}" for number, setup in sorted(setups.items()))


def _pooled(runs: Sequence[BenchmarkRun], ip: str | None) -> dict[Setup, list[Cell]]:
    """A cell from all the runs of each benchmark. The files name no device, so `ip` stands for it."""
    repeats: dict[tuple[str, str, Problem, str], list[Timing | Failure]] = defaultdict(list)
    for run in runs:
        repeats[run.version, run.driver, run.problem, str(run.config)].append(run.result)
    cells = defaultdict(list)
    for (version, driver, problem, candidate), results in repeats.items():
        timings = [result for result in results if isinstance(result, Timing)]
        samples = tuple(sample for timing in timings for sample in timing.samples_us)
        result = (
            Timing(round(statistics.median(samples), 4), samples, timings[0].pack_us)
            if timings
            else results[0]
        )
        cells[Setup(ACL_BENCHMARKS, version, "acl", f"unnamed {ip or 'GPU'}", driver, ip or "")].append(
            Cell(problem, candidate, result)
        )
    return cells
