"""How much a predictor may tune."""

import math
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from mlgo.gemm.config import LEVELS, Level

if TYPE_CHECKING:
    from mlgo.store.records import SearchResult

TuningLevel = Literal["auto", "none", "rapid", "normal", "exhaustive"]
Budget = float | Literal["auto"] | None

BUDGET_S = 30.0  # for one search, where none is given
ALLOWANCE_S = 30.0  # for all the pauses of a bounded policy
LEAST_BUDGET_S = 0.5  # for one search
_MARGIN_S = 1.5  # for a last search that runs past its budget
_SHARE = 1 / 5  # of what is left, for one search. The first also pay for the builds that the rest use.


class TuningPolicy:
    """The level and budget of a search. Threads may share a policy.

    One that was told nothing is `bounded`: `matmul` must not stall for long, so all its searches share one
    allowance of seconds.
    """

    def __init__(
        self,
        level: TuningLevel = "auto",
        budget: Budget = "auto",
        *,
        has_tuning_file: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if level not in ("auto", "none", *LEVELS):
            raise ValueError(f"tuning_level is {level!r}, not one of auto, none, {', '.join(LEVELS)}")
        if budget not in ("auto", None) and (isinstance(budget, str) or not budget > 0):
            raise ValueError(f"budget is {budget!r}, but must be seconds above zero, or None for no limit")
        self.tunes = level != "none"
        self.bounded = level == budget == "auto" and not has_tuning_file
        self.level: Level = level if level in LEVELS else "exhaustive"
        self.budget = BUDGET_S if budget == "auto" else float(budget or math.inf)
        self._level_was_given, self._clock = level != "auto", clock
        self.left_s, self._spending = ALLOWANCE_S, threading.Lock()

    def resumes(self, search: "SearchResult") -> bool:
        """Whether to go on with a search. A complete one goes on only for what the user asked for by name."""
        deeper, longer = LEVELS.index(self.level) > LEVELS.index(search.level), self.budget > search.budget
        if search.complete:
            return (deeper and self._level_was_given) or (math.isinf(self.budget) and (deeper or longer))
        return deeper or longer

    @property
    def brief_budget(self) -> float:
        """The seconds for the next search out of the allowance; zero once that is spent."""
        usable = self.left_s - _MARGIN_S
        return max(_SHARE * usable, LEAST_BUDGET_S) if usable >= LEAST_BUDGET_S else 0.0

    def spend(self, search: Callable[[float, float], None]) -> None:
        """Call `search` with its budget, if there is any, and its start. All its time is charged.

        Under a bound, it runs in a thread that is given up when too little is left. So the bound holds even
        if the driver hangs or another process has locked the tuning file.
        """
        if not self.bounded:
            search(self.budget, self._clock())
            return
        errors: list[Exception] = []

        def run(budget: float, started: float) -> None:
            try:
                search(budget, started)
            except Exception as error:
                errors.append(error)

        with self._spending:
            if not self.brief_budget:
                return
            started = self._clock()
            thread = threading.Thread(target=run, args=(self.brief_budget, started), daemon=True)
            try:
                thread.start()
                thread.join(self.left_s - _MARGIN_S / 3)
            finally:
                self.left_s -= self._clock() - started
        if errors:
            raise errors[0]

    def for_warm_up(self) -> "TuningPolicy":
        """A policy with a whole allowance. This one is left none: whoever warms up wants no other pause."""
        self.left_s = 0
        return TuningPolicy(clock=self._clock)
