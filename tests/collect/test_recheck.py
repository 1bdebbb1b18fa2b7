"""How often the check for stale timings is right, over many draws of a simulated device's noise."""

import math

import pytest

from mlgo.collect.collect import collect
from mlgo.collect.recheck import recheck
from tests.collect.simulated import LABELS, Simulated, problems, true_us

PROBLEMS, EDITED = problems(3), LABELS[5]


def stale(store, seed, noise, factor=lambda problem: 1):
    """The candidates that are dropped once `factor` has changed the times of one."""
    before, after = (Simulated(noise=noise, seed=s, name=str(seed), own_time=True) for s in (seed, ~seed))
    table = store.table(collect(before, store, PROBLEMS, level="exhaustive").setup_id)
    after.true_us = lambda problem, label: (
        true_us(problem, label) * (factor(problem) if label == EDITED else 1)
    )
    return set(recheck(after, table, [], math.inf, seed).stale)


def test_noise_that_the_store_underestimates_drops_nothing(store):
    assert [seed for seed in range(60) if stale(store, seed, 0.015)] == []


@pytest.mark.parametrize(
    ("noise", "factor"),
    [(0.015, lambda problem: 1.15), (0.002, lambda problem: 1.1 if problem == max(PROBLEMS) else 1)],
    ids=["everywhere, with noise", "on one problem of a quiet device"],
)
def test_a_small_change_is_noticed(store, noise, factor):
    assert [stale(store, seed, noise, factor) for seed in range(10)] == [{EDITED}] * 10
