"""Which cells to measure next.

First the baselines and a survey: every candidate on a few unlike problems, or else the bench's leads on the
problems that matter most. Then cover: each problem gets its likeliest winners. Then refinement, wherever a
cell's expected gain is highest for its price.

A budget decides the order, but whether any work is left depends on the store alone. So a run that
ended by itself leaves nothing for the next.
"""

import heapq
import math
import time
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import chain, islice, zip_longest

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from mlgo.collect.grid import CellIndex, Grid
from mlgo.collect.plan.budget import Budget
from mlgo.collect.plan.prices import Prices, stakes
from mlgo.collect.plan.refinement import refine
from mlgo.learn.estimate import Estimate, estimate, shape_distances

_BASELINES_SHARE = 1 / 4  # of the budget; if they cost more, they wait for the cover, which goes by price

_SURVEY_SHARE = 1 / 3  # of the budget; the survey is what shows which candidates are alike
_SMALLEST_SURVEY_SHARE = 0.02  # a smaller remainder is not worth another round of builds
_PROBLEMS_PER_SURVEYED = 12
_FEWEST_SURVEYED, _MOST_SURVEYED = 3, 24  # three can be small, middling and large; past 24, cover tells more
_MOST_SURVEYED_CELLS = 20  # of one problem, where the bench has leads
_SURVEYED_QUANTILE = 0.75  # by work; the largest problems would take the survey's whole share

_COVER_CELLS = 4  # a problem: its baseline and three rivals
_COVER_MARGIN = 1.5  # the survey leaves this many times the cover's price, which is only an estimate
_TIGHT_SHARE = 1 / 2  # a cover that costs more of what is left has one rival fewer
_DEAR_BUILD_SHARE = 1 / 200  # of the budget; a rival whose build costs more comes after those that are built
_OPTIMISM = 1.0  # standard deviations taken off a rival's estimate, so that unknowns get tried

_ROUNDS = 12  # of planning, at most, unless they are small for want of worthwhile cells
_MEASURING_PER_PLANNING = 15  # a round measures for at least this many times as long as it took to plan
_PAGE_CELLS = 20_000  # asked for at once when filling a grid, which bounds the memory of the requests
_LEAST_DISTANCE = 1e-3  # between problems, so that each has a chance of being drawn


class Planner:
    def __init__(self, grid: Grid, budget: Budget, seed: int) -> None:
        self._grid, self._budget, self._seed = grid, budget, seed
        self._surveying = True

    def next(self) -> list[CellIndex]:
        """The next round of cells; empty once nothing worthwhile is left."""
        grid, prices = self._grid, Prices(self._grid, self._budget)
        if self._surveying:
            if cells := self._baselines(prices) or self._survey(prices, self._survey_amount(prices)):
                return cells
            self._surveying = False
        started = time.monotonic()
        with _thread_pools().limit(limits=1):  # idle BLAS threads spin, which would slow a CPU device
            guess = estimate(grid.problems, grid.candidates, grid.times)
        least = min(prices.of_seconds(_MEASURING_PER_PLANNING * (time.monotonic() - started)), prices.left)
        amount = min(max(prices.total / _ROUNDS, least), prices.left)
        return (
            self._cover(prices, guess, amount)
            or refine(grid, prices, guess, amount, least, spend_all=self._budget.cells < math.inf)
            or self._survey(prices, amount)
        )

    def page(self) -> list[CellIndex]:
        """Missing cells, however unpromising. Rows come in no order, so the pace tells the time left."""
        grid, missing = self._grid, self._grid.missing
        rows = [row for row in self._order if missing[row].any()]
        rows = rows[: max(_PAGE_CELLS // len(grid.candidates), 1)]
        if grid.traits.on_device:
            if np.isinf(grid.best).all():  # nothing works yet, so go slowly
                rows = [min(rows)]
            elif untimed := [row for row in rows if np.isnan(grid.times[row]).all()]:
                # A first time in each row lets clear losers stop at one run.
                return [(row, int(missing[row].argmax())) for row in untimed]
        return [(row, column) for row in rows for column in np.flatnonzero(missing[row]).tolist()]

    @cached_property
    def _order(self) -> list[int]:
        return _far_apart(self._grid, np.random.default_rng(self._seed))

    def _baselines(self, prices: Prices) -> list[CellIndex]:
        """Every problem's baseline, if that is cheap: the survey's builds may take longer than priced."""
        rows, columns = np.nonzero(self._grid.missing & self._grid.is_baseline)
        cheap = prices.runs[rows].sum() <= _BASELINES_SHARE * prices.total
        return list(zip(rows.tolist(), columns.tolist(), strict=True)) if cheap else []

    def _survey_amount(self, prices: Prices) -> float:
        """What is left of the survey's share, less what the cover will need."""
        if prices.total == math.inf:
            return math.inf
        amount = prices.left - (1 - _SURVEY_SHARE) * prices.total
        if self._grid.is_baseline.any() and np.isfinite(self._grid.best).any():
            cover = self._uncovered(_COVER_CELLS) * prices.runs
            amount = min(amount, prices.left - _COVER_MARGIN * float(cover[prices.runs < prices.left].sum()))
        return amount if amount > _SMALLEST_SURVEY_SHARE * prices.total else 0

    def _survey(self, prices: Prices, amount: float) -> list[CellIndex]:
        grid, wanted, eligible = self._grid, self._grid.missing, self._order
        if any(grid.leads):
            return prices.afford(self._by_stakes(), amount) if amount > 0 else []
        if grid.traits.on_device:
            eligible = [row for row in eligible if row <= _SURVEYED_QUANTILE * len(grid.problems)]
            if self._surveying:  # a slow problem can wait until the rest are covered
                wanted[prices.runs * _COVER_CELLS > amount] = False
        count = min(max(len(grid.problems) // _PROBLEMS_PER_SURVEYED, _FEWEST_SURVEYED), _MOST_SURVEYED)
        surveyed = np.array(eligible[:count])
        if grid.traits.ranked:
            # Builds are dear, so a survey cut short should leave a few problems by the first candidates.
            rows, columns = np.nonzero(wanted[surveyed])
            reach = np.maximum(rows / len(surveyed), columns / len(grid.candidates))
            order = np.argsort(reach, kind="stable")
            rows, columns = rows[order], columns[order]
        else:  # whole rows, with the candidates shuffled
            shuffled = np.random.default_rng(self._seed).permutation(len(grid.candidates))
            rows, columns = np.nonzero(wanted[surveyed][:, shuffled])
            columns = shuffled[columns]
        cells = zip(surveyed[rows].tolist(), columns.tolist(), strict=True)
        return prices.afford(cells, amount) if amount > 0 else []

    def _by_stakes(self) -> Iterator[CellIndex]:
        """Where the bench has leads: each row's own, in turn with the usual candidates.

        Rows get cells in proportion to their stakes, as parties get seats by D'Hondt's method.
        """
        grid, missing, worth = self._grid, self._grid.missing, stakes(self._grid)

        def claims(row: int) -> Iterator[tuple[float, int, int]]:
            turns = chain.from_iterable(zip_longest(grid.leads[row], range(len(grid.candidates))))
            columns = dict.fromkeys(column for column in turns if column is not None)
            for place, column in enumerate(islice(grid.distinct(row, columns), _MOST_SURVEYED_CELLS), 1):
                if missing[row, column]:
                    yield -worth[row] / place, row, column

        return ((row, column) for _, row, column in heapq.merge(*map(claims, range(len(grid.problems)))))

    def _uncovered(self, depth: int) -> NDArray[np.int64]:
        """How many cells each row lacks of `depth`. Twins have one time, and count once."""
        times, missing = np.sort(self._grid.times, axis=1), self._grid.missing
        twins = (times[:, 1:] == times[:, :-1]) & (times[:, 1:] < np.inf)
        known = (~np.isnan(times)).sum(axis=1) - twins.sum(axis=1)
        lacking = np.maximum(depth - known, (missing & self._grid.is_baseline).any(axis=1))
        return np.minimum(lacking, missing.sum(axis=1))  # type: ignore[no-any-return]

    def _cover(self, prices: Prices, guess: Estimate, amount: float) -> list[CellIndex]:
        grid, rows, lacking = self._grid, self._order, self._uncovered(_COVER_CELLS)
        lower_bound = np.where(grid.missing, guess.regret - _OPTIMISM * guess.std, np.inf)
        lower_bound[grid.missing & grid.is_baseline] = -np.inf
        if grid.is_baseline.any() and lacking @ prices.runs > _TIGHT_SHARE * prices.left:
            # One rival fewer, and the slowest problems last.
            lacking = fewer if (fewer := self._uncovered(_COVER_CELLS - 1)).any() else lacking
            slowness = np.log2(prices.runs / np.quantile(prices.runs, 0.5, method="lower") / grid.counts)
            rows = sorted(rows, key=lambda row: max(int(slowness[row]), 0))
        if any(grid.leads):  # a cover cut short should leave out the problems that matter least
            rows = np.argsort(-stakes(grid), kind="stable").tolist()
        tried, dear = np.isfinite(grid.times).any(axis=0), _DEAR_BUILD_SHARE * prices.total

        def choose(row: int) -> Iterator[int]:
            """The baseline at any price; then rivals that need no dear build; then the most promising."""
            bounds = lower_bound[row]
            columns = [c for c in np.argsort(bounds, kind="stable").tolist() if bounds[c] < np.inf]
            yield from (c for c in columns if grid.is_baseline[row, c] or prices.build(row, c) <= dear)
            yield from sorted(columns, key=lambda column: 0 if tried[column] else column)

        cells = ((row, c) for row in rows for c in islice(grid.distinct(row, choose(row)), lacking[row]))
        return prices.afford(cells, amount)


@cache
def _thread_pools() -> ThreadpoolController:
    """Finding them scans every loaded library."""
    return ThreadpoolController()


def _far_apart(grid: Grid, rng: np.random.Generator) -> list[int]:
    """All rows, each drawn with odds that grow with its distance from those before it."""
    distances = shape_distances(grid.problems).astype(float) + _LEAST_DISTANCE
    np.fill_diagonal(distances, 0)
    nearest, order = np.ones(len(distances)), list[int]()
    for _ in distances:
        odds = np.cumsum(nearest**2 * grid.counts)
        order.append(int(np.searchsorted(odds, rng.random() * odds[-1], side="right")))
        nearest = np.minimum(nearest, distances[order[-1]]) if len(order) > 1 else distances[order[0]]
    return order
