"""One SQLite file, opened with care: transactions, a version check and errors that name the file."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from mlgo.errors import FormatError, MlgoError
from mlgo.files import StrPath, replacing, require_writable
from mlgo.kinds import Kind
from mlgo.timings import schema

_BUSY_TIMEOUT_S = 60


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
            if not blank and application != schema.APPLICATION_ID:
                raise FormatError(f"{self.path} is another program's SQLite database, not an mlgo store")
            if version > schema.VERSION:
                raise FormatError(
                    f"{self.path} is a store of version {version}, and this mlgo reads up to "
                    f"{schema.VERSION}: upgrade mlgo"
                )
            if missing := schema.tables_since(0 if blank else version):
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
    sql.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")
    sql.execute(f"PRAGMA user_version = {schema.VERSION}")


def _stand_in(sql: sqlite3.Connection, tables: list[str]) -> None:
    """A reader leaves the file as it is, and sees the tables that it lacks as empty."""
    sql.execute("PRAGMA temp_store = MEMORY")
    for table in tables:
        sql.execute(table.replace("CREATE TABLE", "CREATE TEMP TABLE"))
