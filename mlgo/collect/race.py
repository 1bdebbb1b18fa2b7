"""The race: fresh timings of a file's choices against the baseline, in rounds of heats, and its verdict.

A winner is picked for its low time, so the timings that chose it cannot also score it. No time here comes
from the store, and none goes into it.
"""

import math
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import scipy
from numpy.typing import NDArray

from mlgo.acl.files import WorkGroups
from mlgo.acl.rules import crash, obeyed
from mlgo.benches.base import Application, Bench, DeviceLostError, LayerBench, Offer, Request
from mlgo.collect.progress import Listener, Progress
from mlgo.collect.recorder import heat
from mlgo.errors import MlgoError
from mlgo.gemm.config import ACL_DEFAULT, Candidate, config_obstacle
from mlgo.gemm.ip import Reader
from mlgo.gemm.layers import LeftOut
from mlgo.gemm.problem import Problem
from mlgo.learn.completion import best_single
from mlgo.learn.dataset import dataset
from mlgo.options import BenchOptions, CollectOptions, VerifyOptions
from mlgo.shapes.suites import neighbours
from mlgo.shapes.workload import Workload
from mlgo.store.records import Cell, Table, Timing, Usage
from mlgo.store.verdicts import Gain, RacedProblem, RaceResult, Search, Stop, Verdict
from mlgo.text import count, printable, shape
from mlgo.trees.dotmlgo import render
from mlgo.trees.load import Chooser

_CONFIDENCE = 0.95

FEWEST_ROUNDS = 3  # for an interval; with two, it would be 13 standard errors wide
_TRUSTED_ROUNDS = 8  # before an interval may count as narrow, since a few rounds can agree by luck
_MOST_ROUNDS = 100  # beyond this, what still differs from race to race is not noise that rounds can remove
_NARROW = 0.01  # of the gain, either way

_CellKey = tuple[Problem, str]

_LEAST_KNOWN = 0.5  # of the network's arithmetic, for its best single candidate to count as known

_NO_CELLS = "the bench has no time for its baseline or for the file's choice"
_TOO_SLOW = "too slow to race in the time: give a larger --budget"
_UNSEEN_SHAPES = 8
_UNSEEN_SHARE, _MOST_UNSEEN_SHARE = 0.2, 0.5  # of the time: for their rounds, and with their builds too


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


class Race:
    """One race of some lineups."""

    def __init__(self, bench: Bench, lineups: Sequence[Lineup], single: Candidate | None, seed: int) -> None:
        """`single`, the best single candidate, runs on every problem too."""
        self._bench, self._lineups, self._single = bench, lineups, single
        on_device = bench.describe().on_device  # a table's times are the same in every round
        self._fewest_rounds, self._most_rounds = (FEWEST_ROUNDS, _MOST_ROUNDS) if on_device else (1, 1)
        self._random = random.Random(seed)
        # Candidates of equal form are the same code. One timing serves them all, so they cannot differ.
        self._timed_as: dict[_CellKey, Candidate] = {}
        rivals = {x.problem: [c for c in (x.baseline, x.choice, single) if c] for x in lineups}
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

    def failed_choices(self) -> list[Cell]:
        """The file's choices that failed where the baseline ran, on a device that still works."""
        return [
            replace(failed, candidate=x.choice)
            for x in self._lineups
            if (failed := self._failures.get((x.problem, self._timed_as[x.problem, x.choice])))
            and not (self._lost or self._failure(x.problem, x.baseline))
        ]

    def result(self) -> RaceResult:
        """The result so far."""
        if reason := self._why_no_times():
            untimed, stop = tuple(map(_untimed, self._lineups)), None if self._lost else Stop.OUT_OF_TIME
            return RaceResult(problems=untimed, rounds=self.rounds, reason=reason, stop=stop)
        result = RaceResult(problems=tuple(map(self._raced, self._lineups)), rounds=self.rounds)
        if failed := [raced for raced in result.problems if raced.loses and raced.file_failure]:
            first = f"first {failed[0].candidate} on {failed[0].problem}: {failed[0].file_failure}"
            return replace(result, reason=f"its choice failed on {count(len(failed), 'problem')}, {first}")

        counted = [x for x in self._lineups if not self._failure(x.problem, x.baseline)]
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

    def _finished(self) -> bool:
        if self._lost or self.rounds >= self._most_rounds:
            return True
        if self.rounds < _TRUSTED_ROUNDS:
            return False
        found = self.result().gain
        return not (found and found.low) or found.ratio / found.low <= 1 + _NARROW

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
        failures = {x.problem: why for x in self._lineups if (why := self._failure(x.problem, x.baseline))}
        for lineup in self._lineups:
            if lineup.problem in failures and self._times_of(lineup.problem, lineup.baseline):
                self._lost = f"the baseline ran on {lineup.problem}, and then gave {failures[lineup.problem]}"
        if not self._lost and len(failures) == len(self._lineups):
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

    def _rounds(self, lineups: Sequence[Lineup], pick: Callable[[Lineup], Candidate]) -> Rounds:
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


def _lineups(
    bench: Bench, usage: Mapping[Problem, Usage], chooser: Chooser, single: Candidate | None
) -> list[Lineup]:
    """Who races on each problem that has both cells. Where the bench has no baseline, `single` stands in."""
    description, lineups = bench.describe(), []
    for problem, inspection in bench.inspect(dict.fromkeys(usage, ())).items():
        if inspection.obstacle or not (baseline := inspection.baseline or single):
            continue
        choice = chooser.choose(problem)
        if isinstance(bench, Application):
            choice = bench.choice(problem, choice)
        elif not (choice and _runs(choice, problem, inspection.offer, description.setup.reader)):
            choice = baseline
        lineups.append(Lineup(problem, usage[problem], baseline, choice))
    if description.rules_out:  # such a choice does race, and fails: exported code would give it too
        return lineups
    inspected = bench.inspect({x.problem: (x.baseline, x.choice) for x in lineups})
    return [x for x in lineups if inspected[x.problem].forms.keys() >= {x.baseline, x.choice}]


def _best_single(
    bench: Bench, usage: Mapping[Problem, Usage], stored: Table, options: BenchOptions
) -> Candidate | None:
    """The candidate with the least total time on `usage`; None if too little of that has been timed."""
    description = bench.describe()
    times = stored.times if description.on_device else _every_cell(bench, usage)
    known = {problem: times[problem] for problem in usage if problem in times}
    flops = {problem: problem.flops * use.count for problem, use in usage.items()}
    if known and sum(flops[problem] for problem in known) >= _LEAST_KNOWN * sum(flops.values()):
        dtype, reader = next(iter(usage)).dtype, options.reader or description.setup.reader
        with suppress(MlgoError):  # no candidate is left to choose from
            data = dataset(Table(known, dict(usage)), dtype, reader, not options.no_images)
            return data.candidates[best_single(data.matrix.shapes, data.matrix.times, data.matrix.weights)]
    return None


def _runs(choice: Candidate, problem: Problem, offer: Offer, reader: Reader) -> bool:
    """Whether the file's reader would run this answer, and not fall back on its baseline."""
    if choice == ACL_DEFAULT:
        return offer.default == ACL_DEFAULT
    if not choice.config:
        return True
    if reader == "acl":
        return obeyed(choice.config, problem.dtype) or bool(crash(choice.config, problem.dtype))
    return not config_obstacle(choice.config, problem.dtype)


def _every_cell(bench: Bench, usage: Mapping[Problem, Usage]) -> dict[Problem, dict[str, float]]:
    """All the times of a recorded bench. A cell that it lacks counts as failed."""
    times: dict[Problem, dict[str, float]] = {problem: {} for problem in usage}
    inspected = bench.inspect(dict.fromkeys(usage, ()))
    requests = [Request(p, c) for p in usage for c in inspected[p].offer.levels["exhaustive"]]
    for cell in bench.measure(requests, math.inf):
        times[cell.problem][cell.candidate] = cell.time_us
    return times


@dataclass(frozen=True, slots=True)
class Window:
    """When to stop racing if there is an interval, and when to stop regardless, by the bench's clock."""

    enough: float
    deadline: float = math.inf

    def part(self, share: float, now: float) -> "Window":
        """A share of what is left. It may still run to the deadline to get an interval."""
        return replace(self, enough=now + share * (self.enough - now))


class Referee:
    """Holds the races on one bench."""

    def __init__(
        self, bench: Bench, options: CollectOptions | VerifyOptions, window: Window, listener: Listener
    ) -> None:
        self._bench, self._options, self._seed = bench, options, options.seed
        self._level = options.level if isinstance(options, CollectOptions) else CollectOptions.level
        self._window, self._listener = window, listener
        self._description, self._clock = bench.describe(), bench.clock
        self._started, self._cells = self._clock(), 0
        self.failed_choices: list[Cell] = []  # on the network's own problems

    def verdicts(
        self,
        workload: Workload,
        choosers: Mapping[str, Chooser | str],
        table: Table,
        work_groups: WorkGroups,
    ) -> tuple[list[Verdict], WorkGroups]:
        """A verdict for each data type in `choosers`, which gives its trees or the reason why there are none.

        `table` has the stored timings, which only size the race and nominate the best single candidate. Where
        real layers were raced, their work-group sizes are given too.
        """
        verdicts, applications = [], {}
        for number, (dtype, chooser) in enumerate(choosers.items()):
            verdict = Verdict(
                network=printable(workload.name),
                dtype=dtype,
                race=RaceResult(reason=printable(chooser) if isinstance(chooser, str) else ""),
                left_out=_printable(workload.left_out),
            )
            if isinstance(chooser, Chooser):
                usage = {problem: use for problem, use in workload.problems.items() if problem.dtype == dtype}
                window = self._window.part(1 / (len(choosers) - number), self._clock())
                try:
                    application = self._application(chooser, work_groups)
                    verdict = self._judge(application or self._bench, verdict, usage, chooser, table, window)
                    if application:
                        applications[dtype] = application
                        timed = {x.problem for x in verdict.race.problems if x.gain}
                        verdict = replace(verdict, layers=sum(x.problem in timed for x in workload.layers))
                except DeviceLostError as error:
                    verdict = replace(verdict, race=RaceResult(reason=printable(str(error))))
            verdicts.append(verdict)
        return _deployed(verdicts, applications)

    def _application(self, chooser: Chooser, work_groups: WorkGroups) -> Application | None:
        if not (chooser.forest and isinstance(self._bench, LayerBench)):
            return None
        file = render({(self._description.setup.ip, chooser.dtype): chooser.forest})
        return self._bench.application(file, work_groups)

    def _judge(
        self,
        bench: Bench,
        verdict: Verdict,
        usage: Mapping[Problem, Usage],
        chooser: Chooser,
        table: Table,
        window: Window,
    ) -> Verdict:
        inspected = bench.inspect(dict.fromkeys(usage, ()))
        runnable = {problem: use for problem, use in usage.items() if not inspected[problem].obstacle}
        single = _best_single(bench, runnable, table, self._options)
        entered = _lineups(bench, runnable, chooser, single)
        lineups = self._affordable(entered, single, table, window)
        raced, reasons = {x.problem for x in lineups}, {x.problem: _TOO_SLOW for x in entered}
        skipped = (
            LeftOut(name, inspected[problem].obstacle or reasons.get(problem, _NO_CELLS))
            for problem, use in usage.items()
            if problem not in raced
            for name in use.names or [shape(problem)]
        )
        verdict = replace(verdict, left_out=verdict.left_out + _printable(skipped))
        if not lineups:
            unraced = RaceResult(reason="every problem had to be left out", stop=Stop.ALL_LEFT_OUT)
            return replace(verdict, race=unraced)
        known = {*usage, *(table.times if chooser.trained_on is None else chooser.trained_on)}
        others = _lineups(bench, dict.fromkeys(self._unseen(sorted(raced), known), Usage()), chooser, single)
        named = window.part(1 - self._unseen_share(others, window), self._clock())
        race = self._race(bench, lineups, single, named)
        self.failed_choices += race.failed_choices()
        offered = inspected[lineups[0].problem].offer.levels[self._level]
        verdict = replace(
            verdict,
            race=race.result(),
            search=_search(lineups, offered, table),
            baseline_is_single=not any(inspected[problem].baseline for problem in raced),
            ignored=sum(lineup.choice != chooser.choose(lineup.problem) for lineup in lineups),
        )
        if others and verdict.race.gain:
            verdict = replace(verdict, unseen=self._race(bench, others, None, window).result())
        return verdict

    def _affordable(
        self, lineups: list[Lineup], single: Candidate | None, table: Table, window: Window
    ) -> list[Lineup]:
        """The lineups that leave time for a verdict, by the stored times: as much of the network as fits."""
        if window.deadline == math.inf or not self._description.on_device:
            return lineups
        now = self._bench.describe()
        cost_s, worth = {}, {}
        for x in lineups:
            ran = {c: time for c, time in table.times.get(x.problem, {}).items() if time < math.inf}
            baseline_us = ran.get(x.baseline, 0)
            times = (ran.get(c, baseline_us) for c in {x.baseline, x.choice, single} if c)
            cost_s[x.problem] = sum(map(now.costs.seconds, times)) / now.devices
            worth[x.problem] = x.usage.count * baseline_us / (cost_s[x.problem] or 1)
        round_s, kept = (window.enough - self._clock()) / (FEWEST_ROUNDS + 1), set()
        for problem in sorted(worth, key=worth.__getitem__, reverse=True):
            if cost_s[problem] <= round_s:
                round_s -= cost_s[problem]
                kept.add(problem)
        return [x for x in lineups if x.problem in kept] or lineups

    def _unseen_share(self, lineups: Sequence[Lineup], window: Window) -> float:
        """The share of the time for new shapes, which may each need a build before their first round."""
        costs = self._bench.describe().costs
        builds_s = sum(costs.overhead_s(c, new_shape=True) for x in lineups for c in {x.baseline, x.choice})
        left_s = window.enough - self._clock()
        return min(_UNSEEN_SHARE + builds_s / left_s, _MOST_UNSEEN_SHARE) if left_s > 0 else _UNSEEN_SHARE

    def _race(
        self, bench: Bench, lineups: Sequence[Lineup], single: Candidate | None, window: Window
    ) -> Race:
        race = Race(bench, lineups, single, self._seed)
        race.run(window.enough, window.deadline, self._report)
        return race

    def _report(self, cells: int) -> None:
        self._cells += cells
        now, end = self._clock(), self._window.enough
        done = (now - self._started) / (max(end, now) - self._started)
        self._listener.progress(Progress(self._description.setup, self._cells, done, max(end - now, 0)))

    def _unseen(self, problems: Sequence[Problem], known: set[Problem]) -> list[Problem]:
        """Some problems that training never saw: near `problems`, unless the bench has a list of its own."""
        if (recorded := self._description.recorded) is None:
            return neighbours(problems, _UNSEEN_SHAPES, known, self._seed)
        others = [p for p in recorded if p.dtype == problems[0].dtype and p not in known]
        return random.Random(self._seed).sample(others, min(len(others), _UNSEEN_SHAPES))


def _deployed(
    verdicts: list[Verdict], applications: Mapping[str, Application]
) -> tuple[list[Verdict], WorkGroups]:
    """The verdicts on real layers with their cost at start-up, and the layers' work-group sizes."""
    work_groups: dict[str, str] = {}
    for number, verdict in enumerate(verdicts):
        if verdict.layers:
            raced = {x.problem: x.candidate for x in verdict.race.problems}
            with suppress(DeviceLostError):  # the verdict stands without a table
                found = applications[verdict.dtype].deployment(verdict.dtype, raced)
                work_groups |= found.work_groups
                surprises = tuple(map(printable, found.surprises))
                verdicts[number] = replace(verdict, programs=found.programs, surprises=surprises)
    return verdicts, work_groups


def _search(lineups: Sequence[Lineup], offered: Sequence[Candidate], table: Table) -> Search | None:
    rows = [(x, table.times.get(x.problem, {})) for x in lineups]
    if not (timed := [(x, row) for x, row in rows if row.get(x.baseline, math.inf) < math.inf]):
        return None
    baseline_us = sum(x.usage.count * row[x.baseline] for x, row in timed)
    best_us = sum(x.usage.count * min(row.values()) for x, row in timed)
    tried = sum(any(candidate in row for _, row in rows) for candidate in offered)
    return Search(offered=len(offered), tried=tried, headroom=baseline_us / best_us, noise=table.noise)


def _printable(layers: Iterable[LeftOut]) -> tuple[LeftOut, ...]:
    return tuple(LeftOut(printable(x.name), printable(x.reason), x.omission) for x in dict.fromkeys(layers))
