"""Which cells to measure next.

First the baselines and a survey: every candidate on a few unlike problems, or else the bench's leads on the
problems that matter most. Then cover: each problem gets its likeliest winners. Then refinement, wherever a
cell's expected gain is highest for its price.

A budget decides the order, but whether any work is left depends on the store alone. So a run that
ended by itself leaves nothing for the next.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice, zip_longest

import numpy as np
from numpy.typing import NDArray

from mlgo.benches.base import USUAL_RUNS
from mlgo.collect.grid import CellIndex, Grid
from mlgo.collect.progress import Budget
from mlgo.learn.completion import Estimate, estimate, shape_distances

_SHORT_US = 170  # in a sample, problems quicker than this count much alike
_FLOPS_A_US = 2e4  # a slow device's, until there is a timing to go by

_BASELINES_SHARE = 1 / 4  # of the budget; if they cost more, they wait for the cover, which goes by price

_SURVEY_SHARE = 1 / 3  # of the budget; the survey is what shows which candidates are alike
_SMALLEST_SURVEY_SHARE = 0.02  # a smaller remainder is not worth another round of builds
_PROBLEMS_PER_SURVEYED = 12
_FEWEST_SURVEYED, _MOST_SURVEYED = 3, 24  # three can be small, middling and large; past 24, cover tells more
_MOST_SURVEYED_CELLS = 20  # of one problem, where the bench has leads
_LANES = 4  # among which the usual candidates are then dealt, so that a short survey sees more of them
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

_WORTHWHILE_GAIN = 0.004  # of its problem's time, for a slow cell: heats could not tell a smaller one
_SLOW_CELL_S = 0.05  # a quicker cell is worth a gain that is smaller by the square of its time
_LEAST_CELL_S = 0.001  # the exchange with the device, however short the run
_FILLER_DISCOUNT = 30  # a cell that only fills up a round may promise this many times less
_CELLS_PER_ROW = 4  # in one round, since each result changes the worth of the rest
_STD_PER_SCALE = 1.7  # the logistic distribution that is closest to a normal one
_LEAST_STD = 1e-6  # so that a certain estimate does not divide by zero
_RANK_DISCOUNT = 1 / 2  # a row's cells compete for one win: the nth is worth 1 / (1 + n times this)
_SHARING_CHANCE = 1 / 2  # that a promising cell of a candidate is measured, and so shares its build


def expected_us(grid: Grid) -> NDArray[np.float64]:
    """Each row's best time or, where it has none, that of rows with about as much work."""
    best, work = grid.best, np.log([float(problem.work) for problem in grid.problems])
    timed = np.isfinite(best)
    if not timed.any():
        return np.exp(work) / _FLOPS_A_US
    beyond = np.maximum(work - work[timed].max(), 0)
    return np.where(timed, best, np.exp(np.interp(work, work[timed], np.log(best[timed])) + beyond))


def stakes(grid: Grid) -> NDArray[np.float64]:
    """What a gain is worth in each row: in a network, its share of the time. A sample is more even."""
    if not grid.description.on_device:
        return grid.counts
    time_us = expected_us(grid)
    return grid.counts * (time_us if grid.is_network else np.sqrt(time_us + _SHORT_US))  # type: ignore[no-any-return]


def cell_seconds(grid: Grid) -> NDArray[np.float64]:
    """For each row, the time that a cell takes if it needs no build."""
    now = grid.bench.describe()
    return np.array([now.costs.seconds(time_us) / now.devices for time_us in expected_us(grid).tolist()])


class Prices:
    """What cells would cost now, in the currency of whichever limit is tighter.

    A price is in seconds if there is a budget, and never under a cell's share of `--max-measurements`.
    Cells that need no device all cost the same, and the clock is not read, so a replay can be repeated.
    """

    def __init__(self, grid: Grid, budget: Budget) -> None:
        self._grid = grid
        self._in_cells = not grid.description.on_device or (budget.seconds == math.inf and budget.limited)
        self._cell_s, self._costs = cell_seconds(grid), grid.bench.describe().costs
        self.runs: NDArray[np.float64]  # for each row, of a cell that needs no build
        if self._in_cells:
            self.total, self.left = budget.cells, budget.cells_left
            self.runs = np.ones_like(self._cell_s)
        elif budget.cells == math.inf:
            self.total, self.left, self.runs = budget.seconds, budget.seconds_left, self._cell_s
        else:
            least = budget.seconds / max(budget.cells, 1)
            self.total, self.left = (
                budget.seconds,
                min(budget.seconds_left, budget.cells_left * least),
            )
            self.runs = np.maximum(self._cell_s, least)

    def build(self, column: int) -> float:
        is_free = self._in_cells or self._grid.candidates[column] in self._costs.built
        return 0.0 if is_free else self._costs.build_s

    def afford(self, cells: Iterable[CellIndex], amount: float) -> list[CellIndex]:
        """As many of the first `cells` as `amount` pays for, and at least one.

        Builders that would then stand idle get the next cells that need them.
        """
        unbuilt = Counter[int]()
        taken: list[CellIndex] = []
        for row, column in cells:
            build = self.build(column)
            # Shapes share most builds: the more cells of a candidate, the likelier that the next has one.
            amount -= self.runs[row] + build / (unbuilt[column] + 1)
            if amount < 0 and taken:
                if len(unbuilt) % self._costs.builders == 0:
                    break
                if not build or column in unbuilt:
                    continue
            if build:
                unbuilt[column] += 1
            taken.append((row, column))
        return taken

    def of_seconds(self, seconds: float) -> float:
        """What a stretch of time is worth."""
        if not self._grid.description.on_device:
            return 0.0
        return seconds / float(np.median(self._cell_s)) if self._in_cells else seconds


class Planner:
    def __init__(self, grid: Grid, seed: int) -> None:
        self._grid, self._seed = grid, seed
        self._surveying = True

    def next(self, budget: Budget) -> list[CellIndex]:
        """The next round of cells; empty once nothing worthwhile is left."""
        grid, prices = self._grid, Prices(self._grid, budget)
        if self._surveying:
            if cells := self._baselines(prices) or self._survey(prices, self._survey_amount(prices)):
                return cells
            self._surveying = False
        started = grid.bench.clock()
        guess = estimate(grid.problems, grid.candidates, grid.times)
        least = min(prices.of_seconds(_MEASURING_PER_PLANNING * (grid.bench.clock() - started)), prices.left)
        amount = min(max(prices.total / _ROUNDS, least), prices.left)
        return (
            self._cover(prices, guess, amount)
            or refine(grid, prices, guess, amount, least, spend_all=budget.cells < math.inf)
            or self._survey(prices, amount)
        )

    def page(self) -> list[CellIndex]:
        """Missing cells, however unpromising. Rows come in no order, so the pace tells the time left."""
        grid, missing = self._grid, self._grid.missing
        rows = [row for row in self._order if missing[row].any()]
        rows = rows[: max(_PAGE_CELLS // len(grid.candidates), 1)]
        if grid.description.on_device:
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
        if grid.description.on_device:
            eligible = [row for row in eligible if row <= _SURVEYED_QUANTILE * len(grid.problems)]
            if self._surveying:  # a slow problem can wait until the rest are covered
                wanted[prices.runs * _COVER_CELLS > amount] = False
        count = min(max(len(grid.problems) // _PROBLEMS_PER_SURVEYED, _FEWEST_SURVEYED), _MOST_SURVEYED)
        surveyed = np.array(eligible[:count])
        if grid.description.ranked:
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
        """The survey of a bench that has leads: each row's own, in turn with the usual candidates.

        Rows get cells in proportion to their stakes, as parties get seats by D'Hondt's method.
        """
        grid, missing, worth = self._grid, self._grid.missing, stakes(self._grid)

        def claims(row: int) -> Iterator[tuple[float, int, int]]:
            usual = sorted(range(len(grid.candidates)), key=lambda column: (column - row) % _LANES)
            turns = chain.from_iterable(zip_longest(grid.leads[row], usual))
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
            yield from (c for c in columns if grid.is_baseline[row, c] or prices.build(c) <= dear)
            yield from sorted(columns, key=lambda column: 0 if tried[column] else column)

        cells = ((row, c) for row in rows for c in islice(grid.distinct(row, choose(row)), lacking[row]))
        return prices.afford(cells, amount)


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


def refine(
    grid: Grid, prices: Prices, guess: Estimate, amount: float, least: float, *, spend_all: bool
) -> list[CellIndex]:
    """Worthwhile cells for up to `amount`. If there are any, lesser ones bring the price up to `least`."""
    # The expected improvement under a logistic distribution: its tails are heavier than a normal's.
    scale = np.maximum(guess.std, _LEAST_STD) / _STD_PER_SCALE
    gain = np.where(grid.missing, scale * np.logaddexp(0, -guess.regret / scale), -1)
    # By stored times alone, so that the next run agrees on what is worthwhile.
    cell_s = USUAL_RUNS * expected_us(grid)[:, None] / 1e6 + _LEAST_CELL_S
    if not grid.description.on_device:
        cell_s[:] = _SLOW_CELL_S
    threshold = (0 if spend_all else _WORTHWHILE_GAIN) * np.minimum(cell_s / _SLOW_CELL_S, 1) ** 2
    worthwhile = gain >= threshold
    if not worthwhile.any():
        return []

    # A long problem costs more to measure, but a wrong choice there loses more time too.
    rank = np.argsort(np.argsort(-gain, axis=1, kind="stable"), axis=1)
    value = gain * stakes(grid)[:, None] / (1 + _RANK_DISCOUNT * rank)
    builds = np.array([prices.build(column) for column in range(len(grid.candidates))])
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
