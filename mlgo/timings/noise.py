"""How far a timing can be trusted, judged by the cells that were timed more than once."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from statistics import median

from mlgo.timings.records import Timing

_MAD_TO_STD = 1.4826  # for a normal distribution
_MAD_ERROR = 1.2  # its relative error from one sample; a few repeats get the upper end
_FEWEST_PAIRS = 2  # a rough figure is better than none


def repeat_noise(repeats: Iterable[Sequence[float]]) -> float | None:
    """The standard deviation of a timing's logarithm, from cells' repeats. A few wild ones do not count."""
    steps = [abs(math.log(later / earlier)) for times in repeats for earlier, later in pairwise(times)]
    if len(steps) < _FEWEST_PAIRS:
        return None
    return _MAD_TO_STD * median(steps) / math.sqrt(2) * (1 + _MAD_ERROR / math.sqrt(len(steps)))


def finalist_noise(by_problem: Iterable[Iterable[Timing]]) -> float | None:
    """The same, from how the ratio of two finalists moves between rounds. A change of speed cancels in it."""
    # Twins share one timing, and count once.
    rows = [list(filter(None, dict.fromkeys(map(_round_times, timings)))) for timings in by_problem]
    pairs = (pair for row in rows for pair in pairwise(row))
    noise = repeat_noise([a / b for a, b in zip(*pair, strict=False)] for pair in pairs)
    return repeat_noise(chain.from_iterable(rows)) if noise is None else noise / math.sqrt(2)


def _round_times(timing: Timing) -> tuple[float, ...]:
    """A finalist's time in each round. Samples of one round agree too well to show a timing's noise."""
    size, uneven = divmod(len(timing.samples_us), timing.rounds)
    if uneven or not size or min(timing.samples_us) <= 0:
        return ()
    starts = range(0, len(timing.samples_us), size)
    return tuple(median(timing.samples_us[start : start + size]) for start in starts)
