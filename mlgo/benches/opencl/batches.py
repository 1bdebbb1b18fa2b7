"""The timer's process, seen from outside: batches go to it, and a fault in one is traced to its cell."""

import time
from collections import deque
from collections.abc import Sequence
from itertools import islice

from mlgo.benches.opencl.backlog import Ready
from mlgo.benches.opencl.builds import Builds
from mlgo.benches.opencl.process import DriverProcess
from mlgo.benches.process import ProcessLostError
from mlgo.gemm.problem import Problem
from mlgo.opencl.plan.variant import Variant
from mlgo.timings.bench import SLOWEST_FLOPS
from mlgo.timings.records import Cell, Failure, Fault, Timing

TIMEOUT_S = 20.0  # for a cell, plus the time of its arithmetic at `SLOWEST_FLOPS`
PATIENCE = 5  # times the longest overhead seen, after which a cell or a build is overdue

_LEAST_OVERHEAD_S = 1.0
_ELEMENTS_A_SECOND = 1e8  # of operands, that even a slow device allocates and fills
_GRACE_S = 1.0  # that a batch may run past the deadline
_FEWEST_OFFERED, _MOST_OFFERED = 16, 256  # cells; the timer takes as many as make a short batch
_LONE_TRIES = 2  # an earlier kernel may have done the harm, so a crash gets a second try in a new process

Result = Timing | Failure | None
"""None if the deadline came first, which says nothing of the cell."""


class Batches:
    """One batch runs at a time. Its cells stay at the head of `ready` until they have a result."""

    def __init__(self, process: DriverProcess, builds: Builds) -> None:
        self.size = _FEWEST_OFFERED  # to offer next
        self._process, self._builds = process, builds
        self._longest_s = _LEAST_OVERHEAD_S  # that a batch has taken beside its runs
        self._loaded: set[Variant] = set()  # whose binaries the process has
        self._running: list[Ready] = []

    @property
    def overhead_s(self) -> float:
        """A first launch may compile, as a build does."""
        return max(self._longest_s, self._builds.seconds)

    @property
    def running(self) -> bool:
        return bool(self._running)

    def start(self, ready: deque[Ready], deadline: float) -> None:
        if not ready or time.monotonic() >= deadline:
            return
        batch = list(islice(ready, 1 if ready[0].lone_tries else self.size))
        if not self._process.is_open:
            self._loaded.clear()
        binaries = {item.variant: item.binary for item in batch if item.variant not in self._loaded}
        trials = [(item.plan, item.variant, item.request.cutoff_us) for item in batch]
        self._process.send("time", trials, binaries)
        self._loaded.update(binaries)
        self._running = batch

    def finish(self, ready: deque[Ready], deadline: float) -> list[Cell]:
        """The cells that the running batch has settled. Any other that it reached will be timed alone."""
        alone, results = len(self._running) == 1, self._receive(deadline)
        cells, again = [], []
        for result in results:
            item = ready.popleft()
            if isinstance(result, Timing):
                cells.append(item.request.answered(result))
            elif not alone:
                again.append(item._replace(lone_tries=_LONE_TRIES))
            elif _harms(result) and (tries := (item.lone_tries or _LONE_TRIES) - 1):
                again.append(item._replace(lone_tries=tries))
            elif result:
                cells.append(item.request.answered(result))
        ready.extendleft(reversed(again))
        if not alone:
            self.size = min(max(2 * len(results), self.size * 3 // 4, _FEWEST_OFFERED), _MOST_OFFERED)
        return cells

    def abandon(self) -> None:
        """The running batch is no longer wanted, and its reply would be taken for the next one's."""
        if self._running:
            self._receive(time.monotonic())

    def _receive(self, deadline: float) -> Sequence[Result]:
        """If the process is lost, each cell has the result that the first would have had alone."""
        batch, self._running = self._running, []
        # Only a batch's first cell can be a long one, and the timer admits no more once loading is slow.
        request, started = batch[0].request, time.monotonic()
        filling_s = _elements(request.problem) / _ELEMENTS_A_SECOND
        limit_s = TIMEOUT_S + request.problem.flops / SLOWEST_FLOPS
        overdue_s = PATIENCE * self.overhead_s + filling_s + request.slowest_s
        left_s = max(deadline - started, 0)
        if len(batch) > 1:  # leave time to find the one that hangs
            left_s = max(left_s / 2, left_s - PATIENCE * self.overhead_s)
        allowed_s = min(limit_s, overdue_s, left_s + _GRACE_S)
        try:
            results: list[Result] = self._process.receive(allowed_s)
        except ProcessLostError as lost:
            cut_off = lost.failure.hung and allowed_s < limit_s
            result = request.stall(allowed_s, self.overhead_s + filling_s) if cut_off else lost.failure
            return [result] * len(batch)
        sampled_s = sum(sum(result.samples_us) for result in results if isinstance(result, Timing)) / 1e6
        self._longest_s = max(self._longest_s, time.monotonic() - started - filling_s - 2 * sampled_s)
        if any(map(_harms, results)):
            self._process.close()  # after an error, a driver may refuse all further work
        return results


def _harms(result: Result) -> bool:
    return isinstance(result, Failure) and result.fault in (Fault.CRASH, Fault.RUN)


def _elements(problem: Problem) -> int:
    m, n, k, b = problem.shape
    return (m * k + k * n + m * n) * b
