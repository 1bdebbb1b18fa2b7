"""Which candidates a tree may choose. Each costs the application a compile, and the tree a chance to err."""

import numpy as np

from mlgo.heuristics.scores import FAILURE_REGRET
from mlgo.learn.geometry import Array

PRICE = 0.0002  # the mean regret that one more candidate must save
_MOST = 20  # candidates in one tree
_BEYOND_NOISE = 0.15  # in regret; a candidate that wins by this much anywhere gets in without a forecast


def shortlist(regret: Array, weights: Array) -> list[int]:
    """Greedily, the columns that a perfect chooser would need. The first is the best single one."""
    chosen = [int((weights @ regret).argmin())]
    while len(chosen) < _MOST:
        saved = weights @ np.maximum(regret[:, chosen].min(axis=1, keepdims=True) - regret, 0)
        if saved.max() < weights.sum() * PRICE / 2:
            break
        chosen.append(int(saved.argmax()))
    return chosen


def predictable(losses: Array, forecast: Array) -> list[int]:
    """The first column, and those that help when each row goes by a `forecast` made without it.

    Among candidates that differ only by noise, hindsight always finds a use for one more; this does not.
    """
    rows, chosen = np.arange(len(losses)), [0]
    while True:
        picks = np.take(chosen, forecast[:, chosen].argmin(axis=1))
        saved = (forecast < forecast[rows, picks, None]) * (losses[rows, picks, None] - losses)
        surplus = saved.sum(axis=0) - np.sqrt((saved**2).sum(axis=0))  # less one standard error
        if surplus.max() <= 0:
            return chosen
        chosen.append(int(surplus.argmax()))


def with_clear_winners(chosen: list[int], regret: Array, weights: Array) -> list[int]:
    """`chosen`, and columns that beat them by more than noise could, if only on a problem or two."""
    chosen = list(chosen)
    while True:
        reached = regret[:, chosen].min(axis=1, keepdims=True)
        # A failure that follows no pattern is a matter for a pin.
        saved = weights @ (
            (reached < FAILURE_REGRET) * (reached - regret > _BEYOND_NOISE) * (reached - regret)
        )
        if saved.max() < weights.sum() * PRICE:
            return chosen
        chosen.append(int(saved.argmax()))
