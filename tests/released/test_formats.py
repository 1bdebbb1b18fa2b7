"""Files that a released version wrote. They are never made again: each must open whole for ever."""

import gzip
import json
import math
import runpy
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import mlgo
from mlgo.gemm.layers import Omission
from mlgo.opencl.plan import KERNEL_VERSION
from mlgo.outputs import output_at
from mlgo.store.records import Cell, Failure, Fault, Skip, Timing
from mlgo.store.store import Store
from mlgo.store.verdicts import Stop
from mlgo.trees.card import read_card
from mlgo.trees.model import read_model

FIRST = Path(__file__).parents[1] / "data" / "released" / "1"
SECOND = FIRST.with_name("2")
THIN, WIDE = mlgo.Problem(1, 256, 256), mlgo.Problem(512, 256, 256)


@pytest.fixture(autouse=True)
def first_release(tmp_path):
    shutil.copytree(FIRST, tmp_path, dirs_exist_ok=True)
    unpack(FIRST, tmp_path)


def unpack(release, folder):
    for name in "timings.db", "tuning.db":
        (folder / name).write_bytes(gzip.decompress((release / f"{name}.gz").read_bytes()))


def as_if_tuned_here(mlgo_cli, path):
    """Give a tuning file this device's name and driver. It keeps its version of the kernels."""
    device, *_ = json.loads(mlgo_cli("devices", "--json").stdout)
    driver = device["driver"] + f", {device['compute_units']} threads" * (device["kind"] == "CPU")
    with closing(sqlite3.connect(path)) as sql, sql:
        sql.execute("UPDATE setups SET device = ?, driver = ?", (device["name"], driver))


def test_a_store_of_version_1(tmp_path):
    with Store(tmp_path / "timings.db") as store:
        table, (first, *_) = store.table(1), store.cells(1, [THIN])
        assert store.searches(1)[THIN].launch == "split 4 1 32 0"
    assert table.times[WIDE] == {"native[1 4 4]": 90, "native[4 4 4]": 20, "native[8 8 8]": math.inf}
    assert (table.usage[WIDE].names, table.setup.device) == (("dense",), "Example GPU")
    assert first.result.samples_us == (3, 3.5)


def test_a_store_needs_no_function_that_an_older_boards_sqlite_lacks(tmp_path, monkeypatch):
    connect, later = sqlite3.connect, {"iif", "format", "unixepoch", "concat", "sign", "->", "->>"}

    def as_of_3_26(*arguments, **options):
        sql = connect(*arguments, **options)
        sql.set_authorizer(lambda _action, _table, name, *_: sqlite3.SQLITE_DENY * (name in later))
        return sql

    monkeypatch.setattr(sqlite3, "connect", as_of_3_26)
    with Store(tmp_path / "timings.db", write=True) as store:
        assert store.table(1).times[WIDE]["native[4 4 4]"] == 20


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_migration_keeps_every_value_and_makes_one_heat_of_a_problem(tmp_path, release):
    def rows():
        cells = "problem, candidate, time_us, pack_us, samples_us, rounds, fault, detail FROM cells"
        with closing(sqlite3.connect(tmp_path / "timings.db")) as sql:
            return [sql.execute(f"SELECT {columns}").fetchall() for columns in (cells, "* FROM drift")]

    unpack(release, tmp_path)
    before = rows()
    with Store(tmp_path / "timings.db", write=True) as store:
        assert {cell.heat for setup in store.setups() for cell in store.results(setup)} == {0}
        # A later run, on a device at half the speed, finds a candidate that takes half the default's time.
        old = store.table(1).times[THIN]
        default = min(old, key=old.get)
        assert rows() == before
        store.add(1, [Cell(THIN, c, Timing(old[default] * x), heat=7) for c, x in ((default, 2), ("new", 1))])
        times = store.table(1).times[THIN]
    assert {c: time / times[default] for c, time in times.items()} == pytest.approx(
        {c: time / old[default] for c, time in old.items()} | {"new": 0.5}
    )


def test_a_model_a_card_and_a_file_of_version_1():
    (entry,) = read_model(FIRST / "model.json")
    assert [entry.choose(problem) for problem in (THIN, WIDE)] == ["native[1 4 4]", "native[4 4 4]"]
    card = read_card(FIRST / "heuristics.mlgo")
    assert card.describes((FIRST / "heuristics.mlgo").read_bytes())
    assert card.facts("example-gpu", "f32").ranges["m"] == (1, 512)
    assert mlgo.Heuristics.load(FIRST / "heuristics.mlgo").leaf("example-gpu", WIDE, "native") == (4, 4, 4)


def test_a_model_of_version_1_can_be_exported_as_code(tmp_path):
    output_at(tmp_path / "pick.py").write(read_model(FIRST / "model.json"))
    pick = runpy.run_path(tmp_path / "pick.py")["pick"]
    assert [pick(*problem.shape) for problem in (THIN, WIDE)] == ["native[1 4 4]", "native[4 4 4]"]


def test_a_model_of_version_2():
    (entry,) = read_model(SECOND / "model.json")
    chosen = [entry.choose(mlgo.Problem(8, n, 8, dtype="f16-nt")) for n in (64, 65)]
    assert chosen == ["py:{'vector': 16}", "generic"]
    assert entry.tree.value == ("py:{'vector': 16}", "generic", "slow")


def test_every_command_takes_the_files_of_version_1(mlgo_cli, tmp_path):
    before = (tmp_path / "timings.db").read_bytes()
    dumped = mlgo_cli("dump").stdout
    assert "512,256,256,1,f32,native[8 8 8],,crashed" in dumped
    mlgo_cli("report")
    assert "dense" in (tmp_path / "report.html").read_text()
    mlgo_cli("export", "again.mlgo")
    assert (tmp_path / "again.mlgo").read_bytes() == (FIRST / "heuristics.mlgo").read_bytes()
    for file in "model.json", "heuristics.mlgo":
        (answer,) = json.loads(mlgo_cli("predict", file, 1, 256, 256, "--json").stdout)
        assert answer["candidate"] == "native[1 4 4]"
    mlgo_cli("import", "timings.db", "--store", "merged.db")
    assert mlgo_cli("dump", "--store", "merged.db").stdout == dumped
    assert (tmp_path / "timings.db").read_bytes() == before  # reading it changed nothing

    (tmp_path / "more.csv").write_text("m,n,k,candidate,time_us\n8,8,8,a,1\n")
    mlgo_cli("import", "more.csv")
    assert mlgo_cli("dump", "--setup", 1).stdout == dumped  # and writing to it lost nothing


def test_a_tuning_file_of_version_1(mlgo_cli, tmp_path):
    """Its kernels were of version 1 too, so its winner is only a guess."""
    as_if_tuned_here(mlgo_cli, tmp_path / "tuning.db")
    with pytest.warns(mlgo.MlgoWarning, match="first guesses"):
        predictor = mlgo.Predictor(tuning_file=tmp_path / "tuning.db", tuning_level="none")
    with predictor:
        choice, a = predictor.predict(mlgo.Problem(64, 64, 64)), np.ones((64, 64), np.float32)
        assert (predictor.matmul(a, a) == 64).all()
    assert (str(choice.config), choice.source) == ("reshaped-only-rhs[4 8 4 1 0 0 0]", "neighbour")


@pytest.mark.parametrize("write", [False, True])
def test_a_store_of_version_2(tmp_path, write):
    unpack(SECOND, tmp_path)
    before = (tmp_path / "timings.db").read_bytes()
    with Store(tmp_path / "timings.db", write=write) as store:
        results, table = [cell.result for cell in store.cells(2)], store.table(2)
        raced, unraced = store.verdicts(2)
        assert store.hung_candidates(2) == {"native[2 2 2]"}
    assert ((tmp_path / "timings.db").read_bytes() == before) != write
    assert results == [
        Timing(3, (3, 3.5), 1.5, 2),
        Failure(Fault.STALLED, "no answer in 9 s"),
        Timing(5, (5,)),
        Failure(Fault.INVALID, "`valid` turns it down, so it was not run", Skip.RULED_OUT),
        Timing(90, (90,)),
        Failure(Fault.INVALID, "the device has no images"),
        Timing(20, (20,)),
        Failure(Fault.TIMEOUT, "not run: one launch would take 9.0 s", Skip.WOULD_TIME_OUT),
    ]
    assert (table.other_baselines, table.cautions) == ({THIN: "native[4 4 4]"}, ("the clock is not fixed",))
    assert [(x.name, x.omission) for x in raced.left_out] == [
        ("dw", Omission.NO_GEMM),
        ("odd", Omission.UNSUPPORTED),
    ]
    assert (raced.race.gain.ratio, raced.race.problems[0].names) == (4.5, ("dense",))
    assert (raced.race.stop, raced.unseen.stop, unraced.race.stop) == (
        None,
        Stop.OUT_OF_TIME,
        Stop.ALL_LEFT_OUT,
    )


def test_an_impossible_time_in_an_old_store_is_no_wrong_product(tmp_path):
    unpack(SECOND, tmp_path)
    with closing(sqlite3.connect(tmp_path / "timings.db")) as sql, sql:
        sql.execute("UPDATE cells SET fault = 'wrong' WHERE fault IN ('stalled', 'timed-out')")
        sql.execute(
            "UPDATE cells SET detail = ? WHERE detail GLOB 'not run*'",
            ["its time is zero, negative or not a number"],
        )
    with Store(tmp_path / "timings.db") as store:
        assert store.table(2).wrong == {"native[2 2 2]"}


def test_every_command_takes_a_store_of_version_2(mlgo_cli, tmp_path):
    unpack(SECOND, tmp_path)
    dumped = mlgo_cli("dump").stdout
    assert "1,256,256,1,f32,native[8 8 8],,invalid" in dumped
    mlgo_cli("train")
    assert "4.50x" in mlgo_cli("report").stdout
    mlgo_cli("import", "timings.db", "--store", "merged.db")
    assert mlgo_cli("dump", "--store", "merged.db").stdout == dumped
    # Its first setup is of our kernels, launched as ACL launches. They now serve `matmul` alone.
    (entry,) = json.loads(mlgo_cli("train", "--setup", 1, "--json").stdout)["entries"]
    assert (entry["ip"], entry["reader"], entry["scores"]["cells"]) == ("g710", "mlgo", 4)


@pytest.mark.parametrize("level", ["none", "rapid"])
def test_a_tuning_file_of_version_2(mlgo_cli, tmp_path, level):
    unpack(SECOND, tmp_path)
    with Store(tmp_path / "tuning.db") as store:
        efforts = [(x.level, x.budget, x.complete) for _, x in sorted(store.searches(1).items())]
    assert efforts == [
        ("rapid", 3, True),
        ("normal", 0.5, False),
        ("exhaustive", math.inf, True),
        ("rapid", 0, False),
    ]
    as_if_tuned_here(mlgo_cli, tmp_path / "tuning.db")
    with closing(sqlite3.connect(tmp_path / "tuning.db")) as sql, sql:  # or its winner is only a guess
        sql.execute("UPDATE setups SET kernels = ?", (KERNEL_VERSION,))
    a = np.ones((64, 64), np.float32)
    with mlgo.Predictor(tuning_file=tmp_path / "tuning.db", tuning_level=level, profiling=True) as predictor:
        choice = predictor.predict(mlgo.Problem(64, 64, 64))
        assert (predictor.matmul(a, a) == 64).all()
        predictor.write_profile(tmp_path / "profile.json")
    assert (str(choice.config), choice.source) == ("reshaped-only-rhs[4 8 4 1 0 0 0]", "measured")
    assert "LWS[2,2,1]" in (tmp_path / "profile.json").read_text()
