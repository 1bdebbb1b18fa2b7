"""Collection from start to end: what is asked for, in which parts, and when to stop."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from operator import attrgetter

import numpy as np

from mlgo import interrupts
from mlgo.benches.base import Bench
from mlgo.collect.drift import DriftMonitor
from mlgo.collect.grid import Grid
from mlgo.collect.progress import Budget, OnProgress, ProgressReporter, Summary
from mlgo.collect.search import BackgroundWriter, GridCollector, Recorder
from mlgo.errors import MlgoError
from mlgo.gemm.config import Candidate
from mlgo.gemm.problem import Problem
from mlgo.options import Level
from mlgo.store.records import Cell, Failure, Fault, Usage
from mlgo.store.store import Store, Tallies

Opener = Callable[[list[Problem]], GridCollector]

_MOST_PROBLEMS, _MOST_CELLS = 1500, 160_000
_LEAST_PART_S = 10  # less would go on loading and planning

Problems = Mapping[Problem, Usage]
Growth = Callable[[str, float], Problems]
"""Further problems of a data type, for a device whose best rate is so many flops a microsecond."""
_Offer = Callable[[str], Sequence[Candidate]]  # by data type

_WAVE = 257  # further problems of each data type, a third of all that `general` may gain
_LEAST_WAVE_SHARE = 0.1  # of the budget, that must be left to start one
_LEAST_MEASURING_S = 1.0  # that is left of a budget, however long very many problems take to enter

RULED_OUT = Failure(Fault.INVALID, "`valid` turns it down, so it was not run")


# § A large collection is made in parts, since planning grows faster than a grid does.


class Part:
    """Some problems of one data type. Opening it takes time, so a short budget leaves most parts closed."""

    def __init__(self, problems: list[Problem], candidates: int, opener: Opener) -> None:
        self.problems, self.dtype = problems, problems[0].dtype
        self._candidates, self._opener = candidates, opener
        self._collector: GridCollector | None = None

    @property
    def is_open(self) -> bool:
        return self._collector is not None

    def open(self) -> GridCollector:
        self._collector = self._collector or self._opener(self.problems)
        return self._collector

    def count_into(self, summary: Summary, tallies: Tallies) -> None:
        if self._collector:
            grid = self._collector.grid
            summary.cells += int((~grid.absent).sum())
            summary.unmeasured += int(grid.unmeasured.sum())
            untimed = [grid.problems[row] for row in np.flatnonzero(np.isinf(grid.best))]
        else:
            summary.cells += len(self.problems) * self._candidates
            summary.unmeasured += sum(max(self._candidates - tallies.cells(p), 0) for p in self.problems)
            untimed = [problem for problem in self.problems if not tallies.timings(problem)]
        summary.timed += len(self.problems) - len(untimed)
        summary.untimed += untimed


def split(problems: list[Problem], candidates: int, tallies: Tallies, opener: Opener) -> list[Part]:
    """Problems of one data type. The part with the fewest cells leads, so that short runs take turns."""
    count = math.ceil(len(problems) / min(_MOST_PROBLEMS, _MOST_CELLS // candidates or 1))
    ordered = sorted(problems, key=attrgetter("shape"))
    groups = [ordered[number::count] for number in range(count)]
    if count > 1:
        groups.sort(key=lambda group: sum(map(tallies.cells, group)))
    parts = [Part(group, candidates, opener) for group in groups]
    parts[0].open()  # however short the budget, since opening enters its problems in the store
    return parts


def run_parts(parts: Sequence[Part], budget: Budget, fill: bool) -> bool:
    """Whether nothing worthwhile is left. What has hung before comes after all else."""
    if not _take_turns(parts, budget, fill):
        return False
    return _take_turns([part for part in parts if part.open().admit_hung()], budget, fill)


def _take_turns(parts: Sequence[Part], budget: Budget, fill: bool) -> bool:
    """What one part leaves unspent goes to those after it, and then round again."""
    while parts:
        before = budget.measured
        parts = [
            part
            for part, share in _shares(parts, budget)
            if not (share.seconds_left and part.open().run(share, fill))
        ]
        if budget.spent or budget.measured == before:
            break
    return not parts


def _shares(parts: Sequence[Part], budget: Budget) -> Iterator[tuple[Part, Budget]]:
    """Data types share by their numbers of problems. So do the parts of each, as far as its time goes."""
    rest = _size(parts)
    for dtype in dict.fromkeys(part.dtype for part in parts):
        alike = [part for part in parts if part.dtype == dtype]
        of_type = budget.part(_size(alike) / rest)
        rest -= _size(alike)
        for number, part in enumerate(alike):
            least = _LEAST_PART_S / max(of_type.seconds_left, _LEAST_PART_S)
            yield part, of_type.part(max(len(part.problems) / _size(alike[number:]), least))


def _size(parts: Sequence[Part]) -> int:
    return sum(len(part.problems) for part in parts)


# § Collection from start to end: what is asked for, in which parts, and when to stop.


@interrupts.deferred()  # the writer's thread shares its locks and the store's
def collect(
    bench: Bench,
    store: Store,
    problems: Problems,
    *,
    level: Level = "normal",
    seconds: float | None = None,
    max_measurements: int | None = None,
    seed: int = 0,
    retry_failed: bool = False,
    progress: OnProgress | None = None,
    background: Problems | None = None,
    background_share: float = 0.2,
    growth: Growth | None = None,
    is_network: bool = False,
) -> Summary:
    """Measure what `store` lacks of `problems`, within `seconds` and `max_measurements` cells.

    `background` problems get their share of what may be spent or, with no limit, of the cells measured.
    Once `problems` are done, `growth` adds to them while the budget lasts.
    Those of a network get time by their shares of it.
    """
    budget = Budget(*(math.inf if limit is None else limit for limit in (seconds, max_measurements)))
    bench.expect_end(budget.deadline)
    bench.expect([*problems, *(background or {})], level)
    skipped = {problem: reason for problem in problems if (reason := bench.obstacle(problem))}
    asked = {problem: usage for problem, usage in problems.items() if problem not in skipped}
    extra = _runnable(bench, background or {}, besides=problems)
    defaults = {
        dtype: label for dtype in {p.dtype for p in (*asked, *extra)} if (label := bench.default(dtype))
    }
    summary = Summary(bench.setup, store.register(bench.setup, defaults), skipped=skipped)
    store.set_cautions(summary.setup_id, bench.cautions)
    fill = level == "exhaustive" and not budget.limited
    reporter = ProgressReporter(summary, budget, progress)

    with (
        recording_validity(bench, store, summary, level),
        BackgroundWriter(store, summary.setup_id) as writer,
    ):
        recorder = Recorder(bench.monitored(DriftMonitor), store, writer, summary, reporter.tick)
        collector_for = partial(
            GridCollector, recorder, summary=summary, seed=seed, retry_failed=retry_failed
        )
        run = _Collection(bench, store, summary, budget, collector_for, asked, level, is_network)
        for dtype in {problem.dtype for problem in extra}:  # whose builds then follow on without a pause
            bench.prepare([p for p in extra if p.dtype == dtype], bench.candidates(dtype, "rapid"))
        reporter.start([part.open().grid for part in run.parts] if fill else [])
        budget.leave_at_least(_LEAST_MEASURING_S)

        summary.complete = run_parts(run.parts, budget.part(1 - background_share if extra else 1), fill)
        if growth and summary.complete:
            run.grow(growth, fill)
        # Once the problems asked for are done, the same command again must measure nothing.
        if extra and (summary.measured or not store.table(summary.setup_id, extra).times):
            run.measure_background(extra, background_share)

    for part in run.parts:
        part.count_into(summary, run.tallies)
    bench.rest()
    bench.expect_end(math.inf)
    summary.devices = bench.devices
    summary.seconds = budget.elapsed
    return summary


class _Collection:
    """The parts of the problems asked for, and the two ways in which other problems join them."""

    def __init__(
        self,
        bench: Bench,
        store: Store,
        summary: Summary,
        budget: Budget,
        collector_for: Callable[[Grid], GridCollector],
        asked: Problems,
        level: Level,
        is_network: bool,
    ) -> None:
        self._bench, self._store, self._summary, self._budget = bench, store, summary, budget
        self._collector_for, self._asked, self._level = collector_for, dict(asked), level
        self._of_level = partial(bench.candidates, level=level)
        self.tallies = Tallies(store, summary.setup_id)
        self.parts = self._split(self._asked, self._of_level, is_network=is_network)

    def grow(self, growth: Growth, fill: bool) -> None:
        summary, budget = self._summary, self._budget
        grids = [part.open().grid for part in self.parts]
        for wave in _waves(self._bench, growth, grids, self._level):
            if not (summary.complete and budget.seconds_left > _LEAST_WAVE_SHARE * budget.seconds):
                summary.complete = False
                return
            self._asked |= wave
            summary.grown += len(wave)
            self.parts = self._split(self._asked, self._of_level)
            summary.complete = run_parts(self.parts, budget, fill)

    def measure_background(self, problems: Problems, share: float) -> None:
        summary, budget = self._summary, self._budget
        own, cells = summary.measured, budget.cells_left
        grids = [part.open().grid for part in self.parts if part.is_open]
        if not budget.limited:
            known = sum(int((~np.isnan(grid.times)).sum()) for grid in grids)
            cells = round(known * share / (1 - share))
        share_s = min(budget.seconds * share, budget.seconds_left)
        parts = self._split(problems, partial(_shortlist, self._bench, grids))
        run_parts(parts, Budget(share_s, cells, within=budget), fill=False)
        summary.background = summary.measured - own

    def _split(self, usage: Problems, offer: _Offer, *, is_network: bool = False) -> list[Part]:
        opener, parts = partial(self._open, usage, offer, is_network), []
        for dtype in sorted({problem.dtype for problem in usage}):
            alike = [problem for problem in usage if problem.dtype == dtype]
            parts += split(alike, len(offer(dtype)), self.tallies, opener)
        return parts

    def _open(
        self, usage: Problems, offer: _Offer, is_network: bool, problems: list[Problem]
    ) -> GridCollector:
        """Enter the problems of one part in the store, and start on their builds."""
        bench, setup, dtype = self._bench, self._summary.setup_id, problems[0].dtype
        self._store.set_usage(setup, {p: self._asked[p] for p in problems if p in self._asked})
        default, baselines = bench.default(dtype), ((p, bench.baseline(p)) for p in problems)
        self._store.set_baselines(setup, {p: label for p, label in baselines if label and label != default})
        grid = Grid(bench, {p: usage[p] for p in problems}, offer(dtype), is_network=is_network)
        collector = self._collector_for(grid)
        bench.prepare([grid.problems[row] for row in grid.unfinished_rows], grid.candidates)
        return collector


def _runnable(bench: Bench, problems: Problems, besides: Container[Problem]) -> dict[Problem, Usage]:
    return {p: usage for p, usage in problems.items() if p not in besides and not bench.obstacle(p)}


def _waves(bench: Bench, growth: Growth, grids: Sequence[Grid], level: Level) -> Iterator[Problems]:
    """The further problems, a part at a time, so that a budget that ends leaves few of them half known."""
    rates: dict[str, float] = {}
    for grid in grids:
        rate = float(np.max([problem.flops for problem in grid.problems] / grid.best))
        rates[grid.problems[0].dtype] = max(rate, rates.get(grid.problems[0].dtype, 0))
    further = [list(growth(dtype, rate).items()) for dtype, rate in rates.items()]
    known = {problem for grid in grids for problem in grid.problems}
    for start in range(0, max(map(len, further), default=0), _WAVE):
        wave = {problem: usage for alike in further for problem, usage in alike[start : start + _WAVE]}
        bench.expect(list(wave), level)
        yield _runnable(bench, wave, besides=known)


def _shortlist(bench: Bench, grids: Sequence[Grid], dtype: str) -> list[Candidate]:
    """For other shapes: the usual candidates, and those that the trees might carry there from `grids`."""
    winners = (winner for grid in grids if grid.problems[0].dtype == dtype for winner in grid.winners)
    return list(dict.fromkeys((*bench.candidates(dtype, "rapid"), *winners)))


# § Cells that a bench rules out are never measured. But training must know of them, so they are stored.


@contextmanager
def recording_validity(bench: Bench, store: Store, summary: Summary, level: Level) -> Iterator[None]:
    """Before collecting, since the rules may have been edited; and after, for the problems that are new."""
    if not bench.traits.rules_out:
        yield
        return
    _record(bench, store, summary, level)
    try:
        yield
    except BaseException:
        with suppress(MlgoError):  # the bench may be lost
            _record(bench, store, summary, level)
        raise
    _record(bench, store, summary, level)


def _record(bench: Bench, store: Store, summary: Summary, level: Level) -> None:
    """Only on problems that have been measured: on any other, it would seem that nothing runs."""
    times, setup = store.table(summary.setup_id).times, summary.setup_id
    bench.expect(list(times), level)
    listed = cache(lambda dtype: bench.candidates(dtype, level))
    cells = [
        Cell(problem, candidate, RULED_OUT)
        for problem in times
        for candidate in listed(problem.dtype)
        if bench.form(problem, candidate) is None
    ]
    with store.database.transaction(write=True):
        store.remove_failures(setup, RULED_OUT)
        store.add(setup, cells)
        store.set_baselines(setup, {p: baseline for p in times if (baseline := bench.baseline(p))})
    known = {(problem.dtype, label) for problem, row in times.items() for label in row}
    summary.ruled_out = len(cells)
    summary.unlisted = {label for dtype, label in known if label not in listed(dtype)}
