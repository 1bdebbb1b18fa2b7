"""How many cores there are to work with. A driver counts the machine's, even if only some are ours."""

import os


def usable_cores() -> int:
    """Those that this process's affinity allows."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
