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
        for _ in range(2):
            ours.merge(theirs)
            assert list(ours.results(1)) == CELLS


def heats(**paces):
    """In each heat, "b" takes half as long as "a". A keyword gives a heat's number and the time of "a"."""
    return [
        Cell(PROBLEM, label, Timing(time_us * share, (time_us * share,)), heat=int(name[1:]))
        for name, time_us in paces.items()
        for label, share in (("a", 1), ("b", 0.5))
    ]


def test_only_ratios_within_a_heat_count_and_times_stay_microseconds(tmp_path):
    slow_day = [Cell(PROBLEM, label, Timing(time_us), heat=3) for label, time_us in (("a", 40), ("c", 10))]
    with Store(filled(tmp_path / "t.db", cells=heats(h1=2.5, h2=10) + slow_day)) as store:
        assert store.table(1).times == {PROBLEM: pytest.approx({"a": 10, "b": 5, "c": 2.5})}
        a, b, c = (cell.result for cell in store.cells(1))
    assert [a.time_us, b.time_us, c.time_us] == pytest.approx([10, 5, 2.5])
    assert (b.samples_us, b.rounds) == ((1.25, 5), 2)


def test_one_disturbed_timing_moves_no_time(tmp_path):
    cells = heats(h1=10, h2=10, h3=10, h4=10, h5=10)
    cells[1] = replace(cells[1], result=Timing(85))
    with Store(filled(tmp_path / "t.db", cells=cells)) as store:
        times = store.table(1).times[PROBLEM]
    assert times["b"] / times["a"] == pytest.approx(0.5)


def test_another_stores_heats_of_the_same_cells_add_evidence(tmp_path):
    filled(tmp_path / "ours.db", cells=heats(h1=10))
    with (
        Store(filled(tmp_path / "theirs.db", cells=heats(h2=40))) as theirs,
        Store(tmp_path / "ours.db", write=True) as ours,
    ):
        ours.merge(theirs)
        table = ours.table(1)
    assert (table.times[PROBLEM], table.rounds[PROBLEM, "b"]) == (pytest.approx({"a": 20, "b": 10}), 2)


def test_a_failure_in_any_heat_stands_until_the_cell_is_retried(tmp_path):
    failed = Cell(PROBLEM, "b", Failure(Fault.WRONG), heat=2)
    with Store(filled(tmp_path / "t.db", cells=[*heats(h1=10), failed]), write=True) as store:
        assert store.table(1).times[PROBLEM]["b"] == math.inf
        store.add(1, heats(h3=10))
        assert store.table(1).times[PROBLEM]["b"] == pytest.approx(5)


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
