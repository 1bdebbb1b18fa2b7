"""What a shell can find out about the device. ACL's programs print neither its name nor its memory."""

import re

from mlgo.benches.acl.shell import Shell

# Where to look, and how the name appears there. The first is OpenCL's name for the first device,
# which is the very one that ACL sees. The others are the kernel driver's and Android's.
_NAME_SOURCES = (
    ("timeout 10 clinfo -l", r"Device #0: *(.*\S)"),
    ("cat /sys/class/misc/mali0/device/gpuinfo", r"(Mali-\w+)"),
    ("timeout 10 dumpsys SurfaceFlinger | grep GLES:", r"(Mali-\w+)"),
)


def gpu_name(shell: Shell) -> str | None:
    found = (re.search(pattern, shell.ask(script)) for script, pattern in _NAME_SOURCES)
    return next((match[1] for match in found if match), None)


def memory_bytes(shell: Shell) -> int | None:
    """A Mali shares the system's memory."""
    match = re.search(r"MemTotal:\s*(\d+) kB", shell.ask("cat /proc/meminfo"))
    return int(match[1]) * 1024 if match else None


def programs(shell: Shell) -> set[str]:
    return set(shell.ask('for name in benchmark_cl_gemm*; do [ -f "$name" ] && echo "$name"; done').split())
