"""A farm worker's side: its bench stays open between the tasks that a client sends."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from mlgo.gemm.candidate import Candidate
from mlgo.gemm.problem import Problem
from mlgo.options import Level
from mlgo.timings.bench import Bench, Events, Monitor, Request, Traits
from mlgo.timings.records import Cell, Drift
from mlgo.timings.setup import Setup

T = TypeVar("T")

_BULLETIN_S = 0.5  # results go back this often
_ABANDONED_S = 3600  # a client that was killed never says that it has gone


@dataclass(frozen=True, slots=True)
class Bulletin:
    """What a station has measured since its last one."""

    events: list[Cell | Drift]
    overheads: dict[str, float]  # of the candidates just timed, and so built
    finished: bool


@dataclass(frozen=True, slots=True)
class Introduction:
    """The attributes of a station's bench."""

    setup: Setup
    traits: Traits
    remarks: Sequence[str]
    warnings: Sequence[str]
    cautions: Sequence[str]
    problems: Sequence[Problem] | None


class Inspection(NamedTuple):
    obstacle: str | None
    baseline: Candidate | None = None
    leads: Sequence[Candidate] = ()


class Station:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.used = bench, time.monotonic()
        self._monitor: Monitor | None = None
        self._thread, self._halting = ThreadPoolExecutor(1), False
        self._run: Future[None] | None = None
        self._events: deque[Cell | Drift] = deque()

    def offer(self, dtype: str, level: Level) -> tuple[list[Candidate], Candidate | None]:
        """The candidates and the default."""
        return list(self.bench.candidates(dtype, level)), self.bench.default(dtype)

    def inspect(self, problems: Sequence[Problem]) -> list[Inspection]:
        obstacles = ((problem, self.bench.obstacle(problem)) for problem in problems)
        return [
            Inspection(why) if why else Inspection(None, self.bench.baseline(p), self.bench.leads(p))
            for p, why in obstacles
        ]

    def rows(
        self, problems: Sequence[Problem], labels: Sequence[Candidate]
    ) -> list[dict[str, tuple[int, float]]]:
        """For each cell that exists, a number for its form, and its overhead."""

        def row(problem: Problem) -> dict[str, tuple[int, float]]:
            numbers: dict[Hashable, int] = {}
            forms = ((label, self.bench.form(problem, label)) for label in labels)
            return {
                label: (numbers.setdefault(form, len(numbers)), self.bench.overhead(problem, label))
                for label, form in forms
                if form is not None
            }

        return list(map(row, problems))

    def begin(
        self,
        monitor: Callable[[Bench], Monitor] | None,
        requests: Sequence[Request],
        references: Sequence[Cell],
        seconds: float,
    ) -> Bulletin:
        """Measuring goes on in a thread, so that the device does not wait while bulletins travel."""
        self._halt()
        deadline = time.monotonic() + seconds
        if monitor:
            self._monitor = self._monitor or self.bench.monitored(monitor)
            events = self._monitor.measure(requests, references, deadline)
        else:
            events = self.bench.measure(requests, deadline)
        self._run = self._thread.submit(self._drain, events)
        return self.proceed()

    def proceed(self) -> Bulletin:
        assert self._run
        finished = bool(wait([self._run], _BULLETIN_S).done)
        events = [self._events.popleft() for _ in range(len(self._events))]
        if finished and (error := self._run.exception()):
            if not events:
                raise error
            finished = False  # what came before the error goes first
        latest = {event.candidate: event.problem for event in events if isinstance(event, Cell)}
        overheads = {label: self.bench.overhead(p, Candidate(label)) for label, p in latest.items()}
        return Bulletin(events, overheads, finished)

    def close(self) -> None:
        self._halt()
        self._thread.shutdown()
        self.bench.close()

    def _drain(self, events: Events) -> None:
        with closing(events):
            for event in events:
                self._events.append(event)
                if self._halting:
                    break

    def _halt(self) -> None:
        self._halting = True
        wait([self._run] if self._run else [])
        self._halting = False
        self._events.clear()


# Kept here and not as a task's result, which Dask would try to spill to disk or move to another worker.
_stations: dict[str, Station] = {}


def open_station(key: str, opener: Callable[[], Bench]) -> Introduction:
    for old, station in list(_stations.items()):
        if time.monotonic() - station.used > _ABANDONED_S:
            close_station(old)
    _stations[key] = Station(bench := opener())
    return Introduction(
        bench.setup, bench.traits, bench.remarks, bench.warnings, bench.cautions, bench.problems
    )


def call_station(key: str, method: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    _stations[key].used = time.monotonic()
    return method(_stations[key], *arguments)


def close_station(key: str) -> None:
    if station := _stations.pop(key, None):
        station.close()
