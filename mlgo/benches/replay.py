"""A recorded table as a bench, so that a way of collecting can be judged without a device."""

import math
import time
from collections import defaultdict
from collections.abc import Generator, Sequence

from mlgo.acl.obeys import obeyed
from mlgo.files import StrPath
from mlgo.gemm.config import from_label
from mlgo.gemm.problem import Problem
from mlgo.tables.timings import read_timings, table_setup
from mlgo.timings.bench import Level, Request
from mlgo.timings.records import Cell, Failure, Timing
from mlgo.timings.setup import Setup


class Replay:
    """Reveals only the cells that it is asked for. Every level holds all of the table's candidates."""

    def __init__(self, setup: Setup, cells: Sequence[Cell]) -> None:
        self.setup = setup
        # Plain numbers, since a farm sends the table to each worker and objects are slow to pack.
        self._rows: dict[Problem, dict[str, tuple[float, tuple[float, ...]] | Failure]] = defaultdict(dict)
        self._labels: dict[str, set[str]] = defaultdict(set)
        for cell in cells:
            result = cell.result
            plain = result if isinstance(result, Failure) else (result.time_us, result.samples_us)
            self._rows[cell.problem][cell.candidate] = plain
            self._labels[cell.problem.dtype].add(cell.candidate)

    @property
    def problems(self) -> list[Problem]:
        return sorted(self._rows)

    def candidates(self, dtype: str, level: Level) -> Sequence[str]:
        return sorted(self._labels[dtype])  # the order of a table's rows might give its winners away

    def default(self, dtype: str) -> None:
        return None

    def refusal(self, problem: Problem) -> str | None:
        return None if problem in self._rows else "the table has no time for it"

    def form(self, problem: Problem, candidate: str) -> str | None:
        return candidate if candidate in self._rows[problem] else None

    def overhead(self, problem: Problem, candidate: str) -> float:
        return 0.0

    def measure(self, requests: Sequence[Request], deadline: float = math.inf) -> Generator[Cell, None, None]:
        for request in requests:
            if time.monotonic() > deadline:
                return
            plain = self._rows[request.problem][request.candidate]
            yield Cell(
                request.problem, request.candidate, plain if isinstance(plain, Failure) else Timing(*plain)
            )

    def close(self) -> None:
        pass


def open_replay(
    path: StrPath, *, ip: str | None = None, reader: str | None = None, images: bool = True
) -> tuple[Replay, list[str]]:
    """The bench, and remarks on the table's rows."""
    cells, remarks = read_timings(path)

    def wanted(cell: Cell) -> bool:
        if (config := from_label(cell.candidate)) is None:
            return True
        return (images or not config.export_cl_image) and (
            reader != "acl" or obeyed(config, cell.problem.dtype)
        )

    return Replay(table_setup(path, ip), list(filter(wanted, cells))), remarks
