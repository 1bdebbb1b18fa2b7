"""What ACL would do with each leaf of a file that it loads."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from mlgo.acl import advice
from mlgo.acl.rules import crash, strategies
from mlgo.gemm.config import Config, Strategy, config_obstacle, from_leaf
from mlgo.gemm.ip import ACL_IPS
from mlgo.text import OWN_CHOICE
from mlgo.trees.forest import Forests, deferring_leaves
from mlgo.trees.tree import COMPARISONS, MAX_BRANCHES_PASSED, Branch, Leaf, Tree, leaves

# The lowest and highest value that each dimension can have at a node.
_Bounds = Mapping[str, tuple[float, float]]
_ANY_SHAPE: _Bounds = dict.fromkeys("mnkb", (1, math.inf))


class Effect(StrEnum):
    DEFERRED = "deferred"
    CLAMPED = "clamped"
    IGNORED = "ignored"
    CRASH = "crash"


@dataclass(frozen=True, slots=True)
class Finding:
    line: int
    effect: Effect
    ip: str
    dtype: str
    leaf: str
    reason: str


def findings(forests: Forests) -> list[Finding]:
    """A finding for each leaf that ACL would not run just as it is written, in the order of the file."""
    found = []
    for (ip, dtype), forest in forests.items():
        deferring = _deferring(dtype) if forest.may_defer(dtype) else ()
        for strategy, tree in forest.trees.items():
            for leaf, depth, bounds in _reach(tree):
                value = leaf.value if strategy is None else from_leaf(strategy, leaf.value)
                if outcome := _effect(value, ip, dtype, depth, bounds, deferring):
                    effect, reason = outcome
                    found.append(Finding(leaf.line, effect, ip, dtype, str(value), reason))
    return sorted(found, key=lambda finding: finding.line)


def count_leaves(forests: Forests) -> int:
    return sum(len(leaves(tree)) for forest in forests.values() for tree in forest.trees.values())


def warnings(forests: Forests) -> list[str]:
    """What concerns a whole tree, or one that is missing."""
    lines = [] if forests else ["the file holds no trees, so it changes nothing"]
    for (ip, dtype), forest in forests.items():
        general = advice.ip_warnings(ip, dtype, defers=forest.may_defer(dtype))
        if ip not in ACL_IPS:
            lines += general
            continue
        if forest.strategy is None:
            lines.append(f"{ip} {dtype}: with no strategy tree, ACL chooses the strategy itself")
        else:
            lines += general
            chosen = {leaf.value for leaf in leaves(forest.strategy)}
            lines += (
                f"{ip} {dtype}: with no {strategy} config tree, ACL uses its own config for that strategy"
                for strategy in strategies(dtype)
                if strategy in chosen and strategy not in forest.configs
            )
        lines += (f"{ip}: {line}" for line in advice.image_warnings(forest, dtype))
    return list(dict.fromkeys(lines))


def _deferring(dtype: str) -> list[Strategy | Config]:
    strategy, configs = deferring_leaves(dtype)
    return [strategy, *(from_leaf(*leaf) for leaf in configs.items())]


def _effect(
    value: Strategy | Config,
    ip: str,
    dtype: str,
    depth: int,
    bounds: _Bounds,
    deferring: Collection[Strategy | Config],
) -> tuple[Effect, str] | None:
    if ip not in ACL_IPS:
        return Effect.IGNORED, f"ACL never looks up {ip!r}"
    if any(low > high for low, high in bounds.values()):
        return Effect.IGNORED, "no shape can reach it"
    if depth > MAX_BRANCHES_PASSED:
        return Effect.IGNORED, f"it lies under {depth} branches, and ACL gives up after {MAX_BRANCHES_PASSED}"
    if value in deferring:
        return Effect.DEFERRED, OWN_CHOICE
    if isinstance(value, Strategy):
        if value in strategies(dtype):
            return None
        return Effect.IGNORED, f"ACL discards it for {dtype}, and chooses the strategy itself"
    if value.strategy not in strategies(dtype):
        return Effect.IGNORED, f"ACL never reads the {value.strategy} config tree for {dtype}"
    if how := crash(value, dtype):
        return Effect.CRASH, how
    if why := config_obstacle(value, dtype):
        reason = f"{why}, so ACL uses its own config"
        if dtype != "qasymm8" and value.strategy is Strategy.RESHAPED_ONLY_RHS:
            reason += ". Where it runs native (a non-constant right operand) it has no fallback, and may stop"
        return Effect.IGNORED, reason
    clamps = _clamps(value, bounds)
    return (Effect.CLAMPED, "; ".join(clamps)) if clamps else None


def _clamps(config: Config, bounds: _Bounds) -> list[str]:
    """The fields that shrink on the smallest shapes that may reach the leaf."""
    fewest = {"M": bounds["m"][0], "N": bounds["n"][0]}
    fields = [("h0", config.h0, "N", config.n0)]
    if config.strategy is Strategy.RESHAPED:
        fields.insert(0, ("v0", config.v0, "M", config.m0))
    else:
        fields.insert(0, ("m0", config.m0, "M", 1))
    clamps = ["v0 = 0 becomes 1"] if config.v0 == 0 else []
    for name, size, side, block in fields:
        if size > max(1, fewest[side] // block):
            clamps.append(f"{name} shrinks where {side} < {size * block}")
    return clamps


def _reach(tree: Tree[Any]) -> Iterator[tuple[Leaf[Any], int, _Bounds]]:
    """Each leaf, with the branches above it and the bounds that they set. Ratios set none."""
    stack = [(tree, 0, _ANY_SHAPE)]
    while stack:
        node, depth, bounds = stack.pop()
        if isinstance(node, Leaf):
            yield node, depth, bounds
        elif node.feature in bounds:
            sides = zip((node.yes, node.no), _split(node, *bounds[node.feature]), strict=True)
            stack += ((child, depth + 1, {**bounds, node.feature: span}) for child, span in sides)
        else:
            stack += (node.yes, depth + 1, bounds), (node.no, depth + 1, bounds)


def _split(branch: Branch[Any], low: float, high: float) -> tuple[tuple[float, float], tuple[float, float]]:
    """The whole numbers from `low` to `high` that go each way."""
    if branch.op == "==":
        value, (least, greatest) = round(branch.threshold), COMPARISONS["=="](branch.threshold)
        if not least <= value <= greatest:
            return (1, 0), (low, high)
        return (max(low, value), min(high, value)), (low + (low == value), high - (high == value))
    last = math.floor(branch.threshold) if branch.op in ("<=", ">") else math.ceil(branch.threshold) - 1
    below, above = (low, min(high, last)), (max(low, last + 1), high)
    return (below, above) if branch.op in ("<", "<=") else (above, below)
