"""How close the trees come to the best on problems that they never saw, and what training costs.

    python scripts/benchmarks/bench_learn.py TABLE... [--percent 5 10 100] [--seeds 3] [--plot shares.png]
    python scripts/benchmarks/bench_learn.py TABLE --for acl --defaults CSV --percent 100
    python scripts/benchmarks/bench_learn.py TABLE --speed

Each seed makes five folds by problem. Guided collection replays a share of the training folds' cells, the
learners see only those, and the held-out fold is scored on the whole table. Where the labels are configs,
the answers come from the exported file. CSV has the columns m, n, k, b and acl_default_us.
"""

import argparse
import csv
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, geometric_mean

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from matplotlib.figure import Figure
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import mlgo
from mlgo.benches.base import Request
from mlgo.benches.replay import Replay, open_replay
from mlgo.cli.terminal import print_table
from mlgo.collect.collect import collect
from mlgo.gemm.config import ACL_DEFAULT, from_label
from mlgo.gemm.problem import Problem
from mlgo.learn.dataset import dataset
from mlgo.learn.distil import folds
from mlgo.learn.forest import fit_within, project, strategies
from mlgo.learn.policy import fit
from mlgo.learn.shapes import Shapes
from mlgo.options import BenchOptions
from mlgo.store.records import Cell, Table, Timing, Usage
from mlgo.store.store import Store
from mlgo.tables.timings import format_timings, read_timings
from mlgo.trees.dotmlgo import render
from mlgo.trees.load import load_trees
from mlgo.trees.scores import best_single
from mlgo.trees.tree import leaves

Chooser = Callable[[Problem], str]


@dataclass
class Trial:
    """One learner over the five folds of one seed."""

    taken: dict[Problem, float] = field(default_factory=dict)  # times on held-out problems
    unseen: list[float] = field(default_factory=list)  # shares of best
    measured: list[float] = field(default_factory=list)  # on the problems whose winner it was shown
    leaves: list[int] = field(default_factory=list)


def ours(table: Table, reader: str, seed: int) -> tuple[Chooser, int]:
    if not all(label == ACL_DEFAULT or from_label(label) for row in table.times.values() for label in row):
        times = pd.DataFrame(list(table.times.values())).sort_index(axis=1)
        selector = mlgo.KernelSelector(random_state=seed).fit([p.shape for p in table.times], times)
        return lambda problem: str(selector.predict([problem.shape])[0]), selector.n_leaves_
    # As `mlgo train` and `mlgo export` do it, less the scores, which would take most of the time.
    data = dataset(table, next(iter(table.times)).dtype, reader, images=True)
    joint = fit(data.matrix, None, seed)
    fallback_trees = {strategy: fit_within(data, strategy, None, seed) for strategy in strategies(data)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "heuristics.mlgo")
        path.write_text(render({("g710", data.dtype): project(data, joint, fallback_trees, None, seed)}))
        (trees,) = load_trees(path).choosers
    return trees.choose, len(leaves(joint.tree))


def classifier(table: Table, reader: str, seed: int) -> tuple[Chooser, int]:
    winners = [min(row, key=row.__getitem__) for row in table.times.values()]
    tree = DecisionTreeClassifier(random_state=seed).fit(Shapes.of(list(table.times)).feature_matrix, winners)
    return lambda problem: str(tree.predict(Shapes.of([problem]).feature_matrix)[0]), tree.get_n_leaves()


def regressor(table: Table, reader: str, seed: int) -> tuple[Chooser, int]:
    """One output for each candidate's regret, clipped at 1. A cell that was not measured gets the clip."""
    times = pd.DataFrame(list(table.times.values())).sort_index(axis=1)
    regret = np.log(times.div(times.min(axis=1), axis=0)).clip(upper=1).fillna(1)
    tree = DecisionTreeRegressor(min_samples_leaf=5, random_state=seed)
    tree.fit(Shapes.of(list(table.times)).feature_matrix, regret.to_numpy())
    return lambda problem: times.columns[
        tree.predict(Shapes.of([problem]).feature_matrix).argmin()
    ], tree.get_n_leaves()


def single(table: Table, reader: str, seed: int) -> tuple[Chooser, int]:
    label = best_single(table.times)
    return lambda problem: label, 1


LEARNERS = {"mlgo": ours, "regression tree": regressor, "classifier": classifier, "best single": single}


def whole(replay: Replay, problems: list[Problem]) -> Table:
    offers = {p: x.offer for p, x in replay.inspect(dict.fromkeys(problems, ())).items()}
    table = Table(defaults={p.dtype: offer.default for p, offer in offers.items() if offer.default})
    for p, inspection in replay.inspect({p: offers[p].levels["exhaustive"] for p in problems}).items():
        cells = replay.measure([Request(p, candidate) for candidate in inspection.forms])
        table.times[p] = {cell.candidate: cell.time_us for cell in cells}
    return table


def guided(replay: Replay, problems: list[Problem], cells: int, seed: int) -> Table:
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder, "timings.db"), write=True) as store:
        summary = collect(replay, store, dict.fromkeys(problems, Usage()), max_measurements=cells, seed=seed)
        return store.table(summary.setup_id)


def cross_validate(
    path: str, reader: str, percent: float, seed: int, defaults: dict[Problem, float]
) -> dict[str, Trial]:
    replay = open_replay(path, BenchOptions(reader=reader))
    if defaults:
        requests = [
            Request(p, label)
            for p, row in whole(replay, replay.describe().recorded).times.items()
            for label in row
        ]
        own = [Cell(p, ACL_DEFAULT, Timing(time_us, (time_us,))) for p, time_us in defaults.items()]
        replay = Replay(replay.describe().setup, [*replay.measure(requests), *own])
    problems, runs = replay.describe().recorded, {name: Trial() for name in LEARNERS}
    truth = whole(replay, problems).times

    def taken(problem: Problem, label: str) -> float:
        slowest = max(time_us for time_us in truth[problem].values() if time_us < math.inf)
        return min(truth[problem].get(label, math.inf), slowest)

    for rest, held in folds(len(problems), 5, np.random.RandomState(seed)):
        seen = whole(replay, [problems[row] for row in rest])
        if percent < 100:
            cells = int(sum(map(len, seen.times.values())) * percent / 100)
            seen = guided(replay, list(seen.times), cells, seed)
        for name, run in runs.items():
            choose, size = LEARNERS[name](seen, reader, seed)
            run.leaves.append(size)
            for problem in (problems[row] for row in held):
                run.taken[problem] = taken(problem, choose(problem))
                run.unseen.append(100 * min(truth[problem].values()) / run.taken[problem])
            run.measured += [100 * min(row.values()) / taken(p, choose(p)) for p, row in seen.times.items()]
    return runs


def figures(runs: list[Trial], defaults: dict[Problem, float]) -> list[str]:
    """Each is a mean over the seeds, but for the worst measured share, which is the worst of all."""
    unseen = (geometric_mean, lambda shares: np.percentile(shares, 5), min)
    gains = [geometric_mean(defaults[p] / t for p, t in run.taken.items()) for run in runs if defaults]
    losses = [t > 1.05 * defaults[p] for run in runs for p, t in run.taken.items() if defaults]
    return [
        *(f"{fmean(figure(run.unseen) for run in runs):.2f}" for figure in unseen),
        f"{fmean(geometric_mean(run.measured) for run in runs):.2f}",
        f"{min(min(run.measured) for run in runs):.1f}",
        f"{fmean(fmean(run.leaves) for run in runs):.0f}",
        f"{fmean(gains):.3f}x" if gains else "-",
        f"{100 * fmean(losses):.1f} %" if losses else "-",
    ]


def shares(arguments: argparse.Namespace) -> None:
    defaults = {}
    if arguments.defaults:
        with open(arguments.defaults) as file:
            for row in csv.DictReader(file):
                m, n, k, b = (int(row[name]) for name in "mnkb")
                defaults[Problem(m, n, k, b=b)] = float(row["acl_default_us"])
    cases = [(path, percent) for percent in arguments.percent for path in arguments.tables]
    seeds = range(arguments.seeds)
    jobs = (
        delayed(cross_validate)(path, arguments.reader, p, seed, defaults)
        for path, p in cases
        for seed in seeds
    )
    results = iter(Parallel(-1)(jobs))
    rows, means = [], {}
    for path, percent in cases:
        by_seed, name = [next(results) for _ in seeds], Path(path).name.partition(".")[0]
        for learner in LEARNERS:
            runs = [result[learner] for result in by_seed]
            rows.append([name, f"{percent:g} %", learner, *figures(runs, defaults)])
            means[name, learner, percent] = fmean(geometric_mean(run.unseen) for run in runs)
    header = (
        "table",
        "cells",
        "learner",
        "unseen",
        "5th pct",
        "worst",
        "measured",
        "worst",
        "leaves",
        "gain",
        "over 5 % slower",
    )
    print_table(header, rows, align="<><>>>>>>>")
    curves = pd.Series(means).unstack()
    if len(arguments.tables) > 1:
        print("\nUnseen, as a mean of the tables, by per cent of cells:")
        print(curves.groupby(level=1).mean().round(2).to_string())
    if arguments.plot:
        plot(curves, arguments.plot)


def plot(curves: pd.DataFrame, path: str) -> None:
    names = curves.index.unique(0)
    across = min(len(names), 3)
    down = math.ceil(len(names) / across)
    figure = Figure((4 * across, 3 * down), layout="constrained")
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(down, across, number, title=name, xscale="log")
        for learner in LEARNERS:
            axes.plot(curves.columns, curves.loc[name, learner], marker="o", label=learner)
        axes.set_xticks(curves.columns, [f"{percent:g}" for percent in curves.columns])
        axes.set(xlabel="cells measured, %", ylabel="share of best, unseen, %")
        axes.minorticks_off()
    figure.axes[0].legend()
    figure.savefig(path, dpi=120)


def tenfold(cells: list[Cell]) -> list[Cell]:
    """Ten times the problems, for timing alone: the copies have a larger n, and 3 % of noise."""
    rng, known = np.random.default_rng(0), {cell.problem for cell in cells}
    copies: dict[Problem, list[Problem]] = {problem: [] for problem in sorted(known)}
    for problem, near in copies.items():
        copy = problem
        while len(near) < 9:
            if (copy := replace(copy, n=copy.n + 1 + problem.n // 50)) not in known:
                known.add(copy)
                near.append(copy)
    return cells + [
        Cell(copy, cell.candidate, Timing(round(cell.time_us * rng.lognormal(0, 0.03), 3)))
        for cell in cells
        for copy in copies[cell.problem]
    ]


def speed(path: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        larger = Path(folder, "tenfold.csv")
        # A child's peak memory starts from its parent's, so the table is made elsewhere.
        Parallel(2)([delayed(lambda: larger.write_text(format_timings(tenfold(read_timings(path)[0]))))()])
        for name, table in (Path(path).name, Path(path).resolve()), ("ten times the problems", larger):
            started = time.perf_counter()
            command = [sys.executable, "-m", "mlgo", "train", table, "--json"]
            child = subprocess.Popen(
                command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(child.pid, 0)
            if status:
                sys.exit(f"mlgo train failed on {name}")
            print(
                f"{name}: {time.perf_counter() - started:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of "
                f"CPU, {usage.ru_maxrss / 1024:.0f} MiB at the peak"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="+", metavar="TABLE")
    parser.add_argument("--percent", nargs="+", type=float, default=[5, 10, 100])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", metavar="PNG")
    parser.add_argument("--for", dest="reader", choices=("acl", "mlgo"), default="mlgo")
    parser.add_argument("--defaults", metavar="CSV")
    parser.add_argument("--speed", action="store_true")
    arguments = parser.parse_args()
    if arguments.speed:
        for path in arguments.tables:
            speed(path)
    else:
        shares(arguments)


if __name__ == "__main__":
    main()
