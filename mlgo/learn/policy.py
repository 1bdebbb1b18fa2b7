"""The whole learner, on arrays: a tree whose leaves rank candidates, their guards, and the pins."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from mlgo.errors import MlgoError
from mlgo.learn.completion import complete, measured_or_slowest
from mlgo.learn.dataset import TimeMatrix
from mlgo.learn.distil import distil
from mlgo.learn.fitting import fit_tree, proven_pins, too_few_leaves
from mlgo.learn.gaussian_process import Array, feature_matrix
from mlgo.learn.grow import choices, reached, relabel, replace_leaves
from mlgo.learn.guards import Columns, guard_holds, learn_guards, with_borrowed, with_guarded, with_next_best
from mlgo.learn.pins import choose_pins, room_for_pins
from mlgo.trees.entry import Guard, first_admitted
from mlgo.trees.forest import Forest
from mlgo.trees.scores import FAILURE_REGRET
from mlgo.trees.tree import Leaf, Tree, answer, leaves, nodes


@dataclass(frozen=True, slots=True)
class Policy:
    """What an entry of a model holds, with columns for candidates and rows for problems."""

    tree: Tree[Columns]
    guards: dict[int, Guard]
    columns: Columns  # all of them: those that run most widely first, and of those the fastest
    pins: dict[int, int] = field(default_factory=dict)

    def choices(self, shapes: Array) -> Array:
        """The column chosen for each shape, pins aside."""
        rankings = (answer(self.tree, features) or () for features in feature_matrix(shapes).tolist())
        pairs = zip(rankings, shapes.tolist(), strict=True)
        return np.array([first_admitted(r, self.guards, shape, self.columns[0]) for r, shape in pairs], int)


def fit(
    matrix: TimeMatrix,
    max_leaves: int | None,
    seed: int,
    *,
    guardable: Collection[int] = (),
    winners: Mapping[int, int] = {},
) -> Policy:
    """Fit a policy in which no choice has failed on its own row, unless every candidate has.

    `winners` are the columns that heats have chosen, by row.
    """
    policy = fit_unpinned(matrix, max_leaves, seed, guardable)
    chosen = policy.choices(matrix.shapes)
    pins = choose_pins(matrix, chosen, winners)
    if matrix.defers:
        pins = proven_pins(matrix, chosen, pins, winners)
    if max_leaves is not None:
        room = room_for_pins(max_leaves - len(leaves(policy.tree)))
        if matrix.avoidable[np.arange(len(chosen)), chosen].sum() > room:
            raise too_few_leaves(max_leaves)
        pins = dict(list(pins.items())[:room])
    return replace(policy, pins=pins)


def fit_unpinned(matrix: TimeMatrix, max_leaves: int | None, seed: int, guardable: Collection[int]) -> Policy:
    """Fit a policy with no pins. Only `guardable` columns get guards: others' failures count against them."""
    if matrix.pins_only:
        return _from_the_other_columns(matrix, max_leaves, seed, guardable)
    ran, failed = np.isfinite(matrix.times), matrix.avoidable
    guards = learn_guards(matrix.shapes, ran, failed, guardable)
    skipped = np.zeros_like(failed)
    for column, guard in guards.items():
        skipped[:, column] = ~guard_holds(guard, matrix.shapes) | (guard.erratic & failed[:, column])
    misses = (skipped | failed | ~ran.any(axis=0)).sum(axis=0)
    regret = measured_or_slowest(matrix.times)
    columns = np.lexsort((matrix.weights @ regret, misses)).tolist()
    widest = [column for column in columns if misses[column] == misses.min()]

    # A first tree chooses among the candidates that need no guard, or failing those, that run most widely.
    unguarded = [column for column in columns if column not in guards]
    basic = sorted(unguarded if ran[:, unguarded].any() or not guards else widest)
    guards |= {column: replace(guards[column], erratic=False) for column in basic if column in guards}
    base = relabel(fit_tree(matrix.only(basic), max_leaves, seed), basic.__getitem__)
    tree: Tree[Columns] = relabel(base, lambda column: (column,))
    if guards:
        tree = _with_guarded(matrix, base, guards, skipped, max_leaves, seed)
    tree = replace_leaves(
        tree,
        feature_matrix(matrix.shapes),
        lambda ranking, rows: Leaf(with_next_best(ranking, widest, regret[rows])),
    )
    ranked = {column for leaf in leaves(tree) for column in leaf.value}
    return Policy(
        tree, {column: guard for column, guard in guards.items() if column in ranked}, tuple(columns)
    )


def within_limit(
    joint: Policy, matrix: TimeMatrix, max_nodes: int, project: Callable[[Policy], Forest | None]
) -> tuple[Policy, Forest | None, list[str]]:
    """Keep every tree within the size that ACL loads. Only pins can make one outgrow it.

    Returns `joint` with as many of its most urgent pins as fit, its forest, and a warning if some did not.
    """
    chosen, avoidable = joint.choices(matrix.shapes), matrix.avoidable
    needed = [row for row in joint.pins if avoidable[row, chosen[row]]]
    spare = [row for row in joint.pins if not avoidable[row, chosen[row]]]
    kept = joint
    while (forest := project(kept)) and (size := _largest(forest)) > max_nodes:
        if not spare:
            raise MlgoError(
                f"ACL loads at most {max_nodes:,} nodes a tree, and with so few a tree would choose a "
                "candidate where it failed: train on fewer problems, or without the candidates that fail"
            )
        spare = spare[: max(int(len(kept.pins) * max_nodes / size) - len(needed), 0)]
        kept = replace(joint, pins={row: joint.pins[row] for row in needed + spare})
    warning = (
        f"ACL loads at most {max_nodes:,} nodes a tree, so only the {len(kept.pins):,} most useful of "
        f"{len(joint.pins):,} pins were kept. The other problems get the tree's answer"
    )
    return kept, forest, [] if kept is joint else [warning]


def _from_the_other_columns(
    matrix: TimeMatrix, max_leaves: int | None, seed: int, guardable: Collection[int]
) -> Policy:
    """A policy whose leaves rank none of the columns that are for pins alone."""
    others = [column for column in range(matrix.times.shape[1]) if column not in matrix.pins_only]
    places = [place for place, column in enumerate(others) if column in guardable]
    policy = fit_unpinned(matrix.only(others), max_leaves, seed, places)
    return Policy(
        relabel(policy.tree, lambda ranking: tuple(others[place] for place in ranking)),
        {others[place]: guard for place, guard in policy.guards.items()},
        (*(others[place] for place in policy.columns), *sorted(matrix.pins_only)),
    )


def _with_guarded(
    matrix: TimeMatrix,
    base: Tree[int],
    guards: dict[int, Guard],
    skipped: Array,
    max_leaves: int | None,
    seed: int,
) -> Tree[Columns]:
    """Fit a second tree to where guarded candidates beat `base`. Each leaf holds its part of `base`."""
    features, every_row = feature_matrix(matrix.shapes), np.arange(len(matrix.shapes))
    regret = complete(matrix.shapes, np.where(skipped, np.nan, matrix.times))
    costs = np.where(skipped, np.nan, regret)
    otherwise = np.nan_to_num(costs[every_row, choices(base, matrix.shapes)], nan=FAILURE_REGRET)
    steady = tuple(column for column, guard in guards.items() if not guard.erratic)
    erratic = tuple(column for column, guard in guards.items() if guard.erratic)
    overall = {offered: with_guarded((), offered, costs, otherwise) for offered in (steady, erratic)}

    def subtree(_: int, rows: Array) -> Tree[Columns]:
        first: Columns = ()
        for offered in steady, erratic:  # the steady ones must not count on any that may be withheld
            first = with_guarded(first, offered, costs[rows], otherwise[rows])
            first = with_borrowed(first, overall[offered], costs, otherwise, rows)
        return relabel(reached(base, features[rows]), lambda last: tuple(dict.fromkeys((*first, last))))

    # So that the tree follows speed and not the guards, a skipped cell keeps its estimate, and a row that
    # skips them all is left out.
    contested = matrix.rows(kept := np.flatnonzero(~skipped[:, list(guards)].all(axis=1)))
    rivals = np.column_stack([otherwise, regret[:, list(guards)]])[kept]
    rivals -= rivals.min(axis=1, keepdims=True)
    most = max_leaves
    while True:
        second = distil(contested.shapes, rivals, contested.weights, contested.noise, most, seed)
        tree = replace_leaves(second, features, subtree)
        if max_leaves is None or len(leaves(tree)) <= max_leaves:
            return tree
        most = len(leaves(second)) // 2


def _largest(forest: Forest) -> int:
    return max(len(list(nodes(tree))) for tree in forest.trees.values())
