"""Kernels that run only on some shapes. Each test's `runs` is the truth, which training never sees."""

import math
import random
import runpy
from pathlib import Path

import numpy as np
import pytest

from mlgo import KernelSelector
from mlgo.gemm.problem import Problem
from mlgo.learn.guards import with_borrowed
from mlgo.learn.train import train
from mlgo.outputs import output_at
from mlgo.store.records import Table
from mlgo.tables.timings import read_table
from mlgo.trees.load import Chooser
from mlgo.trees.tree import leaves


def problems(number, seed):
    rng = random.Random(seed)

    def size():
        return rng.randint(1, 40) * rng.choice((1, 8, 16, 16))

    return [Problem(size(), size(), size()) for _ in range(number)]


def trained(runs, shapes=None, **options):
    rows = {p: {"generic": 2.0, "fast": 1.0 if runs(p) else math.inf} for p in shapes or problems(80, 0)}
    (entry,) = train(Table(rows, noise=0), **options)
    return entry


def test_a_kernel_for_multiples_of_16_is_chosen_on_just_those_with_no_pins():
    table, _ = read_table([Path(__file__).parents[1] / "data" / "scores" / "divisible.csv"])
    (entry,) = train(table)
    assert (entry.pins, entry.scores.unseen.mean) == ({}, 1)
    assert [leaf.value for leaf in leaves(entry.tree)] == [("vec16", "generic")]
    chosen = [Chooser.of(entry).choose(Problem(77, n, 33)) for n in (96, 100, 104, 112, 4096)]
    assert chosen == ["vec16", "generic", "generic", "vec16", "vec16"]


@pytest.mark.parametrize(
    "runs",
    [
        lambda p: p.n % 16 == 0 and p.k % 8 == 0,
        lambda p: p.k <= 200,
        lambda p: p.m >= 64 and p.n % 8 == 0,
        lambda p: p.m * p.k <= 30_000,
    ],
)
def test_a_rule_is_learnt_from_the_failures(runs):
    entry = trained(runs)
    fast = {p for p in problems(500, 1) if entry.choose(p) == "fast"}
    valid = {p for p in problems(500, 1) if runs(p)}
    assert fast <= valid
    assert len(fast) > 0.85 * len(valid)
    assert not entry.pins


@pytest.mark.parametrize(
    ("ran", "failed", "guard"),
    [
        ([(49, 96), (196, 128), (784, 160)], [(100, 100), (50, 130), (49, 99)], "n % 8 == 0"),
        ([(49, 96), (196, 128), (784, 160)], [(98, 104), (147, 120), (49, 144)], "n % 32 == 0"),
        ([(8, 12), (9, 24), (10, 48)], [(8, 16), (9, 32)], "n % 3 == 0"),
    ],
)
def test_a_guard_covers_the_failures_and_claims_nothing_more(ran, failed, guard):
    shapes = [Problem(m, n, 64) for m, n in ran + failed]
    entry = trained(lambda p: (p.m, p.n) in ran, shapes)
    assert entry.guards["fast"].condition == guard


def test_a_step_that_the_label_names_is_preferred():
    rows = {
        Problem(64, n, 64): {"any": 2.0, "vec16": math.inf if n % 16 else 1.0} for n in (32, 33, 64, 65, 96)
    }
    assert train(Table(rows, noise=0))[0].guards["vec16"].condition == "n % 16 == 0"


def test_a_guard_may_exclude_a_flag_or_a_word():
    shapes = [
        Problem.of(seq=seq, causal=causal, layout=layout)
        for seq in (10, 20, 30)
        for causal in (False, True)
        for layout in ("nn", "nt", "tn")
    ]
    entry = trained(lambda p: not p.causal and p.layout != "tn", shapes)
    assert entry.guards["fast"].condition == "not causal and layout != 'tn'"


def test_a_failure_that_is_both_odd_and_the_largest_is_taken_both_ways():
    entry = trained(lambda p: p.k < 5000, [Problem(64, 64, k) for k in (256, 512, 1024, 5000)])
    assert [entry.choose(Problem(64, 64, k)) for k in (768, 700, 8192)] == ["fast", "generic", "generic"]


def test_a_leaf_borrows_a_kernel_unless_it_loses_there_or_would_get_no_turn():
    skipped = math.nan
    costs = np.array([[0, 0, skipped, skipped], [skipped, skipped, 2, 0], [skipped, skipped, 0, 0]])
    assert with_borrowed((0,), (1, 2, 3), costs, np.ones(3), rows=np.array([0, 1])) == (0, 3)


def test_one_crash_costs_a_pin_and_not_the_kernel():
    crashed = sorted(problems(80, 0), key=lambda p: abs(p.m - 99) + abs(p.n - 99) + abs(p.k - 99))[0]
    entry = trained(lambda p: p != crashed)
    assert (entry.guards, entry.pins, entry.tree.value) == ({}, {crashed: "generic"}, ("fast", "generic"))


def test_a_kernel_whose_failures_follow_no_rule_is_offered_only_to_valid(tmp_path):
    def runs(p):
        return (p.m + p.k) % 5 > 0

    output_at(tmp_path / "pick.py").write([trained(runs)])
    pick = runpy.run_path(tmp_path / "pick.py")["pick"]
    for p in problems(50, 1):
        assert pick(*p.shape) == "generic"
        assert pick(*p.shape, valid=lambda c, p=p: c == "generic" or runs(p)) == (
            "fast" if runs(p) else "generic"
        )


def test_a_kernel_that_never_failed_gets_no_guard():
    rows = {p: {"generic": 3.0, "tried": 2.0 if p.n % 16 == 0 else math.inf} for p in problems(60, 0)}
    for problem, row in rows.items():
        if problem.n % 16 == 0:
            row["lucky"] = 1.0
    (entry,) = train(Table(rows))
    assert "lucky" in entry.answers
    assert "lucky" not in entry.guards


@pytest.mark.parametrize("cap", [None, 1])
def test_where_every_kernel_fails_somewhere_they_stand_in_for_each_other(cap):
    def row(p):
        return {"n16": math.inf if p.n % 16 else 1.0, "k8": math.inf if p.k % 8 else 2.0}

    (entry,) = train(Table({p: row(p) for p in problems(80, 0)}), max_leaves=cap)
    assert all(row(p)[entry.choose(p)] == min(row(p).values()) for p in problems(200, 1))


def test_guarded_and_plain_kernels_each_keep_their_regions():
    def row(p):
        wide = {"wide16": math.inf if p.n % 16 else 1.0 if p.m > 100 else 9.0}
        return wide | {"short": 2.0 if p.k <= 100 else 4.0, "long": 3.0}

    (entry,) = train(Table({p: row(p) for p in problems(120, 0)}))
    for p in (Problem(m, n, k) for m in (10, 400) for n in (96, 100) for k in (10, 400)):
        assert row(p)[entry.choose(p)] == min(row(p).values())
    (capped,) = train(Table({p: row(p) for p in problems(120, 0)}), max_leaves=3)
    assert len(leaves(capped.tree)) <= 3 < len(leaves(entry.tree))


def test_configs_get_no_guard_since_their_file_could_not_hold_it():
    rows = {
        p: {"native[1 4 4]": 2.0, "native[4 4 4]": math.inf if p.n % 16 else 1.0} for p in problems(30, 0)
    }
    (entry,) = train(Table(rows))
    assert not entry.guards
    assert all(entry.forest.choose(p) == entry.choose(p) for p in (*rows, *problems(100, 1)))


def test_the_estimator_keeps_to_the_guards_too():
    shapes = [p.shape for p in problems(40, 0)]
    selector = KernelSelector().fit(shapes, [[2, math.inf if n % 16 else 1] for _, n, _, _ in shapes])
    assert selector.predict([(5, 96, 5), (5, 100, 5)]).tolist() == [1, 0]
    assert selector.describe() == "1 if n % 16 == 0, else 0"
