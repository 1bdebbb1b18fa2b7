"""The boundary between choosing what to measure and measuring it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from mlgo.errors import MlgoError
from mlgo.gemm.config import Candidate
from mlgo.gemm.layers import Lowered
from mlgo.gemm.problem import Problem
from mlgo.options import BUDGET_S, RACE_S, Level
from mlgo.store.records import Cell, Drift, Failure, Fault, Setup, Timing

# A search sets each request's limits from the best time that it has seen, or expects, of the problem.
CLEAR_LOSER = 1.6  # times that; a first run this slow is not worth several samples
SLOWEST = 200  # times that; a run that takes longer may have hung

SLOWEST_FLOPS = 2e8  # of any working kernel, for a time limit where no run has been timed
PRICED_RUNS = 6  # of a cell, warm-up included. Collection prices these itself, so `overhead` leaves them out.

Events = Generator[Cell | Drift, None, None]
WorkGroups = Mapping[str, str]
"""ACL's table: by a kernel's id, its work-group size as `x;y;z`."""


class DeviceLostError(MlgoError):
    """The bench can measure nothing more. This says nothing of the cells that it had left."""


@dataclass(frozen=True, slots=True)
class Request:
    problem: Problem
    candidate: Candidate
    cutoff_us: float = math.inf  # a first run slower than this is a clear loser
    launch: str | None = None  # one of `Bench.launches`, in place of the bench's own
    slowest_s: float = math.inf  # by the times seen so far, no working candidate takes longer for one run

    def answered(self, result: Timing | Failure) -> Cell:
        return Cell(self.problem, self.candidate, result, self.launch)

    def stall(self, waited_s: float, overhead_s: float) -> Failure | None:
        """The result of a cell that was cut off, if it was overdue. Otherwise nothing is known of it."""
        if waited_s < overhead_s + self.slowest_s:
            return None
        return Failure(Fault.STALLED, f"no answer in {waited_s:.0f} s")


@dataclass(frozen=True, slots=True)
class Traits:
    """How benches differ. Callers ask these, and never which bench they have."""

    on_device: bool = True  # cells take a device's time, so a large problem is dear, and the device may fail
    repeatable: bool = True  # timing a cell again tells something new
    ranked: bool = True  # the most promising candidates come first
    has_holes: bool = False  # many cells do not exist, so they must be found before any are counted
    rules_out: bool = False  # a cell with no form is known not to run, and no unlisted candidate can
    runs_any_shape: bool = False  # so it may be given shapes that the user did not name
    runs_layers: bool = False  # it has an `application`
    budget_s: float = BUDGET_S  # for a collection, where the user gives none
    race_s: float = RACE_S  # and for a race


class Monitor(Protocol):
    def measure(self, requests: Sequence[Request], references: Sequence[Cell], deadline: float) -> Events:
        """As `Bench.measure`, with times corrected to the speed at which `references` were timed.

        A cell that comes twice was timed again, and the later result stands.
        """


class Bench(ABC):
    """Something that times cells. A new one needs only a `setup`, `candidates` and `measure`."""

    setup: Setup
    traits: Traits = Traits()
    remarks: Sequence[str] = ()  # what the user should know before it measures
    warnings: Sequence[str] = ()  # what is amiss on this machine
    cautions: Sequence[str] = ()  # warnings that must also reach whoever deploys the trees
    problems: Sequence[Problem] | None = None  # the only ones that it can time, if it has such a list

    @abstractmethod
    def candidates(self, dtype: str, level: Level) -> Sequence[Candidate]:
        """Those worth timing. Each level holds those of the level below."""

    @abstractmethod
    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        """Time each request afresh, yielding cells as they finish, in any order.

        A bad candidate gives a `Failure`; a lost device raises `DeviceLostError`. It returns soon
        after `deadline` (by `time.monotonic`; may be infinite) and yields nothing for what was left,
        but for the `Request.stall` of a cell that it had to cut off.
        """

    def default(self, dtype: str) -> Candidate | None:
        """The untuned candidate, which is in every level."""
        return self.candidates(dtype, "rapid")[0]

    def baseline(self, problem: Problem) -> Candidate | None:
        """What runs with no file. A library that has rules of its own gives another for each problem."""
        return self.default(problem.dtype)

    def leads(self, problem: Problem) -> Sequence[Candidate]:
        """Candidates to try on this problem before the others, among which they need not be."""
        return ()

    def obstacle(self, problem: Problem) -> str | None:
        """Why this problem must be skipped (it is too large for the device), or None."""
        return None

    def form(self, problem: Problem, candidate: Candidate) -> Hashable | None:
        """What the candidate comes to on this problem; None if there is no such cell.

        Candidates of equal form are the same code and launch, so one timing serves them all.
        """
        return candidate

    def overhead(self, problem: Problem, candidate: Candidate) -> float:
        """The seconds that this cell would now cost apart from its runs, a build included if one is due."""
        return 0.0

    def launches(self, problem: Problem, candidate: Candidate, level: Level) -> Sequence[str]:
        """The ways to launch a cell that are worth tuning: the bench's own, then the most promising."""
        return ()

    @property
    def devices(self) -> int:
        """How many measure side by side."""
        return 1

    def expect(self, problems: Sequence[Problem], level: Level) -> None:  # noqa: B027
        """Be told what is coming, so that a remote bench can answer many questions in one trip."""

    def build_wait_s(self, request: Request) -> float:
        """How long this cell would wait for a build of its own; zero if it needs none."""
        return 0.0

    def prepare(  # noqa: B027
        self, problems: Sequence[Problem], candidates: Sequence[Candidate], until: float = 0
    ) -> None:
        """Start on the builds of these cells, the first candidates first, if that holds up no timing.

        It waits for them `until` then, by `time.monotonic`.
        """

    def rest(self) -> None:  # noqa: B027
        """Be told that a search is over, and that few new cells will follow."""

    def expect_end(self, deadline: float) -> None:  # noqa: B027
        """Be told when the run ends, so that a remote bench waits no longer than that for a lost device."""

    def expect_layers(self, layers: Sequence[Lowered]) -> None:  # noqa: B027
        """Be told the layers that the problems come from."""

    def application(self, file: str, work_groups: WorkGroups) -> "Application":
        """This bench with the text of a .mlgo file and a table of work-group sizes loaded."""
        raise NotImplementedError

    def monitored(self, monitor: Callable[["Bench"], Monitor]) -> Monitor:
        """Put each of the bench's devices under a `monitor` of its own, since each drifts by itself."""
        return monitor(self)

    def close(self) -> None:  # noqa: B027
        """End every process that the bench started."""


@dataclass(frozen=True, slots=True)
class Deployment:
    """What a file means for an application, beside the time of its layers."""

    work_groups: WorkGroups  # of every kernel that the layers launch with the file
    programs: tuple[int, int]  # built at start-up, without the file and with it
    surprises: Sequence[str]  # the layers for which the file does not do what its trees say


class Application(Bench):
    """A bench that runs a file as its reader does. A cell is the real layers that lower to its problem."""

    @abstractmethod
    def choice(self, problem: Problem, expected: Candidate | None) -> Candidate:
        """What the file really comes to, which is then timed through the file itself."""

    @abstractmethod
    def deployment(self, dtype: str, expected: Mapping[Problem, str]) -> Deployment:
        """For the layers of one data type. `expected` are the choices that were raced."""
