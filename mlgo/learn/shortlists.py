"""Shortlists: for each region of shapes, a few candidates of which one is near the best on every shape.

They are for a reader that can time them. Their tree follows where the winners change, and need not fear a
loss, so it is not the tree that answers with no timing.
"""

import numpy as np

from mlgo.learn.completion import STEPS, complete
from mlgo.learn.dataset import TimeMatrix
from mlgo.learn.distil import portfolio
from mlgo.learn.gaussian_process import Array
from mlgo.learn.grow import Cuts, GrownNode, best_split
from mlgo.trees.tree import Leaf, Tree

_LENGTH = 3  # beside the baseline, which is timed in any case
_FEWEST_PROBLEMS, _MOST_LEAVES = 12, 64
_MOST_REGRET = 0.5  # to a split, it matters that a candidate loses, and not by how much
_VARIANCE_WEIGHT = 2  # more than in a tree of single answers, since the runners-up count too


def fit_shortlists(matrix: TimeMatrix) -> Tree[tuple[int, ...]]:
    """A tree whose leaves hold columns, each being the one that adds most to those before it."""
    regret = complete(matrix.shapes, matrix.times)
    cuts, smallest = Cuts(matrix.shapes), max(_FEWEST_PROBLEMS, len(regret) // _MOST_LEAVES)
    bins, costs = cuts.bins(matrix.shapes), np.minimum(regret, _MOST_REGRET) * STEPS

    def grown(rows: Array) -> Tree[tuple[int, ...]]:
        split = best_split(bins[:, rows], costs[rows], smallest=smallest, variance_weight=_VARIANCE_WEIGHT)
        if not split:
            size = len(matrix.baselines) + _LENGTH
            return Leaf(tuple(portfolio(regret[rows], np.ones(len(rows)), size, matrix.baselines)))
        node = GrownNode(*split)
        return cuts.branch(node, *map(grown, node.divide(bins, rows)))

    return grown(np.arange(len(regret)))
