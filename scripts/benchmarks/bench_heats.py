"""How much of a network's possible gain `tune` captures, on a simulated device that is noisy.

    python scripts/benchmarks/bench_heats.py [--runs 20] [DEVICE:NOISE:SECONDS ...]

Each run is the whole of `mlgo tune resnet50`, in a new folder. The device's true times come from a recorded
table. Its builds and runs move a clock of its own, so nothing sleeps. The file that `tune` writes is then
scored by the true times, which `tune` never saw.
"""

import argparse
import contextlib
import math
import random
import tempfile
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean, median

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.ensemble import ExtraTreesRegressor

from mlgo.benches.base import Bench, Cells, Costs, Description, Inspection, Offer, Request, by_heat
from mlgo.cli.terminal import print_table
from mlgo.collect.progress import Listener, Summary
from mlgo.gemm.config import Candidate
from mlgo.gemm.keys import GEMM
from mlgo.gemm.problem import Problem
from mlgo.learn.completion import complete
from mlgo.learn.gaussian_process import Array
from mlgo.learn.shapes import Shapes
from mlgo.opencl import space
from mlgo.opencl.device import Device
from mlgo.opencl.families import any_tile
from mlgo.options import HEURISTICS, CollectOptions, ShapeOptions
from mlgo.shapes.workload import load_workload
from mlgo.store.records import Cell, Timing
from mlgo.store.setup import Setup
from mlgo.trees.load import load_trees
from mlgo.workflows.tune import tune

DATASETS = Path(__file__).parents[2] / "datasets"
NETWORK = "resnet50"
TRAINING_S = 4.0  # that the device's clock is charged

TARGETS = {
    "cpu:busy:90": "90 %",
    "slow-gpu:bursts:90": "90 %",
    "slow-gpu:warming:90": "90 %",
    "cpu:busy:300": "97 %",
    "slow-gpu:bursts:300": "97 %",
    "acl:busy:90": "93 %",
    "acl-dear:busy:90": "90 %",
}


@dataclass(frozen=True)
class Noise:
    """What disturbs a run. The standard deviations are of a time's logarithm."""

    per_run: float = 0.01
    per_timing: float = 0.01  # shared by the runs of one timing
    spike_chance: float = 0.0  # that a run is slowed,
    spike: float = 0.0  # by an exponential amount with this mean
    burst_share: float = 0.0  # of the time, at half speed, in bursts of about two seconds
    swing: float = 0.0  # a sine with a period of 25 s
    warming: float = 0.0  # approached with a time constant of 30 s


NOISES = {
    "quiet": Noise(),
    "warming": Noise(0.02, 0.045, swing=0.1, warming=0.4),
    "bursts": Noise(0.02, 0.03, spike_chance=0.15, spike=0.3, burst_share=0.25, swing=0.05),
    # Fitted to repeated timings on two shared cores of a Xeon.
    "busy": Noise(0.04, 0.09, spike_chance=0.6, spike=0.45, burst_share=0.08, swing=0.08),
}


@dataclass(frozen=True)
class Truth:
    shapes: Array
    candidates: list[Candidate]  # the default first
    times_us: Array


@dataclass(frozen=True)
class Machine:
    truth: Truth
    wave_s: float  # to build `width` programs side by side
    width: int
    cell_s: float = 0.004  # beside a cell's runs
    is_cpu: bool = False
    ranked: bool = True
    builds_each_cell: bool = False


def coordinates(sizes: Array) -> Array:
    return Shapes.from_rows(GEMM, sizes.tolist()).coordinates


def recorded(name: str, labels: Sequence[str] | None, *, pace: float = 1, smooth: bool = False) -> Truth:
    """A table's f32 times, with its gaps filled. With no `labels`, they are ACL's, its usual choice first."""
    rows = pd.read_csv(DATASETS / name)
    rows = rows[rows.dtype == "f32"] if "dtype" in rows else rows
    table = rows.pivot_table(index=list("mnkb"), columns="candidate", values="time_us")
    if labels is None:
        default = pd.read_csv(DATASETS / "acl_h200_f32_defaults.csv").acl_default.mode()[0]
        labels = [default, *(label for label in table if label != default and not label.startswith("native"))]
    table = table[[label for label in labels if label in table]].dropna(how="all")
    shapes, times = np.array(list(table.index)), table.to_numpy()
    regret = complete(Shapes.from_rows(GEMM, shapes.tolist()), times)
    if smooth:  # cell by cell such a table is mostly noise, so the truth is its trend, and 4 % for each cell
        trend = ExtraTreesRegressor(40, min_samples_leaf=5, random_state=0).fit(coordinates(shapes), regret)
        regret = trend.predict(coordinates(shapes)) + np.random.default_rng(0).normal(0, 0.04, regret.shape)
    best_us = np.nanmin(times, axis=1, keepdims=True)
    return Truth(shapes, list(map(Candidate, table)), pace * best_us * np.exp(regret))


def our_configs(kind: str, matrix: str | None = None) -> list[str]:
    """The baseline is one fixed tile. A default that picks its own tile leaves too little to find."""
    device = Device("", kind, "", 2, 1024, 49152, True, 1 << 33, 1 << 31, None, 8, matrix=matrix)
    configs = space.candidates(replace(device, warp_groups=bool(matrix)), "f32", "normal", images=False)
    return [str(config) for config in configs if config != any_tile("f32")]


@cache
def machine(name: str) -> Machine:
    match name:
        case "cpu":
            return Machine(recorded("epyc_f32.csv.gz", our_configs("CPU"), smooth=True), 2.4, 2, is_cpu=True)
        case "gpu":
            return Machine(recorded("h200.csv.gz", our_configs("discrete GPU", "PTX")), 3, 16, 0.0005)
        case "slow-gpu":  # at a CPU's pace, and timed as one is
            truth = recorded("h200.csv.gz", our_configs("discrete GPU", "PTX"), pace=130)
            return Machine(truth, 2.4, 2, is_cpu=True)
        case "acl":  # at a phone's pace, with far more configs than can be built
            return Machine(recorded("acl_h200_f32.csv.gz", None, pace=30), 1.0, 1, ranked=False)
        case "acl-dear":
            return Machine(machine("acl").truth, 0.3, 1, ranked=False, builds_each_cell=True)
    raise SystemExit(f"{name} is not one of cpu, gpu, slow-gpu, acl and acl-dear")


class Simulated(Bench):
    """It builds, takes samples and cuts off clear losers as the bench of our kernels does."""

    def __init__(self, machine: Machine, noise: Noise, seed: int) -> None:
        self._machine, self._noise, self._draw = machine, noise, random.Random(seed)
        self._built: set[Hashable] = set()
        self._phase, self._in_burst, self._switch_at = self._draw.uniform(0, 2 * math.pi), True, 0.0
        self._points = coordinates(machine.truth.shapes)
        self.true_us = cache(self._true_us)
        self.now = 0.0

    def clock(self) -> float:
        return self.now

    def describe(self) -> Description:
        machine = self._machine
        built = frozenset(() if machine.builds_each_cell else self._built)
        costs = Costs(
            machine.cell_s, machine.wave_s / machine.width, built, builders=machine.width, sampling_s=0.02
        )
        setup = Setup("mlgo", "1", "derived", "Simulated", "1", "simulated")
        return Description(setup, ranked=machine.ranked, runs_any_shape=True, costs=costs)

    def inspect(self, cells: Cells) -> dict[Problem, Inspection]:
        labels = self._machine.truth.candidates
        offer = Offer(labels[0], {"rapid": labels[:7], "normal": labels, "exhaustive": labels})
        return {p: Inspection(None, offer, labels[0], {c: c for c in some}) for p, some in cells.items()}

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        waiting = list(by_heat(requests))
        while waiting and self.now < deadline:
            heats, waiting = waiting, []
            for heat in heats:
                if self._built.issuperset(map(self._program, heat)):
                    yield from (r.answered(self._time(r)) for r in heat if self.now < deadline)
                else:
                    waiting.append(heat)
            programs = dict.fromkeys(self._program(request) for heat in waiting for request in heat)
            if unbuilt := [program for program in programs if program not in self._built]:
                self._build(unbuilt[: self._machine.width], deadline)

    def _true_us(self, problem: Problem) -> dict[str, float]:
        """The time of each candidate. A shape that the table lacks is its nearest, scaled by the work."""
        truth = self._machine.truth
        row = abs(self._points - coordinates(np.array([problem.shape]))).sum(axis=1).argmin()
        scale = math.prod(problem.shape) / truth.shapes[row].prod(dtype=float)
        return dict(zip(truth.candidates, (scale * truth.times_us[row]).tolist(), strict=True))

    def _program(self, request: Request) -> Hashable:
        return (request.problem, request.candidate) if self._machine.builds_each_cell else request.candidate

    def _build(self, programs: list[Hashable], deadline: float) -> None:
        done_at = self.now + self._machine.wave_s
        self.now = max(min(done_at, deadline), self.now)
        if done_at <= deadline:
            self._built.update(programs)

    def _time(self, request: Request) -> Timing:
        is_cpu, time_us = self._machine.is_cpu, self.true_us(request.problem)[request.candidate]
        time_us *= self._draw.lognormvariate(0, self._noise.per_timing)
        self.now += self._machine.cell_s + time_us / 1e6  # packing and checking
        first_us = self._run(time_us)
        count = min(5 if is_cpu else 3, math.ceil(20_000 / first_us))
        if first_us > min(request.cutoff_us, 200_000):
            count = int(first_us < 5000)
        samples = tuple(self._run(time_us) for _ in range(count)) or (first_us,)
        return Timing(min(samples) if is_cpu else median(samples), samples)

    def _run(self, time_us: float) -> float:
        noise, draw = self._noise, self._draw
        while noise.burst_share and self.now >= self._switch_at:
            self._in_burst = not self._in_burst
            self._switch_at += draw.expovariate(0.5) * (1 if self._in_burst else 1 / noise.burst_share - 1)
        time_us *= 2 if noise.burst_share and self._in_burst else 1
        time_us *= 1 + noise.swing * math.sin(self._phase + self.now / 4)
        time_us *= 1 + noise.warming * -math.expm1(-self.now / 30)
        spike = draw.expovariate(1 / noise.spike) if draw.random() < noise.spike_chance else 0
        time_us *= math.exp(draw.gauss(0, noise.per_run) + min(spike, 2))
        self.now += time_us / 1e6
        return time_us


class TrainingCharge(Listener):
    def __init__(self, bench: Simulated) -> None:
        self._bench = bench

    def collected(self, summary: Summary) -> None:
        self._bench.now += TRAINING_S


def run(case: str, seed: int) -> dict[str, float]:
    device, noise, seconds = case.split(":")
    bench = Simulated(machine(device), NOISES[noise], seed)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        options = CollectOptions(sources=[NETWORK], seed=seed, budget=float(seconds))
        ((_, verdict),) = tune(options, listener=TrainingCharge(bench), bench=bench).verdicts
        (file,) = load_trees(HEURISTICS).choosers
    usage, labels = load_workload(ShapeOptions(sources=[NETWORK])).problems, machine(device).truth.candidates
    costs = {p: {c: use.count * time for c, time in bench.true_us(p).items()} for p, use in usage.items()}
    default = sum(row[labels[0]] for row in costs.values())
    chosen = sum(row[file.choose(problem)] for problem, row in costs.items())
    best = sum(min(row.values()) for row in costs.values())
    single = min(sum(row[label] for row in costs.values()) for label in labels)
    return {
        "possible": default / best,
        "gain": default / chosen,
        "captured": (default - chosen) / (default - best),
        "over single": single / chosen,
        "faster": verdict.race.outcome == "faster",
        "seconds": bench.now,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(TARGETS), help="as in cpu:busy:90")
    parser.add_argument("--runs", type=int, default=20)
    arguments, rows = parser.parse_args(), []
    for case in arguments.cases:
        runs = Parallel(-1, "multiprocessing")(delayed(run)(case, seed) for seed in range(arguments.runs))
        mean = {key: fmean(found[key] for found in runs) for key in runs[0]}
        least = {key: min(found[key] for found in runs) for key in runs[0]}
        gains = f"{mean['possible']:.3f}x", f"{mean['gain']:.3f}x", f"{least['over single']:.3f}x"
        shares = f"{mean['faster']:.0%}", f"{mean['captured']:.1%}", f"{least['captured']:.0%}"
        rows.append((case, f"{mean['seconds']:.0f} s", *gains, *shares, TARGETS.get(case, "")))
    header = (
        "took",
        "possible",
        "true gain",
        "least over single",
        "said faster",
        "captured",
        "least",
        "target",
    )
    print_table((f"{arguments.runs} runs each", *header), rows, align="<>>>>>>>>")


if __name__ == "__main__":
    main()
