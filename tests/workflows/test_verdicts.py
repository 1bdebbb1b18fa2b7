"""`tune` and `verify` as a whole, on a simulated device that can be made to mislead them."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from mlgo import Heuristics, MlgoError, Problem
from mlgo.benches.base import Costs, DeviceLostError, Offer
from mlgo.gemm.config import LEVELS, Candidate
from mlgo.options import CollectOptions, VerifyOptions
from mlgo.report.verdict import plain_verdict, state, worth_installing
from mlgo.store.verdicts import Stop
from mlgo.trees.model import read_model
from mlgo.workflows.collect import collect
from mlgo.workflows.data import import_paths
from mlgo.workflows.trees import report, train
from mlgo.workflows.tune import tune
from mlgo.workflows.verify import require_a_pass, verify
from tests.collect.simulated import Simulated

DEFAULT, FAST, OTHER = CONFIGS = [
    Candidate(label) for label in ("reshaped-only-rhs[4 4 4 1 0 0 0]", "native[4 4 4]", "native[8 4 4]")
]
FIRST = [Problem(m, 64, 64) for m in (8, 16, 32, 64)]
SECOND = [Problem(m, 512, 512) for m in (1000, 2000)]
JARGON = r"\b(pins?|cells?|ip|card|leaf|leaves|setup|baseline|share of best)\b"

# For the command line, which cannot be given a simulated device: the times of `Device`, as a bench file.
KERNELS = f"""
candidates, device = {list(map(str, CONFIGS))}, "Sim"
def measure(problem, candidate):
    return problem.m * (0.5 if candidate == {str(FAST)!r} and problem.n < 300 else 1)
"""


class Device(Simulated):
    """FAST takes half the time of the others, on narrow problems alone."""

    def __init__(self, candidates=CONFIGS, **options):
        super().__init__(own_time=True, **options)
        self.offer = Offer(DEFAULT, dict.fromkeys(LEVELS, candidates))

    def true_us(self, problem, candidate):
        return problem.m * (0.5 if candidate == FAST and problem.n < 300 else 1)


class Fickle(Device):
    """It knows when collection is over."""

    racing = False

    def prepare(self, problems, candidates):
        self.racing = not problems


class Slow(Device):
    def true_us(self, problem, candidate):
        return problem.m * (1.25 if candidate == FAST else 1)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, problems in ("first", FIRST), ("second", SECOND):
        rows = (f"{p.m},{p.n},{p.k},{count},layer{p.m}\n" for count, p in enumerate(problems, 1))
        Path(f"{name}.csv").write_text("m,n,k,count,name\n" + "".join(rows))
    Path("kernels.py").write_text(KERNELS)


def collected(source, bench=None, **flags):
    return collect(CollectOptions(sources=[source], **flags), bench=bench or Device())


def tuned(source, bench=None, path=None, **flags):
    """The setup and its verdict."""
    (pair,) = tune(CollectOptions(sources=[source], **flags), path, bench=bench or Device()).verdicts
    return pair


def verified(*sources, bench=None, path="heuristics.mlgo", **flags):
    (pair,) = verify(Path(path), VerifyOptions(sources=sources, **flags), bench=bench or Device())
    return pair


def said(pair):
    setup, verdict = pair
    return "\n".join(state(verdict, setup).sentences)


def plain(pair):
    """The verdict as `--json` gives it."""
    return json.loads(json.dumps(plain_verdict(*pair), allow_nan=False))


def reported(**paths):
    return "\n".join(report(**paths).verdict)


def test_a_true_gain_is_claimed_with_its_interval():
    printed = said(tuned("first.csv"))
    claim = (
        "first.csv in f32, the file is faster than the default config: 2.00x (95 % interval 2.00x to 2.00x)"
    )
    assert claim in printed
    assert claim in " ".join(Path("report.html").read_text().split())
    assert all(map(Path.exists, map(Path, ("heuristics.mlgo", "model.json", "timings.db"))))


def test_tune_gives_the_verdict_and_the_files_in_ten_plain_lines(mlgo_cli):
    printed = mlgo_cli("tune", "first.csv", "--bench", "kernels.py").stdout
    assert len(printed.splitlines()) <= 10
    assert printed.startswith("For first.csv in f32")
    assert "2.00x (95 % interval 2.00x to 2.00x)" in printed
    assert (printed.count("x ("), "Keep what" in printed) == (1, False)
    assert not re.search(JARGON, printed)
    assert (printed.count("native[4 4 4]"), printed.count("block sizes of 4 in M")) == (1, 1)
    for file in "pick.py", "report.html", "model.json", "timings.db":
        assert file in printed
        assert Path(file).exists()


def test_a_mlgo_file_is_named_in_plain_words_and_offered(mlgo_cli):
    times = {
        (p, c): 1 if c == (FAST if p in FIRST else OTHER) else 2 for p in FIRST + SECOND for c in CONFIGS
    }
    rows = (f"{p.m},{p.n},{p.k},{c},{time_us}\n" for (p, c), time_us in times.items())
    Path("table.csv").write_text("m,n,k,candidate,time_us\n" + "".join(rows))
    printed = mlgo_cli("tune", "--replay", "table.csv", "--ip", "sim", "-o", "a.mlgo", "--verbose").stdout
    assert "To load it" in printed
    files = printed[printed.rindex("Wrote") :]
    assert not re.search(JARGON, files)
    assert all(f" {file}" in files for file in ("a.mlgo ", "a.mlgo.report.html", "a.mlgo.model.json"))


def test_verbose_adds_the_scores_and_the_rest_of_the_verdict_and_offers_only_a_gain(mlgo_cli):
    printed = mlgo_cli("tune", "first.csv", "--bench", "kernels.py", "--verbose").stdout
    for words in "cells a second", "share of best", "On 4 shapes that training never saw", "To call it":
        assert words in printed
    assert "over default" not in printed  # the scores claim no second gain
    printed = mlgo_cli("tune", "second.csv", "--bench", "kernels.py", "--verbose", "--fresh").stdout
    assert ("Keep what you have" in printed, "To call it" in printed) == (True, False)


def test_a_file_with_no_verdict_is_not_offered(mlgo_cli):
    tuned("first.csv")
    printed = mlgo_cli(
        "verify", "heuristics.mlgo", "first.csv", "--bench", "kernels.py", "--dtype", "f16", fails=True
    ).stdout
    assert ("the gain is not verified: " in printed, "Keep what you have" in printed) == (True, True)


def test_the_json_adds_up():
    verdict = plain(tuned("first.csv", Device(noise=0.05)))
    before, after = (
        sum(p["count"] * p[key] for p in verdict["problems"]) for key in ("baseline_us", "file_us")
    )
    assert verdict["low"] < verdict["gain"] == pytest.approx(before / after)
    assert verdict["gain"] < verdict["high"]
    assert (verdict["verdict"], verdict["single"], verdict["gain_over_single"]) == ("faster", FAST, 1)
    assert [(p["m"], p["count"], p["candidate"]) for p in verdict["problems"]][-1] == (64, 4, FAST)
    unseen = {Problem(p["m"], p["n"], p["k"]) for p in verdict["unseen"]["problems"]}
    assert len(unseen - set(FIRST)) == 8


def test_a_file_of_another_name_keeps_its_own_model_and_report(mlgo_cli):
    Path("out").mkdir()
    tuned("first.csv", path=Path("out/a.mlgo"))
    first = {path: path.read_text() for path in Path("out").iterdir()}
    tuned("second.csv", path=Path("out/b.mlgo"))
    for name in "model.json", "report.html":
        assert not Path(name).exists()
        assert Path(f"out/b.mlgo.{name}").read_text() != first[Path(f"out/a.mlgo.{name}")]
    train()
    report()
    assert {path: path.read_text() for path in first} == first
    assert "mlgo export out/a.mlgo --model out/a.mlgo.model.json" in first[Path("out/a.mlgo.report.html")]
    mlgo_cli("export", "again.mlgo", "--model", "out/a.mlgo.model.json")
    assert Path("again.mlgo").read_text() == first[Path("out/a.mlgo")]


def test_a_file_that_could_not_be_replaced_keeps_its_own_model():
    class Opaque(Device):
        def true_us(self, problem, candidate):
            return 2 if candidate in CONFIGS else 1

    tuned("first.csv")
    before = Path("model.json").read_text()
    with pytest.raises(MlgoError, match="DotMLGO holds only configs"):
        tuned("second.csv", Opaque([DEFAULT, Candidate("not a config")]))
    assert Path("model.json").read_text() == before


@pytest.mark.parametrize(
    "command", [collected, tuned, lambda source: require_a_pass("it", [verified(source)[1]])]
)
def test_with_every_problem_skipped_a_command_fails(command):
    tuned("first.csv")
    Path("huge.csv").write_text("m,n,k\n2000000,64,64\n")
    with pytest.raises(MlgoError, match=r"every problem .* nothing was"):
        command("huge.csv")


def test_verify_fails_on_the_command_line_when_nothing_was_raced(mlgo_cli):
    tuned("first.csv")
    Path("kernels.py").write_text(f"{KERNELS}def valid(problem, candidate): return False")
    done = mlgo_cli("verify", "heuristics.mlgo", "first.csv", "--bench", "kernels.py", fails=True)
    assert "every problem was left out" in done.stderr


@pytest.mark.parametrize("command", [collected, tuned])
def test_a_budget_in_which_nothing_is_measured_fails(command):
    class Stalled(Device):
        def measure(self, requests, deadline):
            self.work(max(deadline - self.clock(), 0))
            yield from ()

    with pytest.raises(MlgoError, match="a larger --budget"):
        command("first.csv", Stalled(), budget=0.1)


def test_identical_candidates_give_one_leaf_and_no_gain():
    Path("wide.csv").write_text("".join(f"{m},512,512\n" for m in range(100, 1300, 100)))
    verdict = plain(tuned("wide.csv", Device(noise=0.05)))
    (entry,) = read_model("model.json")
    assert (verdict["verdict"], entry.tree.value[0]) == ("same", DEFAULT)


def test_a_choice_that_fails_in_the_race_is_stored_and_reaches_no_file():
    bench = Fickle(fault=lambda _, r: bench.racing and (r.problem, r.candidate) == (FIRST[1], FAST))
    verdict = plain(tuned("first.csv", bench))
    assert [p["candidate"] == FAST for p in verdict["problems"]] == [True, False, True, True]
    assert verdict["gain"] == pytest.approx(392 / 212)
    assert read_model("model.json")[0].choose(FIRST[1]) != FAST
    assert train()[0].choose(FIRST[1]) != FAST


MANY = [DEFAULT, *(Candidate(f"native[{m0} {n0} 8]") for m0 in (1, 2, 3, 4) for n0 in (2, 4, 8, 16))]


@pytest.mark.parametrize(
    ("bench", "why"),
    [
        (Device(), "the default config is already within 0.0% of the best."),
        (Device(MANY, noise=0.3, cell_s=0.3), "The device is too noisy to tell, since timings scatter by"),
        (Device(MANY, build_s=12), "of 17 candidates could be built and timed: give a larger --budget."),
    ],
)
def test_with_no_gain_it_says_why(bench, why):
    setup, verdict = tuned("second.csv", bench)
    assert verdict.race.outcome == "same"
    assert sum(why in line for line in state(verdict, setup).essentials) == 1


class Ponderous(Device):
    """A run takes a second for every 16 rows, on its own clock."""

    def true_us(self, problem, candidate):
        return super().true_us(problem, candidate) * 1e6 / 16

    def describe(self):
        return replace(super().describe(), costs=Costs(runs=1))

    def result(self, request):
        self.work(self.true_us(request.problem, request.candidate) / 1e6)
        return super().result(request)


def test_verify_gives_a_verdict_however_slow_the_network():
    collected("first.csv", Ponderous(), level="exhaustive")
    train()
    whole = plain(verified(path="model.json", bench=Ponderous()))
    assert (whole["verdict"], whole["rounds"], whole["left_out"]) == ("faster", 3, [])
    printed = said(verified("first.csv", path="model.json", bench=Ponderous(), budget=30))
    assert "faster than the default config: 2.00x" in printed
    assert "That is only part of the network" in printed
    assert "too slow to race in the time" in printed


def test_a_report_is_not_verified_until_these_very_trees_have_raced():
    collected("first.csv")
    train()
    printed = reported()
    assert "For f32, the gain is not verified." in printed
    assert "`mlgo verify model.json`" in printed
    assert "2.00x" not in printed + Path("report.html").read_text()
    assert "the problems in timings.db" in said(verified(path="model.json"))
    assert "faster than the default config: 2.00x" in reported()
    import_paths([Path("timings.db")], Path("merged.db"))
    assert "faster than the default config: 2.00x" in reported(store=Path("merged.db"))

    Path("model.json").write_text(Path("model.json").read_text().replace(FAST, OTHER))
    assert "not verified" in reported()


def test_verify_shows_a_loss_and_changes_nothing():
    tuned("first.csv")
    Path("timings.db").unlink()
    before = {path: path.read_bytes() for path in Path().iterdir()}
    printed = said(verified("first.csv", bench=Slow()))
    assert "the file is slower than the default config: 0.80x" in printed
    assert "The file is slower on 4 shapes, at worst 0.80x" in printed
    assert "It loses on 8 of them, at worst 0.80x" in printed
    assert plain(verified("first.csv"))["gain_over_single"] is None
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_layers_left_out_and_answers_that_are_not_obeyed_are_named():
    tuned("first.csv")
    Path("first.csv").write_text("m,n,k,name\n8,64,64,small\n2000000,64,64,huge\n")
    assert "Left out: 1 layer (huge): it is too large." in said(verified("first.csv"))
    assert "Left out: 17 layers (" in said(verified("mobilenet-v2"))
    Path("heuristics.mlgo").write_text(Path("heuristics.mlgo").read_text().replace("[4, 4, 4]", "[9, 4, 4]"))
    printed = said(verified("first.csv"))
    assert "no usable answer for 1 shape" in printed
    assert "no clear gain" in printed


def test_unseen_shapes_get_time_for_their_builds():
    class SlowToBuild(Device):
        """Each new shape needs builds of its own."""

        def describe(self):
            costs = Costs(self.cell_s, self.build_s, frozenset(CONFIGS), builds_by_shape=True)
            return replace(super().describe(), costs=costs)

        def measure(self, requests, deadline):
            for request in requests:
                cell = request.problem, request.candidate
                self.work(self.cell_s + self.build_s * (request.problem not in FIRST and cell not in cells))
                cells.add(cell)
                if self.clock() < deadline:
                    yield request.answered(self.result(request))

    cells = set()
    tuned("first.csv")
    verdict = plain(verified("first.csv", bench=SlowToBuild(noise=0.2, cell_s=0.1, build_s=1.2), budget=60))
    assert (verdict["verdict"], verdict["unseen"]["verdict"]) == ("faster", "faster")


def unplugged(count, _):
    if count > 30:
        raise DeviceLostError("it was unplugged")


@pytest.mark.parametrize(
    ("flags", "bench", "reason"),
    [
        ({"dtypes": ["f16"]}, Device(), "heuristics.mlgo has no f16 trees"),
        ({}, Device(fault=unplugged), "Sim failed during the race: it was unplugged"),
        ({"budget": 0.1}, Device(cell_s=0.02), "an interval needs 3"),
        ({}, Device(name="Another"), "no trees for this device, another. It has them for sim"),
    ],
)
def test_what_prevents_a_verdict_is_its_reason(flags, bench, reason):
    tuned("first.csv")
    setup = bench.description.setup
    bench.description = replace(bench.description, setup=replace(setup, ip=setup.device.lower()))
    _, verdict = pair = verified("first.csv", bench=bench, **flags)
    assert [plain(pair)[key] for key in ("verdict", "gain", "low", "high")] == ["same", None, None, None]
    assert reason in plain(pair)["reason"]
    assert "the gain is not verified: " in said(pair)
    assert (worth_installing([verdict]), verdict.race.stop is Stop.OUT_OF_TIME) == (False, "budget" in flags)


def test_a_first_file_keeps_the_baseline_when_the_device_fails_in_the_race():
    bench = Fickle(fault=lambda *_: bench.racing)
    _, verdict = pair = tuned("first.csv", bench)
    assert "the gain is not verified: Sim failed during the race" in said(pair)
    assert not worth_installing([verdict])
    assert Heuristics.load("heuristics.mlgo").strategy("sim", FIRST[0]) == DEFAULT.config.strategy
    assert "Sim failed during the race" in Path("report.html").read_text()
