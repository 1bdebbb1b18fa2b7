"""Tells the caller how far a run is."""

from mlgo.collect.grid import Grid
from mlgo.collect.plan.budget import Budget
from mlgo.collect.summary import OnProgress, Progress, Summary

_PROGRESS_S = 0.1  # between reports


class ProgressReporter:
    """It counts through the limits of a run or, if there are none, through the grids to fill."""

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
