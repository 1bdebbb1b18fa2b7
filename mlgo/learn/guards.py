"""Guards, which say where a candidate runs, and the rankings of candidates that they need.

A guard is learnt from its candidate's failures. It covers them with the fewest and likeliest conditions, and
claims nothing more. Each leaf then gets a short ranking: guarded candidates, then the leaf's own, then some
to fall back on.
"""

from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum
from itertools import combinations
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from mlgo.gemm.config import Candidate
from mlgo.gemm.expression import EXACT, all_of, equality, negation
from mlgo.learn.gaussian_process import Array
from mlgo.learn.shapes import Shapes
from mlgo.trees.entry import Guard

T = TypeVar("T")

_STRAY_SHARE = 0.02  # of a candidate's cells; so few failures, or a single one, are accidents and get pins
_MOST_STEP = 4096
_MOST_GUARDED, _NEXT_BEST = 8, 2  # in one ranking
_LEAST_SAVING = 0.002  # of a leaf's mean regret, for one more guarded candidate

Columns: TypeAlias = tuple[int, ...]


class _Doubt(IntEnum):
    """How unlikely a kind of limit is, in a kernel."""

    USUAL = 0  # a power of two or a tile, the most of a size, a flag or a word
    RARE = 1  # the least of a size, or the most of a product
    ODD = 2  # any other step, which is as a rule a coincidence


class _Limit(NamedTuple):
    """A condition that holds wherever a candidate ran."""

    condition: str
    doubt: _Doubt
    broken: Array  # by which rows


def learn_guard(shapes: Shapes, ran: Array, failed: Array, label: Candidate) -> Guard:
    """The guard of a candidate that `ran` on some rows, and `failed` on others."""
    if not (ran.any() and failed.any()):
        return Guard()
    limits = [*_steps(shapes, ran, failed, label), *_bounds(shapes, ran), *_exclusions(shapes, ran, failed)]
    conditions, unexplained = [], failed.copy()
    while found := _likeliest(limits, unexplained):
        conditions += [limit.condition for limit in found]
        unexplained &= ~found[0].broken
    if unexplained.sum() > max(1, _STRAY_SHARE * ran.sum()):
        return Guard(erratic=True)
    return Guard(all_of(conditions))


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


def _likeliest(limits: Sequence[_Limit], failed: Array) -> list[_Limit]:
    """The limit that explains most failures. If others as likely explain just the same, any may be true."""

    def merit(limit: _Limit) -> tuple[int, int]:
        return int(limit.broken[failed].sum()), -limit.doubt

    useful = [limit for limit in limits if limit.broken[failed].any()]
    odd = [x for x in useful if x.doubt is _Doubt.ODD and x.broken[failed].all() and failed.sum() > 1]
    plain = [limit for limit in useful if limit.doubt is not _Doubt.ODD]
    if not any(limit.broken[failed].all() for limit in plain):
        plain = odd or plain
    if not plain:
        return []
    best = max(plain, key=merit)
    return [x for x in plain if merit(x) == merit(best) and (x.broken == best.broken)[failed].all()]


def _steps(shapes: Shapes, ran: Array, failed: Array, label: Candidate) -> Iterator[_Limit]:
    """For each number, the least step that excludes the most failures. One that the label names is surer."""
    named = set(label.parameters.values())
    for name in shapes.keys.numbers:
        values = shapes.columns[name]
        common = int(np.gcd.reduce(values[ran]))
        steps = [step for step in range(2, min(common, _MOST_STEP) + 1) if common % step == 0]
        usual = [step for step in steps if step in named or step.bit_count() == 1]
        for doubt, some in (_Doubt.USUAL, usual), (_Doubt.ODD, steps):
            merits = {step: (np.count_nonzero(values[failed] % step), step in named, -step) for step in some}
            if step := max(merits, key=merits.__getitem__, default=0):
                yield _Limit(f"{name} % {step} == 0", doubt, values % step != 0)


def _bounds(shapes: Shapes, ran: Array) -> Iterator[_Limit]:
    """The extremes at which a candidate ran."""
    numbers = shapes.keys.numbers
    for name in numbers:
        values = shapes.columns[name]
        yield _Limit(f"{name} <= {values[ran].max()}", _Doubt.USUAL, values > values[ran].max())
        yield _Limit(f"{name} >= {values[ran].min()}", _Doubt.RARE, values < values[ran].min())
    varying = [name for name in numbers if np.ptp(shapes.columns[name])]
    for factors in dict.fromkeys([*combinations(varying, 2), tuple(varying)]):
        values = np.prod([shapes.columns[name] for name in factors], axis=0, dtype=float)
        if len(factors) > 1 and abs(most := int(values[ran].max())) < EXACT:
            yield _Limit(f"{' * '.join(factors)} <= {most}", _Doubt.RARE, values > most)


def _exclusions(shapes: Shapes, ran: Array, failed: Array) -> Iterator[_Limit]:
    """The flags and words with which a candidate has only failed."""
    for name, values in shapes.columns.items():
        if name not in shapes.keys.numbers:
            for value in np.setdiff1d(values[failed], values[ran]).tolist():
                yield _Limit(negation(equality(name, value)), _Doubt.USUAL, values == value)
