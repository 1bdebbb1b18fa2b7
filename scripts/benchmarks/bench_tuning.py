"""How long tuning makes a user wait, and what it buys.

    python scripts/benchmarks/bench_tuning.py network general runtime unseen [--shapes CSV...]

network  `tune resnet50` twice from cold caches and once with programs cached; the cold runs' picks, re-timed
general  `collect general` with programs cached: cells a second, and how busy the device is
runtime  a Predictor tuning one new shape after another, from cold caches
unseen   `tune general` from cold caches, scored on the shapes of each CSV that it never saw

For a score, each candidate is timed once to find the leaders. Those and the pick are then timed afresh to
choose the best, and the best and the pick afresh again to compare them.
"""

import argparse
import logging
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import mlgo
from mlgo.benches.base import Bench, Request
from mlgo.benches.opening import open_bench
from mlgo.gemm.config import Candidate
from mlgo.opencl import space
from mlgo.options import BenchOptions, ShapeOptions
from mlgo.shapes.workload import load_workload
from mlgo.store.store import Store

ROUNDS, LEADERS = 3, 3
LARGE_FLOPS = 3e10  # on a larger product, small tiles are slow and never win
NEW_SHAPES = [
    *((384, 384, 384), (200, 1536, 384), (3136, 64, 576), (1, 4096, 4096), (49, 512, 4608), (128, 768, 3072)),
    *((16, 2048, 2048), (2048, 2048, 2048), (12544, 32, 27)),
    *((77, 320, 768), (784, 128, 1152), (4, 1000, 512)),
]
Rivals = Mapping[mlgo.Problem, Sequence[str]]


def empty_caches(root: Path) -> None:
    """For this process's children. The caches stay in use until the next call."""
    folder = tempfile.mkdtemp(dir=root)
    os.environ |= {"XDG_CACHE_HOME": folder, "POCL_CACHE_DIR": f"{folder}/pocl"}
    os.environ["CUDA_CACHE_PATH"] = f"{folder}/nvidia"


def run(root: Path, title: str, *arguments: str) -> Path:
    """A command, in a new folder."""
    folder, started = Path(tempfile.mkdtemp(dir=root)), time.monotonic()
    command = [sys.executable, "-m", "mlgo", *arguments]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
    print(f"{title}: {time.monotonic() - started:.1f} s")
    lines = done.stdout.splitlines()
    print(
        *(f"    {line}" for line in lines if "a second" in line or "busy" in line or "x (" in line), sep="\n"
    )
    return folder


@contextmanager
def kernels() -> Iterator[Bench]:
    with closing(open_bench(BenchOptions())) as bench:
        yield bench


def times(bench: Bench, rivals: Rivals, rounds: int) -> dict[mlgo.Problem, dict[str, float]]:
    """With one round, a long cell is run only once."""
    cutoff_us = 0 if rounds == 1 else math.inf
    requests = [
        Request(p, Candidate(c), cutoff_us) for p, some in rivals.items() for c in dict.fromkeys(some)
    ]
    found = defaultdict(lambda: defaultdict(list))
    for cell in bench.measure(requests * rounds, math.inf):
        found[cell.problem][cell.candidate].append(cell.time_us)
    return {p: {c: statistics.median(some) for c, some in row.items()} for p, row in found.items()}


def picks(folder: Path, problems: Sequence[mlgo.Problem]) -> dict[mlgo.Problem, str]:
    with mlgo.Predictor(folder / "heuristics.mlgo", tuning_level="none") as predictor:
        return {problem: str(predictor.predict(problem).config) for problem in problems}


def network(root: Path, _: argparse.Namespace) -> None:
    folders = []
    for _run in range(2):
        empty_caches(root)
        folders.append(run(root, "tune resnet50, cold caches", "tune", "resnet50", "--verbose"))
    run(root, "tune resnet50, programs cached", "tune", "resnet50", "--verbose")
    usage = load_workload(ShapeOptions(sources=["resnet50"])).problems
    both = [picks(folder, list(usage)) for folder in folders]
    with kernels() as bench:
        found = times(bench, {p: [chosen[p] for chosen in both] for p in usage}, 3 * ROUNDS)
    first, second = (sum(use.count * found[p][chosen[p]] for p, use in usage.items()) for chosen in both)
    print(f"their picks take {first:.1f} and {second:.1f} us: {abs(first / second - 1):.1%} (target 2 %)")


def general(root: Path, _: argparse.Namespace) -> None:
    run(root, "collect general, to build its programs", "collect", "general", "--max-measurements", "11000")
    title = "collect general, programs cached (targets 2,000 cells a second and 30 % busy)"
    run(root, f"{title}, its first 231 problems", "collect", "general", "--max-measurements", "11000")
    run(root, f"{title}, as it grows", "collect", "general")


def runtime(root: Path, _: argparse.Namespace) -> None:
    empty_caches(root)
    logging.getLogger("mlgo").setLevel(logging.ERROR)
    pauses = []
    with mlgo.Predictor(tuning_file=Path(tempfile.mkdtemp(dir=root), "tuning.db")) as predictor:
        for shape in NEW_SHAPES:
            started = time.monotonic()
            assert predictor.predict(mlgo.Problem(*shape)).source == "tuned"
            pauses.append(time.monotonic() - started)
        chosen = {(p := mlgo.Problem(*shape)): str(predictor.predict(p).config) for shape in NEW_SHAPES}
    print(f"the runtime's first shape takes {pauses[0]:.1f} s; the next:", *(f"{s:.2f}" for s in pauses[1:]))
    print(f"    median {statistics.median(pauses[1:]):.2f} s (target 1 s); its configs reach {score(chosen)}")


def unseen(root: Path, arguments: argparse.Namespace) -> None:
    empty_caches(root)
    folder = run(root, "tune general, cold caches", "tune", "general", "--verbose")
    with Store(folder / "timings.db") as store:
        seen = store.table(1).times
    for path in arguments.shapes:
        problems = [p for p in load_workload(ShapeOptions(sources=[path])).problems if p not in seen]
        print(f"{path}: after {len(seen):,} problems, the trees reach {score(picks(folder, problems))}")


def score(chosen: Mapping[mlgo.Problem, str]) -> str:
    with kernels() as bench:
        inspected = bench.inspect(dict.fromkeys(chosen, ()))
        problems = [problem for problem in chosen if not inspected[problem].obstacle]
        offer = inspected[problems[0]].offer
        default, candidates = offer.default, offer.levels["normal"]
        # With the large tiles that `normal` leaves out where there are matrix units.
        plain = replace(bench.device("f32"), matrix=None, warp_groups=False)
        candidates = [*candidates, *map(str, space.candidates(plain, "f32", "normal", images=True))]
        roomy = [c for c in candidates if (tile := Candidate(c).config).m0 * tile.n0 >= 16]
        first = times(bench, {p: roomy if p.flops > LARGE_FLOPS else candidates for p in problems}, 1)
        leaders = {p: [chosen[p], *sorted(row, key=row.get)[:LEADERS]] for p, row in first.items()}
        best = {p: min(row, key=row.get) for p, row in times(bench, leaders, ROUNDS).items()}
        final = times(bench, {p: [best[p], chosen[p], default] for p in problems}, ROUNDS)
    shares = [row[best[p]] / row[chosen[p]] for p, row in final.items()]
    untuned = statistics.geometric_mean(row[best[p]] / row[default] for p, row in final.items())
    return (
        f"{statistics.geometric_mean(shares):.1%} of the best on {len(shares)} shapes, at worst "
        f"{min(shares):.0%}; the default reaches {untuned:.1%}"
    )


def main() -> None:
    cases = {case.__name__: case for case in (network, general, runtime, unseen)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--shapes", nargs="*", default=[], help="shape CSVs, for `unseen`")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as root:
        for name in arguments.cases:
            cases[name](Path(root), arguments)


if __name__ == "__main__":
    main()
