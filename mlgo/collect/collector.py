"""Collection from start to end: what is asked for, in which parts, and when to stop."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from mlgo import interrupts
from mlgo.collect.drift import DriftMonitor
from mlgo.collect.grid import Grid
from mlgo.collect.parts import Part, run_parts, split
from mlgo.collect.plan.budget import Budget
from mlgo.collect.recorder import Recorder
from mlgo.collect.search import GridCollector
from mlgo.collect.summary import OnProgress, Progress, Summary
from mlgo.collect.validity import recording_validity
from mlgo.collect.writer import BackgroundWriter
from mlgo.gemm.problem import Problem
from mlgo.options import Level
from mlgo.timings.bench import Bench
from mlgo.timings.records import Usage
from mlgo.timings.store import Store
from mlgo.timings.tallies import Tallies

_BACKGROUND_SHARE = 0.2  # of the budget
_PROGRESS_S = 0.1  # between reports
_LEAST_MEASURING_S = 1.0  # that is left of a budget, however long very many problems take to enter


@interrupts.deferred()  # the writer's thread shares its locks and the store's
def collect(
    bench: Bench,
    store: Store,
    problems: Mapping[Problem, Usage],
    *,
    level: Level = "normal",
    seconds: float | None = None,
    max_measurements: int | None = None,
    seed: int = 0,
    retry_failed: bool = False,
    progress: OnProgress | None = None,
    background: Mapping[Problem, Usage] | None = None,
    is_network: bool = False,
) -> Summary:
    """Measure what `store` lacks of `problems`, within `seconds` and `max_measurements` cells.

    `background` problems get a fifth of what may be spent or, with no limit, of the cells measured.
    Those of a network get time by their shares of it.
    """
    budget = Budget(*(math.inf if limit is None else limit for limit in (seconds, max_measurements)))
    bench.expect_end(budget.deadline)
    bench.expect([*problems, *(background or {})], level)
    skipped = {problem: reason for problem in problems if (reason := bench.obstacle(problem))}
    asked = {problem: usage for problem, usage in problems.items() if problem not in skipped}
    extra = {
        p: usage for p, usage in (background or {}).items() if p not in problems and not bench.obstacle(p)
    }
    defaults = {
        dtype: label for dtype in {p.dtype for p in (*asked, *extra)} if (label := bench.default(dtype))
    }
    summary = Summary(bench.setup, store.register(bench.setup, defaults), skipped=skipped)
    store.set_cautions(summary.setup_id, bench.cautions)
    fill = level == "exhaustive" and not budget.limited
    reporter, tallies = _ProgressReporter(summary, budget, progress), Tallies(store, summary.setup_id)

    with (
        recording_validity(bench, store, summary, level),
        BackgroundWriter(store, summary.setup_id) as writer,
    ):
        recorder = Recorder(bench.monitored(DriftMonitor), store, writer, summary, reporter.tick)

        def parts_of(usage: Mapping[Problem, Usage], is_network: bool) -> Iterator[Part]:
            def opener(some: list[Problem]) -> GridCollector:
                store.set_usage(summary.setup_id, {p: asked[p] for p in some if p in asked})
                baselines = ((problem, bench.baseline(problem)) for problem in some)
                store.set_baselines(
                    summary.setup_id, {p: c for p, c in baselines if c and c != defaults.get(p.dtype)}
                )
                grid = Grid(bench, {p: usage[p] for p in some}, level, is_network=is_network)
                bench.prepare(grid.problems, grid.candidates)
                return GridCollector(recorder, grid, summary, seed, retry_failed)

            for dtype in sorted({problem.dtype for problem in usage}):
                alike = [problem for problem in usage if problem.dtype == dtype]
                yield from split(alike, len(bench.candidates(dtype, level)), tallies, opener)

        parts = list(parts_of(asked, is_network))
        reporter.start([part.open().grid for part in parts] if fill else [])
        budget.leave_at_least(_LEAST_MEASURING_S)
        summary.complete = run_parts(parts, budget.part(1 - _BACKGROUND_SHARE * bool(extra)), fill)
        # Once the problems asked for are done, the same command again must measure nothing.
        if extra and (summary.measured or not store.table(summary.setup_id, extra).times):
            own, cells = summary.measured, budget.cells_left
            if not budget.limited:
                known = sum(int((~np.isnan(part.open().grid.times)).sum()) for part in parts)
                cells = round(known * _BACKGROUND_SHARE / (1 - _BACKGROUND_SHARE))
            share_s = min(budget.seconds * _BACKGROUND_SHARE, budget.seconds_left)
            run_parts(list(parts_of(extra, False)), Budget(share_s, cells, within=budget), fill=False)
            summary.background = summary.measured - own

    for part in parts:
        part.count_into(summary, tallies)
    bench.expect_end(math.inf)
    summary.devices = bench.devices
    summary.seconds = budget.elapsed
    return summary


class _ProgressReporter:
    """Tells the caller how far the run is: through its limits or, with none, through the grids to fill."""

    def __init__(self, summary: Summary, budget: Budget, report: OnProgress | None) -> None:
        self._summary, self._budget, self._report = summary, budget, report
        self._grids: list[Grid] = []
        self._missing, self._due = 0, 0.0

    def start(self, grids: list[Grid]) -> None:
        self._grids = grids
        self._missing = self._count()
        self.tick()

    def tick(self) -> None:
        budget = self._budget
        if not self._report or (elapsed := budget.elapsed) < self._due:
            return
        self._due = elapsed + _PROGRESS_S
        filled = 1 - self._count() / self._missing if self._missing else 0
        done = min(max(filled, elapsed / budget.seconds, budget.measured / budget.cells), 1)
        left = elapsed * (1 - done) / done if done else None  # with a budget, that is what is left of it
        self._report(Progress(self._summary.setup, self._summary.measured, done, left))

    def _count(self) -> int:
        return sum(int(grid.unmeasured.sum()) for grid in self._grids)
