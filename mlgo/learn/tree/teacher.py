"""The teacher: predicts each candidate's loss on any shape, better than a small tree learns it unaided.

It is the mean of a Gaussian process, which follows trends, and extra-trees, which follow cliffs.
"""

from dataclasses import dataclass

import numpy as np

from mlgo.learn.completion import STEPS
from mlgo.learn.gaussian_process import GaussianProcess
from mlgo.learn.geometry import FADING, Array, coordinates, likeness, quantise

_KNEE = 0.3  # regret above this is compressed, so that one cliff does not tilt a whole region
_TREES = 30  # extra-trees
_TUNING_ROWS, _PROCESS_ROWS = 200, 1000  # the process costs the cube of its rows
_BATCH = 1000
_FIRST_NOISE = 1 / 16
_LEAST_IMPROVEMENT = 0.1  # of the likelihood; a smaller one could be another machine's rounding


@dataclass(frozen=True, slots=True)
class Smoothness:
    fading: Array
    noise: float


def targets(regret: Array) -> Array:
    """What the teacher learns: only the differences within a row bear on a choice."""
    losses = quantise(_KNEE * np.log1p(regret / _KNEE), STEPS)
    return losses - quantise(losses.mean(axis=1, keepdims=True), STEPS)


def fit_smoothness(shapes: Array, losses: Array, rng: np.random.RandomState) -> Smoothness:
    """Which dimensions matter on this device: a coordinate search on the marginal likelihood."""
    rows = rng.permutation(len(shapes))[:_TUNING_ROWS]
    points, centred = coordinates(shapes[rows]), losses[rows] - losses[rows].mean(axis=0)

    def negative_log_likelihood(settings: Array) -> float:
        scaled = points * settings[:-1]
        return GaussianProcess(likeness(scaled, scaled), noise=settings[-1]).negative_log_likelihood(centred)

    best = np.append(FADING, _FIRST_NOISE)
    least = negative_log_likelihood(best)
    for step in 4, 2:
        for index in range(len(best)):
            for factor in step, 1 / step:
                trial = best.copy()
                trial[index] *= factor
                if (value := negative_log_likelihood(trial)) < least - _LEAST_IMPROVEMENT:
                    best, least = trial, value
                    break
    return Smoothness(best[:-1], best[-1])


def forecast(
    shapes: Array, losses: Array, smoothness: Smoothness, rng: np.random.RandomState
) -> tuple[Array, Array]:
    """Some rows of `losses`, and what the process expects of each when it is left out."""
    rows = rng.permutation(len(shapes))[:_PROCESS_ROWS]
    points = coordinates(shapes[rows]) * smoothness.fading
    # The constant stands for each candidate's mean, which must be found without the row too.
    process = GaussianProcess(1 + likeness(points, points), smoothness.noise)
    return losses[rows], quantise(process.leave_one_out(losses[rows]), STEPS)


def teach(
    shapes: Array, losses: Array, smoothness: Smoothness, asked: Array, rng: np.random.RandomState
) -> Array:
    """The expected losses on the shapes `asked`, as (shapes, candidates)."""
    points, queries = coordinates(shapes), coordinates(asked)
    expected = _extra_trees(points.astype(np.float32), losses, queries.astype(np.float32), rng)

    rows = rng.permutation(len(shapes))[:_PROCESS_ROWS]
    anchors, mean = points[rows] * smoothness.fading, losses.mean(axis=0)
    weights = GaussianProcess(likeness(anchors, anchors), smoothness.noise).weights(losses[rows] - mean)
    for start in range(0, len(queries), _BATCH):
        batch = slice(start, start + _BATCH)
        expected[batch] += mean + likeness(queries[batch] * smoothness.fading, anchors) @ weights
    return quantise((expected - expected.min(axis=1, keepdims=True)) / 2, STEPS)


def _extra_trees(points: Array, losses: Array, queries: Array, rng: np.random.RandomState) -> Array:
    from sklearn import config_context  # which takes a second, and only training needs
    from sklearn.tree import ExtraTreeRegressor

    # One tree at a time and unchecked: at this size, scikit-learn's forest spends most of its time on checks.
    tree = ExtraTreeRegressor(min_samples_leaf=1 + len(points) // 2000, random_state=rng)
    total = np.zeros((len(queries), losses.shape[1]))
    with config_context(skip_parameter_validation=True):
        for _ in range(_TREES):
            fitted = tree.fit(points, losses, check_input=False).tree_
            total += fitted.value[:, :, 0].take(fitted.apply(queries), axis=0)
    return total / _TREES
