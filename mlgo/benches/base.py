"""The boundary between choosing what to measure and measuring it.

A bench takes and gives plain data, and answers for many problems at once, so a farm can forward every call.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter

from mlgo.acl.files import WorkGroups
from mlgo.errors import MlgoError
from mlgo.gemm.config import Candidate, Level
from mlgo.gemm.keys import SIZES
from mlgo.gemm.layers import LeftOut, Lowered
from mlgo.gemm.problem import Problem
from mlgo.options import BUDGET_S, RACE_S
from mlgo.store.records import Cell, Failure, Fault, Rules, Timing, Usage
from mlgo.store.setup import Setup

# A search sets each request's limits from the best time that it has seen, or expects, of the problem.
CLEAR_LOSER = 1.6  # times that; a first run this slow is not worth several samples
SLOWEST = 200  # times that; a run that takes longer may have hung
SLOWEST_FLOPS = 2e8  # of any working kernel, for a time limit where no run has been timed
USUAL_RUNS = 6  # of a cell, warm-up included

_STREAK = 12  # this many failures in a row put the device in doubt
_WITNESS_S = 0.5  # past a deadline, for a cell that shows whether the device still works

Cells = Mapping[Problem, Sequence[Candidate]]


class DeviceLostError(MlgoError):
    """The bench can measure nothing more. This says nothing of the cells that it had left."""


@dataclass(frozen=True, slots=True)
class Request:
    problem: Problem
    candidate: Candidate
    cutoff_us: float = math.inf  # a first run slower than this is a clear loser
    launch: str | None = None  # for our kernels, in place of the derived one
    slowest_s: float = math.inf  # by the times seen so far, no working candidate takes longer for one run
    heat: int = 0  # consecutive requests that share one are timed back to back; 0 for none

    def answered(self, result: Timing | Failure) -> Cell:
        return Cell(self.problem, self.candidate, result, self.launch, self.heat)

    def stall(self, waited_s: float, overhead_s: float) -> Failure | None:
        """The result of a cell that was cut off, if it was overdue. Otherwise nothing is known of it."""
        if waited_s < overhead_s + self.slowest_s:
            return None
        return Failure(Fault.STALLED, f"no answer in {waited_s:.0f} s")


def by_heat(requests: Sequence[Request]) -> Iterator[list[Request]]:
    """The requests that must stay together."""
    for heat, together in groupby(requests, attrgetter("heat")):
        if heat:
            yield list(together)
        else:
            yield from ([request] for request in together)


@dataclass(frozen=True, slots=True)
class Timeouts:
    """How long a bench waits for its worker process before it takes the silence for a hang."""

    build_s: float = 60.0  # for one build, or for a bench file's first call of a candidate, which may compile
    cell_s: float = 20.0  # for a cell of our kernels, plus the time of its arithmetic at `SLOWEST_FLOPS`
    overdue_s: float = 5.0  # beside a cell's runs, at least; it grows with the overheads that are seen
    import_s: float = 15.0  # for a bench file, at least: PyTorch takes most of that from a cold disk


TIMEOUTS = Timeouts()


@dataclass(frozen=True, slots=True)
class Costs:
    """What a cell would cost now."""

    cell_s: float = 0.0  # beside its runs
    build_s: float = 0.0  # more, unless its candidate is built
    built: frozenset[str] = frozenset()
    runs: int = USUAL_RUNS
    builders: int = 1  # that work side by side, and among which `build_s` is shared
    sampling_s: float = math.inf  # a slow cell has two runs, and more only for so long
    builds_by_shape: bool = False  # whether a new shape may need a new build of a built candidate

    def seconds(self, time_us: float) -> float:
        """For a built cell, one of whose runs takes `time_us`."""
        run_s = time_us / 1e6
        return self.cell_s + min(self.runs * run_s, 2 * run_s + self.sampling_s)

    def overhead_s(self, candidate: Candidate, *, new_shape: bool = False) -> float:
        is_built = candidate in self.built and not (new_shape and self.builds_by_shape)
        return self.cell_s + (0 if is_built else self.build_s)


@dataclass(frozen=True, slots=True)
class Description:
    """What a bench is. Callers ask this, and never which bench they have."""

    setup: Setup
    keys: tuple[str, ...] = field(default=SIZES, kw_only=True)  # of its problems
    remarks: Sequence[str] = ()  # what the user should know before it measures
    warnings: Sequence[str] = ()  # what is amiss on this machine
    cautions: Sequence[str] = ()  # warnings that must also reach whoever deploys the trees
    recorded: Sequence[Problem] | None = None  # the problems of a bench that only repeats a table's times
    usage: Mapping[Problem, Usage] | None = None  # the only problems of a bench that finds them by itself
    failures: Sequence[Cell] = ()  # that it has found with no timing
    ranked: bool = True  # the most promising candidates come first
    # The user's own code, which may have changed since the last run. It has `rules`: a cell with no form is
    # known not to run, and no unlisted candidate can.
    is_users: bool = False
    runs_any_shape: bool = False  # so it may be given shapes that the user did not name
    samples_are_runs: bool = True  # so their sum is the time for which the device was busy
    remote: bool = False  # each call is a trip, so one large one is better than many small ones
    budget_s: float = BUDGET_S  # for a collection, where the user gives none
    allowance_s: float | None = None  # in place of that, its part of a budget that several benches share
    race_s: float = RACE_S  # and for a race
    devices: int = 1  # that measure side by side
    costs: Costs = Costs()

    @property
    def on_device(self) -> bool:
        """Whether cells take a device's time. Timing one again then tells something new."""
        return self.recorded is None


@dataclass(frozen=True, slots=True)
class Offer:
    """The candidates for a data type."""

    default: Candidate | None = None  # the untuned one, which is in every level
    levels: Mapping[Level, Sequence[Candidate]] = field(default_factory=dict)  # those worth timing


@dataclass(frozen=True, slots=True)
class Inspection:
    """What a bench can do with one problem, as far as it knows without timing it."""

    obstacle: str | None = None  # why the problem must be skipped
    offer: Offer = field(default_factory=Offer)
    baseline: Candidate | None = None  # what runs with no file
    # What each candidate that was asked about comes to; it is absent if there is no such cell.
    # Candidates of equal form are the same code and launch, so one timing serves them all.
    forms: Mapping[Candidate, Hashable] = field(default_factory=dict)
    leads: Sequence[Candidate] = ()  # to try before those asked about, if any were


class Bench(ABC):
    """Something that times cells."""

    @abstractmethod
    def describe(self) -> Description:
        """What the bench is now. Only its `devices` and `costs` change while it is open."""

    @abstractmethod
    def inspect(self, cells: Cells) -> dict[Problem, Inspection]:
        """Look at each problem, and at the candidates given for it, which may be none."""

    def rules(self, problems: Sequence[Problem]) -> Rules:
        """Where each candidate may run, on any problem with the keys and data type of these measured ones."""
        return ()

    def prepare(self, problems: Sequence[Problem], candidates: Sequence[Candidate]) -> None:  # noqa: B027
        """Start on the builds of these cells, the first candidates first, if that holds up no timing.

        With no problems, few builds are still to come, and the bench may let its builders go.
        """

    @abstractmethod
    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        """Time each request afresh, yielding cells as they finish. Heats may come in any order.

        A heat runs on one device, in its own order, and starts once its builds are done.
        A bad candidate gives a `Failure`; a lost device raises `DeviceLostError`. It returns soon
        after `deadline`, which may be infinite, and yields nothing for what was left, but for the
        `Request.stall` of a cell that it had to cut off.
        """

    def measure_with_witness(
        self, requests: Sequence[Request], deadline: float, witness: Cell | None
    ) -> Generator[Cell, None, None]:
        """Measure, but hold each failure back until the device is seen to work after it.

        `witness` is a cell that has worked. If that fails too, the device is lost. A hang or a streak of
        failures ends the call.
        """
        suspects: list[Cell] = []
        with closing(self.measure(requests, deadline)) as cells:
            for cell in cells:
                suspects.append(cell)
                if isinstance(cell.result, Timing) or not witness:
                    yield from suspects
                    suspects = []
                elif cell.result.hung or len(suspects) >= _STREAK:
                    break
        if suspects and witness:
            self._require_working(witness, deadline + _WITNESS_S)
        yield from suspects

    def close(self) -> None:  # noqa: B027
        """End every process that the bench started."""

    def _require_working(self, witness: Cell, deadline: float) -> None:
        """Nothing is shown if the deadline comes first, or if this run's flags rule the witness out."""
        request = Request(witness.problem, Candidate(witness.candidate))
        results = [cell.result for cell in self.measure([request, request], deadline)]
        failures = [x for x in results if isinstance(x, Failure) and x.fault is not Fault.INVALID]
        if len(failures) == 2:
            raise DeviceLostError(
                f"{self.describe().setup.device} has stopped working: {witness.candidate} ran on "
                f"{witness.problem} before, and now fails ({failures[0]})"
            )

    # Every deadline and budget goes by this, so that a simulated device can keep its own time.
    clock: Callable[[], float] = staticmethod(time.monotonic)


@dataclass(frozen=True, slots=True)
class Deployment:
    """What a file means for an application, beside the time of its layers."""

    work_groups: WorkGroups  # of every kernel that the layers launch with the file
    programs: tuple[int, int]  # built at start-up, without the file and with it
    surprises: Sequence[str]  # the layers for which the file does not do what its trees say
    # Each layer that no file can change: its name, and its time with tuned work-group sizes.
    fixed_us: Sequence[tuple[str, float]]
    untimed: Sequence[LeftOut]  # such layers that ACL would not run, or that are too large for the device


class Application(Bench):
    """A bench that runs a file as its reader does. A cell is the real layers that lower to its problem."""

    @abstractmethod
    def choice(self, problem: Problem, expected: Candidate | None) -> Candidate:
        """What the file really comes to, which is then timed through the file itself."""

    @abstractmethod
    def deployment(self, dtype: str, expected: Mapping[Problem, str]) -> Deployment:
        """What the file means for the layers of one data type. `expected` are the choices that were raced."""


class LayerBench(Bench):
    """A bench that can also run a network's own layers, as ACL's agent can."""

    @abstractmethod
    def use_layers(self, layers: Sequence[Lowered]) -> None:
        """From now on, time each problem as the layers that it comes from run it."""

    @abstractmethod
    def application(self, file: str, work_groups: WorkGroups) -> Application:
        """This bench with the text of a .mlgo file and a table of work-group sizes loaded."""
