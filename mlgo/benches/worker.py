"""What a bench measures is not trusted: it runs in a worker process, which is timed from outside.

A worker is `subprocess` running this module. Forking after OpenCL is in use hangs, and `multiprocessing`
fails inside a Dask worker and runs again a script that has no `__main__` guard.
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
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

from mlgo import interrupts
from mlgo.errors import MlgoError
from mlgo.store.records import Failure, Fault


class ProcessLostError(Exception):
    """The process died or hung during a call, and is gone."""

    def __init__(self, fault: Fault, detail: str) -> None:
        super().__init__(detail)
        self.failure = Failure(fault, detail)


class Worker:
    """A child process that serves the methods of a module's `Service`, for one thread at a time.

    A call that fails ends the process, since a late reply would be taken for the next call's. The next call
    starts another.
    """

    def __init__(
        self,
        module: str,
        subject: str,
        environment: Mapping[str, str] = {},
        on_start: Callable[["Worker"], object] = lambda _: None,
        on_output: Callable[[str], None] | None = None,
    ) -> None:
        """`subject` is blamed for a crash or a hang: "the driver". `on_start` sets up each new process.

        `on_output` is given what the process printed during each call.
        """
        self._module, self._subject, self._environment = module, subject, environment
        self._on_start, self._on_output = on_start, on_output
        self._process: subprocess.Popen[bytes] | None = None
        self._killed = self._retired = False

    @property
    def running(self) -> bool:
        return self._process is not None and not self._retired

    def start(self) -> None:
        """Start the process, unless it is running."""
        if self.running:
            return
        self.close()
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **self._environment},
            start_new_session=True,  # so that Ctrl-C does not look like a crash
        )
        if self._killed:
            self.kill()
        with self._closed_on_error():
            self._on_start(self)

    def call(self, method: str, *arguments: object, timeout: float) -> Any:
        self.send(method, *arguments)
        return self.receive(timeout)

    def send(self, method: str, *arguments: object) -> None:
        """Start a call. Its reply must be received before the next is sent."""
        self.start()
        assert self._process
        assert self._process.stdin
        self._log.seek(0)  # only this call's words can explain a crash, and the disk must not fill
        self._log.truncate()
        with self._closed_on_error(), suppress(BrokenPipeError):  # `receive` finds the process gone
            pickle.dump((method, arguments), self._process.stdin)
            self._process.stdin.flush()

    def receive(self, timeout: float) -> Any:
        assert self._process
        assert self._process.stdout
        with self._closed_on_error(), self._relaying(), selectors.PollSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            if not interrupts.wait_until(selector.select, time.monotonic() + timeout):
                raise ProcessLostError(Fault.TIMEOUT, f"no answer from {self._subject} in {timeout:.0f} s")
            try:
                reply = pickle.load(self._process.stdout)
            except (EOFError, pickle.UnpicklingError):
                raise ProcessLostError(Fault.CRASH, self._last_words(self._process)) from None
            if isinstance(reply, MlgoError):
                raise reply
            return reply

    def retire(self) -> None:
        """Start to end the process, and do not wait for that."""
        self._retired = True
        self._signal()

    def kill(self) -> None:
        """End the process for good: any later one dies at its start. Any thread may call this."""
        self._killed = True
        self._signal()

    def close(self) -> None:
        self._signal()
        process, self._process, self._retired = self._process, None, False
        if process:
            with suppress(BrokenPipeError), self._log, process:
                pass  # leaving closes the pipes and reaps the process

    def _signal(self) -> None:
        if (process := self._process) and process.returncode is None:
            _kill_group(process.pid)

    def _last_words(self, process: subprocess.Popen[bytes]) -> str:
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
            _kill_group(process.pid)  # what it started must not outlive it
        code = process.returncode or 0
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        ending = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return ": ".join((f"{self._subject} ended the process ({ending})", *words))

    @contextmanager
    def _relaying(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._on_output:
                self._log.seek(0)
                self._on_output(self._log.read().decode(errors="replace"))

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def _kill_group(leader: int) -> None:
    """Kill a process, with any compiler or linker that it started."""
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _serve(module: str) -> None:
    """In the child: answer the parent's calls, until the parent ends."""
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

    service = import_module(module).Service()  # before a second thread may import, to unpickle a call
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
    """An error in words, since it may not survive pickling itself."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename}:{frame.lineno}"
    return MlgoError(f"{type(error).__name__} in the process that measures, at {place}: {error}")


if __name__ == "__main__":
    _serve(sys.argv[1])
