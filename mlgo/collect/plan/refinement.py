"""The cells most likely to beat their row's best, for what they cost."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from mlgo.collect.grid import Grid, Place
from mlgo.collect.plan.prices import RUNS, Prices, expected_us
from mlgo.learn.estimate import Estimate

_WORTHWHILE = 0.004  # the expected gain, as a share of the problem's time, that is worth a slow cell
_SLOW_S, _QUICK_S = 0.05, 0.001  # a quicker cell is worth a much smaller gain
_DEPTH = 4  # cells of a row in one round, since each result changes the worth of the rest


def refine(
    grid: Grid, prices: Prices, guess: Estimate, amount: float, least: float, *, spend_all: bool
) -> list[Place]:
    """Worthwhile cells for up to `amount`. If there are any, lesser ones bring the price up to `least`."""
    # The expected improvement under a logistic distribution: surprises are commoner than a normal's.
    spread = np.maximum(guess.doubt, 1e-6) / 1.7
    gain = np.where(grid.missing, spread * np.logaddexp(0, -guess.regret / spread), -1)
    # By stored times alone, so that the next run agrees on what is worthwhile.
    cell_s = RUNS * expected_us(grid)[:, None] / 1e6 + _QUICK_S
    if grid.recorded:
        cell_s[:] = _SLOW_S
    bar = (0 if spend_all else _WORTHWHILE) * np.minimum(cell_s / _SLOW_S, 1) ** 2
    worthwhile = gain >= bar
    if not worthwhile.any():
        return []

    # A row's cells compete for one win, so each is worth less than the one before. A long problem costs
    # more to measure, but a wrong choice there loses more time too.
    rank = np.argsort(np.argsort(-gain, axis=1, kind="stable"), axis=1)
    value = gain * grid.counts[:, None] * np.sqrt(cell_s) / (1 + rank / 2)
    builds = np.array([prices.build(row, column) for column, row in enumerate(value.argmax(axis=0))])
    sharing = np.maximum((worthwhile & (rank < 2 * _DEPTH)).sum(axis=0) / 2, 1)
    merit = value / (prices.runs[:, None] + builds / sharing)

    def best_first(among: NDArray[np.bool_]) -> Iterator[Place]:
        order = np.argsort(-merit[among], kind="stable")
        return ((row, column) for row, column in np.argwhere(among)[order].tolist())

    places = prices.afford(best_first(worthwhile & (rank < _DEPTH)), amount)
    # Where measuring is cheaper than thinking again, measure. The last may be more than `least` pays for.
    more = prices.afford(best_first(gain >= bar / 30), least)[:-1]
    return list(dict.fromkeys([*places, *more]))
