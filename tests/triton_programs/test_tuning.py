"""`--triton`, on real programs in Triton's interpreter."""

import csv
import io
import json
import os
import re
import shlex
import sys
import time
from pathlib import Path

import pytest

import mlgo

EXAMPLE = Path(__file__).parents[2] / "examples/triton_matmul.py"


def dumped(mlgo_cli, kernel):
    return list(csv.DictReader(io.StringIO(mlgo_cli("dump", "--setup", kernel).stdout)))


def test_every_kernel_is_found_checked_and_raced(program, mlgo_cli, tmp_path):
    command = program(
        """
for n in range(100, 1100, 50):
    double(n)
for n in 200, 200, 200, 600:
    add(n)
assert add_kernel.fn.runs == 4 and not TIMED
open("runs", "a").write("x")
"""
    )
    done = mlgo_cli("tune", "--triton", command, "--json")
    assert (tmp_path / "runs").read_text() == "x"
    add, double = sorted(json.loads(done.stdout), key=lambda verdict: verdict["kernel"])
    assert [(x["n"], x["EVEN"], x["count"]) for x in add["problems"]] == [(200, True, 3), (600, True, 1)]
    assert add["autotune"].items() >= {"left_out": False, "keys": 2, "configs": 6, "picked": 2}.items()
    assert double["autotune"].items() >= {"left_out": True, "keys": 20, "compiled": 5, "picked": 2}.items()
    assert len(double["autotune"]["problems"]) == 4
    assert double["autotune"]["gain"] == pytest.approx(1)

    assert re.search(r"20 cells wrong, first py:\{'BLOCK': 32.* 1 of 100 values differ", done.stderr)
    statuses = {
        (int(row["n"]), int(re.search(r"'BLOCK': (\d+)", row["candidate"])[1])): row["status"]
        for row in dumped(mlgo_cli, "double_kernel")
    }
    assert {block for (_, block), status in statuses.items() if status == "wrong"} == {32}
    assert all(status == "invalid" for (n, block), status in statuses.items() if block > n)
    page = (tmp_path / "report.html").read_text()
    assert "For add_kernel in f32-int32, the picks have 100.0 %" in page
    assert "Too few keys were met to learn a tree for add_kernel" in page

    picks = (tmp_path / "picks.py").read_bytes()
    assert "Nothing beat picks.py" in mlgo_cli("tune", "--triton", command).stdout
    assert (tmp_path / "picks.py").read_bytes() == picks


def test_another_program_adds_to_the_picks_and_verify_is_a_gate(program, mlgo_cli, python, tmp_path):
    first, second = program("double(200); double(900)"), program("add(200); add(900)", "other.py")
    assert "Too few keys were met to learn a tree" in mlgo_cli("tune", "--triton", first).stdout
    assert "no tree for this version" in mlgo_cli("verify", "picks.py", "--triton", second, fails=True).stdout
    (tmp_path / "old.json").write_bytes((tmp_path / "model.json").read_bytes())
    mlgo_cli("tune", "--triton", second)
    compared = json.loads(mlgo_cli("compare", "old.json", "model.json", "--json").stdout)
    assert {x["network"]: len(x["differences"]) for x in compared} == {"double_kernel": 0, "add_kernel": 2}
    use = "import picks; picks.install(); from kernels import *; print(double(900), add(200), TIMED)"
    assert python(use).stdout == "128 64 []\n"

    kernels = tmp_path / "kernels.py"
    kernels.write_text(kernels.read_text().replace("64 if n <= 500 else 128", "256"))
    slower = mlgo_cli("verify", "picks.py", "--triton", program("add(210)"), fails=True)
    assert re.search(r"add_kernel .* 50.0 % .* 1 key left out of training", slower.stdout)
    assert "under 90 % of the speed" in slower.stderr


def test_rounding_is_not_wrong_but_more_is(program, mlgo_cli):
    """Each config sums in another order. One also drops a term in a hundred, and one raises."""
    command = program(
        """
@triton.autotune([triton.Config({"BLOCK": size}) for size in (8, 16, 64, 128, 256, 3)], key=[])
@triton.jit
def sum_kernel(x, out, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(8 * (BLOCK == 8), 768, BLOCK):
        total += tl.load(x + start + tl.arange(0, BLOCK))
    tl.store(out, tl.sum(total))

torch.manual_seed(0)
for dtype in torch.float32, torch.float16:
    x, out = torch.rand(768, dtype=dtype) + 1, torch.zeros(1, dtype=dtype)
    sum_kernel[(1,)](x, out)
    torch.testing.assert_close(out[0], x.sum())
"""
    )
    mlgo_cli("collect", "--triton", command)
    failed = {
        (row["dtype"], re.search(r"\d+", row["candidate"])[0], row["status"])
        for row in dumped(mlgo_cli, "sum_kernel")
        if row["status"] != "ok"
    }
    assert failed == {(t, *x) for t in ("f32", "f16") for x in (("8", "wrong"), ("3", "run-failed"))}


def test_an_operand_that_differs_on_every_run_makes_no_config_wrong(program, mlgo_cli):
    command = program(
        """
def draw(arguments):
    arguments["ticket"].uniform_()

@triton.autotune([triton.Config({"BLOCK": size}, pre_hook=draw) for size in (8, 16, 32, 64)], key=[])
@triton.jit
def ticket_kernel(ticket, out, BLOCK: tl.constexpr):
    tl.store(out, 1 + (BLOCK == 32))

torch.manual_seed(0)
ticket_kernel[(1,)](torch.zeros(4), torch.zeros(1))
"""
    )
    mlgo_cli("collect", "--triton", command)
    rows = dumped(mlgo_cli, "ticket_kernel")
    statuses = {re.search(r"\d+", row["candidate"])[0]: row["status"] for row in rows}
    assert statuses == {"8": "ok", "16": "ok", "32": "wrong", "64": "ok"}


def test_several_processes_lose_no_timing(program, mlgo_cli):
    """Two ranks side by side, then one that is sent SIGTERM as a pool's worker is, and one that is killed."""
    program("import sys\nfor n in 100, int(sys.argv[1]):\n    add(n)", "rank.py")
    command = program(
        """
import multiprocessing, subprocess, sys, time
for rank in [subprocess.Popen([sys.executable, "rank.py", size]) for size in ("200", "700")]:
    assert rank.wait() == 0
done = multiprocessing.Semaphore(0)
for size, end in (300, "terminate"), (400, "kill"):
    def work():
        add(size), done.release(), time.sleep(99)
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start(), done.acquire(), getattr(child, end)(), child.join()
"""
    )
    assert "warning: 1 process ended too abruptly" in mlgo_cli("tune", "--triton", command).stderr
    timed = {row["n"] for row in dumped(mlgo_cli, "add_kernel") if row["status"] == "ok"}
    assert timed == {"100", "200", "300", "700"}


def test_a_program_that_fails_keeps_its_timings(program, mlgo_cli, tmp_path):
    done = mlgo_cli("tune", "--triton", program("add(200)\nprint('step 1')\nexit('no data')"), fails=True)
    assert re.search(r"failed \(exit code 1\).* kept in timings.db.*\n  step 1\n  no data\n", done.stderr)
    assert len(dumped(mlgo_cli, "add_kernel")) == 3
    assert not (tmp_path / "picks.py").exists()


def test_a_kernel_that_no_config_can_run_shows_the_programs_error(program, mlgo_cli):
    command = program("double_kernel[(1,)](torch.ones(99), None, torch.ones(1), 99)")
    error = mlgo_cli("tune", "--triton", command, fails=True, traceback=True).stderr
    assert re.search(r"no config can run it(.|\n)*failed \(exit code 1\)(.|\n)*NoneType", error)


def test_a_program_that_outlasts_the_budget_is_stopped_and_still_gets_picks(program, mlgo_cli, tmp_path):
    command = program("import os\nopen('pid', 'w').write(str(os.getpid()))\nwhile True:\n    add(200)")
    done = mlgo_cli("tune", "--triton", command, "--budget", "24s", fails=True)
    assert "outlasted the budget, and was stopped after 16 s" in done.stderr
    assert "add_kernel" in (tmp_path / "picks.py").read_text()
    time.sleep(0.1)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["echo $HOME; touch marker"], "launched no kernel .*\n  \\$HOME; touch marker\n"),
        (["false"], r"failed \(exit code 1\), and had launched no kernel.* It printed nothing"),
        (["no-such-program"], "cannot run no-such-program: No such file"),
        (["A=1 python train.py"], "uses no shell, so it cannot set A=1"),
        (["python 'train.py"], "no closing quotation"),
        ([""], "needs a command"),
        (["true", "resnet50"], "leave out a SOURCE"),
        (["true", "-o", "picks.h"], "-o such as picks.py"),
    ],
)
def test_a_bad_command_gets_its_reason(mlgo_cli, tmp_path, arguments, message):
    assert re.search(message, mlgo_cli("tune", "--triton", *arguments, fails=True).stderr)
    assert not list(tmp_path.iterdir())


def test_the_users_own_sitecustomize_still_runs(mlgo_cli, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.answer = 'forty-two'")
    command = shlex.join([sys.executable, "-c", "import sys; print(sys.answer.upper())"])
    paths = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    done = mlgo_cli("collect", "--triton", command, fails=True, env=os.environ | {"PYTHONPATH": paths})
    assert "FORTY-TWO" in done.stderr


def test_the_example_from_python(interpreter, tmp_path):
    command = shlex.join([sys.executable, str(EXAMPLE), "--shapes", "1", "--largest", "20"])
    tuned = mlgo.tune(triton=command, store=tmp_path / "t.db", budget=30, max_measurements=3)
    assert tuned.verdicts[0]["autotune"]["compiled"] == 18
    assert list(tuned.timings)[:4] == ["kernel", "m", "n", "k"]
    assert set(tuned.timings.status) == {"ok"}
