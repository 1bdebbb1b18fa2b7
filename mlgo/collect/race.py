"""The race: fresh timings of a file's choices against the baseline and the incumbent, in rounds of heats.

A winner is picked for its low time, so the timings that chose it cannot also score it. No time here comes
from the store, and training learns from none.
"""

import math
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy
from numpy.typing import NDArray

from mlgo.benches.base import Bench, DeviceLostError, Request
from mlgo.collect.recorder import heat
from mlgo.gemm.config import Candidate
from mlgo.gemm.problem import Problem
from mlgo.store.records import Cell, Timing, Usage
from mlgo.store.verdicts import (
    CLEAR_LOSS,
    LEAST_CHANGE,
    Gain,
    RacedProblem,
    RaceResult,
    Stop,
)
from mlgo.text import count, printable

_CONFIDENCE = 0.95

FEWEST_ROUNDS = 3  # for an interval; with two, it would be 13 standard errors wide
_TRUSTED_ROUNDS = 8  # before an interval may count as narrow, since a few rounds can agree by luck
_MOST_ROUNDS = 100  # beyond this, what still differs from race to race is not noise that rounds can remove
_NARROW = 0.01  # of the gain, either way

_CellKey = tuple[Problem, str]


@dataclass(frozen=True, slots=True)
class Rounds:
    """One side of a race."""

    times_us: NDArray[np.float64]  # (problems, rounds)
    counts: NDArray[np.float64]  # how often the network runs each problem


def total_us(side: Rounds) -> float:
    return float(_costs_us(side).sum())


def gain(rival: Rounds, file: Rounds) -> Gain:
    """The rival's total ÷ the file's. One round gives no interval.

    Each round is one observation of the gain, in which a change of the device's speed cancels. So Student's
    interval over the rounds holds even where the errors of different problems go together.
    """
    ratio, rounds = total_us(rival) / total_us(file), file.times_us.shape[1]
    if rounds == 1:
        return Gain(ratio)
    error = (_log_totals(rival) - _log_totals(file)).std(ddof=1) / np.sqrt(rounds)
    factor = float(np.exp(scipy.special.stdtrit(rounds - 1, (1 + _CONFIDENCE) / 2) * error))
    return Gain(ratio, ratio / factor, ratio * factor)


def _clearly_slower(excess: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Whether some rounds' log ratios show a loss, as `RacedProblem.loses` has it: all, then all but each."""
    if (rounds := len(excess)) == 1:
        return np.full(2, excess[0] > -math.log(CLEAR_LOSS))
    taken = np.vstack([np.ones(rounds), 1 - np.eye(rounds)])
    counts = taken.sum(axis=1)
    means = taken @ excess / counts
    errors = np.sqrt((taken * (excess - means[:, None]) ** 2).sum(axis=1) / (counts - 1) / counts)
    is_sure = means > scipy.special.stdtrit(counts - 1, (1 + _CONFIDENCE) / 2) * errors
    return is_sure & (means >= -math.log(1 - LEAST_CHANGE))  # type: ignore[no-any-return]


def _costs_us(side: Rounds) -> NDArray[np.float64]:
    """Each problem's cost, by the geometric mean of its rounds, which one disturbed round moves little."""
    first = side.times_us[:, :1]  # taken out, so that equal times give that very time
    return side.counts * first[:, 0] * np.exp(np.log(side.times_us / first).mean(axis=1))  # type: ignore[no-any-return]


def _log_totals(side: Rounds) -> NDArray[np.float64]:
    """Each round's effect on the logarithm of the total, up to a constant: a problem counts by its share."""
    costs = _costs_us(side)
    return costs / costs.sum() @ np.log(side.times_us)  # type: ignore[no-any-return]


@dataclass(frozen=True, slots=True)
class Lineup:
    """Who takes turns on one problem."""

    problem: Problem
    usage: Usage
    baseline: Candidate
    choice: Candidate
    incumbent: Candidate | None = None  # if there is one, the choice is new, and may yet be withdrawn


Withdrawals = Mapping[Problem, Candidate]
"""What runs in place of a lineup's choice: its incumbent or its baseline."""


class Race:
    """One race of some lineups."""

    def __init__(self, bench: Bench, lineups: Sequence[Lineup], single: Candidate | None, seed: int) -> None:
        """`single`, the best single candidate, runs on every problem too."""
        self._bench, self.lineups, self._single = bench, lineups, single
        on_device = bench.describe().on_device  # a table's times are the same in every round
        self._fewest_rounds, self._most_rounds = (FEWEST_ROUNDS, _MOST_ROUNDS) if on_device else (1, 1)
        self._random = random.Random(seed)
        # Candidates of equal form are the same code. One timing serves them all, so they cannot differ.
        self._timed_as: dict[_CellKey, Candidate] = {}
        rivals = {x.problem: [c for c in (x.baseline, x.incumbent, x.choice, single) if c] for x in lineups}
        for problem, inspection in bench.inspect(rivals).items():
            by_form: dict[Hashable, Candidate] = {}
            for candidate in rivals[problem]:
                form = inspection.forms.get(candidate)
                first = candidate if form is None else by_form.setdefault(form, candidate)
                self._timed_as[problem, candidate] = first
        self._times: dict[_CellKey, list[float]] = {
            (p, first): [] for (p, _), first in self._timed_as.items()
        }
        self._failures: dict[_CellKey, Cell] = {}
        self._lost = ""  # why the device can race no more
        self.rounds = 0

    def run(self, enough: float, deadline: float, on_round: Callable[[int], None]) -> None:
        """Race on until the interval is narrow, or there is one and it is past `enough`, or it is `deadline`.

        Both are by the bench's clock. `on_round` is told how many cells each round timed.
        """
        while not self._finished() and (self.rounds < self._fewest_rounds or self._bench.clock() < enough):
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
            on_round(len(cells))

    @property
    def has_times(self) -> bool:
        """Whether enough rounds were run, on a device that still works."""
        return not self._why_no_times()

    def failures(self) -> list[Cell]:
        """What failed where the baseline ran, on a device that still works."""
        counted = {} if self._lost else self._counted()
        return [
            replace(failed, candidate=candidate)
            for (problem, candidate), first in self._timed_as.items()
            if (failed := self._failures.get((problem, first))) and problem in counted
        ]

    def withdrawals(self) -> dict[Problem, Candidate]:
        """The new choices that failed, or were clearly slower than the incumbent or the baseline."""
        if self._why_no_times():
            return {}
        return {x.problem: c for x in self._counted().values() if (c := self._standing(x)[0]) != x.choice}

    def gain_over_incumbent(self, withdrawals: Withdrawals) -> Gain | None:
        """Where the incumbent failed, the baseline stands in for it."""
        if self._why_no_times() or self._failed_choices(withdrawals):
            return None
        return gain(self._rounds(self._working_incumbent), self._scored_rounds(withdrawals))

    def incumbents_result(self, withdrawals: Withdrawals) -> RaceResult:
        """The result of the file that stays as it was, but for `withdrawals` of its own."""
        kept = {x.problem: self._working_incumbent(x) for x in self.lineups} | dict(withdrawals)
        return self._result(kept, lambda: self._rounds(lambda lineup: kept[lineup.problem]))

    def result(self, withdrawals: Mapping[Problem, Candidate] = {}) -> RaceResult:
        """The result so far, of the choices less `withdrawals`."""
        return self._result(withdrawals, lambda: self._scored_rounds(withdrawals))

    def _result(self, withdrawals: Withdrawals, file_rounds: Callable[[], Rounds]) -> RaceResult:
        lineups = [replace(x, choice=withdrawals.get(x.problem, x.choice)) for x in self.lineups]
        if reason := self._why_no_times():
            untimed, stop = tuple(map(_untimed, lineups)), None if self._lost else Stop.OUT_OF_TIME
            return RaceResult(problems=untimed, rounds=self.rounds, reason=reason, stop=stop)
        result = RaceResult(problems=tuple(map(self._raced, lineups)), rounds=self.rounds)
        if failed := [raced for raced in result.problems if raced.loses and raced.file_failure]:
            first = f"first {failed[0].candidate} on {failed[0].problem}: {failed[0].file_failure}"
            return replace(result, reason=f"its choice failed on {count(len(failed), 'problem')}, {first}")

        baseline, file = self._rounds(lambda lineup: lineup.baseline), file_rounds()
        result = replace(
            result, baseline_us=total_us(baseline), file_us=total_us(file), gain=gain(baseline, file)
        )
        if (label := self._single) and not any(self._failure(problem, label) for problem in self._counted()):
            single = self._rounds(lambda _: label)
            result = replace(
                result, single=label, single_us=total_us(single), gain_over_single=gain(single, file)
            )
        return result

    def _scored_rounds(self, withdrawals: Withdrawals) -> Rounds:
        """The file's times. A withdrawal must not flatter them, so a round has no say in its own choices."""
        times = []
        for problem, lineup in (counted := self._counted()).items():
            by_all, *by_the_others = self._standing(lineup)
            if by_all != (final := withdrawals.get(problem, lineup.choice)):  # another race has decided it
                by_the_others = [final] * self.rounds
            times.append([self._times_of(problem, c)[number] for number, c in enumerate(by_the_others)])
        return Rounds(np.array(times), np.array([lineup.usage.count for lineup in counted.values()]))

    def _standing(self, lineup: Lineup) -> list[Candidate]:
        """Who should run: first by all the rounds, and then by all but each one in turn."""
        standing = [lineup.choice] * (1 + self.rounds)
        for rival in (lineup.incumbent, lineup.baseline) if lineup.incumbent else ():
            if not self._failure(lineup.problem, rival):
                loses = {c: self._loses(lineup.problem, c, rival) for c in set(standing) - {rival}}
                standing = [rival if c in loses and loses[c][i] else c for i, c in enumerate(standing)]
        return standing

    def _loses(self, problem: Problem, candidate: Candidate, rival: Candidate) -> NDArray[np.bool_]:
        if self._failure(problem, candidate):
            return np.full(1 + self.rounds, True)
        ours, theirs = self._times_of(problem, candidate), self._times_of(problem, rival)
        return _clearly_slower(np.log(np.divide(ours, theirs)))

    def _working_incumbent(self, lineup: Lineup) -> Candidate:
        incumbent = lineup.incumbent or lineup.baseline
        return lineup.baseline if self._failure(lineup.problem, incumbent) else incumbent

    def _counted(self) -> dict[Problem, Lineup]:
        """The lineups that are in the totals."""
        return {x.problem: x for x in self.lineups if not self._failure(x.problem, x.baseline)}

    def _failed_choices(self, withdrawals: Withdrawals) -> bool:
        return any(self._failure(p, withdrawals.get(p, x.choice)) for p, x in self._counted().items())

    def _finished(self) -> bool:
        if self._lost or self.rounds >= self._most_rounds:
            return True
        if self.rounds < _TRUSTED_ROUNDS:
            return False
        in_place = {
            x.problem: self._working_incumbent(x)
            for x in self.lineups
            if x.incumbent and self._failure(x.problem, x.choice)
        }
        if self._failed_choices(in_place):
            return True
        file = self._rounds(lambda lineup: in_place.get(lineup.problem, lineup.choice))
        found = (
            gain(self._rounds(self._working_incumbent), file),
            gain(self._rounds(lambda x: x.baseline), file),
        )
        return all(x.ratio / (x.low or x.ratio) <= 1 + _NARROW for x in found)

    def _shuffled(self) -> list[Request]:
        """One round's requests. Each problem has a heat, so a change of speed meets its rivals alike."""
        rivals: dict[Problem, dict[Candidate, None]] = {}
        for (problem, _), candidate in self._timed_as.items():
            if (problem, candidate) not in self._failures:
                rivals.setdefault(problem, {})[candidate] = None
        return [
            request
            for problem in self._random.sample(list(rivals), len(rivals))
            for request in heat([Request(problem, candidate) for candidate in rivals[problem]], self._random)
        ]

    def _enter(self, cells: dict[_CellKey, Cell]) -> None:
        for key, cell in cells.items():
            if isinstance(cell.result, Timing):
                self._times[key].append(cell.time_us)
            else:
                self._failures[key] = cell
        self.rounds += 1
        failures = {x.problem: why for x in self.lineups if (why := self._failure(x.problem, x.baseline))}
        for lineup in self.lineups:
            if lineup.problem in failures and self._times_of(lineup.problem, lineup.baseline):
                self._lost = f"the baseline ran on {lineup.problem}, and then gave {failures[lineup.problem]}"
        if not self._lost and len(failures) == len(self.lineups):
            self._lost = f"the baseline ran on no problem: {next(iter(failures.values()))}"

    def _why_no_times(self) -> str:
        if self._lost:
            return f"{self._bench.describe().setup.device} failed during the race: {self._lost}"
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

    def _rounds(self, pick: Callable[[Lineup], Candidate]) -> Rounds:
        lineups = self._counted().values()
        times = [self._times_of(lineup.problem, pick(lineup)) for lineup in lineups]
        return Rounds(np.array(times), np.array([lineup.usage.count for lineup in lineups]))

    def _times_of(self, problem: Problem, candidate: Candidate) -> list[float]:
        return self._times[problem, self._timed_as[problem, candidate]]

    def _failure(self, problem: Problem, candidate: Candidate) -> str:
        failed = self._failures.get((problem, self._timed_as[problem, candidate]))
        return printable(str(failed.result)) if failed else ""


def _untimed(lineup: Lineup) -> RacedProblem:
    return RacedProblem(
        problem=lineup.problem,
        count=lineup.usage.count,
        names=tuple(map(printable, lineup.usage.names)),
        baseline=lineup.baseline,
        candidate=lineup.choice,
    )
