import math
import sqlite3
from dataclasses import replace

import pytest

from mlgo import FormatError, MlgoError, Problem
from mlgo.store.records import Cell, Failure, Fault, Timing, Usage
from mlgo.store.setup import Setup
from mlgo.store.store import Store

SETUP = Setup("mlgo", "1", "derived", "Some GPU", "1.0", "some-gpu")
PROBLEM = Problem(3, 4, 5)
CELLS = [
    Cell(PROBLEM, "a", Timing(2.0, (2.5, 2.0, 1.5), 7.0)),
    Cell(PROBLEM, "b", Failure(Fault.CRASH, "11")),
]


def filled(path, setup=SETUP, cells=CELLS):
    with Store(path, write=True) as store:
        number = store.register(setup, {"f32": "a"})
        store.set_usage(number, {PROBLEM: Usage(3, ("conv1",))})
        store.add(number, cells)
    return path


def test_cells_come_back_whole(tmp_path):
    with Store(filled(tmp_path / "a?#.db")) as store:
        table = store.table(1)
        assert list(store.cells(1)) == CELLS
    assert table.times == {PROBLEM: {"a": 2.0, "b": math.inf}}
    assert (table.usage, table.defaults, table.setup) == (
        {PROBLEM: Usage(3, ("conv1",))},
        {"f32": "a"},
        SETUP,
    )


def test_setups_never_mix(tmp_path):
    newer = replace(SETUP, driver="2.0")
    filled(filled(tmp_path / "t.db"), newer, CELLS[:1])
    with Store(filled(tmp_path / "t.db", cells=[])) as store:
        assert list(store.setups().items()) == [(2, newer), (1, SETUP)]
        assert store.table(2).times == {PROBLEM: {"a": 2.0}}


def test_merging_twice_adds_nothing(tmp_path):
    filled(tmp_path / "ours.db", cells=CELLS[:1])
    with Store(filled(tmp_path / "theirs.db")) as theirs, Store(tmp_path / "ours.db", write=True) as ours:
        assert (ours.merge(theirs), ours.merge(theirs)) == (1, 0)
        assert list(ours.cells(1)) == CELLS


def test_a_reader_cannot_write(tmp_path):
    with Store(filled(tmp_path / "t.db")) as store, pytest.raises(MlgoError, match="readonly"):
        store.add(1, CELLS)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [("PRAGMA user_version = 99", "upgrade"), ("PRAGMA application_id = 0", "another")],
)
def test_a_newer_or_foreign_file_is_left_alone(tmp_path, statement, cause):
    path = filled(tmp_path / "t.db")
    sqlite3.connect(path).execute(statement).connection.close()
    before = path.read_bytes()
    with pytest.raises(FormatError, match=cause):
        Store(path, write=True)
    assert path.read_bytes() == before


def test_a_damaged_file_is_left_alone(tmp_path):
    path = filled(tmp_path / "t.db")
    path.write_bytes(damaged := path.read_bytes()[:5000])
    with pytest.raises(FormatError, match="damaged"):
        Store(path, write=True)
    assert path.read_bytes() == damaged
