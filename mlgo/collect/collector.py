"""Collection from start to end: what is asked for, in which parts, and when to stop."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from mlgo.collect.drift import DriftMonitor
from mlgo.collect.farm.fleet import Fleet
from mlgo.collect.grid import Grid
from mlgo.collect.plan.budget import Budget
from mlgo.collect.recorder import Recorder
from mlgo.collect.search import Search
from mlgo.collect.summary import OnProgress, Progress, Summary
from mlgo.collect.writer import BackgroundWriter
from mlgo.gemm.problem import Problem
from mlgo.timings.bench import Bench, Level
from mlgo.timings.records import Usage
from mlgo.timings.store import Store

_BACKGROUND_SHARE = 0.2
# Planning grows faster than a grid does, so a large one is collected in parts.
_MOST_PROBLEMS, _MOST_CELLS = 1500, 160_000


def collect(
    bench: Bench | Fleet,
    store: Store,
    problems: Mapping[Problem, Usage],
    *,
    level: Level = "normal",
    budget: float | None = None,
    max_measurements: int | None = None,
    seed: int = 0,
    retry_failed: bool = False,
    progress: OnProgress | None = None,
    background: Mapping[Problem, Usage] | None = None,
) -> Summary:
    """Measure what `store` lacks of `problems`, within `budget` seconds and `max_measurements` cells.

    `background` problems get a fifth of what may be spent or, with no limit, of the cells measured.
    """
    allowance = Budget(*(math.inf if limit is None else limit for limit in (budget, max_measurements)))
    skipped = {problem: reason for problem in problems if (reason := bench.refusal(problem))}
    asked = {problem: usage for problem, usage in problems.items() if problem not in skipped}
    extra = {
        p: usage for p, usage in (background or {}).items() if p not in problems and not bench.refusal(p)
    }
    defaults = {dtype: label for dtype in {p.dtype for p in asked} if (label := bench.default(dtype))}
    summary = Summary(bench.setup, store.register(bench.setup, defaults), skipped=skipped)
    store.set_usage(summary.setup_id, asked)
    grids = list(_grids(bench, asked, level))
    fill = level == "exhaustive" and not allowance.limited
    clock = _Clock(summary, allowance, grids if fill else [], progress)

    with BackgroundWriter(store, summary.setup_id) as ledger:
        session = Recorder(
            bench if isinstance(bench, Fleet) else DriftMonitor(bench), store, ledger, summary, clock.tick
        )

        def run(grids: list[Grid], allowance: Budget, fill: bool = False) -> bool:
            searches = [Search(session, grid, summary, seed, retry_failed) for grid in grids]
            clock.start()
            # What one part leaves unspent goes to those after it, and then round again.
            while searches:
                before, waiting, searches = summary.measured, searches, []
                for number, search in enumerate(waiting):
                    rest = sum(len(later.grid.problems) for later in waiting[number:])
                    if not search.run(allowance.part(len(search.grid.problems) / rest), fill):
                        searches.append(search)
                if allowance.spent or summary.measured == before:
                    break
            return not searches

        summary.complete = run(grids, allowance.part(1 - _BACKGROUND_SHARE * bool(extra)), fill)
        # Once the problems asked for are done, the same command again must measure nothing.
        if extra and (summary.measured or not store.table(summary.setup_id, extra).times):
            own, cells = summary.measured, allowance.cells_left
            if not allowance.limited:
                known = sum(int((~np.isnan(grid.times)).sum()) for grid in grids)
                cells = round(known * _BACKGROUND_SHARE / (1 - _BACKGROUND_SHARE))
            seconds = min(allowance.seconds * _BACKGROUND_SHARE, allowance.seconds_left)
            run(list(_grids(bench, extra, level)), Budget(seconds, cells, within=allowance))
            summary.background = summary.measured - own

    for grid in grids:
        summary.cells += int((~grid.absent).sum())
        summary.unmeasured += int(grid.missing.sum())
        summary.timed += int(np.isfinite(grid.best).sum())
        summary.untimed += [grid.problems[row] for row in np.flatnonzero(np.isinf(grid.best))]
    summary.devices = len(bench.remotes) if isinstance(bench, Fleet) else 1
    summary.seconds = allowance.elapsed
    return summary


def _grids(bench: Bench | Fleet, usage: Mapping[Problem, Usage], level: Level) -> Iterator[Grid]:
    for dtype in sorted({problem.dtype for problem in usage}):
        problems = sorted(problem for problem in usage if problem.dtype == dtype)
        size = min(_MOST_PROBLEMS, _MOST_CELLS // len(bench.candidates(dtype, level)) or 1)
        parts = math.ceil(len(problems) / size)
        for part in range(parts):
            yield Grid(bench, {problem: usage[problem] for problem in problems[part::parts]}, level)


class _Clock:
    """Tells the caller how far the run is: through its limits or, with none, through the grids to fill."""

    def __init__(
        self, summary: Summary, allowance: Budget, grids: list[Grid], report: OnProgress | None
    ) -> None:
        self._summary, self._allowance, self._grids, self._report = summary, allowance, grids, report
        self._missing, self._due = 0, 0.0

    def start(self) -> None:
        self._missing = self._missing or self._count()
        self.tick()

    def tick(self) -> None:
        allowance = self._allowance
        if not self._report or (elapsed := allowance.elapsed) < self._due:
            return
        self._due = elapsed + 0.1
        filled = 1 - self._count() / self._missing if self._missing else 0
        done = min(max(filled, elapsed / allowance.seconds, allowance.measured / allowance.cells), 1)
        left = elapsed * (1 - done) / done if done else None  # with a budget, that is what is left of it
        self._report(Progress(self._summary.setup, self._summary.measured, done, left))

    def _count(self) -> int:
        return sum(int(grid.missing.sum()) for grid in self._grids)
