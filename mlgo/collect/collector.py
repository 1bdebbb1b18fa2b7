"""Collection from start to end: what is asked for, in which parts, and when to stop."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from mlgo import interrupts
from mlgo.collect.drift import DriftMonitor
from mlgo.collect.grid import Grid
from mlgo.collect.parts import Part, run_parts, split
from mlgo.collect.plan.budget import Budget
from mlgo.collect.progress import ProgressReporter
from mlgo.collect.recorder import Recorder
from mlgo.collect.search import GridCollector
from mlgo.collect.summary import OnProgress, Summary
from mlgo.collect.validity import recording_validity
from mlgo.collect.writer import BackgroundWriter
from mlgo.gemm.candidate import Candidate
from mlgo.gemm.problem import Problem
from mlgo.options import Level
from mlgo.timings.bench import Bench
from mlgo.timings.records import Usage
from mlgo.timings.store import Store
from mlgo.timings.tallies import Tallies

Problems = Mapping[Problem, Usage]
Growth = Callable[[str, float], Problems]
"""Further problems of a data type, for a device whose best rate is so many flops a microsecond."""
_Offer = Callable[[str], Sequence[Candidate]]  # by data type

_WAVE = 257  # further problems of each data type, a third of all that `general` may gain
_LEAST_WAVE_SHARE = 0.1  # of the budget, that must be left to start one
_LEAST_MEASURING_S = 1.0  # that is left of a budget, however long very many problems take to enter


@interrupts.deferred()  # the writer's thread shares its locks and the store's
def collect(
    bench: Bench,
    store: Store,
    problems: Problems,
    *,
    level: Level = "normal",
    seconds: float | None = None,
    max_measurements: int | None = None,
    seed: int = 0,
    retry_failed: bool = False,
    progress: OnProgress | None = None,
    background: Problems | None = None,
    background_share: float = 0.2,
    growth: Growth | None = None,
    is_network: bool = False,
) -> Summary:
    """Measure what `store` lacks of `problems`, within `seconds` and `max_measurements` cells.

    `background` problems get their share of what may be spent or, with no limit, of the cells measured.
    Once `problems` are done, `growth` adds to them while the budget lasts.
    Those of a network get time by their shares of it.
    """
    budget = Budget(*(math.inf if limit is None else limit for limit in (seconds, max_measurements)))
    bench.expect_end(budget.deadline)
    bench.expect([*problems, *(background or {})], level)
    skipped = {problem: reason for problem in problems if (reason := bench.obstacle(problem))}
    asked = {problem: usage for problem, usage in problems.items() if problem not in skipped}
    extra = _runnable(bench, background or {}, besides=problems)
    defaults = {
        dtype: label for dtype in {p.dtype for p in (*asked, *extra)} if (label := bench.default(dtype))
    }
    summary = Summary(bench.setup, store.register(bench.setup, defaults), skipped=skipped)
    store.set_cautions(summary.setup_id, bench.cautions)
    fill = level == "exhaustive" and not budget.limited
    reporter = ProgressReporter(summary, budget, progress)

    with (
        recording_validity(bench, store, summary, level),
        BackgroundWriter(store, summary.setup_id) as writer,
    ):
        recorder = Recorder(bench.monitored(DriftMonitor), store, writer, summary, reporter.tick)
        collector_for = partial(
            GridCollector, recorder, summary=summary, seed=seed, retry_failed=retry_failed
        )
        run = _Collection(bench, store, summary, budget, collector_for, asked, level, is_network)
        for dtype in {problem.dtype for problem in extra}:  # whose builds then follow on without a pause
            bench.prepare([p for p in extra if p.dtype == dtype], bench.candidates(dtype, "rapid"))
        reporter.start([part.open().grid for part in run.parts] if fill else [])
        budget.leave_at_least(_LEAST_MEASURING_S)

        summary.complete = run_parts(run.parts, budget.part(1 - background_share if extra else 1), fill)
        if growth and summary.complete:
            run.grow(growth, fill)
        # Once the problems asked for are done, the same command again must measure nothing.
        if extra and (summary.measured or not store.table(summary.setup_id, extra).times):
            run.measure_background(extra, background_share)

    for part in run.parts:
        part.count_into(summary, run.tallies)
    bench.rest()
    bench.expect_end(math.inf)
    summary.devices = bench.devices
    summary.seconds = budget.elapsed
    return summary


class _Collection:
    """The parts of the problems asked for, and the two ways in which other problems join them."""

    def __init__(
        self,
        bench: Bench,
        store: Store,
        summary: Summary,
        budget: Budget,
        collector_for: Callable[[Grid], GridCollector],
        asked: Problems,
        level: Level,
        is_network: bool,
    ) -> None:
        self._bench, self._store, self._summary, self._budget = bench, store, summary, budget
        self._collector_for, self._asked, self._level = collector_for, dict(asked), level
        self._of_level = partial(bench.candidates, level=level)
        self.tallies = Tallies(store, summary.setup_id)
        self.parts = self._split(self._asked, self._of_level, is_network=is_network)

    def grow(self, growth: Growth, fill: bool) -> None:
        summary, budget = self._summary, self._budget
        grids = [part.open().grid for part in self.parts]
        for wave in _waves(self._bench, growth, grids, self._level):
            if not (summary.complete and budget.seconds_left > _LEAST_WAVE_SHARE * budget.seconds):
                summary.complete = False
                return
            self._asked |= wave
            summary.grown += len(wave)
            self.parts = self._split(self._asked, self._of_level)
            summary.complete = run_parts(self.parts, budget, fill)

    def measure_background(self, problems: Problems, share: float) -> None:
        summary, budget = self._summary, self._budget
        own, cells = summary.measured, budget.cells_left
        grids = [part.open().grid for part in self.parts if part.is_open]
        if not budget.limited:
            known = sum(int((~np.isnan(grid.times)).sum()) for grid in grids)
            cells = round(known * share / (1 - share))
        share_s = min(budget.seconds * share, budget.seconds_left)
        parts = self._split(problems, partial(_shortlist, self._bench, grids))
        run_parts(parts, Budget(share_s, cells, within=budget), fill=False)
        summary.background = summary.measured - own

    def _split(self, usage: Problems, offer: _Offer, *, is_network: bool = False) -> list[Part]:
        opener, parts = partial(self._open, usage, offer, is_network), []
        for dtype in sorted({problem.dtype for problem in usage}):
            alike = [problem for problem in usage if problem.dtype == dtype]
            parts += split(alike, len(offer(dtype)), self.tallies, opener)
        return parts

    def _open(
        self, usage: Problems, offer: _Offer, is_network: bool, problems: list[Problem]
    ) -> GridCollector:
        """Enter the problems of one part in the store, and start on their builds."""
        bench, setup, dtype = self._bench, self._summary.setup_id, problems[0].dtype
        self._store.set_usage(setup, {p: self._asked[p] for p in problems if p in self._asked})
        default, baselines = bench.default(dtype), ((p, bench.baseline(p)) for p in problems)
        self._store.set_baselines(setup, {p: label for p, label in baselines if label and label != default})
        grid = Grid(bench, {p: usage[p] for p in problems}, offer(dtype), is_network=is_network)
        collector = self._collector_for(grid)
        bench.prepare([grid.problems[row] for row in grid.unfinished_rows], grid.candidates)
        return collector


def _runnable(bench: Bench, problems: Problems, besides: Container[Problem]) -> dict[Problem, Usage]:
    return {p: usage for p, usage in problems.items() if p not in besides and not bench.obstacle(p)}


def _waves(bench: Bench, growth: Growth, grids: Sequence[Grid], level: Level) -> Iterator[Problems]:
    """The further problems, a part at a time, so that a budget that ends leaves few of them half known."""
    rates: dict[str, float] = {}
    for grid in grids:
        rate = float(np.max([problem.flops for problem in grid.problems] / grid.best))
        rates[grid.problems[0].dtype] = max(rate, rates.get(grid.problems[0].dtype, 0))
    further = [list(growth(dtype, rate).items()) for dtype, rate in rates.items()]
    known = {problem for grid in grids for problem in grid.problems}
    for start in range(0, max(map(len, further), default=0), _WAVE):
        wave = {problem: usage for alike in further for problem, usage in alike[start : start + _WAVE]}
        bench.expect(list(wave), level)
        yield _runnable(bench, wave, besides=known)


def _shortlist(bench: Bench, grids: Sequence[Grid], dtype: str) -> list[Candidate]:
    """For other shapes: the usual candidates, and those that the trees might carry there from `grids`."""
    winners = (winner for grid in grids if grid.problems[0].dtype == dtype for winner in grid.winners)
    return list(dict.fromkeys((*bench.candidates(dtype, "rapid"), *winners)))
