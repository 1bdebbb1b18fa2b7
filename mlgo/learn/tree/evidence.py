"""No evidence, no change: a pin or a leaf must win by more than the noise could explain."""

import numpy as np
import scipy

from mlgo.heuristics.tree import Leaf, Tree
from mlgo.learn.geometry import Array
from mlgo.learn.tree.surgery import replace_leaves

_FALSE_PINS = 0.1  # the share of pins that may be due to luck
_LEAF_ERRORS = 2.5  # standard errors by which a leaf must beat the default; over 2, as it is the best of many
_LEAST_ERROR = 1e-9  # so that an exact table has every win beyond its noise


def beyond_noise(wins: Array, errors: Array, rivals: Array) -> Array:
    """Which rows' `wins` are real, each being the best of so many `rivals`, by Benjamini and Hochberg's rule.

    Where many rows have real wins, it asks less of each. Where none has, it rarely passes any.
    """
    chance = rivals * scipy.special.ndtr(-wins / np.maximum(errors, _LEAST_ERROR))
    ordered = np.sort(chance)
    passing = ordered[ordered <= _FALSE_PINS * np.arange(1, len(wins) + 1) / len(wins)]
    return chance <= passing.max(initial=-1)  # type: ignore[no-any-return]


def defer_to_default(
    tree: Tree[int], features: Array, regret: Array, errors: Array, default: int
) -> Tree[int]:
    """`tree`, with the default in each leaf whose problems do not show its candidate to be faster."""

    def proven(column: int, rows: Array) -> Tree[int]:
        win = (regret[rows, default] - regret[rows, column]).sum()
        error = np.sqrt((errors[rows][:, [default, column]] ** 2).sum())
        return Leaf(default if win < _LEAF_ERRORS * error else column)

    return replace_leaves(tree, features, proven)
