"""Finds the candidates whose stored timings no longer reproduce, by timing each again on a few problems.

No analysis of the user's code could see a rebuilt library or a variable in the environment. A timing can.
As everywhere, only ratios within a heat count, since the device's own speed may have changed.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from mlgo import interrupts
from mlgo.benches.base import SLOWEST, Bench, Request
from mlgo.collect.recorder import heat
from mlgo.errors import MlgoError
from mlgo.gemm.config import Candidate
from mlgo.gemm.problem import Problem
from mlgo.learn.completion import shape_distances
from mlgo.store.records import Cell, Failure, Fault, Table, Timing
from mlgo.store.standings import GUESSED_NOISE, ROBUST_HEATS
from mlgo.text import ratio

_PROBLEMS = 3  # for each candidate
_FULLEST_ROWS = 60  # among which those are chosen first, so that candidates meet
_PLACES = 8  # in a heat
_REPEATS, _WITNESSES = 4, 3  # further heats for a suspect, and the trusted candidates that join each
_LEAST_CHANGE, _ERRORS = 0.04, 2.5  # that counts: as a logarithm, and in standard deviations of the noise
_QUIET = 0.01  # with less noise than this, a change on one problem is believed
_LARGE = 3  # and so is one of this many times the least, against a time from several heats
_MOST_PACE = math.log(2.5)  # no device's own speed moves further

_Key = tuple[Problem, str]


@dataclass(slots=True)
class Recheck:
    stale: dict[str, str] = field(default_factory=dict)  # each candidate, with the evidence in words
    failures: list[Cell] = field(default_factory=list)  # of cells that had worked
    unchecked: list[str] = field(default_factory=list)  # since the time ran out


def recheck(bench: Bench, table: Table, failed: Sequence[Cell], deadline: float, seed: int) -> Recheck:
    """Check a table of one data type. `failed` are its cells that have only ever failed."""
    return _Rechecker(bench, table, deadline, seed).run(failed)


class _Rechecker:
    def __init__(self, bench: Bench, table: Table, deadline: float, seed: int) -> None:
        self._bench, self._table, self._deadline, self._draw = bench, table, deadline, random.Random(seed)
        self._noise = GUESSED_NOISE.timing if table.noise is None else table.noise
        self._tolerance = max(_LEAST_CHANGE, _ERRORS * self._noise)
        self._changes: dict[_Key, list[float]] = defaultdict(list)  # log(new ÷ stored), less the heat's pace
        self._failures: dict[_Key, Cell] = {}

    def run(self, failed: Sequence[Cell]) -> Recheck:
        fields = self._fields()
        self._hold((problem, some) for problem, labels in fields.items() for some in _split(labels))
        if self._failures and not self._changes:
            first = next(iter(self._failures.values()))
            raise MlgoError(
                f"every candidate that ran before now fails, so the run stopped and the timings are kept. "
                f"The first was {first.candidate} on {first.problem}: {first.result}"
            )
        for _ in range(_REPEATS):
            self._hold(self._suspects(fields), trusted=True)
        found = Recheck(self._verdicts(fields), list(self._failures.values()))
        seen = {label for _, label in (*self._changes, *self._failures)}
        found.unchecked = sorted({label for labels in fields.values() for label in labels} - seen)
        found.stale |= self._mended([cell for cell in failed if cell.candidate not in found.stale])
        return found

    def _fields(self) -> dict[Problem, list[str]]:
        """The candidates to time on each problem. The quickest problems come first."""
        ran = {p: [c for c, time in row.items() if time < math.inf] for p, row in self._table.times.items()}
        rows = sorted((problem for problem in ran if ran[problem]), key=lambda problem: -len(ran[problem]))
        fullest = [p for p in rows[:_FULLEST_ROWS] if 2 * len(ran[p]) >= len(ran[rows[0]])]
        inspected = self._bench.inspect({problem: list(map(Candidate, ran[problem])) for problem in rows})
        turns: dict[str, int] = defaultdict(int)
        fields = {}
        for problem in (*_far_apart(fullest), *rows[len(fullest) :]):
            runnable = list(inspected[problem].forms)
            if due := [str(label) for label in runnable if turns[label] < _PROBLEMS]:
                others = [str(label) for label in runnable if label not in due]
                fields[problem] = due + others[: max(_WITNESSES + 1 - len(due), 0)]
                for label in due:
                    turns[label] += 1
        return dict(sorted(fields.items(), key=lambda field: min(self._table.times[field[0]].values())))

    def _hold(self, fields: Iterable[tuple[Problem, Sequence[str]]], *, trusted: bool = False) -> None:
        """Time each field in a heat. With `trusted`, those that are no suspects give the pace."""
        requests, heats = [], defaultdict(list)
        for problem, labels in fields:
            stored = self._table.times[problem]
            asked = [Request(problem, Candidate(c), slowest_s=SLOWEST * stored[c] / 1e6) for c in labels]
            requests += heat(asked, self._draw)
        for cell in self._bench.measure(requests, self._deadline):
            interrupts.check()
            if isinstance(cell.result, Timing):
                heats[cell.heat].append(cell)
            else:
                self._failures[cell.problem, cell.candidate] = cell
        for cells in heats.values():
            keys = [(cell.problem, cell.candidate) for cell in cells]
            changes = {
                (p, c): math.log(x.time_us / self._table.times[p][c])
                for (p, c), x in zip(keys, cells, strict=True)
            }
            witnesses = [change for key, change in changes.items() if trusted and not self._change(key)]
            pace = self._pace(witnesses or list(changes.values()))
            for key, change in changes.items():
                self._changes[key].append(change - pace)

    def _pace(self, changes: Sequence[float]) -> float:
        """The change that most of a heat agree on, and of several such the least."""

        def alike(change: float) -> list[float]:
            return [other for other in changes if abs(other - change) <= self._tolerance]

        plausible = [change for change in changes if abs(change) < _MOST_PACE]
        return median(alike(max(plausible, key=lambda x: (len(alike(x)), -abs(x))))) if plausible else 0

    def _change(self, key: _Key) -> float:
        """The change of a cell that most of its heats show, or zero."""
        changes = sorted(self._changes.get(key, ()))
        inner = changes[1:-1] if len(changes) > _REPEATS else changes
        is_clear = inner and (min(inner) > self._tolerance or max(inner) < -self._tolerance)
        return median(inner) if is_clear else 0

    def _suspects(self, fields: Mapping[Problem, Sequence[str]]) -> list[tuple[Problem, list[str]]]:
        found = []
        for problem, labels in fields.items():
            timed = [
                c for c in labels if (problem, c) in self._changes and (problem, c) not in self._failures
            ]
            suspects = [label for label in timed if self._change((problem, label))]
            witnesses = [label for label in timed if label not in suspects][:_WITNESSES]
            found += [(problem, some + witnesses) for some in _split(suspects)]
        return found

    def _verdicts(self, fields: Mapping[Problem, Sequence[str]]) -> dict[str, str]:
        """A stored timing may have been disturbed. Unless it is firm, a second must show the change."""
        changed = defaultdict(list)
        for problem, label in self._changes:
            if change := self._change((problem, label)):
                changed[label].append((problem, change))
        stale = {}
        for label, found in changed.items():
            turns = sum(label in labels for labels in fields.values())
            is_repeated = max(sum(x > 0 for _, x in found), sum(x < 0 for _, x in found)) >= min(turns, 2)
            is_firm = any(
                self._table.rounds.get((problem, label), 1) >= ROBUST_HEATS
                and abs(change) > _LARGE * self._tolerance
                for problem, change in found
            )
            if is_repeated or is_firm or self._noise < _QUIET:
                problem, change = max(found, key=lambda pair: abs(pair[1]))
                stale[label] = (
                    f"is {ratio(math.exp(abs(change)))} {'slower' if change > 0 else 'faster'} on {problem}"
                )
        return stale | {label: f"now fails on {problem}" for problem, label in self._failures}

    def _mended(self, failed: Sequence[Cell]) -> dict[str, str]:
        """The candidates that now work where they failed. A lone wrong product may be a race, and stays."""
        by_candidate = defaultdict(list)
        for cell in sorted(failed, key=lambda cell: cell.problem.work):
            by_candidate[cell.candidate].append(cell)
        requests = [
            Request(cell.problem, Candidate(label))
            for label, cells in by_candidate.items()
            if len(cells) > 1 or not _is_wrong(cells[0])
            for cell in cells[:_PROBLEMS]
        ]
        results = defaultdict(list)
        for cell in self._bench.measure(requests, self._deadline):
            results[cell.candidate].append(cell)
        return {
            label: f"no longer fails on {cells[0].problem}"
            for label, cells in results.items()
            if all(isinstance(cell.result, Timing) for cell in cells)
        }


def _far_apart(problems: Sequence[Problem]) -> list[Problem]:
    """The problems from the one of least work, each as far as can be from those before it."""
    if not (problems := sorted(problems, key=lambda problem: (problem.work, problem))):
        return []
    distances, gaps, order = shape_distances(problems), np.full(len(problems), np.inf), []
    for _ in problems:
        order.append(row := int(gaps.argmax()))
        gaps = np.minimum(gaps, distances[row])
        gaps[row] = -1
    return [problems[row] for row in order]


def _split(labels: Sequence[str]) -> list[list[str]]:
    """The fewest heats that hold them all, of about equal size."""
    count = math.ceil(len(labels) / _PLACES)
    return [list(labels[start::count]) for start in range(count)]


def _is_wrong(cell: Cell) -> bool:
    return isinstance(cell.result, Failure) and cell.result.fault is Fault.WRONG
