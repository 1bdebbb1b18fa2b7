"""A forest laid out for speed: one walk through plain tuples, from a problem's features to a ready answer."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

from mlgo.gemm.config import Config, Strategy, from_leaf
from mlgo.gemm.problem import FEATURES, MAX_DIMENSION, Problem, features
from mlgo.trees.entry import REACH, Facts
from mlgo.trees.forest import Forest
from mlgo.trees.tree import MAX_BRANCHES_PASSED, Branch, Tree

if TYPE_CHECKING:
    from mlgo.runtime.sources import Choice

T = TypeVar("T")
Node = Any  # (column, threshold, the node if the feature is at most that, the node if not), or an answer

_ALMOST_EQUAL = 0.001  # wider than what `==` takes for equal


class Shortcut:
    """Answers the usual case, and gives None for any other, which is then worked out in full."""

    def __init__(
        self, forest: Forest, facts: Facts | None, choice_of: Callable[[Config], Choice | None]
    ) -> None:
        def choice_at(strategy: Strategy, leaf: tuple[int, ...]) -> Choice | None:
            return choice_of(from_leaf(strategy, leaf))

        configs = {s: _lay_out(tree, cache(partial(choice_at, s))) for s, tree in forest.configs.items()}
        self._root: Node = forest.strategy and _lay_out(forest.strategy, configs.get)
        ranges = [facts.ranges[name] if facts else (1, MAX_DIMENSION) for name in "mnkb"]
        self._limits = [x for low, high in ranges for x in (max(math.ceil(low / REACH), 1), high * REACH)]

    def choose(self, problem: Problem, m: int, n: int, k: int, b: int) -> Choice | None:
        m_low, m_high, n_low, n_high, k_low, k_high, b_low, b_high = self._limits
        if not (m_low <= m <= m_high and n_low <= n <= n_high and k_low <= k <= k_high):
            return None
        if not b_low <= b <= b_high:
            return None
        node, values = self._root, features(problem)
        while type(node) is tuple:
            column, threshold, low, high = node
            node = low if values[column] <= threshold else high
        return node  # type: ignore[no-any-return]


def _lay_out(tree: Tree[T], at_leaf: Callable[[T], Node]) -> Node:
    preorder, waiting = [], [(tree, 0)]
    while waiting:
        node, depth = waiting.pop()
        preorder.append((node, depth))
        if isinstance(node, Branch):
            waiting += (node.no, depth + 1), (node.yes, depth + 1)
    done: list[Node] = []
    for node, depth in reversed(preorder):
        if isinstance(node, Branch):
            done.append(
                _branch(FEATURES.index(node.feature), node.op, node.threshold, done.pop(), done.pop())
            )
        else:
            done.append(at_leaf(node.value) if depth <= MAX_BRANCHES_PASSED else None)
    return done[0]


def _branch(column: int, op: str, threshold: float, yes: Node, no: Node) -> Node:
    """Every comparison as `<=`. A runnable problem has no feature that is NaN."""
    if math.isnan(threshold):
        return no
    if op == "==":
        below = math.nextafter(threshold - _ALMOST_EQUAL, -math.inf)
        return column, below, no, (column, threshold + _ALMOST_EQUAL, None, no)
    if op in ("<", ">="):
        threshold = math.nextafter(threshold, -math.inf)
    return (column, threshold, yes, no) if op in ("<", "<=") else (column, threshold, no, yes)
