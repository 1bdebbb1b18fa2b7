"""One autotuned kernel on one model of GPU, as a bench. Its problems are the keys that the program met."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from mlgo.benches.base import (
    TIMEOUTS,
    USUAL_RUNS,
    Bench,
    Cells,
    Costs,
    Description,
    DeviceLostError,
    Inspection,
    Offer,
    Request,
    by_heat,
)
from mlgo.benches.triton.program import Guest
from mlgo.gemm.config import LEVELS, Candidate
from mlgo.gemm.keys import MAX_KEYS
from mlgo.gemm.problem import Problem
from mlgo.guest.picks import ip_of
from mlgo.store.records import Cell, Failure, Fault, Skip, Timing, Usage
from mlgo.tables.triton import config_label, kernel_problems, kernel_setup
from mlgo.text import printable

_NOT_LAUNCHED = "the program did not launch it this time"
_CANNOT_RUN = Failure(
    Fault.INVALID, "the kernel's pruner drops it, or the GPU cannot hold it", Skip.RULED_OUT
)
_GRACE_S = 1.0  # that a cell may run past the deadline
_REMEMBERED = 64  # cells, by which the next are priced


@dataclass(frozen=True, slots=True)
class _Launch:
    """One launch that a process has kept."""

    guest: Guest
    number: int
    facts: Mapping[str, Any]


class TritonBench(Bench):
    """It has no baseline, since the user has Triton's own tuning. The best single config stands in."""

    def __init__(self, name: str, launches: Sequence[_Launch]) -> None:
        first = launches[0].facts
        problems = kernel_problems([(x.facts["keys"], x.facts["dtype"]) for x in launches])
        self._launches: dict[Problem, _Launch] = {}
        self._places: dict[Problem, dict[Candidate, int]] = {}  # of the configs that may run, in their launch
        self._obstacles: dict[Problem, str] = {}
        self._failures: dict[tuple[Problem, str], Failure] = {}
        counts, listed = Counter[Problem](), dict.fromkeys(map(config_label, first["listed"]))
        for problem, launch in zip(problems, launches, strict=True):
            counts[problem] += max(launch.facts["count"], 1)
            listed |= dict.fromkeys(labels := list(map(config_label, launch.facts["configs"])))
            self._enter(problem, launch, labels)
        self._offer = Offer(None, dict.fromkeys(LEVELS, tuple(listed)))
        self._cells_s: deque[float] = deque([0.001], maxlen=_REMEMBERED)
        gpu = printable(first["gpu"])
        self.description = Description(
            kernel_setup(name, first["version"], problems[0].keys, gpu, ip_of(gpu)),
            keys=problems[0].keys.names,
            usage={problem: Usage(count) for problem, count in counts.items()},
            failures=[Cell(problem, label, failure) for (problem, label), failure in self._failures.items()],
            ranked=False,
            is_users=True,
            samples_are_runs=False,
        )

    @property
    def cells(self) -> int:
        return sum(map(len, self._places.values()))

    def describe(self) -> Description:
        return replace(self.description, costs=Costs(median(self._cells_s)))

    def inspect(self, cells: Cells) -> dict[Problem, Inspection]:
        return {problem: self._inspect(problem, candidates) for problem, candidates in cells.items()}

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        for heat in by_heat(requests):
            if time.monotonic() > deadline:
                return
            known = {x.candidate: self._known_failure(x) for x in heat}
            yield from (x.answered(failure) for x in heat if (failure := known[x.candidate]))
            if timed := [request for request in heat if not known[request.candidate]]:
                yield from self._time(timed, deadline)

    def _enter(self, problem: Problem, launch: _Launch, labels: Sequence[Candidate]) -> None:
        """Several launches may be one problem, as on several ranks. All were checked; the first is timed."""
        facts = launch.facts
        if obstacle := facts.get("obstacle"):
            self._obstacles[problem] = obstacle
            return
        for fault, details in (Fault.RUN, facts["errors"]), (Fault.WRONG, facts["wrong"]):
            for place, detail in details.items():
                self._failures[problem, labels[int(place)]] = Failure(fault, printable(detail))
        if self._launches.setdefault(problem, launch) is launch:
            places = reversed(list(enumerate(labels)))  # of two that are alike, the first
            self._places[problem] = {
                label: place for place, label in places if place not in facts["cannot_run"]
            }

    def _inspect(self, problem: Problem, candidates: Sequence[Candidate]) -> Inspection:
        if (places := self._places.get(problem)) is None:
            return Inspection(self._obstacles.get(problem, _NOT_LAUNCHED), self._offer)
        if all((problem, label) in self._failures for label in places):
            return Inspection("no config can run it", self._offer)
        return Inspection(None, self._offer, None, {label: label for label in candidates if label in places})

    def _known_failure(self, request: Request) -> Failure | None:
        if request.candidate not in self._places.get(request.problem, ()):
            return _CANNOT_RUN
        return self._failures.get((request.problem, request.candidate))

    def _time(self, heat: Sequence[Request], deadline: float) -> Iterator[Cell]:
        launch, places = self._launches[heat[0].problem], self._places[heat[0].problem]
        guest = launch.guest
        while guest.unanswered:  # of a heat that was cut off
            if not self._answer(guest, deadline):
                return
        guest.send([launch.number, [places[request.candidate] for request in heat]])
        guest.unanswered = len(heat)
        for request in heat:
            started = time.monotonic()
            if not (answer := self._answer(guest, deadline)):
                return
            if 0 < (time_us := answer.get("time_us", math.nan)) < math.inf:
                self._cells_s.append(max(time.monotonic() - started - USUAL_RUNS * time_us / 1e6, 0))
                yield request.answered(Timing(time_us, (time_us,)))
            else:
                yield request.answered(
                    Failure(Fault.RUN, printable(answer.get("error", f"its time is {time_us}")))
                )

    def _answer(self, guest: Guest, deadline: float) -> Any:
        """A process's next answer; None if the deadline comes first."""
        patience = time.monotonic() + TIMEOUTS.build_s
        if answer := guest.receive(min(deadline + _GRACE_S, patience)):
            guest.unanswered -= 1
        elif guest.is_lost or time.monotonic() >= patience:
            fault = "died" if guest.is_lost else "hung"
            raise DeviceLostError(
                f"the program's process {fault} while {self.description.setup.kernels} was timed"
            )
        return answer


def benches_of(guests: Sequence[Guest]) -> tuple[list[TritonBench], list[str]]:
    """A bench for each kernel and model of GPU, in the order of their first launches, and any warnings."""
    groups: dict[tuple[str, str, str], list[_Launch]] = defaultdict(list)
    for guest in guests:
        for number, facts in enumerate(guest.launches or ()):
            groups[printable(facts["kernel"]), facts["version"], facts["gpu"]].append(
                _Launch(guest, number, facts)
            )
    benches, warnings = [], []
    for (name, version, _), launches in groups.items():
        versions = sorted({other for other_name, other, _ in groups if other_name == name})
        if len(launches[0].facts["keys"]) > MAX_KEYS:
            warnings.append(f"{name} is left to Triton, since it has more than {MAX_KEYS} keys")
        else:  # a function may make several kernels of one name
            benches.append(
                TritonBench(name if len(versions) == 1 else f"{versions.index(version) + 1}.{name}", launches)
            )
    return benches, warnings
