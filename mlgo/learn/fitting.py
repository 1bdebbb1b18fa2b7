"""Fits one tree to a matrix of times."""

import numpy as np

from mlgo.gemm.features import FEATURES, features
from mlgo.gemm.problem import Problem
from mlgo.heuristics.tree import Branch, Leaf, Tree
from mlgo.learn.growth import Array, Cuts, Node, grow


def estimate_regret(shapes: Array, times: Array, labels: list[str]) -> Array:
    logs = np.log(times)
    regret = logs - np.where(np.isfinite(logs), logs, 99).min(axis=1, keepdims=True)
    return np.where(np.isnan(regret), 1, regret)


def fit_tree(shapes: Array, regret: Array, weights: Array, max_leaves: int | None, seed: int) -> Tree[int]:
    x = np.array([features(Problem(m, n, k, b=b)) for m, n, k, b in shapes])
    cuts = Cuts(x)
    costs = np.rint(np.minimum(regret, 1000).T * 1000 * weights)

    def build(node: Node) -> Tree[int]:
        if not node.sides:
            return Leaf(node.candidate)
        threshold = float(cuts.thresholds[node.column][node.cut])
        return Branch(FEATURES[node.column], "<=", threshold, *map(build, node.sides))

    return build(grow(cuts.bins(x), costs, np.arange(len(x)), min(4, (max_leaves or 16).bit_length() - 1)))
