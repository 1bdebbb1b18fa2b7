"""Which cells to measure next.

First the default and a survey: every candidate on a few unlike problems. Then cover: each problem gets
its likeliest winners. Then refinement, wherever a cell's expected gain is highest for its price.

A budget decides the order, but whether any work is left depends on the store alone. So a run that
ended by itself leaves nothing for the next.
"""

import math
import time
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from mlgo.collect.grid import Grid, Place
from mlgo.collect.plan.budget import Budget
from mlgo.collect.plan.prices import Prices
from mlgo.collect.plan.refinement import refine
from mlgo.learn.estimate import Estimate, estimate, shape_distances

_DEFAULTS_SHARE = 1 / 4
_SURVEY_SHARE = 1 / 3
_SURVEY_EVERY = 12  # problems
_MOST_SURVEYED = 24
_PAGE = 20_000  # cells
_COVER = 4  # cells a problem
_OPTIMISM = 1.0  # standard deviations
_ROUNDS = 12  # at most, unless they are small for want of worthwhile cells
_THRIFT = 15  # a round measures for this many times as long as it took to plan


class Planner:
    def __init__(self, grid: Grid, allowance: Budget, seed: int) -> None:
        self._grid, self._allowance, self._seed = grid, allowance, seed
        self._surveying = True

    def next(self) -> list[Place]:
        """Empty once nothing worthwhile is left."""
        prices = Prices(self._grid, self._allowance)
        if self._surveying and (
            places := self._defaults(prices) or self._survey(prices, self._survey_share(prices))
        ):
            return places
        self._surveying = False
        started = time.monotonic()
        with threadpool_limits(1):  # idle BLAS threads spin, which would slow a CPU device
            guess = estimate(self._grid.problems, self._grid.labels, self._grid.times)
        least = min(prices.of_seconds(_THRIFT * (time.monotonic() - started)), prices.left)
        amount = min(max(prices.total / _ROUNDS, least), prices.left)
        return (
            self._cover(prices, guess, amount)
            or refine(self._grid, prices, guess, amount, least, spend_all=self._allowance.cells < math.inf)
            or self._survey(prices, amount)
        )

    def page(self) -> list[Place]:
        """Missing cells, however unpromising. Rows come in no order, so the pace tells the time left."""
        grid, missing = self._grid, self._grid.missing
        rows = [row for row in self._order if missing[row].any()][: max(_PAGE // len(grid.labels), 1)]
        bare = [row for row in rows if np.isnan(grid.times[row]).all()]
        if not grid.recorded and np.isinf(grid.best).all():  # nothing works yet, so go slowly
            rows = [min(rows)]
        elif not grid.recorded and bare:  # a first time in each row lets clear losers stop at one run
            return [(row, int(missing[row].argmax())) for row in bare]
        return [(row, column) for row in rows for column in np.flatnonzero(missing[row]).tolist()]

    @cached_property
    def _order(self) -> list[int]:
        return _far_apart(self._grid, np.random.default_rng(self._seed))

    def _defaults(self, prices: Prices) -> list[Place]:
        """The default on every problem, if that is cheap: the survey's builds may take longer than priced."""
        rows = np.flatnonzero(self._grid.missing[:, 0] & bool(self._grid.default))
        cheap = prices.runs[rows].sum() <= _DEFAULTS_SHARE * prices.total
        return [(row, 0) for row in rows.tolist()] if cheap else []

    def _survey_share(self, prices: Prices) -> float:
        if prices.total == math.inf:
            return math.inf
        share = prices.left - (1 - _SURVEY_SHARE) * prices.total
        if self._grid.default and np.isfinite(self._grid.best).any():
            cover = self._uncovered() * prices.runs
            share = min(share, prices.left - 1.5 * float(cover[prices.runs < prices.left].sum()))
        return share if share > 0.02 * prices.total else 0

    def _survey(self, prices: Prices, amount: float) -> list[Place]:
        grid, wanted = self._grid, self._grid.missing
        # The largest problems would take the survey's whole share.
        small = [row for row in self._order if grid.recorded or row <= 0.75 * len(grid.problems)]
        surveyed = np.array(small[: min(max(len(grid.problems) // _SURVEY_EVERY, 3), _MOST_SURVEYED)])
        if grid.recorded:  # whole rows, and a table's labels are in no order of promise
            labels = np.random.default_rng(self._seed).permutation(len(grid.labels))
            rows, columns = np.nonzero(wanted[surveyed][:, labels])
            columns = labels[columns]
        else:
            if self._surveying:  # a slow problem can wait until the rest are covered
                wanted[prices.runs * _COVER > amount] = False
            rows, columns = np.nonzero(wanted[surveyed])
            # Builds are dear, so a survey cut short should leave a few problems by the first candidates.
            order = np.argsort(np.maximum(rows / len(surveyed), columns / len(grid.labels)), kind="stable")
            rows, columns = rows[order], columns[order]
        places = zip(surveyed[rows].tolist(), columns.tolist(), strict=True)
        return prices.afford(places, amount) if amount > 0 else []

    def _uncovered(self, depth: int = _COVER) -> NDArray[np.int64]:
        """How many cells each row lacks for its cover. Twins have one time, and count once."""
        times, missing = np.sort(self._grid.times, axis=1), self._grid.missing
        twins = (times[:, 1:] == times[:, :-1]) & (times[:, 1:] < np.inf)
        known = (~np.isnan(times)).sum(axis=1) - twins.sum(axis=1)
        lacking = np.maximum(depth - known, missing[:, 0] & bool(self._grid.default))
        return np.minimum(lacking, missing.sum(axis=1))  # type: ignore[no-any-return]

    def _cover(self, prices: Prices, guess: Estimate, amount: float) -> list[Place]:
        grid, lacking = self._grid, self._uncovered()
        hope = np.where(grid.missing, guess.regret - _OPTIMISM * guess.doubt, np.inf)
        rows = self._order
        if grid.default:
            hope[grid.missing[:, 0], 0] = -np.inf
            if lacking @ prices.runs > prices.left / 2:  # fewer rivals, and the slowest problems last
                lacking = fewer if (fewer := self._uncovered(_COVER - 1)).any() else lacking
                slowness = np.log2(prices.runs / np.quantile(prices.runs, 0.5, method="lower") / grid.counts)
                rows = sorted(rows, key=lambda row: max(int(slowness[row]), 0))
        tried, dear = np.isfinite(grid.times).any(axis=0), prices.total / 200

        def choose(row: int) -> Iterator[int]:
            """The default at any price; then rivals that need no dear build; then the most promising."""
            columns = [c for c in np.argsort(hope[row], kind="stable").tolist() if hope[row, c] < np.inf]
            yield from (c for c in columns if c == 0 or prices.build(row, c) <= dear)
            yield from sorted(columns, key=lambda column: 0 if tried[column] else column)

        places = ((row, c) for row in rows for c in islice(grid.distinct(row, choose(row)), lacking[row]))
        return prices.afford(places, amount)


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
