"""Which source answers a problem, and when it is tuned."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from mlgo.errors import MlgoError, warn_on_error
from mlgo.files import StrPath
from mlgo.gemm.neighbours import representatives
from mlgo.gemm.problem import Problem
from mlgo.runtime import forks
from mlgo.runtime.device import LazyDevice
from mlgo.runtime.policy import LEAST_BUDGET_S, TuningPolicy
from mlgo.runtime.sources import Choice, Sources

if TYPE_CHECKING:
    from mlgo.runtime.search import ProblemTuner
    from mlgo.runtime.tuning_file import MissFile

_REMEMBERED = 4096  # answers
_TUNED_SINGLY = 100  # `warm_up` tunes each of this many problems; of more, only representatives
_log = logging.getLogger("mlgo")
Report = Callable[[float], None]  # is told the share of the work that is done


class ConfigChooser:
    """Answers problems from its sources, and tunes as its policy allows. Threads may share it."""

    def __init__(
        self,
        device: LazyDevice,
        sources: Sources,
        policy: TuningPolicy,
        miss_file: StrPath | None,
        *,
        strict: bool,
        as_uint8: bool,
    ) -> None:
        self._device, self._sources, self._policy = device, sources, policy
        self._strict, self._as_uint8 = strict, as_uint8
        self._lock, self._closed, self._announced = threading.RLock(), False, False
        self._answers: dict[Problem, Choice] = {}
        self._taken: dict[Problem, Choice] = {}  # what `matmul` runs, even where `predict` would tune
        self._searched: set[Problem] = set()  # with the policy's whole budget
        self._failures: dict[Problem, str] = {}
        self._misses: MissFile | None = None
        if miss_file is not None:
            from mlgo.runtime.tuning_file import MissFile

            with warn_on_error("no miss will be listed", strict=strict):
                self._misses = MissFile(miss_file)
        forks.on_fork(self._forked)

    def predict(self, problem: Problem) -> Choice:
        if isinstance(problem, Problem) and (choice := self._answers.get(problem)):
            return choice
        choice = self._decide(self.runnable(problem))
        if choice.source != "tuned":  # which from now on is `measured`
            _remember(self._answers, problem, choice)
        return choice

    def choose(self, problem: Problem) -> Choice:
        """What `matmul` runs. It times a shortlist, where `predict` takes the trees' word.

        Under a bounded policy it tunes briefly, where `predict` tunes in full.
        """
        if choice := self._taken.get(problem):
            return choice
        if self._awaits_shortlist(problem):
            self._spend_on(problem, self._time_shortlist, self._policy)
        elif not self._policy.bounded:
            if (choice := self.predict(problem)).source != "tree" or choice.miss:
                return choice  # which a neighbour's search may yet change
        elif self._policy.brief_budget and self._deserves_search(problem):
            self._spend_on(problem, self._tune_briefly, self._policy)
        _remember(self._taken, problem, choice := self._untimed(problem))
        return choice

    def runnable(self, problem: Problem) -> Problem:
        """The problem that really runs. Raises if there is none."""
        if not isinstance(problem, Problem):
            raise TypeError(f"{problem!r:.60} is not an mlgo.Problem: make one with mlgo.Problem(m, n, k)")
        problem.require_runnable()
        self.require_open()
        return Problem(*problem.shape[:3], b=problem.b, dtype="qasymm8") if self._as_uint8 else problem

    def plan(self, problems: Sequence[Problem], report: Report) -> None:
        """Tune if tuning is on, and fix what `choose` gives for `problems`."""
        policy = self._policy.for_warm_up() if self._policy.bounded else self._policy
        if policy.bounded:
            self._sample_ahead(problems, policy, report)
        elif policy.tunes:
            self._tune_ahead(problems, report)
        waiting = sorted(filter(self._awaits_shortlist, problems), key=lambda problem: -problem.flops)
        for done, problem in enumerate(waiting):
            report(done / len(waiting))
            self._spend_on(problem, self._time_shortlist, policy)
        self._taken |= {problem: self._untimed(problem) for problem in problems}

    def load(self, path: StrPath) -> None:
        with self._lock:
            self.require_open()
            before = self._sources.shortlisted | self._sources.searches
            self._sources.recall()  # so that a file that has become unreadable is set aside
            self._sources.tuning_file.load(path)
            self._sources.recall()
            after = self._sources.shortlisted | self._sources.searches
            self._forget([problem for problem, search in after.items() if search != before.get(problem)])

    def save(self, path: StrPath) -> None:
        with self._lock:
            self.require_open()
            self._sources.tuning_file.save(path)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._answers, self._taken = {}, {}
            self._device.close_bench()
            self._sources.close()

    def require_open(self) -> None:
        if self._closed:
            raise MlgoError("this Predictor is closed")

    def _decide(self, problem: Problem) -> Choice:
        choice, miss = self._settled(problem)
        if choice:
            return choice
        if not self._policy.tunes:
            return self._stand_in(problem, miss)
        with self._lock:
            self.require_open()
            if self._needs_search(problem):
                with warn_on_error(f"{miss}, and tuning failed", strict=self._strict) as troubles:
                    if choice := self._tune(problem, miss):
                        return choice
                if troubles:
                    self._failures[problem] = troubles[0]
        return self._stand_in(problem, miss)

    def _untimed(self, problem: Problem) -> Choice:
        choice, miss = self._settled(problem)
        return choice or self._stand_in(problem, miss)

    def _settled(self, problem: Problem) -> tuple[Choice | None, str]:
        """An answer that calls for no search, or else the miss."""
        sources = self._sources
        search, (config, miss) = sources.searches.get(problem), sources.ask_trees(problem)
        if config and not miss:
            if search and search.complete:
                return sources.measured(search), ""
            if (timed := sources.shortlisted.get(problem)) and sources.trees.shortlist(problem):
                return sources.measured(timed), ""
            return Choice(config, "tree", f"the trees in {sources.trees.name} cover this shape"), ""
        if search and not self._needs_search(problem):
            return sources.measured(search), ""
        return None, miss

    def _needs_search(self, problem: Problem) -> bool:
        if not self._policy.tunes or problem in self._searched or problem in self._failures:
            return False
        search = self._sources.searches.get(problem)
        return search is None or self._policy.resumes(search)

    def _awaits_shortlist(self, problem: Problem) -> bool:
        """Whether the trees cover a shape that nobody has timed, and have a shortlist for it."""
        sources = self._sources
        if not self._policy.tunes or problem in sources.searches or problem in sources.shortlisted:
            return False
        return bool(sources.trees.shortlist(problem)) and not sources.ask_trees(problem)[1]

    def _deserves_search(self, problem: Problem) -> bool:
        """Whether to spend scarce time on it: not if it or a close neighbour has had a real search."""
        if self._settled(problem)[0]:
            return False
        nearby = map(self._sources.searches.get, (problem, *self._sources.close_neighbours(problem)))
        return not any(found and (found.complete or found.budget >= LEAST_BUDGET_S) for found in nearby)

    def _tune_ahead(self, problems: Sequence[Problem], report: Report) -> None:
        """Tune in full. Unlike problems go first, so that the rest have neighbours to start from."""
        chosen = list(representatives([problem for problem in problems if self._deserves_search(problem)]))
        if len(problems) <= _TUNED_SINGLY:
            chosen += [problem for problem in problems if problem not in chosen]
        for done, problem in enumerate(chosen):
            report(done / len(chosen))
            self.predict(problem)

    def _tune(self, problem: Problem, miss: str) -> Choice | None:
        """Search with the whole budget. None if another process has tuned the problem meanwhile."""
        started, sources, policy = time.monotonic(), self._sources, self._policy
        sources.recall()
        if not self._needs_search(problem):
            self._forget([problem])
            return None
        forks.claim_driver()
        limit = "with no limit" if math.isinf(policy.budget) else f"for up to {policy.budget:g} s"
        earlier, guesses = sources.searches.get(problem), sources.guesses(problem)
        cause = f"{miss}, and an earlier search had less time or a lower level" if earlier else miss
        _log.warning("mlgo: tuning %s at level %s %s, because %s", problem, policy.level, limit, cause)
        with self._tuner(problem) as tuner:
            search = tuner.run(policy.budget, started)
        sources.remember({problem: search})
        self._searched.add(problem)
        self._forget([problem])
        start = f", starting from {guesses[0].origin}" if guesses and not earlier else ""
        return sources.measured(search, "tuned", f"{cause}, so it was tuned{start}: ")

    def _sample_ahead(self, problems: Sequence[Problem], policy: TuningPolicy, report: Report) -> None:
        """Tune as many representatives as one allowance pays for."""
        allowance_s = policy.left_s
        for problem in representatives([p for p in problems if self._deserves_search(p)]):
            report(1 - policy.left_s / allowance_s)
            self._spend_on(problem, self._tune_briefly, policy)

    def _spend_on(
        self, problem: Problem, work: Callable[[Problem, float, float], None], policy: TuningPolicy
    ) -> None:
        if self._policy.bounded and self._policy.brief_budget:  # after `warm_up`, it has none
            self._announce()
        with warn_on_error(f"tuning {problem} failed", strict=self._strict):
            policy.spend(partial(work, problem))

    def _time_shortlist(self, problem: Problem, budget: float, started: float) -> None:
        from mlgo.runtime.search import time_shortlist

        with self._lock:
            self.require_open()
            if not self._awaits_shortlist(problem):  # another thread has timed it meanwhile
                return
            sources = self._sources
            answer, shortlist = str(sources.ask_trees(problem)[0]), sources.trees.shortlist(problem)
            _log.info("mlgo: timing the shortlist of %s", problem)
            with self._device.bench.opened() as bench:
                found = time_shortlist(bench, problem, answer, shortlist, started + budget)
                setup = bench.describe().setup
            if found:
                sources.shortlisted[problem] = found
                self._forget([problem])
                with sources.tuning_file.open_to_write() as store, store.together(write=True):
                    store.add_search(store.register(setup), problem, found)

    def _tune_briefly(self, problem: Problem, budget: float, started: float) -> None:
        with self._lock:
            self.require_open()
            self._sources.recall()  # another thread or process may have tuned it meanwhile
            if not self._deserves_search(problem):
                return
            _log.info("mlgo: tuning %s for up to %.1f s", problem, budget)
            with self._tuner(problem) as tuner:
                if search := tuner.run_briefly(budget, started):
                    self._sources.remember({problem: search})

    def _announce(self) -> None:
        if not self._announced:
            self._announced = True
            _log.warning(
                "mlgo: matmul will pause to tune new shapes, for at most %g s in all. For more, give the "
                "Predictor a budget, a tuning_level or a tuning_file. To pause ahead of time, call warm_up.",
                self._policy.left_s,
            )

    @contextmanager
    def _tuner(self, problem: Problem) -> Iterator[ProblemTuner]:
        from mlgo.runtime.search import ProblemTuner

        sources = self._sources
        leads = [str(guess.config) for guess in sources.guesses(problem)]
        with sources.tuning_file.open_to_write() as store, self._device.bench.opened() as bench:
            yield ProblemTuner(bench, store, problem, self._policy.level, leads, sources.searches)

    def _stand_in(self, problem: Problem, miss: str) -> Choice:
        if search := self._sources.searches.get(problem):
            return self._sources.measured(search)
        if misses := self._misses:
            with warn_on_error("no more misses will be listed", strict=self._strict) as troubles:
                misses.add(problem)
            if troubles:
                self._misses = None
        if not self._policy.tunes:
            why = "tuning is off: collect this shape, or choose a tuning_level"
        elif problem in self._failures:
            why = f"tuning failed: {self._failures[problem]}"
        else:
            why = "no time was spent on tuning it: `predict` would tune it"
        return self._sources.stand_in(problem, miss, f"{miss}, and {why}")

    def _forget(self, problems: Iterable[Problem]) -> None:
        """Forget answers, since `problems` have new results. Their neighbours keep what `matmul` built."""
        self._answers = {}
        for problem in problems:
            self._taken.pop(problem, None)

    def _forked(self) -> None:
        self._lock = threading.RLock()  # another of the parent's threads may have held it


def _remember(choices: dict[Problem, Choice], problem: Problem, choice: Choice) -> None:
    if len(choices) >= _REMEMBERED:
        choices.clear()
    choices[problem] = choice
