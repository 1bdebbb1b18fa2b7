"""DotMLGO's two levels: a strategy tree, then a config tree for each strategy.

ACL may overrule the strategy and still take the file's config for the one that it runs. So wherever the
tree over all candidates chooses another strategy, a config tree holds a tree trained within its own.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from mlgo.gemm.config import Config, Strategy, from_label
from mlgo.gemm.features import features
from mlgo.gemm.keys import GEMM
from mlgo.gemm.problem import DTYPES, Problem
from mlgo.learn.dataset import Dataset
from mlgo.learn.fitting import fit_tree, too_few_leaves
from mlgo.learn.grow import goes_yes, reached, relabel, with_sides
from mlgo.learn.pins import with_pins
from mlgo.learn.policy import Policy
from mlgo.learn.shapes import Shapes
from mlgo.trees.forest import Forest, Leaves, deferring_leaves, leaves_for
from mlgo.trees.tree import Leaf, Tree, answer, leaves

T = TypeVar("T")

# Where ACL must run floats natively, it takes m0, n0 and k0 from the reshaped-only-rhs tree, or else 1, 1, 1.
_UNTIMED_RHS = Config(Strategy.RESHAPED_ONLY_RHS, 4, 4, 4, h0=4, interleave_rhs=True, transpose_rhs=True)


def guardable(data: Dataset) -> list[int]:
    """The columns that a .mlgo file cannot name. It cannot hold a guard either, so no other gets one."""
    if data.matrix.defers:
        return []
    config_of = _configs(data)
    return [column for column in range(len(data.candidates)) if column not in config_of]


def strategies(data: Dataset) -> list[Strategy]:
    """The strategies that need a tree of their own. Where the file can defer, ACL's own config serves."""
    if data.matrix.defers:
        return []
    present = {config.strategy for config in _configs(data).values()}
    return [strategy for strategy in Strategy if strategy in present]


def fit_within(data: Dataset, strategy: Strategy, max_leaves: int | None, seed: int) -> Tree[Config]:
    own = {column: config for column, config in _configs(data).items() if config.strategy is strategy}
    if not (trusted := [column for column in own if column not in data.matrix.pins_only]):
        # The shapes that were never timed still need an answer.
        return Leaf(replace(next(iter(own.values())), export_cl_image=False))
    tree = fit_tree(replace(data.matrix.only(trusted), baseline_times=None), max_leaves, seed)
    return relabel(tree, lambda place: own[trusted[place]])


def project(
    data: Dataset,
    joint: Policy,
    fallback_trees: Mapping[Strategy, Tree[Config]],
    max_leaves: int | None,
    seed: int,
) -> Forest | None:
    """The forest that makes the same choices as `joint`; None if DotMLGO cannot hold one of them."""
    if not _suits_dotmlgo(data):
        return None
    first = relabel(joint.tree, lambda ranking: ranking[0])
    if data.matrix.defers:
        labelled = {data.problems[row]: data.candidates[column] for row, column in joint.pins.items()}
        return deferring_forest(
            relabel(first, lambda column: str(data.candidates[column])), labelled, data.dtype
        )
    config_of = _configs(data)
    if not config_of.keys() >= {*(leaf.value for leaf in leaves(first)), *joint.pins.values()}:
        return None
    tree = relabel(first, config_of.__getitem__)
    pins = {data.problems[row]: config_of[column] for row, column in joint.pins.items()}
    trees = {}
    for strategy, fallback_tree in fallback_trees.items():
        own_pins = {problem: config for problem, config in pins.items() if config.strategy is strategy}
        while True:
            grafted = _graft(tree, strategy, fallback_tree, data.matrix.shapes)
            pinned = with_pins(grafted, _pins_for_failures(data, grafted, strategy) | own_pins)
            if max_leaves is None or len(leaves(pinned)) <= max_leaves:
                break
            if isinstance(fallback_tree, Leaf):
                raise too_few_leaves(max_leaves)
            fallback_tree = fit_within(data, strategy, len(leaves(fallback_tree)) // 2, seed)
        trees[strategy] = relabel(pinned, lambda config: config.leaf)
    if data.reader == "acl" and data.dtype != "qasymm8":
        trees.setdefault(_UNTIMED_RHS.strategy, Leaf(_UNTIMED_RHS.leaf))
    chooser = relabel(tree, lambda config: config.strategy)
    return Forest(with_pins(chooser, {problem: config.strategy for problem, config in pins.items()}), trees)


def deferring_forest(tree: Tree[str], pins: Mapping[Problem, str], dtype: str) -> Forest:
    """The forest of a tree and pins whose labels are all `acl-default` or configs that ACL obeys."""

    def projected(part: Callable[[Leaves], T]) -> Tree[T]:
        def value(label: str) -> T:
            return part(leaves_for(from_label(label), dtype))

        return with_pins(relabel(tree, value), {problem: value(label) for problem, label in pins.items()})

    return Forest(
        projected(lambda found: found.strategy),
        {s: projected(lambda found: found.configs[s]) for s in deferring_leaves(dtype).configs},  # noqa: B023
    )


def _suits_dotmlgo(data: Dataset) -> bool:
    """Whether a .mlgo file could speak of these problems. It could not keep to a bench's rules."""
    return data.dtype in DTYPES and data.matrix.shapes.keys == GEMM and not any(data.matrix.rules)


def _configs(data: Dataset) -> dict[int, Config]:
    """Each column's config. An opaque label has none."""
    if not _suits_dotmlgo(data):
        return {}
    return {column: candidate.config for column, candidate in enumerate(data.candidates) if candidate.config}


def _graft(
    tree: Tree[Config], strategy: Strategy, fallback_tree: Tree[Config], shapes: Shapes
) -> Tree[Config]:
    """Put `fallback_tree` wherever `tree` chooses another strategy than `strategy`."""
    if all(leaf.value.strategy is not strategy for leaf in leaves(tree)):
        # Where no problem leads, any one config will do.
        return reached(fallback_tree, shapes) if len(shapes) else leaves(fallback_tree)[-1]
    if isinstance(tree, Leaf):
        return tree
    yes = goes_yes(tree, shapes)
    return with_sides(
        tree,
        _graft(tree.yes, strategy, fallback_tree, shapes[yes]),
        _graft(tree.no, strategy, fallback_tree, shapes[~yes]),
    )


def _pins_for_failures(data: Dataset, tree: Tree[Config], strategy: Strategy) -> dict[Problem, Config]:
    """Pins for the problems on which the config that `tree` gives has failed."""
    columns = {config: column for column, config in _configs(data).items() if config.strategy is strategy}
    pins = {}
    for row in np.flatnonzero(np.isinf(data.matrix.times).any(axis=1)):
        problem, times = data.problems[row], data.matrix.times[row]
        given = answer(tree, features(problem))
        alive = [config for config, column in columns.items() if times[column] != math.inf]
        if alive and given not in alive:
            pins[problem] = alive[np.nan_to_num(times[[columns[c] for c in alive]], nan=math.inf).argmin()]
    return pins
