"""The workers that have one setup. They may join, leave or die at any time."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from mlgo.timings.bench import DeviceLostError

T = TypeVar("T")

TICK_S = 0.2  # between looks at who is still there
_GRACE_S = 20  # with no worker left, for one to join or be restarted


class Remote(Protocol):
    lost: str | None  # why it can do no more

    def call(self, method: Callable[..., T], *arguments: Any) -> Future[T | None]:
        """Run a method of its `Station`. The result is None if the worker or its device is lost."""


class Crew:
    def __init__(self, device: str, stop: threading.Event) -> None:
        self._device, self._stop = device, stop
        self.remotes: list[Remote] = []  # the farm appends those that join
        self.deadline = math.inf  # of the run, past which no question waits for a worker to join

    @property
    def size(self) -> int:
        return max(sum(not remote.lost for remote in self.remotes), 1)

    def living(self, deadline: float) -> list[Remote]:
        """At least one; it waits a while if need be."""
        patience = min(time.monotonic() + _GRACE_S, deadline)
        while not self._stop.is_set():
            if living := [remote for remote in self.remotes if not remote.lost]:
                return living
            if time.monotonic() > patience:
                raise DeviceLostError(f"no worker with {self._device} is left: {self.remotes[-1].lost}")
            self._stop.wait(TICK_S)
        raise KeyboardInterrupt

    def ask(self, method: Callable[..., T], *arguments: Any) -> T:
        """What any one of the stations answers."""
        while (answer := self.living(self.deadline)[0].call(method, *arguments).result()) is None:
            pass
        return answer
