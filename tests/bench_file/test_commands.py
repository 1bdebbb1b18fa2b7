"""`--bench` through the commands and `mlgo.tune`, on kernels whose times are a formula."""

import json
import re
import runpy
import shlex
from contextlib import closing
from pathlib import Path

import pytest

import mlgo
from mlgo.benches.opening import BenchOpener
from mlgo.benches.pool import LocalCluster, run_farm
from mlgo.options import CollectOptions, VerifyOptions
from mlgo.store.records import Failure, Fault
from mlgo.store.store import Store
from mlgo.workflows.collect import collect
from mlgo.workflows.verify import verify

BENCH = """
candidates = [{"width": 8}, {"width": 1}, {"width": 16}]
device = "Mali-G710"

def valid(problem, candidate):
    return problem.n % candidate["width"] == 0

def measure(problem, candidate):
    with open("calls.log", "a") as log:
        print(problem.n, candidate["width"], file=log)
    return 10 + problem.n * candidate["width"] ** (1 if problem.dtype == "f16-nt" else -1)
"""
SIZES = 7, 16, 24, 32, 40, 48, 61, 64
EXHAUSTIVE = CollectOptions(sources=["shapes.csv"], bench=Path("kernels.py"), level="exhaustive")


@pytest.fixture(autouse=True)
def files(write):
    write(BENCH)
    write("m,n,k\n" + "".join(f"8,{n},8\n" for n in SIZES), "shapes.csv")


@pytest.fixture
def run(mlgo_cli):
    """Runs a command, and gives all that it printed."""

    def run(command):
        done = mlgo_cli(*shlex.split(command)[1:])
        return done.stdout + done.stderr

    return run


def calls():
    """The (n, width) of the calls of `measure` since the last time."""
    log = Path("calls.log")
    log.touch()
    found = {tuple(map(int, line.split())) for line in log.read_text().splitlines()}
    log.unlink()
    return found


def stored():
    with Store("timings.db") as store:
        cells = store.cells(list(store.setups())[-1])
        return {(c.problem.n, int(re.search(r"\d+", c.candidate)[0])): c.result for c in cells}


def invalid():
    return {
        cell
        for cell, result in stored().items()
        if isinstance(result, Failure) and result.fault is Fault.INVALID
    }


def test_invalid_cells_are_stored_but_never_run_nor_counted(run):
    allowed = {(n, width) for n in SIZES for width in (1, 8, 16) if n % width == 0}
    printed = run(f"mlgo collect shapes.csv --bench kernels.py --max-measurements {len(allowed)}")
    assert calls() == allowed
    assert invalid() == stored().keys() - allowed == {(n, w) for n in SIZES for w in (8, 16) if n % w}
    assert "warning" not in printed
    again = run("mlgo collect shapes.csv --bench kernels.py --retry-failed")
    assert "Measured 0 cells" in again
    assert "Left unmeasured: 0 of 18 cells" in again
    assert len(rechecked := calls()) == 3 * 3
    assert rechecked <= allowed


def test_each_edit_times_what_it_must(run, write):
    collect(EXHAUSTIVE)
    before = stored()
    write(more := BENCH.replace("16}]", '16}, {"width": 2}]  # and one more'))
    collect(EXHAUSTIVE)
    assert {width for _, width in stored().keys() - before.keys()} == {2}
    # Another ran again only where it had to meet the new one: as the baseline, or as the leader.
    again = {key for key, result in before.items() if stored()[key] != result}
    assert all(n % 2 == 0 and (n, width) != (64, 1) for n, width in again)
    assert all(stored()[key].time_us == pytest.approx(before[key].time_us) for key in again)

    write(other_rule := more.replace('% candidate["width"] == 0', '!= 64 or candidate["width"] == 1'))
    collect(EXHAUSTIVE)
    assert invalid() == {(64, 2), (64, 8), (64, 16)}
    assert stored()[7, 8].time_us == 10 + 7 / 8

    command = "mlgo collect shapes.csv --bench kernels.py --level exhaustive"
    write(other_rule.replace(', {"width": 16}', ""))
    run(command)
    assert "1 candidate that the bench no longer lists" in run("mlgo train")
    write(more.replace("10 +", "20 +"))
    assert "candidates no longer reproduce" in run(command)
    assert stored()[7, 1].time_us == 27


def test_any_word_gets_its_own_tree_and_no_hint_leads_astray(run):
    printed = run("mlgo tune shapes.csv --bench kernels.py --dtype bf16 --dtype f16-nt --level exhaustive")
    pick = runpy.run_path("pick.py")["pick"]
    assert [pick(8, n, 8, dtype="bf16")["width"] for n in (16, 40, 61)] == [16, 8, 1]
    assert pick(8, 64, 8, dtype="f16-nt") == {"width": 1}
    page = Path("report.html").read_text()
    assert "from pick import pick" in printed
    assert "from pick import pick" in page
    assert "For shapes.csv in f16-nt, the picker is faster" in page
    assert not re.search(r"Predictor|ACL|Arm Compute|\.mlgo\b", re.sub(r'"data:[^"]*"', "", printed + page))

    output = run("mlgo verify model.json --bench kernels.py --json")
    verdicts = json.loads(output[output.index("[\n") : output.rindex("]") + 1])
    default = sum(10 + n / (1 if n % 8 else 8) for n in SIZES)
    best = sum(10 + n / max(width for width in (1, 8, 16) if n % width == 0) for n in SIZES)
    assert [verdict["dtype"] for verdict in verdicts] == ["bf16", "f16-nt"]
    assert verdicts[0]["gain"] == pytest.approx(default / best)
    with pytest.raises(mlgo.MlgoError, match="name their file with --bench"):
        verify(Path("model.json"), VerifyOptions())


def test_a_candidate_that_is_no_longer_listed_is_not_exported(write):
    collect(EXHAUSTIVE)
    write(BENCH.replace(', {"width": 16}', ""))
    mlgo.tune("shapes.csv", bench="kernels.py").export("pick.py")
    assert runpy.run_path("pick.py")["pick"](8, 128, 8) == {"width": 8}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"output": "trees.mlgo"}, r"ends in \.py for Python, or in \.h"),
        ({"output": "pick.c"}, r"end the name in \.h"),
        ({"output": "kernels.py"}, "overwrite an input"),
        ({"name": "class"}, "cannot name a function"),
        ({"device": "cpu"}, "--bench and --device"),
        ({"for_": "acl"}, "ACL cannot run"),
    ],
)
def test_what_cannot_end_well_is_refused_before_measuring(flags, message):
    with pytest.raises(mlgo.MlgoError, match=message):
        mlgo.tune("shapes.csv", bench="kernels.py", **{"output": "pick.py"} | flags)
    assert not calls()


def test_a_table_of_other_labels_is_refused_a_mlgo_file_before_measuring(write):
    write("m,n,k,candidate,time_us\n8,8,8,thin,1\n8,8,8,wide,2\n", "times.csv")
    with pytest.raises(mlgo.MlgoError, match=r"Give -o pick\.py"):
        mlgo.tune(replay="times.csv", ip="g710", output="heuristics.mlgo")
    assert not Path("timings.db").exists()


def test_a_measure_that_never_works_stops_the_run_with_its_error(write):
    write(BENCH.replace("10 +", "ten +"))
    with pytest.raises(mlgo.MlgoError, match=r"kernels.py, line 10: NameError: name 'ten'"):
        collect(CollectOptions(sources=["shapes.csv"], bench=Path("kernels.py")))


def test_a_farm_shares_the_cells_and_knows_the_invalid_ones():
    with closing(LocalCluster(["one", "two"])) as cluster:
        run_farm(cluster, BenchOpener(EXHAUSTIVE), lambda bench: collect(EXHAUSTIVE, bench=bench), print)
    assert invalid() == stored().keys() - calls() == {(n, w) for n in SIZES for w in (8, 16) if n % w}


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"buget": 5}, TypeError, "no keyword 'buget': use one of .* budget"),
        ({"budget": -1}, ValueError, "budget=-1: .* above zero"),
        ({"level": "all"}, ValueError, "use one of rapid, normal, exhaustive"),
        ({"for_": "me"}, ValueError, "use one of acl, mlgo"),
        ({"max_measurements": 0}, ValueError, "the least is 1"),
        ({"bench": len}, TypeError, "bench=<built-in"),
    ],
)
def test_python_checks_keywords_as_the_command_line_checks_flags(keywords, error, message):
    with pytest.raises(error, match=message):
        mlgo.tune("shapes.csv", **keywords)
