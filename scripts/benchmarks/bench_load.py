"""Whether a file that was tuned on a busy machine loses to one single candidate, on a real bench.

    python scripts/benchmarks/bench_load.py examples/shapes.csv --bench examples/blocked.py --budget 60
    python scripts/benchmarks/bench_load.py mobilenet-v2 --acl /usr --ip g710 --budget 300

Each run is `tune` from nothing, while another process works and rests for a few seconds in turn. The load
then stops. The best single candidate is found from new timings, and it and each run's choices are timed
afresh, with none of the code that holds heats or races. Where a single candidate cannot run, the
baseline runs for it.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlgo.benches.base import Bench, LayerBench, Request
from mlgo.benches.opening import open_bench
from mlgo.cli.terminal import print_table
from mlgo.collect.progress import SILENT
from mlgo.gemm.config import Candidate
from mlgo.gemm.problem import Problem
from mlgo.options import CollectOptions
from mlgo.shapes.suites import SUITES
from mlgo.store.verdicts import RaceResult
from mlgo.workflows.measuring import named_workloads
from mlgo.workflows.tune import tune

CHOOSING_ROUNDS, SCORING_ROUNDS = 3, 15
MOST_SINGLES = 8  # that are tried, where each needs builds
Choices = Mapping[Problem, str]


def come_and_go() -> None:
    """Load a core and the memory for one to four seconds, and rest as long."""
    values = np.ones(1 << 22)
    while True:
        until = time.monotonic() + random.uniform(1, 4)
        while time.monotonic() < until:
            np.sqrt(values, out=values)
        time.sleep(random.uniform(1, 4))


@contextlib.contextmanager
def busy_and_from_nothing() -> Iterator[None]:
    (load := multiprocessing.Process(target=come_and_go, daemon=True)).start()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["XDG_CACHE_HOME"] = folder
        yield
    del os.environ["XDG_CACHE_HOME"]
    load.kill()


def totals(bench: Bench, counts: Mapping[Problem, int], sides: Sequence[Choices], rounds: int) -> list[float]:
    """Each side's time for the network, by the median of each cell's rounds."""
    times = defaultdict(list)
    for _ in range(rounds):
        for problem in counts:
            labels = list({side[problem] for side in sides})
            requests = [Request(problem, Candidate(label)) for label in random.sample(labels, len(labels))]
            for cell in bench.measure(requests, math.inf):
                times[problem, cell.candidate].append(cell.time_us)
    return [sum(n * statistics.median(times[p, side[p]]) for p, n in counts.items()) for side in sides]


def likely_singles(races: Sequence[RaceResult]) -> list[str]:
    """The best single candidate of each run, and then those that the files choose for the most time."""
    chosen = Counter[str]()
    for raced in (raced for race in races for raced in race.problems):
        chosen[raced.candidate] += round(raced.count * (raced.file_us or 0))
    named = [race.single for race in races if race.single]
    return list(dict.fromkeys([*named, *(label for label, _ in chosen.most_common())]))[:MOST_SINGLES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=lambda name: name if name in SUITES else os.path.abspath(name))
    parser.add_argument("--bench", type=lambda name: Path(name).absolute())
    parser.add_argument("--acl")
    parser.add_argument("--ip")
    parser.add_argument("--budget", type=float, default=90, help="seconds")
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_args()
    options = CollectOptions(
        sources=[given.source], bench=given.bench, acl=given.acl, ip=given.ip, budget=given.budget
    )
    races = []
    for seed in range(given.runs):
        with busy_and_from_nothing():
            ((_, verdict),) = tune(replace(options, seed=seed)).verdicts
        races.append(verdict.race)

    counts = {raced.problem: raced.count for raced in races[0].problems}
    files = [{raced.problem: raced.candidate for raced in race.problems} for race in races]
    with contextlib.closing(open_bench(options)) as bench:
        if isinstance(bench, LayerBench):
            (network,) = named_workloads(options, bench, SILENT)
            bench.use_layers(network.layers)
        (inspection,) = bench.inspect({min(counts): ()}).values()
        labels = inspection.offer.levels["normal"] if given.bench else likely_singles(races)
        inspected = bench.inspect(dict.fromkeys(counts, tuple(map(Candidate, labels)))).items()
        singles = [{p: label if label in x.forms else x.baseline for p, x in inspected} for label in labels]
        best = int(np.argmin(totals(bench, counts, singles, CHOOSING_ROUNDS)))
        single_us, *files_us = totals(bench, counts, [singles[best], *files], SCORING_ROUNDS)
    rows = [
        (number, f"{race.gain.ratio:.2f}x" if race.gain else race.reason, f"{single_us / file_us:.3f}x")
        for number, (race, file_us) in enumerate(zip(races, files_us, strict=True), 1)
    ]
    print_table(("run", "tune says", "over the best single (target 0.98x or more)"), rows, align="<>>")
    print(f"The best single candidate, of {len(labels)}, is {labels[best]}.")


if __name__ == "__main__":
    main()
