"""How a file does on shapes that it never saw, against the default config.

    python scripts/benchmarks/bench_unseen.py recorded [--seeds 3]
    python scripts/benchmarks/bench_unseen.py networks [--dtype f32 f16]

recorded  Needs no device. Trains on part of datasets/h200.csv.gz, and scores a Predictor on the rest.
          Timing a shortlist is modelled: the winner has the least recorded time, give or take 2 %.
networks  Runs `tune resnet50`, and then each built-in network through `bind`, in turns with no file.
"""

import argparse
import logging
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from bench_gemm import layers_of, race
from gemm_libraries import OpenCL
from joblib import Parallel, delayed

import mlgo
from mlgo.cli.terminal import print_table
from mlgo.learn.distil import folds
from mlgo.opencl.discovery import find_device
from mlgo.opencl.families import any_tile
from mlgo.opencl.plan import KERNEL_VERSION
from mlgo.options import ShapeOptions
from mlgo.outputs import output_at
from mlgo.shapes.suites import GENERAL, SUITES
from mlgo.shapes.workload import load_workload
from mlgo.store.records import Cell, Timing
from mlgo.store.setup import OUR_KERNELS, Setup
from mlgo.store.store import Store
from mlgo.tables.timings import read_table
from mlgo.trees.card import read_card
from mlgo.trees.scores import Times
from mlgo.workflows.collect import sample_of_general
from mlgo.workflows.trees import export, train

TABLE = Path(__file__).resolve().parents[2] / "datasets" / "h200.csv.gz"
SETUP = Setup(OUR_KERNELS, KERNEL_VERSION, "derived", "NVIDIA H200", "580.178.04", "nvidia-h200")
DEFAULTS = {dtype: str(any_tile(dtype)) for dtype in ("f32", "f16")}
NOISE = 0.02

Choices = list[tuple[mlgo.Problem, str]]


def untimed_and_timed(seen: Times, unseen: Times, seed: int) -> tuple[Choices, Choices]:
    """What a file from `mlgo train` and `mlgo export` gives the shapes that it has not seen."""
    with tempfile.TemporaryDirectory() as folder:
        store, model, file = (Path(folder, name) for name in ("timings.db", "model.json", "heuristics.mlgo"))
        with Store(store, write=True) as opened:
            cells = [Cell(p, label, Timing(us)) for p, row in seen.items() for label, us in row.items()]
            opened.add(opened.register(SETUP, DEFAULTS), cells)
        train(store=store, model=model, seed=seed)
        export(output_at(file), [model])
        with mlgo.Predictor(file, ip=SETUP.ip, tuning_level="none") as predictor:
            untimed = [(problem, str(predictor.predict(problem).config)) for problem in unseen]
        (facts,) = read_card(file).entries
    draw, timed = random.Random(seed), []
    for problem, answer in untimed:
        field = dict.fromkeys((answer, DEFAULTS[problem.dtype], *facts.shortlist(problem)))
        heat = {c: unseen[problem].get(c, math.inf) * draw.lognormvariate(0, NOISE) for c in field}
        timed.append((problem, min(heat, key=heat.get)))
    return untimed, timed


def splits(times: Times, dtype: str, seeds: int) -> Iterator[tuple[str, set[mlgo.Problem], int]]:
    """Each case's name, the problems that it trains on, and its seed."""
    problems = sorted(times)
    network = load_workload(ShapeOptions(sources=["resnet50"], dtypes=[dtype]))
    for seed in range(seeds):
        for rest, _ in folds(len(problems), 5, np.random.RandomState(seed)):
            yield GENERAL, {problems[row] for row in rest}, seed
        yield "resnet50", {*network.problems, *sample_of_general(network)}, seed


def figures(choices: Choices, times: Times) -> list[str]:
    """A choice that the table lacks counts as its row's slowest."""
    taken = [(times[p].get(c, max(times[p].values())), times[p], DEFAULTS[p.dtype]) for p, c in choices]
    gains = [row[default] / time_us for time_us, row, default in taken]
    return [
        f"{100 * statistics.geometric_mean(min(row.values()) / time_us for time_us, row, _ in taken):.1f} %",
        f"{statistics.geometric_mean(gains):.3f}x",
        f"{100 * statistics.fmean(gain < 1 / 1.05 for gain in gains):.1f} %",
    ]


def recorded(arguments: argparse.Namespace) -> None:
    table, rows = read_table([TABLE])[0], []
    for dtype in DEFAULTS:
        times = {problem: row for problem, row in table.times.items() if problem.dtype == dtype}
        cases = list(splits(times, dtype, arguments.seeds))
        results = Parallel(-1)(
            delayed(untimed_and_timed)(
                {p: row for p, row in times.items() if p in seen},
                {p: row for p, row in times.items() if p not in seen},
                seed,
            )
            for _, seen, seed in cases
        )
        for name in GENERAL, "resnet50":
            own = [result for (case, *_), result in zip(cases, results, strict=True) if case == name]
            for how, parts in zip(("untimed", "shortlist"), zip(*own, strict=True), strict=True):
                rows.append([dtype, name, how, *figures([x for part in parts for x in part], times)])
    header = "type", "tuned for", "answer", "share of best", "gain", "over 5 % slower"
    print_table(header, rows, align="<<<>>>")


def networks(arguments: argparse.Namespace) -> None:
    logging.getLogger("mlgo").setLevel(logging.ERROR)
    opencl = OpenCL(find_device(None))
    print(f"On {opencl.context.device.name}, the speed relative to no file:")
    for dtype in arguments.dtype:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"] = folder  # so that no tuning file has met these shapes
            command = [sys.executable, "-m", "mlgo", "tune", "resnet50", "--dtype", dtype]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            for network in (suite for suite in SUITES if suite != GENERAL):
                compare(opencl, Path(folder, "heuristics.mlgo"), network, dtype)


def compare(opencl: OpenCL, file: Path, network: str, dtype: str) -> None:
    layers = layers_of(network, dtype)
    with ExitStack() as stack:
        predictors = {
            "no file": stack.enter_context(mlgo.Predictor(tuning_level="none")),
            "tuning off": stack.enter_context(mlgo.Predictor(file, tuning_level="none", strict=True)),
            "tuning on": stack.enter_context(mlgo.Predictor(file, strict=True)),
        }
        pauses, entrants = {}, {}
        for name, predictor in predictors.items():
            pauses[name] = [opencl.first_bind_ms(predictor, problem) for problem in dict.fromkeys(layers)]
            entrants[name] = opencl.bound(predictor, layers)
        times = race(entrants, "device_us")
    speeds = ", ".join(f"{times['no file'] / times[name]:.3f}x with {name}" for name in list(times)[1:])
    print(f"{network} in {dtype}: {speeds}", flush=True)
    for name in "tuning off", "tuning on":
        print(f"    first `bind` of each shape with {name}, in ms:", *map(round, pauses[name]))


def main() -> None:
    cases = {case.__name__: case for case in (recorded, networks)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--dtype", nargs="+", default=["f32"])
    arguments = parser.parse_args()
    cases[arguments.case](arguments)


if __name__ == "__main__":
    main()
