"""The farm's devices of one setup, as one bench."""

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import replace
from functools import cache

from mlgo.collect.farm.crew import Crew
from mlgo.collect.farm.dispatcher import Dispatcher
from mlgo.collect.farm.station import Inspection, Introduction, Station
from mlgo.gemm.candidate import Candidate
from mlgo.gemm.problem import Problem
from mlgo.options import Level
from mlgo.timings.bench import Bench, Monitor, Request
from mlgo.timings.records import Cell

_FORMS_PER_TRIP = 8000
_BARE_GEMMS = (
    "A farm races bare GEMMs. For the real layers and acl_tuner.csv, run `mlgo verify` on one device."
)


class Fleet(Bench):
    """Any device answers a question, and the answers are kept. All of them share the measuring."""

    def __init__(self, bench: Introduction, crew: Crew) -> None:
        self.setup, self.traits = bench.setup, replace(bench.traits, runs_layers=False)
        self.remarks = [*bench.remarks, _BARE_GEMMS] if bench.traits.runs_layers else bench.remarks
        self.warnings, self.cautions, self.problems = bench.warnings, bench.cautions, bench.problems
        self.crew = crew
        self._level: Level = "normal"
        self._inspected: dict[Problem, Inspection] = {}
        self._rows: dict[Problem, dict[str, tuple[int, float]]] = {}
        self._overheads: dict[str, float] = {}  # of candidates that have been timed, and so built
        self._offer = cache(lambda dtype, level: crew.ask(Station.offer, dtype, level))

    @property
    def devices(self) -> int:
        return self.crew.size

    def expect(self, problems: Sequence[Problem], level: Level) -> None:
        if level != self._level:
            self._level, self._rows = level, {}
        self._inspected.update(zip(problems, self.crew.ask(Station.inspect, problems), strict=True))

    def expect_end(self, deadline: float) -> None:
        self.crew.deadline = deadline

    def candidates(self, dtype: str, level: Level) -> Sequence[Candidate]:
        return self._offer(dtype, level)[0]

    def default(self, dtype: str) -> Candidate | None:
        return self._offer(dtype, self._level)[1]

    def obstacle(self, problem: Problem) -> str | None:
        return self._inspect(problem).obstacle

    def baseline(self, problem: Problem) -> Candidate | None:
        return self._inspect(problem).baseline

    def leads(self, problem: Problem) -> Sequence[Candidate]:
        return self._inspect(problem).leads

    def form(self, problem: Problem, candidate: Candidate) -> Hashable | None:
        if known := self._row(problem).get(candidate):
            return known[0]
        # Only the level's candidates were asked about. Any other is taken to have a form of its own.
        return None if candidate in self.candidates(problem.dtype, self._level) else candidate

    def overhead(self, problem: Problem, candidate: Candidate) -> float:
        return self._overheads.get(candidate, self._row(problem).get(candidate, (0, 0.0))[1])

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        events = Dispatcher(self.crew, self._overheads, None).measure(requests, (), deadline)
        return (event for event in events if isinstance(event, Cell))

    def monitored(self, monitor: Callable[[Bench], Monitor]) -> Monitor:
        return Dispatcher(self.crew, self._overheads, monitor)

    def _inspect(self, problem: Problem) -> Inspection:
        if problem not in self._inspected:
            self.expect([problem], self._level)
        return self._inspected[problem]

    def _row(self, problem: Problem) -> dict[str, tuple[int, float]]:
        """The form and overhead of each cell. Rows that will be wanted soon come on the same trip."""
        if problem not in self._rows:
            candidates = self.candidates(problem.dtype, self._level)
            runnable = (p for p, (why, *_) in self._inspected.items() if not why and p.dtype == problem.dtype)
            page = [
                problem,
                *[p for p in runnable if p not in self._rows][: _FORMS_PER_TRIP // len(candidates)],
            ]
            self._rows.update(zip(page, self.crew.ask(Station.rows, page, candidates), strict=True))
        return self._rows[problem]
