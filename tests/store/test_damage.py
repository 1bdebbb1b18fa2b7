"""SQLite lets any column hold anything, and people edit stores by hand."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from mlgo import FormatError, Problem
from mlgo.acl.files import BenchmarkRun
from mlgo.cli.app import app
from mlgo.gemm.config import from_label
from mlgo.store.records import Cell, Fault
from mlgo.store.store import Store
from tests.store.test_store import filled

TIMED = "WHERE fault IS NULL"


def execute(statement):
    with closing(sqlite3.connect("timings.db", isolation_level=None)) as sql:
        sql.execute(statement)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    filled("timings.db")


@pytest.mark.parametrize(
    ("statement", "column"),
    [
        (f"UPDATE cells SET time_us = 'fast' {TIMED}", "time_us"),
        (f"UPDATE cells SET time_us = -1 {TIMED}", "time_us"),
        (f"UPDATE cells SET time_us = NULL {TIMED}", "time_us"),
        (f"UPDATE cells SET samples_us = '[1, 2' {TIMED}", "samples_us"),
        (f"UPDATE cells SET samples_us = '[\"a\"]', rounds = 2 {TIMED}", "samples_us"),
        (f"UPDATE cells SET rounds = NULL {TIMED}", "rounds"),
        ("UPDATE cells SET fault = 'melted' WHERE fault NOT NULL", "fault"),
        ("DELETE FROM candidates WHERE label = 'a'", "candidate"),
        ("UPDATE candidates SET label = x'ff' WHERE label = 'a'", "label"),
        ("UPDATE problems SET shape = json_set(shape, '$.m', 1.5)", "shape"),
        ("UPDATE problems SET shape = shape || 'x'", "shape"),
        ("UPDATE problems SET dtype = 'f 64'", "dtype"),
        ("UPDATE problems SET count = 0.5", "count"),
        ("UPDATE problems SET names = NULL", "names"),
        ("UPDATE problems SET names = '[1]'", "names"),
        ("UPDATE setups SET device = x'00'", "device"),
        ("INSERT INTO cautions VALUES (1, '{')", "lines"),
        ("UPDATE cells SET heat = 'first'", "heat"),
        ("INSERT INTO searches VALUES (1, 'native[4 4 4]', NULL, 'fast', 'rapid', 1, NULL)", "time_us"),
        ("INSERT INTO searches VALUES (1, 'native[4 4 4]', NULL, 1.5, 'rapid', 1, 'long')", "budget"),
        ("INSERT INTO searches VALUES (1, 'native[4 4 4]', NULL, 1.5, 'deep', 1, NULL)", "level"),
        ("UPDATE cells SET skip = 'bored' WHERE fault NOT NULL", "skip"),
    ],
)
def test_a_damaged_row_is_named_and_the_store_is_left_alone(statement, column):
    execute(statement)
    before = Path("timings.db").read_bytes()
    for line in "train", "dump", "import timings.db --store other.db":
        with pytest.raises(FormatError, match=f"timings.db is damaged: .* bad {column},"):
            app(line.split(), standalone_mode=False)
    assert Path("timings.db").read_bytes() == before


def test_the_advice_saves_the_other_cells():
    execute(f"UPDATE cells SET time_us = 'fast' {TIMED}")
    with Store("timings.db") as store, pytest.raises(FormatError) as raised:
        store.table(1)
    execute(re.search("DELETE .*", str(raised.value))[0])
    with Store("timings.db") as store:
        assert [cell.candidate for cell in store.cells(1)] == ["b"]


@pytest.mark.parametrize("time_ms", [1e-9, 1e307])
def test_a_benchmark_whose_time_has_no_value_in_microseconds_does_not_damage_the_store(time_ms):
    problem, label = Problem(7, 7, 7), "native[4 4 4]"
    run = BenchmarkRun("", "", problem, from_label(label), {"gemm_mm_native": [time_ms]}, "")
    with Store("timings.db", write=True) as store:
        store.add(1, [Cell(problem, label, run.result)])
        assert next(store.cells(1, [problem])).result.fault is Fault.WRONG
