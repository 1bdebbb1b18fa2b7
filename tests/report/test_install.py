"""Each kind of page, followed as a user would: its commands, and then its snippets."""

import html
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from mlgo import Heuristics, Problem
from mlgo.opencl.discovery import describe, find_device
from mlgo.opencl.plan import setup_of
from mlgo.trees.model import write_model
from tests.report.made import ACL, DEFAULT, FAST, A, entry, report

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")

KERNELS = """
import os
device = "Sim"
candidates = [{"width": width, "int": 0, "tile": (2, 2)} for width in (1, 8, 16)]
def valid(problem, candidate):
    return problem.n % candidate["width"] == 0
def measure(problem, candidate):
    return problem.m * problem.n * candidate["width"] ** float(os.getenv("POWER", -1))
"""
KEYED = """
device, keys, candidates = "Sim", ["seq", "causal", "layout"], ["plain", "masked"]
def measure(problem, candidate):
    return problem.seq * (0.5 if problem.causal and candidate == "masked" else 1.1 ** len(candidate))
"""
TUNE = "mlgo tune shapes.csv --bench kernels.py --level exhaustive"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("kernels.py").write_text(KERNELS)
    Path("shapes.csv").write_text("m,n,k\n900,16,8\n10,24,8\n10,7,8\n20,32,8\n")


def run(line):
    program, *arguments = shlex.split(line)
    start = {"mlgo": [sys.executable, "-m", "mlgo"], "python": [sys.executable]}.get(program, [program])
    done = subprocess.run([*start, *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, line + done.stdout + done.stderr
    assert program == "mlgo" or not done.stderr
    return done.stdout


def follow(page="report.html", then=""):
    """Run each block in turn, and give what each printed, by its language. `then` ends each Python block."""
    printed = {}
    for language, code in re.findall(r'<pre class="(sh|python|c)">(.*?)</pre>', Path(page).read_text(), re.S):
        code = html.unescape(code)
        if language == "sh":
            lines = code.splitlines()
        elif language == "python":
            Path("snippet.py").write_text(f"{code}\n{then}")
            lines = ["python snippet.py"]
        elif shutil.which("cc"):
            Path("snippet.c").write_text(f"{code}\n")
            lines = ["cc -std=c99 -Wall -Wextra -pedantic snippet.c -o snippet", "./snippet"]
        else:
            continue
        printed[language] = printed.get(language, "") + "".join(map(run, lines))
    return printed


def words(page="report.html"):
    text = re.sub(r"(?s)<(style|script|pre)\b.*?</\1>|<[^>]*>", " ", Path(page).read_text())
    return " ".join(html.unescape(text).split())


@needs_cc
@pytest.mark.parametrize("output", ["pick.py", "pick.h", "sub folder/my-pick.py", "sub folder/my-pick.h"])
def test_a_picker_keeps_its_bytes_and_is_called_from_both_languages(output):
    Path(output).parent.mkdir(exist_ok=True)
    run(f"{TUNE} -o {shlex.quote(output)} --name choose")
    before, page = (
        Path(output).read_bytes(),
        "report.html" if output == "pick.py" else f"{output}.report.html",
    )
    printed = follow(page)
    assert Path(output).read_bytes() == before
    assert printed["python"] == "{'int': 0, 'tile': (2, 2), 'width': 16}\n"
    assert printed["c"].splitlines() == [f"py:{printed['python'].strip()}", "run your kernel for width = 16"]
    assert not re.search(r"(?i)(?<!bench )\bfile\b|layer", words(page))


@pytest.mark.parametrize(
    "again", ["mlgo tune --bench kernels.py -o a.py", "mlgo report --model a.py.model.json"]
)
def test_a_later_page_keeps_the_functions_name_and_spares_another_picker(again):
    run(f"{TUNE} -o a.py --name choose")
    Path("a.h").write_text(theirs := "// Written by hand.\n")
    run(again)
    follow("a.py.report.html" if "tune" in again else "report.html")
    assert runpy.run_path("a.py")["choose"](900, 16, 8)["width"] == 16
    assert (Path("a.h").read_text(), Path("pick.py").exists()) == (theirs, False)


@needs_cc
def test_a_picker_with_keys_and_types_of_its_own():
    Path("kernels.py").write_text(KEYED)
    Path("shapes.csv").write_text('seq,causal,layout\n512,true,"it\'s ""nt"""\n64,false,tn\n32,true,tn\n')
    run(f"{TUNE} --dtype bf16 --dtype f16-nt")
    printed = follow()
    assert printed["python"] == printed["c"] == "masked\n"


def test_a_page_with_no_race_leads_to_one_that_has():
    run("mlgo collect shapes.csv --bench kernels.py --level exhaustive --store my.db")
    run("mlgo train --store my.db --model my.json")
    run("mlgo report --store my.db --model my.json -o my.html")
    assert "the gain is not verified" in words("my.html")
    assert "'width': 16" in follow("my.html")["python"]
    assert "the picker is faster" in words()


def test_with_no_gain_the_next_command_finds_one_once_there_is_one(monkeypatch):
    Path("src").mkdir()
    Path("kernels.py").rename("src/kernels.py")
    monkeypatch.setenv("POWER", "0")
    run(TUNE.replace("kernels.py", "src/kernels.py"))
    box = words().partition("See each")[0]
    assert "already within 0.0% of the best. Next, add other candidates" in box
    monkeypatch.delenv("POWER")
    assert "the picker is faster" in follow()["sh"]


def test_with_a_loss_the_next_command_ends_it(monkeypatch):
    run(TUNE)
    monkeypatch.setenv("POWER", "0.25")
    subprocess.run(
        [sys.executable, "-m", "mlgo", "verify", "pick.py", "--bench", "kernels.py"], capture_output=True
    )
    run("mlgo report")
    assert "the picker is slower, at 0.5" in words()
    assert ("gains" in words(), words().count("Stale:")) == (False, 2)
    assert list(follow()) == ["sh"]
    assert runpy.run_path("pick.py")["pick"](900, 16, 8)["width"] == 1
    assert "stale" not in words().lower()


@pytest.mark.parametrize(("dtype", "ip"), [("f32", None), ("qasymm8", "renamed"), ("f32", "")])
def test_a_file_for_matmul_is_run_on_its_trees_with_prepared_weights(tmp_path, dtype, ip):
    here, problem = setup_of(describe(find_device(None))), replace(A, b=2, dtype=dtype)
    times = {problem: {DEFAULT: 100, FAST: 50}}
    model = entry(times, setup=here, dtype=dtype, ip=here.ip if ip is None else ip)
    write_model("model.json", [model])
    report(tmp_path, times, [model], setup=here, heuristics="it's.mlgo")
    checks = "assert type(weights).__name__ == 'Weights'\nprint(c.shape, c.min(), c.max())"
    assert follow(then=checks)["python"].replace(".0", "") == "(2, 9, 64) 64 64\n"  # and no warning
    assert ("Fill in NAME" in words()) == (ip == "")


def test_several_networks_each_get_their_own_next_step():
    """The table has a gain for one network, and none for the other."""
    times = {(1, DEFAULT): 1, (1, FAST): 9, (2, DEFAULT): 2, (2, FAST): 1, (3, DEFAULT): 1, (3, FAST): 1}
    rows = (f"{m},8,8,{config},{time_us}\n" for (m, config), time_us in times.items())
    Path("times.csv").write_text("m,n,k,candidate,time_us\n" + "".join(rows))
    Path("gains.csv").write_text("m,n,k\n1,8,8\n2,8,8\n")
    Path("even.csv").write_text("m,n,k\n3,8,8\n")
    run("mlgo tune gains.csv even.csv --replay times.csv --ip sim")
    assert words().count("Next, try every candidate") == 1
    before, printed = Path("heuristics.mlgo").read_bytes(), follow(then="print(c.shape)")
    assert ("For even.csv" in printed["sh"], printed["python"]) == (True, "(2, 8)\n")
    assert Path("heuristics.mlgo").read_bytes() == before


def test_a_file_for_acl_is_written_and_checked(tmp_path):
    config = "reshaped-only-rhs[4 4 4 4 1 1 0]"
    times = {A: {DEFAULT: 100, config: 50}}
    write_model("model.json", [model := entry(times, config, setup=ACL)])
    report(tmp_path, times, [model], setup=ACL)
    assert "ACL would load heuristics.mlgo" in follow()["sh"]
    assert Heuristics.load("heuristics.mlgo").strategy("g710", Problem(5, 5, 5)) == "reshaped-only-rhs"


def test_picks_for_triton_keep_their_bytes_and_are_installed(interpreter):
    shutil.copy(Path(__file__).parents[1] / "triton_programs" / "kernels.py", os.curdir)
    Path("train.py").write_text("from kernels import *\nfor n in range(100, 1100, 50): double(n)")
    run(f"mlgo tune --triton {shlex.quote(shlex.join(['env', 'TOKEN=secret', sys.executable, 'train.py']))}")
    before = Path("picks.py").read_bytes()
    printed = follow(then="from kernels import *\nprint(double(250), double(950), TIMED)")
    assert (printed["python"], Path("picks.py").read_bytes()) == ("64 128 []\n", before)
    assert not re.search(r"(?i)\bfile\b|layer|picker|candidate|shape|problem", words())
    assert "gave a wrong result on 20 keys, and is not chosen there" in words().partition("See each")[0]
    assert "secret" not in Path("report.html").read_text()
