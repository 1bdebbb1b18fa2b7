"""How a file says `acl-default`: with a strategy that ACL discards, over configs that fail its validation.

ACL then chooses both itself, MMUL kernels included. The float reshaped-only-rhs leaf must be 1, 1, 1: ACL's
native kernel reads that leaf with no fallback, and this is what it gets with no file.
"""

from collections.abc import Mapping
from typing import NamedTuple

from mlgo.gemm.config import Config, Strategy


class Leaves(NamedTuple):
    """The answers of all the trees of a forest, for one problem."""

    strategy: Strategy
    configs: Mapping[Strategy, tuple[int, ...]]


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
    """None is ACL's own choice. Where ACL overrules a config's strategy, it gets its own config too."""
    deferring = deferring_leaves(dtype)
    if config is None:
        return deferring
    return Leaves(config.strategy, {**deferring.configs, config.strategy: config.leaf})
