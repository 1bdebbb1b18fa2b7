"""The trees of one ip and data type: one chooses a strategy, and each strategy has one for its config."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from mlgo.gemm.candidate import ACL_DEFAULT
from mlgo.gemm.config import Config, Strategy, from_leaf
from mlgo.gemm.features import features
from mlgo.gemm.problem import Problem
from mlgo.heuristics.deferring import Leaves, deferring_leaves
from mlgo.heuristics.tree import Leaf, Tree, answer, leaves
from mlgo.value import Value

STRATEGY_KIND = "gemm-type"
CONFIG_KINDS = {strategy: f"gemm-config-{strategy}" for strategy in Strategy}

_config = lru_cache(maxsize=1024)(from_leaf)


class Forest(Value):
    """Any of the trees may be missing."""

    strategy: Tree[Strategy] | None = None
    configs: Mapping[Strategy, Tree[tuple[int, ...]]] = {}

    @classmethod
    def constant(cls, answers: Leaves) -> "Forest":
        return cls(Leaf(answers.strategy), {s: Leaf(leaf) for s, leaf in answers.configs.items()})

    @property
    def trees(self) -> dict[Strategy | None, Tree[Any]]:
        """Those present, by the strategy whose config each gives. The strategy tree is under None."""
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
