"""What was measured."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from mlgo.gemm.candidate import ACL_DEFAULT
from mlgo.gemm.ip import Reader
from mlgo.gemm.problem import Problem
from mlgo.timings.setup import Setup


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


@dataclass(frozen=True, slots=True)
class Failure:
    fault: Fault
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.fault}: {self.detail}"

    @property
    def hung(self) -> bool:
        """Whether it was waited for in vain. A launch that a watchdog would end is "not run"."""
        return self.fault in (Fault.TIMEOUT, Fault.STALLED) and not self.detail.startswith("not run")


@dataclass(frozen=True, slots=True)
class Cell:
    problem: Problem
    candidate: str
    result: Timing | Failure
    launch: str | None = None  # only where the request named one; a store keeps such timings apart

    @property
    def time_us(self) -> float:
        """Infinite for a failure, so that it never wins."""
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
