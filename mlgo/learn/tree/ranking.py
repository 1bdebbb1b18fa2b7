"""Gives each leaf a short ranking: guarded candidates, then the leaf's own, then some to fall back on."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from mlgo.learn.geometry import Array

Columns: TypeAlias = tuple[int, ...]

_MOST_GUARDED, _NEXT_BEST = 8, 2  # in one ranking
_LEAST_SAVING = 0.002  # of a leaf's mean regret, for one more guarded candidate


def with_guarded(ranking: Columns, offered: Sequence[int], costs: Array, otherwise: Array) -> Columns:
    """`ranking`, with each of `offered` that helps on more than one row, in the place where it helps most.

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


def with_harmless(ranking: Columns, offered: Columns, costs: Array, otherwise: Array, rows: Array) -> Columns:
    """`ranking`, then those of `offered` that would get a turn, unless they lose on a leaf's `rows`.

    A leaf has too few rows to show a use for every guard, so it borrows from the whole table's ranking.
    """
    for column in offered:
        turns = np.isnan(costs[:, list(ranking)]).all(axis=1) & ~np.isnan(costs[:, column])
        own = rows[turns[rows]]
        if turns.any() and (otherwise[own] - costs[own, column]).sum() >= 0:
            ranking = (*ranking, column)
    return ranking


def with_next_best(ranking: Columns, offered: Sequence[int], regret: Array) -> Columns:
    """`ranking`, and then the few of `offered` that lose least on the rows of `regret`."""
    totals = regret.sum(axis=0)
    others = sorted((column for column in offered if column not in ranking), key=totals.__getitem__)
    return (*ranking, *others[:_NEXT_BEST])
