"""What guided collection is worth, and how a large store resumes.

    python scripts/bench_collect.py shares TABLE... [--percent 5 10] [--seeds 3]
    python scripts/bench_collect.py resume [--problems 10000] [--candidates 500]

`shares` holds out a fifth of a table's problems, replays a share of the other cells, trains on them, and
scores the held-out problems on the full table, five times a seed. Beside it: as many cells drawn at random.
`resume` makes a store of a simulated bench, and times opening it and collecting again.
"""

import argparse
import math
import random
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from statistics import fmean, geometric_mean

from joblib import Parallel, delayed

from mlgo.collect.collector import collect
from mlgo.collect.replay import Replay
from mlgo.gemm.problem import Problem
from mlgo.learn.training import train
from mlgo.tables.timings import read_timings
from mlgo.timings.bench import Level, Request
from mlgo.timings.records import Cell, Setup, Table, Timing, Usage
from mlgo.timings.store import Store

FOLDS = 5


def guided(cells: list[Cell], count: int, seed: int) -> Table:
    replay = Replay(Setup("table", "", "", "replay", ""), cells)
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder, "timings.db"), write=True) as store:
        problems = dict.fromkeys(replay.problems, Usage())
        return store.table(collect(replay, store, problems, max_measurements=count, seed=seed).setup_id)


def tabled(cells: list[Cell]) -> Table:
    table = Table()
    for cell in cells:
        table.times.setdefault(cell.problem, {})[cell.candidate] = cell.time_us
    return table


def uniform(cells: list[Cell], count: int, seed: int) -> Table:
    return tabled(random.Random(seed).sample(cells, count))


def share_of_best(
    path: str, plan: Callable[[list[Cell], int, int], Table], percent: float, seed: int
) -> float:
    cells, _ = read_timings(path)
    truth = tabled(cells).times
    problems, shares = random.Random(seed).sample(sorted(truth), len(truth)), []
    for held in (set(problems[fold::FOLDS]) for fold in range(FOLDS)):
        seen = [cell for cell in cells if cell.problem not in held]
        (entry,) = train(plan(seen, round(len(seen) * percent / 100), seed), seed=seed)
        for problem in held:
            times = [time_us for time_us in truth[problem].values() if time_us < math.inf]
            shares.append(min(times) / min(truth[problem].get(entry.choose(problem), math.inf), max(times)))
    return 100 * geometric_mean(shares)


def shares(arguments: argparse.Namespace) -> None:
    columns = [(plan, percent) for percent in arguments.percent for plan in (guided, uniform)]
    print(f"{'share of best, %':28}", *(f"{plan.__name__:>7} {percent:2g} %" for plan, percent in columns))
    for path in arguments.tables:
        seeds = range(arguments.seeds)
        runs = (Parallel(-1)(delayed(share_of_best)(path, *column, s) for s in seeds) for column in columns)
        print(f"{Path(path).name:28}", *(f"{fmean(run):12.1f}" for run in runs), flush=True)


class Instant:
    """A device whose cells take no time, so that only the collector's own work is timed."""

    setup = Setup("mlgo", "1", "derived", "simulated", "1")

    def __init__(self, candidates: int) -> None:
        self._ranks = {f"candidate {number}": number for number in range(candidates)}

    def candidates(self, dtype: str, level: Level) -> list[str]:
        return list(self._ranks)

    def default(self, dtype: str) -> str:
        return "candidate 0"

    def refusal(self, problem: Problem) -> None:
        return None

    def form(self, problem: Problem, candidate: str) -> str:
        return candidate

    def overhead(self, problem: Problem, candidate: str) -> float:
        return 0.0

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        for request in requests:
            time_us = 10 + (self._ranks[request.candidate] + request.problem.m) % len(self._ranks) / 2
            yield Cell(request.problem, request.candidate, Timing(time_us, (time_us,) * 5))

    def close(self) -> None:
        pass


def resume(arguments: argparse.Namespace) -> None:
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
        run("fill", path, problems)
        print(f"the store takes {path.stat().st_size >> 20} MiB")
        run("resume all", path, problems)
        run(
            "resume 250 problems and a new one",
            path,
            dict.fromkeys([*list(problems)[:250], Problem(1, 1, 1)], Usage()),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("shares")
    command.add_argument("tables", nargs="+")
    command.add_argument("--percent", type=float, nargs="+", default=[5, 10])
    command.add_argument("--seeds", type=int, default=3)
    command.set_defaults(run=shares)
    command = commands.add_parser("resume")
    command.add_argument("--problems", type=int, default=10_000)
    command.add_argument("--candidates", type=int, default=500)
    command.set_defaults(run=resume)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
