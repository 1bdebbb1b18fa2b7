"""Collection from start to end: what is asked for, in which parts, and when to stop."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from operator import attrgetter

import numpy as np
from threadpoolctl import threadpool_limits

from mlgo import interrupts
from mlgo.benches.base import Bench, Offer
from mlgo.collect.grid import Grid
from mlgo.collect.progress import Budget, OnProgress, Progress, Summary
from mlgo.collect.recorder import Recorder
from mlgo.collect.search import GridCollector
from mlgo.errors import MlgoError
from mlgo.gemm.config import Candidate, Level
from mlgo.gemm.problem import Problem, dtypes_of, keys_of
from mlgo.store.records import Cell, Failure, Fault, Skip, Usage
from mlgo.store.standings import usual_noise
from mlgo.store.store import Store, Tally

# A large collection is made in parts, since planning grows faster than a grid does.
_MOST_PROBLEMS, _MOST_CELLS = 1500, 160_000
_LEAST_PART_S = 10  # less would go on loading and planning

Problems = Mapping[Problem, Usage]
Growth = Callable[[str, float], Problems]
"""Further problems of a data type, for a device whose best rate is so many flops a microsecond."""

_ByType = Mapping[str, Sequence[Candidate]]
_WAVE = 257  # further problems of each data type, a third of all that `general` may gain
_LEAST_WAVE_SHARE = 0.1  # of the budget, that must be left to start one
_BACKGROUND_SHARE = 0.1  # of the budget
_PROGRESS_S = 0.1  # between reports
_LEAST_MEASURING_S = 1.0  # that is left of a budget, however long very many problems take to enter
_MOST_FLOPS_A_US, _LEAST_US = 5e9, 0.02  # no device does better: 5 PFLOP/s, and 20 ns for a call

# Cells that a bench rules out are never measured. But training must know of them, so they are stored.
_RULED_OUT = Failure(Fault.INVALID, "`valid` turns it down, so it was not run", Skip.RULED_OUT)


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
    growth: Growth | None = None,
    is_network: bool = False,
    incumbents: Mapping[Problem, Candidate] = {},
) -> Summary:
    """Measure what `store` lacks of `problems`, within `seconds` and `max_measurements` cells.

    `background` problems get a share of that. Once `problems` are done, `growth` adds to them while the
    budget lasts. Those of a network get time by their shares of it. `incumbents` run in every heat.
    """
    budget = Budget(math.inf if seconds is None else seconds, max_measurements or math.inf, bench.clock)
    description = bench.describe()
    inspected = bench.inspect(dict.fromkeys([*problems, *(background or {})], ()))
    skipped = {problem: why for problem in problems if (why := inspected[problem].obstacle)}
    asked = {problem: usage for problem, usage in problems.items() if problem not in skipped}
    extra = {
        p: use for p, use in (background or {}).items() if p not in problems and not inspected[p].obstacle
    }
    offers = {problem.dtype: inspected[problem].offer for problem in (*asked, *extra)}
    defaults = {dtype: offer.default for dtype, offer in offers.items() if offer.default}
    summary = Summary(description.setup, store.register(description.setup, defaults), skipped=skipped)
    store.set_cautions(summary.setup_id, description.cautions)
    store.add(summary.setup_id, description.failures)
    summary.failures += description.failures
    fill = level == "exhaustive" and not budget.limited
    reporter = _ProgressReporter(summary, budget, progress)
    with (
        threadpool_limits(1),  # idle BLAS threads spin, which would slow a CPU device
        _recording_rules(bench, store, summary, asked),
        closing(Recorder(bench, store, summary, seed, reporter.tick)) as recorder,
    ):

        def collector_for(
            usage: Problems, candidates: Sequence[Candidate], of_network: bool
        ) -> GridCollector:
            grid = Grid(bench, usage, candidates, is_network=of_network, incumbents=incumbents)
            decide = grid.problems[0] not in extra
            return GridCollector(recorder, grid, summary, seed, retry_failed, decide)

        run = _Collection(bench, store, summary, budget, collector_for, asked, offers, level, is_network)
        for dtype in {problem.dtype for problem in extra}:  # whose builds then follow on without a pause
            bench.prepare([p for p in extra if p.dtype == dtype], offers[dtype].levels["rapid"])
        reporter.start([part.open().grid for part in run.parts] if fill else [])
        budget.leave_at_least(_LEAST_MEASURING_S)
        summary.complete = _run_parts(run.parts, budget.part(1 - _BACKGROUND_SHARE if extra else 1), fill)
        if growth and summary.complete:
            run.grow(growth, fill)
        # Once the problems asked for are done, the same command again must measure nothing.
        if extra and (summary.measured or not store.table(summary.setup_id, extra).times):
            run.measure_background(extra)
    for part in run.parts:
        run.count(part)
    standings = [x for part in run.parts if part.collector for x in part.collector.grid.standings]
    summary.noise = usual_noise(standings) if any(x.repeats for x in standings) else None
    bench.prepare((), ())
    summary.devices = bench.describe().devices
    summary.seconds = budget.elapsed
    return summary


class _Part:
    """Some problems of one data type. Opening it takes time, so a short budget leaves most parts closed."""

    def __init__(self, problems: list[Problem], candidates: int, opener: Callable[[], GridCollector]) -> None:
        self.problems, self.dtype, self.candidates = problems, problems[0].dtype, candidates
        self.collector: GridCollector | None = None
        self._opener = opener

    def open(self) -> GridCollector:
        self.collector = self.collector or self._opener()
        return self.collector


class _Collection:
    """The parts of the problems asked for, and the two ways in which other problems join them."""

    def __init__(
        self,
        bench: Bench,
        store: Store,
        summary: Summary,
        budget: Budget,
        collector_for: Callable[[Problems, Sequence[Candidate], bool], GridCollector],
        asked: Problems,
        offers: Mapping[str, Offer],
        level: Level,
        is_network: bool,
    ) -> None:
        self._bench, self._store, self._summary, self._budget = bench, store, summary, budget
        self._collector_for, self._asked, self._offers = collector_for, dict(asked), offers
        self._of_level = {dtype: offer.levels[level] for dtype, offer in offers.items()}
        self.parts = self._split(self._asked, self._of_level, is_network=is_network)

    def grow(self, growth: Growth, fill: bool) -> None:
        summary, budget = self._summary, self._budget
        for wave in _waves(self._bench, growth, [part.open().grid for part in self.parts]):
            if not (summary.complete and budget.seconds_left > _LEAST_WAVE_SHARE * budget.seconds):
                summary.complete = False
                return
            self._asked |= wave
            summary.grown += len(wave)
            self.parts = self._split(self._asked, self._of_level)
            summary.complete = _run_parts(self.parts, budget, fill)

    def measure_background(self, problems: Problems) -> None:
        """Time the usual candidates, and those that the trees might carry over from the other problems."""
        summary, budget, own = self._summary, self._budget, self._summary.measured
        shortlists = {dtype: dict.fromkeys(offer.levels["rapid"]) for dtype, offer in self._offers.items()}
        for part in self.parts:
            if part.collector:
                shortlists[part.dtype] |= dict.fromkeys(part.collector.grid.winners)
        share_s = min(budget.seconds * _BACKGROUND_SHARE, budget.seconds_left)
        parts = self._split(problems, {dtype: list(labels) for dtype, labels in shortlists.items()})
        _run_parts(parts, budget.inner(share_s, budget.cells_left), fill=False)
        summary.background = summary.measured - own

    def count(self, part: _Part) -> None:
        """Add what is known of a part to the summary."""
        summary = self._summary
        if part.collector:
            grid = part.collector.grid
            summary.cells += int((~grid.absent).sum())
            summary.unmeasured += int(grid.unmeasured.sum())
            untimed = [grid.problems[row] for row in np.flatnonzero(np.isinf(grid.best))]
            if grid.description.is_users:
                best = zip(grid.problems, grid.best.tolist(), strict=True)
                summary.impossible |= {p: time_us for p, time_us in best if _is_impossible(p, time_us)}
        else:
            summary.cells += len(part.problems) * part.candidates
            summary.unmeasured += sum(max(part.candidates - self._tally(p).cells, 0) for p in part.problems)
            untimed = [problem for problem in part.problems if not self._tally(problem).timings]
        summary.timed += len(part.problems) - len(untimed)
        summary.untimed += untimed

    def _split(self, usage: Problems, offered: _ByType, *, is_network: bool = False) -> list[_Part]:
        """The parts of each data type. The one with the fewest cells leads, so that short runs take turns."""
        parts = []
        for dtype in sorted({problem.dtype for problem in usage}):
            candidates = offered[dtype]
            problems = sorted((p for p in usage if p.dtype == dtype), key=attrgetter("shape"))
            count = math.ceil(len(problems) / min(_MOST_PROBLEMS, _MOST_CELLS // len(candidates) or 1))
            groups = [problems[number::count] for number in range(count)]
            if count > 1:
                groups.sort(key=lambda group: sum(self._tally(problem).cells for problem in group))
            for group in groups:
                opener = partial(self._open, group, usage, candidates, is_network)
                parts.append(_Part(group, len(candidates), opener))
            parts[-count].open()  # however short the budget, since opening enters its problems in the store
        return parts

    def _open(
        self, problems: list[Problem], usage: Problems, candidates: Sequence[Candidate], is_network: bool
    ) -> GridCollector:
        """Enter the problems of one part in the store, and start on their builds."""
        setup = self._summary.setup_id
        self._store.set_usage(setup, {p: self._asked[p] for p in problems if p in self._asked})
        collector = self._collector_for({p: usage[p] for p in problems}, candidates, is_network)
        grid = collector.grid
        self._store.set_baselines(setup, {p: c for p, c in grid.baselines.items() if c and c != grid.default})
        if unfinished := [grid.problems[row] for row in grid.unfinished_rows]:
            self._bench.prepare(unfinished, grid.candidates)
        return collector

    def _tally(self, problem: Problem) -> Tally:
        return self._tallies.get(problem) or Tally()

    @cached_property
    def _tallies(self) -> dict[Problem, Tally]:
        return self._store.tallies(self._summary.setup_id)


def _is_impossible(problem: Problem, time_us: float) -> bool:
    return time_us < max(problem.flops / _MOST_FLOPS_A_US, _LEAST_US)


def _run_parts(parts: Sequence[_Part], budget: Budget, fill: bool) -> bool:
    """Measure, and say whether nothing worthwhile is left. What has hung before comes after all else."""
    if not _take_turns(parts, budget, fill):
        return False
    return _take_turns([part for part in parts if part.open().admit_hung()], budget, fill)


def _take_turns(parts: Sequence[_Part], budget: Budget, fill: bool) -> bool:
    """Run the parts in turn. What one leaves unspent goes to those after it, and then round again."""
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


def _shares(parts: Sequence[_Part], budget: Budget) -> Iterator[tuple[_Part, Budget]]:
    """Each part's budget. Data types share by their numbers of problems, and so do the parts of each."""
    rest = _size(parts)
    for dtype in dict.fromkeys(part.dtype for part in parts):
        alike = [part for part in parts if part.dtype == dtype]
        of_type = budget.part(_size(alike) / rest)
        rest -= _size(alike)
        for number, part in enumerate(alike):
            least = _LEAST_PART_S / max(of_type.seconds_left, _LEAST_PART_S)
            yield part, of_type.part(max(len(part.problems) / _size(alike[number:]), least))


def _size(parts: Sequence[_Part]) -> int:
    return sum(len(part.problems) for part in parts)


def _waves(bench: Bench, growth: Growth, grids: Sequence[Grid]) -> Iterator[Problems]:
    """The further problems, a part at a time, so that a budget that ends leaves few of them half known."""
    rates: dict[str, float] = {}
    for grid in grids:
        rate = float(np.max([problem.flops for problem in grid.problems] / grid.best))
        rates[grid.problems[0].dtype] = max(rate, rates.get(grid.problems[0].dtype, 0))
    further = [list(growth(dtype, rate).items()) for dtype, rate in rates.items()]
    known = {problem for grid in grids for problem in grid.problems}
    for start in range(0, max(map(len, further), default=0), _WAVE):
        wave = {p: usage for alike in further for p, usage in alike[start : start + _WAVE] if p not in known}
        inspected = bench.inspect(dict.fromkeys(wave, ()))
        yield {problem: usage for problem, usage in wave.items() if not inspected[problem].obstacle}


@contextmanager
def _recording_rules(bench: Bench, store: Store, summary: Summary, asked: Problems) -> Iterator[None]:
    """Store what a bench rules out: first, since its rules may have changed, and last, for new problems."""
    if not bench.describe().is_users:
        yield
        return
    known = [*dict.fromkeys((*store.tallies(summary.setup_id), *asked))]
    keys_of(known)
    for dtype in dtypes_of(known):
        store.set_rules(summary.setup_id, dtype, bench.rules([p for p in known if p.dtype == dtype]))
    _record_rules(bench, store, summary)
    try:
        yield
    except BaseException:
        with suppress(MlgoError):  # the bench may be lost
            _record_rules(bench, store, summary)
        raise
    _record_rules(bench, store, summary)


def _record_rules(bench: Bench, store: Store, summary: Summary) -> None:
    """Store the rules on the problems that were measured. On any other, it would seem that nothing runs."""
    setup = summary.setup_id
    times = store.heats(setup, store.tallies(setup))
    listed = {p: x.offer.levels["exhaustive"] for p, x in bench.inspect(dict.fromkeys(times, ())).items()}
    inspected = bench.inspect(listed)
    usage = bench.describe().usage
    if usage is not None:  # it cannot say what runs on a problem that it has not met
        times = {p: row for p, row in times.items() if p in usage and not inspected[p].obstacle}
    cells = [Cell(p, c, _RULED_OUT) for p in times for c in listed[p] if c not in inspected[p].forms]
    with store.together(write=True):
        store.set_ruled_out(setup, times, cells)
        store.set_unlisted(setup, {label for p, row in times.items() for label in row.keys() - listed[p]})
        store.set_baselines(setup, {p: x.baseline for p, x in inspected.items() if x.baseline})
    summary.ruled_out = len(cells)


class _ProgressReporter:
    """Tells the caller how far a run is: through its limits or, if it has none, through the grids to fill."""

    def __init__(self, summary: Summary, budget: Budget, report: OnProgress | None) -> None:
        self._summary, self._budget, self._report = summary, budget, report
        self._grids: list[Grid] = []
        self._missing, self._due = 0, 0.0

    def start(self, grids: list[Grid]) -> None:
        self._grids = grids
        self._missing = self._count()
        self.tick()

    def tick(self) -> None:
        budget = self._budget
        if not self._report or (elapsed := budget.elapsed) < self._due:
            return
        self._due = elapsed + _PROGRESS_S
        filled = 1 - self._count() / self._missing if self._missing else 0
        done = min(max(filled, elapsed / budget.seconds, budget.measured / budget.cells), 1)
        left = elapsed * (1 - done) / done if done else None  # with a budget, that is what is left of it
        self._report(Progress(self._summary.setup, self._summary.measured, done, left))

    def _count(self) -> int:
        return sum(int(grid.unmeasured.sum()) for grid in self._grids)
