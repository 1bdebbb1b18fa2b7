"""What the store says of a model's choices, problem by problem."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from mlgo.gemm.problem import Problem
from mlgo.heuristics.model import Entry
from mlgo.heuristics.scores import VARYING, Times, best_single
from mlgo.report.noise import Noise, estimate
from mlgo.timings.records import Cell, Failure, Fault, Table, Timing, Usage
from mlgo.timings.store import Store

_SIGMAS = 2  # a 95 % bound on chance, and about the luck of the fastest among a few dozen equals


@dataclass(frozen=True, slots=True)
class Pick:
    """A candidate on one problem. One that was not measured has neither a time nor a failure."""

    label: str
    time_us: float | None = None
    error_us: float = 0.0
    failed: bool = False


@dataclass(frozen=True, slots=True)
class Row:
    problem: Problem
    usage: Usage
    baseline: Pick
    chosen: Pick  # if it failed, it has the slowest time of its row, as in every score
    best: Pick

    @property
    def gain(self) -> float | None:
        """None unless the baseline and the choice both have a time."""
        before, after = self.baseline.time_us, self.chosen.time_us
        return before / after if before and after else None

    @property
    def cost_us(self) -> float:
        """Of all its calls, with the file."""
        return self.usage.count * (self.chosen.time_us or 0)

    @property
    def clear(self) -> bool:
        """Whether the gain, or the loss, is beyond the noise."""
        return abs(self.cost_us * ((self.gain or 1) - 1)) > margin_us([self])


def margin_us(rows: Iterable[Row]) -> float:
    """The greatest difference between the baseline's total and the file's that noise could explain.

    Chance errors partly cancel. But each choice was made for its low time, so its luck adds up in full.
    """
    # One timing serves all candidates of equal form, and cannot differ from itself.
    errors = [
        (row.usage.count * row.baseline.error_us, row.usage.count * row.chosen.error_us)
        for row in rows
        if row.baseline.time_us != row.chosen.time_us
    ]
    chance, luck = math.hypot(*chain.from_iterable(errors)), sum(chosen for _, chosen in errors)
    return _SIGMAS * (chance + luck)


@dataclass(frozen=True, slots=True)
class Survey:
    """Of one data type."""

    entry: Entry
    times: Times  # of every problem, asked for or not
    rows: list[Row]  # the problems asked for, the costliest first
    asked: bool  # False if none was, so that `rows` has them all, counted once
    baseline: str
    is_default: bool  # otherwise the baseline is the best single candidate
    noise: Noise
    failures: Mapping[Fault, Sequence[Cell]]


def survey(store: Store, setup: int, table: Table, entry: Entry) -> Survey:
    times = {problem: row for problem, row in table.times.items() if problem.dtype == entry.dtype}
    asked = {problem: usage for problem, usage in table.usage.items() if problem.dtype == entry.dtype}
    usages = asked or dict.fromkeys(times, Usage())
    own = {problem: times.get(problem, {}) for problem in usages}
    baseline = table.defaults.get(entry.dtype) or best_single(own) or ""
    baselines = table.baselines(own)
    if len(set(baselines.values())) > 1:
        baseline = VARYING
    labels = {p: (baselines.get(p, baseline), entry.choose(p) or "", _winner(row)) for p, row in own.items()}

    timings: dict[tuple[Problem, str], Timing] = {}
    failures = defaultdict(list)
    with store.database.transaction():
        for problem, row in times.items():
            # Reading every cell in full would take longer than all the rest of the report.
            shown = labels.get(problem, ())
            for label in (label for label, time_us in row.items() if time_us == math.inf or label in shown):
                if isinstance(result := store.result(setup, problem, label), Failure):
                    failures[result.fault].append(Cell(problem, label, result))
                else:
                    timings[problem, label] = result
    noise = estimate(timings.values(), [slowdown for _, slowdown in store.drift(setup)])

    def pick(problem: Problem, label: str, penalty_us: float | None = None) -> Pick:
        if timing := timings.get((problem, label)):
            return Pick(label, timing.time_us, noise.error_us(timing))
        return Pick(label, penalty_us, failed=True) if label in own[problem] else Pick(label)

    rows = []
    for problem, (before, chosen, best) in labels.items():
        slowest = max(filter(math.isfinite, own[problem].values()), default=None)
        picks = pick(problem, before), pick(problem, chosen, slowest), pick(problem, best)
        rows.append(Row(problem, usages[problem], *picks))
    rows.sort(key=lambda row: -row.cost_us)
    return Survey(entry, times, rows, bool(asked), baseline, entry.dtype in table.defaults, noise, failures)


def _winner(row: Mapping[str, float]) -> str:
    """Empty if nothing ran."""
    time_us, label = min(((time_us, label) for label, time_us in row.items()), default=(math.inf, ""))
    return label if time_us < math.inf else ""
