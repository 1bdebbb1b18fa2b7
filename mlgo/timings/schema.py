"""The tables of a store. Each version adds to the one before, so an older store lacks only some tables."""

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


def tables_since(version: int) -> list[str]:
    """The statements that bring a store of `version` up to date. A blank file is of version 0."""
    return [table for tables in _ADDED[version:] for table in tables]
