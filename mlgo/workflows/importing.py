"""Timings made elsewhere, into a store: ACL's benchmark files, timing tables and other stores."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from mlgo.acl.advice import unnamed
from mlgo.acl.files import SUFFIXES, BenchmarkRun, read_runs
from mlgo.files import Kind, kind_of_file, require_outputs
from mlgo.gemm.problem import Problem
from mlgo.store.records import Cell, Failure, Setup, Timing
from mlgo.store.store import Store, merge
from mlgo.tables.timings import read_timings, table_defaults, table_setup
from mlgo.trees.dotmlgo import require_ip


@dataclass(slots=True)
class Imported:
    added: int = 0  # cells that the store did not have
    setups: dict[int, Setup] = field(default_factory=dict)  # those of the paths, by id in the store
    remarks: list[str] = field(default_factory=list)


def import_paths(paths: Sequence[Path], store_path: Path, *, ip: str | None = None) -> Imported:
    """Add all of `paths` or, if one is unusable, nothing. A cell that the store has is kept as it is."""
    if ip is not None:
        require_ip(ip)
    require_outputs((store_path, Kind.STORE))
    imported = Imported()
    runs: list[BenchmarkRun] = []
    cells: dict[Setup, list[Cell]] = {}
    with ExitStack() as stack:
        stores = []
        for path in {path.resolve(): path for path in paths}.values():
            if path.is_dir() or path.suffix.lower() in SUFFIXES:
                found, remarks = read_runs(path)
                runs += found
            elif kind_of_file(str(path)) is Kind.STORE:
                stores.append(stack.enter_context(Store(path)))
                remarks = [f"{path} names its own devices, so --ip does not apply to it"] if ip else []
            else:
                rows, remarks = read_timings(path)
                cells[table_setup(path, ip, rows)] = rows
            imported.remarks += remarks
        cells |= _pooled(runs, ip)
        setups = {*cells, *(setup for other in stores for setup in other.setups().values())}
        store = stack.enter_context(Store(store_path, write=True))
        with store.database.transaction(write=True):
            for other in stores:
                if not other.database.path.samefile(store_path):
                    imported.added += merge(store, other)
            for setup, timed in cells.items():
                imported.added += store.add(
                    store.register(setup, table_defaults(timed)), timed, replace=False
                )
        imported.setups = {number: setup for number, setup in store.setups().items() if setup in setups}
    return imported


def _pooled(runs: Sequence[BenchmarkRun], ip: str | None) -> dict[Setup, list[Cell]]:
    """Arm advises running each benchmark several times. The files name no device, so `ip` stands for it."""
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
        cells[Setup("acl", version, "acl", unnamed(ip), driver, ip or "")].append(
            Cell(problem, candidate, result)
        )
    return cells
