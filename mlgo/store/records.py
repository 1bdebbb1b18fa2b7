"""What was measured, and under which conditions."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from mlgo.gemm.config import ACL_DEFAULT, LEVELS, Level
from mlgo.gemm.expression import ALWAYS
from mlgo.gemm.ip import Reader
from mlgo.gemm.problem import Problem
from mlgo.store.setup import Setup
from mlgo.store.standings import Standings


@dataclass(frozen=True, slots=True)
class Timing:
    """The device time of all that runs on every call."""

    time_us: float
    samples_us: tuple[float, ...] = ()  # as the device reported them
    pack_us: float | None = None  # packing the right operand, which is not counted
    rounds: int = 1  # the timings that it sums up


class Fault(StrEnum):
    INVALID = "invalid"  # this device or library cannot run the config
    BUILD = "build-failed"
    RUN = "run-failed"
    CRASH = "crashed"
    TIMEOUT = "timed-out"
    STALLED = "stalled"  # overdue, but load may be to blame, so a later run tries it once more
    WRONG = "wrong"  # a wrong product, or a run so amiss that it gave no time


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
    heat: int = 0  # in which it was timed. A table's cells, which have one scale, are all of heat 0.

    @property
    def time_us(self) -> float:
        """The time; infinite for a failure, so that it never wins."""
        return self.result.time_us if isinstance(self.result, Timing) else math.inf


@dataclass(frozen=True, slots=True)
class Usage:
    """How often a network runs a problem, and in which layers."""

    count: int = 1
    names: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Rule:
    """Where a bench lets one candidate run, as an expression of the keys."""

    candidate: str
    condition: str = ALWAYS
    gap: str = ""  # why the bench may allow it where the condition does not hold, if it may


Rules = tuple[Rule, ...]
"""One for each candidate of a bench, in its order. The first that holds names the baseline."""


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
    contested: dict[Problem, Standings] = field(default_factory=dict)  # where rivals have met twice or more
    cautions: tuple[str, ...] = ()  # the bench's, when it last ran
    wrong: set[str] = field(default_factory=set)  # the candidates that have given a wrong product
    lost: set[tuple[Problem, str]] = field(default_factory=set)  # the cells that a race found slower
    unlisted: set[str] = field(default_factory=set)  # taken off the bench, so their times are left out
    rules: dict[str, Rules] = field(default_factory=dict)  # by dtype, where the bench has any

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
class Chosen:
    """What `tune` last wrote for a problem."""

    candidate: str
    stands: bool  # the problem has had no heat since


@dataclass(frozen=True, slots=True)
class SearchResult:
    """The winner of one of the runtime's searches, which ended by completion or by budget."""

    candidate: str
    launch: str | None  # None where the derived launch won
    time_us: float
    level: Level | Literal["shortlist"]  # the latter, if only the trees' shortlist was timed
    complete: bool  # nothing was left that was likely to win
    budget: float = math.inf  # the seconds that it was given

    @property
    def of_shortlist(self) -> bool:
        return self.level == "shortlist"

    def outranks(self, other: "SearchResult") -> bool:
        """A complete search is better than one cut short; then the deeper if both are, or else the longer."""
        if self.complete and other.complete:
            return (LEVELS.index(self.level), self.budget) > (LEVELS.index(other.level), other.budget)
        return (self.complete, self.budget) > (other.complete, other.budget)
