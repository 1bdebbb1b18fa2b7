"""What is known of some problems of one data type, as arrays of (problems, candidates)."""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from mlgo.benches.base import Bench
from mlgo.gemm.config import Candidate
from mlgo.gemm.problem import Problem
from mlgo.store.records import Cell, Timing, Usage
from mlgo.store.standings import Heats, Noise, Standings, standings_of, usual_noise

CellIndex = tuple[int, int]  # a cell's row and column
Field = tuple[int, list[int]]  # a row, and the columns that are to meet in a heat


class Grid:
    """The cells of some problems. Rows go from the least work to the most, and columns by promise."""

    def __init__(
        self,
        bench: Bench,
        usage: Mapping[Problem, Usage],
        candidates: Sequence[Candidate],
        *,
        is_network: bool = False,
        incumbents: Mapping[Problem, Candidate] = {},
    ) -> None:
        """The goal for a network is its total time. For any other problems, it is to learn of them all.

        `incumbents` are the choices of the file that the user has.
        """
        self.bench, self.description, self.is_network = bench, bench.describe(), is_network
        self.problems = sorted(usage, key=lambda problem: (problem.work, problem))
        self.counts = np.array([usage[problem].count for problem in self.problems], dtype=float)
        inspected = bench.inspect(dict.fromkeys(self.problems, candidates[:1])).values()
        baselines, leads = [x.baseline for x in inspected], [x.leads for x in inspected]
        self.baselines = dict(zip(self.problems, baselines, strict=True))
        self.default = next(iter(inspected)).offer.default
        offered = self.default, *baselines, *candidates, *chain(*leads), *map(incumbents.get, self.problems)
        self.candidates = list(dict.fromkeys(filter(None, offered)))
        self.rows = {problem: row for row, problem in enumerate(self.problems)}
        self.columns: dict[str, int] = {label: column for column, label in enumerate(self.candidates)}
        self.leads = [[self.columns[lead] for lead in of_row] for of_row in leads]  # columns, by row
        self.incumbents = {
            row: self.columns[incumbents[p]] for p, row in self.rows.items() if p in incumbents
        }
        shape = len(self.problems), len(self.candidates)
        self.times = np.full(shape, np.nan)  # infinite for a failure
        self.absent = np.zeros(shape, dtype=bool)  # the bench has no such cell
        self.retry = np.zeros(shape, dtype=bool)  # a failure to be measured again
        self.stalled = np.zeros(shape, dtype=bool)  # in an earlier run
        self.postponed = np.zeros(shape, dtype=bool)  # until all else is done, since its candidate has hung
        self.is_baseline = np.zeros(shape, dtype=bool)
        for row, baseline in enumerate(baselines):
            if baseline:
                self.is_baseline[row, self.columns[baseline]] = True
        self.standings = [Standings({}, {})] * len(self.problems)  # by row
        self.changes = 0  # counts up whenever anything is learnt
        self._twins: dict[int, list[list[int]]] = {}
        self._heats: list[dict[str, dict[int, float]]] = [{} for _ in self.problems]
        self._stale: set[int] = set()  # the rows that have results which their standings lack

    @property
    def unmeasured(self) -> NDArray[np.bool_]:
        return np.where(self.absent, False, np.isnan(self.times))

    @property
    def missing(self) -> NDArray[np.bool_]:
        """The unmeasured cells that may be asked for now."""
        return self.unmeasured & ~self.postponed

    @property
    def best(self) -> NDArray[np.float64]:
        """Each row's least time; infinite if it has none."""
        return np.fmin.reduce(self.times, axis=1, initial=math.inf)  # type: ignore[no-any-return]

    @property
    def quickest(self) -> Cell | None:
        """The cell with the least time, if any has one."""
        if (time_us := (best := self.best).min()) == math.inf:
            return None
        row = int(best.argmin())
        return Cell(self.problems[row], self.candidates[np.nanargmin(self.times[row])], Timing(time_us))

    @property
    def noise(self) -> Noise:
        return usual_noise(self.standings)

    @property
    def unfinished_rows(self) -> list[int]:
        """The rows with a baseline still to time, which a run that ended by itself would not leave."""
        return np.flatnonzero((self.missing & self.is_baseline).any(axis=1)).tolist()

    @property
    def winners(self) -> list[Candidate]:
        """The candidates that are fastest in some row."""
        wins = np.isfinite(self.times) & (self.times == self.best[:, None])
        return [self.candidates[column] for column in np.unique(wins.argmax(axis=1)[wins.any(axis=1)])]

    def wants(self, row: int, column: int) -> bool:
        return math.isnan(self.times[row, column]) or bool(self.retry[row, column])

    def load(self, heats: Mapping[Problem, Heats]) -> None:
        self.changes += 1
        with self.updating():
            for problem, known in heats.items():
                self._heats[self.rows[problem]] = {label: dict(own) for label, own in known.items()}
                self._stale.add(self.rows[problem])
        if self.description.is_users or not self.description.on_device:  # so many cells do not exist
            self._inspect(np.flatnonzero(~np.isfinite(self.times).all(axis=1)).tolist())
            self.times[self.absent] = np.nan  # the store has those that were ruled out as failures

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Bring the standings and the times up to date with the results that the block enters."""
        yield
        while self._stale:
            row = self._stale.pop()
            self.standings[row] = standings = standings_of(self._heats[row])
            self.times[row] = [standings.times.get(label, math.nan) for label in self.candidates]
            self.times[row, self.absent[row]] = np.nan

    def runners(self, row: int) -> list[Candidate]:
        """The candidates that have a time in a row, and may be timed again."""
        return [self.candidates[c] for c in np.flatnonzero(np.isfinite(self.times[row]) & ~self.absent[row])]

    def anchor(self, row: int, first_timed: Collection[CellIndex]) -> list[int]:
        """The column that joins each heat of a row: its baseline or, failing that, its fastest, if any.

        The baseline must have run, or be among the cells that are `first_timed` now.
        """
        times = np.nan_to_num(self.times[row], nan=np.inf, posinf=np.inf)
        for column in np.flatnonzero(self.is_baseline[row]).tolist():
            if times[column] < np.inf or (row, column) in first_timed:
                return [column]
        return [int(times.argmin())] if times.min() < np.inf else []

    def postpone(self, hung: Collection[str]) -> None:
        """Put off the cells of `hung` candidates, but for a baseline that has worked more often than not."""
        trusted = np.isfinite(self.times).sum(axis=0) > np.isinf(self.times).sum(axis=0)
        suspect = np.array([label in hung for label in self.candidates])
        self.postponed = np.isnan(self.times) & suspect & ~(self.is_baseline & trusted)

    def twins(self, row: int) -> list[list[int]]:
        """The columns that share each column's form. Forms take work, so a row waits until it is needed."""
        if row not in self._twins:
            self._inspect(self.rows.values() if self.description.remote else [row])
        return self._twins[row]

    def distinct(self, row: int, columns: Iterable[int]) -> Iterable[int]:
        """The first of `columns` in each form."""
        twins, taken = self.twins(row), set()
        for column in columns:
            if twins[column] and twins[column][0] not in taken:
                taken.add(twins[column][0])
                yield column

    def enter(self, cell: Cell) -> list[Cell]:
        """Note a result, and return it under the name of each candidate that it stands for."""
        self.changes += 1
        self._stale.add(row := self.rows[cell.problem])
        twins = []
        for column in self.twins(row)[self.columns[cell.candidate]]:
            own = self._heats[row].get(label := self.candidates[column], {})
            self._heats[row][label] = {heat: time for heat, time in own.items() if time < math.inf}
            self._heats[row][label][cell.heat] = self.times[row, column] = cell.time_us
            self.retry[row, column] = self.stalled[row, column] = False
            twins.append(Cell(cell.problem, label, cell.result, heat=cell.heat))
        return twins

    def _inspect(self, rows: Iterable[int]) -> None:
        if not (new := [self.problems[row] for row in rows if row not in self._twins]):
            return
        for problem, inspection in self.bench.inspect(dict.fromkeys(new, self.candidates)).items():
            row, forms = self.rows[problem], list(map(inspection.forms.get, self.candidates))
            groups: dict[Hashable, list[int]] = {None: []}
            for column, form in enumerate(forms):
                if form is not None:
                    groups.setdefault(form, []).append(column)
            self._twins[row] = [groups[form] for form in forms]
            self.absent[row] = [form is None for form in forms]
            self.retry[row] &= ~self.absent[row]
            self.changes += None in forms
