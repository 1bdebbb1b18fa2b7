"""What the runtime's tuner keeps in a store beside its cells: work-group timings and searches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import get_args

from mlgo.errors import FormatError
from mlgo.gemm.problem import Problem
from mlgo.options import Level
from mlgo.timings.store import Store, problem_id


@dataclass(frozen=True, slots=True)
class SearchResult:
    """The winner of a search that ended, by completion or by budget."""

    candidate: str
    launch: str | None  # None where the derived launch won
    time_us: float
    level: str
    complete: bool  # nothing was left that was likely to win
    budget: float = math.inf  # the seconds that it was given
    inherited: bool = False  # from another version of the kernels

    @property
    def depth(self) -> int:
        """The rank of its level."""
        return get_args(Level).index(self.level)

    def outranks(self, other: "SearchResult") -> bool:
        """Of two separate searches, a complete one is better; then the deeper if both are, or the longer."""
        if self.complete and other.complete:
            return (self.depth, self.budget) > (other.depth, other.budget)
        return (self.complete, self.budget) > (other.complete, other.budget)


def outcomes(store: Store, setup: int) -> dict[Problem, SearchResult]:
    with store.database.transaction() as sql:
        rows = sql.execute(
            """SELECT m, n, k, b, dtype, candidate, launch, time_us, level, complete
            FROM searches JOIN problems ON id = problem WHERE setup = ?""",
            (setup,),
        ).fetchall()
    try:
        return {Problem(m, n, k, b=b, dtype=dtype): _outcome(*rest) for m, n, k, b, dtype, *rest in rows}
    except ValueError as error:
        raise FormatError(f"{store.database.path} has a damaged record of a search: {error}") from None


def add_outcome(store: Store, setup: int, problem: Problem, outcome: SearchResult) -> None:
    """A budget follows the level in its column, as in `rapid 3.0`. Every release takes any text there."""
    effort = outcome.level if math.isinf(outcome.budget) else f"{outcome.level} {float(outcome.budget)}"
    with store.database.transaction(write=True) as sql:
        row = outcome.candidate, outcome.launch, outcome.time_us, effort, outcome.complete
        sql.execute(
            "INSERT OR REPLACE INTO searches VALUES (?, ?, ?, ?, ?, ?)",
            (problem_id(sql, setup, problem), *row),
        )


def _outcome(candidate: str, launch: str | None, time_us: float, effort: str, complete: int) -> SearchResult:
    level, _, seconds = effort.partition(" ")
    if level not in get_args(Level):
        raise ValueError(f"{level!r:.40} is not a level")
    # A search that was cut short, by a budget that was not recorded, resumes with any.
    budget = float(seconds) if seconds else math.inf if complete else 0.0
    return SearchResult(candidate, launch, time_us, level, bool(complete), budget)


def work_groups(store: Store, setup: int, problem: Problem, candidate: str) -> dict[str, float]:
    """The time of each launch tried; infinite if it failed."""
    with store.database.transaction(write=True) as sql:
        select = (
            "SELECT launch, coalesce(time_us, 9e999) FROM work_groups WHERE problem = ? AND candidate = ?"
        )
        return dict(sql.execute(select, (problem_id(sql, setup, problem), candidate)))


def add_work_groups(
    store: Store, setup: int, problem: Problem, candidate: str, times_us: Mapping[str, float]
) -> None:
    """By launch."""
    with store.database.transaction(write=True) as sql:
        number = problem_id(sql, setup, problem)
        rows = ((number, candidate, launch, us if us < math.inf else None) for launch, us in times_us.items())
        sql.executemany("INSERT OR REPLACE INTO work_groups VALUES (?, ?, ?, ?)", rows)
