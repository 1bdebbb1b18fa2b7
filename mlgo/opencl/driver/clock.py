"""Checks a driver's event times against the host's clock. They should be nanoseconds, and Apple's are not."""

import math
import time
from collections.abc import Callable

import numpy as np
import pyopencl as cl

SPIN_SOURCE = (
    "kernel void spin(global float *x, int turns) { float y = *x; while (turns--) y = y * y + 0.1f; *x = y; }"
)
_APPLE_TICK_NS = 125 / 3  # a 24 MHz counter
_LONG_RUN_NS = 30e6  # far below any watchdog
_LEAST_RUN_TO_OVERHEAD = 10
_TRIES = 3  # other work can only delay the host, so the shortest counts


class Spinner:
    """Keeps the device busy, for a time in proportion to `turns`."""

    def __init__(self, queue: cl.CommandQueue, program: cl.Program) -> None:
        self._queue = queue
        self._kernel = cl.Kernel(program, "spin")
        self._word = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(1, np.float32))
        self._kernel.set_scalar_arg_dtypes([None, np.int32])

    def __call__(self, turns: float) -> cl.Event:
        return self._kernel(self._queue, (1,), (1,), self._word, np.int32(turns))


def find_tick_ns(spin: Callable[[float], cl.Event]) -> float:
    """The nanoseconds in a tick: exactly 1, unless a run that dwarfs the cost of a launch disagrees."""
    overhead_ns, _ = _shortest_run(spin, 0)
    for power in range(14, 31):
        host_ns, ticks = _shortest_run(spin, 2**power)
        if ticks < 1.1 * host_ns < 3 * ticks:
            break
        if host_ns > _LONG_RUN_NS:
            if ticks <= 0 or host_ns < _LEAST_RUN_TO_OVERHEAD * overhead_ns:
                break  # the driver has no clock, or the device is too busy to tell
            tick_ns = (host_ns - overhead_ns) / ticks
            # Every process should find the same, so a known tick is taken exactly.
            return _APPLE_TICK_NS if math.isclose(tick_ns, _APPLE_TICK_NS, rel_tol=0.2) else tick_ns
    return 1.0


def _shortest_run(spin: Callable[[float], cl.Event], turns: int) -> tuple[int, int]:
    """By the host's clock and by the event's."""
    runs = []
    for _ in range(_TRIES):
        start = time.perf_counter_ns()
        event = spin(turns)
        event.wait()
        runs.append((time.perf_counter_ns() - start, event.profile.end - event.profile.start))
    return min(runs)
