"""How well choices do on a table of times. A share is best time ÷ chosen time, so 1 is perfect."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from mlgo.document import ADDED
from mlgo.gemm.problem import Problem

Times: TypeAlias = Mapping[Problem, Mapping[str, float]]
Choices: TypeAlias = Mapping[Problem, str]

FAILURE_REGRET = 2.0  # a failure counts as exp(this) times its row's best, or as the slowest if that is worse
WORST_NAMED = 5
VARYING = "the bench's own choice"  # stands for a label where the baseline varies by problem
_DIGITS = 5  # so that no stored figure shows the last bits of a platform's logarithm


@dataclass(frozen=True)
class Shortfall:
    problem: Problem
    chosen: str
    best: str
    share: float


@dataclass(frozen=True)
class Score:
    """Shares of best over `problems` problems."""

    mean: float  # geometric
    p5: float
    worst: float
    worst_problems: tuple[Shortfall, ...]
    problems: int
    failed: int
    unmeasured: int  # further problems, left out because the table has no time for the choice
    floor: float  # the mean if those too count as the slowest of their rows
    gain: float | None  # the baseline's time ÷ the chosen time, as a geometric mean; None with no baseline


@dataclass(frozen=True)
class NamedScore:
    """The score of something that needs no tree: one candidate, or the baselines."""

    candidate: str
    score: Score


@dataclass(frozen=True)
class Scores:
    unseen: Score | None  # cross-validated by problem; None where there are too few problems for that
    measured: Score | None  # on the training problems, so no guide to any other
    single: NamedScore | None  # the best one candidate, chosen with hindsight
    default: NamedScore | None
    problems: int
    candidates: int
    cells: int
    # The mean that the truly best choices would get on these timings; None unless their noise is known.
    perfect: float | None = field(default=None, metadata=ADDED)

    @property
    def sparse(self) -> bool:
        """Whether "best" is only the best of the cells measured."""
        return self.cells < self.problems * self.candidates


def score(times: Times, choices: Choices, baselines: Choices | None = None) -> Score | None:
    """The score of `choices`; None if none of them can be scored."""
    scored: list[tuple[float, Problem]] = []
    floors: list[float] = []
    gains: list[float] = []
    failed = 0
    for problem, chosen in choices.items():
        row = times[problem]
        if (share := share_of_best(row, chosen)) is None:
            continue
        floors.append(share)
        if chosen in row:
            fastest = min(row.values())
            failed += row[chosen] == math.inf
            scored.append((share, problem))
            if baselines and (before := row.get(baselines.get(problem, ""), math.inf)) < math.inf:
                gains.append(before / fastest * share)
    if not scored:
        return None
    scored.sort()
    shares = [share for share, _ in scored]
    named = [Shortfall(p, choices[p], _best(times[p]), round(x, _DIGITS)) for x, p in scored[:WORST_NAMED]]
    below, part = divmod(0.05 * (len(shares) - 1), 1)
    low, high = shares[int(below)], shares[min(int(below) + 1, len(shares) - 1)]
    return Score(
        mean=_geometric_mean(shares),
        p5=round(low + part * (high - low), _DIGITS),
        worst=named[0].share,
        worst_problems=tuple(s for s in named if s.share < 1),
        problems=len(shares),
        failed=failed,
        unmeasured=len(floors) - len(shares),
        floor=_geometric_mean(floors),
        gain=_geometric_mean(gains) if gains else None,
    )


def share_of_best(row: Mapping[str, float], chosen: str) -> float | None:
    """A choice's share, as the slowest's if it was not measured. None unless two were tried and one ran."""
    if len(row) < 2 or not (ran := [time for time in row.values() if time < math.inf]):
        return None
    return min(ran) / min(row.get(chosen, max(ran)), _failure_time(min(ran), max(ran)))


def _best(row: Mapping[str, float]) -> str:
    return min(row, key=lambda label: (row[label], label))


def _failure_time(fastest: float, slowest: float) -> float:
    """What a failure counts as, in a row whose other times have this range."""
    return max(slowest, fastest * math.exp(FAILURE_REGRET))


def named_score(times: Times, choices: Choices, baselines: Choices) -> NamedScore | None:
    if not (result := score(times, choices, baselines)):
        return None
    label, *others = set(choices.values())
    return NamedScore(VARYING if others else label, result)


def best_single(times: Times) -> str | None:
    """The candidate with the best mean share, if it counts as the slowest where it was not measured."""
    saved: dict[str, float] = {}
    for row in times.values():
        if ran := [time for time in row.values() if time < math.inf]:
            slowest, failure = max(ran), _failure_time(min(ran), max(ran))
            for label, time in row.items():
                saved[label] = saved.get(label, 0) + math.log(slowest / min(time, failure))
    return min(saved, key=lambda label: (-round(saved[label], 9), label), default=None)


def summarise(times: Times, *, unseen: Choices, measured: Choices, baselines: Choices) -> Scores:
    single = best_single(times)
    return Scores(
        unseen=score(times, unseen, baselines),
        measured=score(times, measured, baselines),
        single=named_score(times, dict.fromkeys(times, single) if single else {}, baselines),
        default=named_score(times, baselines, baselines),
        problems=len(times),
        candidates=len({label for row in times.values() for label in row}),
        cells=sum(map(len, times.values())),
    )


def _geometric_mean(values: Iterable[float]) -> float:
    logs = [math.log(value) for value in values]
    return round(math.exp(math.fsum(logs) / len(logs)), _DIGITS)
