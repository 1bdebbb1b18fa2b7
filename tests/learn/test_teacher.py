"""The teacher, against losses that are a formula."""

import numpy as np

from mlgo.learn.distil import fit_hyperparameters, teacher_losses
from mlgo.learn.shapes import Shapes
from tests.collect.simulated import problems


def losses(shapes):
    """Each doubling of m or of k costs the second candidate 2 %. No one feature shows that."""
    lead = 0.02 * np.log2(shapes.columns["m"] * shapes.columns["k"] / 2048)
    return np.column_stack([-lead / 2, lead / 2])


def error(seed):
    measured, rng = Shapes.of(list(problems(40, seed))), np.random.RandomState(seed)
    known, asked = losses(measured), measured.synthetic(10, rng)
    taught = teacher_losses(measured, known, fit_hyperparameters(measured, known, rng), asked, rng)
    return np.abs(np.diff(taught) - np.diff(losses(asked))).mean()


def test_it_follows_a_trend_across_two_sizes_more_closely_than_extra_trees_can():
    # It errs by 0.0053, and by 0.0083 without its Gaussian process.
    assert np.mean([error(seed) for seed in range(8)]) < 0.0067
