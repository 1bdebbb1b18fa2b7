"""The farm's devices of one setup, as one bench. All timings of a problem come from one of them."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cache
from typing import Any, Protocol, TypeVar

from mlgo.collect.drift import Events
from mlgo.collect.farm.station import Report, Station
from mlgo.gemm.problem import Problem
from mlgo.timings.bench import DeviceLostError, Level, Request
from mlgo.timings.records import Cell
from mlgo.timings.setup import Setup

T = TypeVar("T")
Work = dict[Problem, dict[str, Request]]

_TICK_S = 0.2
_OVERTIME_S = 1.2  # for results to come back, since a worker may be cut off without a word
_GRACE_S = 20  # with no worker left, for one to join or be restarted
_FORMS = 8000  # fetched together
_BUNDLE = 1000  # cells; problems share a task up to this, since a task costs as much as ten GPU cells


class Remote(Protocol):
    lost: str | None  # why it can do no more

    def call(self, method: Callable[..., T], *arguments: Any) -> Future[T | None]:
        """Run a method of its `Station`. The result is None if the worker or its device is lost."""


class Fleet:
    """Answers as a Bench, and measures as a DriftMonitor does."""

    def __init__(self, setup: Setup, stop: threading.Event) -> None:
        self.setup, self._stop = setup, stop
        self.remotes: list[Remote] = []  # the farm appends those that join
        self._level: Level = "normal"
        self._refusals: dict[Problem, str | None] = {}
        self._rows: dict[Problem, dict[str, tuple[int, float]]] = {}
        self._built: dict[str, float] = {}
        self._homes: dict[Problem, Remote] = {}
        self._history: Work = defaultdict(dict)
        self._offer = cache(lambda dtype, level: self._ask(Station.offer, dtype, level))

    @property
    def devices(self) -> int:
        return max(sum(not remote.lost for remote in self.remotes), 1)

    def expect(self, problems: Sequence[Problem], level: Level) -> None:
        """Name the problems beforehand, so that questions about them go out many at a time."""
        self._level = level
        self._refusals = dict(zip(problems, self._ask(Station.refusals, problems), strict=True))

    def candidates(self, dtype: str, level: Level) -> Sequence[str]:
        return self._offer(dtype, level)[0]

    def default(self, dtype: str) -> str | None:
        return self._offer(dtype, self._level)[1]

    def refusal(self, problem: Problem) -> str | None:
        return self._refusals[problem]

    def form(self, problem: Problem, candidate: str) -> int | None:
        return self._row(problem).get(candidate, (None,))[0]

    def overhead(self, problem: Problem, candidate: str) -> float:
        return self._built.get(candidate, self._row(problem).get(candidate, (0, 0.0))[1])

    def measure(self, requests: Sequence[Request], references: Sequence[Cell], deadline: float) -> Events:
        waiting: Work = defaultdict(dict)
        for request in requests:
            waiting[request.problem][request.candidate] = request
        running: dict[Future[Report | None], tuple[Remote, Work]] = {}
        while (running or waiting) and time.monotonic() < deadline + _OVERTIME_S * bool(running):
            busy = [remote for remote, _ in running.values()]
            for remote in self._living(deadline):
                seconds = deadline - time.monotonic()
                if remote not in busy and seconds > 0 and (work := self._take(remote, waiting, busy)):
                    asked = [request for row in work.values() for request in row.values()]
                    running[remote.call(Station.begin, asked, references, seconds)] = remote, work
                    busy.append(remote)
            for future in wait(running, _TICK_S, FIRST_COMPLETED).done:
                remote, work = running.pop(future)
                if (report := future.result()) is None:
                    waiting.update(work)
                    continue
                if not report.finished:
                    running[remote.call(Station.proceed)] = remote, work
                self._built.update(report.overheads)
                yield from report.events

    def _take(self, remote: Remote, waiting: Work, busy: list[Remote]) -> Work:
        """A bundle of problems: its own, then those that have no device, then one that another has begun.

        A problem that moves takes its earlier cells with it, to be timed again.
        """
        room = min(sum(map(len, waiting.values())) / (2 * self.devices), _BUNDLE)
        own = [problem for problem in waiting if self._homes.get(problem) is remote]
        free = [problem for problem in waiting if not (home := self._homes.get(problem)) or home.lost]
        begun = (
            p for p in reversed(waiting) if self._homes[p] in busy and len(self._history[p]) < len(waiting[p])
        )
        work: Work = {}
        for problem in own + free or list(begun)[:1]:
            asked, history = waiting.pop(problem), self._history[problem]
            history.update(asked)
            work[problem] = asked if self._homes.get(problem) is remote else dict(history)
            self._homes[problem] = remote
            if (room := room - len(work[problem])) <= 0:
                break
        return work

    def _living(self, deadline: float) -> list[Remote]:
        patience = min(time.monotonic() + _GRACE_S, deadline)
        while not self._stop.is_set():
            if living := [remote for remote in self.remotes if not remote.lost]:
                return living
            if time.monotonic() > patience:
                raise DeviceLostError(f"no worker with {self.setup.device} is left: {self.remotes[-1].lost}")
            self._stop.wait(_TICK_S)
        raise KeyboardInterrupt

    def _row(self, problem: Problem) -> dict[str, tuple[int, float]]:
        if problem not in self._rows:
            others = (p for p, why in self._refusals.items() if not why and p.dtype == problem.dtype)
            labels = self.candidates(problem.dtype, self._level)
            page = [problem, *[p for p in others if p not in self._rows][: _FORMS // len(labels)]]
            rows = self._ask(Station.rows, page, labels)
            self._rows.update(zip(page, rows, strict=True))
        return self._rows[problem]

    def _ask(self, method: Callable[..., T], *arguments: Any) -> T:
        while (answer := self._living(float("inf"))[0].call(method, *arguments).result()) is None:
            pass
        return answer
