"""The trees of one ip and data type: one chooses a strategy, and each strategy has one for its config."""

from collections.abc import Mapping
from functools import lru_cache

from mlgo.gemm.config import Config, Strategy, from_leaf
from mlgo.gemm.features import features
from mlgo.gemm.problem import Problem
from mlgo.heuristics.tree import Tree, answer
from mlgo.value import Value

STRATEGY_KIND = "gemm-type"
CONFIG_KINDS = {strategy: f"gemm-config-{strategy}" for strategy in Strategy}

_config = lru_cache(maxsize=1024)(from_leaf)


class Forest(Value):
    """Any of the trees may be missing."""

    strategy: Tree[Strategy] | None = None
    configs: Mapping[Strategy, Tree[tuple[int, ...]]] = {}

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
