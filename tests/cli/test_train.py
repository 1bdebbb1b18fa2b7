"""`train`, `export` and `evaluate`, as a user runs them."""

import gzip
import json
import os
import random
import runpy
from pathlib import Path

import pytest

from mlgo import Heuristics, Problem
from mlgo.errors import MlgoError
from mlgo.store.records import Cell, Timing
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from mlgo.trees.load import load_trees
from mlgo.workflows.trees import predict

THIN, WIDE = "reshaped-only-rhs[1 4 4 8 1 1 0]", "reshaped[4 4 4 2 2 1 1 1 0]"


def write_table(path, sizes, labels=(THIN, WIDE), extra=""):
    rows = (f"{m},64,64,1,{c},{1 + (wide == (m < 30))}\n" for m in sizes for wide, c in enumerate(labels))
    path.write_text("m,n,k,b,candidate,time_us\n" + "".join(rows) + extra)


def test_a_store_and_a_table_go_into_one_file(mlgo_cli, tmp_path):
    with Store(tmp_path / "timings.db", write=True) as store:
        setup = store.register(Setup("acl", "v52.3.0", "acl", "Mali-G715", "r1", "g715"), {"f32": THIN})
        times = {THIN: 3.0, WIDE: 2.0, "native[4 4 4]": 1.0}
        store.add(
            setup,
            [Cell(Problem(m, 64, 64), c, Timing(t)) for m in (1, 8, 60, 400, 2000) for c, t in times.items()],
        )
    done = mlgo_cli("train")
    for expected in "unseen problems", "measured problems", "best single", "1.50x", "ACL would not obey":
        assert expected in done.stdout
    assert "Next: mlgo export heuristics.mlgo\n" in done.stderr

    write_table(tmp_path / "t.csv", [1, 2, 4, 100, 200])
    mlgo_cli("train", "t.csv", "--model", "t.json", "--for", "acl")
    assert "--ip" in mlgo_cli("export", "--model", "t.json", fails=True).stderr
    done = mlgo_cli("export", "h.mlgo", "--model", "model.json", "--model", "t.json", "--ip", "g610")
    trees = Heuristics.load(tmp_path / "h.mlgo")
    assert [trees.strategy(ip, Problem(2, 64, 64)) for ip in ("g715", "g610")] == [
        "reshaped",
        "reshaped-only-rhs",
    ]
    ours, theirs = json.loads((tmp_path / "h.mlgo.json").read_text())["entries"]
    assert "MMUL" in done.stderr
    assert "MMUL" in str(ours["warnings"])
    assert theirs["warnings"] == []
    assert "MLGOTuningFilePath" in done.stdout

    write_table(tmp_path / "other.csv", [3, 300, 3000])
    entries = json.loads(mlgo_cli("evaluate", "h.mlgo", "other.csv", "--json").stdout)["entries"]
    assert [(e["ip"], e["overall"]["mean"]) for e in entries] == [
        ("g715", pytest.approx(0.5 ** (1 / 3), abs=1e-5)),
        ("g610", 1),
    ]
    assert "Far from the shapes in training: 1 problem" in mlgo_cli("evaluate", "h.mlgo", "other.csv").stdout


@pytest.mark.parametrize(
    ("faster", "words"),
    [
        ("False", "the tree is only the default. It changes nothing"),
        ("problem.m == 300", "the tree is only the default. The choice differs only on 1 measured shape."),
        ("True", None),
    ],
)
def test_train_and_export_say_if_the_tree_is_only_the_default(mlgo_cli, tmp_path, faster, words):
    """The default is `wide` where that is valid, and `plain` elsewhere."""
    (tmp_path / "kernels.py").write_text(f"""
device, candidates = "Sim", ["wide", "plain", "other"]
def valid(problem, candidate):
    return candidate != "wide" or problem.n % 8 == 0
def measure(problem, candidate):
    return {{"wide": 10, "plain": 11, "other": 5 if {faster} else 20}}[candidate]
""")
    rows = (f"{m},{8 + m % 200 // 100},8\n" for m in range(100, 1300, 100))
    (tmp_path / "shapes.csv").write_text("m,n,k\n" + "".join(rows))
    mlgo_cli("collect", "shapes.csv", "--bench", "kernels.py", "--level", "exhaustive")
    for printed in mlgo_cli("train").stdout, mlgo_cli("export", "pick.py").stdout:
        assert words in printed if words else "only the default" not in printed


def test_the_default_config_is_named_where_it_is_all_that_a_file_has(mlgo_cli, tmp_path):
    with Store(tmp_path / "timings.db", write=True) as store:
        setup = store.register(Setup("mlgo", "1", "derived", "GPU", "1", "gpu"), {"f32": THIN})
        store.add(setup, [Cell(Problem(8, 64, 64), c, Timing(t)) for c, t in ((THIN, 1), (WIDE, 2))])
    for command in "train", "export":
        assert f"For f32, the tree is only the default, {THIN}. It changes" in mlgo_cli(command).stdout


def test_opaque_labels_work_through_the_model(mlgo_cli, tmp_path):
    write_table(tmp_path / "t.csv", [1, 2, 4, 100, 200], ("thin", "wide"), extra="1,64,64,1,broken,0\n")
    done = mlgo_cli("train", "t.csv", "--json")
    assert "line 12" in done.stderr
    (entry,) = json.loads(done.stdout)["entries"]
    assert (entry["scores"]["measured"]["mean"], entry["left_out"]) == (1, {"never ran": 1})
    assert "DotMLGO holds only configs" in mlgo_cli("export", "--ip", "g710", fails=True).stderr

    write_table(tmp_path / "other.csv", [1, 3, 300], ("thin", "wide"), extra="3,64,64,1,new,0.25\n")
    (entry,) = json.loads(mlgo_cli("evaluate", "model.json", "other.csv", "--json").stdout)["entries"]
    assert (entry["scores"]["unseen"]["mean"], entry["scores"]["measured"]["problems"]) == (0.5, 1)
    assert '"best" is the best measured' in mlgo_cli("evaluate", "model.json", "other.csv").stdout
    write_table(tmp_path / "configs.csv", [1])
    assert "no time for anything" in mlgo_cli("evaluate", "model.json", "configs.csv", fails=True).stderr


def test_the_bytes_depend_on_neither_the_threads_nor_the_blas_kernels(mlgo_cli, tmp_path):
    table = Path(__file__).parents[2] / "datasets" / "acl_h200_f32.csv.gz"
    header, *rows = gzip.decompress(table.read_bytes()).decode().splitlines(keepends=True)
    (tmp_path / "t.csv").write_text(header + "".join(random.Random(0).sample(rows[:3000], 400)))
    elsewhere = {"OPENBLAS_CORETYPE": "Nehalem", "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4"}
    for name, threads, more in ("a", "1", elsewhere), ("b", "4", {}):
        limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LOKY_MAX_CPU_COUNT"), threads)
        mlgo_cli(
            "train", "t.csv", "--model", name, env=os.environ | limits | more | {"PYTHONHASHSEED": threads}
        )
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train", "timings.db"),
        ("train missing.csv", "missing.csv"),
        ("train t.csv --setup 1", "--setup"),
        ("train t.csv --model nowhere/model.json", "no folder"),
        ("train t.csv --model t.csv", "would overwrite"),
        ("train t.csv --max-leaves 0", "--max-leaves"),
        ("export", "mlgo train"),
        ("export --model t.csv", "not an mlgo model"),
        ("export t.csv --model t.csv", "would overwrite"),
        ("evaluate t.csv t.csv", "t.csv"),
    ],
)
def test_bad_input_gets_one_message(mlgo_cli, tmp_path, arguments, message):
    write_table(tmp_path / "t.csv", [1])
    assert message in mlgo_cli(*arguments.split(), fails=True).stderr


def test_a_table_of_other_types_and_labels_becomes_code(mlgo_cli, tmp_path):
    cells = ("bf16", "a", 1), ("bf16", "b", 2), ("f16-nt", "a", 2), ("f16-nt", "b", 1)
    rows = "".join(f"8,8,8,{dtype},{label},{time}\n" for dtype, label, time in cells)
    (tmp_path / "t.csv").write_text("m,n,k,dtype,candidate,time_us\n" + rows)
    assert "Next: mlgo export pick.py" in mlgo_cli("train", "t.csv").stderr
    done = mlgo_cli("export", "pick.py", "--name", "choose")
    assert "from pick import choose" in done.stdout
    assert "Predictor" not in done.stdout + done.stderr
    choose = runpy.run_path(tmp_path / "pick.py")["choose"]
    assert [choose(9, 9, 9, dtype=dtype) for dtype in ("bf16", "f16-nt")] == ["a", "b"]

    problem = Problem(9, 9, 9, dtype="f16-nt")
    assert predict(load_trees(tmp_path / "model.json"), [problem], ip=None, tune=False)[0].candidate == "b"
    for file, message in (
        ("model.json", "no f32 trees: name one of bf16, f16-nt"),
        ("pick.py", "give the model"),
    ):
        with pytest.raises(MlgoError, match=message):
            predict(load_trees(tmp_path / file), [Problem(9, 9, 9)], ip=None, tune=False)


@pytest.mark.parametrize(
    "damage", [lambda card: card[:-9], lambda card: card.replace('"sha256": "', '"sha256": "0')]
)
def test_every_command_sets_a_damaged_or_stale_card_aside(mlgo_cli, tmp_path, damage):
    write_table(tmp_path / "t.csv", [1, 2, 100, 200])
    mlgo_cli("train", "t.csv")
    mlgo_cli("export", "h.mlgo", "--ip", "gpu")
    (card := tmp_path / "h.mlgo.json").write_text(damage(card.read_text()))
    warnings = set()
    for line in "predict h.mlgo 2 64 64", "evaluate h.mlgo t.csv", "verify h.mlgo --replay t.csv":
        (warning,) = (line for line in mlgo_cli(*line.split()).stderr.splitlines() if "warning" in line)
        warnings.add(warning)
    (warning,) = warnings
    assert "answer for every shape" in warning
