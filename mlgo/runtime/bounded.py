"""The chooser of a predictor that was told nothing about tuning, whose `matmul` must not stall for long."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from mlgo.gemm.problem import Problem
from mlgo.runtime import allowance
from mlgo.runtime.allowance import Allowance
from mlgo.runtime.choice import Choice
from mlgo.runtime.chooser import REMEMBERED, ConfigChooser, Report, log
from mlgo.runtime.neighbours import representatives
from mlgo.runtime.trouble import tolerated


class BoundedChooser(ConfigChooser):
    """`predict` tunes in full, but `choose` has one allowance for life."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._allowance, self._announced = Allowance(allowance.SECONDS), False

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
        self._allowance, seconds = Allowance(0), Allowance(allowance.SECONDS)
        for problem in representatives([p for p in problems if self._deserves_search(p)]):
            report(1 - seconds.left / allowance.SECONDS)
            self._search(problem, seconds)

    def _search(self, problem: Problem, seconds: Allowance) -> None:
        with tolerated(f"tuning {problem} failed", strict=self._strict):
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
                allowance.SECONDS,
            )
