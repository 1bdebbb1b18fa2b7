"""Ctrl-C at safe points only.

Python raises `KeyboardInterrupt` between any two instructions of the main thread, even between taking a lock
and entering the block that would release it. Another thread then waits for that lock for good. So code that
shares a lock runs under `deferred`, where an interrupt is only noted, and `check` raises it.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType

_TICK_S = 0.1  # between checks, in a wait

_pending: list[Callable[[], object]] | None = None  # the handlers that are due; None unless deferring


@contextmanager
def deferred() -> Iterator[None]:
    """Put off the handlers of SIGINT and SIGTERM until a `check`, or the end of the outermost such block."""
    global _pending
    if _pending is not None or not _on_main_thread():
        yield
        return
    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(handler := signal.getsignal(number)):
                restore.callback(signal.signal, number, handler)
                signal.signal(number, partial(_note, handler))
        _pending = []
        try:
            yield
        finally:
            due, _pending = _pending, None
            for handle in due:
                handle()


@contextmanager
def held() -> Iterator[None]:
    """Hold SIGINT, SIGTERM and SIGHUP until a short block ends, even those that would end the process.

    A signal mask would not do: it covers one thread, and the signal would go to another.
    """
    with ExitStack() as due, ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if _on_main_thread() and (handler := signal.getsignal(number)) is not None:
                restore.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: due.callback(signal.raise_signal, number))
        yield


def check() -> None:
    """Run any handler that was put off, which as a rule raises. The caller must hold no lock."""
    while _pending and _on_main_thread():
        _pending.pop(0)()


def wait_until(ready: Callable[[float], object], deadline: float) -> bool:
    """Whether `ready`, which may block for the seconds that it is given, came true by `deadline`."""
    while True:
        check()
        left = max(deadline - time.monotonic(), 0)
        if ready(min(left, _TICK_S)):
            return True
        if left <= _TICK_S:
            return False


def _note(handler: Callable[[int, FrameType | None], object], number: int, frame: FrameType | None) -> None:
    if _pending is None:
        handler(number, frame)
    else:
        _pending.append(partial(handler, number, frame))


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
