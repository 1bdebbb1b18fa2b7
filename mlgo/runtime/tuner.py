"""Tunes one problem: its configs, and then the winner's work-group size."""

import logging
import math
import statistics
import time
from collections.abc import Iterator

from mlgo.benches.opencl.bench import KernelBench, Trial
from mlgo.collect.collector import collect
from mlgo.errors import MlgoError
from mlgo.gemm.config import from_label
from mlgo.gemm.problem import Problem
from mlgo.opencl.plan.launch import Launch
from mlgo.opencl.plan.plan import make_plan
from mlgo.opencl.plan.work_groups import rivals
from mlgo.timings.bench import Level, Request
from mlgo.timings.records import Timing, Usage
from mlgo.timings.searches import Outcome, add_outcome, add_work_group, work_groups
from mlgo.timings.store import Store

log = logging.getLogger("mlgo")

_CONFIG_SHARE = 0.75  # of the budget
_SWEEP_SHARE = 0.8  # of the time for work-groups; the rest is for their final
_FINALISTS, _ROUNDS = 3, 3
_NOISE = 0.98  # another launch must take less than this share of the derived one's time


class Search:
    """What an earlier search of the problem left in the store is not measured again."""

    def __init__(self, bench: KernelBench, store: Store, problem: Problem, level: Level) -> None:
        self._bench, self._store, self._problem, self._level = bench, store, problem, level
        self._setup = store.register(bench.setup, {problem.dtype: bench.default(problem.dtype)})

    def run(self, deadline: float) -> Outcome:
        if reason := self._bench.refusal(self._problem):
            raise MlgoError(f"{self._problem} is too large to tune: {reason}")
        candidate, time_us, complete = self._best_config(deadline)
        launch, gain, swept = self._best_launch(candidate, deadline)
        outcome = Outcome(candidate, launch, time_us / gain, self._level, complete and swept)
        add_outcome(self._store, self._setup, self._problem, outcome)
        return outcome

    def _best_config(self, deadline: float) -> tuple[str, float, bool]:
        bench, store, problem = self._bench, self._store, self._problem
        budget = None if math.isinf(deadline) else max(0.001, (deadline - time.monotonic()) * _CONFIG_SHARE)
        usage = store.table(self._setup, [problem]).usage or {problem: Usage()}
        summary = collect(bench, store, usage, level=self._level, budget=budget)
        if not summary.timed:
            # Even past the budget: there would be no answer, and `matmul` needs this build in any case.
            default = Request(problem, bench.default(problem.dtype))
            store.add(self._setup, list(bench.measure([default], math.inf)))
        times = store.table(self._setup, [problem]).times[problem]
        time_us, candidate = min((time_us, label) for label, time_us in times.items())
        if math.isinf(time_us):
            failure = next(store.cells(self._setup, [problem])).result
            raise MlgoError(f"no config ran on {problem}; the first gave {failure}")
        return candidate, time_us, summary.complete

    def _best_launch(self, candidate: str, deadline: float) -> tuple[str | None, float, bool]:
        """A launch that beats the derived one, if any; by what factor; and whether all were tried."""
        problem, config = self._problem, from_label(candidate)
        assert config
        plan = make_plan(self._bench.device(problem.dtype), problem, config)
        known = work_groups(self._store, self._setup, problem, candidate)
        launches = [plan.launch, *rivals(plan, self._level)]
        now = time.monotonic()
        untried = [launch for launch in launches if str(launch) not in known]
        for launch, time_us in self._time(candidate, untried, now + (deadline - now) * _SWEEP_SHARE):
            add_work_group(self._store, self._setup, problem, candidate, str(launch), time_us)
            known[str(launch)] = time_us
        swept = all(str(launch) in known for launch in launches)

        # The best of many timings owes something to luck, so the leaders meet the derived launch again.
        bar = _NOISE * known.get(str(plan.launch), 0)
        leaders = sorted((text for text in known if known[text] < bar), key=known.__getitem__)[:_FINALISTS]
        samples: dict[Launch, list[float]] = {x: [] for x in (plan.launch, *map(Launch.parse, leaders))}
        for launch, time_us in self._time(candidate, list(samples) * _ROUNDS * bool(leaders), deadline):
            samples[launch].append(time_us)
        times = {launch: statistics.median(found) for launch, found in samples.items() if found}
        best = min(times, key=times.__getitem__, default=plan.launch)
        if plan.launch in times and times[best] < _NOISE * times[plan.launch] < math.inf:
            return str(best), times[plan.launch] / times[best], swept
        return None, 1.0, swept

    def _time(
        self, candidate: str, launches: list[Launch], deadline: float
    ) -> Iterator[tuple[Launch, float]]:
        trials = [Trial(Request(self._problem, candidate), launch) for launch in launches]
        for trial, result in self._bench.try_out(trials, deadline):
            assert trial.launch
            yield trial.launch, result.time_us if isinstance(result, Timing) else math.inf
