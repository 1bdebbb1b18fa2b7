"""The whole learner, on arrays: a tree whose leaves rank candidates, their guards, and the pins."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from mlgo.errors import MlgoError
from mlgo.gemm.expression import ALWAYS, NEVER
from mlgo.learn.baseline import kept_to_wins, loss_penalty
from mlgo.learn.completion import complete, measured_or_slowest
from mlgo.learn.dataset import TimeMatrix
from mlgo.learn.distil import distil, folds, portfolio
from mlgo.learn.fitting import fit_tree, too_few_leaves
from mlgo.learn.formula import fit_formula
from mlgo.learn.gaussian_process import Array
from mlgo.learn.grow import choices, leaf_rows, reached, relabel, replace_leaves
from mlgo.learn.guards import (
    Columns,
    baseline_ranking,
    learn_guard,
    with_borrowed,
    with_guarded,
    with_next_best,
)
from mlgo.learn.pins import choose_pins, proven_pins, room_for_pins
from mlgo.learn.shapes import Shapes
from mlgo.trees.entry import Guard
from mlgo.trees.forest import Forest
from mlgo.trees.formula import Cost, is_shortlist
from mlgo.trees.scores import FAILURE_REGRET
from mlgo.trees.tree import Leaf, Tree, leaves, nodes

_FOLDS = 3  # of the cross-validation between a tree and a formula
_FEWEST_FOR_FORMULA = 24  # problems
_PROMISING = 0.5  # a formula is worth that cross-validation if it cuts one candidate's regret to this share


@dataclass(frozen=True, slots=True)
class Policy:
    """What an entry of a model holds, with columns for candidates and rows for problems."""

    tree: Tree[Columns]
    guards: dict[int, Guard]
    columns: Columns  # all of them: those that run most widely first, and of those the fastest
    formula: dict[int, Cost] = field(default_factory=dict)
    rules: dict[int, str] = field(default_factory=dict)  # the bench's, where it has any
    pins: dict[int, int] = field(default_factory=dict)

    def choices(self, shapes: Shapes) -> Array:
        """The column chosen for each shape, pins aside."""
        chosen = np.full(len(shapes), self.columns[0])
        for column in reversed(self.columns if self.rules else ()):
            chosen[shapes.meet(self.rules[column])] = column
        for ranking, rows in leaf_rows(self.tree, shapes):
            costs = np.tile(np.arange(len(ranking), dtype=float)[:, None], len(rows))
            if is_shortlist(ranking, self.formula):
                sizes = shapes[rows].sizes.astype(float)
                costs = np.array([self.formula[column].of(sizes) for column in ranking])
            offered = np.array([shapes.meet(self.condition(column))[rows] for column in ranking])
            best = np.take(ranking, np.where(offered, costs, np.inf).argmin(axis=0))
            chosen[rows] = np.where(offered.any(axis=0), best, chosen[rows])
        return chosen

    def condition(self, column: int) -> str:
        return self.guards.get(column, Guard()).within(self.rules.get(column, ALWAYS))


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
    learner = _Learner(matrix, guardable, seed)
    # A .mlgo file cannot hold a formula, and whoever caps the leaves wants a tree.
    if max_leaves is None and len(guardable) == len(matrix.labels):
        by_formula = learner.formula()
        if by_formula and _formula_wins(by_formula, matrix, seed):
            return by_formula
    return learner.tree(max_leaves)


class _Learner:
    """What is known of where each candidate runs, and the two kinds of policy that build on that."""

    def __init__(self, matrix: TimeMatrix, guardable: Collection[int], seed: int) -> None:
        self._matrix, self._seed, self._rules = matrix, seed, dict(enumerate(matrix.rules))
        shapes, ran, failed = matrix.shapes, np.isfinite(matrix.times), matrix.avoidable
        self._skipped = skipped = np.zeros_like(failed)
        guards = {}
        for column in guardable:
            allowed = shapes.meet(self._rules.get(column, ALWAYS))
            guard = learn_guard(shapes, ran[:, column], failed[:, column] & allowed, matrix.labels[column])
            skipped[:, column] = ~(allowed & shapes.meet(guard.condition)) | (
                guard.erratic & failed[:, column]
            )
            if skipped[:, column].any():
                guards[column] = guard
        misses = (skipped | failed | ~ran.any(axis=0)).sum(axis=0)
        self._regret = measured_or_slowest(matrix.times)
        self._columns: Columns = tuple(np.lexsort((matrix.weights @ self._regret, misses)).tolist())
        self._widest = [column for column in self._columns if misses[column] == misses.min()]

        # A first tree chooses among the candidates that no row skips, or else those that run most widely.
        unguarded = [column for column in self._columns if column not in guards]
        self._basic = sorted(unguarded if ran[:, unguarded].any() or not guards else self._widest)
        self._guards = guards | {c: replace(guards[c], erratic=False) for c in self._basic if c in guards}
        self._conditional = guards.keys() | {column for column, rule in self._rules.items() if rule != ALWAYS}
        self._baseline = baseline_ranking(matrix.baselines, self._conditional)

    def tree(self, max_leaves: int | None) -> Policy:
        """Under a cap, the tree shrinks until its guarded candidates and its fence fit too."""
        matrix, most = self._matrix, max_leaves
        while most != 0:
            base = relabel(fit_tree(matrix.only(self._basic), most, self._seed), self._basic.__getitem__)
            tree: Tree[Columns] = relabel(base, lambda column: (column,))
            if self._guards:
                tree = _with_guarded(matrix, base, self._guards, self._skipped, most, self._seed)
            policy = self._policy(tree, {})
            if max_leaves is None or len(leaves(policy.tree)) <= max_leaves:
                return policy
            most = min(most or max_leaves, len(leaves(tree))) // 2
        return self._policy(Leaf(self._baseline), {})

    def formula(self) -> Policy | None:
        """One leaf, whose shortlist a formula orders; None if the labels or the timings give none."""
        matrix = self._matrix
        if len(matrix.shapes) < _FEWEST_FOR_FORMULA or not matrix.shapes.keys.sizes:
            return None
        # The baseline comes last, so that no leaf which starts with it is taken for the shortlist.
        rivals = portfolio(self._regret, np.ones(len(matrix.shapes)), given=self._widest[:1])
        formula = fit_formula(matrix, [*(c for c in rivals if c not in self._baseline), *self._baseline])
        if len(formula) <= max(len(self._baseline), 1) or not formula.keys() >= set(self._baseline):
            return None
        return self._policy(Leaf(tuple(formula)), formula)

    def _policy(self, tree: Tree[Columns], formula: dict[int, Cost]) -> Policy:
        shapes = self._matrix.shapes

        def chosen(ranking: Columns) -> Array:
            return Policy(Leaf(ranking), self._guards, self._columns, formula, self._rules).choices(shapes)

        def whole(ranking: Columns, rows: Array) -> Tree[Columns]:
            if is_shortlist(ranking, formula):
                return Leaf(ranking)
            if self._conditional.issuperset(ranking):  # nothing else has been held against the baseline here
                ranking = tuple(dict.fromkeys((*ranking, *self._baseline)))
            return Leaf(with_next_best(ranking, self._widest, self._regret[rows]))

        if self._baseline:
            tree = kept_to_wins(tree, self._baseline, self._matrix, chosen)
        tree = replace_leaves(tree, shapes, whole)
        ranked = {column for leaf in leaves(tree) for column in leaf.value}
        guards = {c: guard for c, guard in self._guards.items() if c in ranked and guard != Guard()}
        return Policy(tree, guards, self._columns, formula, self._rules)


def _formula_wins(fitted: Policy, matrix: TimeMatrix, seed: int) -> bool:
    """Whether a formula does clearly better than a tree, on problems that neither has seen."""
    regret = complete(matrix.shapes, matrix.times)
    every_row, every_column = np.arange(len(regret)), range(len(matrix.labels))
    if regret[every_row, fitted.choices(matrix.shapes)].mean() >= _PROMISING * regret.mean(axis=0).min():
        return False
    costs, wins = regret + loss_penalty(regret, matrix), np.zeros(len(regret))
    for rest, held in folds(len(regret), _FOLDS, np.random.RandomState(seed)):
        learner, shapes = _Learner(matrix.rows(rest), every_column, seed), matrix.shapes[held]
        if not (by_formula := learner.formula()):
            return False
        wins[held] = costs[held, learner.tree(None).choices(shapes)] - costs[held, by_formula.choices(shapes)]
    return bool(wins.sum() > np.sqrt((wins**2).sum()))  # by a standard error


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
    others = matrix.trusted
    places = [place for place, column in enumerate(others) if column in guardable]
    policy = fit_unpinned(matrix.only(others), max_leaves, seed, places)
    return Policy(
        relabel(policy.tree, lambda ranking: tuple(others[place] for place in ranking)),
        {others[place]: guard for place, guard in policy.guards.items()},
        (*(others[place] for place in policy.columns), *sorted(matrix.pins_only)),
        {others[place]: cost for place, cost in policy.formula.items()},
        {c: NEVER if c in matrix.pins_only else rule for c, rule in enumerate(matrix.rules)},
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
    shapes, every_row = matrix.shapes, np.arange(len(matrix.shapes))
    offered_cells = replace(matrix, times=np.where(skipped, np.nan, matrix.times))
    regret = complete(matrix.shapes, offered_cells.times)
    penalty = np.where(skipped, 0, loss_penalty(regret, offered_cells))
    costs = np.where(skipped, np.nan, regret + penalty)
    otherwise = np.nan_to_num(costs[every_row, choices(base, matrix.shapes)], nan=FAILURE_REGRET)
    steady = tuple(column for column, guard in guards.items() if not guard.erratic)
    erratic = tuple(column for column, guard in guards.items() if guard.erratic)
    overall = {offered: with_guarded((), offered, costs, otherwise) for offered in (steady, erratic)}

    def subtree(_: int, rows: Array) -> Tree[Columns]:
        first: Columns = ()
        for offered in steady, erratic:  # the steady ones must not count on any that may be withheld
            first = with_guarded(first, offered, costs[rows], otherwise[rows])
            first = with_borrowed(first, overall[offered], costs, otherwise, rows)
        return relabel(reached(base, shapes[rows]), lambda last: tuple(dict.fromkeys((*first, last))))

    # So that the tree follows speed and not the guards, a skipped cell keeps its estimate, and a row that
    # skips them all is left out.
    contested = matrix.rows(kept := np.flatnonzero(~skipped[:, list(guards)].all(axis=1)))
    if not len(kept):
        return relabel(base, lambda column: (column,))
    rivals = np.column_stack([otherwise, regret[:, list(guards)]])[kept]
    rivals -= rivals.min(axis=1, keepdims=True)
    penalty = np.column_stack([np.zeros(len(penalty)), penalty[:, list(guards)]])[kept]
    second = distil(contested.shapes, rivals, penalty, contested.weights, contested.noise, max_leaves, seed)
    return replace_leaves(second, shapes, subtree)


def _largest(forest: Forest) -> int:
    return max(len(list(nodes(tree))) for tree in forest.trees.values())
