"""What the runtime's tuner keeps in a store beside its cells: work-group timings and searches."""

import math
from dataclasses import astuple, dataclass

from mlgo.gemm.problem import Problem
from mlgo.timings.store import Store, problem_id


@dataclass(frozen=True, slots=True)
class SearchResult:
    """The winner of a search that ended, by completion or by budget."""

    candidate: str
    launch: str | None  # None where the derived launch won
    time_us: float
    level: str
    complete: bool


def outcomes(store: Store, setup: int) -> dict[Problem, SearchResult]:
    with store.database.transaction() as sql:
        rows = sql.execute(
            """SELECT m, n, k, b, dtype, candidate, launch, time_us, level, complete
            FROM searches JOIN problems ON id = problem WHERE setup = ?""",
            (setup,),
        )
        return {Problem(m, n, k, b=b, dtype=dtype): SearchResult(*rest) for m, n, k, b, dtype, *rest in rows}


def add_outcome(store: Store, setup: int, problem: Problem, outcome: SearchResult) -> None:
    with store.database.transaction(write=True) as sql:
        row = problem_id(sql, setup, problem), *astuple(outcome)
        sql.execute("INSERT OR REPLACE INTO searches VALUES (?, ?, ?, ?, ?, ?)", row)


def work_groups(store: Store, setup: int, problem: Problem, candidate: str) -> dict[str, float]:
    """The time of each launch tried; infinite if it failed."""
    with store.database.transaction(write=True) as sql:
        select = (
            "SELECT launch, coalesce(time_us, 9e999) FROM work_groups WHERE problem = ? AND candidate = ?"
        )
        return dict(sql.execute(select, (problem_id(sql, setup, problem), candidate)))


def add_work_group(
    store: Store, setup: int, problem: Problem, candidate: str, launch: str, time_us: float
) -> None:
    with store.database.transaction(write=True) as sql:
        row = problem_id(sql, setup, problem), candidate, launch, time_us if time_us < math.inf else None
        sql.execute("INSERT OR REPLACE INTO work_groups VALUES (?, ?, ?, ?)", row)
