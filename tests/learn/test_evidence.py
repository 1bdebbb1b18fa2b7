"""No tree larger than its evidence."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mlgo import KernelSelector, Problem
from mlgo.learn.completion import best_single
from mlgo.learn.dataset import apparent_noise, dataset
from mlgo.learn.policy import fit
from mlgo.learn.shapes import Shapes
from mlgo.learn.train import train
from mlgo.store.records import Table, Usage
from mlgo.tables.timings import read_table
from mlgo.trees.tree import leaves


def noisy(true_times, noise, *, problems=60, seed=0, **fields):
    draw = random.Random(seed)
    shapes = [Problem(*(int(2 ** draw.uniform(1, 11)) for _ in "mnk")) for _ in range(problems)]
    times = {p: {c: t * draw.lognormvariate(0, noise) for c, t in true_times(p).items()} for p in shapes}
    return Table(times, **fields)


def fitted(table):
    return fit(dataset(table, "f32", "mlgo", True).matrix, None, 0)


@pytest.mark.parametrize("known", [0.05, None], ids=["measured", "apparent"])
def test_configs_1_per_cent_apart_under_5_per_cent_of_noise_get_no_structure(known):
    for seed in range(4):
        table = noisy(lambda _: {"a": 1, "b": 1.01}, 0.05, seed=seed)
        found = fitted(replace(table, noise=known))
        assert (len(leaves(found.tree)), len(found.pins) <= 1) == (1, True)


def test_the_estimator_does_not_pin_noise_either():
    table = noisy(lambda _: {"a": 1, "b": 1.01}, 0.05)
    times = [list(row.values()) for row in table.times.values()]
    assert KernelSelector().fit([problem.shape for problem in table.times], times).pins_ == {}


def test_a_win_beyond_the_noise_is_still_pinned():
    table = noisy(lambda _: {"a": 1, "b": 1.3}, 0.05)
    odd = sorted(table.times)[20]
    table.times[odd]["b"] = 0.6
    assert train(replace(table, noise=0.05))[0].choose(odd) == "b"


def test_more_rounds_make_a_smaller_win_count():
    table = noisy(lambda _: {"a": 1, "b": 1.3}, 0)
    odd = sorted(table.times)[20]
    table.times[odd]["b"] = 0.9
    rounds = {(odd, "a"): 9, (odd, "b"): 9}
    assert [len(fitted(replace(table, noise=0.05, rounds=some)).pins) for some in ({}, rounds)] == [0, 1]


@pytest.mark.parametrize(("rival", "choice"), [(0.99, "default"), (0.9, "rival")])
def test_a_leaf_leaves_the_default_only_for_a_win_beyond_the_noise(rival, choice):
    table = noisy(lambda _: {"default": 1, "rival": rival}, 0, problems=10, defaults={"f32": "default"})
    (entry,) = train(replace(table, noise=0.05))
    assert set(map(entry.choose_unpinned, table.times)) == {choice}


def test_a_tree_that_only_memorises_becomes_one_leaf():
    def by_parity(problem):
        return {"a": 1 + problem.k % 2, "b": 2.1 - problem.k % 2}

    tables = (
        noisy(
            by_parity,
            0,
            problems=24,
            seed=seed,
        )
        for seed in range(10)
    )
    assert sum(len(leaves(fitted(replace(table, noise=0)).tree)) == 1 for table in tables) >= 7


@pytest.mark.parametrize("noise", [0, 0.02, 0.06])
def test_the_apparent_noise_is_not_the_structure(noise):
    table = noisy(lambda p: {"thin": 1 + (p.m > 64), "wide": 1.5, "slow": 3}, noise, problems=250)
    shapes, times = Shapes.of(list(table.times)), [list(row.values()) for row in table.times.values()]
    assert apparent_noise(shapes, np.array(times)) == pytest.approx(noise, rel=0.2, abs=1e-5)


def test_the_rough_but_steady_timings_of_a_real_gpu_are_not_taken_for_noise():
    table, _ = read_table([Path(__file__).parents[2] / "datasets" / "h200.csv.gz"])
    assert dataset(table, "f32", "mlgo", True).matrix.errors.max() < 0.01


def test_the_best_single_by_time_weighs_calls_and_shuns_failures():
    small, large = Problem(1, 1, 1), Problem(99, 99, 99)
    times = {small: {"a": 1, "b": 3, "c": np.inf}, large: {"a": 110, "b": 100, "c": 1}}
    data = dataset(Table(times), "f32", "mlgo", True)
    found = [best_single(data.matrix.shapes, data.matrix.times, np.array([calls, 1])) for calls in (1, 9)]
    assert [data.candidates[column] for column in found] == ["b", "a"]


def test_a_few_problems_that_run_often_do_not_cost_the_rest_their_tree():
    table = noisy(lambda p: {"thin": 1 + (p.m > 64) / 5, "wide": 1.1}, 0.01)
    often = [problem for problem in table.times if problem.m > 64][:2]
    for problem in often:
        table.times[problem]["thin"] = 0.9
    heavy = replace(table, noise=0.01, usage=dict.fromkeys(often, Usage(100)))
    assert len(leaves(fitted(heavy).tree)) > 1
