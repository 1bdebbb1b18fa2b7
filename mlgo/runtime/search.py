"""Tunes one problem: its configs, starting from its neighbours', and then the winner's work-group size.

Where the trees cover the problem, it only times their shortlist.
"""

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain

from mlgo import interrupts
from mlgo.benches.base import Request
from mlgo.benches.opencl.bench import KernelBench
from mlgo.collect.grid import Grid
from mlgo.collect.knockout import BRIEF, Depth, knock_out, next_field
from mlgo.collect.progress import Budget, Summary
from mlgo.collect.recorder import Recorder, heat
from mlgo.errors import MlgoError
from mlgo.gemm.config import Candidate, Level
from mlgo.gemm.neighbours import CLOSE, NEAREST, Neighbours
from mlgo.gemm.problem import Problem
from mlgo.shapes.suites import assorted_problems
from mlgo.store.records import SearchResult, Usage
from mlgo.store.standings import Standings, standings_of
from mlgo.store.store import Store

_WAVE = 32  # configs asked for at once, which keeps parallel builds busy
_FEWEST_SIMILAR, _SIMILAR_SHARE = 8, 1 / 8  # of a level's configs, those most like the best may beat it
_CONTENDER = 1.25  # times a neighbour's best; a config that was slower there is unlikely to win here
_WORTH_A_BUILD = 1.05  # a config in use stays unless it takes this many times as long as a new one
_REPAYING_RUNS = 2000  # a build that takes longer than so many runs is made only for the usual configs
_BUILD_MARGIN = 2  # a bench shares a build's price among parallel builds, yet each takes its whole time

_FEW_HEATS = Depth(BRIEF.enough, 5)  # of a shortlist

_CONFIG_SHARE = 0.75  # of the budget; the rest is for the winner's work-group size
_SWEEP_SHARE = 0.8  # of the time for either; the rest is for their knockout
_CLEAR_WIN = 0.98  # another launch must take less than this share of the derived one's time
_LAUNCHES_A_HEAT = 8  # beside the derived one
_PATIENCE_S = 0.15  # with a budget, a sweep of launches ends at a heat with no win, this long after the last
_MOST_LAUNCHES = 256  # with a budget


def _worth_building(bench: KernelBench, request: Request, best_us: float) -> bool:
    """Whether a slightly better kernel would repay its build. On a quick product it would not."""
    return bench.build_wait_s(request) <= _REPAYING_RUNS * best_us / 1e6


class _Heats:
    """One problem's heats, kept in memory. A rival is a config or a launch, which `request` asks for."""

    def __init__(
        self, bench: KernelBench, request: Callable[[str], Request], known: Mapping[str, float] = {}
    ) -> None:
        """The times that are `known` are on one scale, and count as one heat."""
        self._bench, self._request, self._draw = bench, request, random.Random(0)
        self.timings = {rival: {0: time_us} for rival, time_us in known.items()}
        self.standings = standings_of(self.timings)

    def due(self, depth: Depth) -> list[str]:
        return next_field(self.standings, self.timings, self.standings.noise, depth)

    def hold(self, field: Iterable[str], deadline: float) -> bool:
        """Hold a heat, and say whether there was time for all of it."""
        requests = list(map(self._request, dict.fromkeys(field)))
        cells = list(self._bench.measure(heat(requests, self._draw), deadline))
        if len(cells) < len(requests):
            return False
        for cell in cells:
            self.timings.setdefault(cell.launch or cell.candidate, {})[cell.heat] = cell.time_us
        self.standings = standings_of(self.timings)
        return True


@interrupts.deferred()
def time_shortlist(
    bench: KernelBench, problem: Problem, answer: str, shortlist: Sequence[str], deadline: float
) -> SearchResult | None:
    """Hold a few heats of the trees' `answer`, the default and a shortlist. None if none could be held."""
    inspection = bench.inspect({problem: ()})[problem]
    if inspection.obstacle or not (default := inspection.offer.default):
        return None
    labels = list(map(Candidate, (answer, default, *shortlist)))
    forms = bench.inspect({problem: labels})[problem].forms
    field: list[str] = list({forms[label]: label for label in reversed(labels)}.values())  # one of each twin
    heats = _Heats(bench, lambda label: Request(problem, Candidate(label)))
    while field and heats.hold(field, deadline):
        field = heats.due(_FEW_HEATS)
    standings = heats.standings
    if not (winner := standings.winner(heats.timings, (answer, default), standings.noise)):
        return None
    return SearchResult(winner, None, standings.times[winner], "shortlist", complete=False, budget=0)


class ProblemTuner:
    """Tunes one problem. Of what is in the store, only close rivals are timed again."""

    def __init__(
        self,
        bench: KernelBench,
        store: Store,
        problem: Problem,
        level: Level,
        leads: Sequence[str],
        searches: Mapping[Problem, SearchResult],
    ) -> None:
        """`leads` are the configs to time first, and `searches` are those of all the tuned problems."""
        inspection = bench.inspect({problem: ()})[problem]
        if inspection.obstacle:
            raise MlgoError(f"{problem} is too large to tune: {inspection.obstacle}")
        self._bench, self._store, self._problem, self._level = bench, store, problem, level
        self._clock, self._earlier, offer = bench.clock, searches.get(problem), inspection.offer
        defaults = {problem.dtype: offer.default} if offer.default else {}
        self._setup = setup = store.register(bench.describe().setup, defaults)
        store.set_usage(setup, store.table(setup, [problem]).usage or {problem: Usage()})
        self._hung = store.hung_candidates(setup)
        # The application builds these in any case.
        self._in_use = {search.candidate for p, search in searches.items() if p.dtype == problem.dtype}
        tuned = Neighbours(searches)
        neighbours, close = tuned.nearest(problem, NEAREST), tuned.nearest(problem, NEAREST, CLOSE)
        self._is_first = not neighbours
        earlier = self._earlier and self._earlier.candidate
        first = [Candidate(label) for label in (earlier, *leads, offer.default) if label]
        self._leads = [lead for lead in first if lead not in self._hung] or first
        self._usual, self._offered = offer.levels["rapid"], offer.levels[level]
        self._foreseen = offer.levels["rapid" if level == "rapid" else "normal"]

        known = store.table(setup, [problem, *neighbours]).times
        # Each config's time over the best, on the nearest neighbour that tried it.
        self._ratios: dict[Candidate, float] = {}
        self._lost = set(self._hung)  # unlikely to win here
        for neighbour in neighbours:
            times = known.get(neighbour, {})
            if (best := min(times.values(), default=math.inf)) < math.inf:
                for label in times.keys() - self._ratios.keys():
                    self._ratios[Candidate(label)] = times[label] / best
                    if neighbour in close and times[label] > _CONTENDER * best:
                        self._lost.add(label)

        candidates = chain(self._leads, self._offered, self._ratios, map(Candidate, known.get(problem, ())))
        self._grid = Grid(bench, {problem: Usage()}, list(candidates))

    def run(self, budget: float, started: float) -> SearchResult:
        """A whole search. It times one config even past its budget, since there must be an answer."""
        candidate, complete = self._best_config(started + budget * _CONFIG_SHARE, insist=True)
        assert candidate
        launch, gain, swept = self._best_launch(candidate, started + budget)
        if not (launch or swept) and self._earlier and self._earlier.candidate == candidate:
            launch = self._earlier.launch  # there was no time to show that it no longer wins
        time_us = self._times[candidate] / gain
        return self._keep(SearchResult(candidate, launch, time_us, self._level, complete and swept, budget))

    def run_briefly(self, budget: float, started: float) -> SearchResult | None:
        """A search of configs alone, since neighbours cannot use a launch. None if there was no time."""
        candidate, _ = self._best_config(started + budget, insist=False)
        if candidate is None:
            return None
        return self._keep(SearchResult(candidate, None, self._times[candidate], self._level, False, budget))

    def _keep(self, search: SearchResult) -> SearchResult:
        self._store.add_search(self._setup, self._problem, search)
        return search

    @property
    def _times(self) -> Mapping[str, float]:
        return self._grid.standings[0].times

    @interrupts.deferred()
    def _best_config(self, deadline: float, *, insist: bool) -> tuple[Candidate | None, bool]:
        """The winner, and whether the search is complete. With no deadline, it times every config.

        With `insist`, one config is timed even past the deadline. Otherwise there may be no winner.
        """
        grid, budget = self._grid, Budget(max(deadline - self._clock(), 0), math.inf, self._clock)
        summary = Summary(self._bench.describe().setup, self._setup)
        with closing(Recorder(self._bench, self._store, summary, seed=0)) as recorder:
            recorder.load(grid)
            complete = self._sweep(recorder, budget.part(_SWEEP_SHARE))
            for lead in self._untimed(self._leads):
                if insist and not grid.runners(0):
                    recorder.run_heats(grid, [(0, [grid.columns[lead]])], budget.inner(math.inf, math.inf))
            knock_out(recorder, grid, budget, BRIEF)
        if winner := grid.standings[0].winner(grid.runners(0), self._leads, grid.noise):
            return Candidate(winner) if math.isinf(deadline) else self._or_one_in_use(winner), complete
        if insist or complete:
            first, *_ = *summary.failures, *self._store.cells(self._setup, [self._problem])
            raise MlgoError(f"no config ran on {self._problem}; the first gave {first.result}")
        return None, False

    def _sweep(self, recorder: Recorder, budget: Budget) -> bool:
        """Give the configs that might win their first timings, and say whether there was time for all."""
        grid, unlimited = self._grid, math.isinf(budget.seconds)
        if self._is_first:  # so that later searches find their kernels built
            problems = [self._problem, *assorted_problems(self._problem.dtype)]
            self._bench.prepare(problems, self._foreseen, (budget.started + budget.deadline) / 2)
        while waiting := self._untimed(self._by_promise(self._offered) if unlimited else self._likely()):
            # The leads go alone, since a first time lets clear losers stop at one run.
            leads = [candidate for candidate in waiting if candidate in self._leads]
            wave = leads or [candidate for candidate in waiting if self._fits(candidate, budget.deadline)]
            changes = grid.changes
            recorder.measure(grid, [(0, grid.columns[candidate]) for candidate in wave[:_WAVE]], budget)
            if grid.changes == changes:
                return False
        return True

    def _or_one_in_use(self, winner: str) -> Candidate:
        """The fastest config that is already in use, if the winner is not worth a build of its own."""
        in_use = self._grid.standings[0].ranked(c for c in self._grid.runners(0) if c in self._in_use)
        good = [c for c in in_use if self._times[c] <= _WORTH_A_BUILD * self._times[winner]]
        return Candidate(good[0] if good and winner not in good else winner)

    def _likely(self) -> list[Candidate]:
        """The configs that might win: neighbours' contenders, the bench's first, and those like the best."""
        best = min(self._grid.runners(0), key=self._times.__getitem__, default=self._leads[0])
        count = max(_FEWEST_SIMILAR, int(_SIMILAR_SHARE * len(self._offered)))
        similar = sorted(self._offered, key=lambda candidate: _differences(candidate, best))[:count]
        contenders = sorted(candidate for candidate, ratio in self._ratios.items() if ratio <= _CONTENDER)
        contenders = [c for c in contenders if c in self._foreseen or self._pays(c)]
        others = filter(self._pays, similar)
        return self._by_promise(c for c in (*contenders, *self._usual, *others) if c not in self._lost)

    def _pays(self, candidate: Candidate) -> bool:
        """Whether a config is worth its build. The first search's builds serve all later ones too."""
        best_us = min(self._times.values(), default=0)
        return self._is_first or _worth_building(self._bench, Request(self._problem, candidate), best_us)

    def _by_promise(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """The leads; then the configs that ran on neighbours, and so are built; new ones; and failed ones."""

        def rank(candidate: Candidate) -> tuple[int, float]:
            if candidate in self._hung:
                return 3, 0
            if (ratio := self._ratios.get(candidate)) is None:
                return 1, 0
            return 2 if math.isinf(ratio) else 0, ratio

        return [*self._leads, *sorted(candidates, key=rank)]

    def _fits(self, candidate: Candidate, deadline: float) -> bool:
        """Whether its build would end in time. One that is cut off only takes the cores from what follows."""
        build_s = 0 if candidate in self._ratios else self._bench.describe().costs.overhead_s(candidate)
        return self._clock() + _BUILD_MARGIN * build_s < deadline

    def _untimed(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """The first of each form. Twins come to the same code and launch, so one timing serves them all."""
        grid = self._grid
        columns = (grid.columns[candidate] for candidate in candidates if candidate not in self._times)
        return [grid.candidates[column] for column in grid.distinct(0, columns)]

    def _best_launch(self, candidate: Candidate, deadline: float) -> tuple[str | None, float, bool]:
        """A launch that beats the bench's own, if any; by what factor; and whether the search is complete."""
        if not (launches := self._bench.launches(self._problem, candidate, self._level)):
            return None, 1.0, True
        derived, *rivals = launches
        if deadline < math.inf:
            requests = (Request(self._problem, candidate, launch=x) for x in rivals[:_MOST_LAUNCHES])
            best_us = self._times[candidate]
            rivals = [r.launch for r in requests if r.launch and _worth_building(self._bench, r, best_us)]
        known = self._store.launches(self._setup, self._problem, candidate)
        search = LaunchSearch(self._bench, Request(self._problem, candidate), derived, known)
        winner, complete = search.run(rivals, deadline)
        times = search.standings.times
        self._store.add_launches(self._setup, self._problem, candidate, times)
        return winner, times[derived] / times[winner] if winner else 1.0, complete


def _differences(a: Candidate, b: Candidate) -> int:
    return (a.kind != b.kind) + sum(value != b.parameters.get(name) for name, value in a.parameters.items())


class LaunchSearch:
    """The search among one cell's launches. Its baseline is the derived one."""

    def __init__(self, bench: KernelBench, cell: Request, derived: str, known: Mapping[str, float]) -> None:
        self._bench, self._derived = bench, derived
        self._heats = _Heats(bench, lambda launch: replace(cell, launch=launch), known)

    @property
    def standings(self) -> Standings:
        return self._heats.standings

    def run(self, rivals: Sequence[str], deadline: float) -> tuple[str | None, bool]:
        """The launch that clearly beats the derived one, if any, and whether the search is complete."""
        now = self._bench.clock()
        swept = self._sweep(rivals, now + (deadline - now) * _SWEEP_SHARE)
        while field := self._heats.due(BRIEF):
            if not self._hold_heat(field, deadline):
                break
        times, heats = self.standings.times, self.standings.heats
        winner = self.standings.winner(times, [self._derived], self.standings.noise)
        if winner and heats[winner] > 1 and times[winner] < _CLEAR_WIN * times[self._derived] < math.inf:
            return winner, swept
        return None, swept and not field

    def _sweep(self, rivals: Sequence[str], deadline: float) -> bool:
        """Give `rivals` their first timings. False if the deadline came while they might still win."""
        untried = [launch for launch in rivals if launch not in self._heats.timings]
        won_at = self._bench.clock()
        for first in range(0, len(untried), _LAUNCHES_A_HEAT):
            leaders = self.standings.ranked(self._heats.timings)[:1] or [self._derived]
            if not self._hold_heat(untried[first : first + _LAUNCHES_A_HEAT], deadline):
                return False
            if min(self.standings.times.values()) < _CLEAR_WIN * self.standings.times[leaders[0]]:
                won_at = self._bench.clock()
            elif deadline < math.inf and self._bench.clock() > won_at + _PATIENCE_S:
                break
        return True

    def _hold_heat(self, field: Sequence[str], deadline: float) -> bool:
        return self._heats.hold([self._derived, *field], deadline)
