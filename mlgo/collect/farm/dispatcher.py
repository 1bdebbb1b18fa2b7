"""Shares requests among a crew, so that all timings of a problem come from one device."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from mlgo.collect.farm.crew import TICK_S, Crew, Remote
from mlgo.collect.farm.station import Bulletin, Station
from mlgo.gemm.problem import Problem
from mlgo.timings.bench import Bench, Events, Monitor, Request
from mlgo.timings.records import Cell

_Assignment = dict[Problem, dict[str, Request]]

_OVERTIME_S = 1.2  # for results to come back, since a worker may be cut off without a word
_BUNDLE_CELLS = 1000  # problems share a task up to this, since a task costs as much as ten GPU cells


class Dispatcher:
    def __init__(
        self, crew: Crew, overheads: dict[str, float], monitor: Callable[[Bench], Monitor] | None
    ) -> None:
        """Each device runs a `monitor`, if one is given. `overheads` are kept up to date, by candidate."""
        self._crew, self._overheads, self._monitor = crew, overheads, monitor
        self._homes: dict[Problem, Remote] = {}
        self._history: _Assignment = defaultdict(dict)

    def measure(self, requests: Sequence[Request], references: Sequence[Cell], deadline: float) -> Events:
        waiting: _Assignment = defaultdict(dict)
        for request in requests:
            waiting[request.problem][request.candidate] = request
        running: dict[Future[Bulletin | None], tuple[Remote, _Assignment]] = {}
        while (running or waiting) and time.monotonic() < deadline + (_OVERTIME_S if running else 0):
            busy = [remote for remote, _ in running.values()]
            for remote in self._crew.living(deadline):
                seconds = deadline - time.monotonic()
                if remote not in busy and seconds > 0 and (work := self._take(remote, waiting, busy)):
                    asked = [request for row in work.values() for request in row.values()]
                    begun = remote.call(Station.begin, self._monitor, asked, references, seconds)
                    running[begun] = remote, work
                    busy.append(remote)
            for future in wait(running, TICK_S, FIRST_COMPLETED).done:
                remote, work = running.pop(future)
                if (bulletin := future.result()) is None:
                    waiting.update(work)
                    continue
                if not bulletin.finished:
                    running[remote.call(Station.proceed)] = remote, work
                self._overheads.update(bulletin.overheads)
                yield from bulletin.events

    def _take(self, remote: Remote, waiting: _Assignment, busy: list[Remote]) -> _Assignment:
        """A bundle of problems: its own, then those that have no device, then one that another has begun.

        A problem that moves takes its earlier cells with it, to be timed again.
        """
        room = min(sum(map(len, waiting.values())) / (2 * self._crew.size), _BUNDLE_CELLS)
        own = [problem for problem in waiting if self._homes.get(problem) is remote]
        free = [problem for problem in waiting if not (home := self._homes.get(problem)) or home.lost]
        begun = (
            p for p in reversed(waiting) if self._homes[p] in busy and len(self._history[p]) < len(waiting[p])
        )
        work: _Assignment = {}
        for problem in own + free or list(begun)[:1]:
            asked, history = waiting.pop(problem), self._history[problem]
            history.update(asked)
            work[problem] = asked if self._homes.get(problem) is remote else dict(history)
            self._homes[problem] = remote
            if (room := room - len(work[problem])) <= 0:
                break
        return work
