"""The trees of one ip and data type: one chooses a strategy, and each strategy has one for its config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from mlgo.gemm.config import ACL_DEFAULT, Config, Strategy, from_leaf
from mlgo.gemm.features import features
from mlgo.gemm.problem import Problem
from mlgo.trees.tree import Leaf, Tree, answer, leaves

STRATEGY_KIND = "gemm-type"
CONFIG_KINDS = {strategy: f"gemm-config-{strategy}" for strategy in Strategy}

_config = lru_cache(maxsize=1024)(from_leaf)


class Leaves(NamedTuple):
    """The answers of all the trees of a forest, for one problem."""

    strategy: Strategy
    configs: Mapping[Strategy, tuple[int, ...]]


# How a file says `acl-default`: with a strategy that ACL discards, over configs that fail its validation.
# ACL then chooses both itself, MMUL kernels included. The float reshaped-only-rhs leaf must be 1, 1, 1: ACL's
# native kernel reads that leaf with no fallback, and this is what it gets with no file.
_FLOAT = Leaves(
    Strategy.NATIVE,
    {Strategy.RESHAPED_ONLY_RHS: (1, 1, 1, 1, 0, 0, 0), Strategy.RESHAPED: (9, 4, 4, 1, 1, 0, 0, 1, 0)},
)
_QUANTIZED = Leaves(
    Strategy.RESHAPED, {Strategy.NATIVE: (9, 4, 4), Strategy.RESHAPED_ONLY_RHS: (9, 4, 4, 1, 0, 1, 0)}
)


def deferring_leaves(dtype: str) -> Leaves:
    return _QUANTIZED if dtype == "qasymm8" else _FLOAT


def leaves_for(config: Config | None, dtype: str) -> Leaves:
    """The leaves for a config, or for ACL's own choice if None. The other strategies' leaves defer to ACL."""
    deferring = deferring_leaves(dtype)
    if config is None:
        return deferring
    return Leaves(config.strategy, {**deferring.configs, config.strategy: config.leaf})


@dataclass(frozen=True)
class Forest:
    """The trees of a .mlgo file for one ip and data type. Any of them may be missing."""

    strategy: Tree[Strategy] | None = None
    configs: Mapping[Strategy, Tree[tuple[int, ...]]] = field(default_factory=dict)

    @classmethod
    def constant(cls, answers: Leaves) -> "Forest":
        return cls(Leaf(answers.strategy), {s: Leaf(leaf) for s, leaf in answers.configs.items()})

    @property
    def trees(self) -> dict[Strategy | None, Tree[Any]]:
        """The trees present, by the strategy whose config each gives. The strategy tree's is None."""
        trees: dict[Strategy | None, Tree[Any]] = {None: self.strategy} if self.strategy else {}
        trees.update(self.configs.items())
        return trees

    def choose(self, problem: Problem) -> str | None:
        """The label of `config`, or `acl-default` where the trees leave the choice to ACL."""
        if self.defers(problem):
            return ACL_DEFAULT
        return str(config) if (config := self.config(problem)) else None

    def defers(self, problem: Problem) -> bool:
        values, wanted = features(problem), deferring_leaves(problem.dtype)
        if self.strategy is None or answer(self.strategy, values) != wanted.strategy:
            return False
        return all(
            strategy in self.configs and answer(self.configs[strategy], values) == leaf
            for strategy, leaf in wanted.configs.items()
        )

    def may_defer(self, dtype: str) -> bool:
        """Whether every config tree has the leaf that leaves the choice to ACL."""
        return all(
            strategy in self.configs and Leaf(leaf) in leaves(self.configs[strategy])
            for strategy, leaf in deferring_leaves(dtype).configs.items()
        )

    def config(self, problem: Problem) -> Config | None:
        """The chosen strategy with its leaf, unvalidated; None if a tree is missing or too deep."""
        values = features(problem)
        strategy = None if self.strategy is None else answer(self.strategy, values)
        if strategy is None or strategy not in self.configs:
            return None
        leaf = answer(self.configs[strategy], values)
        return None if leaf is None else _config(strategy, leaf)


Forests = Mapping[tuple[str, str], Forest]
"""All that a DotMLGO file says, by (ip, dtype)."""
