"""The boundary between choosing what to measure and measuring it."""

import math
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from mlgo.errors import MlgoError
from mlgo.gemm.problem import Problem
from mlgo.timings.records import Cell
from mlgo.timings.setup import Setup

Level = Literal["rapid", "normal", "exhaustive"]


class DeviceLostError(MlgoError):
    """The bench can measure nothing more. This says nothing of the cells that it had left."""


@dataclass(frozen=True, slots=True)
class Request:
    problem: Problem
    candidate: str
    cutoff_us: float = math.inf  # a first run slower than this is a clear loser, and is not repeated


class Bench(Protocol):
    """Something that times cells: our kernels, ACL's programs or a recorded table."""

    @property
    def setup(self) -> Setup: ...

    def candidates(self, dtype: str, level: Level) -> Sequence[str]:
        """The labels worth timing, most promising first. Each level holds those of the level below."""

    def default(self, dtype: str) -> str | None:
        """The untuned candidate, which is in every level. A table has none."""

    def refusal(self, problem: Problem) -> str | None:
        """Why this problem must be skipped (it is too large for the device), or None."""

    def form(self, problem: Problem, candidate: str) -> Hashable | None:
        """What the candidate comes to on this problem; None if there is no such cell, as in a table.

        Candidates of equal form are the same code and launch, so one timing serves them all.
        """

    def overhead(self, problem: Problem, candidate: str) -> float:
        """The seconds that this cell would now cost apart from its runs, a build included if one is due."""

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        """Time each request afresh, yielding cells as they finish, in any order.

        A bad candidate gives a `Failure`; a lost device raises `DeviceLostError`. It returns soon
        after `deadline` (by `time.monotonic`; may be infinite) and yields nothing for what was left.
        """

    def close(self) -> None:
        """End every process that the bench started."""
