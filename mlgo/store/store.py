"""The store: every cell measured, under its setup. Each write is committed before it returns."""

import json
import math
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import astuple
from functools import cache
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

from mlgo.document import decode, encode
from mlgo.errors import FormatError, MlgoError
from mlgo.files import Kind, StrPath, replacing, require_writable
from mlgo.gemm.expression import require_expression
from mlgo.gemm.keys import Keys
from mlgo.gemm.problem import Problem, keys_of
from mlgo.store import schema
from mlgo.store.records import Cell, Chosen, Failure, Fault, Rules, SearchResult, Skip, Table, Timing, Usage
from mlgo.store.setup import Setup
from mlgo.store.standings import Heats, standings_of, usual_noise
from mlgo.store.verdicts import Verdict
from mlgo.store.workload import StoredWorkload, Workload

_BUSY_TIMEOUT_S = 60
_IS_PROBLEM = "setup = ? AND shape = ? AND dtype = ?"

_TIMINGS = "(SELECT count(time_us) FROM cells WHERE cells.problem = {})"

_BY_SETUP = "drift", "verdicts", "networks", "unlisted", "rules"  # tables whose first column is a setup's id
_BY_PROBLEM = "work_groups", "searches", "baselines", "choices", "losses"  # or a problem's


class Tally(NamedTuple):
    cells: int = 0
    timings: int = 0  # of them all


class Store:
    """Methods take a setup's id, from `register` or `setups`. Threads and processes may share a store.

    It keeps SQLite's rollback journal, since a file in WAL mode cannot be read in a read-only folder.
    """

    def __init__(self, path: StrPath, *, write: bool = False) -> None:
        """With `write`, a missing file is created and an old one is migrated. A reader changes nothing."""
        self.path, self._lock, self._cells_are_sound = Path(path), threading.RLock(), False
        if write:
            # SQLite refuses what is not a database. To look at the file here would drop this process's locks.
            require_writable(path)
        elif not self.path.is_file():
            raise MlgoError(
                f"there is no store at {path}: run `mlgo collect` first, or name one with --store"
            )
        # A reader asks for "rw" so that it can roll back what a killed writer left half done.
        # SQLite opens a write-protected file all the same.
        with self._explained():
            self._sql = _connect(f"{self.path.resolve().as_uri()}?mode={'rwc' if write else 'rw'}")
        try:
            if write:
                self._migrate()
            else:
                self._open_to_read()
            with self._transaction() as sql:
                schema.require_sound(sql, self.path, schema.SMALL_TABLES)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._sql.close()

    def together(self, *, write: bool = False) -> AbstractContextManager[object]:
        """Make one transaction of all the calls in a block."""
        return self._transaction(write=write)

    def copy_to(self, path: StrPath) -> None:
        with self._lock, replacing((path, Kind.STORE)) as (draft,), self._explained(path):  # noqa: SIM117
            with closing(sqlite3.connect(draft)) as copy:
                self._sql.backup(copy)

    def setups(self) -> dict[int, Setup]:
        """The setups by id, ending with the one last collected."""
        with self._transaction() as sql:
            rows = sql.execute(
                "SELECT id, bench, kernels, launch, device, driver, ip FROM setups ORDER BY recency"
            )
            return {number: Setup(*fields) for number, *fields in rows}

    def find(self, setup: Setup) -> int | None:
        """The id of `setup`, if the store knows it."""
        return next((number for number, other in self.setups().items() if other == setup), None)

    def register(self, setup: Setup, defaults: Mapping[str, str] | None = None) -> int:
        """The id of `setup`, which becomes the one last collected. `defaults` are by dtype."""
        with self._transaction(write=True) as sql:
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
        with self._transaction(write=True) as sql:
            rows = [(u.count, json.dumps(u.names), _problem_id(sql, setup, p)) for p, u in usage.items()]
            sql.executemany("UPDATE problems SET count = ?, names = ? WHERE id = ?", rows)

    def set_baselines(self, setup: int, baselines: Mapping[Problem, str]) -> None:
        """Record the problems whose baseline is not the default."""
        with self._transaction(write=True) as sql:
            rows = [(_problem_id(sql, setup, problem), label) for problem, label in baselines.items()]
            sql.executemany("INSERT OR REPLACE INTO baselines VALUES (?, ?)", rows)

    def set_cautions(self, setup: int, cautions: Sequence[str]) -> None:
        with self._transaction(write=True) as sql:
            sql.execute("INSERT OR REPLACE INTO cautions VALUES (?, ?)", (setup, json.dumps(cautions)))

    def cautions(self, setup: int) -> tuple[str, ...]:
        with self._transaction() as sql:
            row = sql.execute("SELECT lines FROM cautions WHERE setup = ?", (setup,)).fetchone()
        return tuple(json.loads(row[0])) if row else ()

    def add(self, setup: int, cells: Iterable[Cell], *, replace: bool = True) -> None:
        """Commit `cells` together, each in place of any failure of its cell, and beside its other heats.

        Without `replace`, all that is known stays.
        """
        with self._transaction(write=True) as sql:
            problem = cache(lambda problem: _problem_id(sql, setup, problem))
            candidate = cache(lambda label: _candidate_id(sql, label))
            rows = [(problem(c.problem), candidate(c.candidate), *_columns(c.result), c.heat) for c in cells]
            if replace:
                forget = "DELETE FROM cells WHERE problem = ? AND candidate = ? AND fault NOT NULL"
                sql.executemany(forget, (row[:2] for row in rows))
            verb = "REPLACE" if replace else "IGNORE"
            sql.executemany(f"INSERT OR {verb} INTO cells VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def set_ruled_out(self, setup: int, problems: Iterable[Problem], cells: Iterable[Cell]) -> None:
        """Replace the `Skip.RULED_OUT` failures of `problems`. Those not among `cells` become unmeasured."""
        with self._transaction(write=True) as sql:
            rows = [(Skip.RULED_OUT, _problem_id(sql, setup, problem)) for problem in problems]
            sql.executemany("DELETE FROM cells WHERE skip = ? AND problem = ?", rows)
            self.add(setup, cells)

    def set_unlisted(self, setup: int, candidates: Iterable[str]) -> None:
        with self._transaction(write=True) as sql:
            sql.execute("DELETE FROM unlisted WHERE setup = ?", (setup,))
            sql.executemany("INSERT INTO unlisted VALUES (?, ?)", ((setup, label) for label in candidates))

    def set_rules(self, setup: int, dtype: str, rules: Rules) -> None:
        with self._transaction(write=True) as sql:
            sql.execute(
                "INSERT OR REPLACE INTO rules VALUES (?, ?, ?)", (setup, dtype, json.dumps(encode(rules)))
            )

    def forget(self, setup: int, dtype: str, candidates: Iterable[str]) -> None:
        """Drop all that is known of some candidates in one data type."""
        of_type = "problem IN (SELECT id FROM problems WHERE setup = ? AND dtype = ?)"
        rows = [(setup, dtype, label) for label in candidates]
        with self._transaction(write=True) as sql:
            named = "candidate = (SELECT id FROM candidates WHERE label = ?)"
            sql.executemany(f"DELETE FROM cells WHERE {of_type} AND {named}", rows)
            sql.executemany(f"DELETE FROM losses WHERE {of_type} AND candidate = ?", rows)

    def table(self, setup: int, problems: Iterable[Problem] | None = None) -> Table:
        """The times of `problems`, or of all, as their heats show them. A problem with no cell has no row."""
        with self._reading_cells() as sql:
            defaults = dict(sql.execute("SELECT dtype, candidate FROM defaults WHERE setup = ?", (setup,)))
            table = Table(defaults=defaults, setup=self.setups()[setup], cautions=self.cautions(setup))
            labels = dict(sql.execute("SELECT id, label FROM candidates"))
            baselines = dict(sql.execute("SELECT problem, candidate FROM baselines"))
            table.unlisted = {
                c for (c,) in sql.execute("SELECT candidate FROM unlisted WHERE setup = ?", (setup,))
            }
            table.wrong = _wrong_candidates(sql, setup)
            losses = defaultdict(list)
            for number, label in sql.execute("SELECT problem, candidate FROM losses"):
                losses[number].append(label)
            for number, problem, usage in _stored_problems(sql, setup, problems):
                table.lost.update((problem, label) for label in losses.get(number, ()))
                heats = {c: own for c, own in _heats(sql, number, labels).items() if c not in table.unlisted}
                if heats:
                    standings = standings_of(heats)
                    table.times[problem] = standings.times
                    table.rounds |= {(problem, c): count for c, count in standings.heats.items() if count > 1}
                    if standings.repeats:
                        table.contested[problem] = standings
                if usage:
                    table.usage[problem] = usage
                if number in baselines:
                    table.other_baselines[problem] = baselines[number]
            if table.times:
                table.rules = self._rules(setup, keys_of(table.times))
        table.noise = usual_noise(table.contested.values()).timing if table.contested else None
        return table

    def heats(self, setup: int, problems: Iterable[Problem]) -> dict[Problem, Heats]:
        """Every time of those of `problems` that the store knows."""
        with self._reading_cells() as sql:
            labels = dict(sql.execute("SELECT id, label FROM candidates"))
            found = _stored_problems(sql, setup, problems)
            return {problem: _heats(sql, number, labels) for number, problem, _ in found}

    def results(self, setup: int, problems: Iterable[Problem] | None = None) -> Iterator[Cell]:
        """Each result as it was measured, with its heat, and its samples or the cause of its failure."""
        with self._reading_cells() as sql:
            found = _stored_problems(sql, setup, problems)
        for number, problem, _ in found:
            with self._transaction() as sql:
                rows = sql.execute(
                    """SELECT label, heat, time_us, pack_us, samples_us, rounds, fault, detail, skip
                    FROM cells JOIN candidates ON id = candidate WHERE problem = ? ORDER BY label, heat""",
                    (number,),
                ).fetchall()
            yield from (Cell(problem, label, _result(*columns), heat=heat) for label, heat, *columns in rows)

    def cells(self, setup: int, problems: Iterable[Problem] | None = None) -> Iterator[Cell]:
        """One result for each cell: its failure, or else the time that `table` gives and all its samples."""
        for problem, of_problem in groupby(self.results(setup, problems), attrgetter("problem")):
            results = {label: list(own) for label, own in groupby(of_problem, attrgetter("candidate"))}
            heats = {label: {cell.heat: cell.time_us for cell in own} for label, own in results.items()}
            for label, time_us in standings_of(heats).times.items():
                yield Cell(problem, label, _summed_up([cell.result for cell in results[label]], time_us))

    def hung_candidates(self, setup: int) -> set[str]:
        """The candidates that hung on any problem."""
        with self._transaction() as sql:
            rows = sql.execute(
                """SELECT DISTINCT label FROM cells
                JOIN problems ON problems.id = problem JOIN candidates ON candidates.id = candidate
                WHERE setup = ? AND fault IN (?, ?) AND skip IS NULL""",
                (setup, Fault.TIMEOUT, Fault.STALLED),
            )
            return {label for (label,) in rows}

    def tallies(self, setup: int) -> dict[Problem, Tally]:
        """How many cells each problem has, without reading them."""
        with self._transaction() as sql:
            rows = sql.execute(
                """SELECT shape, dtype, count(DISTINCT candidate), count(time_us) FROM cells
                JOIN problems ON problems.id = problem WHERE setup = ? GROUP BY problem""",
                (setup,),
            )
            return {_problem(shape, dtype): Tally(*counts) for shape, dtype, *counts in rows}

    def version(self) -> int:
        """A number that changes when another process commits."""
        with self._transaction() as sql:
            return int(sql.execute("PRAGMA data_version").fetchone()[0])

    def add_verdict(self, setup: int, verdict: Verdict) -> None:
        with self._transaction(write=True) as sql:
            row = setup, time.time(), json.dumps(encode(verdict))
            sql.execute("INSERT OR REPLACE INTO verdicts VALUES (?, ?, ?)", row)

    def verdicts(self, setup: int) -> list[Verdict]:
        """The verdicts of a setup, the latest first."""
        with self._transaction() as sql:
            select = "SELECT verdict FROM verdicts WHERE setup = ? ORDER BY at DESC"
            rows = sql.execute(select, (setup,)).fetchall()
        try:
            return [decode(Verdict, json.loads(text), "verdict") for (text,) in rows]
        except ValueError as error:
            raise FormatError(f"{self.path} is damaged: {error}") from None

    def add_losses(self, setup: int, losses: Iterable[tuple[Problem, str]]) -> None:
        with self._transaction(write=True) as sql:
            rows = [(_problem_id(sql, setup, problem), label) for problem, label in losses]
            sql.executemany("INSERT OR IGNORE INTO losses VALUES (?, ?)", rows)

    def forget_losses(self, setup: int) -> None:
        with self._transaction(write=True) as sql:
            sql.execute(
                "DELETE FROM losses WHERE problem IN (SELECT id FROM problems WHERE setup = ?)", (setup,)
            )

    def set_choices(
        self, setup: int, dtype: str, choices: Mapping[Problem, str], networks: Sequence[Workload]
    ) -> None:
        """Keep what a file has for one data type, in place of what the last one had."""
        with self._transaction(write=True) as sql:
            of_type = "SELECT id FROM problems WHERE setup = ? AND dtype = ?"
            sql.execute(f"DELETE FROM choices WHERE problem IN ({of_type})", (setup, dtype))
            rows = [{"id": _problem_id(sql, setup, p), "label": label} for p, label in choices.items()]
            sql.executemany(f"INSERT INTO choices VALUES (:id, :label, {_TIMINGS.format(':id')})", rows)
            text = json.dumps(encode(list(map(StoredWorkload.of, networks))))
            sql.execute("INSERT OR REPLACE INTO networks VALUES (?, ?, ?)", (setup, dtype, text))

    def choices(self, setup: int) -> dict[Problem, Chosen]:
        with self._transaction() as sql:
            rows = sql.execute(
                f"""SELECT shape, dtype, candidate, timings = {_TIMINGS.format("id")}
                FROM choices JOIN problems ON id = problem WHERE setup = ?""",
                (setup,),
            )
            return {
                _problem(shape, dtype): Chosen(label, bool(stands)) for shape, dtype, label, stands in rows
            }

    def networks(self, setup: int) -> list[Workload]:
        """The networks of the file last written, each in one data type."""
        with self._transaction() as sql:
            rows = sql.execute("SELECT dtype, networks FROM networks WHERE setup = ?", (setup,)).fetchall()
        try:
            return [
                stored.restored(dtype)
                for dtype, text in rows
                for stored in decode(tuple[StoredWorkload, ...], json.loads(text), "networks")
            ]
        except ValueError as error:
            raise FormatError(f"{self.path} is damaged: {error}") from None

    def add_search(self, setup: int, problem: Problem, search: SearchResult) -> None:
        with self._transaction(write=True) as sql:
            budget = search.budget if search.budget < math.inf else None
            row = search.candidate, search.launch, search.time_us, search.level, search.complete, budget
            verb = "IGNORE" if search.of_shortlist else "REPLACE"  # another process may have done more
            insert = f"INSERT OR {verb} INTO searches VALUES (?, ?, ?, ?, ?, ?, ?)"
            sql.execute(insert, (_problem_id(sql, setup, problem), *row))

    def searches(self, setup: int) -> dict[Problem, SearchResult]:
        """What the runtime's searches have found."""
        with self._transaction() as sql:
            rows = sql.execute(
                """SELECT shape, dtype, candidate, launch, time_us, level, complete,
                coalesce(budget, 9e999) FROM searches JOIN problems ON id = problem WHERE setup = ?""",
                (setup,),
            )
            return {
                _problem(shape, dtype): SearchResult(label, launch, time_us, level, bool(complete), budget)
                for shape, dtype, label, launch, time_us, level, complete, budget in rows
            }

    def add_launches(self, setup: int, problem: Problem, candidate: str, times: Mapping[str, float]) -> None:
        """Keep the time of one cell under each of some launches; infinite where it failed."""
        with self._transaction(write=True) as sql:
            number = _problem_id(sql, setup, problem)
            rows = ((number, candidate, launch, t if t < math.inf else None) for launch, t in times.items())
            sql.executemany("INSERT OR REPLACE INTO work_groups VALUES (?, ?, ?, ?)", rows)

    def launches(self, setup: int, problem: Problem, candidate: str) -> dict[str, float]:
        """The time of one cell under each launch that was tried; infinite where it failed."""
        with self._transaction() as sql:
            rows = sql.execute(
                f"""SELECT launch, coalesce(time_us, 9e999) FROM work_groups JOIN problems ON id = problem
                WHERE {_IS_PROBLEM} AND candidate = ?""",
                (*_identity(setup, problem), candidate),
            )
            return dict(rows)

    def cell_count(self) -> int:
        return sum(tally.cells for setup in self.setups() for tally in self.tallies(setup).values())

    def merge(self, other: "Store") -> None:
        """Take in all that `other` knows and this store does not, its heats of known cells too."""
        for number in other.setups():
            self._merge_setup(other, number)

    def _merge_setup(self, other: "Store", theirs: int) -> None:
        with other._transaction() as sql:
            defaults = dict(sql.execute("SELECT dtype, candidate FROM defaults WHERE setup = ?", (theirs,)))
            problems = _stored_problems(sql, theirs, None)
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
        with self._transaction(write=True) as sql:
            ours = self.register(other.setups()[theirs], defaults)
            self.set_cautions(ours, self.cautions(ours) or other.cautions(theirs))
            known = {problem for _, problem, usage in _stored_problems(sql, ours, None) if usage}
            self.set_usage(ours, {p: usage for _, p, usage in problems if usage and p not in known})
            self.add(ours, other.results(theirs), replace=False)
            rows = [(table, ours, *columns) for table, columns in of_setup]
            rows += ((table, _problem_id(sql, ours, p), *columns) for table, p, columns in of_problems)
            for table, *values in rows:
                sql.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(values))})", values)

    def _rules(self, setup: int, keys: Keys) -> dict[str, Rules]:
        with self._transaction() as sql:
            rows = sql.execute("SELECT dtype, rules FROM rules WHERE setup = ?", (setup,)).fetchall()
        try:
            found: dict[str, Rules] = {
                dtype: decode(Rules, json.loads(text), "rules") for dtype, text in rows
            }
            for condition in {rule.condition for rules in found.values() for rule in rules}:
                require_expression(condition, keys)
        except ValueError as error:
            raise FormatError(f"{self.path} is damaged: {error}") from None
        return found

    def _migrate(self) -> None:
        with self._transaction(write=True) as sql:
            if (version := schema.version_of(sql, self.path)) < schema.VERSION:
                schema.migrate(sql, version)

    def _open_to_read(self) -> None:
        """Read an old store through a temporary copy, which is migrated in its place."""
        with self._transaction() as sql:
            is_old = schema.version_of(sql, self.path) < schema.VERSION
        if is_old:
            with self._explained(), closing(self._sql) as original:
                self._sql = _connect("")
                original.backup(self._sql)
            self._migrate()
        self._sql.execute("PRAGMA query_only = ON")

    def _reading_cells(self) -> AbstractContextManager[sqlite3.Connection]:
        """A transaction. Cells are many and a predictor needs none, so they are checked when first read."""
        if not self._cells_are_sound:
            with self._transaction() as sql:
                schema.require_sound(sql, self.path, ["cells"])
            self._cells_are_sound = True
        return self._transaction()

    @contextmanager
    def _transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained():
            if self._sql.in_transaction:
                yield self._sql
                return
            with self._sql:
                self._sql.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield self._sql

    @contextmanager
    def _explained(self, path: StrPath | None = None) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise MlgoError(f"cannot use the store {path or self.path}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise FormatError(f"{self.path} is damaged or is not an mlgo store: {error}") from None


def _connect(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(
        uri, uri=True, timeout=_BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
    )


def _identity(setup: int, problem: Problem) -> tuple[int, str, str]:
    """The values for `_IS_PROBLEM`."""
    return setup, json.dumps(problem.values, separators=(",", ":")), problem.dtype


def _problem(shape: str, dtype: str) -> Problem:
    try:
        return Problem.from_plain(json.loads(shape) | {"dtype": dtype})
    except ValueError as error:
        raise sqlite3.DatabaseError(f"a row of its table problems has a bad shape: {error}") from None


def _problem_id(sql: sqlite3.Connection, setup: int, problem: Problem) -> int:
    """The id of `problem`, which is added if it is new."""
    key = _identity(setup, problem)
    sql.execute("INSERT OR IGNORE INTO problems (setup, shape, dtype) VALUES (?, ?, ?)", key)
    return int(sql.execute(f"SELECT id FROM problems WHERE {_IS_PROBLEM}", key).fetchone()[0])


def _candidate_id(sql: sqlite3.Connection, label: str) -> int:
    sql.execute("INSERT OR IGNORE INTO candidates (label) VALUES (?)", (label,))
    return int(sql.execute("SELECT id FROM candidates WHERE label = ?", (label,)).fetchone()[0])


def _stored_problems(
    sql: sqlite3.Connection, setup: int, wanted: Iterable[Problem] | None
) -> list[tuple[int, Problem, Usage | None]]:
    select = "SELECT id, shape, dtype, count, names FROM problems WHERE "
    if wanted is None:
        rows = sql.execute(select + "setup = ?", (setup,)).fetchall()
    else:
        rows = [row for p in wanted for row in sql.execute(select + _IS_PROBLEM, _identity(setup, p))]
    found = [
        (number, _problem(shape, dtype), Usage(count, tuple(json.loads(names))) if count else None)
        for number, shape, dtype, count, names in rows
    ]
    if wanted is None:
        found.sort(key=lambda row: (row[1].keys.kinds, row[1].shape, row[1].dtype))
    return found


def _heats(sql: sqlite3.Connection, problem: int, labels: Mapping[int, str]) -> Heats:
    heats: dict[str, dict[int, float]] = defaultdict(dict)
    select = "SELECT candidate, heat, coalesce(time_us, 9e999) FROM cells WHERE problem = ?"
    for candidate, heat, time_us in sql.execute(select, (problem,)):
        heats[labels[candidate]][heat] = time_us
    return heats


def _wrong_candidates(sql: sqlite3.Connection, setup: int) -> set[str]:
    """The candidates that gave a wrong product with these kernels and device, on any driver."""
    rows = sql.execute(
        """SELECT label FROM cells INDEXED BY wrong_cells JOIN candidates ON candidates.id = candidate
        JOIN problems ON problems.id = problem JOIN setups theirs ON theirs.id = problems.setup
        JOIN setups ours USING (bench, kernels, launch, device) WHERE ours.id = ? AND fault = 'wrong'""",
        (setup,),
    )
    return {label for (label,) in rows}


def _summed_up(results: Sequence[Timing | Failure], time_us: float) -> Timing | Failure:
    timings = [result for result in results if isinstance(result, Timing)]
    if len(timings) < len(results):
        return next(result for result in results if isinstance(result, Failure))
    samples = tuple(sample for timing in timings for sample in timing.samples_us)
    return Timing(time_us, samples, timings[0].pack_us, sum(timing.rounds for timing in timings))


def _columns(result: Timing | Failure) -> tuple[Any, ...]:
    if isinstance(result, Failure):
        return None, None, None, None, result.fault, result.detail, result.skip
    samples = json.dumps(result.samples_us, separators=(",", ":"))
    return result.time_us, result.pack_us, samples, result.rounds, None, None, None


def _result(
    time_us: float, pack_us: float | None, samples: str, rounds: int, fault: str, detail: str, skip: str
) -> Timing | Failure:
    if fault:
        return Failure(Fault(fault), detail, Skip(skip) if skip else None)
    return Timing(time_us, tuple(json.loads(samples)), pack_us, rounds)
