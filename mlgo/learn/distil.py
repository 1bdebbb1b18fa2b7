"""Fits one small tree to a matrix of regrets, by way of a teacher. docs/training.md has the idea.

The teacher predicts each candidate's loss on any shape, better than a small tree learns it unaided. It is the
mean of a Gaussian process, which follows trends, and extra-trees, which follow cliffs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mlgo.learn.completion import STEPS
from mlgo.learn.gaussian_process import (
    Array,
    GaussianProcess,
    laplacian_kernel,
    quantise,
)
from mlgo.learn.grow import Cuts, GrownNode, Prunings, grow, prune, regions
from mlgo.learn.shapes import Shapes
from mlgo.trees.scores import FAILURE_REGRET
from mlgo.trees.tree import Leaf, Tree

# The teacher.
_KNEE = 0.3  # regret above this is compressed, so that one cliff does not tilt a whole region
_EXTRA_TREES = 30
_TUNING_ROWS, _PROCESS_ROWS = 200, 1000  # the process costs the cube of its rows
_BATCH = 1000
_FIRST_NOISE = 1 / 16
_LEAST_IMPROVEMENT = 0.1  # of the likelihood; a smaller one could be another machine's rounding

# Which candidates a tree may choose. Each costs the application a compile, and the tree a chance to err.
_CANDIDATE_PRICE = 0.0002  # the mean regret that one more candidate must save
_MOST_CANDIDATES = 20  # in one tree
_BEYOND_NOISE = 0.15  # in regret; a candidate that wins by this much anywhere need not be predictable

# The size of the tree, and its leaves.
_MOST_LEAVES = 80  # pruning weighs the cheapest subtree of each size up to this
_PROBLEMS_PER_LEAF = 2  # at least; a leaf for one problem is a pin that reaches too far
_INNER_FOLDS = 3  # of the cross-validation that chooses the size, together with the teacher
_SAMPLES, _INNER_SAMPLES = 8000, 2000  # shapes that the teacher labels: for the tree, and for a fold
_UNIT = 16  # the median weight, once weights are whole numbers
_MEASURED_SHARE = 0.15  # the share of a problem's weight that stays on its own timings
_LEAF_PRICE = 0.00006  # the mean regret that one more leaf must save
_NOISE_ERRORS = 2  # standard errors that noise could add to a tree's win over one leaf
_LEAF_WIN = 0.008  # in a small table it must save more: this much on one problem, or half the noise
_WORST_CASE = 0.02  # the weight of a leaf's worst regret beside its mean


@dataclass(frozen=True, slots=True)
class Hyperparameters:
    """The settings of the teacher's Gaussian process."""

    inverse_length_scales: Array
    noise: float


@dataclass(frozen=True, slots=True)
class _TrainingSet:
    """The measured problems, then synthetic ones like them, with a tree grown on them all."""

    cuts: Cuts
    bins: Array
    costs: Array  # (samples, candidates): regret × weight × STEPS
    weights: Array
    prunings: Prunings


def distil(
    shapes: Shapes,
    regret: Array,
    penalty: Array,
    weights: Array,
    noise: float,
    max_leaves: int | None,
    seed: int,
) -> Tree[int]:
    """A tree whose leaves are columns of `regret`, which is finite. `noise` is the error of a cell.

    `penalty` is what each cell costs beyond its time.
    """
    weights = np.maximum(np.rint(_UNIT * weights / max(np.median(weights), weights.max() / 1e6)), 1)
    costs, rng = regret + penalty, np.random.RandomState(seed)
    columns = portfolio(costs, weights)
    most = min(max_leaves or _MOST_LEAVES, _MOST_LEAVES, len(shapes) // _PROBLEMS_PER_LEAF + 1)
    if len(columns) > 1 and most > 1:
        losses = _targets(regret[:, columns], penalty[:, columns])
        hyperparameters = fit_hyperparameters(shapes, losses, rng)
        proven = _predictable(*_leave_one_out(shapes, losses, hyperparameters, rng))
        columns = [columns[kept] for kept in _with_clear_winners(proven, costs[:, columns], weights)]
    risk = _WORST_CASE * np.minimum(costs.max(axis=0), 1)
    one_leaf = Leaf(int(np.argmin(weights @ costs / weights.sum() + risk)))
    if len(columns) == 1 or most == 1:
        return one_leaf
    costs, losses = costs[:, columns], _targets(regret[:, columns], penalty[:, columns])

    # By the tree's size: its wins over the best one leaf, on held-out problems. Each stands for the unseen
    # shapes around it, so here none counts for more by running often.
    wins, squared_wins = np.zeros((2, most))
    over_one_leaf = costs[:, [costs.mean(axis=0).argmin()]] - costs
    for rest, held in folds(len(shapes), _INNER_FOLDS, rng):
        training = _training_set(
            shapes[rest], costs[rest], losses[rest], weights[rest], hyperparameters, _INNER_SAMPLES, rng
        )
        bins = training.cuts.bins(shapes[held])
        for total, values in (wins, over_one_leaf), (squared_wins, over_one_leaf**2):
            by_size = training.prunings.held_out(bins, values[held], np.arange(len(held)))
            total += by_size.take(np.arange(most), mode="clip")
    training = _training_set(shapes, costs, losses, weights, hyperparameters, _SAMPLES, rng)
    taught = training.prunings.cost[:most] / training.weights.sum() / STEPS
    # Held-out cost is unbiased but noisy, and the teacher's is smooth but hopeful: the size minimises both.
    price = max(_LEAF_PRICE, max(_LEAF_WIN, noise / 2) / len(shapes))
    held_out = -wins[: len(taught)] / len(shapes)
    index = int(np.argmin((held_out + taught) / 2 + price * np.arange(len(taught))))
    # It must win by more than noise, or the luck of a few problems, could.
    margin = max(_NOISE_ERRORS * noise * np.sqrt(2 * len(shapes)), np.sqrt(squared_wins[index]))
    if round(wins[index] - margin, 9) <= 0:
        return one_leaf
    skeleton = training.prunings.subtree(index)
    return _labelled_tree(
        skeleton, training.cuts, (columns[c] for c in _leaf_candidates(skeleton, training, costs))
    )


def folds(size: int, count: int, rng: np.random.RandomState) -> Iterator[tuple[Array, Array]]:
    """The rows to train on and those held out, for each fold."""
    if size > 1:
        for held in np.array_split(rng.permutation(size), min(count, size)):
            yield np.setdiff1d(np.arange(size), held), np.sort(held)


def portfolio(
    regret: Array, weights: Array, size: int = _MOST_CANDIDATES, given: Sequence[int] = ()
) -> list[int]:
    """The columns that a perfect chooser would need, found greedily, after those `given` or the best one."""
    chosen = list(given) or [int((weights @ regret).argmin())]
    while len(chosen) < size:
        saved = weights @ np.maximum(regret[:, chosen].min(axis=1, keepdims=True) - regret, 0)
        if saved.max() < weights.sum() * _CANDIDATE_PRICE / 2:
            break
        chosen.append(int(saved.argmax()))
    return chosen


def _predictable(losses: Array, expected: Array) -> list[int]:
    """The first column, and those that help when each row goes by what is `expected` without it.

    Among candidates that differ only by noise, hindsight always finds a use for one more; this does not.
    """
    rows, chosen = np.arange(len(losses)), [0]
    while True:
        picks = np.take(chosen, expected[:, chosen].argmin(axis=1))
        saved = (expected < expected[rows, picks, None]) * (losses[rows, picks, None] - losses)
        surplus = saved.sum(axis=0) - np.sqrt((saved**2).sum(axis=0))  # less one standard error
        if surplus.max() <= 0:
            return chosen
        chosen.append(int(surplus.argmax()))


def _with_clear_winners(chosen: list[int], regret: Array, weights: Array) -> list[int]:
    """The columns `chosen`, and any that beat them by more than noise could, if only on a problem or two."""
    chosen = list(chosen)
    while True:
        reached = regret[:, chosen].min(axis=1, keepdims=True)
        # A failure that follows no pattern is a matter for a pin.
        saved = weights @ (
            (reached < FAILURE_REGRET) * (reached - regret > _BEYOND_NOISE) * (reached - regret)
        )
        if saved.max() < weights.sum() * _CANDIDATE_PRICE:
            return chosen
        chosen.append(int(saved.argmax()))


def _targets(regret: Array, penalty: Array) -> Array:
    """What the teacher learns: only the differences within a row bear on a choice."""
    losses: Array = quantise(_KNEE * np.log1p(regret / _KNEE), STEPS) + penalty
    return losses - quantise(losses.mean(axis=1, keepdims=True), STEPS)


def fit_hyperparameters(shapes: Shapes, losses: Array, rng: np.random.RandomState) -> Hyperparameters:
    """Find which dimensions matter on this device, by a coordinate search on the marginal likelihood."""
    rows = rng.permutation(len(shapes))[:_TUNING_ROWS]
    points, centred = shapes.coordinates[rows], losses[rows] - losses[rows].mean(axis=0)

    def negative_log_likelihood(settings: Array) -> float:
        scaled = points * settings[:-1]
        return GaussianProcess(laplacian_kernel(scaled, scaled), noise=settings[-1]).negative_log_likelihood(
            centred
        )

    best = np.append(shapes.inverse_length_scales, _FIRST_NOISE)
    least = negative_log_likelihood(best)
    for step in 4, 2:
        for index in range(len(best)):
            for factor in step, 1 / step:
                trial = best.copy()
                trial[index] *= factor
                if (value := negative_log_likelihood(trial)) < least - _LEAST_IMPROVEMENT:
                    best, least = trial, value
                    break
    return Hyperparameters(best[:-1], best[-1])


def _leave_one_out(
    shapes: Shapes, losses: Array, hyperparameters: Hyperparameters, rng: np.random.RandomState
) -> tuple[Array, Array]:
    """Some rows of `losses`, and what the process expects of each when it is left out."""
    rows = rng.permutation(len(shapes))[:_PROCESS_ROWS]
    points = shapes.coordinates[rows] * hyperparameters.inverse_length_scales
    # The constant stands for each candidate's mean, which must be found without the row too.
    process = GaussianProcess(1 + laplacian_kernel(points, points), hyperparameters.noise)
    return losses[rows], quantise(process.leave_one_out(losses[rows]), STEPS)


def teacher_losses(
    shapes: Shapes,
    losses: Array,
    hyperparameters: Hyperparameters,
    asked: Shapes,
    rng: np.random.RandomState,
) -> Array:
    """The expected losses on the shapes `asked`, as (shapes, candidates)."""
    points, queries = shapes.coordinates, asked.coordinates
    expected = _extra_trees(points.astype(np.float32), losses, queries.astype(np.float32), rng)

    rows = rng.permutation(len(shapes))[:_PROCESS_ROWS]
    anchors, mean = points[rows] * hyperparameters.inverse_length_scales, losses.mean(axis=0)
    weights = GaussianProcess(laplacian_kernel(anchors, anchors), hyperparameters.noise).weights(
        losses[rows] - mean
    )
    for start in range(0, len(queries), _BATCH):
        batch = slice(start, start + _BATCH)
        expected[batch] += (
            mean + laplacian_kernel(queries[batch] * hyperparameters.inverse_length_scales, anchors) @ weights
        )
    return quantise((expected - expected.min(axis=1, keepdims=True)) / 2, STEPS)


def _extra_trees(points: Array, losses: Array, queries: Array, rng: np.random.RandomState) -> Array:
    from sklearn import config_context  # which takes a second, and only training needs
    from sklearn.tree import ExtraTreeRegressor

    # One tree at a time and unchecked: at this size, scikit-learn's forest spends most of its time on checks.
    tree = ExtraTreeRegressor(min_samples_leaf=1 + len(points) // 2000, random_state=rng)
    total = np.zeros((len(queries), losses.shape[1]))
    with config_context(skip_parameter_validation=True):
        for _ in range(_EXTRA_TREES):
            fitted = tree.fit(points, losses, check_input=False).tree_
            total += fitted.value[:, :, 0].take(fitted.apply(queries), axis=0)
    return total / _EXTRA_TREES


def _training_set(
    shapes: Shapes,
    regret: Array,
    losses: Array,
    weights: Array,
    hyperparameters: Hyperparameters,
    samples: int,
    rng: np.random.RandomState,
) -> _TrainingSet:
    copies = min(1 + samples // len(shapes), 100)
    synthetic = shapes.synthetic(copies, rng)
    taught = teacher_losses(shapes, losses, hyperparameters, synthetic, rng)
    # A problem that runs often says no more about its neighbours than any other does.
    lent = np.floor(np.minimum(weights, _UNIT) * (1 - _MEASURED_SHARE))
    shares = np.concatenate([(weights - lent) * copies, np.tile(lent, copies)])
    costs = np.concatenate([regret, taught]) * shares[:, None] * STEPS
    cuts = Cuts(shapes)
    bins = np.hstack([cuts.bins(shapes), cuts.bins(synthetic)])
    tree = grow(bins, costs, _MOST_LEAVES)
    return _TrainingSet(cuts, bins, costs, shares, prune(tree, bins, costs, np.arange(len(shares))))


def _leaf_candidates(skeleton: GrownNode, training: _TrainingSet, regret: Array) -> list[int]:
    """Each leaf's candidate. Near-ties go to the better worst case, and to candidates in use elsewhere."""
    rows = []
    for samples in regions(skeleton, training.bins, np.arange(len(training.weights))):
        worst = regret[samples[samples < len(regret)]].max(axis=0, initial=0)
        risk = _WORST_CASE * np.minimum(worst, 1) * training.weights[samples].sum() * STEPS
        rows.append(training.costs[samples].sum(axis=0) + np.rint(risk))
    costs = np.array(rows)
    kept = np.unique(costs.argmin(axis=1))
    while len(kept) > 1:
        without = [costs[:, kept[kept != c]].min(axis=1).sum() for c in kept]
        if (
            min(without) - costs[:, kept].min(axis=1).sum()
            > _CANDIDATE_PRICE * training.weights.sum() * STEPS
        ):
            break
        kept = np.delete(kept, np.argmin(without))
    return kept[costs[:, kept].argmin(axis=1)].tolist()  # type: ignore[no-any-return]


def _labelled_tree(node: GrownNode, cuts: Cuts, candidates: Iterator[int]) -> Tree[int]:
    if not node.sides:
        return Leaf(next(candidates))
    return cuts.branch(node, *(_labelled_tree(side, cuts, candidates) for side in node.sides))
