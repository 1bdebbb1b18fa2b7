"""Pins: `==` branches that give a measured problem its winner where the tree would lose time.

A problem that heats have decided gets their winner. Where nothing was timed side by side, as in a plain
table, a pin must win by more than the noise could explain.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
import scipy

from mlgo.gemm.features import features, float32
from mlgo.gemm.keys import GEMM, SIZES
from mlgo.gemm.problem import Problem
from mlgo.learn.baseline import LEAST_WIN, wins_over_baseline
from mlgo.learn.completion import best_single, measured_regret
from mlgo.learn.dataset import Dataset, TimeMatrix
from mlgo.learn.gaussian_process import Array, quantise
from mlgo.learn.grow import between, with_sides
from mlgo.learn.shapes import Shapes
from mlgo.store.records import Table
from mlgo.store.standings import TIE, usual_noise
from mlgo.trees.tree import Branch, Leaf, Tree

T = TypeVar("T")

_FALSE_PINS = 0.1  # the share of pins that may be due to luck
_LEAST_ERROR = 1e-9  # so that an exact table has every win beyond its noise

_LARGE_LOSS = 0.03  # always worth a pin, if it is real
_CHAIN = 64  # the most `==` branches in a row; ACL gives up after 1001 branches


def heat_winners(table: Table, data: Dataset) -> dict[int, int]:
    """The winning column of each row whose rivals met in heats.

    It is the baseline or the best single candidate, whichever did better there, unless a third beat that.
    """
    matrix, contested = data.matrix, table.contested
    if not (rows := [row for row, problem in enumerate(data.problems) if problem in contested]):
        return {}
    asked = matrix.rows(np.array([row for row, p in enumerate(data.problems) if p in table.usage] or rows))
    single = data.candidates[best_single(asked.shapes, asked.times, asked.weights)]
    columns: dict[str, int] = {label: column for column, label in enumerate(data.candidates)}
    winners, noise = {}, usual_noise(contested.values())
    for row in rows:
        problem = data.problems[row]
        incumbents = data.baselines.get(problem, single), single
        if winner := contested[problem].winner(columns, incumbents, noise):
            winners[row] = columns[winner]
    return winners


def choose_pins(matrix: TimeMatrix, chosen: Array, winners: Mapping[int, int]) -> dict[int, int]:
    """The candidate to pin on each row, most urgent first, where the tree has `chosen` badly.

    `winners` are pinned unless the tree's choice ties with them. On other rows, only a loss beyond the noise
    counts. Failures and large losses are pinned, and then smaller ones, greatest first, until their mean is
    a tie.
    """
    regret = quantise(measured_regret(matrix.times), 1 << 20)
    losses = _real_losses(regret, matrix.errors, chosen)
    for row, winner in winners.items():
        losses[row] = abs(np.nan_to_num(regret[row, chosen[row]] - regret[row, winner], nan=2 * _LARGE_LOSS))
    pinnable = can_be_pinned(matrix.shapes)
    in_use = np.isin(np.arange(regret.shape[1]), chosen)
    excess = losses[losses <= _LARGE_LOSS].sum() - TIE * len(losses)
    pins = {}
    for row in np.argsort(-losses, kind="stable").tolist():
        is_needed = row in winners or losses[row] > _LARGE_LOSS or excess > 0
        if is_needed and pinnable[row] and losses[row] > TIE:
            pins[row] = winner = winners[row] if row in winners else _winner(regret[row], in_use)
            in_use[winner] = True
            excess += np.nan_to_num(regret[row, winner]) - (losses[row] if losses[row] <= _LARGE_LOSS else 0)
    return dict(sorted(pins.items(), key=lambda pin: -float(losses[pin[0]]) * float(matrix.weights[pin[0]])))


def proven_pins(
    matrix: TimeMatrix, chosen: Array, pins: dict[int, int], decided: Collection[int]
) -> dict[int, int]:
    """Pins that give each measured problem a proven win, or else ACL's own choice, which comes first.

    On the rows that heats have `decided`, the answer needs no further proof.
    """
    answers = chosen.copy()
    answers[list(pins)] = list(pins.values())
    answers = _proven_only(answers, matrix, list(decided))
    changed = np.flatnonzero((answers != chosen) & can_be_pinned(matrix.shapes)).tolist()
    changed.sort(key=lambda row: answers[row] not in matrix.baselines)
    return {row: int(answers[row]) for row in changed}


def can_be_pinned(shapes: Shapes) -> Array:
    """Which shapes a pin can single out. Beyond 2**24, a .mlgo file cannot tell neighbouring sizes apart."""
    if shapes.keys != GEMM:
        return np.ones(len(shapes), dtype=bool)
    seen_as = [tuple(shape) for shape in shapes.sizes.T.astype(np.float32).tolist()]
    twins = Counter(seen_as)
    return np.array([twins[shape] == 1 for shape in seen_as])


def room_for_pins(spare_leaves: int) -> int:
    """How many pins fit. Each asks about m, n, k and b, so adds up to four leaves; chains add a few more."""
    pins = spare_leaves // 4
    return pins - pins // (_CHAIN // 2)


def with_pins(tree: Tree[T], pins: Mapping[Problem, T]) -> Tree[T]:
    """The same tree, with other answers for just these problems."""
    if isinstance(tree, Leaf):
        return _match(
            tree, {tuple(map(float32, p.shape)): value for p, value in pins.items() if value != tree.value}
        )
    yes = {p: value for p, value in pins.items() if features(p)[tree.feature] <= tree.threshold}
    no = {p: value for p, value in pins.items() if p not in yes}
    return replace(tree, yes=with_pins(tree.yes, yes), no=with_pins(tree.no, no))


def without_pins(tree: Tree[T]) -> Tree[T]:
    while isinstance(tree, Branch) and tree.op == "==":
        tree = tree.no
    if isinstance(tree, Leaf):
        return tree
    return with_sides(tree, without_pins(tree.yes), without_pins(tree.no))


def beyond_noise(wins: Array, errors: Array, rivals: Array) -> Array:
    """Which rows' `wins` are real, each being the best of so many `rivals`, by Benjamini and Hochberg's rule.

    Where many rows have real wins, it asks less of each. Where none has, it rarely passes any.
    """
    chance = rivals * scipy.special.ndtr(-wins / np.maximum(errors, _LEAST_ERROR))
    ordered = np.sort(chance)
    passing = ordered[ordered <= _FALSE_PINS * np.arange(1, len(wins) + 1) / len(wins)]
    return chance <= passing.max(initial=-1)  # type: ignore[no-any-return]


def _proven_only(answers: Array, matrix: TimeMatrix, decided: list[int]) -> Array:
    """Each row's answer if it beat the default there beyond the noise, else its best if that did."""
    times, errors, (default,) = matrix.times, matrix.errors, matrix.baselines
    rows, wins = np.arange(len(times)), np.nan_to_num(wins_over_baseline(matrix), nan=-np.inf)

    def is_proven(columns: Array) -> Array:
        own_errors = errors[rows, columns]
        rivals = (np.isfinite(times) & (errors <= own_errors[:, None])).sum(axis=1) - 1
        win = wins[rows, columns]
        real = beyond_noise(win, np.hypot(own_errors, errors[:, default]), np.maximum(rivals, 1))
        real[decided] = True
        return real & (win > LEAST_WIN)

    best = wins.argmax(axis=1)
    best[decided] = answers[decided]
    return np.where(is_proven(answers), answers, np.where(is_proven(best), best, default))


def _real_losses(regret: Array, errors: Array, chosen: Array) -> Array:
    """Each row's loss by its `chosen` candidate, or zero where noise could explain it."""
    rows, ran = np.arange(len(chosen)), np.isfinite(regret)
    losses = regret[rows, chosen]
    # A choice that was not measured, where others were compared, is taken for a typical one of them.
    for row in np.flatnonzero(np.isnan(losses) & (ran.sum(axis=1) > 1)):
        losses[row] = max(np.median(regret[row, ran[row]]), 2 * _LARGE_LOSS)
    losses[np.isnan(losses) | np.isinf(regret).all(axis=1)] = 0
    winners = np.where(ran, regret, np.inf).argmin(axis=1)
    # A winner that was timed more often was picked only from among those that were.
    peers = errors <= errors[rows, winners, None]
    rivals = np.maximum((peers & (regret < losses[:, None])).sum(axis=1), 1)
    real = beyond_noise(losses, np.hypot(errors[rows, chosen], errors[rows, winners]), rivals)
    return np.where(real, losses, 0)


def _winner(regret: Array, in_use: Array) -> int:
    """The best candidate, or one in use that ties with it. If nothing ran, one that was not tried."""
    untried = np.nan_to_num(regret, nan=1e6, posinf=np.inf)
    return int(np.argmin(untried + TIE * ~in_use))


def _match(otherwise: Leaf[T], pins: Mapping[tuple[float, ...], T], axis: int = 0) -> Tree[T]:
    if axis == 4:
        return Leaf(next(iter(pins.values())))
    sizes = sorted({shape[axis] for shape in pins})
    if len(sizes) > _CHAIN:
        middle = between(*sizes[len(sizes) // 2 - 1 :][:2])
        halves = ({s: v for s, v in pins.items() if (s[axis] <= middle) == low} for low in (True, False))
        return Branch(SIZES[axis], "<=", middle, *(_match(otherwise, half, axis) for half in halves))
    tree: Tree[T] = otherwise
    for size in reversed(sizes):
        same = {shape: value for shape, value in pins.items() if shape[axis] == size}
        tree = Branch(SIZES[axis], "==", size, _match(otherwise, same, axis + 1), tree)
    return tree
