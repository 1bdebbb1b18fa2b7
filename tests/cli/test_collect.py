import os
import pty
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from mlgo.options import parse_seconds
from mlgo.store.store import Store
from tests.collect.simulated import LABELS, write_table

COLLECT = sys.executable, "-m", "mlgo", "collect"


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "table.csv", 30)


def cells(path):
    with Store(path) as store:
        return list(store.cells(1))


def test_it_says_what_it_measured_what_is_left_and_what_comes_next(mlgo_cli, table):
    done = mlgo_cli("collect", "--replay", table, "--max-measurements", 100, "--store", "my timings.db")
    assert "Measured 100 cells" in done.stdout
    assert "cells a second" in done.stdout
    assert "Left unmeasured: 500 of 600 cells" in done.stdout
    assert done.stderr.endswith("Next: mlgo train --store 'my timings.db'\n")
    assert "\x1b" not in done.stdout + done.stderr


def test_a_terminal_gets_a_bar_with_the_time_left(table, tmp_path):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm"}
    command = [*COLLECT, "--replay", table]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.DEVNULL, stderr=theirs):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how a terminal says that its other end has closed
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert b" s left" in shown


def test_another_setup_is_named_and_kept_apart(mlgo_cli, table, tmp_path):
    mlgo_cli("collect", "--replay", table, "--max-measurements", 5)
    done = mlgo_cli("collect", "--replay", write_table(table, 31), "--max-measurements", 7)
    assert "a new setup" in done.stderr
    assert "the table has changed from '" in done.stderr
    assert len(cells(tmp_path / "timings.db")) == 5


def test_problems_that_the_bench_refuses_are_named(mlgo_cli, table, tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k\n7,7,7\n")
    done = mlgo_cli("collect", "shapes.csv", "--replay", table, fails=True)
    assert "skipped 7,7,7,1 f32: the table has no time for it" in done.stderr
    assert "error: every problem was skipped, so nothing was measured" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--store", "nowhere/t.db"], "there is no folder"),
        (["--replay", "table.csv", "--acl", "bin"], "--replay and --acl"),
        (["--adb", "1234"], "--acl DIR"),
        (["--budget", "soon"], "such as 90s"),
        (["--level", "high"], "exhaustive"),
        (["--replay", "table.csv", "--scheduler", "bogus://x"], "--scheduler"),
        (["--replay", "table.csv", "--scheduler", "tls://127.0.0.1:0"], "--scheduler"),
        (["--replay", "absent.csv"], "absent.csv"),
        (["--replay", "table.csv", "--dtype", "f16"], "has no cell"),
        (["--replay", "table.csv", "--store", "table.csv"], "not a store"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(mlgo_cli, table, tmp_path, arguments, cause):
    before = table.read_bytes()
    assert cause in mlgo_cli("collect", *arguments, fails=True).stderr
    assert (list(tmp_path.iterdir()), table.read_bytes()) == ([table], before)


def test_a_problem_too_large_for_the_device_is_no_success(mlgo_cli, tmp_path):
    (tmp_path / "too_large.csv").write_text("m,n,k,dtype\n32768,65536,384,f16\n")
    stderr = mlgo_cli("collect", "too_large.csv", "--device", "cpu", fails=True).stderr
    assert "skipped 32768,65536,384,1 f16: " in stderr
    assert "error: every problem was skipped" in stderr


def test_budgets():
    spellings = {"90": 90, "90s": 90, "1.5m": 90, "1m30s": 90, " 2 Min": 120, "1h": 3600, "500ms": 0.5}
    assert {text: parse_seconds(text) for text in spellings} == spellings
    for text in "", "0s", "-5", "soon", "5 days", "nan", "1e3", "1.2.3", "1,5m":
        with pytest.raises(ValueError, match="such as 90s"):
            parse_seconds(text)


def test_two_collectors_on_one_store(tmp_path):
    command = [*COLLECT, "--replay", write_table(tmp_path / "table.csv", 300), "--level", "exhaustive"]
    both = [subprocess.Popen([*command, "--seed", seed], cwd=tmp_path) for seed in "12"]
    assert [process.wait() for process in both] == [0, 0]
    assert len(cells(tmp_path / "timings.db")) == 300 * len(LABELS)


@pytest.mark.skipif(sys.platform != "linux", reason="the script looks for orphans in /proc")
def test_three_kills_lose_nothing(tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "kill_collect.py"
    table = write_table(tmp_path / "table.csv", 300)
    done = subprocess.run([sys.executable, script, "--kills=3", "--", "--replay", table], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"6,000 cells" in done.stdout


def test_ctrl_c_on_real_kernels_keeps_what_was_measured(tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k\n8,8,8\n")
    command, path = [*COLLECT, "shapes.csv", "--level", "exhaustive"], tmp_path / "timings.db"
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, start_new_session=True) as process:
        while process.poll() is None and not (path.exists() and cells(path)):
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert errors.endswith(b"the same command resumes.\n")
    assert cells(path)


def test_a_full_disk_is_an_error_and_the_store_resumes(mlgo_cli, tmp_path):
    replay = "--replay", write_table(tmp_path / "table.csv", 300)
    mlgo_cli("collect", *replay, "--max-measurements", 50)
    before, room = cells(tmp_path / "timings.db"), (tmp_path / "timings.db").stat().st_size + 20_000

    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    command = [*COLLECT, *replay, "--level", "exhaustive"]
    done = subprocess.run(command, cwd=tmp_path, preexec_fn=fill_disk, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("error: cannot use the store timings.db")
    assert set(before) <= set(cells(tmp_path / "timings.db"))
    assert "Left unmeasured: 0 of" in mlgo_cli("collect", *replay, "--level", "exhaustive").stdout
