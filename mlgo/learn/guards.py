"""Guards, which say where a candidate runs, and the rankings of candidates that they need.

Guards are learnt from the failures. In doubt, a guard keeps a candidate out. Each leaf then gets a short
ranking: guarded candidates, then the leaf's own, then some to fall back on.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from mlgo.learn.gaussian_process import Array
from mlgo.trees.entry import MAX_LIMIT, PRODUCTS, SIZES, Guard

T = TypeVar("T")

_STRAY_SHARE = 0.02  # of a candidate's cells; so few failures, or a single one, are accidents and get pins
_MOST_GUARDED, _NEXT_BEST = 8, 2  # in one ranking
_LEAST_SAVING = 0.002  # of a leaf's mean regret, for one more guarded candidate

Columns: TypeAlias = tuple[int, ...]


def learn_guards(shapes: Array, ran: Array, failed: Array, columns: Iterable[int]) -> dict[int, Guard]:
    """The guards of those `columns` that need one. Each holds wherever its candidate ran.

    A candidate that was only tried on multiples has not shown that it runs where others failed on a
    remainder, so it gets a guard even if it never failed.
    """
    columns = [column for column in columns if ran[:, column].any()]
    suspect = np.flatnonzero(failed[:, columns].any(axis=1))
    guards = {column: _guard(shapes, ran[:, column], failed[:, column], suspect) for column in columns}
    return {column: guard for column, guard in guards.items() if guard != Guard()}


def guard_holds(guard: Guard, shapes: Array) -> Array:
    return np.array([guard.holds(shape) for shape in shapes.tolist()], dtype=bool)


def baseline_ranking(baselines: Sequence[T], guarded: Collection[T]) -> tuple[T, ...]:
    """A leaf that chooses as the bench does, from its baselines in order. Only a guard passes one over."""
    return (*(baseline for baseline in baselines[:-1] if baseline in guarded), *baselines[-1:])


def with_guarded(ranking: Columns, offered: Sequence[int], costs: Array, otherwise: Array) -> Columns:
    """Add to `ranking` each of `offered` that helps on more than one row, in the place where it helps most.

    `costs` is (rows, candidates), and NaN where one is skipped. A row that skips all costs `otherwise`.
    """
    while len(ranking) < _MOST_GUARDED and (unused := [c for c in offered if c not in ranking]):
        current = otherwise
        for column in reversed(ranking):
            current = np.where(np.isnan(costs[:, column]), current, costs[:, column])
        saved = np.nan_to_num(current[:, None] - costs[:, unused])
        surplus = []  # by place and candidate: the saving, less one standard error
        for place in range(len(ranking) + 1):
            there = saved[np.isnan(costs[:, list(ranking[:place])]).all(axis=1)]
            surplus.append((there.sum(axis=0) - np.sqrt((there**2).sum(axis=0))).round(9))
        if np.max(surplus) <= _LEAST_SAVING * len(costs):
            break
        place, best = divmod(int(np.argmax(surplus)), len(unused))
        ranking = (*ranking[:place], unused[best], *ranking[place:])
    return ranking


def with_borrowed(ranking: Columns, offered: Columns, costs: Array, otherwise: Array, rows: Array) -> Columns:
    """Append to `ranking` those of `offered` that would get a turn, unless they lose on a leaf's `rows`.

    A leaf has too few rows to show a use for every guard, so it borrows from the whole table's ranking.
    """
    for column in offered:
        turns = np.isnan(costs[:, list(ranking)]).all(axis=1) & ~np.isnan(costs[:, column])
        own = rows[turns[rows]]
        if turns.any() and (otherwise[own] - costs[own, column]).sum() >= 0:
            ranking = (*ranking, column)
    return ranking


def with_next_best(ranking: Columns, offered: Sequence[int], regret: Array) -> Columns:
    """Append to `ranking` the few of `offered` that lose least on the rows of `regret`."""
    totals = regret.sum(axis=0)
    others = sorted((column for column in offered if column not in ranking), key=totals.__getitem__)
    return (*ranking, *others[:_NEXT_BEST])


def _guard(shapes: Array, ran: Array, failed: Array, suspect: Array) -> Guard:
    # The greatest step that fits. From 96 and 128 against 100, a step of 8 or 16 would be a guess.
    steps = np.gcd.reduce(shapes[ran], axis=0)
    remainders = shapes % steps != 0
    kept = np.flatnonzero(remainders[suspect].any(axis=0))
    multiples = {SIZES[axis]: int(steps[axis]) for axis in kept}
    if not failed.any():
        return Guard(multiples)
    unexplained = failed & ~remainders.any(axis=1)

    bounds = _bounds(shapes, ran)
    # A size that explains every failure is as likely a cause as a remainder that does.
    chosen = [bound for bound, beyond in bounds.items() if bound[1] in SIZES and beyond[failed].all()]
    for bound in chosen:
        unexplained &= ~bounds[bound]
    while True:
        bound = max(bounds, key=lambda bound: bounds[bound][unexplained].sum())
        if not bounds[bound][unexplained].any():
            break
        chosen.append(bound)
        unexplained &= ~bounds[bound]
    if unexplained.sum() > max(1, _STRAY_SHARE * ran.sum()):
        return Guard(multiples, erratic=True)
    least, most = ({term: x for side, term, x in chosen if side == wanted} for wanted in (">=", "<="))
    return Guard(multiples, least, most)


def _bounds(shapes: Array, ran: Array) -> dict[tuple[str, str, int], Array]:
    """The extremes at which a candidate ran, each with the rows that lie beyond it."""
    bounds = {}
    for term in SIZES + PRODUCTS:
        values = shapes[:, [SIZES.index(name) for name in term]].prod(axis=1, dtype=float)
        low, high = int(values[ran].min()), int(values[ran].max())
        if term in SIZES:
            bounds[">=", term, low] = values < low
        if high <= MAX_LIMIT:
            bounds["<=", term, high] = values > high
    return bounds
