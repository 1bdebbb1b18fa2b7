"""From a file's trees and a workload to a verdict: who races, on what, and for how long."""

import math
import random
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from mlgo.collect.race import FEWEST_ROUNDS, Lineup, Race
from mlgo.collect.summary import Progress
from mlgo.gemm.candidate import Candidate
from mlgo.gemm.problem import Problem
from mlgo.heuristics.choosers import Chooser
from mlgo.options import BenchOptions
from mlgo.shapes.neighbours import neighbours
from mlgo.shapes.sources import Workload
from mlgo.timings.bench import Bench, DeviceLostError, WorkGroups
from mlgo.timings.records import Table, Usage
from mlgo.timings.verdicts import RaceResult, Verdict
from mlgo.wording import printable, shape
from mlgo.workflows.deploying import application_of
from mlgo.workflows.lineups import best_single, lineups_of
from mlgo.workflows.listener import Listener

ALL_LEFT_OUT = "every problem had to be left out"
_UNSEEN_SHAPES = 8
_UNSEEN_SHARE, _MOST_UNSEEN_SHARE = 0.2, 0.5  # of the time: for their rounds, and with their builds too
_MOST_RACES = 3  # each new one is another chance for luck, so there are few
_SPARE_ROUNDS = 2  # beyond the fewest, that a new race must have time for


@dataclass(frozen=True, slots=True)
class Window:
    """By `time.monotonic`: when to stop if there is an interval, and when to stop regardless."""

    enough: float
    deadline: float = math.inf

    def part(self, share: float) -> "Window":
        """A share of what is left. It may still run to the deadline to get an interval."""
        now = time.monotonic()
        return replace(self, enough=now + share * (self.enough - now))


class Referee:
    """Holds the races on one bench."""

    def __init__(
        self, bench: Bench, options: BenchOptions, seed: int, window: Window, listener: Listener
    ) -> None:
        self._bench, self._options, self._seed = bench, options, seed
        self._window, self._listener = window, listener
        self._started, self._cells = time.monotonic(), 0

    def verdicts(
        self,
        workload: Workload,
        choosers: Mapping[str, Chooser | str],
        table: Table,
        work_groups: WorkGroups,
        *,
        concede: bool,
    ) -> Iterator[Verdict]:
        """One for each data type in `choosers`, which gives its trees or the reason why there are none.

        `table` has the stored timings, which only nominate the best single candidate. With `concede`, a
        problem that loses is raced again with the baseline as its choice, and the file must then follow.
        """
        self._bench.expect_layers(workload.layers)
        for number, (dtype, chooser) in enumerate(choosers.items()):
            verdict = Verdict(
                network=printable(workload.name),
                dtype=dtype,
                race=RaceResult(reason=printable(chooser) if isinstance(chooser, str) else ""),
                left_out=_printable((layer.name, layer.reason) for layer in workload.left_out),
            )
            if isinstance(chooser, Chooser):
                usage = {problem: use for problem, use in workload.problems.items() if problem.dtype == dtype}
                window = self._window.part(1 / (len(choosers) - number))
                try:
                    application = application_of(self._bench, chooser, work_groups)
                    verdict = self._judge(
                        application or self._bench, verdict, usage, chooser, table, window, concede
                    )
                    if application:
                        timed = {x.problem for x in verdict.race.problems if x.gain}
                        verdict = replace(verdict, layers=sum(x.problem in timed for x in workload.layers))
                except DeviceLostError as error:
                    verdict = replace(verdict, race=RaceResult(reason=printable(str(error))))
            yield verdict

    def _judge(
        self,
        bench: Bench,
        verdict: Verdict,
        usage: Mapping[Problem, Usage],
        chooser: Chooser,
        table: Table,
        window: Window,
        concede: bool,
    ) -> Verdict:
        bench.expect(list(usage), "rapid")
        obstacles = {problem: why for problem in usage if (why := bench.obstacle(problem))}
        runnable = {problem: use for problem, use in usage.items() if problem not in obstacles}
        single = best_single(bench, runnable, table, self._options)
        lineups = lineups_of(bench, runnable, chooser, single)
        raced = {lineup.problem for lineup in lineups}
        skipped = (
            (name, obstacles.get(problem, "the bench has no time for its baseline or for the file's choice"))
            for problem, use in usage.items()
            if problem not in raced
            for name in use.names or [shape(problem)]
        )
        verdict = replace(verdict, left_out=verdict.left_out + _printable(skipped))
        if not lineups:
            return replace(verdict, race=RaceResult(reason=ALL_LEFT_OUT))

        known = {*usage, *(table.times if chooser.trained_on is None else chooser.trained_on)}
        others = lineups_of(
            bench, dict.fromkeys(self._unseen(sorted(raced), known), Usage()), chooser, single
        )
        named = window.part(1 - self._unseen_share(others, window))
        result = (self._until_none_loses if concede else self._race)(bench, lineups, single, named)
        verdict = replace(
            verdict,
            race=result,
            baseline_is_single=not any(map(bench.baseline, raced)),
            ignored=sum(lineup.choice != chooser.choose(lineup.problem) for lineup in lineups),
            given_baseline=sum(
                now.candidate != x.choice for now, x in zip(result.problems, lineups, strict=True)
            ),
        )
        if others and result.gain:
            verdict = replace(verdict, unseen=self._race(bench, others, None, window))
        return verdict

    def _unseen_share(self, lineups: Sequence[Lineup], window: Window) -> float:
        """New shapes may each need a build before their first round."""
        builds_s = sum(self._bench.overhead(x.problem, c) for x in lineups for c in {x.baseline, x.choice})
        left_s = window.enough - time.monotonic()
        return min(_UNSEEN_SHARE + builds_s / left_s, _MOST_UNSEEN_SHARE) if left_s > 0 else _UNSEEN_SHARE

    def _race(
        self, bench: Bench, lineups: Sequence[Lineup], single: Candidate | None, window: Window
    ) -> RaceResult:
        race = Race(bench, lineups, single, self._seed)
        self._run(race, window)
        return race.result()

    def _until_none_loses(
        self, bench: Bench, lineups: Sequence[Lineup], single: Candidate | None, window: Window
    ) -> RaceResult:
        for number in range(_MOST_RACES):
            race = Race(bench, lineups, single, self._seed + number)
            self._run(race, window.part(1 / 2))  # the other half is kept for a new race, if one is needed
            if not _losers(race.result()):
                self._run(race, window)
            if not (losers := _losers(result := race.result())):
                return result
            lineups = [replace(x, choice=x.baseline) if x.problem in losers else x for x in lineups]
            if time.monotonic() + (FEWEST_ROUNDS + _SPARE_ROUNDS) * race.round_s > window.enough:
                break
        # No new race can be held. Dropping its worst problems flatters this one, so its lower bound stays.
        mended = race.result(conceded=losers)
        if mended.gain and mended.gain.low and result.gain and result.gain.low:
            return replace(mended, gain=replace(mended.gain, low=min(mended.gain.low, result.gain.low)))
        return mended

    def _run(self, race: Race, window: Window) -> None:
        race.run(window.enough, window.deadline, self._report)

    def _report(self, cells: int) -> None:
        self._cells += cells
        now, end = time.monotonic(), self._window.enough
        done = (now - self._started) / (max(end, now) - self._started)
        self._listener.progress(Progress(self._bench.setup, self._cells, done, max(end - now, 0)))

    def _unseen(self, problems: Sequence[Problem], known: set[Problem]) -> list[Problem]:
        """Some that training never saw: near `problems`, unless the bench has a list of its own."""
        if self._bench.problems is None:
            found = neighbours(problems, _UNSEEN_SHAPES, known, self._seed)
        else:
            others = [p for p in self._bench.problems if p.dtype == problems[0].dtype and p not in known]
            found = random.Random(self._seed).sample(others, min(len(others), _UNSEEN_SHAPES))
        return [problem for problem in found if not self._bench.obstacle(problem)]


def _losers(result: RaceResult) -> set[Problem]:
    return {raced.problem for raced in result.problems if raced.loses}


def _printable(layers: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
    return tuple((printable(name), printable(reason)) for name, reason in dict.fromkeys(layers))
