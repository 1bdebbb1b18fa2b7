"""The cells most likely to beat their row's best, for what they cost."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from mlgo.collect.grid import CellIndex, Grid
from mlgo.collect.plan.prices import Prices, expected_us, stakes
from mlgo.learn.estimate import Estimate
from mlgo.timings.bench import PRICED_RUNS

_WORTHWHILE_GAIN = 0.004  # of its problem's time, for a slow cell: the finals could not tell a smaller one
_SLOW_CELL_S = 0.05  # a quicker cell is worth a gain that is smaller by the square of its time
_LEAST_CELL_S = 0.001  # the exchange with the device, however short the run
_FILLER_DISCOUNT = 30  # a cell that only fills up a round may promise this many times less
_CELLS_PER_ROW = 4  # in one round, since each result changes the worth of the rest
_STD_PER_SCALE = 1.7  # the logistic distribution that is closest to a normal one
_LEAST_STD = 1e-6  # so that a certain estimate does not divide by zero
_RANK_DISCOUNT = 1 / 2  # a row's cells compete for one win: the nth is worth 1 / (1 + n times this)
_SHARING_CHANCE = 1 / 2  # that a promising cell of a candidate is measured, and so shares its build


def refine(
    grid: Grid, prices: Prices, guess: Estimate, amount: float, least: float, *, spend_all: bool
) -> list[CellIndex]:
    """Worthwhile cells for up to `amount`. If there are any, lesser ones bring the price up to `least`."""
    # The expected improvement under a logistic distribution: its tails are heavier than a normal's.
    scale = np.maximum(guess.std, _LEAST_STD) / _STD_PER_SCALE
    gain = np.where(grid.missing, scale * np.logaddexp(0, -guess.regret / scale), -1)
    # By stored times alone, so that the next run agrees on what is worthwhile.
    cell_s = PRICED_RUNS * expected_us(grid)[:, None] / 1e6 + _LEAST_CELL_S
    if not grid.traits.on_device:
        cell_s[:] = _SLOW_CELL_S
    threshold = (0 if spend_all else _WORTHWHILE_GAIN) * np.minimum(cell_s / _SLOW_CELL_S, 1) ** 2
    worthwhile = gain >= threshold
    if not worthwhile.any():
        return []

    # A long problem costs more to measure, but a wrong choice there loses more time too.
    rank = np.argsort(np.argsort(-gain, axis=1, kind="stable"), axis=1)
    value = gain * stakes(grid)[:, None] / (1 + _RANK_DISCOUNT * rank)
    builds = np.array([prices.build(row, column) for column, row in enumerate(value.argmax(axis=0))])
    promising = worthwhile & (rank < 2 * _CELLS_PER_ROW)  # in this round or the next
    sharing = np.maximum(_SHARING_CHANCE * promising.sum(axis=0), 1)
    merit = value / (prices.runs[:, None] + builds / sharing)

    def best_first(among: NDArray[np.bool_]) -> Iterator[CellIndex]:
        order = np.argsort(-merit[among], kind="stable")
        return ((row, column) for row, column in np.argwhere(among)[order].tolist())

    cells = prices.afford(best_first(worthwhile & (rank < _CELLS_PER_ROW)), amount)
    # Where measuring is cheaper than thinking again, measure. The last may be more than `least` pays for.
    more = prices.afford(best_first(gain >= threshold / _FILLER_DISCOUNT), least)[:-1]
    return list(dict.fromkeys([*cells, *more]))
