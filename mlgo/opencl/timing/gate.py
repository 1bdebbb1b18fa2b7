"""Holds a GPU's queue shut while a burst of calls lines up behind it.

A short kernel that starts on an idle GPU is timed some 2 us longer, and by an amount that varies with
the host. Behind a gate, calls run back to back and repeat to a few hundredths of a microsecond.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import pyopencl as cl

from mlgo.opencl.driver.context import Context

T = TypeVar("T")

_ATTEMPTS = 8


class Gate:
    def __init__(self, context: Context) -> None:
        self._queue = context.queue
        self._spin = context.spinner()
        self._turns_per_call = 2000.0

    def burst(self, calls: Sequence[Callable[[], T]]) -> tuple[cl.Event, list[T]]:
        """The gate's own event and what the calls returned, once they are all queued."""
        for _ in range(_ATTEMPTS):
            self._queue.finish()
            gate = self._spin(min(self._turns_per_call * (len(calls) + 2), 1e7))
            self._queue.flush()
            results = [call() for call in calls]
            self._queue.flush()
            held = gate.command_execution_status != cl.command_execution_status.COMPLETE
            # It settles just above the time that this host takes to enqueue a call.
            self._turns_per_call = min(1e5, self._turns_per_call * (0.99 if held else 1.4))
            if held:
                break
        return gate, results
