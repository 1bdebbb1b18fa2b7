"""Triton's keys and configs as problems and candidates, and the timings that it leaves in its cache."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlgo.errors import MlgoError
from mlgo.files import read_file
from mlgo.gemm.config import Candidate
from mlgo.gemm.keys import SIZES, KeyKind, Keys, kind_of_value, require_key_names
from mlgo.gemm.problem import Problem, is_dtype
from mlgo.guest.picks import dtype_word, word_of
from mlgo.store.records import Cell, Failure, Fault, Timing
from mlgo.store.setup import TRITON, Setup
from mlgo.text import count, first_few, printable
from mlgo.trees.labels import label_of

SUFFIX = ".autotune.json"
ANY_VERSION = "any"

_MOST_BYTES = 16 << 20  # of one file
_OPTIONS = "num_warps", "num_ctas", "num_stages", "maxnreg", "ir_override"
_DTYPE = re.compile(r"torch\.\w+|(fp|bf|u?int)\d\w*")


def config_label(fields: Mapping[str, Any]) -> Candidate:
    finite = {
        name: str(x) if isinstance(x, float) and not math.isfinite(x) else x for name, x in fields.items()
    }
    return Candidate(label_of(finite))


def kernel_problems(launches: Sequence[tuple[Mapping[str, Any], str]]) -> list[Problem]:
    """The problem of each launch, which is its keys' values and its data type.

    A key is a word unless all its values are whole numbers, or all are flags. A kernel with no key gets one.
    """
    rows = [values or {"no_key": 0} for values, _ in launches]
    kinds = {name: {_kind(row[name]) for row in rows} for name in rows[0]}
    words = {name for name in kinds if kinds[name] not in ({KeyKind.NUMBER}, {KeyKind.FLAG})}
    names = _free_names(list(rows[0]))
    return [
        Problem.of(
            **{names[key]: word_of(x) if key in words else x for key, x in row.items()},
            dtype=dtype if is_dtype(dtype) else "other",
        )
        for row, (_, dtype) in zip(rows, launches, strict=True)
    ]


def kernel_setup(name: str, version: str, keys: Keys, device: str, ip: str) -> Setup:
    """The setup of one kernel. Its timings are kept apart if its keys come to be of other kinds."""
    kinds = ", ".join(f"{key} {kind}" for key, kind in zip(keys.names, keys.kinds, strict=True))
    return Setup(TRITON, name, version, device, kinds, ip)


def cache_files(path: Path) -> list[Path]:
    """The files of Triton's tuning that `path` is, or holds."""
    return sorted(path.rglob(f"*{SUFFIX}")) if path.is_dir() else [path] * path.name.endswith(SUFFIX)


def read_cache(
    files: Sequence[Path], keys: Sequence[str], ip: str
) -> tuple[dict[Setup, list[Cell]], list[str]]:
    """The cells of each kernel that has so many `keys`, and remarks to print."""
    found: dict[str, list[tuple[list[Any], str, dict[Candidate, float]]]] = defaultdict(list)
    damaged = []
    for file in files:
        try:
            found[printable(file.name.removesuffix(SUFFIX))].append(_read(file))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            damaged.append(file)
    remarks = [f"skipped {count(len(damaged), 'damaged file')}: {first_few(damaged, 3)}"] if damaged else []
    cells, others = {}, []
    for name, tunings in found.items():
        if fitting := [tuning for tuning in tunings if len(tuning[0]) == len(keys)]:
            problems = kernel_problems(
                [(dict(zip(keys, values, strict=True)), dtype) for values, dtype, _ in fitting]
            )
            setup = kernel_setup(name, ANY_VERSION, problems[0].keys, f"unnamed {ip or 'GPU'}", ip)
            cells[setup] = [
                Cell(problem, label, Timing(1000 * ms) if 0 < ms < math.inf else Failure(Fault.RUN))
                for problem, (*_, times) in zip(problems, fitting, strict=True)
                for label, ms in times.items()
            ]
        others += [f"{name} {values!r:.80}" for values, *_ in tunings if len(values) != len(keys)][:1]
    if not cells and others:
        raise MlgoError(
            "Triton's files hold the values of a kernel's keys, but not their names: give those in order, "
            f"as in --keys M,N,K. Here they are such as {first_few(others, 3, '; ')}"
        )
    if not cells:
        raise MlgoError(f"no timing could be read: {remarks[0]}")
    if others:
        remarks.append(
            f"skipped the files that do not have {count(len(keys), 'key')}: {first_few(others, 3, '; ')}"
        )
    return cells, remarks


def _read(file: Path) -> tuple[list[Any], str, dict[Candidate, float]]:
    """The keys' values, the data type that follows them, and each config's median in milliseconds."""
    content = json.loads(read_file(file, limit=_MOST_BYTES))
    values, dtypes = list(content["key"]), list[str]()
    while values and isinstance(values[-1], str) and _DTYPE.fullmatch(values[-1]):
        dtypes.insert(0, values.pop())
    times = {}
    for config, timing in content["configs_timings"]:
        options = {name: config[name] for name in _OPTIONS if config.get(name) is not None}
        times[config_label(config["kwargs"] | options)] = float(
            timing[0] if isinstance(timing, list) else timing
        )
    if not times:
        raise ValueError("it has no timing")
    return [tuple(value) if isinstance(value, list) else value for value in values], dtype_word(dtypes), times


def _kind(value: object) -> KeyKind:
    with suppress(ValueError):
        return kind_of_value(value)
    return KeyKind.WORD


def _free_names(keys: Sequence[str]) -> dict[str, str]:
    """A name for each key, which is its own unless mlgo uses that. Together, they are never a GEMM's."""
    names: dict[str, str] = {}
    for place, key in enumerate(keys, 1):
        for name in key, f"{key.strip('_')}_arg", f"key_{place}_arg":
            with suppress(ValueError):
                require_key_names([*names.values(), name])
                if (*names.values(), name) != SIZES:
                    names[key] = name
                    break
    return names
