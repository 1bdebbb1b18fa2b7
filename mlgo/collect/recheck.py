"""Finds the candidates whose stored timings no longer reproduce, by timing each again on a few problems.

No analysis of the user's code could see a rebuilt library or a variable in the environment. A timing can.
As everywhere, only ratios within a heat count, since the device's own speed may have changed. A stored
timing may itself have been disturbed, so a change must also show on the problems next to it.
"""

import heapq
import math
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, pstdev

import numpy as np

from mlgo import interrupts
from mlgo.benches.base import SLOWEST, Bench, Request
from mlgo.collect.recorder import heat
from mlgo.errors import MlgoError
from mlgo.gemm.config import Candidate
from mlgo.gemm.problem import Problem
from mlgo.learn.completion import shape_distances
from mlgo.store.records import Cell, Failure, Fault, Table, Timing
from mlgo.store.standings import usual_noise
from mlgo.text import ratio

_PROBLEMS = 3  # for each candidate; and as many must show a change
_FULLEST_ROWS = 60  # among which those are chosen first, so that candidates meet
_PLACES = 8  # in a heat
_REPEATS, _WITNESSES = 4, 3  # further heats for a suspect, and the trusted candidates that join each
_LEAST_CHANGE, _ERRORS = 0.04, 2.5  # that counts: as a logarithm, and in standard deviations of the noise
_QUIET, _QUIET_ERRORS = 0.01, 8  # with less noise, fewer problems do, if their changes add up to so many
_MOST_PACE = math.log(2.5)  # no device's own speed moves further

_CellKey = tuple[Problem, str]


@dataclass(frozen=True, slots=True)
class Recheck:
    stale: dict[str, str]  # each candidate, with the evidence in words
    failures: list[Cell]  # of cells that had worked
    unchecked: set[str]  # since the time ran out


def recheck(bench: Bench, table: Table, failed: Sequence[Cell], deadline: float, seed: int) -> Recheck:
    """Check a table of one data type. `failed` are its cells that have only ever failed."""
    found = _Retiming(bench, table, deadline, seed).run()
    found.stale.update(_mended(bench, [x for x in failed if x.candidate not in found.stale], deadline))
    return found


class _Retiming:
    def __init__(self, bench: Bench, table: Table, deadline: float, seed: int) -> None:
        self._bench, self._times, self._deadline, self._draw = (
            bench,
            table.times,
            deadline,
            random.Random(seed),
        )
        self._noise = usual_noise(table.contested.values())
        self._tolerance = max(_LEAST_CHANGE, _ERRORS * self._noise.timing)
        ran = {
            p: [Candidate(c) for c, time in row.items() if time < math.inf] for p, row in table.times.items()
        }
        self._runnable = {p: list(map(str, x.forms)) for p, x in bench.inspect(ran).items() if x.forms}
        self._changes: dict[_CellKey, list[float]] = {}  # log(new ÷ stored) in each heat, less its pace
        self._failures: dict[_CellKey, Cell] = {}

    def run(self) -> Recheck:
        cells = self._first_cells()
        self._hold(cells)
        if self._failures and not self._changes:
            first = next(iter(self._failures.values()))
            raise MlgoError(
                "every candidate that ran before now fails, so the run stopped and the timings are kept. "
                f"The first was {first.candidate} on {first.problem}: {first.result}"
            )
        self._confirm()
        doubtful = {
            label: found for label, found in self._changed().items() if not self._is_shown(label, found)
        }
        self._hold([(p, label) for label, found in doubtful.items() for p in self._next_to(found, label)])
        self._confirm()

        stale = {c: _in_words(found) for c, found in self._changed().items() if self._is_shown(c, found)}
        stale |= {label: f"now fails on {problem}" for problem, label in self._failures}
        unchecked = {label for _, label in cells} - {label for _, label in (*self._changes, *self._failures)}
        return Recheck(stale, list(self._failures.values()), unchecked)

    def _first_cells(self) -> list[_CellKey]:
        """A few unlike problems for each candidate. The quickest come first."""
        rows = sorted(self._runnable, key=lambda problem: -len(self._runnable[problem]))
        most = max(map(len, self._runnable.values()), default=0)
        fullest = [problem for problem in rows[:_FULLEST_ROWS] if 2 * len(self._runnable[problem]) >= most]
        turns, cells = Counter[str](), []
        for problem in (*_far_apart(fullest), *rows[len(fullest) :]):
            due = [label for label in self._runnable[problem] if turns[label] < _PROBLEMS]
            turns.update(due)
            cells += [(problem, label) for label in due]
        return sorted(cells, key=lambda cell: min(self._times[cell[0]].values()))

    def _confirm(self) -> None:
        for _ in range(_REPEATS):
            self._hold(
                [cell for cell, own in self._changes.items() if len(own) <= _REPEATS and self._change(cell)]
            )

    def _hold(self, cells: Iterable[_CellKey]) -> None:
        """Time these cells in heats, with some candidates that are no suspects."""
        by_problem, requests = defaultdict(list), []
        for problem, label in cells:
            if (problem, label) not in self._failures:
                by_problem[problem].append(label)
        for problem, labels in by_problem.items():
            stored = self._times[problem]
            trusted = (
                c for c in self._runnable[problem] if c not in labels and not self._is_suspect(problem, c)
            )
            witnesses = heapq.nsmallest(_WITNESSES, trusted, key=stored.__getitem__)
            count = math.ceil(len(labels) / _PLACES)
            for field in (labels[start::count] + witnesses for start in range(count)):
                asked = [Request(problem, Candidate(c), slowest_s=SLOWEST * stored[c] / 1e6) for c in field]
                requests += heat(asked, self._draw)
        heats: dict[int, dict[_CellKey, float]] = defaultdict(dict)
        for cell in self._bench.measure(requests, self._deadline):
            interrupts.check()
            key = cell.problem, str(cell.candidate)
            if isinstance(cell.result, Timing):
                heats[cell.heat][key] = math.log(cell.time_us / self._times[cell.problem][cell.candidate])
            else:
                self._failures[key] = cell
        for changes in heats.values():
            pace = self._pace(
                [x for key, x in changes.items() if not self._change(key)] or [*changes.values()]
            )
            for key, change in changes.items():
                self._changes.setdefault(key, []).append(change - pace)

    def _pace(self, changes: Sequence[float]) -> float:
        """The change that most of a heat agree on. If no two do, it is no more than the device has shown."""

        def alike(change: float) -> list[float]:
            return [other for other in changes if abs(other - change) <= self._tolerance]

        plausible = [change for change in changes if abs(change) < _MOST_PACE] or [0]
        agreeing = alike(max(plausible, key=lambda change: (len(alike(change)), -abs(change))))
        if len(agreeing) > 1:
            return median(agreeing)
        most = _ERRORS * self._noise.pace
        return min(max(min(changes, key=abs), -most), most)

    def _is_suspect(self, problem: Problem, label: str) -> bool:
        return (problem, label) in self._failures or bool(self._change((problem, label)))

    def _change(self, cell: _CellKey) -> float:
        """The change that a cell shows in all its heats, or in all but one of many; otherwise zero."""
        changes = sorted(self._changes.get(cell, ()))
        inner = changes[1:-1] if len(changes) > _REPEATS else changes
        is_clear = inner and (min(inner) > self._tolerance or max(inner) < -self._tolerance)
        return median(inner) if is_clear else 0

    def _changed(self) -> dict[str, dict[Problem, float]]:
        changed: dict[str, dict[Problem, float]] = defaultdict(dict)
        for problem, label in self._changes:
            if change := self._change((problem, label)):
                changed[label][problem] = change
        return changed

    def _is_shown(self, label: str, changes: Mapping[Problem, float]) -> bool:
        alike = max(Counter(change > 0 for change in changes.values()).values())
        stored = sum(label in labels for labels in self._runnable.values())
        if alike >= min(_PROBLEMS, stored):
            return True
        # The store may have few repeats, which can agree by luck. So the fresh timings' scatter counts too.
        noise = max(self._noise.timing, median(pstdev(self._changes[p, label]) for p in changes))
        return self._noise.timing < _QUIET and abs(sum(changes.values())) > _QUIET_ERRORS * noise

    def _next_to(self, changes: Mapping[Problem, float], label: str) -> list[Problem]:
        """The problems not yet timed that are most like the one on which a candidate changed most."""
        origin = max(changes, key=lambda problem: abs(changes[problem]))

        def distance(problem: Problem) -> tuple[int, float]:
            pairs = zip(origin.shape, problem.shape, strict=True)
            return sum(type(a) is not int and a != b for a, b in pairs), abs(
                math.log(problem.work / origin.work)
            )

        untimed = (
            p for p, labels in self._runnable.items() if label in labels and (p, label) not in self._changes
        )
        return heapq.nsmallest(_PROBLEMS, untimed, key=distance)


def _in_words(changes: Mapping[Problem, float]) -> str:
    problem, change = max(changes.items(), key=lambda pair: abs(pair[1]))
    return f"is {ratio(math.exp(abs(change)))} {'slower' if change > 0 else 'faster'} on {problem}"


def _far_apart(problems: Collection[Problem]) -> list[Problem]:
    """The problems from the one of least work, each as far as can be from those before it."""
    if not (rows := sorted(problems, key=lambda problem: (problem.work, problem))):
        return []
    distances, gaps, order = shape_distances(rows), np.full(len(rows), np.inf), []
    for _ in rows:
        order.append(row := int(gaps.argmax()))
        gaps = np.minimum(gaps, distances[row])
        gaps[row] = -1
    return [rows[row] for row in order]


def _mended(bench: Bench, failed: Sequence[Cell], deadline: float) -> dict[str, str]:
    """The candidates that now work where they failed. A lone wrong product may be a data race, and stays."""
    by_candidate, results = defaultdict(list), defaultdict(list)
    for cell in sorted(failed, key=lambda cell: cell.problem.work):
        by_candidate[cell.candidate].append(cell)
    requests = [
        Request(cell.problem, Candidate(label))
        for label, cells in by_candidate.items()
        for cell in cells[:_PROBLEMS]
        if len(cells) > 1 or not (isinstance(cell.result, Failure) and cell.result.fault is Fault.WRONG)
    ]
    for cell in bench.measure(requests, deadline):
        results[cell.candidate].append(cell)
    return {
        label: f"no longer fails on {cells[0].problem}"
        for label, cells in results.items()
        if all(isinstance(cell.result, Timing) for cell in cells)
    }
