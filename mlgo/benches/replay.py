"""A recorded table as a bench, so that a way of collecting can be judged without a device."""

import math
import time
from collections import defaultdict
from collections.abc import Generator, Sequence
from functools import cache

from mlgo.acl.rules import obeyed
from mlgo.benches.base import Bench, Cells, Description, Inspection, Offer, Request
from mlgo.files import StrPath
from mlgo.gemm.config import ACL_DEFAULT, LEVELS, Candidate
from mlgo.gemm.problem import Problem, keys_of
from mlgo.options import BenchOptions
from mlgo.store.records import Cell, Failure, Fault, Timing
from mlgo.store.setup import Setup
from mlgo.tables.timings import read_timings, table_defaults, table_setup

_NO_TIME = "the table has no time for it"


class Replay(Bench):
    """A bench that reveals only the cells that it is asked for. Every level holds all the candidates."""

    def __init__(self, setup: Setup, cells: Sequence[Cell], remarks: Sequence[str] = ()) -> None:
        # Plain numbers, since a farm sends the table to each worker and objects are slow to pack.
        self._rows: dict[Problem, dict[str, tuple[float, tuple[float, ...]] | Failure]] = defaultdict(dict)
        labels: dict[str, set[str]] = defaultdict(set)
        for cell in cells:
            result = cell.result
            plain = result if isinstance(result, Failure) else (result.time_us, result.samples_us)
            self._rows[cell.problem][cell.candidate] = plain
            labels[cell.problem.dtype].add(cell.candidate)
        self._description = Description(
            setup, remarks, keys=keys_of(self._rows).names, recorded=sorted(self._rows), ranked=False
        )
        defaults = table_defaults(cells)
        # Sorted, since the order of a table's rows might give its winners away.
        self._offers = {
            dtype: Offer(
                ACL_DEFAULT if dtype in defaults else None,
                dict.fromkeys(LEVELS, sorted(map(Candidate, some))),
            )
            for dtype, some in labels.items()
        }

    def describe(self) -> Description:
        return self._description

    def inspect(self, cells: Cells) -> dict[Problem, Inspection]:
        return {problem: self._inspect(problem, candidates) for problem, candidates in cells.items()}

    def measure(self, requests: Sequence[Request], deadline: float = math.inf) -> Generator[Cell, None, None]:
        for request in requests:
            if time.monotonic() > deadline:
                return
            plain = self._rows[request.problem].get(request.candidate) or Failure(Fault.INVALID, _NO_TIME)
            yield request.answered(plain if isinstance(plain, Failure) else Timing(*plain))

    def _inspect(self, problem: Problem, candidates: Sequence[Candidate]) -> Inspection:
        if problem not in self._rows:
            return Inspection(_NO_TIME)
        offer, row = self._offers[problem.dtype], self._rows[problem]
        return Inspection(None, offer, offer.default, {c: c for c in candidates if c in row})


def open_replay(path: StrPath, options: BenchOptions) -> Replay:
    """The table, less the configs that `--for` and `--no-images` rule out."""
    cells, remarks = read_timings(path)
    reader = options.reader or ("acl" if table_defaults(cells) else "mlgo")

    @cache
    def allowed(label: str, dtype: str) -> bool:
        if (config := Candidate(label).config) is None:
            return label != ACL_DEFAULT or reader == "acl"
        if config.export_cl_image and options.no_images:
            return False
        return reader != "acl" or obeyed(config, dtype)

    kept = [cell for cell in cells if allowed(cell.candidate, cell.problem.dtype)]
    return Replay(table_setup(path, options.ip, kept), kept, remarks)
