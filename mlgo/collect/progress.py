"""What a run may spend, and what it tells its caller as it goes and when it ends."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from mlgo.gemm.problem import Problem
from mlgo.store.records import Cell, Failure
from mlgo.store.setup import Setup
from mlgo.store.standings import Noise
from mlgo.text import count

_LISTED = 5  # of the skipped problems


class Budget:
    """What a run may spend: seconds, cells, both or neither. A limit that was not given is infinite."""

    def __init__(
        self, seconds: float, cells: float, clock: Callable[[], float], *, within: "Budget | None" = None
    ) -> None:
        self.seconds, self.cells, self._clock = seconds, cells, clock
        self.started = self._clock()
        self.deadline = self.started + seconds
        self.measured = 0
        self._within = within

    @property
    def limited(self) -> bool:
        return min(self.seconds, self.cells) < math.inf

    @property
    def elapsed(self) -> float:
        return self._clock() - self.started

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - self._clock(), 0)

    @property
    def cells_left(self) -> float:
        return self.cells - self.measured

    @property
    def spent(self) -> bool:
        return not (self.seconds_left and self.cells_left)

    def leave_at_least(self, seconds: float) -> None:
        """Put the deadline off if need be, but never to more than the whole budget from now."""
        self.deadline = max(self.deadline, self._clock() + min(seconds, self.seconds))

    def count(self) -> None:
        self.measured += 1
        if self._within:
            self._within.count()

    def inner(self, seconds: float, cells: float) -> "Budget":
        """A smaller budget that starts now. Cells counted there count here too."""
        return Budget(seconds, cells, self._clock, within=self)

    def part(self, share: float) -> "Budget":
        """A share of what is left."""
        cells = self.cells_left * share
        return self.inner(self.seconds_left * share, math.ceil(cells) if cells < math.inf else cells)


@dataclass(slots=True)
class Summary:
    """What a collection did. A cell that stands for several candidates of equal form is measured once."""

    setup: Setup
    setup_id: int
    measured: int = 0  # failures included
    background: int = 0  # of those, on problems that were not asked for
    grown: int = 0  # problems added to those asked for, since the budget lasted
    retimed: int = 0  # further timings: of close rivals, and of the baseline in each heat
    failures: list[Cell] = field(default_factory=list)
    skipped: dict[Problem, str] = field(default_factory=dict)  # with the reason
    cells: int = 0  # of the problems asked for, at this level
    unmeasured: int = 0  # of those cells
    ruled_out: int = 0  # cells of the setup that the bench knows not to run; they count nowhere else
    timed: int = 0  # problems that have a time
    untimed: list[Problem] = field(default_factory=list)  # not skipped, yet without a time
    impossible: dict[Problem, float] = field(default_factory=dict)  # times that no device could give
    complete: bool = False  # nothing worthwhile is left; otherwise a limit ended the run
    noise: Noise | None = None  # None if no rivals have met twice
    devices: int = 1
    seconds: float = 0.0
    busy_s: float = 0.0  # the sum of all raw samples, if those are all that the device ran
    planning_s: float = 0.0

    def warnings(self) -> Iterator[str]:
        """What went wrong, in words."""
        for problem, reason in list(self.skipped.items())[:_LISTED]:
            yield f"skipped {problem}: {reason}"
        if len(self.skipped) > _LISTED:
            yield f"skipped {count(len(self.skipped) - _LISTED, 'more problem')}"
        if self.measured and not (self.timed or self.complete):
            yield "no problem has a time yet: give a larger --budget, or smaller problems"
        if self.impossible:
            problem, time_us = next(iter(self.impossible.items()))
            yield (
                f"the time of {count(len(self.impossible), 'problem')} is impossible, such as "
                f"{time_us:.3g} us for {problem}. `measure` may be returning seconds or milliseconds, but "
                "must return microseconds"
            )
        failures = [(cell, cell.result) for cell in self.failures if isinstance(cell.result, Failure)]
        for fault, number in Counter(failure.fault for _, failure in failures).most_common():
            cell, failure = next(pair for pair in failures if pair[1].fault is fault)
            detail = f": {failure.detail.splitlines()[0][:300]}" if failure.detail else ""
            yield f"{count(number, 'cell')} {fault}, first {cell.candidate} on {cell.problem}{detail}"


@dataclass(frozen=True, slots=True)
class Progress:
    setup: Setup
    measured: int
    done: float  # from 0 to 1
    seconds_left: float | None


OnProgress = Callable[[Progress], None]


class Listener:
    """How a command tells its caller what is happening. This one ignores everything.

    On a farm its methods are called from a thread for each setup.
    """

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
