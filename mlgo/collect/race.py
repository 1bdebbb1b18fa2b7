"""The race: fresh timings of a file's choices against the baseline, in shuffled rounds.

A winner is picked for its low time, so the timings that chose it cannot also score it. Nothing here comes
from the store, and nothing timed here goes into its cells.
"""

import random
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlgo.collect.gains import Rounds, gain, total_us
from mlgo.gemm.candidate import Candidate
from mlgo.gemm.problem import Problem
from mlgo.timings.bench import Bench, DeviceLostError, Request
from mlgo.timings.records import Cell, Timing, Usage
from mlgo.timings.verdicts import RacedProblem, RaceResult
from mlgo.wording import count, printable

FEWEST_ROUNDS = 3  # for an interval; with two, it would be 13 standard errors wide
_TRUSTED_ROUNDS = 8  # before an interval may count as narrow, since a few rounds can agree by luck
_MOST_ROUNDS = 100  # beyond this, what still differs from race to race is not noise that rounds can remove
_NARROW = 0.01  # of the gain, either way

_CellKey = tuple[Problem, str]


@dataclass(frozen=True, slots=True)
class Lineup:
    """Who takes turns on one problem."""

    problem: Problem
    usage: Usage
    baseline: Candidate
    choice: Candidate


class Race:
    def __init__(self, bench: Bench, lineups: Sequence[Lineup], single: Candidate | None, seed: int) -> None:
        """`single`, the best single candidate, runs on every problem too."""
        self._bench, self._lineups, self._single = bench, lineups, single
        self._random = random.Random(seed)
        # Candidates of equal form are the same code. One timing serves them all, so they cannot differ.
        self._timed_as: dict[_CellKey, Candidate] = {}
        for lineup in lineups:
            by_form: dict[Hashable, Candidate] = {}
            for candidate in filter(None, (lineup.baseline, lineup.choice, single)):
                form = bench.form(lineup.problem, candidate)
                first = candidate if form is None else by_form.setdefault(form, candidate)
                self._timed_as[lineup.problem, candidate] = first
        self._times: dict[_CellKey, list[float]] = {
            (p, first): [] for (p, _), first in self._timed_as.items()
        }
        self._failures: dict[_CellKey, str] = {}
        self._lost = ""  # why the device can race no more
        self.rounds = 0
        self.round_s = 0.0  # how long the last one took

    def run(self, enough: float, deadline: float, on_round: Callable[[int], None]) -> None:
        """Race on until the interval is narrow, or there is one and it is past `enough`, or it is `deadline`.

        Both are by `time.monotonic`. `on_round` is told how many cells each round timed.
        """
        while not self._finished() and (self.rounds < self._fewest_rounds or time.monotonic() < enough):
            started = time.monotonic()
            requests = self._shuffled()
            try:
                cells = {
                    (cell.problem, cell.candidate): cell for cell in self._bench.measure(requests, deadline)
                }
            except DeviceLostError as error:
                self._lost = printable(str(error))
                return
            if len(cells) < len(requests):  # half a round would favour whoever came first
                return
            self._enter(cells)
            self.round_s = time.monotonic() - started
            on_round(len(cells))

    def result(self, conceded: Collection[Problem] = ()) -> RaceResult:
        """With the file's choice replaced by the baseline on the problems `conceded`."""
        lineups = [replace(x, choice=x.baseline) if x.problem in conceded else x for x in self._lineups]
        if reason := self._why_no_times():
            untimed = tuple(map(_untimed, lineups))
            return RaceResult(problems=untimed, rounds=self.rounds, reason=reason, out_of_time=not self._lost)
        result = RaceResult(problems=tuple(map(self._raced, lineups)), rounds=self.rounds)
        if failed := [raced for raced in result.problems if raced.loses and raced.file_failure]:
            first = f"first {failed[0].candidate} on {failed[0].problem}: {failed[0].file_failure}"
            return replace(result, reason=f"its choice failed on {count(len(failed), 'problem')}, {first}")

        counted = [x for x in lineups if not self._failure(x.problem, x.baseline)]
        baseline = self._rounds(counted, lambda lineup: lineup.baseline)
        file = self._rounds(counted, lambda lineup: lineup.choice)
        result = replace(
            result, baseline_us=total_us(baseline), file_us=total_us(file), gain=gain(baseline, file)
        )
        if (label := self._single) and not any(self._failure(x.problem, label) for x in counted):
            single = self._rounds(counted, lambda _: label)
            result = replace(
                result, single=label, single_us=total_us(single), gain_over_single=gain(single, file)
            )
        return result

    @property
    def _fewest_rounds(self) -> int:
        return FEWEST_ROUNDS if self._bench.traits.repeatable else 1

    def _finished(self) -> bool:
        if self._lost or self.rounds >= (_MOST_ROUNDS if self._bench.traits.repeatable else 1):
            return True
        if self.rounds < _TRUSTED_ROUNDS:
            return False
        found = self.result().gain
        return not (found and found.low) or found.ratio / found.low <= 1 + _NARROW

    def _shuffled(self) -> list[Request]:
        """A problem's rivals run back to back, so that a change of speed meets them alike."""
        rivals: dict[Problem, dict[Candidate, None]] = {}
        for (problem, _), candidate in self._timed_as.items():
            if (problem, candidate) not in self._failures:
                rivals.setdefault(problem, {})[candidate] = None
        return [
            Request(problem, candidate)
            for problem in self._random.sample(list(rivals), len(rivals))
            for candidate in self._random.sample(list(rivals[problem]), len(rivals[problem]))
        ]

    def _enter(self, cells: dict[_CellKey, Cell]) -> None:
        for key, cell in cells.items():
            if isinstance(cell.result, Timing):
                self._times[key].append(cell.time_us)
            else:
                self._failures[key] = printable(str(cell.result))
        self.rounds += 1
        failures = {x.problem: why for x in self._lineups if (why := self._failure(x.problem, x.baseline))}
        for lineup in self._lineups:
            if lineup.problem in failures and self._times_of(lineup.problem, lineup.baseline):
                self._lost = f"the baseline ran on {lineup.problem}, and then gave {failures[lineup.problem]}"
        if not self._lost and len(failures) == len(self._lineups):
            self._lost = f"the baseline ran on no problem: {next(iter(failures.values()))}"

    def _why_no_times(self) -> str:
        if self._lost:
            return f"{self._bench.setup.device} failed during the race: {self._lost}"
        if self.rounds < self._fewest_rounds:
            return (
                f"the budget ended after {count(self.rounds, 'round')}, and an interval needs {FEWEST_ROUNDS}"
            )
        return ""

    def _raced(self, lineup: Lineup) -> RacedProblem:
        baseline_failure = self._failure(lineup.problem, lineup.baseline)
        file_failure = self._failure(lineup.problem, lineup.choice)
        baseline, file = (
            None if failure else Rounds(np.array([self._times_of(lineup.problem, candidate)]), np.ones(1))
            for candidate, failure in ((lineup.baseline, baseline_failure), (lineup.choice, file_failure))
        )
        return replace(
            _untimed(lineup),
            baseline_us=total_us(baseline) if baseline else None,
            file_us=total_us(file) if file else None,
            gain=gain(baseline, file) if baseline and file else None,
            baseline_failure=baseline_failure,
            file_failure=file_failure,
        )

    def _rounds(self, lineups: Sequence[Lineup], pick: Callable[[Lineup], Candidate]) -> Rounds:
        times = [self._times_of(lineup.problem, pick(lineup)) for lineup in lineups]
        return Rounds(np.array(times), np.array([lineup.usage.count for lineup in lineups]))

    def _times_of(self, problem: Problem, candidate: Candidate) -> list[float]:
        return self._times[problem, self._timed_as[problem, candidate]]

    def _failure(self, problem: Problem, candidate: Candidate) -> str:
        return self._failures.get((problem, self._timed_as[problem, candidate]), "")


def _untimed(lineup: Lineup) -> RacedProblem:
    return RacedProblem(
        problem=lineup.problem,
        count=lineup.usage.count,
        names=tuple(map(printable, lineup.usage.names)),
        baseline=lineup.baseline,
        candidate=lineup.choice,
    )
