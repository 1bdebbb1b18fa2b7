"""Runs the user's command with `mlgo/guest` inside, and talks to each process that launches a kernel."""

import json
import os
import selectors
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlgo import guest, interrupts
from mlgo.errors import MlgoError
from mlgo.guest.picks import TUNING
from mlgo.text import elapsed, printable

_TICK_S = 0.05
_STRAGGLERS_S = 3.0  # that a process which has ended waits for the others, as ranks end at about one time
_STOPPING_S = 10.0  # for a process to finish the key that it is compiling
_EXITING_S = 10.0  # for the program to exit, once its processes are let go
_LAST_LINES, _LAST_BYTES = 30, 8000  # of its output, in an error


class Guest:
    """One process of the program. Once it has reported its `launches`, it waits to time them."""

    def __init__(self, link: socket.socket) -> None:
        self.link, self.is_lost = link, False
        self.launches: list[dict[str, Any]] | None = None
        self.pid = self.unanswered = 0
        self._received = bytearray()

    def send(self, message: object) -> None:
        with suppress(OSError):  # `receive` finds it gone
            self.link.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, deadline: float) -> Any:
        """Its next message; None if it is lost, or has none by `deadline`."""
        with selectors.PollSelector() as selector:
            selector.register(self.link, selectors.EVENT_READ)
            is_whole = b"\n" in self._received
            while not is_whole and not self.is_lost and interrupts.wait_until(selector.select, deadline):
                try:
                    part = self.link.recv(1 << 20)
                except OSError:
                    part = b""
                self._received += part
                is_whole, self.is_lost = b"\n" in part, not part
        if not is_whole:
            return None
        line, _, self._received = self._received.partition(b"\n")
        return json.loads(line)


class Program:
    """The command, which is given to no shell. It runs until it ends, or for `seconds`."""

    def __init__(self, command: str, seconds: float, *, verbose: bool) -> None:
        words = _words(command)
        self.name, self._verbose = printable(shlex.join(words)), verbose
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._guests: list[Guest] = []
        self.has_outlasted = False
        self.lost = 0  # processes that launched a kernel, and were gone before they reported it
        self._paused = 0.0  # when its processes last began to wait for mlgo
        self._folder = folder = Path(tempfile.mkdtemp(prefix="mlgo-"))  # which no other user may enter
        self._listener = socket.socket(socket.AF_UNIX)
        self._output, self._shown = open(folder / "output", "a+b"), 0  # noqa: SIM115
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._process = self._start(words)
        except OSError as error:
            self.close()
            raise MlgoError(f"cannot run {self.name}: {error.strerror or error}") from None

    def finished(self) -> list[Guest]:
        """The next processes to have done their work; none once the program has ended.

        Those before them are let go, since a launcher may be waiting for one before it starts another.
        """
        assert self._process
        if self.has_outlasted:
            return []
        if served := self._reported():
            self._deadline = max(
                self._deadline + time.monotonic() - self._paused, time.monotonic() + _EXITING_S
            )
        for process in served:
            process.send("go")
            process.link.close()
            self._guests.remove(process)
        first_at = None
        while self._process.poll() is None or self._guests:
            self._poll()
            now, reported = time.monotonic(), self._reported()
            first_at = first_at or (now if reported else None)
            is_last = (
                any(process.pid == self._process.pid for process in reported) and reported == self._guests
            )
            if is_last or (first_at and now > first_at + _STRAGGLERS_S):
                break
            if now > self._deadline:
                self._stop()
                break
        self._paused = time.monotonic()
        self._relay()
        return self._reported()

    def fault(self) -> str | None:
        """What went wrong, if anything, once the program has ended or been stopped."""
        assert self._process
        if self.has_outlasted:
            return f"outlasted the budget, and was stopped after {elapsed(self._seconds)}"
        if code := self._process.returncode:
            return f"failed ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})"
        return None

    def last_output(self) -> str:
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - _LAST_BYTES, 0))
        lines = self._output.read().decode(errors="replace").expandtabs().strip().splitlines()[-_LAST_LINES:]
        return (
            "Its output ended:\n" + "\n".join(f"  {printable(x)}" for x in lines)
            if lines
            else "It printed nothing."
        )

    def close(self) -> None:
        for link in (self._listener, *(process.link for process in self._guests)):
            link.close()  # at which a guest exits, wherever its launcher has put it
        if self._process:
            for number in signal.SIGTERM, signal.SIGKILL:  # the first lets a launcher end its ranks
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, number)
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(2)
        self._output.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, words: list[str]) -> subprocess.Popen[bytes]:
        folder, source = self._folder, Path(guest.__file__).parent
        shutil.copytree(source, folder / "_mlgo_guest", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(source / "sitecustomize.py", folder)
        self._listener.bind(str(folder / "socket"))
        self._listener.listen(1024)
        self._listener.settimeout(_TICK_S)
        variables = {
            TUNING: str(folder / "socket"),
            "PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.getenv("PYTHONPATH")))),
            "PYTHONUNBUFFERED": "1",
            "TORCHDYNAMO_DISABLE": "1",  # compiled code goes round the autotuner, so it must run eagerly
        }
        return subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            env=os.environ | variables,
            start_new_session=True,
        )

    def _reported(self) -> list[Guest]:
        return [process for process in self._guests if process.launches is not None]

    def _poll(self) -> None:
        interrupts.check()
        with suppress(TimeoutError):
            self._guests.append(Guest(self._listener.accept()[0]))
        for process in list(self._guests):
            if process.launches is None and (report := process.receive(time.monotonic())):
                process.pid, process.launches = report["pid"], report["launches"]
            elif process.launches is None and process.is_lost:
                process.link.close()
                self._guests.remove(process)
                self.lost += 1
        self._relay()

    def _stop(self) -> None:
        """Have each process report now. It then waits at its next launch."""
        self.has_outlasted, patience = True, time.monotonic() + _STOPPING_S
        for process in self._guests:
            process.send("stop")
        while self._reported() != self._guests and time.monotonic() < patience:
            self._poll()

    def _relay(self) -> None:
        if self._verbose:
            self._output.seek(self._shown)
            self._shown += len(printed := self._output.read())
            sys.stderr.write(printable(printed.decode(errors="replace").expandtabs()))


def _words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise MlgoError(f"--triton {command!r}: {str(error).lower()}") from None
    if not words or "\0" in command:
        raise MlgoError('--triton needs a command, such as "python train.py"')
    if "=" in words[0] and not shutil.which(words[0]):
        raise MlgoError(
            f"--triton uses no shell, so it cannot set {words[0]}: set that before `mlgo`, or use `env`"
        )
    return words
