"""Is the file worth shipping? The network's GEMM time three ways, and what the figures leave out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from mlgo.report.noise import ASSUMED
from mlgo.report.survey import Pick, Row, Survey, margin_us
from mlgo.timings.setup import Setup
from mlgo.wording import count, duration, percent, ratio, shape

Outcome = Literal["gain", "noise", "none", "loss", "unknown"]

_LEAST = 0.005  # a change that would be written as 1.00x


@dataclass(frozen=True, slots=True)
class Totals:
    """Over the same problems, each as often as the network runs it."""

    baseline_us: float
    file_us: float
    best_us: float
    noise_us: float
    problems: int
    calls: int

    @property
    def gain(self) -> float:
        return self.baseline_us / self.file_us

    @property
    def outcome(self) -> Outcome:
        if abs(self.gain - 1) < _LEAST:
            return "none"
        if abs(self.baseline_us - self.file_us) <= self.noise_us:
            return "noise"
        return "gain" if self.gain > 1 else "loss"


@dataclass(frozen=True, slots=True)
class Verdict:
    totals: Totals | None  # None if no problem has both times
    outcome: Outcome
    headline: str
    times: str
    context: list[str]
    gaps: list[str]  # what was left out, or failed

    @property
    def sentences(self) -> list[str]:
        return [self.headline, self.times, *self.gaps, *self.context]


def judge(survey: Survey, setup: Setup) -> Verdict:
    dtype, gaps = survey.entry.dtype, list(_gaps(survey))
    if not (totals := _totals(survey.rows)):
        headline = f"For {dtype}, the gain over {_name(survey)} is unknown."
        times = f"No problem has a time both with {_name(survey)} and with the file's choice."
        return Verdict(None, "unknown", headline, times, [_whose(survey, setup)], gaps)
    calls = f" in {count(totals.calls, 'call')}" if totals.calls != totals.problems else ""
    times = (
        f"GEMM time of {count(totals.problems, 'problem')}{calls}: {duration(totals.baseline_us)} with "
        f"{_name(survey)}, {duration(totals.file_us)} with the file, {duration(totals.best_us)} with the "
        "best measured."
    )
    context = [_whose(survey, setup), *_context(survey, totals)]
    return Verdict(totals, totals.outcome, f"For {dtype}, {_headline(survey, totals)}.", times, context, gaps)


def _totals(all_rows: Sequence[Row]) -> Totals | None:
    if not (rows := [row for row in all_rows if row.gain]):
        return None

    def total(pick: Callable[[Row], Pick]) -> float:
        return sum(row.usage.count * (pick(row).time_us or 0) for row in rows)

    return Totals(
        baseline_us=total(lambda row: row.baseline),
        file_us=total(lambda row: row.chosen),
        best_us=total(lambda row: row.best),
        noise_us=margin_us(rows),
        problems=len(rows),
        calls=sum(row.usage.count for row in rows),
    )


def _name(survey: Survey) -> str:
    return "the default config" if survey.is_default else "the best single candidate"


def _headline(survey: Survey, totals: Totals) -> str:
    name, gain = _name(survey), ratio(totals.gain)
    claim = {
        "gain": f"the file gains {gain} over {name}",
        "noise": f"there is no clear gain over {name}: {gain} is within the noise",
        "none": f"there is no gain over {name}: the file is just as fast, {gain}",
        "loss": f"there is no gain over {name}: the file is slower, {gain}",
    }[totals.outcome]
    compared, asked = totals.problems, len(survey.rows)
    return claim if compared == asked else f"{claim} ({compared:,} of {asked:,} problems compared)"


def _whose(survey: Survey, setup: Setup) -> str:
    label = survey.baseline or "none"
    if survey.is_default:
        stand_in = setup.times_our_kernels and survey.entry.reader == "acl"
        kernels = ", and these kernels are only a stand-in for its own" if stand_in else ""
        return f"The default is mlgo's untuned config, {label}. ACL's own choice was not timed{kernels}."
    source = "A table has" if setup.is_table else "These timings have"
    return (
        f"{source} no default, so the baseline is the best single candidate, {label}, chosen with hindsight."
    )


def _context(survey: Survey, totals: Totals) -> Iterator[str]:
    noise = f"{percent(totals.noise_us / totals.baseline_us)} of the baseline's time"
    if totals.noise_us and survey.noise.known:
        yield f"Noise and drift could explain a difference of {duration(totals.noise_us)}, or {noise}."
    elif totals.noise_us:
        yield f"No raw samples show the noise. Errors of {ASSUMED * 100:g} % could explain {noise}."
    if not survey.asked:
        yield "No network was named when these were timed, so every problem counts once."
    cells = sum(len(survey.times.get(row.problem, ())) for row in survey.rows)
    grid = len(survey.rows) * len({label for row in survey.times.values() for label in row})
    if cells < grid:
        yield f"{cells:,} of {grid:,} cells were measured, so a faster candidate may have been missed."
    if barred := [reason for reason in survey.entry.left_out if reason != "never ran"]:
        yield f"The best measured includes candidates that {' or that '.join(barred)}; the file does not."
    if unseen := survey.entry.scores.unseen:
        gain = f", and {ratio(unseen.gain)} the default's speed" if unseen.gain else ""
        yield f"On problems that they never saw, the trees reach {percent(unseen.mean)} of the best{gain}."


def _gaps(survey: Survey) -> Iterator[str]:
    causes: dict[str, list[Row]] = {}
    for row in survey.rows:
        if cause := _gap(row, _name(survey)):
            causes.setdefault(cause, []).append(row)
    flops = sum(row.usage.count * row.problem.flops for row in survey.rows)
    for cause, rows in sorted(causes.items()):
        share = sum(row.usage.count * row.problem.flops for row in rows) / flops
        largest = max(rows, key=lambda row: row.problem.flops).problem
        example = f"{'such as ' * (len(rows) > 1)}{shape(largest)}"
        yield cause.format(f"{count(len(rows), 'problem')} ({example}; {percent(share)} of the arithmetic)")


def _gap(row: Row, baseline: str) -> str | None:
    if not row.best.time_us:
        return "Left out: {} on which no candidate has a time."
    if row.chosen.failed:
        counted = ", and counts as the slowest time there" if row.gain else ""
        return f"The file's choice FAILED on {{}}{counted}."
    if not row.chosen.time_us:
        return "Left out: {} on which the file's choice was not measured."
    if not row.baseline.time_us:
        return (
            f"Left out: {{}} on which {baseline} {'failed' if row.baseline.failed else 'was not measured'}."
        )
    return None
