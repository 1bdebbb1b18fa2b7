"""The referee: it says who races on each network, shares out the time, and makes a verdict of each race."""

import math
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from mlgo.acl.files import WorkGroups
from mlgo.acl.rules import crash, obeyed
from mlgo.benches.base import Application, Bench, Deployment, DeviceLostError, LayerBench, Offer, Request
from mlgo.collect.progress import Listener, Progress
from mlgo.collect.race import FEWEST_ROUNDS, Lineup, Race
from mlgo.errors import MlgoError
from mlgo.gemm.config import ACL_DEFAULT, Candidate, config_obstacle
from mlgo.gemm.ip import Reader
from mlgo.gemm.layers import LeftOut
from mlgo.gemm.problem import Problem
from mlgo.learn.completion import best_single
from mlgo.learn.dataset import dataset
from mlgo.options import BenchOptions, CollectOptions, VerifyOptions
from mlgo.shapes.suites import neighbours, variations
from mlgo.store.records import Cell, Table, Timing, Usage
from mlgo.store.verdicts import Gain, RaceResult, Search, Stop, Verdict, WholeNetwork
from mlgo.store.workload import Workload, printable_layers
from mlgo.text import printable, shape
from mlgo.trees.dotmlgo import render
from mlgo.trees.load import Chooser

_LEAST_KNOWN = 0.5  # of the network's arithmetic, for its best single candidate to count as known

_NO_CELLS = "the bench has no time for its baseline or for the file's choice"
_TOO_SLOW = "too slow to race in the time: give a larger --budget"
_UNSEEN_SHAPES, _DRAWN_FOR_VALID = 8, 200
_UNSEEN_SHARE, _MOST_UNSEEN_SHARE = 0.2, 0.5  # of the time: for their rounds, and with their builds too
_TUNED_WEIGHT = 3  # a network that has just been tuned gets this many times the time of any other


@dataclass(frozen=True, slots=True)
class Window:
    """When to stop racing if there is an interval, and when to stop regardless, by the bench's clock."""

    enough: float
    deadline: float = math.inf

    def part(self, share: float, now: float) -> "Window":
        """A share of what is left. It may still run to the deadline to get an interval."""
        return replace(self, enough=now + share * (self.enough - now))


@dataclass(frozen=True, slots=True)
class Entrant:
    """A network of one data type, and the trees that are to race on it."""

    network: Workload
    trees: Chooser | str  # or the reason why there are none
    # The choices of the file that the trees would replace. Where one is missing, that is the baseline.
    incumbents: Mapping[Problem, Candidate] | None = None
    is_tuned: bool = False  # in this run


@dataclass(frozen=True, slots=True)
class Contest:
    """What came of one entrant."""

    network: Workload
    verdict: Verdict  # of its trees as they entered
    race: Race | None = None
    news: Sequence[Cell] = ()  # failures, for the store
    unseen: Race | None = None  # on shapes that training never saw

    @property
    def unseen_losses(self) -> list[tuple[Problem, str]]:
        """The new shapes on which the trees were slower than the baseline, with their choices."""
        raced = self.verdict.unseen.problems if self.verdict.unseen else ()
        return [(x.problem, x.candidate) for x in raced if x.loses and x.gain]


class Referee:
    """Holds the races on one bench."""

    def __init__(
        self,
        bench: Bench,
        options: CollectOptions | VerifyOptions,
        work_groups: WorkGroups,
        listener: Listener,
    ) -> None:
        """Real layers run with `work_groups`, and are tuned where those have no row."""
        self._bench, self._options, self._seed = bench, options, options.seed
        self._level = options.level if isinstance(options, CollectOptions) else CollectOptions.level
        self._work_groups, self._listener = work_groups, listener
        self._description, self._clock = bench.describe(), bench.clock
        self._started, self._end, self._cells = 0.0, 0.0, 0

    def hold(self, entrants: Sequence[Entrant], table: Table, window: Window) -> list[Contest]:
        """A race for each entrant, in turn. The first of each data type also tries some new shapes.

        `table` has the stored timings, which only size a race and nominate the best single candidate.
        """
        self._started, self._end = self._clock(), window.enough
        weights = [_TUNED_WEIGHT if entrant.is_tuned else 1 for entrant in entrants]
        contests: list[Contest] = []
        for number, entrant in enumerate(entrants):
            network = entrant.network
            is_first = all(other.network.dtype != network.dtype for other in contests)
            part = window.part(weights[number] / sum(weights[number:]), self._clock())
            try:
                contests.append(self._contest(entrant, table, part, with_unseen=is_first))
            except DeviceLostError as error:
                contests.append(_unraced(network, str(error)))
        return contests

    def deployed(self, network: Workload, verdict: Verdict, trees: Chooser) -> tuple[Verdict, WorkGroups]:
        """A verdict with what else the file means for a network's real layers, and their work-group sizes."""
        with suppress(DeviceLostError):  # the verdict stands without
            if verdict.layers and (application := self._application(network, trees)):
                raced = {x.problem: x.candidate for x in verdict.race.problems}
                found = application.deployment(verdict.dtype, raced)
                return _with_deployment(verdict, found), found.work_groups
        return verdict, {}

    def _application(self, network: Workload, trees: Chooser) -> Application | None:
        if not (trees.forest and isinstance(self._bench, LayerBench)):
            return None
        self._bench.use_layers(network.layers)
        file = render({(self._description.setup.ip, trees.dtype): trees.forest})
        return self._bench.application(file, self._work_groups)

    def _contest(self, entrant: Entrant, table: Table, window: Window, *, with_unseen: bool) -> Contest:
        network, trees, usage = entrant.network, entrant.trees, entrant.network.problems
        if isinstance(trees, str):
            return _unraced(network, trees)
        bench = self._application(network, trees) or self._bench
        inspected = bench.inspect(dict.fromkeys(usage, ()))
        runnable = {problem: use for problem, use in usage.items() if not inspected[problem].obstacle}
        single = _best_single(bench, runnable, table, self._options)
        entered = _lineups(bench, runnable, trees, single)
        if entrant.incumbents is not None:
            entered = _with_incumbents(bench, entered, entrant.incumbents)
        # Racing the whole network matters more than the comparison with a single candidate.
        also_raced = single if self._affordable(entered, single, table, window) == entered else None
        lineups = self._affordable(entered, also_raced, table, window)
        raced, reasons = {x.problem for x in lineups}, {x.problem: _TOO_SLOW for x in entered}
        skipped = (
            LeftOut(name, inspected[problem].obstacle or reasons.get(problem, _NO_CELLS))
            for problem, use in usage.items()
            if problem not in raced
            for name in use.names or [shape(problem)]
        )
        verdict = Verdict(
            network=network.name,
            dtype=network.dtype,
            race=RaceResult(reason="every problem had to be left out", stop=Stop.ALL_LEFT_OUT),
            left_out=printable_layers((*network.left_out, *skipped)),
        )
        if not lineups:
            return Contest(network, verdict)
        known = {*usage, *(table.times if trees.trained_on is None else trees.trained_on)}
        unseen = self._unseen(entrant, trees, sorted(raced), known, table) if with_unseen else []
        others = _lineups(bench, dict.fromkeys(unseen, Usage()), trees, single)
        named = window.part(1 - self._unseen_share(others, window), self._clock())
        race = self._race(bench, lineups, also_raced, named)
        result, news = race.result(), _news(race, table)
        timed = {x.problem for x in result.problems if x.baseline_us}
        verdict = replace(
            verdict,
            race=result,
            search=_search(lineups, inspected[lineups[0].problem].offer.levels[self._level], table),
            baseline_is_single=not any(inspected[problem].baseline for problem in raced),
            ignored=sum(lineup.choice != trees.choose(lineup.problem) for lineup in lineups),
            layers=sum(x.problem in timed for x in network.layers) if bench is not self._bench else 0,
        )
        if not (others and result.gain):
            return Contest(network, verdict, race, news)
        if window.deadline < math.inf:  # what is left after this window is the other networks'
            window = Window(window.enough, window.enough)
        further = self._race(bench, others, None, window)
        verdict = replace(verdict, unseen=further.result())
        return Contest(network, verdict, race, news + _news(further, table), further)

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
            times = (ran.get(c, baseline_us) for c in {x.baseline, x.incumbent, x.choice, single} if c)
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
        now, end = self._clock(), self._end
        done = (now - self._started) / (max(end, now) - self._started)
        self._listener.progress(Progress(self._description.setup, self._cells, done, max(end - now, 0)))

    def _unseen(
        self, entrant: Entrant, trees: Chooser, problems: Sequence[Problem], known: set[Problem], table: Table
    ) -> list[Problem]:
        """Some problems that training never saw: near `problems`, unless the bench has a list of its own.

        Those of `tune` are the same in every run, so that a file settles. It is mended on them, so a race
        that only checks a file draws others.
        """
        seed = self._seed
        if entrant.incumbents is None:
            seed, known = seed + 1, known | {problem for problem, _ in table.lost}
        if self._description.is_users:
            drawn = variations(problems, _DRAWN_FOR_VALID, known, seed)
            inspected = self._bench.inspect(dict.fromkeys(drawn, ()))
            return [p for p in drawn if not inspected[p].obstacle and trees.choose(p)][:_UNSEEN_SHAPES]
        if (recorded := self._description.recorded) is None:
            return neighbours(problems, _UNSEEN_SHAPES, known, seed)
        others = [p for p in recorded if p.dtype == problems[0].dtype and p not in known]
        return random.Random(seed).sample(others, min(len(others), _UNSEEN_SHAPES))


def _unraced(network: Workload, reason: str) -> Contest:
    race, left_out = RaceResult(reason=printable(reason)), printable_layers(network.left_out)
    return Contest(network, Verdict(network=network.name, dtype=network.dtype, race=race, left_out=left_out))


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
    if description.is_users:  # such a choice does race, and fails: exported code would give it too
        return lineups
    inspected = bench.inspect({x.problem: (x.baseline, x.choice) for x in lineups})
    return [x for x in lineups if inspected[x.problem].forms.keys() >= {x.baseline, x.choice}]


def _with_incumbents(
    bench: Bench, lineups: Sequence[Lineup], incumbents: Mapping[Problem, Candidate]
) -> list[Lineup]:
    """The lineups with their incumbents. For one that the bench cannot run, that is the baseline."""
    inspected = bench.inspect({x.problem: [incumbents.get(x.problem, x.baseline)] for x in lineups})
    return [replace(x, incumbent=next(iter(inspected[x.problem].forms), x.baseline)) for x in lineups]


def _news(race: Race, table: Table) -> list[Cell]:
    """A race's failures that the store lacks. On a new problem, the baseline's time shows what does run."""
    failures = [x for x in race.failures() if table.times.get(x.problem, {}).get(x.candidate) != math.inf]
    if not (new := {cell.problem for cell in failures} - table.times.keys()):
        return failures
    raced = [x for x in race.result().problems if x.problem in new]
    timed = [Cell(x.problem, x.baseline, Timing(x.baseline_us)) for x in raced if x.baseline_us]
    return failures + timed


def _with_deployment(verdict: Verdict, found: Deployment) -> Verdict:
    accounted = {name for name, _ in found.fixed_us} | {layer.name for layer in found.untimed}
    left_out = (*(layer for layer in verdict.left_out if layer.name not in accounted), *found.untimed)
    verdict = replace(verdict, programs=found.programs, surprises=tuple(map(printable, found.surprises)))
    gain, baseline_us = verdict.race.gain, verdict.race.baseline_us
    if not (gain and baseline_us):
        return verdict
    fixed_us = sum(time_us for _, time_us in found.fixed_us)

    def diluted(ratio: float) -> float:
        return (baseline_us + fixed_us) / (baseline_us / ratio + fixed_us)

    overall = Gain(diluted(gain.ratio), gain.low and diluted(gain.low), gain.high and diluted(gain.high))
    whole = WholeNetwork(fixed_layers=len(found.fixed_us), fixed_us=fixed_us, gain=overall)
    return replace(verdict, left_out=printable_layers(left_out), whole=whole)


def _best_single(
    bench: Bench, usage: Mapping[Problem, Usage], stored: Table, options: BenchOptions
) -> Candidate | None:
    """The candidate with the least total time on `usage`; None if too little of that has been timed."""
    description = bench.describe()
    times = stored.times if description.on_device else _every_cell(bench, usage)
    known = {problem: times[problem] for problem in usage if problem in times}
    work = {problem: problem.work * use.count for problem, use in usage.items()}
    if known and sum(work[problem] for problem in known) >= _LEAST_KNOWN * sum(work.values()):
        dtype, reader = next(iter(usage)).dtype, options.reader or description.setup.reader
        with suppress(MlgoError):  # no candidate is left to choose from
            data = dataset(
                Table(known, dict(usage), wrong=stored.wrong), dtype, reader, not options.no_images
            )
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


def _search(lineups: Sequence[Lineup], offered: Sequence[Candidate], table: Table) -> Search | None:
    rows = [(x, table.times.get(x.problem, {})) for x in lineups]
    if not (timed := [(x, row) for x, row in rows if row.get(x.baseline, math.inf) < math.inf]):
        return None
    baseline_us = sum(x.usage.count * row[x.baseline] for x, row in timed)
    best_us = sum(x.usage.count * min(row.values()) for x, row in timed)
    tried = sum(any(candidate in row for _, row in rows) for candidate in offered)
    return Search(offered=len(offered), tried=tried, headroom=baseline_us / best_us, noise=table.noise)
