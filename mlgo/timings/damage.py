"""What the rows of a store must hold. SQLite itself lets any column hold anything."""

from collections.abc import Iterable

from mlgo.errors import FormatError
from mlgo.gemm.problem import MAX_DIMENSION, MAX_DTYPE_LENGTH
from mlgo.timings.database import Database
from mlgo.timings.records import Fault


def _one_of(words: Iterable[str]) -> str:
    return f"{{0}} IN {tuple(map(str, words))}"


def _list_of(types: str) -> str:
    return (
        "CASE WHEN typeof({0}) = 'text' AND json_valid({0}) THEN json_type({0}) = 'array' "
        f"AND NOT EXISTS (SELECT 1 FROM json_each({{0}}) WHERE type NOT IN ({types})) END"
    )


# Conditions in SQL, in which {0} stands for the column.
_TEXT, _NUMBER = "typeof({0}) = 'text'", "typeof({0}) = 'real'"
_POSITIVE, _COUNT = _NUMBER + " AND {0} > 0", "typeof({0}) = 'integer' AND {0} > 0"
_TEXTS, _NUMBERS = _list_of("'text'"), _list_of("'real', 'integer'")
_OPTIONAL, _IF_TIMED = "{0} IS NULL OR ", "fault NOT NULL OR "
_DTYPE = (  # as `is_dtype`
    f"{_TEXT} AND length({{0}}) <= {MAX_DTYPE_LENGTH} AND {{0}} GLOB '[a-z0-9]*' AND {{0}} GLOB '*[a-z]*' "
    "AND {0} NOT GLOB '*[^a-z0-9_.+-]*'"
)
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
_REFERRED_TO = ("setups", "problems", "candidates")  # to delete such a row would orphan others

SMALL_TABLES = tuple(table for table in _SOUND if table != "cells")


def require_sound(database: Database, tables: Iterable[str]) -> None:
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
