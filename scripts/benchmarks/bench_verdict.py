"""How often the verdict of `tune` is true, on a simulated device whose true times are known.

    python scripts/benchmarks/bench_verdict.py [--runs 200]

Each run is the whole of `tune` in a new folder, on a network of its own. With identical candidates, any
`faster` is false. With a true gain, the interval should hold the gain that the file truly has.
"""

import argparse
import contextlib
import math
import random
import tempfile
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from joblib import Parallel, delayed

from mlgo.benches.base import Bench, Cells, Description, Inspection, Offer, Request
from mlgo.cli.terminal import print_table
from mlgo.gemm.config import LEVELS, Candidate
from mlgo.gemm.problem import Problem
from mlgo.options import HEURISTICS, CollectOptions
from mlgo.store.records import Cell, Timing
from mlgo.store.setup import Setup
from mlgo.trees.load import load_trees
from mlgo.trees.tree import leaves
from mlgo.workflows.tune import tune

CANDIDATES = [Candidate(f"native[{m0} {n0} 4]") for m0 in (1, 2, 4, 6, 8) for n0 in (2, 4, 8, 16)]
PROBLEMS = 12
TRUE_GAIN = 1.1


@dataclass(frozen=True)
class Case:
    """`winners` is how many candidates are faster than the rest, each on its own range of m."""

    winners: int
    noise: float
    drift: bool = False

    def __str__(self) -> str:
        kind = f"gain of 10 %, {self.winners} winner(s)" if self.winners else "identical"
        return f"{kind}, {100 * self.noise:g} % noise{', drift' * self.drift}"


CASES = [
    *(Case(0, noise, drift) for noise in (0.02, 0.05, 0.15) for drift in (False, True)),
    Case(1, 0.05),
    Case(3, 0.05),
    Case(3, 0.05, drift=True),
]


class Simulated(Bench):
    """Drift is a device that warms by up to 40 % over some thousand cells, and swings by 10 % as it does."""

    def __init__(self, case: Case, draw: random.Random) -> None:
        self._case, self._draw, self._timed = case, draw, 0
        self._winners = draw.sample(CANDIDATES[1:], case.winners)

    def describe(self) -> Description:
        return Description(Setup("mlgo", "1", "derived", "Simulated", "1", "simulated"))

    def inspect(self, cells: Cells) -> dict[Problem, Inspection]:
        offer = Offer(CANDIDATES[0], dict.fromkeys(LEVELS, CANDIDATES))
        return {p: Inspection(None, offer, offer.default, {c: c for c in some}) for p, some in cells.items()}

    def true_us(self, problem: Problem, candidate: str) -> float:
        region = min(int(math.log2(problem.m) / 10 * len(self._winners)), len(self._winners) - 1)
        wins = self._winners and candidate == self._winners[region]
        return (5 + problem.flops / 1e6) / (TRUE_GAIN if wins else 1)

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        for request in requests:
            self._timed += 1
            time_us = self.true_us(request.problem, request.candidate)
            time_us *= self._draw.lognormvariate(0, self._case.noise)
            if self._case.drift:
                time_us *= (1.4 - 0.4 * math.exp(-self._timed / 1000)) * (
                    1 + 0.1 * math.sin(self._timed / 40)
                )
            yield request.answered(Timing(time_us, (time_us,)))


def run(case: Case, seed: int) -> dict[str, float]:
    draw = random.Random(f"{case} {seed}")
    bench = Simulated(case, draw)
    shapes = (",".join(str(round(2 ** draw.uniform(1, 10))) for _ in "mnk") for _ in range(PROBLEMS))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("network.csv").write_text(
            "m,n,k,count\n" + "".join(f"{s},{draw.randint(1, 4)}\n" for s in shapes)
        )
        tuned = tune(CollectOptions(sources=["network.csv"], seed=seed), bench=bench)
        (file,) = load_trees(HEURISTICS).choosers
    (entry,), ((_, verdict),) = tuned.entries, tuned.verdicts
    problems, gain = verdict.race.problems, verdict.race.gain
    before = sum(x.count * bench.true_us(x.problem, CANDIDATES[0]) for x in problems)
    truth = before / sum(x.count * bench.true_us(x.problem, file.choose(x.problem)) for x in problems)
    return {
        "faster": gain.outcome == "faster",
        "holds": gain.low - 1e-9 <= truth <= gain.high + 1e-9,
        "gain": gain.ratio,
        "truth": truth,
        "leaves": len(leaves(entry.tree)),
        "pins": len(entry.pins),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=200)
    runs, rows = parser.parse_args().runs, []
    for case in CASES:
        results = Parallel(-1)(delayed(run)(case, seed) for seed in range(runs))
        faster, holds, gain, truth, size, pins = (
            fmean(found[key] for found in results) for key in results[0]
        )
        target = (
            "faster in 5 % or fewer"
            if not case.winners
            else "true gain 1.09x"
            if case.drift
            else "90 % or more, both"
        )
        figures = (
            f"{faster:.1%}",
            f"{holds:.1%}",
            f"{gain:.3f}x",
            f"{truth:.3f}x",
            f"{size:.1f}",
            f"{pins:.1f}",
        )
        rows.append((case, *figures, target))
    header = f"{runs} runs each", "faster", "interval holds", "said", "true", "leaves", "pins", "target"
    print_table(header, rows, align="<>>>>>>")


if __name__ == "__main__":
    main()
