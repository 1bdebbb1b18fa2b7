"""A bench file in its child process: whatever it does, each cell gets its own result."""

import math
import os
import pickle
import shutil
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from mlgo import MlgoError, Problem
from mlgo.benches.base import DeviceLostError, Request, Timeouts
from mlgo.benches.opening import BenchOpener, open_bench
from mlgo.options import BenchOptions, CollectOptions
from mlgo.store.records import Failure, Fault

PROBLEM = Problem(8, 8, 8)
MEASURE = "def measure(problem, candidate):\n    return 1\n"


def opened(path, **timeouts):
    return closing(open_bench(BenchOptions(bench=path), timeouts=Timeouts(**timeouts)))


def results(bench, *labels):
    requests = [Request(PROBLEM, label, slowest_s=0) for label in labels]
    return [cell.result for cell in bench.measure(requests, math.inf)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("candidates = [1]\ndef measure(:", "line 2: SyntaxError"),
        ("\nimport no_such_module", "line 2: ModuleNotFoundError: No module named 'no_such_module'"),
        ("import sys\nsys.exit('no GPU')", "line 2: SystemExit: no GPU"),
        ("import ctypes\nctypes.string_at(0)", r"line 2: .*Segmentation fault.*while it was imported"),
        (MEASURE, "has no `candidates`"),
        ("candidates = [1]", "has no `measure`"),
        (MEASURE + "candidates = {1, 2}", "line 3: `candidates` is of type set"),
        (MEASURE + "candidates = [\n{'a': 1, 'b': 2},\n{'b': 2, 'a': 1},\n]", "line 5: .* is listed twice"),
        (MEASURE + "candidates = [\n'a',\n{'f': len},\n]", r"line 5: candidates\[1\]: .* not plain data"),
        ("candidates = [1]\ndef measure(problem): pass", r"line 2: .* function of \(problem, candidate\)"),
        (MEASURE + "candidates = [1]\ndevice = 0", "line 4: `device` is 0"),
        (MEASURE + "candidates = [1]\ndef valid(p, c):\n    c['n']", "line 5: TypeError: .* on 8,8,8,1 f32"),
    ],
)
def test_a_bad_file_gets_its_line_and_its_own_error(tmp_path, text, message):
    (path := tmp_path / "kernels.py").write_text(text)
    with pytest.raises(MlgoError, match=f"kernels.py.* {message}"), opened(path) as bench:
        bench.inspect({PROBLEM: ()})


def test_an_import_that_hangs_names_its_line(write):
    options = CollectOptions(bench=write("import time\ntime.sleep(60)"), budget=0.1)
    with pytest.raises(MlgoError, match=r"kernels.py, line 2: no answer .* larger --budget"):
        open_bench(options, timeouts=Timeouts(import_s=0.1))


def test_what_the_file_does_around_its_work_disturbs_nothing(write, capfd):
    write("TIME = 7", "lab/sibling.py")
    path = write(
        """
        import argparse, os, subprocess, sys
        from sibling import TIME
        argparse.ArgumentParser().parse_args()
        os.chdir("/")
        candidates = [{"pid": 0}]
        device = str(subprocess.Popen(["sleep", "60"]).pid)
        def measure(problem, candidate):
            print("noise" * 100_000, sys.stdin.read())
            os.system("echo noise; cat")
            return TIME + candidate.pop("pid")
        """,
        "lab/kernels.py",
    )
    with opened(Path(os.path.relpath(path))) as bench:
        sleeper = psutil.Process(int(bench.describe().setup.device))
        assert [result.time_us for result in results(bench, *["py:{'pid': 0}"] * 2)] == [7, 7]
    assert any(time.sleep(0.01) or is_dead(sleeper) for _ in range(500))
    assert capfd.readouterr() == ("", "")


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_fault_stays_with_its_cell(write):
    path = write("""
        import ctypes, os, sys, time
        candidates = ["good", "raises", "poisons", "crashes", "hangs", "exits", "none", "zero", "nan"]
        open("imports", "a").write("x")
        poisoned = False
        def measure(problem, candidate):
            global poisoned
            if poisoned or candidate == "poisons":
                poisoned = True
                raise RuntimeError("illegal memory access")
            if candidate == "raises":
                raise ValueError("too wide")
            if candidate == "crashes":
                os.fork() or time.sleep(60)
                ctypes.string_at(0)
            if candidate == "hangs":
                time.sleep(60)
            if candidate == "exits":
                sys.exit(3)
            return {"none": None, "zero": 0, "nan": float("nan")}.get(candidate, 5)
        """)
    with opened(path, build_s=1, overdue_s=1) as bench:
        good, raises, *unusable = results(bench, "good", "raises", "exits", "none", "zero", "nan")
        assert raises == Failure(Fault.RUN, "kernels.py, line 11: ValueError: too wide")
        assert [result.fault for result in unusable] == [Fault.RUN, *[Fault.WRONG] * 3]
        assert unusable[1].detail.startswith("kernels.py, line 5: `measure` returned None")
        assert Path("imports").read_text() == "x"  # none of those needs a new process
        for label, fault, words in (
            ("poisons", Fault.RUN, "line 9: RuntimeError: illegal memory access"),
            ("crashes", Fault.CRASH, "line 14: your code ended the process (Segmentation fault)"),
            ("hangs", Fault.STALLED, "no answer"),
        ):
            failure, after = results(bench, label, "good")
            assert (failure.fault, after) == (fault, good)
            assert words in failure.detail


def test_a_candidate_that_only_ever_hangs_is_given_up(write):
    path = write("import time\ncandidates = ['a']\ndef measure(p, c): time.sleep(60)")
    with opened(path, build_s=0.05, overdue_s=0.05) as bench:
        assert [result.hung for result in results(bench, *"aaaa")] == [True, True, True, False]


def test_a_cell_is_not_blamed_for_the_harm_that_the_one_before_did(write):
    path = write("""
        import os
        candidates, harmed = ["harms", "good"], False
        def measure(problem, candidate):
            global harmed
            if harmed and candidate == "good":
                os.abort()
            harmed = candidate == "harms"
            return 5
        """)
    with opened(path) as bench:
        assert [result.time_us for result in results(bench, "harms", "good")] == [5, 5]


def test_a_compile_is_no_hang_nor_a_time_but_has_a_price(write):
    path = write("""
        import time
        candidates, built = ["a", "b"], set()
        def measure(problem, candidate):
            seconds = 0.5 * (candidate not in built)
            built.add(candidate)
            time.sleep(seconds)
            return 5 + 1e6 * seconds
        """)
    with opened(path, overdue_s=0.2) as bench:
        assert results(bench, "a")[0].time_us == 5
        costs = bench.describe().costs
    assert costs.overhead_s("b") > 0.25 + costs.overhead_s("a")


def test_a_file_that_is_edited_during_a_run_does_not_mix_its_times(write):
    text = "import os\ncandidates = ['a', 'b']\ndef measure(p, c): return {} if c == 'a' else os.abort()"
    with opened(write(text.format(1))) as bench:
        write(text.format(2))
        with pytest.raises(DeviceLostError, match="has changed"):
            results(bench, "b", "a")


def test_a_worker_needs_none_of_our_files(write):
    write("def read(path): return float(open(path).read())", "lab/tools/reading.py")
    write("7", "lab/time.txt")
    path = write(
        """
        from pathlib import Path
        from tools.reading import read
        candidates = ["a"]
        def measure(problem, candidate):
            return read(Path(__file__).with_name("time.txt"))
        """,
        "lab/kernels.py",
    )
    sent = pickle.dumps(BenchOpener(BenchOptions(bench=path)))
    with opened(path) as ours:
        shutil.rmtree(path.parent)
    with closing(pickle.loads(sent).open_as_worker()) as theirs:
        assert (theirs.describe().setup, results(theirs, "a")[0].time_us) == (ours.describe().setup, 7)
