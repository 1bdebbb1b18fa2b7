"""What a bench measures is not trusted: it runs in a child process, which is timed from outside.

A child is `subprocess` running a module that calls `serve`. Forking after OpenCL is in use hangs, and
`multiprocessing` fails inside a Dask worker and runs again a script that has no `__main__` guard.
"""

import os
import pickle
import queue
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from mlgo import interrupts
from mlgo.errors import MlgoError
from mlgo.store.records import Failure, Fault


class ProcessLostError(Exception):
    """The child died or hung during a call, and is gone."""

    def __init__(self, fault: Fault, detail: str) -> None:
        super().__init__(detail)
        self.failure = Failure(fault, detail)


class Child:
    """One child process, for one thread at a time. Any thread may `kill` it."""

    def __init__(self, module: str, subject: str, environment: Mapping[str, str]) -> None:
        """`subject` is what a message blames for a crash or a hang: "the driver"."""
        self._subject = subject
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **environment},
            start_new_session=True,  # so that Ctrl-C does not look like a crash
        )

    def call(self, method: str, *arguments: object, timeout: float) -> Any:
        """Call a method of the child's service."""
        self.send(method, *arguments)
        return self.receive(timeout)

    def send(self, method: str, *arguments: object) -> None:
        """Start a call. Its reply must be received before the next is sent."""
        assert self._process.stdin
        self._log.seek(0)  # only this call's words can explain a crash, and the disk must not fill
        self._log.truncate()
        with suppress(BrokenPipeError):  # `receive` finds the child gone
            pickle.dump((method, arguments), self._process.stdin)
            self._process.stdin.flush()

    def receive(self, timeout: float) -> Any:
        replies = self._process.stdout
        assert replies
        try:
            with selectors.PollSelector() as selector:
                selector.register(replies, selectors.EVENT_READ)
                if not interrupts.wait_until(selector.select, time.monotonic() + timeout):
                    raise ProcessLostError(
                        Fault.TIMEOUT, f"no answer from {self._subject} in {timeout:.0f} s"
                    )
            reply = pickle.load(replies)
        except (EOFError, pickle.UnpicklingError):
            raise ProcessLostError(Fault.CRASH, self._last_words()) from None
        if isinstance(reply, MlgoError):
            raise reply
        return reply

    def kill(self) -> None:
        if self._process.returncode is None:
            self._kill_group()

    def close(self) -> None:
        self.kill()
        with suppress(BrokenPipeError), self._log, self._process:
            pass  # leaving closes the pipes and reaps the process

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler or linker that it started

    def _last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
            self._kill_group()  # what it started must not outlive it
        code = self._process.returncode or 0
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        ending = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return ": ".join((f"{self._subject} ended the process ({ending})", *words))


def serve(service: object) -> None:
    """In the child: answer the parent's calls with the methods of `service`, until the parent ends."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)  # the service must not read the calls,
    os.dup2(2, 1)  # nor print into the replies,
    os.register_at_fork(after_in_child=partial(os.dup2, nothing, replies.fileno()))  # nor keep them open
    calls: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def listen() -> None:
        """End with the parent, even while a kernel hangs, and take along whatever was started here."""
        try:
            while True:
                calls.put(pickle.load(requests))
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        method, arguments = calls.get()
        try:
            reply = pickle.dumps(getattr(service, method)(*arguments))
        except Exception as error:  # the parent would take an exit for a crash, and blame the cell
            reply = pickle.dumps(error if isinstance(error, MlgoError) else _explained(error))
        replies.write(reply)
        replies.flush()


def _explained(error: Exception) -> MlgoError:
    """The error itself may not survive pickling."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename}:{frame.lineno}"
    return MlgoError(f"{type(error).__name__} in the process that measures, at {place}: {error}")
