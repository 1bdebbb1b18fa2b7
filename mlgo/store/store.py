"""The store: every cell measured, under its setup. Each write is committed before it returns."""

import json
import math
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass
from functools import cache, cached_property
from typing import Any, Self, get_args

from mlgo.errors import FormatError
from mlgo.files import StrPath
from mlgo.gemm.problem import Problem
from mlgo.options import Level
from mlgo.store.records import Cell, Failure, Fault, Setup, Table, Timing, Usage, finalist_noise
from mlgo.store.schema import SMALL_TABLES, Database, require_sound

_IS_PROBLEM = "setup = ? AND m = ? AND n = ? AND k = ? AND b = ? AND dtype = ?"

_BY_SETUP = "drift", "verdicts"  # tables whose first column is a setup's id
_BY_PROBLEM = "work_groups", "searches", "baselines"  # and those whose first is a problem's


# § The store: every cell measured, under its setup. Each write is committed before it returns.


class Store:
    """Methods take a setup's id, from `register` or `setups`. Threads and processes may share a store."""

    def __init__(self, path: StrPath, *, write: bool = False) -> None:
        """With `write`, a missing file is created."""
        self.database, self._cells_are_sound = Database(path, write=write), False
        try:
            require_sound(self.database, SMALL_TABLES)
        except BaseException:
            self.database.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()

    def setups(self) -> dict[int, Setup]:
        """By id, ending with the one last collected."""
        with self.database.transaction() as sql:
            rows = sql.execute(
                "SELECT id, bench, kernels, launch, device, driver, ip FROM setups ORDER BY recency"
            )
            return {number: Setup(*fields) for number, *fields in rows}

    def register(self, setup: Setup, defaults: Mapping[str, str] | None = None) -> int:
        """The id of `setup`, which becomes the one last collected. `defaults` are by dtype."""
        with self.database.transaction(write=True) as sql:
            sql.execute(
                """INSERT INTO setups
                VALUES (NULL, ?, ?, ?, ?, ?, ?, (SELECT coalesce(max(recency), 0) + 1 FROM setups))
                ON CONFLICT (bench, kernels, launch, device, driver)
                DO UPDATE SET recency = excluded.recency, ip = coalesce(nullif(excluded.ip, ''), ip)""",
                astuple(setup),
            )
            number = list(self.setups())[-1]
            rows = ((number, *default) for default in (defaults or {}).items())
            sql.executemany("INSERT OR REPLACE INTO defaults VALUES (?, ?, ?)", rows)
            return number

    def set_usage(self, setup: int, usage: Mapping[Problem, Usage]) -> None:
        with self.database.transaction(write=True) as sql:
            rows = [(u.count, json.dumps(u.names), problem_id(sql, setup, p)) for p, u in usage.items()]
            sql.executemany("UPDATE problems SET count = ?, names = ? WHERE id = ?", rows)

    def set_baselines(self, setup: int, baselines: Mapping[Problem, str]) -> None:
        """Record the problems whose baseline is not the default."""
        with self.database.transaction(write=True) as sql:
            rows = [(problem_id(sql, setup, problem), label) for problem, label in baselines.items()]
            sql.executemany("INSERT OR REPLACE INTO baselines VALUES (?, ?)", rows)

    def set_cautions(self, setup: int, cautions: Sequence[str]) -> None:
        with self.database.transaction(write=True) as sql:
            sql.execute("INSERT OR REPLACE INTO cautions VALUES (?, ?)", (setup, json.dumps(cautions)))

    def cautions(self, setup: int) -> tuple[str, ...]:
        with self.database.transaction() as sql:
            row = sql.execute("SELECT lines FROM cautions WHERE setup = ?", (setup,)).fetchone()
        return tuple(json.loads(row[0])) if row else ()

    def add(self, setup: int, cells: Iterable[Cell], *, replace: bool = True) -> int:
        """Commit `cells` together, and count those written. Without `replace`, known cells stay."""
        with self.database.transaction(write=True) as sql:
            problem = cache(lambda problem: problem_id(sql, setup, problem))
            candidate = cache(lambda label: _candidate_id(sql, label))
            rows = [(problem(c.problem), candidate(c.candidate), *_columns(c.result)) for c in cells]
            verb = "REPLACE" if replace else "IGNORE"
            return sql.executemany(
                f"INSERT OR {verb} INTO cells VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows
            ).rowcount

    def remove_failures(self, setup: int, failure: Failure) -> None:
        """The cells that failed in just this way become unmeasured."""
        with self.database.transaction(write=True) as sql:
            sql.execute(
                """DELETE FROM cells WHERE fault = ? AND detail = ?
                AND problem IN (SELECT id FROM problems WHERE setup = ?)""",
                (failure.fault, failure.detail, setup),
            )

    def table(self, setup: int, problems: Iterable[Problem] | None = None) -> Table:
        """The times of `problems`, or of all. A problem with no cell has no row."""
        with self._reading_cells() as sql:
            defaults = dict(sql.execute("SELECT dtype, candidate FROM defaults WHERE setup = ?", (setup,)))
            table = Table(defaults=defaults, setup=self.setups()[setup], cautions=self.cautions(setup))
            labels = dict(sql.execute("SELECT id, label FROM candidates"))
            baselines = dict(sql.execute("SELECT problem, candidate FROM baselines"))
            for number, problem, usage in stored_problems(sql, setup, problems):
                rows = sql.execute(
                    "SELECT candidate, coalesce(time_us, 9e999) FROM cells WHERE problem = ?", (number,)
                )
                if times := {labels[candidate]: time_us for candidate, time_us in rows}:
                    table.times[problem] = times
                if usage:
                    table.usage[problem] = usage
                if number in baselines:
                    table.other_baselines[problem] = baselines[number]
            return table

    def table_with_noise(self, setup: int) -> Table:
        """All the times, and what the finalists show of their errors."""
        with self.database.transaction() as sql:
            table, finalists = self.table(setup), defaultdict(list)
            for m, n, k, b, dtype, label, time_us, samples, rounds in sql.execute(
                """SELECT m, n, k, b, dtype, label, time_us, samples_us, rounds FROM cells
                JOIN problems ON problems.id = problem JOIN candidates ON candidates.id = candidate
                WHERE setup = ? AND rounds > 1""",
                (setup,),
            ):
                problem = Problem(m, n, k, b=b, dtype=dtype)
                table.rounds[problem, label] = rounds
                finalists[problem].append(Timing(time_us, json.loads(samples), rounds=rounds))
        table.noise = finalist_noise(finalists.values())
        return table

    def cells(self, setup: int, problems: Iterable[Problem] | None = None) -> Iterator[Cell]:
        """Cells in full, with their samples or the cause of their failure."""
        with self._reading_cells() as sql:
            found = stored_problems(sql, setup, problems)
        for number, problem, _ in found:
            with self.database.transaction() as sql:
                rows = sql.execute(
                    """SELECT label, time_us, pack_us, samples_us, rounds, fault, detail
                    FROM cells JOIN candidates ON id = candidate WHERE problem = ? ORDER BY label""",
                    (number,),
                ).fetchall()
            yield from (Cell(problem, label, _result(*columns)) for label, *columns in rows)

    def result(self, setup: int, problem: Problem, candidate: str) -> Timing | Failure:
        """One cell in full. It must have been measured."""
        with self._reading_cells() as sql:
            rows = sql.execute(
                f"""SELECT time_us, pack_us, samples_us, rounds, fault, detail FROM cells
                JOIN problems ON problems.id = problem JOIN candidates ON candidates.id = candidate
                WHERE {_IS_PROBLEM} AND label = ?""",
                (setup, *problem.shape, problem.dtype, candidate),
            )
            return _result(*rows.fetchone())

    def finalists(self, setup: int, problems: Iterable[Problem]) -> dict[Problem, set[str]]:
        """The candidates that were timed in several rounds."""
        select = "SELECT label FROM cells JOIN candidates ON id = candidate WHERE problem = ? AND rounds > 1"
        with self._reading_cells() as sql:
            found = stored_problems(sql, setup, problems)
            return {problem: {label for (label,) in sql.execute(select, (n,))} for n, problem, _ in found}

    def finalists_near(self, setup: int, time_us: float, count: int) -> list[Cell]:
        """Of different problems, closest to `time_us` first. Defaults lead, since any run can time them."""
        with self._reading_cells() as sql:
            rows = sql.execute(
                """SELECT m, n, k, b, dtype, label, time_us, min(
                    max(time_us / :near, :near / time_us)
                    * iif(label IN (SELECT candidate FROM defaults WHERE setup = :setup), 1, 1e6)) AS distance
                FROM cells
                JOIN problems ON problems.id = problem JOIN candidates ON candidates.id = candidate
                WHERE setup = :setup AND rounds > 1 GROUP BY problem ORDER BY distance LIMIT :count""",
                {"setup": setup, "near": time_us, "count": count},
            )
            return [
                Cell(Problem(m, n, k, b=b, dtype=dtype), label, Timing(found_us))
                for m, n, k, b, dtype, label, found_us, _ in rows
            ]

    def version(self) -> int:
        """A number that changes when another process commits."""
        with self.database.transaction() as sql:
            return int(sql.execute("PRAGMA data_version").fetchone()[0])

    def add_drift(self, setup: int, slowdown: float) -> None:
        with self.database.transaction(write=True) as sql:
            sql.execute("INSERT OR IGNORE INTO drift VALUES (?, ?, ?)", (setup, time.time(), slowdown))

    def drift(self, setup: int) -> list[tuple[float, float]]:
        """(Unix time, slowdown of the reference cell), in order."""
        with self.database.transaction() as sql:
            return sql.execute(
                "SELECT at, slowdown FROM drift WHERE setup = ? ORDER BY at", (setup,)
            ).fetchall()

    def _reading_cells(self) -> AbstractContextManager[sqlite3.Connection]:
        """A transaction. Cells are many and a predictor needs none, so they are checked when first read."""
        if not self._cells_are_sound:
            require_sound(self.database, ["cells"])
            self._cells_are_sound = True
        return self.database.transaction()


def problem_id(sql: sqlite3.Connection, setup: int, problem: Problem) -> int:
    """The id of `problem`, which is added if it is new."""
    key = setup, *problem.shape, problem.dtype
    sql.execute("INSERT OR IGNORE INTO problems (setup, m, n, k, b, dtype) VALUES (?, ?, ?, ?, ?, ?)", key)
    return int(sql.execute(f"SELECT id FROM problems WHERE {_IS_PROBLEM}", key).fetchone()[0])


def _candidate_id(sql: sqlite3.Connection, label: str) -> int:
    sql.execute("INSERT OR IGNORE INTO candidates (label) VALUES (?)", (label,))
    return int(sql.execute("SELECT id FROM candidates WHERE label = ?", (label,)).fetchone()[0])


def stored_problems(
    sql: sqlite3.Connection, setup: int, wanted: Iterable[Problem] | None
) -> list[tuple[int, Problem, Usage | None]]:
    select = "SELECT id, m, n, k, b, dtype, count, names FROM problems WHERE "
    if wanted is None:
        rows = sql.execute(select + "setup = ? ORDER BY m, n, k, b, dtype", (setup,)).fetchall()
    else:
        rows = [row for p in wanted for row in sql.execute(select + _IS_PROBLEM, (setup, *p.shape, p.dtype))]
    return [
        (
            number,
            Problem(m, n, k, b=b, dtype=dtype),
            Usage(count, tuple(json.loads(names))) if count else None,
        )
        for number, m, n, k, b, dtype, count, names in rows
    ]


def _columns(result: Timing | Failure) -> tuple[Any, ...]:
    if isinstance(result, Failure):
        return None, None, None, None, result.fault.value, result.detail
    samples = json.dumps(result.samples_us, separators=(",", ":"))
    return result.time_us, result.pack_us, samples, result.rounds, None, None


def _result(
    time_us: float, pack_us: float | None, samples: str, rounds: int, fault: str, detail: str
) -> Timing | Failure:
    return (
        Failure(Fault(fault), detail)
        if fault
        else Timing(time_us, tuple(json.loads(samples)), pack_us, rounds)
    )


# § What a store remembers of the candidates that have hung.


def hung_candidates(store: Store, setup: int) -> set[str]:
    """Those that hung on any problem."""
    with store.database.transaction() as sql:
        rows = sql.execute(
            """SELECT DISTINCT label, fault, detail FROM cells
            JOIN problems ON problems.id = problem JOIN candidates ON candidates.id = candidate
            WHERE setup = ? AND fault IN (?, ?)""",
            (setup, Fault.TIMEOUT, Fault.STALLED),
        )
        return {label for label, fault, detail in rows if Failure(Fault(fault), detail or "").hung}


# § How many cells a store has of each problem, without reading them.


class Tallies:
    """Of one setup. The store is read once, at the first question."""

    def __init__(self, store: Store, setup: int) -> None:
        self._store, self._setup = store, setup

    def cells(self, problem: Problem) -> int:
        return self._counts.get((problem.shape, problem.dtype), (0, 0))[0]

    def timings(self, problem: Problem) -> int:
        """Its cells that did not fail."""
        return self._counts.get((problem.shape, problem.dtype), (0, 0))[1]

    @cached_property
    def _counts(self) -> dict[tuple[tuple[int, ...], str], tuple[int, int]]:
        with self._store.database.transaction() as sql:
            rows = sql.execute(
                """SELECT m, n, k, b, dtype, count(*), count(time_us) FROM cells
                JOIN problems ON problems.id = problem WHERE setup = ? GROUP BY problem""",
                (self._setup,),
            )
            return {(tuple(shape), dtype): (cells, timings) for *shape, dtype, cells, timings in rows}


# § What the runtime's tuner keeps in a store beside its cells: work-group timings and searches.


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


# § One store takes in all that another knows and it does not.


def merge(store: Store, other: Store) -> int:
    """Returns the number of new cells."""
    return sum(_merge_setup(store, other, number) for number in other.setups())


def _merge_setup(store: Store, other: Store, theirs: int) -> int:
    with other.database.transaction() as sql:
        defaults = dict(sql.execute("SELECT dtype, candidate FROM defaults WHERE setup = ?", (theirs,)))
        problems = stored_problems(sql, theirs, None)
        of_setup = [
            (table, columns)
            for table in _BY_SETUP
            for _, *columns in sql.execute(f"SELECT * FROM {table} WHERE setup = ?", (theirs,))
        ]
        of_problems = [
            (table, problem, columns)
            for number, problem, _ in problems
            for table in _BY_PROBLEM
            for _, *columns in sql.execute(f"SELECT * FROM {table} WHERE problem = ?", (number,))
        ]
    with store.database.transaction(write=True) as sql:
        ours = store.register(other.setups()[theirs], defaults)
        store.set_cautions(ours, store.cautions(ours) or other.cautions(theirs))
        known = {problem for _, problem, usage in stored_problems(sql, ours, None) if usage}
        store.set_usage(ours, {p: usage for _, p, usage in problems if usage and p not in known})
        added = store.add(ours, other.cells(theirs), replace=False)
        rows = [(table, ours, *columns) for table, columns in of_setup]
        rows += ((table, problem_id(sql, ours, problem), *columns) for table, problem, columns in of_problems)
        for table, *values in rows:
            sql.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(values))})", values)
    return added
