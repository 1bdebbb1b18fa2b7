"""Tunes one problem: its configs, and then the winner's work-group size."""

import logging
import math
import statistics
import time
from collections.abc import Iterator

from mlgo.collect.collector import collect
from mlgo.errors import MlgoError
from mlgo.gemm.candidate import Candidate
from mlgo.gemm.problem import Problem
from mlgo.options import Level
from mlgo.timings.bench import Bench, Request
from mlgo.timings.records import Usage
from mlgo.timings.searches import SearchResult, add_outcome, add_work_group, work_groups
from mlgo.timings.store import Store

log = logging.getLogger("mlgo")

_CONFIG_SHARE = 0.75  # of the budget
_SWEEP_SHARE = 0.8  # of the time for work-groups; the rest is for their final
_FINALISTS, _ROUNDS = 3, 3
_CLEAR_WIN = 0.98  # another launch must take less than this share of the derived one's time


class ProblemTuner:
    """What an earlier search of the problem left in the store is not measured again."""

    def __init__(self, bench: Bench, store: Store, problem: Problem, level: Level) -> None:
        self._bench, self._store, self._problem, self._level = bench, store, problem, level
        self._setup = store.register(bench.setup)

    def run(self, deadline: float) -> SearchResult:
        if reason := self._bench.obstacle(self._problem):
            raise MlgoError(f"{self._problem} is too large to tune: {reason}")
        candidate, time_us, complete = self._best_config(deadline)
        launch, gain, swept = self._best_launch(candidate, deadline)
        outcome = SearchResult(candidate, launch, time_us / gain, self._level, complete and swept)
        add_outcome(self._store, self._setup, self._problem, outcome)
        return outcome

    def _best_config(self, deadline: float) -> tuple[Candidate, float, bool]:
        bench, store, problem = self._bench, self._store, self._problem
        budget = None if math.isinf(deadline) else max(0.001, (deadline - time.monotonic()) * _CONFIG_SHARE)
        usage = store.table(self._setup, [problem]).usage or {problem: Usage()}
        summary = collect(bench, store, usage, level=self._level, seconds=budget)
        if not summary.timed:
            # Even past the budget: there would be no answer, and `matmul` needs this build in any case.
            first = Request(
                problem, bench.baseline(problem) or bench.candidates(problem.dtype, self._level)[0]
            )
            store.add(self._setup, list(bench.measure([first], math.inf)))
        times = store.table(self._setup, [problem]).times[problem]
        time_us, candidate = min((time_us, label) for label, time_us in times.items())
        if math.isinf(time_us):
            failure = next(store.cells(self._setup, [problem])).result
            raise MlgoError(f"no config ran on {problem}; the first gave {failure}")
        return Candidate(candidate), time_us, summary.complete

    def _best_launch(self, candidate: Candidate, deadline: float) -> tuple[str | None, float, bool]:
        """A launch that beats the bench's own, if any; by what factor; and whether all were tried."""
        if not (launches := self._bench.launches(self._problem, candidate, self._level)):
            return None, 1.0, True
        derived, now = launches[0], time.monotonic()
        known = work_groups(self._store, self._setup, self._problem, candidate)
        untried = [launch for launch in launches if launch not in known]
        for launch, time_us in self._time(candidate, untried, now + (deadline - now) * _SWEEP_SHARE):
            add_work_group(self._store, self._setup, self._problem, candidate, launch, time_us)
            known[launch] = time_us
        swept = all(launch in known for launch in launches)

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
        return None, 1.0, swept

    def _time(
        self, candidate: Candidate, launches: list[str], deadline: float
    ) -> Iterator[tuple[str, float]]:
        requests = [Request(self._problem, candidate, launch=launch) for launch in launches]
        for cell in self._bench.measure(requests, deadline):
            assert cell.launch
            yield cell.launch, cell.time_us
