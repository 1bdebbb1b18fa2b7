"""The options of Arm NN's `GpuAcc` and `GpuFsa` back ends, as keywords of `Predictor`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_BACKENDS = ("GpuAcc", "GpuFsa")
_PATHS = {"TuningFile": "tuning_file", "MLGOTuningFilePath": "file"}


def translate(
    options: Mapping[str, object], levels: Sequence[str], warn: Callable[[str], None]
) -> dict[str, Any]:
    """`options` are a back end's, or are grouped under its name. A bad one is warned of and left out."""
    keywords: dict[str, Any] = {"tuning_level": levels[0]}  # Arm NN's default
    pending = list(options.items())
    for name, value in pending:
        if name in _BACKENDS and isinstance(value, Mapping):
            pending += value.items()
        elif name == "TuningLevel":
            if type(value) is int and 0 <= value < len(levels):
                keywords["tuning_level"] = levels[value]
            else:
                warn(f"TuningLevel is {value!r}, not 0, 1, 2 or 3, so tuning is off")
        elif name in _PATHS:
            if not isinstance(value, str | os.PathLike):
                warn(f"{name} is {value!r}, not a path, so it is ignored")
            elif value:  # Arm NN spells "no file" as an empty path
                keywords[_PATHS[name]] = value
        elif name == "KernelProfilingEnabled":
            if isinstance(value, bool):
                keywords["profiling"] = value
            else:
                warn(f"KernelProfilingEnabled is {value!r}, not True or False, so profiling is off")
        else:
            warn(f"{name!r} is not TuningLevel, {', '.join(_PATHS)} or KernelProfilingEnabled: ignored")
    return keywords
