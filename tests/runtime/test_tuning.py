import json
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mlgo
from mlgo import Predictor, Problem
from mlgo.opencl.discovery import describe, find_device
from tests.runtime.searches import CUBE, remembered

# A script with no `__main__` guard, killed as soon as it has its answer.
SCRIPT = """
import os, sys, mlgo
predictor = mlgo.Predictor(tuning_file="tuned.db", tuning_level="rapid", budget=4)
print(predictor.predict(mlgo.Problem(int(sys.argv[1]), 64, 64)).source, flush=True)
os.kill(os.getpid(), 9)
"""


def test_two_killed_processes_lose_nothing_and_train_learns_from_them(mlgo_cli):
    Path("script.py").write_text(SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    for process in [subprocess.Popen([sys.executable, "script.py", m], **pipes) for m in ("64", "32")]:
        out, log = process.communicate(timeout=200)
        assert (out, process.returncode) == ("tuned\n", -signal.SIGKILL), log
        assert "mlgo: tuning" in log
    problems = CUBE, Problem(32, 64, 64)
    predictor = Predictor(tuning_file="tuned.db", tuning_level="none")
    assert [predictor.predict(problem).source for problem in problems] == ["measured"] * 2

    mlgo_cli("train", "--store", "tuned.db")
    mlgo_cli("export")
    assert [Predictor("heuristics.mlgo").predict(problem).source for problem in problems] == ["tree"] * 2


def test_many_threads_tune_once_configs_and_then_work_groups():
    problem = Problem(16, 32, 16)
    with Predictor(tuning_file="tuned.db", tuning_level="rapid", budget=None) as predictor:
        with ThreadPoolExecutor(4) as pool:
            choices = list(pool.map(predictor.predict, [problem] * 4))
        a, b = np.ones((16, 16), np.float32), np.ones((16, 32), np.float32)
        assert (predictor.matmul(a, b) == 16).all()
    assert sorted(choice.source for choice in choices) == ["measured"] * 3 + ["tuned"]
    assert all("ran to its end" in choice.reason for choice in choices)
    sql = sqlite3.connect("tuned.db")
    assert sql.execute("SELECT count(*) FROM cells").fetchone()[0] > 1
    assert sql.execute("SELECT count(*) FROM work_groups").fetchone()[0] > 1


def test_the_shell_tunes_what_the_file_does_not_cover(mlgo_cli, trained, tmp_path):
    remembered(tmp_path / "t.db", Problem(500, 8, 8), level="exhaustive")
    Predictor().load(tmp_path / "t.db")  # into the default tuning file
    (tmp_path / "shapes.csv").write_text("m,n,k\n64,64,64\n500,8,8\n2,8,8\n")
    predict = "predict", trained(), "--shapes", "shapes.csv", "--json"
    assert "--tune would tune it" in mlgo_cli(*predict).stderr
    rows = json.loads(mlgo_cli(*predict, "--tune").stdout)
    assert [row["source"] for row in rows] == ["tree", "measured", "tuned"]
    kept = Predictor(tuning_level="none").predict(Problem(2, 8, 8))
    assert (str(kept.config), kept.source) == (rows[2]["candidate"], "measured")


def test_a_measurement_comes_before_the_trees_and_brings_its_launch(one_leaf):
    tuned = remembered("tuned.db", launch="plain 2 2 1 0")
    with Predictor(one_leaf("native", (4, 4, 4)), tuning_file=tuned, profiling=True) as predictor:
        assert predictor.predict(CUBE).source == "measured"
        predictor.matmul(np.ones((64, 64), np.float32), np.ones((64, 64), np.float32))
        predictor.write_profile("profile.json")
    assert "LWS[2,2,1]" in Path("profile.json").read_text()


def test_use_mode_merges_and_saves_without_writing_the_tuning_file():
    ours, theirs = remembered("ours.db"), remembered("theirs.db", other := Problem(8, 8, 8))
    before = ours.read_bytes()
    with Predictor(tuning_file=ours, tuning_level="none") as predictor:
        assert predictor.predict(other).source == "default"
        predictor.load(theirs)
        assert predictor.predict(other).source == "measured"
        predictor.save("shipped.db")
    assert ours.read_bytes() == before
    shipped = Predictor(tuning_file="shipped.db", tuning_level="none")
    assert [shipped.predict(problem).source for problem in (CUBE, other)] == ["measured"] * 2


def test_a_problem_too_large_to_tune_still_has_an_answer():
    huge = Problem(1 << 20, 1 << 20, 8)
    with Predictor() as predictor, pytest.warns(mlgo.MlgoWarning, match="too large"):
        assert predictor.predict(huge).source == "default"
    with Predictor(strict=True) as predictor, pytest.raises(mlgo.MlgoError, match="too large"):
        predictor.predict(huge)


def test_load_and_save_raise():
    with Predictor(tuning_file="tuned.db") as predictor:
        with pytest.raises(mlgo.MlgoError, match=r"absent\.db"):
            predictor.load("absent.db")
        with pytest.raises(mlgo.MlgoError, match="no folder"):
            predictor.save("absent/copy.db")


def test_results_from_another_thread_count_are_named_and_not_used():
    if find_device(None).max_compute_units < 2 or describe(find_device(None)).kind != "CPU":
        pytest.skip("needs a CPU device with two cores")
    with pytest.warns(mlgo.MlgoWarning, match="1 threads"):
        predictor = Predictor(tuning_file=remembered("tuned.db"), tuning_level="none", num_threads=1)
    assert predictor.predict(CUBE).source == "default"
    assert (predictor.matmul(np.ones((4, 8), np.float32), np.ones((8, 8), np.float32)) == 8).all()


def test_an_acl_tuner_file_is_refused_untouched():
    content = "lws\ngemm_mm_native_f32_64_48_32_2_2_4_8_g78_MP2;8;2;2\n"
    Path("acl_tuner.csv").write_text(content)
    with pytest.raises(mlgo.FormatError, match="ACL's kernels"):
        Predictor(tuning_file="acl_tuner.csv")
    assert Path("acl_tuner.csv").read_text() == content
