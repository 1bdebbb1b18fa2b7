"""The flags that several commands share. Each is declared here once, with its type, default and help.

A workflow takes one of these classes, and the command line shows each field as a flag.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Annotated, Literal

from mlgo.errors import MlgoError
from mlgo.gemm.config import Level
from mlgo.gemm.ip import Reader
from mlgo.gemm.keys import require_key_names

STORE = Path("timings.db")
MODEL = Path("model.json")
HEURISTICS = Path("heuristics.mlgo")
CODE = Path("pick.py")  # in its place, for a bench file
PICKS = Path("picks.py")  # and for a Triton program
REPORT = Path("report.html")
WORK_GROUPS = "acl_tuner.csv"  # beside the .mlgo file
BUDGET_S, RACE_S = 90.0, 20.0  # where no budget is given, unless the bench needs longer

_SECONDS_IN = {"ms": 0.001, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_TIME_PART = r"(\d{1,9}(?:\.\d*)?|\.\d+) ?(ms|sec|s|min|m|h|$) ?"


@dataclass(frozen=True)
class Flag:
    spelling: str  # as in `--store DB`, or as in `SOURCE` for an argument that has no flag
    help: str
    least: int | None = None
    parse: Callable[[str], object] | None = None  # raises ValueError


def parse_seconds(text: str) -> float:
    spelt = text.strip().lower()
    seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in re.findall(_TIME_PART, spelt))
    if not (seconds and re.fullmatch(f"(?:{_TIME_PART})+", spelt)):
        raise ValueError(f"{text!r} is not a length of time above zero, such as 90s, 5m or 1h30m")
    return seconds


def _key_list(text: str) -> str:
    names = [name.strip() for name in text.split(",")]
    require_key_names(names)
    return ",".join(names)


def names_in(flag: str | None) -> list[str]:
    return [name.strip() for name in (flag or "").split(",") if name.strip()]


Json = Annotated[bool, Flag("--json", "Print one JSON value and nothing else on standard output.")]
StorePath = Annotated[Path, Flag("--store DB", "The store of timings.")]
ModelPath = Annotated[Path, Flag("--model JSON", "The trained model.")]
SetupName = Annotated[
    str | None,
    Flag(
        "--setup WHICH",
        "A setup's number, its ip or part of its device's name; the last collected by default.",
    ),
]
Ip = Annotated[str | None, Flag("--ip NAME", "The name under which a file holds a GPU's trees: g710.")]
For = Annotated[Reader | None, Flag("--for", "Who will read the file: acl for ACL's timings, else mlgo.")]
NoImages = Annotated[bool, Flag("--no-images", "Leave out configs that read the weights as an image.")]
FunctionName = Annotated[str | None, Flag("--name NAME", "The function's name in code; pick by default.")]
Layout = Annotated[Literal["nhwc", "nchw"], Flag("--layout", "The tensor layout that ACL will run.")]
FastMath = Annotated[bool, Flag("--fast-math", "ACL will run with fast math, so with more Winograd.")]
LevelFlag = Annotated[Level, Flag("--level", "How many candidates: each level holds the one before.")]
RetryFailed = Annotated[bool, Flag("--retry-failed", "Measure again what failed before.")]
KeyNames = Annotated[
    str | None,
    Flag(
        "--keys A,B",
        "The keys: a table's columns that the choice may depend on, or the `key` of a Triton kernel.",
        parse=_key_list,
    ),
]
CandidateColumns = Annotated[
    str | None,
    Flag("--candidate A,B", "A table's columns that make up a candidate, where they are not plain."),
]
Seed = Annotated[int, Flag("--seed N", "Seeds every random choice.", least=0)]


@dataclass(frozen=True, kw_only=True)
class ReaderOptions:
    """The flags that say whom the file is for, which decides how layers are lowered and what is timed."""

    reader: For = None
    ip: Ip = None


@dataclass(frozen=True, kw_only=True)
class ShapeOptions(ReaderOptions):
    """The flags that name problems."""

    sources: Annotated[
        Sequence[str],
        Flag(
            "SOURCE",
            "A built-in suite, a shape CSV, an ONNX or TFLite network, an Arm NN profile, an acl_tuner.csv, "
            "or a file of TunableOp, hipBLASLt or rocBLAS.",
        ),
    ] = ()
    dtypes: Annotated[
        Sequence[str],
        Flag("--dtype T", "A data type, such as f16, in place of the source's own. May be repeated."),
    ] = ()
    dims: Annotated[
        Sequence[str],
        Flag("--dim NAME=N", "Bind a network's free axis: batch=1, seq=32,64 or the range seq=1..512."),
    ] = ()
    input: Annotated[
        Path | None, Flag("--input SAMPLE.npz", "Run an ONNX network on this sample, to learn its shapes.")
    ] = None
    layout: Layout = "nhwc"
    fast_math: FastMath = False

    def __post_init__(self) -> None:
        if self.input and not self.sources:
            raise MlgoError("--input is a sample for an ONNX network: name that network as a SOURCE")


@dataclass(frozen=True, kw_only=True)
class BenchOptions(ReaderOptions):
    """The flags that say what to measure on."""

    device: Annotated[
        str | None, Flag("--device D", "A number from `mlgo devices`, cpu, gpu or part of a name.")
    ] = None
    replay: Annotated[
        Path | None, Flag("--replay TABLE", "Take the times from a timing table, and use no device.")
    ] = None
    bench: Annotated[
        Path | None, Flag("--bench FILE.py", "Time your own kernels: a file with `candidates` and `measure`.")
    ] = None
    triton: Annotated[
        str | None,
        Flag(
            "--triton COMMAND",
            'Time the autotuned Triton kernels that a command launches: "python train.py".',
        ),
    ] = None
    acl: Annotated[
        str | None,
        Flag("--acl DIR", "Time ACL: an installation such as /usr, or a folder with mlgo-agent."),
    ] = None
    ssh: Annotated[str | None, Flag("--ssh HOST", "Run ACL on this host.")] = None
    adb: Annotated[str | None, Flag("--adb SERIAL", "Run ACL on this phone.")] = None
    scheduler: Annotated[
        str | None, Flag("--scheduler ADDRESS", "Measure on the workers of a Dask scheduler.")
    ] = None
    no_images: NoImages = False
    verbose: Annotated[
        bool,
        Flag(
            "--verbose",
            "Show what a bench file or a program prints. With tune, also the scores and the whole verdict.",
        ),
    ] = False

    def require_one_bench(self) -> None:
        for one, other in (*combinations(("bench", "triton", "replay", "acl", "device"), 2), ("ssh", "adb")):
            if getattr(self, one) and getattr(self, other):
                raise MlgoError(f"--{one} and --{other} each say what to measure on: give one of them")
        if (self.ssh or self.adb) and not self.acl:
            flag = "--ssh" if self.ssh else "--adb"
            raise MlgoError(f"{flag} runs ACL on another device: name its folder there with --acl DIR")
        if (self.bench or self.triton) and self.reader == "acl":
            flag = "--bench" if self.bench else "--triton"
            raise MlgoError(f"{flag} times your own kernels, which ACL cannot run: leave out --for acl")


@dataclass(frozen=True, kw_only=True)
class CollectOptions(BenchOptions, ShapeOptions):
    """The flags of `collect` and `tune`."""

    store: StorePath = STORE
    level: LevelFlag = "normal"
    budget: Annotated[
        float | None,
        Flag(
            "--budget 90s",
            "Stop after this long: 90s, or 5m with --acl, unless --level is exhaustive or "
            "--max-measurements is given.",
            parse=parse_seconds,
        ),
    ] = None
    max_measurements: Annotated[
        int | None,
        Flag("--max-measurements N", "Time this many new pairs of a shape and a candidate.", least=1),
    ] = None
    retry_failed: RetryFailed = False
    seed: Seed = 0


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(BenchOptions, ShapeOptions):
    store: Annotated[
        Path, Flag("--store DB", "If it exists, it names the best single candidate and keeps the verdict.")
    ] = STORE
    budget: Annotated[
        float | None,
        Flag("--budget 20s", "Stop after this long: 20s, or 1m with --acl.", parse=parse_seconds),
    ] = None
    seed: Seed = 0
