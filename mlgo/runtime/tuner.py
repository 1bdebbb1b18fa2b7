"""Tunes one problem: its configs, and then the winner's work-group size."""

import math
import statistics
import time
from collections.abc import Iterator

from mlgo.errors import MlgoError
from mlgo.gemm.candidate import Candidate
from mlgo.gemm.problem import Problem
from mlgo.options import Level
from mlgo.runtime.config_search import ConfigSearch, Hints, worth_building
from mlgo.timings.bench import Bench, Request
from mlgo.timings.records import Usage
from mlgo.timings.searches import SearchResult, add_outcome, add_work_groups, work_groups
from mlgo.timings.store import Store

_CONFIG_SHARE = 0.75  # of the budget; the rest is for the winner's work-group size
_SWEEP_SHARE = 0.8  # of the time for work-groups; the rest is for their final
_FINALISTS, _ROUNDS = 3, 3
_CLEAR_WIN = 0.98  # another launch must take less than this share of the derived one's time
# With a budget, a sweep stops once this many launches in a row have lost, unless they cost next to nothing.
_PATIENCE, _PATIENCE_S = 8, 0.15
_MOST_LAUNCHES = 256  # likewise


class ProblemTuner:
    """What an earlier search of the problem left in the store is not measured again."""

    def __init__(self, bench: Bench, store: Store, problem: Problem, level: Level, hints: Hints) -> None:
        if reason := bench.obstacle(problem):
            raise MlgoError(f"{problem} is too large to tune: {reason}")
        self._bench, self._store, self._problem, self._level = bench, store, problem, level
        default = bench.default(problem.dtype)
        self._setup = store.register(bench.setup, {problem.dtype: default} if default else {})
        store.set_usage(self._setup, store.table(self._setup, [problem]).usage or {problem: Usage()})
        self._configs = ConfigSearch(bench, store, self._setup, problem, level, hints)

    def run(self, budget: float, started: float, earlier: SearchResult | None = None) -> SearchResult:
        """A whole search. It times one config even past its budget, since there must be an answer."""
        candidate, complete = self._configs.run(started + budget * _CONFIG_SHARE, insist=True)
        assert candidate
        launch, gain, swept = self._best_launch(candidate, started + budget)
        if not (launch or swept) and earlier and earlier.candidate == candidate:
            launch = earlier.launch  # there was no time to show that it no longer wins
        time_us = self._configs.times[candidate] / gain
        return self._keep(SearchResult(candidate, launch, time_us, self._level, complete and swept, budget))

    def run_briefly(self, budget: float, started: float) -> SearchResult | None:
        """Configs alone, since neighbours cannot use a launch. None if there was no time for any."""
        candidate, _ = self._configs.run(started + budget, insist=False)
        if candidate is None:
            return None
        time_us = self._configs.times[candidate]
        return self._keep(SearchResult(candidate, None, time_us, self._level, False, budget))

    def _keep(self, outcome: SearchResult) -> SearchResult:
        add_outcome(self._store, self._setup, self._problem, outcome)
        return outcome

    def _best_launch(self, candidate: Candidate, deadline: float) -> tuple[str | None, float, bool]:
        """A launch that beats the bench's own, if any; by what factor; and whether the sweep is complete."""
        if not (launches := self._bench.launches(self._problem, candidate, self._level)):
            return None, 1.0, True
        derived, now = launches[0], time.monotonic()
        if deadline < math.inf:
            requests = (Request(self._problem, candidate, launch=x) for x in launches[:_MOST_LAUNCHES])
            best_us = self._configs.times[candidate]
            launches = [r.launch for r in requests if r.launch and worth_building(self._bench, r, best_us)]
        known = work_groups(self._store, self._setup, self._problem, candidate)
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
        untried, won_at = [launch for launch in launches if launch not in known], time.monotonic()
        losses, timed = 0, {}
        for launch, time_us in self._time(candidate, untried, deadline):
            losses += 1
            if time_us < _CLEAR_WIN * min(known.values(), default=math.inf):
                losses, won_at = 0, time.monotonic()
            known[launch] = timed[launch] = time_us
            if deadline < math.inf and losses >= _PATIENCE and time.monotonic() > won_at + _PATIENCE_S:
                break
        add_work_groups(self._store, self._setup, self._problem, candidate, timed)
        return losses >= _PATIENCE or all(launch in known for launch in launches)

    def _time(
        self, candidate: Candidate, launches: list[str], deadline: float
    ) -> Iterator[tuple[str, float]]:
        requests = [Request(self._problem, candidate, launch=launch) for launch in launches]
        for cell in self._bench.measure(requests, deadline):
            assert cell.launch
            yield cell.launch, cell.time_us
