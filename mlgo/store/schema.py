"""The SQLite file of a store: its tables, their migrations, and what a sound row holds."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from mlgo.errors import FormatError, MlgoError
from mlgo.files import Kind, StrPath, replacing, require_writable
from mlgo.gemm.problem import MAX_DIMENSION, MAX_DTYPE_LENGTH
from mlgo.store.records import Fault

APPLICATION_ID = int.from_bytes(b"mlgo")

_VERSION_1 = (
    """CREATE TABLE setups (
        id INTEGER PRIMARY KEY,
        bench TEXT NOT NULL, kernels TEXT NOT NULL, launch TEXT NOT NULL,
        device TEXT NOT NULL, driver TEXT NOT NULL, ip TEXT NOT NULL,
        recency INTEGER NOT NULL,  -- highest for the setup last collected
        UNIQUE (bench, kernels, launch, device, driver))""",
    """CREATE TABLE defaults (
        setup INTEGER NOT NULL REFERENCES setups, dtype TEXT NOT NULL, candidate TEXT NOT NULL,
        PRIMARY KEY (setup, dtype))""",
    """CREATE TABLE problems (
        id INTEGER PRIMARY KEY, setup INTEGER NOT NULL REFERENCES setups,
        m INTEGER NOT NULL, n INTEGER NOT NULL, k INTEGER NOT NULL, b INTEGER NOT NULL, dtype TEXT NOT NULL,
        count INTEGER, names TEXT,  -- its usage, the names as a JSON list; NULL if no user asked for it
        UNIQUE (setup, m, n, k, b, dtype))""",
    "CREATE TABLE candidates (id INTEGER PRIMARY KEY, label TEXT NOT NULL UNIQUE)",
    """CREATE TABLE cells (
        problem INTEGER NOT NULL REFERENCES problems, candidate INTEGER NOT NULL REFERENCES candidates,
        time_us REAL, pack_us REAL, samples_us TEXT, rounds INTEGER,  -- a timing, the samples as a JSON list
        fault TEXT, detail TEXT,                                      -- or a failure
        PRIMARY KEY (problem, candidate)) WITHOUT ROWID""",
    """CREATE TABLE drift (
        setup INTEGER NOT NULL REFERENCES setups, at REAL NOT NULL,  -- Unix time
        slowdown REAL NOT NULL,  -- of the reference cell, against its first timing
        PRIMARY KEY (setup, at))""",
    """CREATE TABLE work_groups (
        problem INTEGER NOT NULL REFERENCES problems, candidate TEXT NOT NULL, launch TEXT NOT NULL,
        time_us REAL,  -- NULL if it failed
        PRIMARY KEY (problem, candidate, launch))""",
    """CREATE TABLE searches (
        problem INTEGER PRIMARY KEY REFERENCES problems, candidate TEXT NOT NULL,
        launch TEXT,  -- NULL where the derived launch won
        time_us REAL NOT NULL, level TEXT NOT NULL, complete INTEGER NOT NULL)""",
)
_VERSION_2 = (
    """CREATE TABLE baselines (  -- only where the baseline is not the default
        problem INTEGER PRIMARY KEY REFERENCES problems, candidate TEXT NOT NULL)""",
    """CREATE TABLE verdicts (
        setup INTEGER NOT NULL REFERENCES setups, at REAL NOT NULL,  -- Unix time
        verdict TEXT NOT NULL,  -- a `Verdict` of verdicts.py, as JSON
        PRIMARY KEY (setup, at))""",
    """CREATE TABLE cautions (
        setup INTEGER PRIMARY KEY REFERENCES setups,
        lines TEXT NOT NULL)  -- the bench's when it last ran, as a JSON list""",
)
_ADDED = (_VERSION_1, _VERSION_2)
VERSION = len(_ADDED)

# Conditions in SQL, in which {0} stands for the column.
_TEXT, _NUMBER = "typeof({0}) = 'text'", "typeof({0}) = 'real'"
_POSITIVE, _COUNT = _NUMBER + " AND {0} > 0", "typeof({0}) = 'integer' AND {0} > 0"
_OPTIONAL, _IF_TIMED = "{0} IS NULL OR ", "fault NOT NULL OR "
_DTYPE = (  # as `is_dtype`
    f"{_TEXT} AND length({{0}}) <= {MAX_DTYPE_LENGTH} AND {{0}} GLOB '[a-z0-9]*' AND {{0}} GLOB '*[a-z]*' "
    "AND {0} NOT GLOB '*[^a-z0-9_.+-]*'"
)
_REFERRED_TO = ("setups", "problems", "candidates")  # to delete such a row would orphan others

_BUSY_TIMEOUT_S = 60


# § The tables of a store. Each version adds to the one before, so an older store lacks only some tables.


def tables_since(version: int) -> list[str]:
    """The statements that bring a store of `version` up to date. A blank file is of version 0."""
    return [table for tables in _ADDED[version:] for table in tables]


# § What the rows of a store must hold. SQLite itself lets any column hold anything.


def _one_of(words: Iterable[str]) -> str:
    return f"{{0}} IN {tuple(map(str, words))}"


def _list_of(types: str) -> str:
    return (
        "CASE WHEN typeof({0}) = 'text' AND json_valid({0}) THEN json_type({0}) = 'array' "
        f"AND NOT EXISTS (SELECT 1 FROM json_each({{0}}) WHERE type NOT IN ({types})) END"
    )


_TEXTS, _NUMBERS = _list_of("'text'"), _list_of("'real', 'integer'")
_SOUND = {
    "setups": dict.fromkeys(("bench", "kernels", "launch", "device", "driver", "ip"), _TEXT),
    "defaults": {"candidate": _TEXT},
    "problems": {
        **dict.fromkeys("mnkb", f"{_COUNT} AND {{0}} <= {MAX_DIMENSION}"),
        "dtype": _DTYPE,
        "count": _OPTIONAL + _COUNT,
        "names": "count IS NULL OR " + _TEXTS,
    },
    "candidates": {"label": _TEXT},
    "cells": {
        "candidate": "{0} IN (SELECT id FROM candidates)",
        "fault": _OPTIONAL + _one_of(Fault),
        "detail": "fault IS NULL OR " + _TEXT,
        "time_us": f"iif(fault IS NULL, {_POSITIVE}, {{0}} IS NULL)",
        "pack_us": _OPTIONAL + _NUMBER,
        "samples_us": _IF_TIMED + _NUMBERS,
        "rounds": f"iif(fault IS NULL, {_COUNT}, {{0}} IS NULL)",
    },
    "drift": {"at": _NUMBER, "slowdown": _POSITIVE},
    "work_groups": {"launch": _TEXT, "time_us": _OPTIONAL + _POSITIVE},
    "searches": {"candidate": _TEXT, "launch": _OPTIONAL + _TEXT, "time_us": _POSITIVE, "level": _TEXT},
    "baselines": {"candidate": _TEXT},
    "cautions": {"lines": _TEXTS},
}

SMALL_TABLES = tuple(table for table in _SOUND if table != "cells")


def require_sound(database: "Database", tables: Iterable[str]) -> None:
    """Raise `FormatError`, with the statement that finds the rows, if any is damaged."""
    with database.transaction() as sql:
        for table in tables:
            for column, condition in _SOUND[table].items():
                rows = f"FROM {table} WHERE ({condition.format(column)}) IS NOT 1"
                if found := sql.execute(f"SELECT {column} {rows}").fetchone():
                    verb, command = ("mend", "SELECT *") if table in _REFERRED_TO else ("drop", "DELETE")
                    raise FormatError(
                        f"{database.path} is damaged: a row of its table {table} has a bad {column}, "
                        f"{found[0]!r:.40}. Use another store, or copy this one and {verb} such rows in "
                        f"sqlite3:\n  {command} {rows};"
                    )


# § One SQLite file, opened with care: transactions, a version check and errors that name the file.


class Database:
    """Keeps SQLite's rollback journal, since a file in WAL mode cannot be read in a read-only folder."""

    def __init__(self, path: StrPath, *, write: bool) -> None:
        self.path = Path(path)
        if write:
            # SQLite refuses what is not a database. To look at the file here would drop this process's locks.
            require_writable(path)
        elif not self.path.is_file():
            raise MlgoError(
                f"there is no store at {path}: run `mlgo collect` first, or name one with --store"
            )
        self._lock = threading.RLock()
        # A reader asks for "rw" so that it can roll back what a killed writer left half done.
        # SQLite opens a write-protected file all the same.
        uri = f"{self.path.resolve().as_uri()}?mode={'rwc' if write else 'rw'}"
        with self._explained():
            self._sql = sqlite3.connect(
                uri, uri=True, timeout=_BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
            )
        try:
            self._check(write)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained():
            if self._sql.in_transaction:
                yield self._sql
                return
            with self._sql:
                self._sql.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield self._sql

    def copy_to(self, path: StrPath) -> None:
        with self._lock, replacing((path, Kind.STORE)) as (draft,), self._explained(path):  # noqa: SIM117
            with closing(sqlite3.connect(draft)) as copy:
                self._sql.backup(copy)

    def close(self) -> None:
        with self._lock:
            self._sql.close()

    def _check(self, write: bool) -> None:
        with self.transaction(write=write) as sql:
            queries = "PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master"
            application, version, tables = (sql.execute(query).fetchone()[0] for query in queries)
            blank = not (application or tables)  # new, or its writer was killed before the first commit
            if not blank and application != APPLICATION_ID:
                raise FormatError(f"{self.path} is another program's SQLite database, not an mlgo store")
            if version > VERSION:
                raise FormatError(
                    f"{self.path} is a store of version {version}, and this mlgo reads up to "
                    f"{VERSION}: upgrade mlgo"
                )
            if missing := tables_since(0 if blank else version):
                (_upgrade if write else _stand_in)(sql, missing)
        if not write:
            self._sql.execute("PRAGMA query_only = ON")

    @contextmanager
    def _explained(self, path: StrPath | None = None) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise MlgoError(f"cannot use the store {path or self.path}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise FormatError(f"{self.path} is damaged or is not an mlgo store: {error}") from None


def _upgrade(sql: sqlite3.Connection, tables: list[str]) -> None:
    for table in tables:
        sql.execute(table)
    sql.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    sql.execute(f"PRAGMA user_version = {VERSION}")


def _stand_in(sql: sqlite3.Connection, tables: list[str]) -> None:
    """A reader leaves the file as it is, and sees the tables that it lacks as empty."""
    sql.execute("PRAGMA temp_store = MEMORY")
    for table in tables:
        sql.execute(table.replace("CREATE TABLE", "CREATE TEMP TABLE"))
