"""Which source answers a problem, and when it is tuned."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from mlgo.errors import MlgoError
from mlgo.files import StrPath
from mlgo.gemm.problem import Problem
from mlgo.runtime import forks
from mlgo.runtime.device import LazyDevice
from mlgo.runtime.neighbours import representatives
from mlgo.runtime.policy import LEAST_BUDGET_S, SECONDS, Allowance, Effort
from mlgo.runtime.shortcut import Shortcut
from mlgo.runtime.sources import Choice, Sources
from mlgo.runtime.trouble import warn_on_error

if TYPE_CHECKING:
    from logging import Logger

    from mlgo.options import Level
    from mlgo.runtime.search import ProblemTuner
    from mlgo.runtime.tuning_file import MissFile

REMEMBERED = 4096  # answers
_TUNED_SINGLY = 100  # `warm_up` tunes each of this many problems; of more, only representatives
Report = Callable[[float], None]  # is told the share of the work that is done


# § Which source answers a problem, and when it is tuned.


class ConfigChooser:
    """With no `effort`, tuning is off. Threads may share it."""

    def __init__(
        self,
        device: LazyDevice,
        sources: Sources,
        effort: Effort | None,
        miss_file: StrPath | None,
        *,
        strict: bool,
        as_uint8: bool,
    ) -> None:
        self._device, self._sources, self._effort = device, sources, effort
        self._strict, self._as_uint8 = strict, as_uint8
        self._lock, self._closed = threading.RLock(), False
        self._answers: dict[tuple[int, int, int, int, str], Choice] = {}
        self._taken: dict[Problem, Choice] = {}  # what `matmul` runs, even where `predict` would tune
        self._shortcuts: dict[str, Shortcut] = {}  # by data type, from its first problem on
        self._searched: set[Problem] = set()  # with the whole of `effort`
        self._failures: dict[Problem, str] = {}
        self._misses: MissFile | None = None
        if miss_file is not None:
            from mlgo.runtime.tuning_file import MissFile

            with warn_on_error("no miss will be listed", strict=strict):
                self._misses = MissFile(miss_file)
        forks.on_fork(self._forked)

    def predict(self, problem: Problem) -> Choice:
        try:  # a tuple is hashed several times faster than a problem
            m, n, k, b, dtype = key = problem.m, problem.n, problem.k, problem.b, problem.dtype
        except AttributeError:
            raise _not_a_problem(problem) from None
        if choice := self._answers.get(key):
            return choice
        shortcut, sources = self._shortcuts.get(dtype), self._sources
        if shortcut and not (sources.outcomes and problem in sources.outcomes):
            choice = shortcut.choose(problem, m, n, k, b)
        if choice is None and (choice := self._decide(self.runnable(problem))).source == "tuned":
            return choice  # from now on it is `measured`
        if len(self._answers) >= REMEMBERED:
            self._answers.clear()
        self._answers[key] = choice
        return choice

    def choose(self, problem: Problem) -> Choice:
        """What `matmul` runs."""
        return self._taken.get(problem) or self.predict(problem)

    def runnable(self, problem: Problem) -> Problem:
        """The problem that really runs. Raises if there is none."""
        if not isinstance(problem, Problem):
            raise _not_a_problem(problem)
        problem.require_runnable()
        self.require_open()
        return Problem(*problem.shape[:3], b=problem.b, dtype="qasymm8") if self._as_uint8 else problem

    def plan(self, problems: Sequence[Problem], report: Report) -> None:
        """Tune if tuning is on, and fix what `choose` gives for `problems`."""
        if self._effort:
            self._tune_ahead(problems, report)
        self._taken |= {problem: self._untimed(problem) for problem in problems}

    def load(self, path: StrPath) -> None:
        with self._lock:
            self.require_open()
            before = self._sources.outcomes
            self._sources.recall()  # so that a file that has become unreadable is set aside
            self._sources.tuning_file.load(path)
            self._sources.recall()
            self._forget([p for p, outcome in self._sources.outcomes.items() if outcome != before.get(p)])

    def save(self, path: StrPath) -> None:
        with self._lock:
            self.require_open()
            self._sources.tuning_file.save(path)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._shortcuts, self._answers, self._taken = {}, {}, {}
            self._device.close_bench()
            self._sources.close()

    def require_open(self) -> None:
        if self._closed:
            raise MlgoError("this Predictor is closed")

    def _decide(self, problem: Problem) -> Choice:
        sources, dtype = self._sources, problem.dtype
        if dtype not in self._shortcuts:
            self._shortcuts[dtype] = sources.trees.shortcut(dtype, images=sources.offline)
        choice, miss = self._settled(problem)
        if choice:
            return choice
        if not self._effort:
            return self._stand_in(problem, miss)
        with self._lock:
            self.require_open()
            if self._needs_search(problem):
                with warn_on_error(f"{miss}, and tuning failed", strict=self._strict) as troubles:
                    if choice := self._tune(problem, miss, self._effort):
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
        outcome, (config, miss) = sources.outcomes.get(problem), sources.ask_trees(problem)
        if config and not miss:
            if outcome and outcome.complete:
                return sources.measured(outcome), ""
            return sources.trees.covering(config), ""
        if outcome and not self._needs_search(problem):
            return sources.measured(outcome), ""
        return None, miss

    def _needs_search(self, problem: Problem) -> bool:
        if not self._effort or problem in self._searched or problem in self._failures:
            return False
        outcome = self._sources.outcomes.get(problem)
        return outcome is None or self._effort.goes_beyond(outcome)

    def _deserves_search(self, problem: Problem) -> bool:
        """Where time is short: not if it or a close neighbour has had a search worth the name."""
        if self._settled(problem)[0]:
            return False
        nearby = map(self._sources.outcomes.get, (problem, *self._sources.close_neighbours(problem)))
        return not any(found and (found.complete or found.budget >= LEAST_BUDGET_S) for found in nearby)

    def _tune_ahead(self, problems: Sequence[Problem], report: Report) -> None:
        """Unlike problems go first, so that the rest have neighbours to start from."""
        chosen = list(representatives([problem for problem in problems if self._deserves_search(problem)]))
        if len(problems) <= _TUNED_SINGLY:
            chosen += [problem for problem in problems if problem not in chosen]
        for done, problem in enumerate(chosen):
            report(done / len(chosen))
            self.predict(problem)

    def _tune(self, problem: Problem, miss: str, effort: Effort) -> Choice | None:
        """None if another process has tuned it meanwhile."""
        started, sources = time.monotonic(), self._sources
        sources.recall()
        if not self._needs_search(problem):
            self._forget([problem])
            return None
        forks.claim_driver()
        limit = "with no limit" if math.isinf(effort.budget) else f"for up to {effort.budget:g} s"
        earlier, guesses = sources.outcomes.get(problem), sources.guesses(problem)
        cause = f"{miss}, and an earlier search had less time or a lower level" if earlier else miss
        log().warning("mlgo: tuning %s at level %s %s, because %s", problem, effort.level, limit, cause)
        with self._tuner(problem, effort.level) as tuner:
            outcome = tuner.run(effort.budget, started, earlier)
        sources.remember({problem: outcome})
        self._searched.add(problem)
        self._forget([problem])
        start = f", starting from {guesses[0].origin}" if guesses and not earlier else ""
        return sources.measured(outcome, "tuned", f"{cause}, so it was tuned{start}: ")

    @contextmanager
    def _tuner(self, problem: Problem, level: Level) -> Iterator[ProblemTuner]:
        from mlgo.runtime.search import ProblemTuner

        with self._sources.tuning_file.open_to_write() as store, self._device.bench.opened() as bench:
            yield ProblemTuner(bench, store, problem, level, self._sources.hints(problem))

    def _stand_in(self, problem: Problem, miss: str) -> Choice:
        if outcome := self._sources.outcomes.get(problem):
            return self._sources.measured(outcome)
        if misses := self._misses:
            with warn_on_error("no more misses will be listed", strict=self._strict) as troubles:
                misses.add(problem)
            if troubles:
                self._misses = None
        if not self._effort:
            why = "tuning is off: collect this shape, or choose a tuning_level"
        elif problem in self._failures:
            why = f"tuning failed: {self._failures[problem]}"
        else:
            why = "no time was spent on tuning it: `predict` would tune it"
        return self._sources.stand_in(problem, miss, f"{miss}, and {why}")

    def _forget(self, problems: Iterable[Problem]) -> None:
        """These have new results. Their neighbours may be predicted anew, but keep what `matmul` built."""
        self._answers = {}
        for problem in problems:
            self._taken.pop(problem, None)

    def _forked(self) -> None:
        self._lock = threading.RLock()  # another of the parent's threads may have held it


def log() -> Logger:
    import logging

    return logging.getLogger("mlgo")


def _not_a_problem(found: object) -> TypeError:
    return TypeError(f"{found!r:.60} is not an mlgo.Problem: make one with mlgo.Problem(m, n, k)")


# § The chooser of a predictor that was told nothing about tuning, whose `matmul` must not stall for long.


class BoundedChooser(ConfigChooser):
    """`predict` tunes in full, but `choose` has one allowance for life."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._allowance, self._announced = Allowance(SECONDS), False

    def choose(self, problem: Problem) -> Choice:
        if choice := self._taken.get(problem):
            return choice
        if self._allowance.budget and self._deserves_search(problem):
            self._announce()
            self._search(problem, self._allowance)
        if len(self._taken) >= REMEMBERED:
            self._taken.clear()
        choice = self._taken[problem] = self._untimed(problem)
        return choice

    def _tune_ahead(self, problems: Sequence[Problem], report: Report) -> None:
        """It has an allowance of its own, and ends `matmul`'s: whoever warms up wants no pause later."""
        self._allowance, seconds = Allowance(0), Allowance(SECONDS)
        for problem in representatives([p for p in problems if self._deserves_search(p)]):
            report(1 - seconds.left / SECONDS)
            self._search(problem, seconds)

    def _search(self, problem: Problem, seconds: Allowance) -> None:
        with warn_on_error(f"tuning {problem} failed", strict=self._strict):
            seconds.spend(partial(self._tune_briefly, problem))

    def _tune_briefly(self, problem: Problem, budget: float, started: float) -> None:
        assert self._effort
        with self._lock:
            self.require_open()
            self._sources.recall()  # another thread or process may have tuned it meanwhile
            if not self._deserves_search(problem):
                return
            log().info("mlgo: tuning %s for up to %.1f s", problem, budget)
            with self._tuner(problem, self._effort.level) as tuner:
                if outcome := tuner.run_briefly(budget, started):
                    self._sources.remember({problem: outcome})

    def _announce(self) -> None:
        if not self._announced:
            self._announced = True
            log().warning(
                "mlgo: matmul will pause to tune new shapes, for at most %g s in all. For more, give the "
                "Predictor a budget, a tuning_level or a tuning_file. To pause ahead of time, call warm_up.",
                SECONDS,
            )
