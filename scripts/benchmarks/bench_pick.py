"""What one call of an exported `pick` takes, in Python and in C.

    python scripts/benchmarks/bench_pick.py MODEL [--pins 500]

The calls go through 4,096 shapes in a shuffled order, so that no branch is learnt by heart. `--pins` adds
made-up pins until each type has so many. Each figure is the best of several passes, with the loop included.
"""

import argparse
import os
import random
import runpy
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mlgo.cli.terminal import print_table
from mlgo.gemm.problem import Problem
from mlgo.outputs import output_at
from mlgo.trees.entry import Entry
from mlgo.trees.model import read_model
from mlgo.trees.tree import leaves

CALLS, PASSES = 4096, 50
PROGRAM = """
#include <stdio.h>
#include <time.h>
#include "pick.h"

static volatile long long shapes[CALLS][4];
static volatile int answer;

int main(void)
{
    double best = 1e300;
    for (int i = 0; i < 4 * CALLS; i++) {
        long long size;
        if (scanf("%lld", &size) != 1) return 1;
        shapes[i / 4][i % 4] = size;
    }
    for (int pass = 0; pass < PASSES; pass++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int i = 0; i < CALLS; i++) answer = pick(shapes[i][0], shapes[i][1], shapes[i][2], shapes[i][3]);
        clock_gettime(CLOCK_MONOTONIC, &end);
        const double ns = (end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec);
        if (ns < best) best = ns;
    }
    printf("%f\\n", best / CALLS);
}
"""


def near(problem: Problem, rng: random.Random) -> Problem:
    m, n, k = (max(1, round(size * rng.uniform(0.5, 2))) for size in problem.shape[:3])
    return replace(problem, m=m, n=n, k=k)


def with_more_pins(entry: Entry, pins: int, rng: random.Random) -> Entry:
    answers = sorted(entry.answers)
    more = {near(rng.choice(entry.problems), rng): rng.choice(answers) for _ in range(pins - len(entry.pins))}
    return replace(entry, pins=more | entry.pins)


def python_us(pick: Callable[..., object], problems: list[Problem], valid: object) -> float:
    calls, times = [(*problem.shape, problem.dtype) for problem in problems], []
    for _ in range(PASSES):
        started = time.perf_counter()
        for m, n, k, b, dtype in calls:
            pick(m, n, k, b, dtype, valid)
        times.append(time.perf_counter() - started)
    return min(times) / len(calls) * 1e6


def c_ns(program: Path, problems: list[Problem]) -> float:
    shapes = " ".join(str(size) for problem in problems for size in problem.shape)
    return float(subprocess.run([program], input=shapes, capture_output=True, text=True, check=True).stdout)


def rows(entry: Entry, folder: Path, rng: random.Random) -> list[list[object]]:
    for name in "pick.py", "pick.h":
        output_at(folder / name).write([entry])
    pick = runpy.run_path(str(folder / "pick.py"))["pick"]
    (folder / "main.c").write_text(PROGRAM)
    compiler = [os.environ.get("CC", "cc"), "-O2", f"-DCALLS={CALLS}", f"-DPASSES={PASSES}"]
    subprocess.run([*compiler, "main.c", "-o", "main"], cwd=folder, check=True)
    kinds = {
        "unseen": [near(problem, rng) for problem in rng.choices(entry.problems, k=CALLS)],
        "measured or pinned": rng.choices([*entry.problems, *entry.pins], k=CALLS),
    }
    sizes = entry.dtype, len(leaves(entry.tree)), len(entry.pins), len(entry.guards)
    return [
        [
            *sizes,
            kind,
            *(f"{python_us(pick, problems, valid):.2f} us" for valid in (None, lambda _: True)),
            f"{c_ns(folder / 'main', problems):.1f} ns",
        ]
        for kind, problems in kinds.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--pins", type=int, default=0)
    arguments, rng = parser.parse_args(), random.Random(0)
    entries = [with_more_pins(entry, arguments.pins, rng) for entry in read_model(arguments.model)]
    with tempfile.TemporaryDirectory() as folder:
        table = [row for entry in entries for row in rows(entry, Path(folder), rng)]
    header = "dtype", "leaves", "pins", "guards", "shapes", "Python", "with valid", "C"
    print_table(header, table, align="<>>><>>>")


if __name__ == "__main__":
    main()
