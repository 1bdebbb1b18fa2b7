"""Tunes one problem: its configs, starting from its neighbours', and then the winner's work-group size."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain

from mlgo.benches.base import CLEAR_LOSER, SLOWEST, Offer, Request
from mlgo.benches.opencl.bench import KernelBench
from mlgo.collect import finals
from mlgo.errors import MlgoError
from mlgo.gemm.config import Candidate, Level
from mlgo.gemm.problem import Problem
from mlgo.runtime.neighbours import CLOSE, NEAREST, Neighbours
from mlgo.shapes.suites import assorted_problems
from mlgo.store.records import Cell, SearchResult, Timing, Usage
from mlgo.store.store import Store

Searches = Mapping[Problem, SearchResult]

_WAVE = 32  # configs asked for at once, which keeps parallel builds busy
_FEWEST_SIMILAR, _SIMILAR_SHARE = 8, 1 / 8  # of a level's configs, those most like the best may beat it
_CONTENDER = 1.25  # times a neighbour's best; a config that was slower there is unlikely to win here
_WORTH_A_BUILD = 1.05  # a config in use stays unless it takes this many times as long as a new one
_REPAYING_RUNS = 2000  # a build that takes longer than so many runs is made only for the usual configs
_COMMIT_S = 0.2  # between commits, each of which costs as much as many GPU cells
_BUILD_MARGIN = 2  # a bench shares a build's price among parallel builds, yet each takes its whole time

_CONFIG_SHARE = 0.75  # of the budget; the rest is for the winner's work-group size
_SWEEP_SHARE = 0.8  # of the time for work-groups; the rest is for their final
_FINALISTS, _ROUNDS = 3, 3
_CLEAR_WIN = 0.98  # another launch must take less than this share of the derived one's time
# With a budget, a sweep stops once this many launches in a row have lost, unless they cost next to nothing.
_PATIENCE, _PATIENCE_S = 8, 0.15
_MOST_LAUNCHES = 256  # likewise


def _worth_building(bench: KernelBench, request: Request, best_us: float) -> bool:
    """Whether a slightly better kernel would repay its build. On a quick product it would not."""
    return bench.build_wait_s(request) <= _REPAYING_RUNS * best_us / 1e6


class ConfigSearch:
    """The search for one problem's config. What is in the store is not measured again, but for finalists."""

    def __init__(
        self,
        bench: KernelBench,
        store: Store,
        setup: int,
        problem: Problem,
        offer: Offer,
        level: Level,
        leads: Sequence[str],
        searches: Searches,
    ) -> None:
        self._bench, self._store, self._setup, self._problem = bench, store, setup, problem
        self._clock, self._hung = bench.clock, store.hung_candidates(setup)
        # The application builds these in any case.
        self._in_use = {search.candidate for p, search in searches.items() if p.dtype == problem.dtype}
        tuned = Neighbours(searches)
        neighbours, close = tuned.nearest(problem, NEAREST), tuned.nearest(problem, NEAREST, CLOSE)
        self._is_first = not neighbours
        earlier = searches[problem].candidate if problem in searches else None
        first = [Candidate(label) for label in (earlier, *leads, offer.default) if label]
        self._leads = [lead for lead in first if lead not in self._hung] or first
        self._usual, self._offered = offer.levels["rapid"], offer.levels[level]
        self._foreseen = offer.levels["rapid" if level == "rapid" else "normal"]
        self._held: list[Cell] = []  # failures, kept from the store until the device is seen to work
        self._due: list[Cell] = []  # for the next commit
        self._committed_at = self._clock()

        known = store.table(setup, [problem, *neighbours]).times
        self.times = {Candidate(label): time_us for label, time_us in known.get(problem, {}).items()}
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

        candidates = list(dict.fromkeys(chain(self._leads, self._offered, self._ratios, self.times)))
        self._forms = bench.inspect({problem: candidates})[problem].forms
        self._twins: dict[Hashable, list[Candidate]] = defaultdict(list)
        for candidate, form in self._forms.items():
            self._twins[form].append(candidate)

    def run(self, deadline: float, *, insist: bool) -> tuple[Candidate | None, bool]:
        """The winner, and whether the search is complete. With no deadline, it times every config.

        With `insist`, one config is timed even past the deadline. Otherwise there may be no winner.
        """
        unlimited, now = math.isinf(deadline), self._clock()
        finals_at = now + (deadline - now) * (1 - finals.SHARE)
        if self._is_first:  # so that later searches find their kernels built
            problems = [self._problem, *assorted_problems(self._problem.dtype)]
            self._bench.prepare(problems, self._foreseen, (now + finals_at) / 2)
        while waiting := self._untimed(self._by_promise(self._offered) if unlimited else self._likely()):
            # The leads go alone, since a first time lets clear losers stop at one run.
            leads = [candidate for candidate in waiting if candidate in self._leads]
            wave = leads or [candidate for candidate in waiting if self._fits(candidate, finals_at)][:_WAVE]
            if not self._time(wave, finals_at):
                break
        if insist and not self._ranked():
            for lead in self._untimed(self._leads):
                if self._time([lead], math.inf) and self._ranked():
                    break
        if not self._ranked() and (insist or not waiting):
            failure = (self._held or list(self._store.cells(self._setup, [self._problem])))[0].result
            raise MlgoError(f"no config ran on {self._problem}; the first gave {failure}")
        ranked = self._finals(deadline) or self._ranked()
        if ranked and not unlimited:
            good = (c for c in ranked if self.times[c] <= _WORTH_A_BUILD * self.times[ranked[0]])
            ranked = [twin for c in good for twin in self._twins_of(c) if twin in self._in_use] or ranked
        return next(iter(ranked), None), not waiting

    def _likely(self) -> list[Candidate]:
        """The configs that might win: neighbours' contenders, the bench's first, and those like the best."""
        best = next(iter(self._ranked()), self._leads[0])
        count = max(_FEWEST_SIMILAR, int(_SIMILAR_SHARE * len(self._offered)))
        similar = sorted(self._offered, key=lambda candidate: _differences(candidate, best))[:count]
        contenders = sorted(candidate for candidate, ratio in self._ratios.items() if ratio <= _CONTENDER)
        contenders = [c for c in contenders if c in self._foreseen or self._pays(c)]
        others = filter(self._pays, similar)
        return self._by_promise(c for c in (*contenders, *self._usual, *others) if c not in self._lost)

    def _pays(self, candidate: Candidate) -> bool:
        """Whether a config is worth its build. The first search's builds serve all later ones too."""
        best_us = min(self.times.values(), default=0)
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
        return self._distinct(c for c in candidates if c not in self.times)

    def _ranked(self) -> list[Candidate]:
        """The candidates that ran, fastest first."""
        ran = (candidate for candidate in self._forms if self.times.get(candidate, math.inf) < math.inf)
        return self._distinct(sorted(ran, key=self.times.__getitem__))

    def _distinct(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """The first of each form. Twins come to the same code and launch, so one timing serves them all."""
        first: dict[Hashable, Candidate] = {}
        for candidate in candidates:
            first.setdefault(self._forms[candidate], candidate)
        return list(first.values())

    def _twins_of(self, candidate: str) -> list[Candidate]:
        return self._twins[self._forms[Candidate(candidate)]]

    def _time(self, candidates: Sequence[Candidate], deadline: float) -> bool:
        """Time some configs, and say whether there was time for any."""
        before, cutoff_us = len(self.times), CLEAR_LOSER * min(self.times.values(), default=math.inf)
        try:
            for cell in self._measure(candidates, deadline, cutoff_us):
                self._enter(cell)
        finally:
            self._commit()
        return len(self.times) > before

    def _finals(self, deadline: float) -> list[Candidate]:
        """Time close rivals again in turn, and rank them: the fastest of many timings is partly luck."""
        ranked = self._ranked()
        close = [
            c for c in ranked[: finals.FINALISTS] if self.times[c] <= finals.CLOSE * self.times[ranked[0]]
        ]
        if not close or (len(close) == 1 and not self._held):
            return []
        rounds: dict[str, list[Cell]] = {candidate: [] for candidate in close}
        for cell in self._measure(close * finals.ROUNDS, deadline):
            rounds[cell.candidate].append(cell)
        if min(map(len, rounds.values())) < 2:
            return []
        for cells in rounds.values():
            self._enter(finals.combine(cells))
        self._commit()
        return [candidate for candidate in self._ranked() if candidate in close]

    def _measure(
        self, candidates: Sequence[Candidate], deadline: float, cutoff_us: float = math.inf
    ) -> Iterator[Cell]:
        slowest_s = SLOWEST * min(self.times.values(), default=math.inf) / 1e6
        requests = [Request(self._problem, c, cutoff_us, slowest_s=slowest_s) for c in candidates]
        with closing(self._bench.measure(requests, deadline)) as cells:
            yield from cells

    def _enter(self, cell: Cell) -> None:
        for twin in self._twins_of(cell.candidate):
            self.times[twin] = cell.time_us
            self._held.append(Cell(self._problem, twin, cell.result))
        if isinstance(cell.result, Timing) or cell.result.hung:  # a hang may leave no time for another cell
            self._due += self._held
            self._held = []
        if self._clock() > self._committed_at + _COMMIT_S:
            self._commit()

    def _commit(self) -> None:
        if self._due:
            self._store.add(self._setup, self._due)
            self._due, self._committed_at = [], self._clock()


def _differences(a: Candidate, b: Candidate) -> int:
    return (a.kind != b.kind) + sum(value != b.parameters.get(name) for name, value in a.parameters.items())


class ProblemTuner:
    """Tunes one problem. What an earlier search of it left in the store is not measured again."""

    def __init__(
        self,
        bench: KernelBench,
        store: Store,
        problem: Problem,
        level: Level,
        leads: Sequence[str],
        searches: Searches,
    ) -> None:
        """`leads` are the configs to time first, and `searches` are those of all the tuned problems."""
        inspection = bench.inspect({problem: ()})[problem]
        if inspection.obstacle:
            raise MlgoError(f"{problem} is too large to tune: {inspection.obstacle}")
        self._bench, self._store, self._problem, self._level = bench, store, problem, level
        self._clock, self._earlier, offer = bench.clock, searches.get(problem), inspection.offer
        defaults = {problem.dtype: offer.default} if offer.default else {}
        self._setup = store.register(bench.describe().setup, defaults)
        store.set_usage(self._setup, store.table(self._setup, [problem]).usage or {problem: Usage()})
        self._configs = ConfigSearch(bench, store, self._setup, problem, offer, level, leads, searches)

    def run(self, budget: float, started: float) -> SearchResult:
        """A whole search. It times one config even past its budget, since there must be an answer."""
        candidate, complete = self._configs.run(started + budget * _CONFIG_SHARE, insist=True)
        assert candidate
        launch, gain, swept = self._best_launch(candidate, started + budget)
        if not (launch or swept) and self._earlier and self._earlier.candidate == candidate:
            launch = self._earlier.launch  # there was no time to show that it no longer wins
        time_us = self._configs.times[candidate] / gain
        return self._keep(SearchResult(candidate, launch, time_us, self._level, complete and swept, budget))

    def run_briefly(self, budget: float, started: float) -> SearchResult | None:
        """A search of configs alone, since neighbours cannot use a launch. None if there was no time."""
        candidate, _ = self._configs.run(started + budget, insist=False)
        if candidate is None:
            return None
        time_us = self._configs.times[candidate]
        return self._keep(SearchResult(candidate, None, time_us, self._level, False, budget))

    def _keep(self, search: SearchResult) -> SearchResult:
        self._store.add_search(self._setup, self._problem, search)
        return search

    def _best_launch(self, candidate: Candidate, deadline: float) -> tuple[str | None, float, bool]:
        """A launch that beats the bench's own, if any; by what factor; and whether the sweep is complete."""
        if not (launches := self._bench.launches(self._problem, candidate, self._level)):
            return None, 1.0, True
        derived, now = launches[0], self._clock()
        if deadline < math.inf:
            requests = (Request(self._problem, candidate, launch=x) for x in launches[:_MOST_LAUNCHES])
            best_us = self._configs.times[candidate]
            launches = [r.launch for r in requests if r.launch and _worth_building(self._bench, r, best_us)]
        known = self._store.launches(self._setup, self._problem, candidate)
        swept = self._sweep(candidate, list(launches), known, now + (deadline - now) * _SWEEP_SHARE)

        # The best of many timings owes something to luck, so the leaders meet the derived launch again.
        faster = (launch for launch in known if known[launch] < _CLEAR_WIN * known.get(derived, 0))
        if not (leaders := sorted(faster, key=known.__getitem__)[:_FINALISTS]):
            return None, 1.0, swept
        samples: dict[str, list[float]] = {launch: [] for launch in (derived, *leaders)}
        for launch, time_us in self._time(candidate, list(samples) * _ROUNDS, deadline):
            samples[launch].append(time_us)
        times = {launch: statistics.median(found) for launch, found in samples.items() if found}
        best = min(times, key=times.__getitem__, default=derived)
        if derived in times and times[best] < _CLEAR_WIN * times[derived] < math.inf:
            return best, times[derived] / times[best], swept
        return None, 1.0, swept and len(times) == len(samples)

    def _sweep(
        self, candidate: Candidate, launches: list[str], known: dict[str, float], deadline: float
    ) -> bool:
        """Add the times of `launches` to `known`. False if the deadline came while they might still win."""
        untried, won_at = [launch for launch in launches if launch not in known], self._clock()
        losses, timed = 0, {}
        for launch, time_us in self._time(candidate, untried, deadline):
            losses += 1
            if time_us < _CLEAR_WIN * min(known.values(), default=math.inf):
                losses, won_at = 0, self._clock()
            known[launch] = timed[launch] = time_us
            if deadline < math.inf and losses >= _PATIENCE and self._clock() > won_at + _PATIENCE_S:
                break
        self._store.add_launches(self._setup, self._problem, candidate, timed)
        return losses >= _PATIENCE or all(launch in known for launch in launches)

    def _time(
        self, candidate: Candidate, launches: list[str], deadline: float
    ) -> Iterator[tuple[str, float]]:
        requests = [Request(self._problem, candidate, launch=launch) for launch in launches]
        for cell in self._bench.measure(requests, deadline):
            assert cell.launch
            yield cell.launch, cell.time_us
