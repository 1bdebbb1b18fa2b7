"""From a race's rounds to a gain and its interval."""

from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import NDArray

from mlgo.timings.verdicts import Gain

_CONFIDENCE = 0.95


@dataclass(frozen=True, slots=True)
class Rounds:
    """One side of a race."""

    times_us: NDArray[np.float64]  # (problems, rounds)
    counts: NDArray[np.float64]  # how often the network runs each problem


def total_us(side: Rounds) -> float:
    return float(_costs_us(side).sum())


def gain(rival: Rounds, file: Rounds) -> Gain:
    """The rival's total ÷ the file's. One round gives no interval.

    Each round is one observation of the gain, in which a change of the device's speed cancels. So Student's
    interval over the rounds holds even where the errors of different problems go together.
    """
    ratio, rounds = total_us(rival) / total_us(file), file.times_us.shape[1]
    if rounds == 1:
        return Gain(ratio)
    error = (_log_totals(rival) - _log_totals(file)).std(ddof=1) / np.sqrt(rounds)
    factor = float(np.exp(scipy.special.stdtrit(rounds - 1, (1 + _CONFIDENCE) / 2) * error))
    return Gain(ratio, ratio / factor, ratio * factor)


def _costs_us(side: Rounds) -> NDArray[np.float64]:
    """A problem's time is the geometric mean of its rounds, which one disturbed round moves little."""
    first = side.times_us[:, :1]  # taken out, so that equal times give that very time
    return side.counts * first[:, 0] * np.exp(np.log(side.times_us / first).mean(axis=1))  # type: ignore[no-any-return]


def _log_totals(side: Rounds) -> NDArray[np.float64]:
    """Each round's effect on the logarithm of the total, up to a constant: a problem counts by its share."""
    costs = _costs_us(side)
    return costs / costs.sum() @ np.log(side.times_us)  # type: ignore[no-any-return]
