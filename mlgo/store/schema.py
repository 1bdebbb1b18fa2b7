"""The tables of a store, the migrations between its versions, and what a sound row holds."""

import json
import sqlite3
from collections.abc import Iterable
from pathlib import Path

from mlgo.errors import FormatError
from mlgo.gemm.config import LEVELS
from mlgo.gemm.problem import MAX_DTYPE_LENGTH
from mlgo.store.records import Fault, Skip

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
_VERSION_3 = (  # which has columns and words for what only a sentence had said
    "ALTER TABLE cells ADD COLUMN skip TEXT",  # why a failure was not even run
    """UPDATE cells SET skip = CASE fault WHEN 'invalid' THEN 'ruled-out' ELSE 'would-time-out' END
        WHERE fault = 'invalid' AND detail = '`valid` turns it down, so it was not run'
        OR fault IN ('timed-out', 'stalled') AND detail GLOB 'not run*'""",
    "ALTER TABLE searches ADD COLUMN budget REAL",  # seconds; NULL for no limit
    "UPDATE searches SET budget = 0 WHERE NOT complete",  # one that was not recorded: any resumes the search
    """UPDATE searches SET budget = CAST(substr(level, instr(level, ' ')) AS REAL),
        level = substr(level, 1, instr(level, ' ') - 1) WHERE instr(level, ' ')""",
    "UPDATE verdicts SET verdict = verdict_3(verdict)",
)
_VERSION_4 = (  # in which a cell has a row for each of its heats, and `drift` gains no more rows
    "ALTER TABLE cells RENAME TO cells_3",
    """CREATE TABLE cells (
        problem INTEGER NOT NULL REFERENCES problems, candidate INTEGER NOT NULL REFERENCES candidates,
        time_us REAL, pack_us REAL, samples_us TEXT, rounds INTEGER,  -- a timing, the samples as a JSON list
        fault TEXT, detail TEXT, skip TEXT,                           -- or a failure
        heat INTEGER NOT NULL DEFAULT 0,  -- shared by a problem's timings that were taken back to back
        PRIMARY KEY (problem, candidate, heat)) WITHOUT ROWID""",
    "INSERT INTO cells SELECT *, 0 FROM cells_3",  # they are on one scale, as a heat's are
    "DROP TABLE cells_3",
    "UPDATE verdicts SET verdict = json_set(verdict, '$.search', NULL) WHERE json_valid(verdict)",
)
_VERSION_5 = (  # which keeps what `tune` decided
    """CREATE TABLE choices (
        problem INTEGER PRIMARY KEY REFERENCES problems, candidate TEXT NOT NULL,  -- in the file last written
        timings INTEGER NOT NULL)  -- that the problem had then""",
    """CREATE TABLE losses (  -- the choices that a race found slower
        problem INTEGER NOT NULL REFERENCES problems, candidate TEXT NOT NULL,
        PRIMARY KEY (problem, candidate))""",
    """CREATE TABLE networks (
        setup INTEGER NOT NULL REFERENCES setups, dtype TEXT NOT NULL,
        networks TEXT NOT NULL,  -- those of the file last written, as a model has them
        PRIMARY KEY (setup, dtype))""",
    """CREATE TABLE unlisted (  -- the candidates that have timings, but have been taken off the bench
        setup INTEGER NOT NULL REFERENCES setups, candidate TEXT NOT NULL,
        PRIMARY KEY (setup, candidate))""",
    "CREATE INDEX wrong_cells ON cells (problem, candidate) WHERE fault = 'wrong'",
    """UPDATE cells SET fault = 'run-failed'
        WHERE fault = 'wrong' AND detail = 'its time is zero, negative or not a number'""",
    """UPDATE verdicts SET verdict = json_set(verdict, '$.challenge', NULL, '$.whole', NULL)
        WHERE json_valid(verdict)""",
)
_VERSION_6 = (  # in which a problem may have any keys
    """CREATE TABLE problems_6 (
        id INTEGER PRIMARY KEY, setup INTEGER NOT NULL REFERENCES setups,
        shape TEXT NOT NULL, dtype TEXT NOT NULL,  -- the keys' values, as a JSON object with no spaces
        count INTEGER, names TEXT,  -- its usage, the names as a JSON list; NULL if no user asked for it
        UNIQUE (setup, shape, dtype))""",
    """INSERT INTO problems_6
        SELECT id, setup, json_object('m', m, 'n', n, 'k', k, 'b', b), dtype, count, names FROM problems""",
    "DROP TABLE problems",
    "ALTER TABLE problems_6 RENAME TO problems",
    """CREATE TABLE rules (
        setup INTEGER NOT NULL REFERENCES setups, dtype TEXT NOT NULL,
        rules TEXT NOT NULL,  -- a `Rule` of records.py for each candidate, as a JSON list
        PRIMARY KEY (setup, dtype))""",
)
# Each is from the version before, and a blank file's is 0.
_MIGRATIONS = (_VERSION_1, _VERSION_2, _VERSION_3, _VERSION_4, _VERSION_5, _VERSION_6)
VERSION = len(_MIGRATIONS)

# SQLite lets any column hold anything, so these conditions say what each must hold. In them,
# {0} stands for the column.
_TEXT, _NUMBER = "typeof({0}) = 'text'", "typeof({0}) = 'real'"
_POSITIVE, _COUNT = _NUMBER + " AND {0} > 0", "typeof({0}) = 'integer' AND {0} > 0"
_OPTIONAL, _IF_TIMED = "{0} IS NULL OR ", "fault NOT NULL OR "
_DTYPE = (  # as `is_dtype`
    f"{_TEXT} AND length({{0}}) <= {MAX_DTYPE_LENGTH} AND {{0}} GLOB '[a-z0-9]*' AND {{0}} GLOB '*[a-z]*' "
    "AND {0} NOT GLOB '*[^a-z0-9_.+-]*'"
)
_REFERRED_TO = ("setups", "problems", "candidates")  # to delete such a row would orphan others


def _one_of(words: Iterable[str]) -> str:
    return f"{{0}} IN {tuple(map(str, words))}"


def _json_of(container: str, types: str) -> str:
    return (
        f"CASE WHEN typeof({{0}}) = 'text' AND json_valid({{0}}) THEN json_type({{0}}) = '{container}' "
        f"AND NOT EXISTS (SELECT 1 FROM json_each({{0}}) WHERE type NOT IN ({types})) END"
    )


_TEXTS, _NUMBERS = _json_of("array", "'text'"), _json_of("array", "'real', 'integer'")
_SOUND = {
    "setups": dict.fromkeys(("bench", "kernels", "launch", "device", "driver", "ip"), _TEXT),
    "defaults": {"candidate": _TEXT},
    "problems": {
        "shape": _json_of("object", "'integer', 'true', 'false', 'text'"),
        "dtype": _DTYPE,
        "count": _OPTIONAL + _COUNT,
        "names": "count IS NULL OR " + _TEXTS,
    },
    "candidates": {"label": _TEXT},
    "cells": {
        "candidate": "{0} IN (SELECT id FROM candidates)",
        "fault": _OPTIONAL + _one_of(Fault),
        "detail": "fault IS NULL OR " + _TEXT,
        "skip": _OPTIONAL + _one_of(Skip),
        "time_us": f"CASE WHEN fault IS NULL THEN {_POSITIVE} ELSE {{0}} IS NULL END",
        "pack_us": _OPTIONAL + _NUMBER,
        "samples_us": _IF_TIMED + _NUMBERS,
        "rounds": f"CASE WHEN fault IS NULL THEN {_COUNT} ELSE {{0}} IS NULL END",
        "heat": "typeof({0}) = 'integer'",
    },
    "work_groups": {"launch": _TEXT, "time_us": _OPTIONAL + _POSITIVE},
    "searches": {
        "candidate": _TEXT,
        "launch": _OPTIONAL + _TEXT,
        "time_us": _POSITIVE,
        "level": _one_of((*LEVELS, "shortlist")),
        "budget": _OPTIONAL + _NUMBER,
    },
    "baselines": {"candidate": _TEXT},
    "cautions": {"lines": _TEXTS},
    "choices": {"candidate": _TEXT},
    "losses": {"candidate": _TEXT},
    "networks": {"dtype": _DTYPE, "networks": _TEXT},
    "unlisted": {"candidate": _TEXT},
    "rules": {"dtype": _DTYPE, "rules": _TEXT},
}

SMALL_TABLES = tuple(table for table in _SOUND if table != "cells")


def version_of(sql: sqlite3.Connection, path: Path) -> int:
    """The version of a store. Raises `FormatError` for another program's database, or a later release's."""
    queries = "PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master"
    application, version, tables = (sql.execute(query).fetchone()[0] for query in queries)
    if not (application or tables):  # new, or its writer was killed before the first commit
        return 0
    if application != APPLICATION_ID:
        raise FormatError(f"{path} is another program's SQLite database, not an mlgo store")
    if version > VERSION:
        raise FormatError(
            f"{path} is a store of version {version}, and this mlgo reads up to {VERSION}: upgrade mlgo"
        )
    return int(version)


def migrate(sql: sqlite3.Connection, version: int) -> None:
    """Bring a store of `version` up to date, within the caller's transaction."""
    sql.create_function("verdict_3", 1, _verdict_3)
    for migration in _MIGRATIONS[version:]:
        for statement in migration:
            sql.execute(statement)
    sql.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    sql.execute(f"PRAGMA user_version = {VERSION}")


def require_sound(sql: sqlite3.Connection, path: Path, tables: Iterable[str]) -> None:
    """Raise `FormatError`, with the statement that finds the rows, if any is damaged."""
    for table in tables:
        for column, condition in _SOUND[table].items():
            rows = f"FROM {table} WHERE ({condition.format(column)}) IS NOT 1"
            if found := sql.execute(f"SELECT {column} {rows}").fetchone():
                verb, command = ("mend", "SELECT *") if table in _REFERRED_TO else ("drop", "DELETE")
                raise FormatError(
                    f"{path} is damaged: a row of its table {table} has a bad {column}, "
                    f"{found[0]!r:.40}. Use another store, or copy this one and {verb} such rows in "
                    f"sqlite3:\n  {command} {rows};"
                )


def _verdict_3(text: str) -> str:
    """A verdict of version 2, as version 3 has it. A damaged one stays, for its reader to report."""
    try:
        verdict = json.loads(text)
        verdict["left_out"] = [
            {"name": name, "reason": why, "omission": "no-gemm" if why.endswith("no GEMM") else "unsupported"}
            for name, why in verdict["left_out"]
        ]
        for race in filter(None, (verdict["race"], verdict["unseen"])):
            race["stop"] = "out-of-time" if race.pop("out_of_time") else None
            if race["reason"] == "every problem had to be left out":
                race["stop"] = "all-left-out"
    except (ValueError, TypeError, KeyError, AttributeError):
        return text
    return json.dumps(verdict)
