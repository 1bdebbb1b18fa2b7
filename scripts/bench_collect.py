"""How collection's own work grows. What guided collection is worth is shown by bench_learn.py.

    python scripts/bench_collect.py resume [--problems 10000] [--candidates 500]
    python scripts/bench_collect.py replay [--problems 10000] [--candidates 500]

resume  fills a store as a finished run would leave it, which takes some minutes, and collects again
replay  `mlgo collect --replay` of a tenth of a table's cells, and again with a tenth of its problems
"""

import argparse
import math
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Sequence
from pathlib import Path

from mlgo.benches.base import Bench, Request
from mlgo.collect.collect import collect
from mlgo.gemm.config import Candidate
from mlgo.gemm.problem import Problem
from mlgo.gemm.config import Level
from mlgo.store.records import Cell, Setup, Timing, Usage
from mlgo.store.store import Store


class Instant(Bench):
    """A device whose cells take no time, so that only the collector's own work is timed."""

    setup = Setup("mlgo", "1", "derived", "simulated", "1")

    def __init__(self, candidates: int) -> None:
        self._ranks = {Candidate(f"candidate {number}"): number for number in range(candidates)}

    def candidates(self, dtype: str, level: Level) -> list[Candidate]:
        return list(self._ranks)

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        for request in requests:
            time_us = 10 + (self._ranks[request.candidate] + request.problem.m) % len(self._ranks) / 2
            rounds = 3 if time_us < 12 else 1  # as for finalists
            yield Cell(request.problem, request.candidate, Timing(time_us, (time_us,) * 5, rounds=rounds))


def resume(folder: Path, problem_count: int, candidates: int) -> None:
    bench, path = Instant(candidates), folder / "timings.db"
    problems = {Problem(m, 64, 64): Usage() for m in range(1, problem_count + 1)}

    def run(title: str, asked: dict[Problem, Usage]) -> None:
        started, cpu = time.monotonic(), time.process_time()
        with Store(path, write=True) as store:
            opened = time.monotonic() - started
            summary = collect(bench, store, asked, level="exhaustive")
        print(
            f"{title}: opened in {opened * 1000:.0f} ms, measured {summary.measured:,} of {summary.cells:,} "
            f"cells in {time.monotonic() - started:.2f} s ({time.process_time() - cpu:.2f} s of CPU)"
        )

    with Store(path, write=True) as store:
        setup, labels = store.register(bench.setup), bench.candidates("f32", "exhaustive")
        for problem in problems:
            store.add(setup, bench.measure([Request(problem, label) for label in labels], math.inf))
    print(f"the store takes {path.stat().st_size >> 20} MiB")
    run("resume all", problems)
    run(
        "resume 250 problems and a new one", dict.fromkeys([*list(problems)[:250], Problem(1, 1, 1)], Usage())
    )


def write_table(path: Path, problems: int, candidates: int) -> None:
    """Each candidate is a tile, and larger problems want larger tiles."""
    chance, side = random.Random(0), math.ceil(math.sqrt(candidates))
    with path.open("w") as file:
        file.write("m,n,k,candidate,time_us\n")
        for _ in range(problems):
            sizes = [chance.uniform(0.2, 1) for _ in "mnk"]
            m, n, k = (round(8192**size) for size in sizes)
            for rows, columns in (divmod(number, side) for number in range(candidates)):
                misfit = (rows / side - sizes[0]) ** 2 + (columns / side - sizes[1]) ** 2
                time_us = (5 + m * n * k / 1e6) * (1 + 2 * misfit) * chance.uniform(1, 1.05)
                file.write(f"{m},{n},{k},m{rows + 1}_n{columns + 1},{time_us:.3f}\n")


def replay(folder: Path, problem_count: int, candidates: int) -> None:
    seconds = []
    for problems in problem_count // 10, problem_count:
        table, store, cells = folder / "table.csv", folder / f"{problems}.db", problems * candidates // 10
        write_table(table, problems, candidates)
        flags = "--replay", table, "--store", store, "--max-measurements", str(cells)
        started = time.monotonic()
        subprocess.run([sys.executable, "-m", "mlgo", "collect", *flags], check=True, capture_output=True)
        seconds.append(time.monotonic() - started)
        print(f"{cells:,} cells of {problems:,} problems: {seconds[-1]:.1f} s")
    print(f"ten times the problems take {seconds[1] / seconds[0]:.1f} times as long")


def main() -> None:
    cases = {case.__name__: case for case in (resume, replay)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--problems", type=int, default=10_000)
    parser.add_argument("--candidates", type=int, default=500)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        cases[arguments.case](Path(folder), arguments.problems, arguments.candidates)


if __name__ == "__main__":
    main()
