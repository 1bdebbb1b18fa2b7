"""What was measured, and under which conditions."""

import math
from dataclasses import dataclass, field, fields
from enum import StrEnum

from mlgo.gemm.problem import Problem


@dataclass(frozen=True, slots=True)
class Setup:
    """What made a timing. Timings of different setups never mix."""

    bench: str  # "mlgo" (our kernels), "acl" (ACL's programs) or "table" (a replayed or imported table)
    kernels: str  # their version
    launch: str  # "derived" or "acl"; empty for a table
    device: str
    driver: str
    ip: str = field(default="", compare=False)  # only a name for the device, and empty if unknown

    def __str__(self) -> str:
        parts = f"{self.bench} {self.kernels}".strip(), self.launch and f"{self.launch} launch", self.driver
        return f"{self.device} ({'; '.join(filter(None, parts))})"

    @property
    def reader(self) -> str:
        """Whom these timings are for, as `--for` spells it."""
        return "acl" if self.launch == "acl" else "mlgo"

    def differences(self, other: "Setup") -> list[str]:
        names = (f.name for f in fields(self) if f.compare)
        pairs = ((name, getattr(self, name), getattr(other, name)) for name in names)
        return [f"{name} {ours!r}, not {theirs!r}" for name, ours, theirs in pairs if ours != theirs]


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
    WRONG = "wrong"  # a wrong product, or an impossible time


@dataclass(frozen=True, slots=True)
class Failure:
    fault: Fault
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Cell:
    problem: Problem
    candidate: str
    result: Timing | Failure

    @property
    def time_us(self) -> float:
        """Infinite for a failure, so that it never wins."""
        return self.result.time_us if isinstance(self.result, Timing) else math.inf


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
