"""`tune` and `verify` as a whole, on a simulated device that can be made to mislead them."""

import json
import re
import time
from dataclasses import replace
from pathlib import Path

import pytest

from mlgo import Heuristics, MlgoError, Problem
from mlgo.benches.base import DeviceLostError
from mlgo.cli.app import app
from mlgo.gemm.config import Candidate
from mlgo.trees.model import read_model
from tests.collect.simulated import Simulated

DEFAULT, FAST, OTHER = CONFIGS = [
    Candidate(label) for label in ("reshaped-only-rhs[4 4 4 1 0 0 0]", "native[4 4 4]", "native[8 4 4]")
]
FIRST = [Problem(m, 64, 64) for m in (8, 16, 32, 64)]
SECOND = [Problem(m, 512, 512) for m in (1000, 2000)]


class Device(Simulated):
    """FAST takes half the time of the others, on narrow problems alone."""

    def candidates(self, dtype, level):
        return CONFIGS

    def true_us(self, problem, candidate):
        return problem.m * (0.5 if candidate == FAST and problem.n < 300 else 1)


class Fickle(Device):
    """Once the race begins, FAST is three times slower than it was on one layer."""

    racing = False

    def expect(self, problems, level):
        self.racing = bool(self.asked)

    def true_us(self, problem, candidate):
        return super().true_us(problem, candidate) * (
            3 if self.racing and (problem, candidate) == (FIRST[1], FAST) else 1
        )


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, problems in ("first", FIRST), ("second", SECOND):
        rows = (f"{p.m},{p.n},{p.k},{count},layer{p.m}\n" for count, p in enumerate(problems, 1))
        Path(f"{name}.csv").write_text("m,n,k,count,name\n" + "".join(rows))

    def run(line, bench=None):
        monkeypatch.setattr("mlgo.workflows.benches.open_bench", lambda _: bench or Device())
        app(line.split(), standalone_mode=False)
        printed = capsys.readouterr().out
        return json.loads(printed)[0] if "--json" in line else printed

    return run


def test_a_true_gain_is_claimed_once_with_its_interval_and_the_file_is_offered(run):
    printed = run("tune first.csv")
    claim = (
        "first.csv in f32, the file is faster than the default config: 2.00x (95 % interval 2.00x to 2.00x)"
    )
    assert claim in printed
    assert claim in Path("report.html").read_text()
    assert (printed.count("x ("), "Keep what" in printed) == (1, False)


def test_tune_gives_the_verdict_and_the_files_in_ten_plain_lines(run):
    printed = run("tune first.csv")
    assert len(printed.splitlines()) <= 10
    assert printed.startswith("For first.csv in f32")
    assert not re.search(r"\b(pins?|cells?|ip|card|leaf|leaves|setup|baseline|share of best)\b", printed)
    assert (printed.count("native[4 4 4]"), printed.count("block sizes of 4 in M")) == (1, 1)
    for file in "heuristics.mlgo", "report.html", "model.json", "timings.db":
        assert file in printed
        assert Path(file).exists()


def test_verbose_adds_the_scores_and_the_rest_of_the_verdict(run):
    printed = run("tune first.csv --verbose")
    for words in "cells a second", "share of best", "On 8 shapes that training never saw", "To load it":
        assert words in printed
    assert "over default" not in printed  # the scores claim no second gain


def test_the_json_adds_up(run):
    verdict = run("tune first.csv --json", Device(noise=0.05))
    before, after = (
        sum(p["count"] * p[key] for p in verdict["problems"]) for key in ("baseline_us", "file_us")
    )
    assert verdict["low"] < verdict["gain"] == pytest.approx(before / after)
    assert verdict["gain"] < verdict["high"]
    assert (verdict["verdict"], verdict["single"], verdict["gain_over_single"]) == ("faster", FAST, 1)
    assert [(p["m"], p["count"], p["candidate"]) for p in verdict["problems"]][-1] == (64, 4, FAST)
    unseen = {Problem(p["m"], p["n"], p["k"]) for p in verdict["unseen"]["problems"]}
    assert len(unseen - set(FIRST)) == 8


def test_a_second_network_in_a_folder_gets_a_verdict_of_its_own(run):
    run("tune first.csv")
    printed, page = run("tune second.csv --verbose"), Path("report.html").read_text()
    assert "For second.csv in f32, there is no clear gain over the default config: 1.00x" in printed
    assert ("Keep what you have" in printed, "To load it" in printed) == (True, False)
    assert ("layer1000" in page, "layer64" in page, "Predictor" in page) == (True, False, False)
    assert run("verify heuristics.mlgo --json")["network"] == "second.csv"
    assert run("verify heuristics.mlgo first.csv --json")["gain"] == pytest.approx(2)


def test_each_network_keeps_its_model_and_report_and_the_usual_names_have_the_latest(run):
    Path("out").mkdir()
    assert "out/a.mlgo.report.html" in run("tune first.csv -o out/a.mlgo")
    first = {path: path.read_text() for path in Path("out").iterdir()}
    run("tune second.csv -o out/b.mlgo")
    for name in "model.json", "report.html":
        latest = Path(name).read_text()
        assert latest == Path(f"out/b.mlgo.{name}").read_text()
        assert latest != first[Path(f"out/a.mlgo.{name}")]
    run("train")
    run("report")
    assert {path: path.read_text() for path in first} == first
    assert "mlgo export out/a.mlgo --model out/a.mlgo.model.json" in first[Path("out/a.mlgo.report.html")]
    run("export again.mlgo --model out/a.mlgo.model.json")
    assert Path("again.mlgo").read_text() == first[Path("out/a.mlgo")]


def test_a_file_that_could_not_be_replaced_keeps_its_own_model(run):
    class Opaque(Device):
        def candidates(self, dtype, level):
            return [DEFAULT, Candidate("not a config")]

        def true_us(self, problem, candidate):
            return 2 if candidate == DEFAULT else 1

    run("tune first.csv")
    before = Path("heuristics.mlgo.model.json").read_text()
    with pytest.raises(MlgoError, match="DotMLGO holds only configs"):
        run("tune second.csv", Opaque())
    assert Path("heuristics.mlgo.model.json").read_text() == before
    assert "not a config" in Path("model.json").read_text()


@pytest.mark.parametrize("command", ["collect", "tune", "verify heuristics.mlgo"])
def test_with_every_problem_skipped_a_command_fails(run, command):
    run("tune first.csv")
    Path("huge.csv").write_text("m,n,k\n2000000,64,64\n")
    with pytest.raises(MlgoError, match=r"every problem .* nothing was"):
        run(f"{command} huge.csv")


@pytest.mark.parametrize("command", ["collect", "tune"])
def test_a_budget_in_which_nothing_is_measured_fails(run, command):
    class Stalled(Device):
        def measure(self, requests, deadline):
            time.sleep(max(deadline - time.monotonic(), 0))
            yield from ()

    with pytest.raises(MlgoError, match="a larger --budget"):
        run(f"{command} first.csv --budget 100ms", Stalled())


def test_identical_candidates_give_one_leaf_and_no_gain(run):
    Path("wide.csv").write_text("".join(f"{m},512,512\n" for m in range(100, 1300, 100)))
    verdict = run("tune wide.csv --json", Device(noise=0.05))
    (entry,) = read_model("model.json")
    assert (verdict["verdict"], entry.tree.value[0]) == ("same", DEFAULT)


@pytest.mark.parametrize("races", [3, 1], ids=["raced again", "with no further race"])
def test_a_layer_that_loses_gets_the_baseline_in_the_file(run, monkeypatch, races):
    monkeypatch.setattr("mlgo.collect.race._MOST_RACES", races)
    verdict = run("tune first.csv --json", Fickle())
    assert [p["candidate"] for p in verdict["problems"]] == [FAST, DEFAULT, FAST, FAST]
    assert verdict["gain"] == pytest.approx(392 / 212)
    assert verdict["low"] == pytest.approx(392 / 212 if races > 1 else 392 / 228)
    trees = Heuristics.load("heuristics.mlgo")
    assert [trees.strategy("sim", p) for p in FIRST] == ["native", "reshaped-only-rhs", "native", "native"]
    assert trees.leaf("sim", FIRST[1], "reshaped-only-rhs") == DEFAULT.config.leaf
    assert trees.strategy("sim", replace(FIRST[1], m=17)) == "native"
    assert "1 shape lost a race, and got the default config back." in run("report")


def test_a_report_is_not_verified_until_these_very_trees_have_raced(run):
    run("collect first.csv")
    run("train")
    printed = run("report")
    assert "For f32, the gain is not verified." in printed
    assert "`mlgo verify model.json`" in printed
    assert "2.00x" not in printed + Path("report.html").read_text()
    assert "the problems in timings.db" in run("verify model.json")
    assert "faster than the default config: 2.00x" in run("report")
    run("import timings.db --store merged.db")
    assert "faster than the default config: 2.00x" in run("report --store merged.db")

    Path("model.json").write_text(Path("model.json").read_text().replace(FAST, OTHER))
    assert "not verified" in run("report")


def test_verify_shows_a_loss_and_changes_nothing(run):
    run("tune first.csv")
    Path("timings.db").unlink()
    before = {path: path.read_bytes() for path in Path().iterdir()}
    slow = type(
        "Slow", (Device,), {"true_us": lambda _, p, candidate: p.m * (1.25 if candidate == FAST else 1)}
    )
    printed = run("verify heuristics.mlgo first.csv", slow())
    assert "the file is slower than the default config: 0.80x" in printed
    assert "The file is slower on 4 shapes, at worst 0.80x" in printed
    assert "Other shapes may be slower with the file: 8 of 8" in printed
    assert run("verify heuristics.mlgo first.csv --json")["gain_over_single"] is None
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_layers_left_out_and_answers_that_are_not_obeyed_are_named(run):
    run("tune first.csv")
    Path("first.csv").write_text("m,n,k,name\n8,64,64,small\n2000000,64,64,huge\n")
    assert "Left out: 1 layer (huge): it is too large." in run("verify heuristics.mlgo first.csv")
    assert "Left out: 17 layers (" in run("verify heuristics.mlgo mobilenet-v2")
    Path("heuristics.mlgo").write_text(Path("heuristics.mlgo").read_text().replace("[4, 4, 4]", "[9, 4, 4]"))
    printed = run("verify heuristics.mlgo first.csv")
    assert "no usable answer for 1 shape" in printed
    assert "no clear gain" in printed


def test_unseen_shapes_get_time_for_their_builds(run, monkeypatch):
    class SlowToBuild(Device):
        now = time.monotonic()

        def overhead(self, problem, candidate):
            return 0.1 if problem in FIRST or (problem, candidate) in self.built else 1.3

        def measure(self, requests, deadline):
            for request in requests:
                self.now += self.overhead(request.problem, request.candidate)
                self.built.add((request.problem, request.candidate))
                if self.now < deadline:
                    yield request.answered(self.result(request))

    run("tune first.csv")
    bench = SlowToBuild(noise=0.2)
    monkeypatch.setattr(time, "monotonic", lambda: bench.now)
    verdict = run("verify heuristics.mlgo first.csv --budget 60s --json", bench)
    assert (verdict["verdict"], verdict["unseen"]["verdict"]) == ("faster", "faster")


def unplugged(count, _):
    if count > 30:
        raise DeviceLostError("it was unplugged")


@pytest.mark.parametrize(
    ("flags", "bench", "reason"),
    [
        ("--dtype f16", Device(), "heuristics.mlgo has no f16 trees"),
        ("", Device(fault=unplugged), "Sim failed during the race: it was unplugged"),
        ("--budget 100ms", Device(cell_s=0.02), "an interval needs 3"),
        ("", Device(name="Another"), "no trees for this device, another. It has them for sim"),
    ],
)
def test_what_prevents_a_verdict_is_its_reason(run, flags, bench, reason):
    run("tune first.csv")
    bench.setup = replace(bench.setup, ip=bench.setup.device.lower())
    verdict = run(f"verify heuristics.mlgo first.csv {flags} --json", bench)
    assert [verdict[key] for key in ("verdict", "gain", "low", "high")] == ["same", None, None, None]
    assert reason in verdict["reason"]
    printed = run(f"verify heuristics.mlgo first.csv {flags}", bench)
    assert ("the gain is not verified: " in printed, "Keep what you have" in printed) == (True, True)


def test_tune_keeps_its_files_when_the_device_fails_in_the_race(run):
    bench = Fickle(fault=lambda *_: bench.racing)
    printed = run("tune first.csv", bench)
    assert "the gain is not verified: Sim failed during the race" in printed
    assert "To load it" not in printed
    assert Heuristics.load("heuristics.mlgo").strategy("sim", FIRST[0]) == "native"
    assert "Sim failed during the race" in Path("report.html").read_text()
