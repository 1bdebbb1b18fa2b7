"""The files that ACL writes: the JSON of its benchmark programs, from 19.11 on, and `acl_tuner.csv`."""

import json
import math
import os
import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlgo.errors import FormatError, MlgoError
from mlgo.files import Kind, lenient_text, read_file, write_file
from mlgo.gemm.config import FIELDS, Config, Strategy, from_leaf
from mlgo.gemm.ip import version_in
from mlgo.gemm.problem import Problem
from mlgo.store.records import Failure, Fault, Timing

_OUTPUT_STAGE = "fused_output_stage_fixedpoint"
# ACL's benchmark programs, by strategy, and whether it is quantized. Quantized native has none.
_PROGRAMS = {
    (Strategy.NATIVE, False): "benchmark_cl_gemm_native",
    (Strategy.RESHAPED_ONLY_RHS, False): "benchmark_cl_gemm_reshaped_rhs_only",
    (Strategy.RESHAPED, False): "benchmark_cl_gemm_reshaped",
    (Strategy.RESHAPED_ONLY_RHS, True): f"benchmark_cl_gemmlowp_reshaped_rhs_only_{_OUTPUT_STAGE}",
    (Strategy.RESHAPED, True): "benchmark_cl_gemmlowp_reshaped",
}
SUFFIXES = (".gemmtuner_benchmark", ".gemm_benchmark", ".mlgo_benchmark")
_MAX_RUN_BYTES = 1 << 22
_MS_PER_UNIT = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3}
_KIND_OF_PROGRAM = {name: kind for kind, name in _PROGRAMS.items()}
_RUN_ONCE = ("gemm_reshape_rhs_matrix", "gemmlowp_matrix_b_reduction")  # for constant weights
# ACL escapes nothing, and these strings may hold quotes: build flags, paths and compiler logs.
_UNESCAPED = (
    ('"Version" : "', '","CommandLine" : '),
    ('"CommandLine" : "', '","CL_DEVICE_VERSION" : '),
    ('"errors" : ["', '"], "expected_errors" : '),
)

WorkGroups = Mapping[str, str]
"""`acl_tuner.csv`: by a kernel's id, its work-group size as `x;y;z`."""

_MAX_TABLE_BYTES = 64 << 20
_HEADER = "lws"
_BATCH_SIZES = "wbsm"  # in the header, it means that every row has a fourth number
_ROW = re.compile(r"([^;]+);(\d+;\d+;\d+)(;-?\d+)?")


@dataclass(frozen=True, slots=True)
class BenchmarkRun:
    version: str  # ACL's
    driver: str
    problem: Problem
    config: Config
    kernels: Mapping[str, list[float]]  # the milliseconds of each iteration, by kernel
    error: str

    @property
    def result(self) -> Timing | Failure:
        """The median iteration of the kernels that run on every call."""
        if self.error:
            unbuilt = re.search("build|not found in the CLKernelLibrary", self.error, re.IGNORECASE)
            return Failure(Fault.BUILD if unbuilt else Fault.RUN, self.error)
        if not any(map(multiplies, self.kernels)):
            return Failure(Fault.INVALID, "ACL rejected the config, and measured nothing")
        for name, times in self.kernels.items():
            if not all(0 <= time < math.inf for time in times) or (multiplies(name) and not min(times)):
                return Failure(Fault.WRONG, f"an impossible time for {name}")
        counted = (times for name, times in self.kernels.items() if not name.startswith(_RUN_ONCE))
        samples = tuple(round(1000 * sum(times), 4) for times in zip(*counted, strict=False))
        if not all(0 < sample < math.inf for sample in samples):
            return Failure(Fault.WRONG, "an impossible time")
        once = [1000 * max(times) for name, times in self.kernels.items() if name.startswith(_RUN_ONCE)]
        return Timing(round(statistics.median(samples), 4), samples, sum(once) if once else None)


def multiplies(kernel: str) -> bool:
    return "_mm_" in kernel


def read_runs(path: Path) -> tuple[list[BenchmarkRun], list[str]]:
    """The runs in a file or anywhere under a folder, and a remark on each file that was skipped."""
    runs: list[BenchmarkRun] = []
    skipped: list[str] = []
    files = [str(path)] if path.is_file() else []
    for folder, _, names in os.walk(path, onerror=None if files else _raise):
        files += (os.path.join(folder, name) for name in names if name.lower().endswith(SUFFIXES))
    if not files:
        raise MlgoError(f"{path} holds no {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]} file")
    for file in sorted(files):
        try:
            runs.append(parse_run(lenient_text(read_file(file, limit=_MAX_RUN_BYTES))))
        except (MlgoError, OSError) as error:
            skipped.append(f"skipped {file}: {error.strerror if isinstance(error, OSError) else error}")
    if not runs:
        raise FormatError("\n".join((f"no benchmark file in {path} could be read", *skipped)))
    return runs, skipped


def parse_run(text: str) -> BenchmarkRun:
    try:
        return _run(json.loads(_escaped(text)))
    except (json.JSONDecodeError, RecursionError):
        raise FormatError("it is cut short or is not JSON") from None
    except KeyError as error:
        raise FormatError(f"it lacks {error}") from None
    except (TypeError, AttributeError, OverflowError):
        raise FormatError("it is not laid out as a benchmark program's JSON") from None
    except ValueError as error:
        raise FormatError(str(error)) from None


def _raise(error: OSError) -> None:
    raise error


def _escaped(text: str) -> str:
    for opening, closing in _UNESCAPED:
        before, _, rest = text.partition(opening)
        value, found, after = rest.partition(closing)
        if found:
            text = f"{before}{opening}{json.dumps(value)[1:-1]}{closing}{after}"
    return text


def _run(document: Any) -> BenchmarkRun:
    if len(document["tests"]) != 1:
        raise ValueError(f"it holds {len(document['tests'])} tests, not one")
    ((name, test),) = document["tests"].items()
    if (program := name.rpartition("/")[2]) not in _KIND_OF_PROGRAM:
        raise ValueError(f"{program[:80]!r} is not one of ACL's GEMM benchmark programs")
    kernels = _kernels(test.get("measurements", {}))
    problem, config = _arguments(document["CommandLine"], *_KIND_OF_PROGRAM[program], kernels)
    driver = document.get("CL_DEVICE_VERSION", "").strip()
    error = " ".join(test.get("errors", ())).strip("; ")[:500]
    return BenchmarkRun(version_in(document.get("Version", "")), driver, problem, config, kernels, error)


def _kernels(measurements: Mapping[str, Any]) -> dict[str, list[float]]:
    launches = []
    for key, measurement in measurements.items():
        if timer := re.match(r"OpenCLTimer/(\w+)(?:.* #(\d+))?", key):
            if not measurement["raw"] or measurement["unit"] not in _MS_PER_UNIT:
                raise ValueError(f"{timer[1]} has no times, or an unknown unit")
            times = [time * _MS_PER_UNIT[measurement["unit"]] for time in measurement["raw"]]
            launches.append((int(timer[2] or 0), timer[1], times))
    if measurements and not launches:
        raise ValueError("it has no kernel times: run the program with --instruments=OPENCL_TIMER_MS")
    # A run of one iteration lists the tuner's trials too. A kernel's last launch is the tuned one.
    return {name: times for _, name, times in sorted(launches)}


def _arguments(
    command_line: str, strategy: Strategy, quantized: bool, kernels: Mapping[str, object]
) -> tuple[Problem, Config]:
    given = re.search(r"--example_args=(\S*)", command_line)
    words = given[1].lower().split(",") if given else []
    types = [word.removeprefix("--type=") for word in words if word.startswith("--type=")]
    numbers = [word for word in words if word and not word.startswith("--")]
    wanted = 4 + len(FIELDS[strategy])
    if strategy is not Strategy.NATIVE and (quantized or len(numbers) == wanted - 1):
        # The image flag is 1 where today's programs are not given it, but older ones have none.
        image = any(name.endswith("_texture") for name in kernels) if kernels else bool(types)
        numbers[wanted - 1 :] = [str(int(image and not quantized))]
    if len(numbers) < wanted or not all(re.fullmatch(r"\d{1,10}", word) for word in numbers[:wanted]):
        raise ValueError(f"its --example_args do not give M,N,K,B and a whole {strategy} config")
    m, n, k, b, *leaf = map(int, numbers[:wanted])
    problem = Problem(m, n, k, b=b, dtype="qasymm8" if quantized else types[-1] if types else "f32")
    problem.require_runnable()
    return problem, from_leaf(strategy, leaf)


def parse_work_groups(text: str, name: object = "the agent's table") -> dict[str, str]:
    table = {}
    for number, line in enumerate(text.splitlines(), 1):
        if row := _ROW.fullmatch(line):
            table[row[1]] = row[2]
        elif number > 1 or _HEADER not in line:
            raise FormatError(
                f"{name}, line {number}: not a row `id;x;y;z` of ACL's table. Mend it, or move the file"
            )
    return table


def format_work_groups(table: WorkGroups) -> str:
    return f"{_HEADER}\n{_rows(table)}"


def read_work_groups(path: Path) -> dict[str, str]:
    """The table in a file; empty if there is no such file."""
    return parse_work_groups(_text(path), path)


def add_work_groups(path: Path, table: WorkGroups, *, afresh: bool = False) -> bool:
    """Add rows to a file, and say whether that changed it.

    Its own stay, since they may be another network's, or tuned with more care. With `afresh`, those for the
    kernels of `table` give way.
    """
    text = _text(path) or _HEADER
    known = parse_work_groups(text, path)
    new = {k: size for k, size in table.items() if k not in known or (afresh and known[k] != size)}
    if not new:
        return False
    kept = (line for line in text.removesuffix("\n").split("\n") if line.partition(";")[0] not in new)
    fourth = ";0" if _BATCH_SIZES in text.partition("\n")[0] else ""
    write_file(path, Kind.WORK_GROUPS, "".join(f"{line}\n" for line in kept) + _rows(new, fourth))
    return True


def _rows(table: WorkGroups, ending: str = "") -> str:
    return "".join(f"{kernel};{size}{ending}\n" for kernel, size in sorted(table.items()))


def _text(path: Path) -> str:
    return read_file(path, limit=_MAX_TABLE_BYTES).decode(errors="replace") if path.exists() else ""
