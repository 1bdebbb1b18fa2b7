"""Close finalists, timed again in turn: the fastest of many single timings is mostly the luckiest."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from statistics import median

import numpy as np

from mlgo.collect.grid import Grid
from mlgo.store.records import Cell, Timing, repeat_noise

ROUNDS = 3
MOST_ROUNDS = 8  # where time allows: at 5 % noise, three cannot show a win of 10 % on one problem
# The standard errors at which rounds may stop: for a network's pins, and for a sample of shapes.
_NETWORK_ERROR, _SAMPLE_ERROR = 0.006, 0.015
SHARE = 0.2  # of a budget, at most
CLOSE = 1.15  # times the row's best; noise could hide a winner up to about here
FINALISTS = 4  # of one problem, beside its baseline


def choose(grid: Grid) -> dict[int, list[int]]:
    """The columns to time together, by row. A finalist settled before may lead them, to set the scale.

    A baseline that is close is always among them, since a win over it must be shown to be beyond the noise.
    """
    close = np.isfinite(grid.times) & (grid.times <= CLOSE * grid.best[:, None])
    found = {}
    for row in np.flatnonzero((close & ~grid.settled).any(axis=1) & (close.sum(axis=1) > 1)).tolist():
        times, settled = grid.times[row], grid.settled[row]
        fastest = close[row] & (times <= np.unique(times[close[row]])[:FINALISTS][-1])
        baseline = close[row] & grid.is_baseline[row]
        # This is known without asking for forms, so a large store resumes at once.
        if settled[fastest | baseline].all():
            continue
        ranked = sorted(np.flatnonzero(fastest).tolist(), key=times.item)
        leaders = islice(grid.distinct(row, ranked), FINALISTS)
        columns = list(grid.distinct(row, [*leaders, *np.flatnonzero(baseline).tolist()]))
        fresh = [column for column in columns if not settled[column]]
        if fresh and len(columns) > 1:
            found[row] = [column for column in columns if settled[column]][:1] + fresh
    return found


def precise_enough(grid: Grid, timed: Iterable[Sequence[Cell]], rounds: int) -> bool:
    """Whether more rounds would tell nothing of use, given each finalist's so far."""
    if rounds < (ROUNDS if grid.is_network else 2):
        return False
    times = ([cell.time_us for cell in cells if isinstance(cell.result, Timing)] for cells in timed)
    noise = repeat_noise(times)
    return noise is not None and noise / rounds**0.5 <= (_NETWORK_ERROR if grid.is_network else _SAMPLE_ERROR)


def combine(rounds: Sequence[Cell], scale: float = 1.0) -> Cell:
    """One cell's rounds as one result. The first timing is left out, since it was picked for being low."""
    timings = [cell.result for cell in rounds if isinstance(cell.result, Timing)]
    if len(timings) < len(rounds):
        return max(rounds, key=lambda cell: cell.time_us)  # a cell that fails now and then must not win
    time_us = scale * median(timing.time_us for timing in timings)
    samples = tuple(sample for timing in timings for sample in timing.samples_us)
    return replace(rounds[0], result=Timing(time_us, samples, timings[0].pack_us, len(timings)))
