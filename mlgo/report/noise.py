"""How far a time can be trusted, judged by its raw samples and by the drift of the reference cell."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, stdev

from mlgo.timings.records import Timing

ASSUMED = 0.01  # the error of a time where nothing was timed twice
_MAD_TO_SIGMA = 1.4826  # for a normal distribution, as is the next
_MEDIAN_TO_MEAN = 1.2533  # the ratio of their standard errors


@dataclass(frozen=True, slots=True)
class Noise:
    """Relative standard deviations; None where nothing shows them."""

    scatter: float | None  # among the samples of a typical cell
    jitter: float | None  # among timings of the reference cell, minutes or moments apart

    @property
    def known(self) -> bool:
        return self.scatter is not None or self.jitter is not None

    def error_us(self, timing: Timing) -> float:
        """The standard error of a time."""
        if not self.known:
            return ASSUMED * timing.time_us
        within = max(scatter(timing) or 0, self.scatter or 0)  # a handful of samples may agree by luck
        of_median = _MEDIAN_TO_MEAN * within / math.sqrt(len(timing.samples_us) or 1)
        # The reference's readings have a sampling error too, so adding the two would count it twice.
        return timing.time_us * max(of_median, (self.jitter or 0) / math.sqrt(timing.rounds))


def estimate(timings: Iterable[Timing], slowdowns: Sequence[float]) -> Noise:
    scatters = [found for timing in timings if (found := scatter(timing)) is not None]
    # Stored times are corrected for lasting changes of speed. What remains shows from step to step.
    steps = [abs(math.log(after / before)) for before, after in pairwise(slowdowns)]
    return Noise(
        median(scatters) if scatters else None,
        _MAD_TO_SIGMA * median(steps) / math.sqrt(2) if steps else None,
    )


def scatter(timing: Timing) -> float | None:
    """A time is a median, so a disturbed sample that does not move it does not count here either."""
    logs = [math.log(sample) for sample in timing.samples_us if sample > 0]
    if len(logs) < 4:
        return stdev(logs) if len(logs) > 1 else None
    middle = median(logs)
    few = len(logs) / (len(logs) - 1)  # one sample is the middle itself, or next to it
    return _MAD_TO_SIGMA * few * median(abs(log - middle) for log in logs)
