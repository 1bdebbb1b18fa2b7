"""One device, watched as it measures: a known cell is timed again between stretches of work.

If that reference slows or speeds up, and two others agree, times are corrected and the stretch in doubt is
timed again. If it fails, the fault is the device's, and the failures before it are not held against their
cells.
"""

import math
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from statistics import median, median_low

from mlgo.benches.base import Bench, DeviceLostError, Events, Request
from mlgo.gemm.config import Candidate
from mlgo.gemm.problem import Problem
from mlgo.store.records import Cell, Drift, Failure, Fault, Timing

WITNESSES = 3  # readings that must agree on a change of speed
_STRETCH_S = 0.5  # of device time between readings
_FEWEST, _MOST = 32, 4096  # cells a stretch: enough to keep parallel builds busy
_SHIFT = 0.06  # a smaller change of speed is taken for noise
_SCATTERS = 3  # and so is one within this many times the reference's usual scatter
_REMEMBERED_READINGS = 9  # from which that scatter is taken
_OVERTIME_S = 0.5  # for the reading that closes a run
_STREAK = 12  # this many failures in a row put the device in doubt
_SLOW_START_S = 0.1  # a cell with more overhead than this makes readings dear
_MAX_PROBE_SHARE = 0.1  # of the time, where readings cost that much


class DriftMonitor:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._clock = bench, bench.clock
        self._slowdown = 1.0
        self._scatter: deque[float] = deque([0.0], maxlen=_REMEMBERED_READINGS)
        self._probed: Sequence[Cell] = ()
        self._stretch = _FEWEST
        self._next_probe_at = 0.0

    def measure(self, requests: Sequence[Request], references: Sequence[Cell], deadline: float) -> Events:
        if references and references != self._probed:  # it may have warmed or cooled since the last run
            yield from self._probe(references, deadline)
        waiting = list(requests)
        while waiting and self._clock() < deadline:
            size = self._size(waiting)
            stretch, waiting, before = waiting[:size], waiting[size:], self._slowdown
            timed, cut_off = yield from self._checked(stretch, references, deadline)
            waiting[:0] = cut_off
            if self._slowdown != before:
                yield from self._checked(timed, references, deadline)

    def _size(self, waiting: list[Request]) -> int:
        """The length of the next stretch. It ends with a problem, unless that would double it."""
        size, most = self._stretch, min(len(waiting), 2 * self._stretch)
        while size < most and waiting[size].problem == waiting[size - 1].problem:
            size += 1
        return size

    def _checked(
        self, requests: Sequence[Request], references: Sequence[Cell], deadline: float
    ) -> Generator[Cell | Drift, None, tuple[list[Request], list[Request]]]:
        """Time a stretch and then the reference. Returns those timed, and those that failures cut off."""
        left: dict[tuple[Problem, str], Request] = {
            (request.problem, request.candidate): request for request in requests
        }
        timed: list[Request] = []
        suspects: list[Cell] = []
        streak, busy_s = 0, 0.0
        asked = [
            Request(r.problem, r.candidate, r.cutoff_us * self._slowdown, slowest_s=r.slowest_s)
            for r in requests
        ]
        with closing(self._bench.measure(asked, deadline)) as cells:
            for cell in cells:
                request, result = left.pop((cell.problem, cell.candidate)), cell.result
                if isinstance(result, Timing):
                    timed.append(request)
                    busy_s += sum(result.samples_us) / 1e6
                    yield from suspects
                    suspects, streak = [], 0
                    corrected = Timing(result.time_us / self._slowdown, result.samples_us, result.pack_us)
                    yield Cell(cell.problem, cell.candidate, corrected)
                elif not references:
                    yield cell
                else:
                    suspects.append(cell)
                    streak += _STREAK if result.hung else 1  # the next cell might hang as long
                    if streak >= _STREAK:
                        break
        if busy_s:
            self._stretch = int(min(max(_STRETCH_S * len(timed) / busy_s, _FEWEST), _MOST))
        if references and (suspects or (timed and self._clock() >= self._next_probe_at)):
            yield from self._probe(references, deadline + _OVERTIME_S)
        yield from suspects
        return timed, list(left.values()) if streak >= _STREAK else []

    def _probe(self, references: Sequence[Cell], deadline: float) -> Events:
        tolerance = max(_SHIFT, _SCATTERS * median_low(self._scatter))
        readings: list[float] = []
        # A shift takes three readings in a row, of different cells where there are three. One cell can be
        # 25 % slower for seconds on an H200 whose other timings do not move.
        while len(readings) < WITNESSES and all(abs(reading) > tolerance for reading in readings):
            reference = references[len(readings) % len(references)]
            if (time_us := self._time(reference, deadline)) is None:
                return
            readings.append(math.log(time_us / reference.time_us / self._slowdown))
        self._probed = references
        self._scatter.append(abs(readings[0]))  # shifts count too: if they keep coming, they are noise
        overhead_s = self._bench.describe().costs.cell_s
        pause_s = overhead_s / _MAX_PROBE_SHARE if overhead_s > _SLOW_START_S else 0
        self._next_probe_at = self._clock() + pause_s
        if min(readings) > tolerance or max(readings) < -tolerance:
            self._slowdown *= math.exp(median(readings))
            yield Drift(self._slowdown, shift=True)
        else:
            yield Drift(self._slowdown * math.exp(readings[-1]))

    def _time(self, reference: Cell, deadline: float) -> float | None:
        """The reference's time. None if the deadline came first, or if this run's flags rule it out."""
        request = Request(reference.problem, Candidate(reference.candidate))
        for _ in range(2):
            cells = list(self._bench.measure([request], deadline))
            if not cells or (isinstance(cells[0].result, Failure) and cells[0].result.fault is Fault.INVALID):
                return None
            if isinstance(cells[0].result, Timing):
                return cells[0].time_us
        raise DeviceLostError(
            f"{self._bench.describe().setup.device} has stopped working: {reference.candidate} ran on "
            f"{reference.problem} before, and now fails ({cells[0].result})"
        )
