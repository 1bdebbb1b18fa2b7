"""How soon a large store opens and resumes.

    python scripts/bench_collect.py [--problems 10000] [--candidates 500]

It fills a store as a finished run would leave it, which takes some minutes, and then collects again from a
simulated bench. What guided collection is worth is shown by bench_learn.py.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Generator, Sequence
from pathlib import Path

from mlgo.collect.collector import collect
from mlgo.gemm.candidate import Candidate
from mlgo.gemm.problem import Problem
from mlgo.options import Level
from mlgo.timings.bench import Bench, Request
from mlgo.timings.records import Cell, Timing, Usage
from mlgo.timings.setup import Setup
from mlgo.timings.store import Store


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--problems", type=int, default=10_000)
    parser.add_argument("--candidates", type=int, default=500)
    arguments = parser.parse_args()
    bench = Instant(arguments.candidates)
    problems = {Problem(m, 64, 64): Usage() for m in range(1, arguments.problems + 1)}

    def run(title: str, path: Path, asked: dict[Problem, Usage]) -> None:
        started, cpu = time.monotonic(), time.process_time()
        with Store(path, write=True) as store:
            opened = time.monotonic() - started
            summary = collect(bench, store, asked, level="exhaustive")
        print(
            f"{title}: opened in {opened * 1000:.0f} ms, measured {summary.measured:,} of {summary.cells:,} "
            f"cells in {time.monotonic() - started:.2f} s ({time.process_time() - cpu:.2f} s of CPU)",
            flush=True,
        )

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "timings.db")
        with Store(path, write=True) as store:
            setup, labels = store.register(bench.setup), bench.candidates("f32", "exhaustive")
            for problem in problems:
                cells = bench.measure([Request(problem, label) for label in labels], math.inf)
                store.add(setup, cells)
        print(f"the store takes {path.stat().st_size >> 20} MiB")
        run("resume all", path, problems)
        run(
            "resume 250 problems and a new one",
            path,
            dict.fromkeys([*list(problems)[:250], Problem(1, 1, 1)], Usage()),
        )


if __name__ == "__main__":
    main()
