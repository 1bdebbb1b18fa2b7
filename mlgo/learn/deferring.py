"""Learning where the default is ACL's own choice, which the file keeps wherever no win is shown."""

import math

import numpy as np

from mlgo.heuristics.scores import FAILURE_REGRET
from mlgo.learn.completion import STEPS
from mlgo.learn.geometry import Array, quantise
from mlgo.learn.time_matrix import TimeMatrix
from mlgo.learn.tree.evidence import beyond_noise
from mlgo.learn.tree.pins import can_be_pinned

LEAST_WIN = 0.02  # a smaller one is not worth another kernel to build at start-up
_TOLERATED_LOSS, _LOSS_PENALTY = 0.03, math.log(1.5)


def wins_over(times: Array, default: int) -> Array:
    """log(the default's time ÷ each time). NaN unless both were tried, and large where just one failed."""
    with np.errstate(invalid="ignore", divide="ignore"):
        wins = np.log(times[:, [default]] / times)
    return quantise(np.clip(wins, -FAILURE_REGRET, FAILURE_REGRET), 1 << 20)


def wary(regret: Array, times: Array, default: int) -> Array:
    """An estimate shows no win. And a user minds a loss against no file more than a gain that was missed."""
    own = regret[:, [default]]
    regret = np.where(np.isnan(times), np.maximum(regret, own), regret)
    loses = regret > own + _TOLERATED_LOSS
    return regret + loses * quantise(np.array(_LOSS_PENALTY), STEPS)


def proven_only(answers: Array, times: Array, errors: Array, default: int) -> Array:
    """Each row's answer if it beat the default there beyond the noise, else its best if that did."""
    rows, wins = np.arange(len(times)), np.nan_to_num(wins_over(times, default), nan=-np.inf)

    def is_proven(columns: Array) -> Array:
        own_errors = errors[rows, columns]
        rivals = (np.isfinite(times) & (errors <= own_errors[:, None])).sum(axis=1) - 1
        win = wins[rows, columns]
        real = beyond_noise(win, np.hypot(own_errors, errors[:, default]), np.maximum(rivals, 1))
        return real & (win > LEAST_WIN)

    best = wins.argmax(axis=1)
    return np.where(is_proven(answers), answers, np.where(is_proven(best), best, default))


def proven_pins(matrix: TimeMatrix, chosen: Array, pins: dict[int, int]) -> dict[int, int]:
    """So that each measured problem has a proven win, or the default. Those that undo a choice come first."""
    assert matrix.default is not None
    answers = chosen.copy()
    answers[list(pins)] = list(pins.values())
    answers = proven_only(answers, matrix.times, matrix.errors, matrix.default)
    changed = np.flatnonzero((answers != chosen) & can_be_pinned(matrix.shapes)).tolist()
    return {row: int(answers[row]) for row in sorted(changed, key=lambda row: answers[row] != matrix.default)}
