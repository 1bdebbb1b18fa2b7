"""Learns from the failures where each candidate runs. In doubt, a guard keeps a candidate out."""

from collections.abc import Iterable

import numpy as np

from mlgo.heuristics.guards import MAX_LIMIT, PRODUCTS, SIZES, Guard
from mlgo.learn.geometry import Array

_STRAY_SHARE = 0.02  # of a candidate's cells; so few failures, or a single one, are accidents and get pins


def learn_guards(shapes: Array, ran: Array, failed: Array, columns: Iterable[int]) -> dict[int, Guard]:
    """For those of `columns` that need one. Each holds wherever its candidate ran.

    A candidate that was only tried on multiples has not shown that it runs where others failed on a
    remainder, so it gets a guard even if it never failed.
    """
    columns = [column for column in columns if ran[:, column].any()]
    suspect = np.flatnonzero(failed[:, columns].any(axis=1))
    guards = {column: _guard(shapes, ran[:, column], failed[:, column], suspect) for column in columns}
    return {column: guard for column, guard in guards.items() if guard != Guard()}


def holding(guard: Guard, shapes: Array) -> Array:
    return np.array([guard.holds(shape) for shape in shapes.tolist()], dtype=bool)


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
    while bounds[bound := max(bounds, key=lambda bound: bounds[bound][unexplained].sum())][unexplained].any():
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
