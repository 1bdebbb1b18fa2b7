"""What the machine gives this process: cores, and a folder for caches."""

import os


def usable_cores() -> int:
    """The cores that this process's affinity allows. A driver counts all of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def user_cache() -> str:
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
