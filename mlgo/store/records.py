"""What was measured, under which conditions, and how noisy it was."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import chain, pairwise
from statistics import median

from mlgo.gemm.config import ACL_DEFAULT, LEVELS, Level
from mlgo.gemm.ip import Reader
from mlgo.gemm.problem import Problem
from mlgo.store.setup import Setup

_MAD_TO_STD = 1.4826  # for a normal distribution
_MAD_ERROR = 1.2  # its relative error from one sample; a few repeats get the upper end
_FEWEST_PAIRS = 2  # a rough figure is better than none


@dataclass(frozen=True, slots=True)
class Timing:
    """The device time of all that runs on every call."""

    time_us: float
    samples_us: tuple[float, ...] = ()  # as the device reported them
    pack_us: float | None = None  # packing the right operand, which is not counted
    rounds: int = 1  # above 1 for a finalist, timed again in turn with its close rivals


class Fault(StrEnum):
    INVALID = "invalid"  # this device or library cannot run the config
    BUILD = "build-failed"
    RUN = "run-failed"
    CRASH = "crashed"
    TIMEOUT = "timed-out"
    STALLED = "stalled"  # overdue, but load may be to blame, so a later run tries it once more
    WRONG = "wrong"  # a wrong product, or an impossible time


class Skip(StrEnum):
    """Why a cell has failed without being run."""

    RULED_OUT = "ruled-out"  # by the bench's own rules, which the user may edit
    WOULD_TIME_OUT = "would-time-out"


@dataclass(frozen=True, slots=True)
class Failure:
    fault: Fault
    detail: str = ""
    skip: Skip | None = None

    def __str__(self) -> str:
        return f"{self.fault}: {self.detail}"

    @property
    def hung(self) -> bool:
        """Whether the cell was waited for in vain."""
        return self.fault in (Fault.TIMEOUT, Fault.STALLED) and not self.skip


@dataclass(frozen=True, slots=True)
class Cell:
    problem: Problem
    candidate: str
    result: Timing | Failure
    launch: str | None = None  # only where the request named one; a store keeps such timings apart

    @property
    def time_us(self) -> float:
        """The time; infinite for a failure, so that it never wins."""
        return self.result.time_us if isinstance(self.result, Timing) else math.inf


@dataclass(frozen=True, slots=True)
class Drift:
    """One reading of a device's speed."""

    slowdown: float  # of the reference cell, against its stored time
    shift: bool = False  # the change is lasting, so later times are corrected by it


@dataclass(frozen=True, slots=True)
class Usage:
    """How often a network runs a problem, and in which layers."""

    count: int = 1
    names: tuple[str, ...] = ()


@dataclass(slots=True)
class Table:
    """The times of one setup, by problem and then by candidate.

    A cell that was not measured is absent, and one that failed is infinite.
    """

    times: dict[Problem, dict[str, float]] = field(default_factory=dict)
    usage: dict[Problem, Usage] = field(default_factory=dict)  # only for problems that a user asked for
    defaults: dict[str, str] = field(default_factory=dict)  # the bench's untuned candidate, by dtype
    setup: Setup | None = None  # None for a timing table, which names no device
    other_baselines: dict[Problem, str] = field(default_factory=dict)  # where the baseline is not the default
    noise: float | None = None  # the standard deviation of the log of one timing; None if none was repeated
    rounds: dict[tuple[Problem, str], int] = field(default_factory=dict)  # of the cells timed more than once
    cautions: tuple[str, ...] = ()  # the bench's, when it last ran

    @property
    def reader(self) -> Reader:
        """Whom these timings are for."""
        if self.setup:
            return self.setup.reader
        return "acl" if ACL_DEFAULT in self.defaults.values() else "mlgo"

    def baselines(self, problems: Iterable[Problem]) -> dict[Problem, str]:
        """What runs with no file, on those of `problems` for which the timings say."""
        labels = ((p, self.other_baselines.get(p) or self.defaults.get(p.dtype)) for p in problems)
        return {problem: label for problem, label in labels if label}


@dataclass(frozen=True, slots=True)
class SearchResult:
    """The winner of one of the runtime's searches, which ended by completion or by budget."""

    candidate: str
    launch: str | None  # None where the derived launch won
    time_us: float
    level: Level
    complete: bool  # nothing was left that was likely to win
    budget: float = math.inf  # the seconds that it was given

    def outranks(self, other: "SearchResult") -> bool:
        """A complete search is better than one cut short; then the deeper if both are, or else the longer."""
        if self.complete and other.complete:
            return (LEVELS.index(self.level), self.budget) > (LEVELS.index(other.level), other.budget)
        return (self.complete, self.budget) > (other.complete, other.budget)


def repeat_noise(repeats: Iterable[Sequence[float]]) -> float | None:
    """The standard deviation of a timing's logarithm, from cells' repeats. A few wild ones do not count."""
    steps = [abs(math.log(later / earlier)) for times in repeats for earlier, later in pairwise(times)]
    if len(steps) < _FEWEST_PAIRS:
        return None
    return _MAD_TO_STD * median(steps) / math.sqrt(2) * (1 + _MAD_ERROR / math.sqrt(len(steps)))


def finalist_noise(by_problem: Iterable[Iterable[Timing]]) -> float | None:
    """The noise, from how the ratio of two finalists moves between rounds. A change of speed cancels."""
    # Twins share one timing, and count once.
    rows = [list(filter(None, dict.fromkeys(map(_round_times, timings)))) for timings in by_problem]
    pairs = (pair for row in rows for pair in pairwise(row))
    noise = repeat_noise([a / b for a, b in zip(*pair, strict=False)] for pair in pairs)
    return repeat_noise(chain.from_iterable(rows)) if noise is None else noise / math.sqrt(2)


def _round_times(timing: Timing) -> tuple[float, ...]:
    """A finalist's time in each round. Samples of one round agree too well to show a timing's noise."""
    size, uneven = divmod(len(timing.samples_us), timing.rounds)
    if uneven or not size or min(timing.samples_us) <= 0:
        return ()
    starts = range(0, len(timing.samples_us), size)
    return tuple(median(timing.samples_us[start : start + size]) for start in starts)
