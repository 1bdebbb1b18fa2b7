"""Which cells to measure next.

First a survey: every candidate on a few unlike problems. Then cover: each problem gets the default and
its likeliest winners. Then refinement, wherever a cell's expected gain is highest for its price.

A budget decides the order, but whether any work is left depends on the store alone. So a run that
ended by itself leaves nothing for the next.
"""

import math
import time
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from mlgo.collect.allowance import Allowance
from mlgo.collect.grid import Grid, Place
from mlgo.collect.prices import Prices
from mlgo.learn.estimate import Estimate, estimate, shape_distances

_SURVEY_SHARE = 1 / 3
_SURVEY_EVERY = 12  # problems
_COVER = 4  # cells a problem
_OPTIMISM = 1.0  # standard deviations
_ROUNDS = 12  # at most, unless they are small for want of worthwhile cells
_WORTHWHILE = 0.004  # the expected gain, as a share of the problem's time, that is worth a slow cell
_SLOW_S, _QUICK_S = 0.05, 0.001  # a quicker cell is worth a smaller gain
_THRIFT = 15  # a round measures for this many times as long as it took to plan


class Planner:
    def __init__(self, grid: Grid, allowance: Allowance, rng: np.random.Generator) -> None:
        self._grid, self._allowance = grid, allowance
        self._order = _far_apart(grid, rng)
        # The largest problems would take the survey's whole share.
        small = [row for row in self._order if grid.recorded or row <= 0.75 * len(grid.problems)]
        self._surveyed = small[: min(max(len(grid.problems) // _SURVEY_EVERY, 3), 24)]
        self._columns = rng.permutation(len(grid.labels)) if grid.recorded else np.arange(len(grid.labels))
        self._surveying = True
        self._thought_s = 0.0

    def next(self) -> list[Place]:
        """Empty once nothing worthwhile is left."""
        prices, missing = Prices(self._grid, self._allowance), self._grid.missing
        if not missing.any():
            return []
        if self._surveying and (places := self._survey(prices, self._survey_share(prices))):
            return places
        self._surveying = False
        started = time.monotonic()
        with threadpool_limits(1):  # idle BLAS threads spin, which would slow a CPU device
            guess = estimate(self._grid.problems, self._grid.labels, self._grid.times)
        self._thought_s = time.monotonic() - started
        least = prices.of_seconds(_THRIFT * self._thought_s)
        amount = min(max(prices.total / _ROUNDS, least), prices.left)
        return (
            self._cover(prices, guess, amount)
            or self._refine(prices, guess, amount, min(least, amount))
            or self._survey(prices, amount)
        )

    def _survey_share(self, prices: Prices) -> float:
        if prices.total == math.inf:
            return math.inf
        share = prices.left - (1 - _SURVEY_SHARE) * prices.total
        if self._grid.default and np.isfinite(self._grid.best).any():
            share = min(share, prices.left - 1.5 * float(self._uncovered() @ prices.runs()))
        return share if share > 0.02 * prices.total else 0

    def _survey(self, prices: Prices, amount: float) -> list[Place]:
        rows, columns = np.nonzero(self._grid.missing[self._surveyed][:, self._columns])
        if not self._grid.recorded and np.isfinite(self._grid.best).any():
            # Where builds are dear, a survey cut short should leave a few problems by the first candidates.
            corner = np.maximum(rows / len(self._surveyed), columns / len(self._columns))
            rows, columns = np.stack([rows, columns])[:, np.argsort(corner, kind="stable")]
        elif not self._grid.recorded:
            rows, columns = rows[rows == rows[:1]], columns[rows == rows[:1]]
        places = zip(np.take(self._surveyed, rows).tolist(), self._columns[columns].tolist(), strict=True)
        return prices.afford(places, amount) if amount > 0 else []

    def _uncovered(self) -> NDArray[np.int64]:
        """How many cells each row lacks for its cover. Twins have one time, and count once."""
        times = np.sort(self._grid.times, axis=1)
        known = (~np.isnan(times)).sum(axis=1) - (
            (times[:, 1:] == times[:, :-1]) & (times[:, 1:] < np.inf)
        ).sum(axis=1)
        missing = self._grid.missing
        lacking = np.maximum(_COVER - known, missing[:, 0] & bool(self._grid.default))
        return np.minimum(lacking, missing.sum(axis=1))  # type: ignore[no-any-return]

    def _cover(self, prices: Prices, guess: Estimate, amount: float) -> list[Place]:
        grid, lacking, runs = self._grid, self._uncovered(), prices.runs()
        hope = np.where(grid.missing, guess.regret - _OPTIMISM * guess.doubt, np.inf)
        rows = [row for row in self._order if lacking[row]]
        if grid.default:
            hope[:, 0] -= 100
            if lacking @ runs > prices.left / 2:  # if not all can be paid for, then as many as can
                rows.sort(key=lambda row: runs[row] / grid.counts[row])
        dear = prices.total / 200

        def places() -> Iterator[Place]:
            for row in rows:
                columns = [c for c in np.argsort(hope[row], kind="stable").tolist() if hope[row, c] < np.inf]
                # The default comes whatever it costs. Rivals that are built already come before others.
                cheap = (c for c in columns if c == 0 or prices.build(row, c) <= dear)
                chosen = [*islice(grid.distinct(row, cheap), lacking[row]), *_built_first(columns, grid)]
                yield from ((row, column) for column in islice(grid.distinct(row, chosen), lacking[row]))

        return prices.afford(places(), amount)

    def _refine(self, prices: Prices, guess: Estimate, amount: float, least: float) -> list[Place]:
        grid = self._grid
        # The expected improvement under a logistic distribution: surprises are commoner than a normal's.
        spread = np.maximum(guess.doubt, 1e-6) / 1.7
        gain = np.where(grid.missing, spread * np.logaddexp(0, -guess.regret / spread), -1)
        bar = np.full(len(grid.problems), _WORTHWHILE * (self._allowance.cells == math.inf))
        if not grid.recorded:
            bar *= np.minimum((prices.run_s + _QUICK_S) / _SLOW_S, 1)
        worthwhile = gain >= bar[:, None]
        if not worthwhile.any():
            return []
        # A row's cells compete for one win, so each is worth less than the one before.
        rank = np.argsort(np.argsort(-gain, axis=1, kind="stable"), axis=1)
        weight = grid.counts * (1 if grid.recorded else np.sqrt(prices.run_s + _QUICK_S))
        value = gain * weight[:, None] / (1 + rank / 2)
        builds = np.array([prices.build(row, column) for column, row in enumerate(value.argmax(axis=0))])
        sharing = np.maximum((worthwhile & (rank < 2 * _COVER)).sum(axis=0) / 2, 1)
        merit = value / (prices.runs()[:, None] + builds / sharing)

        def best_first(among: NDArray[np.bool_]) -> Iterator[Place]:
            order = np.argsort(-merit[among], kind="stable")
            return ((row, column) for row, column in np.argwhere(among)[order].tolist())

        first = worthwhile & (rank < _COVER)
        places = prices.afford(best_first(first), amount)
        # Where measuring is cheaper than thinking again, measure.
        more = prices.afford(best_first(gain >= bar[:, None] / 30), least) if least else []
        return list(dict.fromkeys([*places, *more[: max(len(more) - 1, 0)]]))


def _built_first(columns: list[int], grid: Grid) -> list[int]:
    tried = np.isfinite(grid.times).any(axis=0)
    return sorted(columns, key=lambda column: (0, 0) if tried[column] else (1, column))


def _far_apart(grid: Grid, rng: np.random.Generator) -> list[int]:
    """All rows, each drawn with odds that grow with its distance from those before it."""
    distances = shape_distances(grid.problems).astype(float) + 1e-3
    np.fill_diagonal(distances, 0)
    nearest, order = np.ones(len(distances)), list[int]()
    for _ in distances:
        odds = np.cumsum(nearest**2 * grid.counts)
        order.append(int(np.searchsorted(odds, rng.random() * odds[-1], side="right")))
        nearest = np.minimum(nearest, distances[order[-1]]) if len(order) > 1 else distances[order[0]]
    return order
