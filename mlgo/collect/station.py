"""A farm worker's side: its bench stays open between the tasks that a client sends."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from mlgo.collect.meter import Drift, Events, Meter
from mlgo.gemm.problem import Problem
from mlgo.timings.bench import Bench, Level, Request
from mlgo.timings.records import Cell, Setup

T = TypeVar("T")

_REPORT_S = 0.5  # results go back this often, or as they come if they come slower
_ABANDONED_S = 3600  # a client that was killed never says that it has gone


@dataclass(frozen=True, slots=True)
class Report:
    events: list[Cell | Drift]
    overheads: dict[str, float]  # of the candidates just timed, and so built
    finished: bool


class Station:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.used = bench, time.monotonic()
        self._meter = Meter(bench)
        self._events: Events | None = None

    def offer(self, dtype: str, level: Level) -> tuple[list[str], str | None]:
        """The candidates and the default."""
        return list(self.bench.candidates(dtype, level)), self.bench.default(dtype)

    def refusals(self, problems: Sequence[Problem]) -> list[str | None]:
        return [self.bench.refusal(problem) for problem in problems]

    def rows(self, problems: Sequence[Problem], labels: Sequence[str]) -> list[dict[str, tuple[int, float]]]:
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

    def begin(self, requests: Sequence[Request], reference: Cell | None, seconds: float) -> Report:
        self._events = self._meter.measure(requests, reference, time.monotonic() + seconds)
        return self.proceed()

    def proceed(self) -> Report:
        due, events, finished = time.monotonic() + _REPORT_S, [], True
        for event in self._events or ():
            events.append(event)
            if time.monotonic() > due:
                finished = False
                break
        latest = {event.candidate: event.problem for event in events if isinstance(event, Cell)}
        return Report(events, {c: self.bench.overhead(problem, c) for c, problem in latest.items()}, finished)

    def close(self) -> None:
        if self._events:
            self._events.close()
        self.bench.close()


# Kept here and not as a task's result, which Dask would try to spill to disk or move to another worker.
_stations: dict[str, Station] = {}


def open_station(key: str, opener: Callable[[], Bench]) -> Setup:
    for old, station in list(_stations.items()):
        if time.monotonic() - station.used > _ABANDONED_S:
            close_station(old)
    _stations[key] = Station(opener())
    return _stations[key].bench.setup


def call_station(key: str, method: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    _stations[key].used = time.monotonic()
    return method(_stations[key], *arguments)


def close_station(key: str) -> None:
    if station := _stations.pop(key, None):
        station.close()
