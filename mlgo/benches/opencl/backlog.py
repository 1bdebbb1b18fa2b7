"""The requests of one call, on their way to the timer: planned only as needed, and held until built."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from mlgo.benches.opencl.builds import Builds, Built
from mlgo.opencl.plan.plan import Plan, Unrunnable
from mlgo.opencl.plan.variant import Variant
from mlgo.timings.bench import Request
from mlgo.timings.records import Cell, Failure, Fault

Planned = tuple[Plan, Variant]

_PLANNING_S = 0.05  # at a stretch, if some are ready for the device


class Ready(NamedTuple):
    request: Request
    plan: Plan
    variant: Variant
    binary: bytes
    lone_tries: int = 0  # after a fault it is timed alone, up to so many times


class Backlog:
    """Those that are built come first, so that a deadline does not find them waiting for others."""

    def __init__(
        self, requests: Sequence[Request], plan: Callable[[Request], Planned], builds: Builds, *, on_cpu: bool
    ) -> None:
        """A GPU is timed while the cores build. A CPU device is those cores, so there the two alternate."""
        self.ready: deque[Ready] = deque()
        self._plan, self._builds, self._alternate = plan, builds, on_cpu
        self._unplanned = deque(requests)
        self._unbuilt: dict[Variant, list[tuple[Request, Plan]]] = {}
        self._failed: list[Cell] = []

    def __bool__(self) -> bool:
        return bool(self.ready or self._unplanned or self._unbuilt or self._failed)

    def advance(self, count: int) -> None:
        """Make `count` ready, as far as that takes no waiting."""
        for variant, built in self._builds.finished(self._unbuilt).items():
            for request, plan in self._unbuilt.pop(variant):
                self._pass_on(request, plan, variant, built)
        end = time.monotonic() + _PLANNING_S
        while self._unplanned and len(self.ready) < count and not (self.ready and time.monotonic() > end):
            self._admit(self._unplanned.popleft())

    def wait(self, deadline: float) -> None:
        """For a build, if there is nothing else to do."""
        if self._unbuilt and not (self.ready or self._failed):
            wave = dict(islice(self._unbuilt.items(), self._builds.width if self._alternate else None))
            self._builds.start({variant: plan for variant, ((_, plan), *_) in wave.items()}, needed=True)
            self._builds.wait_for(wave, deadline, every=self._alternate)

    def failures(self) -> list[Cell]:
        """Those that cannot be planned or built, each once."""
        failed, self._failed = self._failed, []
        return failed

    def stalls(self, overhead_s: float) -> Iterator[Cell]:
        """At the deadline: a cell for each build that is overdue."""
        for variant, ((request, _), *_) in self._unbuilt.items():
            if stall := request.stall(self._builds.running_s(variant), overhead_s):
                yield request.answered(stall)

    def _admit(self, request: Request) -> None:
        try:
            plan, variant = self._plan(request)
        except Unrunnable as reason:
            self._failed.append(request.answered(Failure(Fault.INVALID, str(reason))))
            return
        if variant in self._unbuilt:
            self._unbuilt[variant].append((request, plan))
        elif (built := self._builds.result(variant)) is not None:
            self._pass_on(request, plan, variant, built)
        else:
            self._unbuilt[variant] = [(request, plan)]
            if not self._alternate:
                self._builds.start({variant: plan}, needed=True)

    def _pass_on(self, request: Request, plan: Plan, variant: Variant, built: Built) -> None:
        if isinstance(built, Failure):
            self._failed.append(request.answered(built))
        else:
            self.ready.append(Ready(request, plan, variant, built))
