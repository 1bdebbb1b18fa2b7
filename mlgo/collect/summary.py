"""What a run tells its caller, as it goes and when it ends."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mlgo.gemm.problem import Problem
from mlgo.timings.records import Cell
from mlgo.timings.setup import Setup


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
