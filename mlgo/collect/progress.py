"""What a run may spend, and what it tells its caller as it goes and when it ends."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from mlgo.collect.grid import Grid
from mlgo.gemm.problem import Problem
from mlgo.store.records import Cell, Setup

_PROGRESS_S = 0.1  # between reports


# § What a run may spend: seconds, cells, both or neither.


class Budget:
    """A limit that was not given is infinite."""

    def __init__(self, seconds: float, cells: float, *, within: "Budget | None" = None) -> None:
        self.seconds, self.cells = seconds, cells
        self.started = time.monotonic()
        self.deadline = self.started + seconds
        self.measured = 0
        self._within = within

    @property
    def limited(self) -> bool:
        return min(self.seconds, self.cells) < math.inf

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    @property
    def cells_left(self) -> float:
        return self.cells - self.measured

    @property
    def spent(self) -> bool:
        return not (self.seconds_left and self.cells_left)

    def leave_at_least(self, seconds: float) -> None:
        """Put the deadline off if need be, but never to more than the whole budget from now."""
        self.deadline = max(self.deadline, time.monotonic() + min(seconds, self.seconds))

    def count(self) -> None:
        self.measured += 1
        if self._within:
            self._within.count()

    def part(self, share: float) -> "Budget":
        """A share of what is left. Cells counted there count here too."""
        cells = self.cells_left * share
        return Budget(self.seconds_left * share, math.ceil(cells) if cells < math.inf else cells, within=self)


# § What a run tells its caller, as it goes and when it ends.


@dataclass(slots=True)
class Summary:
    """A cell that stands for several candidates of equal form counts once in `measured`."""

    setup: Setup
    setup_id: int
    measured: int = 0  # failures included
    background: int = 0  # of those, on problems that were not asked for
    grown: int = 0  # problems added to those asked for, since the budget lasted
    retimed: int = 0  # further timings: of finalists, and of cells that a drift put in doubt
    failures: list[Cell] = field(default_factory=list)
    skipped: dict[Problem, str] = field(default_factory=dict)  # with the reason
    cells: int = 0  # of the problems asked for, at this level
    unmeasured: int = 0  # of those cells
    ruled_out: int = 0  # cells of the setup that the bench knows not to run; they count nowhere else
    unlisted: set[str] = field(default_factory=set)  # in the store, but since taken off the bench
    timed: int = 0  # problems that have a time
    untimed: list[Problem] = field(default_factory=list)  # not skipped, yet without a time
    complete: bool = False  # nothing worthwhile is left; otherwise a limit ended the run
    slowdowns: list[float] = field(default_factory=list)  # readings of the reference cell
    shifts: int = 0  # changes of the device's speed, for which times were corrected
    devices: int = 1
    seconds: float = 0.0
    busy_s: float = 0.0  # the sum of all raw samples
    planning_s: float = 0.0


@dataclass(frozen=True, slots=True)
class Progress:
    setup: Setup
    measured: int
    done: float  # from 0 to 1
    seconds_left: float | None


OnProgress = Callable[[Progress], None]


# § How a workflow tells its caller what is happening.


class Listener:
    """This one ignores everything. On a farm its methods are called from a thread for each setup."""

    def say(self, remark: str) -> None:
        """A line that the user should see now."""

    def warn(self, warning: str) -> None:
        """Something may spoil the result, and the work goes on."""

    def detail(self, remark: str) -> None:
        """A line for whoever wants to follow the work."""

    def progress(self, progress: Progress) -> None:
        """Called a few times a second while cells are measured."""

    def collected(self, summary: Summary) -> None:
        """One setup's collection has ended."""


SILENT = Listener()


# § Tells the caller how far a run is.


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
