"""What Arm's GemmTuner.py makes of benchmark files: near-best configs, their votes and its output files."""

import csv
import io
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlgo.acl.files import BenchmarkRun, multiplies
from mlgo.gemm.config import FIELDS, Config, Strategy
from mlgo.gemm.problem import Problem
from mlgo.store.records import Timing

NAMES = {
    Strategy.NATIVE: "Native",
    Strategy.RESHAPED_ONLY_RHS: "ReshapedOnlyRHS",
    Strategy.RESHAPED: "Reshaped",
}


@dataclass(frozen=True, slots=True)
class Record:
    """The times in one benchmark file. Repeats are not merged, so each has a vote."""

    problem: Problem
    config: Config
    reshape_ms: float  # all that runs before the multiply: packing, or a quantized product's row sums
    kernel_ms: float

    @property
    def total_ms(self) -> float:
        return self.reshape_ms + self.kernel_ms


@dataclass(frozen=True, slots=True)
class Poll:
    """The votes within one strategy, over all shapes and types."""

    strategy: Strategy
    shapes: int
    votes: list[tuple[Config, int]]  # the winner first

    @property
    def deviation(self) -> float:
        return statistics.pstdev(count for _, count in self.votes)


def records(runs: Iterable[BenchmarkRun], *, minimum: bool) -> list[Record]:
    """The runs that gave a time: by problem, then fastest first, then by name."""
    found = []
    for run in runs:
        if isinstance(run.result, Timing):
            times = {name: min(ms) if minimum else sum(ms) / len(ms) for name, ms in run.kernels.items()}
            reshape, kernel = (
                sum(t for n, t in times.items() if multiplies(n) is mm) for mm in (False, True)
            )
            found.append(Record(run.problem, run.config, reshape, kernel))
    return sorted(found, key=lambda r: (r.problem, r.total_ms, NAMES[r.config.strategy], spell(r.config)))


def near_best(ranked: Sequence[Record], tolerance_ms: float) -> list[Record]:
    """The configs within the tolerance of the fastest, for each problem and strategy."""
    fastest: dict[tuple[Problem, Strategy], Record] = {}
    kept = []
    for record in ranked:
        best = fastest.setdefault((record.problem, record.config.strategy), record)
        if record is best or record.total_ms - best.total_ms < tolerance_ms:
            kept.append(record)
    return kept


def polls(voters: Sequence[Record]) -> list[Poll]:
    found = []
    for strategy in Strategy:
        if within := [record for record in voters if record.config.strategy is strategy]:
            votes = Counter(record.config for record in within).items()
            ranking = sorted(votes, key=lambda vote: (-vote[1], spell(vote[0])))
            found.append(Poll(strategy, len({record.problem for record in within}), ranking))
    return found


def spell(config: Config) -> str:
    return ",".join(str(getattr(config, field)) for field in FIELDS[config.strategy])


def json_files(ranked: Sequence[Record]) -> dict[str, str]:
    """The output files by name, as the script has written them since 20.08."""
    selection: dict[str, str] = {}
    configs: dict[str, dict[str, list[dict[str, str]]]] = defaultdict(lambda: defaultdict(list))
    for record in ranked:
        key = ",".join(map(str, (*record.problem.shape, record.problem.dtype)))
        selection.setdefault(key, name := NAMES[record.config.strategy])
        configs[f"gemm_config_{name.lower()}.json"][key].append(
            {
                "GEMMConfig": spell(record.config),
                "OpenCL_Timer_ms_reshape": str(record.reshape_ms),
                "OpenCL_Timer_ms_kernel": str(record.kernel_ms),
            }
        )
    return {
        name: json.dumps(value) for name, value in {"gemm_type_selection.json": selection, **configs}.items()
    }


def csv_files(ranked: Sequence[Record]) -> dict[str, str]:
    """The output files of 19.11, by name. It knew no image and only f32, so other types get their own."""
    files: dict[str, io.StringIO] = defaultdict(io.StringIO)
    for record in ranked:
        config, dtype, name = record.config, record.problem.dtype, NAMES[record.config.strategy]
        file = files[name if dtype == "f32" else f"{name}_{dtype}"]
        writer = csv.writer(file)
        if not file.tell():
            writer.writerow(("M", "N", "K", "B", "Strategy", "GEMMConfig", "opencl_timer_ms"))
        label = spell(config).removesuffix(",False").replace(",", "-")
        writer.writerow((*record.problem.shape, name, label, record.total_ms))
    return {name: file.getvalue() for name, file in files.items()}
