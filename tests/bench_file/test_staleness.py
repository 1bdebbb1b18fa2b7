"""Stored timings are kept while they reproduce, whatever was edited."""

import logging
import re
import runpy
from pathlib import Path

import pytest

import mlgo
from mlgo import MlgoError, MlgoWarning, Problem

BENCH = """
import collections, os, random
calls = collections.Counter()
device, candidates = "example", ["a", "b", "c", "d"]

def measure(problem, candidate):
    with open("calls.log", "a") as log:
        print(problem.m, candidate, file=log)
    time = problem.m * {"a": 10, "b": 20, "c": 30, "d": 8}.get(candidate, 40)
    factor = os.getenv("FACTOR", "1")
    calls[problem.m, candidate] += 1  # noise is drawn by cell, since the order of calls follows the clock
    draw = random.Random(f"{problem.m} {candidate} {calls[problem.m, candidate]} {factor}")
    return time * eval(factor) * draw.lognormvariate(0, float(os.getenv("NOISE", 0)))
"""
PROBLEMS = [Problem(m, 64, 64) for m in range(8, 200, 8)]


@pytest.fixture
def tune(write, monkeypatch, caplog):
    """Tunes with `factor` on the times, and gives the candidates whose timings were dropped."""
    write(BENCH)

    def tune(factor="1", problems=PROBLEMS):
        monkeypatch.setenv("FACTOR", factor)
        Path("calls.log").write_text("")
        caplog.clear()
        with caplog.at_level(logging.INFO, "mlgo"):
            mlgo.tune(problems, bench="kernels.py", level="exhaustive", output="pick.py")
        said = [line for line in caplog.messages if "no longer reproduce" in line]
        return "".join(sorted(re.findall(r"[:;] (\w) (?:is|now|no)", "".join(said))))

    return tune


def picked(m=100):
    return runpy.run_path("pick.py")["pick"](m, 64, 64)


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize(
    ("factor", "dropped", "best"),
    [
        ("1", "", "d"),
        ("1.6", "", "d"),  # the whole device is slower
        ("0.1 if candidate == 'b' else 1", "b", "b"),
        ("1.5 if candidate == 'd' else 1", "d", "a"),
        ("0.15 if candidate == 'c' else 1.3", "c", "c"),
        ("0.02 if candidate in 'bc' else 1", "bc", "b"),
    ],
)
def test_just_the_candidates_that_changed_are_timed_again(tune, monkeypatch, noise, factor, dropped, best):
    monkeypatch.setenv("NOISE", str(noise))
    assert (tune(), picked()) == ("", "d")
    assert (tune(factor), picked()) == (dropped, best)


@pytest.mark.parametrize("noise", [0, 0.02])
def test_a_change_on_only_the_large_shapes_is_seen(tune, monkeypatch, noise):
    monkeypatch.setenv("NOISE", str(noise))
    tune()
    assert tune("0.1 if candidate == 'b' and problem.m > 150 else 1") == "b"
    assert (picked(16), picked(184)) == ("d", "b")


def test_a_change_reaches_the_files_other_networks(tune):
    tune(problems=PROBLEMS[:12])
    tune(problems=PROBLEMS[12:])
    assert tune("0.1 if candidate == 'b' else 1", PROBLEMS[12:]) == "b"
    assert {picked(problem.m) for problem in PROBLEMS} == {"b"}


def test_a_new_candidate_costs_little_else(write, tune, mlgo_cli):
    tune()
    write(BENCH.replace('"d"]', '"d", "e"]'))
    write("m,n,k\n" + "".join(f"{p.m},64,64\n" for p in PROBLEMS), "shapes.csv")
    Path("calls.log").write_text("")
    mlgo_cli("collect", "shapes.csv", "--bench", "kernels.py", "--level", "exhaustive")
    cells = set(Path("calls.log").read_text().splitlines())
    assert [sum(cell.endswith(c) for cell in cells) for c in "bce"] == [3, 3, len(PROBLEMS)]


def test_a_kernel_that_breaks_is_dropped_and_one_that_is_mended_returns(tune):
    tune()
    with pytest.warns(MlgoWarning) as caught:
        assert tune("{}[0] if candidate == 'd' else 1") == "d"
    assert re.match("d ran on .* before, and now gives run-failed", str(caught[0].message))
    assert picked() == "a"
    assert (tune(), picked()) == ("d", "d")


def test_nothing_is_dropped_if_nothing_works(tune, mlgo_cli):
    tune()
    before = mlgo_cli("dump").stdout
    with pytest.raises(MlgoError, match=r"now fails.*timings are kept.*NameError"):
        tune("missing")
    assert mlgo_cli("dump").stdout == before


def test_a_wrong_product_that_comes_late_is_shown_stored_and_never_chosen(write, mlgo_cli):
    write("""
        device, candidates = "example", ["a", "b", "c"]

        def measure(problem, candidate):
            if (candidate, problem.m) == ("c", 64):
                with open("calls", "a") as calls:
                    if calls.write("x") and calls.tell() > 6:
                        raise ArithmeticError("wrong product")
            return {"a": 100, "b": 50, "c": 20}[candidate]
        """)
    with pytest.warns(MlgoWarning, match="wrong product"):
        mlgo.tune(PROBLEMS, bench="kernels.py", output="pick.py")
    Path("calls").unlink()  # so that it works again for a while
    mlgo.tune(PROBLEMS, bench="kernels.py", output="pick.py")
    assert picked(64) == "b"
    mlgo_cli("train")
    mlgo_cli("export", "pick.py")
    assert (picked(64), picked(72)) == ("b", "c")
