"""One long-lived `sh` on the device, reached directly or through the user's own `ssh` or `adb`.

Commands go down its standard input, so every transport has one connection and one layer of quoting. The agent
reads that input too. The end of input, however it comes about, therefore stops it and removes its files.
"""

import contextlib
import os
import re
import select
import shlex
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

from mlgo import interrupts
from mlgo.benches.base import DeviceLostError
from mlgo.errors import MlgoError
from mlgo.gemm.problem import ITEM_SIZE, Problem

_CONNECT_S = 60  # long enough to type a password
_REPLY_S = 20  # past a request's own limit, after which the link is taken for dead
_KEPT_BYTES = 1 << 20
_SSH_OPTIONS = ("-T", "-o", "ConnectTimeout=15", "-o", "ServerAliveInterval=5")

# `halt` checks the pid's command line, since the pid may by now belong to another process.
# The agent starts only once its pid is on file, and `tidy` moves the folder first, so none slips through.
# A phone's Mali driver may lie only among its EGL libraries, where no search path leads.
_PRELUDE = r"""
exec 2>&1
halt() {
    read -r pid <"$1/pid" && grep -q "$(basename "$1" .old)" "/proc/$pid/cmdline" && kill -9 "$pid"
} 2>/dev/null
tidy() { mv "$1" "$1.old"; halt "$1.old"; rm -rf "$1.old"; } 2>/dev/null
serve() {
    for egl in /vendor/lib64/egl /vendor/lib/egl ""; do [ -d "$egl" ] && break; done
    LD_LIBRARY_PATH=.${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}${egl:+:$egl} \
        sh -c 'echo $$ >"$0/pid" && exec "$@"' "$scratch" "$@" "$scratch" "$mark"
    echo "$mark $?"
}
trap 'tidy "$scratch"' EXIT
trap exit HUP INT PIPE TERM
"""
# Before Android 9, `adb shell` has no TMPDIR and no /tmp.
_TEMPORARY = 'tmp=${TMPDIR:-/tmp}; [ ! -w "$tmp" ] && [ -d /data/local/tmp ] && tmp=/data/local/tmp'
_TERMINAL = 99  # the status of a shell whose input is one

_MAX_TENSOR_BYTES = 2**31  # ACL's kernels compute offsets in 32 bits

_DEVFREQ = "/sys/class/devfreq"
_FIXED_GOVERNORS = ("performance", "powersave", "userspace")


class LinkDroppedError(DeviceLostError):
    """The shell went away. The next call connects again."""


class Limits(NamedTuple):
    """How long to wait for the device, and how far the agent may grow."""

    reconnect_pauses_s: Sequence[float] = (0, 1, 2, 4, 8)
    grace_s: float = 2  # past a deadline, for a job that may be nearly done
    usual_build_s: float = 10  # a job that is cut off sooner may only have been building
    most_growth: int = 1 << 30  # bytes; a driver keeps much of what it takes


DEFAULT_LIMITS = Limits()


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    output: str  # standard output and error
    result: str  # the agent's answer, if it lived to give one

    @property
    def ending(self) -> str:
        how = f"signal {self.status - 128}" if self.status > 128 else f"exit code {self.status}"
        return f"{how}: {' '.join(self.output[-300:].split())}".removesuffix(": ")


def transport(*, ssh: str | None, adb: str | None) -> list[str]:
    """The command that starts a shell on the device."""
    if ssh is not None and adb is not None:
        raise MlgoError("give --ssh or --adb, not both")
    for flag, name in ("--ssh", ssh), ("--adb", adb):
        if name is not None and name[:1] in ("", "-"):
            raise MlgoError(f"{flag} {name!r} does not name a device")
    if ssh:
        return ["ssh", *_SSH_OPTIONS, ssh, "sh"]
    return ["adb", "-s", adb, "shell", "sh"] if adb else ["sh"]


class Shell:
    """A shell that runs scripts and the agent in `directory`, one at a time."""

    def __init__(self, command: Sequence[str], directory: str, limits: Limits = DEFAULT_LIMITS) -> None:
        self._command, self.directory, self.limits = command, directory, limits
        self._process: subprocess.Popen[bytes] | None = None
        self._mark = ""  # ends each reply, and names the connection's scratch folder
        self._heard = b""
        self._connect()

    def ask(self, script: str) -> str:
        """What a quick script of ours prints."""
        return self.script(f"{{ {script}\n}} 2>/dev/null", 0).output

    def script(self, script: str, seconds: float) -> Reply:
        return self.tell(f'{{ {script}\n}} </dev/null; echo "$mark $?"', seconds)

    def start(self, command: Sequence[str], seconds: float) -> Reply:
        """Start the agent, which then hears all that is told until it ends. This is its first reply."""
        return self.tell(f"serve {shlex.join(command)}", seconds)

    def tell(self, line: str, seconds: float) -> Reply:
        self._send(line)
        return self._await(seconds + _REPLY_S)

    def connected(self, deadline: float) -> bool:
        """Connect again if the link has dropped. False if `deadline` came first."""
        if self._process is not None:
            return True
        for pause in self.limits.reconnect_pauses_s:
            if time.monotonic() + pause > deadline:
                return False
            interrupts.wait_until(time.sleep, time.monotonic() + pause)
            try:
                self._connect()
                break
            except MlgoError as error:
                if pause == self.limits.reconnect_pauses_s[-1]:
                    raise DeviceLostError(f"the link dropped and did not come back: {error}") from None
        return True

    def close(self) -> str:
        """End the shell, and return what the transport had to say."""
        process, self._process = self._process, None
        if process is None:
            return ""
        with process, self._complaints:
            assert process.stdin
            process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
            process.kill()
            self._complaints.seek(0)
            return self._complaints.read()[-500:].decode(errors="replace").strip()

    def _connect(self) -> None:
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                self._command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._complaints,
            )
        except OSError as error:
            self._complaints.close()
            raise MlgoError(f"cannot run {self._command[0]}: {error.strerror}. Is it on PATH?") from None
        old, mark = self._mark, f"mlgo-{os.urandom(8).hex()}"
        self._mark, self._heard = mark, b""
        # The device may not have noticed a dropped link, and a program left running would skew the times.
        leftovers = f'tidy "$tmp/{old}"' if old else ""
        path = self.directory.removeprefix("~/")
        home = "" if path == self.directory else "~/"
        try:
            self._send(
                f'mark={mark}; [ -t 0 ] && echo "$mark {_TERMINAL}" && exit\n'
                f'{_TEMPORARY}; scratch="$tmp/$mark"{_PRELUDE}{leftovers}\n'
                f'mkdir -m 700 "$scratch" && CDPATH= cd -- {home}{shlex.quote(path)}; echo "$mark $?"'
            )
            reply = self._await(_CONNECT_S)
            if reply.status == _TERMINAL:
                raise MlgoError(
                    f"`{shlex.join(self._command)}` gives a terminal, which echoes and alters what is sent. "
                    "So does every adb daemon before Android 7: use a later Android, or ssh with no terminal"
                )
            if reply.status:
                raise MlgoError(f"cannot work in {self.directory} on the device: {reply.output[-300:]}")
        except BaseException:
            self._mark = old
            self.close()
            raise

    def _send(self, script: str) -> None:
        assert self._process
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # listening finds out, and says why
            self._process.stdin.write(os.fsencode(script) + b"\n")

    def _await(self, seconds: float) -> Reply:
        assert self._process
        assert self._process.stdout
        deadline, stream = time.monotonic() + seconds, self._process.stdout

        def readable(timeout: float) -> bool:
            return bool(select.select([stream], [], [], timeout)[0])

        while not (end := re.search(rb"%b (\d+)\s" % self._mark.encode(), self._heard)):
            if time.monotonic() >= deadline or not interrupts.wait_until(readable, deadline):
                raise self._dropped(f"gave no answer in {seconds:.0f} s")
            if not (more := stream.read(1 << 16)):
                raise self._dropped("ended")
            self._heard = (self._heard + more)[-_KEPT_BYTES:]
        text, self._heard = self._heard[: end.start()].decode(errors="replace"), self._heard[end.end() :]
        output, _, result = text.partition(f"{self._mark}:")
        return Reply(int(end[1]), output.strip(), result)

    def _dropped(self, how: str) -> LinkDroppedError:
        return LinkDroppedError(f"`{shlex.join(self._command)}` {how}. {self.close()}".strip())


def memory_bytes(shell: Shell) -> int | None:
    """The system's memory, which a Mali shares."""
    match = re.search(r"MemTotal:\s*(\d+) kB", shell.ask("cat /proc/meminfo"))
    return int(match[1]) * 1024 if match else None


def is_android(shell: Shell) -> bool:
    return bool(shell.ask("command -v getprop"))


def cores(shell: Shell) -> int:
    count = shell.ask("OMP_NUM_THREADS= nproc")  # GNU's would give that variable's value
    return int(count) if count.isdecimal() else 1


def size_obstacle(problem: Problem, memory: int | None) -> str | None:
    if problem.dtype not in ITEM_SIZE:
        return f"ACL's trees are for {', '.join(ITEM_SIZE)} only: name one with --dtype"
    m, n, k, b = problem.shape
    return tensor_obstacle((b * m * k, b * k * n, b * m * n), problem.dtype, memory)


def tensor_obstacle(sizes: tuple[int, int, int], dtype: str, memory: int | None) -> str | None:
    """Why there is no room for two operands and a result that have these numbers of values."""
    lhs, rhs, product = (size * ITEM_SIZE[dtype] for size in sizes)
    if max(lhs, rhs, product) >= _MAX_TENSOR_BYTES:
        return "a tensor of 2 GiB or more is too large for ACL"
    # Each operand is held plain and packed.
    if memory and 2 * (lhs + rhs) + product > memory // 2:
        return "it needs more than half of the device's memory"
    return None


def clock_cautions(shell: Shell) -> list[str]:
    """A caution for each GPU whose clock follows its load. Nothing is changed."""
    files = " ".join(f"{_DEVFREQ}/*/{name}" for name in ("governor", "min_freq", "max_freq"))
    clocks: dict[PurePosixPath, dict[str, str]] = defaultdict(dict)
    for path, value in re.findall(r"^(/.*):(\S+)$", shell.ask(f"grep -H . {files}"), re.MULTILINE):
        clocks[PurePosixPath(path).parent][PurePosixPath(path).name] = value
    return [
        f"the GPU's clock is not fixed (its governor is {clock['governor']}), so times vary with the load "
        "and the wrong configs may win. To fix it until the next boot, run as root on the device: echo "
        f"performance > {shlex.quote(str(folder / 'governor'))}"
        for folder, clock in clocks.items()
        if re.search("gpu|mali", folder.name, re.IGNORECASE) and _varies(clock)
    ]


def cache_folder(shell: Shell) -> str:
    """Where builds are kept between runs. A phone's shell has no home, so there it is within `--acl DIR`."""
    folder = shell.ask(
        'for cache in "${XDG_CACHE_HOME:-$HOME/.cache}/mlgo/acl" "$PWD/.mlgo-cache"; do '
        'mkdir -p "$cache" && [ -w "$cache" ] && echo "$cache" && break; done'
    )
    if not folder:
        raise MlgoError("there is no folder on the device to keep builds in: set XDG_CACHE_HOME there")
    return folder


def _varies(clock: dict[str, str]) -> bool:
    pinned = "min_freq" in clock and clock["min_freq"] == clock.get("max_freq")
    return clock.get("governor", "performance") not in _FIXED_GOVERNORS and not pinned
