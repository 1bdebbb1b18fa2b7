"""What a shell can find out about the device."""

import re
import shlex
from collections import defaultdict
from pathlib import PurePosixPath

from mlgo.benches.acl.shell import Shell
from mlgo.errors import MlgoError
from mlgo.gemm.problem import ITEM_SIZE, Problem

_MAX_TENSOR_BYTES = 2**31  # ACL's kernels compute offsets in 32 bits

# Where to look, how the name appears there, and whose name it is if not OpenCL's, which is what ACL sees.
_NAME_SOURCES = (
    ("timeout 10 clinfo -l", r"Device #0: *(.*\S)", None),
    ("cat /sys/class/misc/mali0/device/gpuinfo", r"(Mali-\w+)", "the kernel driver"),
    ("timeout 10 dumpsys SurfaceFlinger | grep GLES:", r"(Mali-\w+)", "Android's graphics driver"),
)
_DEVFREQ = "/sys/class/devfreq"
_FIXED_GOVERNORS = ("performance", "powersave", "userspace")


def gpu_name(shell: Shell) -> tuple[str | None, str | None]:
    """The name, and who gave it if OpenCL did not."""
    for script, pattern, source in _NAME_SOURCES:
        if match := re.search(pattern, shell.ask(script)):
            return match[1], source
    return None, None


def memory_bytes(shell: Shell) -> int | None:
    """A Mali shares the system's memory."""
    match = re.search(r"MemTotal:\s*(\d+) kB", shell.ask("cat /proc/meminfo"))
    return int(match[1]) * 1024 if match else None


def cores(shell: Shell) -> int:
    count = shell.ask("OMP_NUM_THREADS= nproc")  # GNU's would give that variable's value
    return int(count) if count.isdecimal() else 1


def size_obstacle(problem: Problem, memory: int | None) -> str | None:
    if problem.dtype not in ITEM_SIZE:
        return f"ACL's trees are for {', '.join(ITEM_SIZE)} only: name one with --dtype"
    m, n, k, b = problem.shape
    lhs, rhs, product = (size * b * ITEM_SIZE[problem.dtype] for size in (m * k, k * n, m * n))
    if max(lhs, rhs, product) >= _MAX_TENSOR_BYTES:
        return "a matrix of 2 GiB or more is too large for ACL"
    # Each operand is held plain and packed.
    if memory and 2 * (lhs + rhs) + product > memory // 2:
        return "it needs more than half of the device's memory"
    return None


def clock_cautions(shell: Shell) -> list[str]:
    """One for each GPU whose clock follows its load. Nothing is changed."""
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
