"""TODO"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, get_args

if TYPE_CHECKING:
    from mlgo.options import Level
    from mlgo.store.store import SearchResult

SECONDS = 30.0
LEAST_BUDGET_S = 0.5  # for one search
_MARGIN_S = 1.5  # for a last search that runs past its budget
_SHARE = 1 / 5  # of what is left, for one search. The first also pay for the builds that the rest use.


# § What a search may spend, and whether that goes beyond an earlier search.


class Effort(NamedTuple):
    level: Level
    budget: float  # seconds; infinite for no limit
    level_was_given: bool

    def goes_beyond(self, outcome: SearchResult) -> bool:
        """Whether to resume a search. A complete one resumes only for what the user asked for by name."""
        from mlgo.options import Level

        deeper, longer = get_args(Level).index(self.level) > outcome.depth, self.budget > outcome.budget
        if outcome.complete:
            return (deeper and self.level_was_given) or (math.isinf(self.budget) and (deeper or longer))
        return deeper or longer


# § Seconds of tuning, to be shared among shapes that are not known in advance.


class Allowance:
    """Threads may share it, and spend in turn."""

    def __init__(self, seconds: float) -> None:
        self.left, self._lock = seconds, threading.Lock()

    @property
    def budget(self) -> float:
        """For the next search; zero once the allowance is spent."""
        usable = self.left - _MARGIN_S
        return max(_SHARE * usable, LEAST_BUDGET_S) if usable >= LEAST_BUDGET_S else 0.0

    def spend(self, search: Callable[[float, float], None]) -> None:
        """Call `search` with its budget, if there is any, and its start. All its time is charged.

        It runs in a thread that is given up when too little is left, so the bound holds even if the
        driver hangs or another process has locked the tuning file.
        """
        errors: list[Exception] = []

        def run(budget: float, started: float) -> None:
            try:
                search(budget, started)
            except Exception as error:
                errors.append(error)

        with self._lock:
            if not self.budget:
                return
            started = time.monotonic()
            thread = threading.Thread(target=run, args=(self.budget, started), daemon=True)
            try:
                thread.start()
                thread.join(self.left - _MARGIN_S / 3)
            finally:
                self.left -= time.monotonic() - started
        if errors:
            raise errors[0]
