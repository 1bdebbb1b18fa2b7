"""The knockout: heats that halve each problem's field, until its winner is clear or the time is up.

The fastest of many single timings is mostly the luckiest, so close rivals meet again. The leaders run in
every heat, the next as many in every second one, twice as many again in every fourth, and so on. That is
successive halving, in a form that may stop at any time and that depends on the store alone.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from mlgo.benches.base import CLEAR_LOSER
from mlgo.collect.grid import Field, Grid
from mlgo.collect.planner import cell_seconds, stakes
from mlgo.collect.progress import Budget
from mlgo.collect.recorder import Recorder
from mlgo.learn.completion import best_single, estimate
from mlgo.learn.shapes import Shapes
from mlgo.store.standings import ROBUST_HEATS, Noise, Standings

_LEADERS = 3  # that run in every heat
_SURE_ERRORS = 2.5  # standard errors behind the leader at which a rival is out
_CUT_OFF_ERRORS = 10  # and for a clear loser, which got one run. Other work can slow that many times over.
_ROUND_SHARE = 1 / 48  # of the time, for one round of heats


@dataclass(frozen=True, slots=True)
class Depth:
    """How far a knockout goes."""

    enough: float  # a rival is out once it cannot be faster than the leader by this share
    most_heats: int  # for one candidate


# A network's winners are what its user runs. A sample of shapes only teaches a tree, which pools them.
# With no budget to end it, a tie on a noisy device must not take long.
THOROUGH, BRIEF, SAMPLE = Depth(0.015, 128), Depth(0.015, 8), Depth(0.04, 8)


def next_field(standings: Standings, among: Iterable[str], noise: Noise, depth: Depth) -> list[str]:
    """Who is due for a heat, the leader first. There is nobody once the problem is decided."""

    def may_win(rival: str) -> bool:
        if rival == ranked[1] and standings.heats[ranked[0]] == 1:  # no lead is believed from one heat
            return True
        behind = standings.lead(ranked[0], rival)
        was_cut_off = behind > math.log(CLEAR_LOSER) and standings.heats[rival] < ROBUST_HEATS
        errors = _CUT_OFF_ERRORS if was_cut_off else _SURE_ERRORS
        return behind + depth.enough < errors * standings.doubt(ranked[0], rival, noise)

    ranked = standings.ranked(among)
    if not (rivals := list(filter(may_win, ranked[1:]))):
        return []
    field = [ranked[0], *rivals]
    heats = min(max(standings.heats[candidate] for candidate in field) + 1, depth.most_heats)
    due = [
        candidate
        for place, candidate in enumerate(field)
        if standings.heats[candidate] < heats / 2 ** (place // _LEADERS).bit_length()
    ]
    return list(dict.fromkeys([ranked[0], *due])) if due else []


def knock_out(recorder: Recorder, grid: Grid, budget: Budget, depth: Depth) -> bool:
    """Hold heats while the budget lasts, and say whether every problem is decided."""
    round_s, rounds = _ROUND_SHARE * budget.seconds_left, 0
    while True:
        rounds += 1
        if rounds.bit_count() == 1:  # they take a while to find, and change ever less
            guests = _guests(grid)
        if not (fields := list(_fields(grid, depth, guests, may_add=budget.cells_left >= len(guests)))):
            return True
        changes = grid.changes
        if budget.seconds_left:
            recorder.run_heats(grid, _most_urgent(grid, fields, min(round_s, budget.seconds_left)), budget)
        if grid.changes == changes:
            return False


def _guests(grid: Grid) -> list[list[int]]:
    """For each row of a network: its best single column, then other rows' winners that may win here too."""
    if not (grid.is_network and (timed := np.isfinite(grid.best)).any()):
        return [[] for _ in grid.problems]
    shapes = Shapes.of(grid.problems)
    single = best_single(shapes[timed], np.where(grid.absent, np.inf, grid.times)[timed], grid.counts[timed])
    guess = estimate(grid.problems, grid.candidates, grid.times)
    winners = [grid.columns[label] for label in grid.winners]
    return [
        [single, *sorted((c for c in winners if regret[c] < std[c]), key=regret.item)]
        for regret, std in zip(guess.regret, guess.std, strict=True)
    ]


def _fields(grid: Grid, depth: Depth, guests: list[list[int]], *, may_add: bool) -> Iterator[Field]:
    """The next heat of each undecided row. With `may_add`, a guest that has no time there yet joins it.

    The best single candidate and the incumbent are in every heat, so that no file loses to either.
    """
    noise, missing = grid.noise, grid.missing
    for row in np.flatnonzero(np.isfinite(grid.best)).tolist():
        columns = [grid.columns[c] for c in next_field(grid.standings[row], grid.runners(row), noise, depth)]
        incumbent = [grid.incumbents[row]] if row in grid.incumbents else []
        untimed = (c for c in (*incumbent, *guests[row]) if missing[row, c] and grid.twins(row)[c])
        columns += islice(untimed, int(may_add))
        if columns:
            yield (
                row,
                columns + [c for c in (*incumbent, *guests[row][:1]) if np.isfinite(grid.times[row, c])],
            )


def _most_urgent(grid: Grid, fields: list[Field], seconds: float) -> list[Field]:
    """The heats that `seconds` pay for, and one a device at least. Problems get time by their stakes."""
    cell_s, worth = cell_seconds(grid), stakes(grid)

    def spent_for_its_worth(field: Field) -> float:
        row, _ = field
        return float(cell_s[row] * sum(grid.standings[row].heats.values()) / worth[row])

    fields = sorted(fields, key=spent_for_its_worth)
    totals = np.cumsum([cell_s[row] * (1 + len(columns)) for row, columns in fields])
    return fields[: max(int(np.searchsorted(totals, seconds)), grid.bench.describe().devices)]
