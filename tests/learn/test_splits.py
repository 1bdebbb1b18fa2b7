"""The split search and the pruning, against brute force."""

from statistics import fmean, pvariance

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlgo.gemm.features import features
from mlgo.gemm.keys import MAX_DIMENSION
from mlgo.gemm.problem import Problem
from mlgo.learn.grow import best_split, between, grow, prune, regions
from mlgo.learn.shapes import Shapes


def cheapest(rows):
    return min(map(sum, zip(*rows, strict=True))) if rows else 0


def merit(values, costs, cut, variance_weight):
    low = [row for value, row in zip(values, costs, strict=True) if value <= cut]
    high = [row for value, row in zip(values, costs, strict=True) if value > cut]
    gaps = [fmean(r[c] for r in low) - fmean(r[c] for r in high) for c in range(len(costs[0]))]
    contrast = (len(low) * len(high) * pvariance(gaps)) ** 0.5 / 2
    return cheapest(costs) - cheapest(low) - cheapest(high) + variance_weight * contrast


@pytest.mark.parametrize("variance_weight", [0, 0.25])
def test_the_split_found_is_the_best_of_all(variance_weight):
    rng = np.random.default_rng(0)
    for _ in range(200):
        size, smallest = rng.integers(1, 16), int(rng.integers(1, 4))
        bins = rng.integers(0, rng.integers(1, 9), (3, size))
        costs = rng.integers(0, 50, (size, rng.integers(1, 5))).astype(float)
        merits = {
            (column, cut): merit(values, costs.tolist(), cut, variance_weight)
            for column, values in enumerate(bins)
            for cut in range(9)
            if smallest <= (values <= cut).sum() <= size - smallest
        }
        found = best_split(bins, costs, smallest=smallest, variance_weight=variance_weight)
        if merits:
            assert merits[found] == pytest.approx(max(merits.values()), abs=1e-9)
        else:
            assert found is None


def all_prunings(node, bins, costs, samples):
    """(leaves, cost) of every subtree."""
    yield 1, cheapest([costs[s] for s in samples])
    if node.sides:
        low = [s for s in samples if bins[node.column][s] <= node.cut]
        high = [s for s in samples if s not in low]
        for a, cost_a in all_prunings(node.sides[0], bins, costs, low):
            for b, cost_b in all_prunings(node.sides[1], bins, costs, high):
                yield a + b, cost_a + cost_b


@pytest.mark.parametrize("seed", range(10))
def test_pruning_finds_the_cheapest_subtree_of_each_size(seed):
    rng = np.random.default_rng(seed)
    bins, costs = rng.integers(0, 20, (3, 80)), rng.integers(0, 50, (80, 4)).astype(float)
    tree, samples = grow(bins, costs, 9), np.arange(80)
    subtrees = list(all_prunings(tree, bins, costs.tolist(), range(80)))
    expected = [min(cost for size, cost in subtrees if size == wanted) for wanted in range(1, 10)]
    prunings = prune(tree, bins, costs, samples)
    assert prunings.cost.tolist() == expected
    assert prunings.held_out(bins, costs, samples).tolist() == expected
    for index, cost in enumerate(expected):
        parts = list(regions(prunings.subtree(index), bins, samples))
        assert (len(parts), sum(cheapest(costs[part].tolist()) for part in parts)) == (index + 1, cost)


@given(st.floats(2**-60, 2**90, width=32), st.floats(1, 100))
def test_a_threshold_separates_its_neighbours_in_float32(low, factor):
    high = float(max(np.float32(low * factor), np.nextafter(np.float32(low), np.float32(np.inf))))
    threshold = between(low, high)
    assert low <= threshold < high
    assert float(np.float32(threshold)) == threshold
    assert low < threshold or high / low < 1.000001


@given(st.tuples(*[st.integers(1, MAX_DIMENSION)] * 4))
def test_the_learner_sees_the_features_that_the_reader_does(shape):
    problem = Problem(*shape[:3], b=shape[3])
    assert Shapes.of([problem]).feature_matrix[0].tolist() == list(features(problem).values())
