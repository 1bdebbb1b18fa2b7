"""The driver is not trusted: it runs in a child process, which is timed from outside.

A child is `subprocess` running a module. Forking after OpenCL is in use hangs, and `multiprocessing`
fails inside a Dask worker and runs again a script that has no `__main__` guard.
"""

import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

from mlgo import interrupts
from mlgo.cores import usable_cores
from mlgo.errors import MlgoError
from mlgo.opencl.cache_folders import give_pocl_a_cache
from mlgo.timings.bench import DeviceLostError
from mlgo.timings.records import Failure, Fault

_OPENING_S = 60


class ProcessLostError(Exception):
    """The child died or hung during a call, and is gone."""

    def __init__(self, fault: Fault, detail: str) -> None:
        super().__init__(detail)
        self.failure = Failure(fault, detail)


class Child:
    """One child process, for one thread at a time. Any thread may `kill` it."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        give_pocl_a_cache()  # here, so that all the children share it
        # Idle BLAS threads spin, which would take cores from a CPU device while it is timed.
        ours = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        if usable_cores() == os.cpu_count():
            ours["POCL_AFFINITY"] = "1"  # or its threads often wake on one core, and a time doubles
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mlgo.benches.opencl.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | ours,
            start_new_session=True,  # so that Ctrl-C does not look like a driver's crash
        )

    def call(self, method: str, *arguments: object, timeout: float) -> Any:
        """Call a method of the child's `Service`."""
        calls, replies = self._process.stdin, self._process.stdout
        assert calls
        assert replies
        try:
            pickle.dump((method, arguments), calls)
            calls.flush()
            with selectors.PollSelector() as selector:
                selector.register(replies, selectors.EVENT_READ)
                if not interrupts.wait_until(selector.select, time.monotonic() + timeout):
                    raise ProcessLostError(Fault.TIMEOUT, f"no answer from the driver in {timeout:.0f} s")
            reply = pickle.load(replies)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise ProcessLostError(Fault.CRASH, self._last_words()) from None
        if isinstance(reply, MlgoError):
            raise reply
        return reply

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any linker that the driver started

    def close(self) -> None:
        self.kill()
        with suppress(BrokenPipeError), self._log, self._process:
            pass  # leaving closes the pipes and reaps the process

    def _last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode or 0
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        ending = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return ": ".join((f"the driver ended the process ({ending})", *words))


class DriverProcess:
    """A child with a device open. One that is lost is replaced at the next call."""

    def __init__(self, device: str | None, threads: int | None) -> None:
        self._device, self._threads = device, threads
        self._child: Child | None = None
        self._killed = False

    def call(self, method: str, *arguments: object, timeout: float) -> Any:
        try:
            return (self._child or self._open()).call(method, *arguments, timeout=timeout)
        except BaseException:
            self.close()  # its reply, if one came now, would be taken for the next call's
            raise

    def kill(self) -> None:
        """For good, and from any thread."""
        self._killed = True
        if child := self._child:
            child.kill()

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.close()

    def _open(self) -> Child:
        self._child = child = Child()
        if self._killed:
            child.kill()
        try:
            child.call("open", self._device, self._threads, timeout=_OPENING_S)
        except (ProcessLostError, MlgoError) as error:
            raise DeviceLostError(f"cannot open the OpenCL device: {error}") from None
        return child
