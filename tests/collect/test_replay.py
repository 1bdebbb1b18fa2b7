import csv

import pytest

from mlgo import Problem
from mlgo.benches.base import Bench
from mlgo.benches.replay import open_replay
from mlgo.collect.collect import collect
from mlgo.options import BenchOptions
from mlgo.store.records import Usage
from mlgo.store.store import Store
from tests.collect.simulated import LABELS, true_us, write_table


class Watched(Bench):
    """Another bench, with a list of the cells that it was asked for."""

    def __init__(self, bench):
        self.bench, self.asked = bench, []

    def describe(self):
        return self.bench.describe()

    def inspect(self, cells):
        return self.bench.inspect(cells)

    def measure(self, requests, deadline):
        self.asked += [(request.problem, request.candidate) for request in requests]
        return self.bench.measure(requests, deadline)


def replayed(table, path, **options):
    bench = Watched(open_replay(table, BenchOptions()))
    with Store(path, write=True) as store:
        summary = collect(bench, store, dict.fromkeys(bench.describe().recorded, Usage()), **options)
        return store.table(1).times, bench.asked, summary


def test_a_replay_reveals_what_was_asked_once_and_repeats_for_a_seed(tmp_path):
    table = write_table(tmp_path / "table.csv", 60)
    runs = [
        replayed(table, tmp_path / f"{name}.db", max_measurements=150, seed=seed)
        for name, seed in (("a", 1), ("b", 1), ("c", 2))
    ]
    (times, asked, _), again, other = runs
    assert len(asked) == len(set(asked)) == 150
    assert {(p, c): t for p, row in times.items() for c, t in row.items()} == {a: true_us(*a) for a in asked}
    assert again[1] == asked != other[1]


def test_cells_not_revealed_do_not_sway_the_choice(tmp_path):
    table = write_table(tmp_path / "table.csv", 60)
    times, asked, _ = replayed(table, tmp_path / "a.db", max_measurements=150)
    header, *rows = csv.reader(table.read_text().splitlines())
    for row in rows:
        if row[4] not in times.get(Problem(*map(int, row[:3])), ()):
            row[5] = "0.001"
    table.write_text("".join(",".join(row) + "\n" for row in (header, *reversed(rows))))
    assert replayed(table, tmp_path / "b.db", max_measurements=150)[1] == asked


def test_a_quarter_of_the_cells_finds_nearly_every_winner(tmp_path):
    times, _, _ = replayed(write_table(tmp_path / "table.csv", 100), tmp_path / "a.db", max_measurements=500)
    found = [min(row.values()) < 1.01 * min(true_us(p, c) for c in LABELS) for p, row in times.items()]
    assert sum(found) >= 90  # five cells at random would find about 30


def test_holes_and_failures_in_a_table(tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("m,n,k,b,candidate,time_us\n1,2,3,1,a,5\n1,2,3,1,b,0\n4,5,6,1,b,7\n")
    times, _, summary = replayed(table, tmp_path / "a.db", max_measurements=10)
    assert times == {Problem(1, 2, 3): {"a": 5, "b": float("inf")}, Problem(4, 5, 6): {"b": 7}}
    assert (summary.measured, summary.cells, summary.unmeasured, len(summary.failures)) == (3, 3, 0, 1)


@pytest.mark.parametrize(
    ("options", "kept"), [({}, [0, 1, 2]), ({"no_images": True}, [0, 1]), ({"reader": "acl"}, [1, 2])]
)
def test_only_candidates_that_the_reader_can_use_are_offered(tmp_path, options, kept):
    labels = "native[4 4 4]", "reshaped-only-rhs[4 4 4 2 1 1 0]", "reshaped-only-rhs[4 4 4 2 1 1 1]"
    table = tmp_path / "table.csv"
    table.write_text("m,n,k,b,candidate,time_us\n" + "".join(f"8,8,8,1,{label},5\n" for label in labels))
    (inspection,) = open_replay(table, BenchOptions(**options)).inspect({Problem(8, 8, 8): ()}).values()
    assert inspection.offer.levels["rapid"] == [labels[i] for i in kept]
