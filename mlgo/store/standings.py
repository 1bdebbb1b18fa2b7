"""What the heats of one problem show: each candidate's time, how sure it is, and who has won.

A heat is some candidates timed back to back. The device's speed is taken to be one figure for a heat, its
pace, and nothing is assumed of it from one heat to the next. So only ratios within a heat count.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple

Heats = Mapping[str, Mapping[int, float]]
"""A problem's timings, by candidate and then by heat. A failure is infinite."""

TIE = 0.004  # a gain too small to be worth a pin, or another kernel to compile
ROBUST_HEATS = 3  # with so many, the trimmed mean leaves out a disturbed timing

_SWEEPS = 3  # between paces and times. The first guess is already unbiased, so a few are enough.
_TRUST_IN_OTHERS = 4  # the noise of other problems counts as so many repeats of one's own
_WINNING_ERRORS = 0.5  # standard errors. More loses real gains; with none, luck would change many a layer.


class Noise(NamedTuple):
    """What a device does to times. Each is the standard deviation of a logarithm."""

    timing: float  # within a heat
    pace: float  # between heats


GUESSED_NOISE = Noise(0.05, 0)  # until rivals have met twice


@dataclass(frozen=True, slots=True)
class Standings:
    times: dict[str, float]  # microseconds at the heats' average pace; infinite for a failure
    heats: dict[str, int]  # in which each candidate ran
    repeats: int = 0  # the timings beyond those that fix the times and the paces
    noise: Noise = GUESSED_NOISE  # as those show it

    def ranked(self, among: Iterable[str]) -> list[str]:
        """The candidates that ran, fastest first. Twins share their timings, and only the first is given."""
        first: dict[float, str] = {}
        for candidate in among:
            first.setdefault(self.times.get(candidate, math.inf), candidate)
        return [first[time] for time in sorted(first) if time < math.inf]

    def lead(self, first: str, second: str) -> float:
        """By how much `first` is faster, as a logarithm."""
        return math.log(self.times[second] / self.times[first])

    def error(self, candidate: str, usual: Noise) -> float:
        """The standard error of a candidate's log time, on a device whose noise is as a rule `usual`."""
        own = self.repeats / (self.repeats + _TRUST_IN_OTHERS)
        variance = own * self.noise.timing**2 + (1 - own) * usual.timing**2
        if self.heats[candidate] < ROBUST_HEATS:  # the pace may have changed in the middle of its heat
            variance += usual.pace**2
        return math.sqrt(variance / self.heats[candidate])

    def doubt(self, first: str, second: str, usual: Noise) -> float:
        """The standard error of `lead`."""
        return math.hypot(self.error(first, usual), self.error(second, usual))

    def winner(self, among: Collection[str], incumbents: Iterable[str], usual: Noise) -> str | None:
        """The best of `incumbents`, unless another candidate has shown itself faster. None if none ran."""

        def at_worst(candidate: str) -> float:
            """Its log time, less any luck that it may have had in its few heats."""
            return math.log(self.times[candidate]) + self.error(candidate, usual)

        if not (ranked := self.ranked(among)):
            return None
        best = min(ranked, key=at_worst)
        incumbent = min(self.ranked(c for c in incumbents if c in among), key=at_worst, default=best)
        margin = max(_WINNING_ERRORS * self.doubt(best, incumbent, usual), TIE)
        return best if self.lead(best, incumbent) > margin else incumbent


def standings_of(heats: Heats) -> Standings:
    """Fit log time = the candidate's own + the heat's pace. A cell that failed once has failed."""
    ran = {c: {heat: time for heat, time in own.items() if time < math.inf} for c, own in heats.items()}
    # Only a candidate that ran twice says anything of pace. Twins count once.
    distinct = {frozenset(own.items()): own for own in ran.values() if len(own) > 1}
    repeated = [{heat: math.log(time) for heat, time in own.items()} for own in distinct.values()]
    paces = _paces(repeated)
    times = {c: _middle_time(own, paces) if own == heats[c] else math.inf for c, own in ran.items()}
    counts = {candidate: len(own) for candidate, own in heats.items()}
    if (repeats := sum(map(len, repeated)) - len(repeated) - len(paces) + 1) <= 0 or not repeated:
        return Standings(times, counts)
    squares = sum(_squares([log - paces[heat] for heat, log in logs.items()]) for logs in repeated)
    noise = Noise(math.sqrt(squares / repeats), math.sqrt(_squares(paces.values()) / (len(paces) - 1)))
    return Standings(times, counts, repeats, noise)


def usual_noise(problems: Iterable[Standings]) -> Noise:
    """The noise of a typical problem; a guess, if no two candidates have met twice."""
    if not (found := [standings.noise for standings in problems if standings.repeats]):
        return GUESSED_NOISE
    return Noise(median(noise.timing for noise in found), median(noise.pace for noise in found))


def _paces(repeated: list[dict[int, float]]) -> dict[int, float]:
    """Each heat's pace, as a logarithm whose mean is zero, from the log times of some candidates."""
    if not repeated:
        return {}
    most_run = max(repeated, key=len)  # as a rule the baseline, which is in every heat
    usual = fmean(most_run.values())
    paces = {heat: log - usual for heat, log in most_run.items()}
    for _ in range(_SWEEPS):
        excess = defaultdict(list)
        for logs in repeated:
            own = _trimmed_mean([log - paces.get(heat, 0) for heat, log in logs.items()])
            for heat, log in logs.items():
                excess[heat].append(log - own)
        paces = {heat: _trimmed_mean(found) for heat, found in excess.items()}
    average = fmean(paces.values())
    return {heat: pace - average for heat, pace in paces.items()}


def _middle_time(own: Mapping[int, float], paces: Mapping[int, float]) -> float:
    first = next(iter(own.values()))  # taken out, so that a lone timing gives that very time
    return first * math.exp(_trimmed_mean([math.log(t / first) - paces.get(h, 0) for h, t in own.items()]))


def _trimmed_mean(values: list[float]) -> float:
    """The mean of the middle half, which a disturbed timing does not move."""
    cut = (len(values) + 1) // 4
    middle = sorted(values)[cut : len(values) - cut]
    return sum(middle) / len(middle)


def _squares(values: Collection[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values)
