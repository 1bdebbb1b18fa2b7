"""What trees do on shapes that they never saw: keep to the baseline, hold shortlists, or use a formula."""

import math
import random
import runpy
from dataclasses import replace
from statistics import geometric_mean

import pandas as pd
import pytest

from mlgo import KernelSelector, Problem
from mlgo.learn.dataset import dataset, perfect_share
from mlgo.learn.train import train
from mlgo.store.records import Table
from mlgo.trees.model import read_model, write_model
from mlgo.trees.scores import score
from mlgo.trees.tree import leaves

CONFIGS = [f"native[{m0} 4 4]" for m0 in range(1, 9)]
TILES = {
    f"isa512_{rows}x{columns}_v3": (rows, columns) for rows, columns in [(8, 8), (12, 5), (24, 3), (7, 9)]
}


def shapes(count, seed=0, sizes=(4, 9)):
    draw = random.Random(seed)
    return list({Problem(*(round(2 ** draw.uniform(*sizes)) for _ in "mnk")): None for _ in range(count)})


def tiled(problem):
    """Each kernel computes whole tiles, at one rate."""
    padded = {c: math.ceil(problem.m / r) * r * math.ceil(problem.n / w) * w for c, (r, w) in TILES.items()}
    return {label: 1 + area * problem.k / 1000 for label, area in padded.items()}


@pytest.mark.parametrize("labels", [CONFIGS[:2], ["plain", "fancy"]], ids=["configs", "a bench file's"])
def test_any_bench_keeps_its_baseline_where_a_rival_often_loses_and_on_far_shapes(labels):
    default, rival = labels
    draw = random.Random(0)
    # Above m = 100 the rival is the faster on average, but a tenth slower on a third of the shapes.
    times = {p: {default: 10, rival: 5 if p.m < 100 else draw.choice([9, 9, 11])} for p in shapes(200)}
    (entry,), (unwary,) = train(Table(times, defaults={"f32": default})), train(Table(times))
    small, large = ([p for p in shapes(200, 1) if low < p.m < high] for low, high in [(0, 90), (120, 999)])
    assert set(map(entry.choose, small)) == {rival}
    assert [entry.choose(p) for p in large].count(rival) < 0.1 * len(large)
    assert [unwary.choose(p) for p in large].count(rival) > 0.5 * len(large)
    assert {entry.choose(p) for p in (Problem(50, 9000, 64), Problem(50, 64, 64, b=16))} == {default}


def test_a_large_win_reaches_further_than_a_small_one():
    def choices(gain):
        times = {p: {"plain": gain, "fancy": 1} for p in shapes(20, sizes=(5, 6))}
        (entry,) = train(Table(times, defaults={"f32": "plain"}))
        return [entry.choose(Problem(m, 48, 48)) for m in (100, 1000, 10_000)]

    assert choices(1.2) == ["fancy", "plain", "plain"]
    assert choices(6) == ["fancy", "fancy", "plain"]


def test_a_baseline_that_varies_by_shape_is_kept_too():
    def row(problem):
        return {"wide": 10 if problem.n % 16 == 0 else math.inf, "narrow": 20, "tuned": 8}

    times = {p: row(p) for p in shapes(30) + [replace(p, n=16 * (p.n // 16)) for p in shapes(30, 1)]}
    narrow = {p: "narrow" for p in times if p.n % 16}
    (entry,) = train(Table(times, defaults={"f32": "wide"}, other_baselines=narrow))
    assert [entry.choose(Problem(m, n, 64)) for m in (64, 9000) for n in (64, 65)] == [
        *("tuned", "tuned"),
        *("wide", "narrow"),
    ]


def test_a_shortlist_holds_the_winner_that_no_tree_can_foresee():
    def row(problem):
        winner = CONFIGS[1 + problem.k % 3 + 3 * (problem.m > 100)]
        return {label: 5 if label == winner else 10 for label in CONFIGS}

    table = Table({p: row(p) for p in shapes(200)}, defaults={"f32": CONFIGS[0]})
    (entry,) = train(table)
    new = [p for p in shapes(100, 1) if not 90 < p.m < 110]
    assert sum(min(map(row(p).get, entry.shortlist(p))) == 5 for p in new) > 0.95 * len(new)
    assert max(len(leaf.value) for leaf in leaves(entry.shortlists)) == 4
    assert entry.shortlist(entry.problems[0]) == ()
    assert train(Table({p: tiled(p) for p in shapes(5)}))[0].shortlists is None  # which `matmul` cannot run


def test_a_formula_follows_tiles_where_a_tree_cannot(tmp_path):
    table, new = Table({p: tiled(p) for p in shapes(80)}), shapes(100, 1)
    write_model(tmp_path / "model.json", train(table))
    (by_formula,), (by_tree,) = read_model(tmp_path / "model.json"), train(table, max_leaves=40)
    assert {label: (cost.rows, cost.columns) for label, cost in by_formula.formula.items()} == TILES
    shares = [score({p: tiled(p) for p in new}, entry.choices(new)).mean for entry in (by_formula, by_tree)]
    assert shares[0] > 0.999 > 0.98 > shares[1]
    assert by_formula.scores.unseen.mean > 0.99


def test_a_formula_is_not_taken_where_a_tree_does_as_well():
    def row(problem):
        return dict(zip(TILES, (problem.m, 60, 900, 900), strict=True))

    (entry,) = train(Table({p: row(p) for p in shapes(80) if not 40 < p.m < 90}))
    assert (entry.formula, entry.scores.unseen.mean) == ({}, 1)


def test_a_formula_keeps_to_guards_and_to_the_baseline():
    default, picky, *_ = TILES

    def row(problem):
        return tiled(problem) | {picky: math.inf if problem.k % 2 else tiled(problem)[picky] / 2}

    (entry,) = train(Table({p: row(p) for p in shapes(200, sizes=(3, 6))}, defaults={"f32": default}))
    new = shapes(100, 1, sizes=(3, 6))
    assert entry.formula
    assert all((entry.choose(p) == picky) == (p.k % 2 == 0) for p in new)
    assert geometric_mean(min(row(p).values()) / row(p)[entry.choose(p)] for p in new) > 0.99
    assert entry.choose(Problem(12000, 5000, 64)) == default


def test_the_estimator_uses_a_formula_if_its_columns_name_tiles():
    seen, new = shapes(80), shapes(50, 1)
    times = pd.DataFrame(map(tiled, seen))
    selector = KernelSelector().fit([p.shape for p in seen], times)
    assert selector.score([p.shape for p in new], pd.DataFrame(map(tiled, new))) > 0.999
    assert selector.describe().startswith("the cheapest by formula of isa512_")
    assert "formula" not in KernelSelector().fit([p.shape for p in seen], times.to_numpy()).describe()


@pytest.mark.parametrize("noise", [0.05, 0.15])
def test_the_score_of_a_perfect_chooser_is_foreseen(noise):
    draw = random.Random(0)
    true = {p: {label: draw.uniform(10, 15) for label in CONFIGS} for p in shapes(400)}
    times = {p: {c: t * draw.lognormvariate(0, noise) for c, t in row.items()} for p, row in true.items()}
    perfect = score(times, {p: min(row, key=row.get) for p, row in true.items()}).mean
    foreseen = perfect_share(dataset(Table(times, noise=noise), "f32", "mlgo", True).matrix)
    assert 1 - foreseen == pytest.approx(1 - perfect, rel=0.25)
    assert perfect_share(dataset(Table(true, noise=0.0), "f32", "mlgo", True).matrix) is None


def test_the_commands_and_the_report_tell_of_a_formula_and_of_the_noise(tmp_path, mlgo_cli):
    draw = random.Random(0)
    cells = [(p, label, time) for p in shapes(60) for label, time in tiled(p).items()] * 2
    rows = (f"{p.m},{p.n},{p.k},{label},{time * draw.lognormvariate(0, 0.01)}\n" for p, label, time in cells)
    (tmp_path / "t.csv").write_text("m,n,k,candidate,time_us\n" + "".join(rows))
    printed = mlgo_cli("train", "t.csv", "--model", "t.json").stdout
    assert "A cost formula orders a shortlist of 4" in printed
    assert "a perfect chooser would score about 99." in printed
    mlgo_cli("tune", "--replay", "t.csv", "--level", "exhaustive", "-o", "pick.py")
    assert "the cheapest by formula of" in (tmp_path / "report.html").read_text()
    pick, new = runpy.run_path(tmp_path / "pick.py")["pick"], shapes(50, 1)
    assert score({p: tiled(p) for p in new}, {p: pick(p.m, p.n, p.k) for p in new}).mean > 0.995
