"""Tuning again and again into one file, on simulated devices whose true times are known."""

import json
import math
import random
import runpy
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from mlgo import MlgoError, Problem
from mlgo.benches.base import Offer
from mlgo.collect.progress import Listener
from mlgo.gemm.config import LEVELS, Candidate
from mlgo.options import CollectOptions, ShapeOptions, VerifyOptions
from mlgo.outputs import output_at
from mlgo.report.verdict import state
from mlgo.store.records import Failure, Fault
from mlgo.store.store import Store
from mlgo.trees.dotmlgo import read_forests
from mlgo.trees.model import read_model
from mlgo.workflows.collect import collect
from mlgo.workflows.compare import compare
from mlgo.workflows.data import dump
from mlgo.workflows.trees import export, train
from mlgo.workflows.tune import tune
from mlgo.workflows.verify import require_a_pass, verify
from tests.collect.simulated import Simulated

RELEASED = Path(__file__).parents[1] / "data" / "released"
DEFAULT, *OTHERS = CONFIGS = [
    Candidate(label)
    for label in ("reshaped-only-rhs[4 4 4 1 0 0 0]", "native[4 4 4]", "native[8 4 4]", "native[1 4 4]")
]
GOOD, BEST, SLOW = OTHERS
NETWORKS = {
    "a.csv": [Problem(m, 64, 64) for m in (8, 16, 32, 64)],
    "b.csv": [Problem(m, 512, 512) for m in (100, 200, 300)],
    "c.csv": [Problem(16, 64, 64), Problem(200, 512, 512), Problem(50, 128, 128), Problem(70, 32, 900)],
}
A, B, C = NETWORKS.values()
FILES = "heuristics.mlgo", "heuristics.mlgo.json", "model.json"


class Board(Simulated):
    """Each candidate takes its own share of the default's time. `in_race` gives other results in the race."""

    def __init__(self, ip="one", *, shares=None, candidates=CONFIGS, driver="1.0", in_race=None, **options):
        super().__init__(own_time=True, **options)
        setup = replace(self.description.setup, device=f"Board {ip.title()}", ip=ip, driver=driver)
        self.description = replace(self.description, setup=setup)
        self.offer = Offer(DEFAULT, dict.fromkeys(LEVELS, candidates))
        self.shares, self.in_race, self.racing = shares or {GOOD: 0.6, BEST: 0.4, SLOW: 2}, in_race, False

    def true_us(self, problem, candidate):
        return problem.m * self.shares.get(candidate, 1)

    def prepare(self, problems, candidates):
        self.racing = not problems

    def result(self, request):
        result = super().result(request)
        return (self.racing and self.in_race and self.in_race(request, result)) or result


class Told(Listener):
    def __init__(self):
        self.text = ""

    def say(self, remark):
        self.text += remark + "\n"

    warn = say


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, problems in NETWORKS.items():
        rows = (f"{p.m},{p.n},{p.k},{count},layer{p.m}\n" for count, p in enumerate(problems, 1))
        Path(name).write_text("m,n,k,count,name\n" + "".join(rows))


def tuned(*sources, on=None, told=None, fresh=False, **flags):
    return tune(
        CollectOptions(sources=sources, **flags), None, told or Told(), fresh=fresh, bench=on or Board()
    )


def outcomes(verdicts):
    return {(verdict.network, verdict.dtype): verdict.race.outcome for _, verdict in verdicts}


def verified(*sources, on=None, path="heuristics.mlgo", **flags):
    return verify(Path(path), VerifyOptions(sources=sources, **flags), bench=on or Board())


def chosen(problems, ip="one", dtype="f32"):
    """What the .mlgo file itself answers."""
    forest = read_forests("heuristics.mlgo")[ip, dtype]
    return [forest.choose(replace(problem, dtype=dtype)) for problem in problems]


def contents():
    return [Path(name).read_bytes() for name in FILES]


def assert_train_and_export_agree():
    before = contents()
    train()
    export(output_at("heuristics.mlgo"), [Path("model.json")])
    assert contents() == before


def test_each_network_type_and_board_stays_as_others_are_added():
    tuned("a.csv")
    first = read_forests("heuristics.mlgo")
    tuned("a.csv", on=Board("two", shares={GOOD: 0.5}))
    last = tuned("b.csv", dtypes=["f16"])
    assert outcomes(last.verdicts) == {("b.csv", "f16"): "faster", ("a.csv", "f32"): "faster"}
    assert read_forests("heuristics.mlgo").items() > first.items()
    assert (chosen(A, "two"), chosen(B, dtype="f16")) == ([GOOD] * 4, [BEST] * 3)
    network = read_model("model.json")[0].networks[0]
    assert (network.name, network.problems[A[2]].count, network.problems[A[2]].names) == (
        "a.csv",
        3,
        ("layer32",),
    )
    assert all(f"For {name}" in Path("report.html").read_text() for name in ("a.csv in f32", "b.csv in f16"))
    assert_train_and_export_agree()

    tuned("b.csv", fresh=True)
    assert [(e.ip, e.dtype, len(e.networks)) for e in read_model("model.json")] == [("one", "f32", 1)]


def test_with_no_source_the_files_networks_are_taken_on_any_board():
    tuned("a.csv", "b.csv")
    for name in NETWORKS:
        Path(name).unlink()
    both = {("a.csv", "f32"): "faster", ("b.csv", "f32"): "faster"}
    assert outcomes(tuned(on=Board("two")).verdicts) == both
    Path("timings.db").unlink()
    assert outcomes(verified()) == outcomes(verified(path="model.json")) == both


def test_another_network_of_the_same_name_does_not_drive_out_the_first():
    tuned("a.csv")
    shutil.copy("b.csv", "a.csv")
    tuned("a.csv")
    Path("a.csv").write_text(Path("a.csv").read_text() + "7,7,7,1,extra\n")
    assert [(x.network, len(x.race.problems)) for _, x in tuned("a.csv").verdicts] == [
        ("a.csv (2)", 4),
        ("a.csv", 4),
    ]


def test_if_nothing_won_the_files_keep_their_bytes():
    tuned("a.csv", on=Board(noise=0.03))
    before, bench = contents(), Board(noise=0.03, seed=1, shares={GOOD: 0.4, BEST: 0.4})
    Path("timings.db").unlink()
    assert tuned("a.csv", on=bench).is_unchanged
    assert contents() == before
    Path("near.csv").write_text("m,n,k\n24,64,64\n48,64,96\n")
    assert tuned("near.csv").is_unchanged  # its tree already gives the best, and yet it is remembered
    assert contents()[:2] == before[:2]
    assert len(verified()) == 2


def test_the_incumbent_runs_in_the_heats_even_if_this_level_lacks_it():
    tuned("a.csv")
    Path("timings.db").unlink()
    assert tuned("a.csv", on=Board(candidates=[DEFAULT, GOOD])).is_unchanged
    with Store("timings.db") as store:
        heats = store.heats(1, A)
    assert all(heats[problem][BEST].keys() & heats[problem][GOOD].keys() for problem in A)


def test_a_remembered_network_keeps_its_choices_when_the_store_is_lost():
    tuned("a.csv")
    Path("timings.db").unlink()
    bench = Board(candidates=[DEFAULT, GOOD])
    bench.true_us = lambda p, c: p.m * {GOOD: 0.6, BEST: 0.4 if p in A else 0.9}.get(c, 1)
    tuned("b.csv", on=bench)
    assert chosen(A + B) == [BEST] * 4 + [GOOD] * 3
    assert_train_and_export_agree()


def test_a_type_with_no_gain_keeps_the_baseline_everywhere():
    bench = Board(noise=0.05)
    bench.true_us = lambda p, c: p.m * (0.5 if c == GOOD and p.dtype == "f32" else 1)
    result = tuned("a.csv", on=bench, dtypes=["f32", "qasymm8"])
    assert outcomes(result.verdicts) == {("a.csv", "f32"): "faster", ("a.csv", "qasymm8"): "same"}
    assert set(chosen(A + B + C, dtype="qasymm8")) == {DEFAULT}
    assert_train_and_export_agree()


def test_a_win_that_the_race_does_not_bear_out_is_not_taken():
    tuned("a.csv", on=Board(candidates=[DEFAULT, GOOD]))
    before = contents()
    bench = Board(
        in_race=lambda r, timing: r.candidate == BEST and replace(timing, time_us=r.problem.m * 0.6)
    )
    ((setup, verdict),) = tuned("a.csv", on=bench).verdicts
    assert contents() == before
    assert "New choices for 4 shapes were not taken" in " ".join(state(verdict, setup).essentials)
    assert ({x.candidate for x in verdict.race.problems}, verdict.race.gain.ratio) == (
        {GOOD},
        pytest.approx(1 / 0.6),
    )
    assert train()[0].choices(A) == dict.fromkeys(A, GOOD)


def test_one_networks_win_does_not_carry_anothers_choices():
    def no_gain_on_b(request, timing):
        return request.problem in B and replace(timing, time_us=request.problem.m)

    result = tuned("a.csv", "b.csv", on=Board(in_race=no_gain_on_b))
    assert chosen(A + B) == [BEST] * 4 + [DEFAULT] * 3
    assert [(x.challenge.changes, x.challenge.adopted) for _, x in result.verdicts] == [(4, True), (3, False)]


def test_a_choice_that_loses_the_race_is_withdrawn_and_stays_out():
    def slower(request, timing):
        return (request.problem, request.candidate) == (A[1], BEST) and replace(timing, time_us=500)

    ((_, verdict),) = tuned("a.csv", on=Board(in_race=slower)).verdicts
    assert chosen(A) == [x.candidate for x in verdict.race.problems] == [BEST, DEFAULT, BEST, BEST]
    assert (verdict.challenge.withdrawn, verdict.race.gain.ratio) == (
        1,
        pytest.approx(392 / (0.4 * 360 + 32)),
    )
    assert_train_and_export_agree()
    tuned("a.csv", on=Board(in_race=slower))
    assert chosen(A) == [BEST, GOOD, BEST, BEST]


def test_a_shape_keeps_its_choice_unless_it_was_raced_in_every_network_that_has_it():
    tuned("c.csv", on=Board(candidates=[DEFAULT, GOOD]))
    bench = Board(in_race=lambda r, _: r.problem == C[2] and bench.work(1000))  # the race of c.csv runs out
    result = tuned("a.csv", on=bench)
    assert outcomes(result.verdicts) == {("a.csv", "f32"): "faster", ("c.csv", "f32"): "same"}
    assert (chosen(A), chosen(C)) == ([BEST, GOOD, BEST, BEST], [GOOD] * 4)
    assert [x.candidate for x in result.verdicts[0][1].race.problems] == chosen(A)


def test_later_heats_may_overturn_what_tune_chose():
    tuned("a.csv", on=Board(candidates=[DEFAULT, GOOD]))
    collect(CollectOptions(sources=["a.csv"]), bench=Board())
    assert train()[0].choices(A) == dict.fromkeys(A, BEST)


@pytest.mark.parametrize("incumbent", [False, True])
def test_what_gave_a_wrong_product_is_chosen_only_where_it_was_checked(incumbent):
    def wrong(request, _):
        return (request.problem, request.candidate) == (A[1], BEST) and Failure(Fault.WRONG, "all zeros")

    if incumbent:
        tuned("a.csv")
    tuned("a.csv", on=Board(in_race=wrong), told=(told := Told()))
    assert f"in the race, {BEST} on {A[1]} gave wrong: all zeros" in told.text
    assert chosen(A) == [BEST, GOOD, BEST, BEST]
    assert BEST not in chosen([replace(problem, m=problem.m + 1) for problem in A + B])
    assert_train_and_export_agree()

    dump(Path("timings.db"), None, Path("dumped.csv"))
    assert train([Path("dumped.csv")], model=Path("other.json"))[0].choose(B[0]) != BEST
    tuned(on=Board(driver="2.0"))  # nor does a new driver clear its name
    assert chosen([replace(problem, m=problem.m + 1) for problem in A]) == [GOOD] * 4


def test_a_failure_that_verify_finds_is_mended_by_the_next_tune():
    tuned("a.csv", on=Board(candidates=[DEFAULT, BEST]))
    broken = Board(candidates=[DEFAULT, BEST], fault=lambda _, r: (r.problem, r.candidate) == (A[0], BEST))
    with pytest.raises(MlgoError, match=r"does not pass: for a\.csv in f32, it fails"):
        require_a_pass("it", [verdict for _, verdict in verified(on=broken)])
    tuned(on=Board(candidates=[DEFAULT, BEST]))
    assert chosen(A) == [DEFAULT, BEST, BEST, BEST]


def test_an_upgrade_is_named_and_tunes_every_network():
    tuned("a.csv")
    tuned("b.csv", dtypes=["f16"])
    bench = Board(driver="2.0", shares={GOOD: 0.5, BEST: 1.5})
    tuned("a.csv", on=bench, told=(told := Told()))
    assert "Since heuristics.mlgo was tuned, the driver has changed from '1.0' to '2.0'." in told.text
    assert chosen(A) + chosen(B, dtype="f16") == [GOOD] * 7
    assert BEST in {request.candidate for request in bench.asked[:3]}  # the old winner leads
    tuned("a.csv", on=bench, told=(told := Told()))
    assert "has changed" not in told.text


@pytest.mark.parametrize(
    ("bench", "fault"),
    [
        (Board(), None),
        (Board(shares={BEST: 1}), None),
        (Board(shares={BEST: 1.2}), "it is slower"),
        (Board("two"), "it could not be raced"),
        (Board(fault=lambda _, r: r.candidate == BEST and r.problem not in A), "it fails on a new shape"),
    ],
)
def test_verify_is_a_gate(bench, fault):
    tuned("a.csv")
    before, verdicts = contents(), [verdict for _, verdict in verified(on=bench)]
    assert ([verdict.passes for verdict in verdicts], contents()) == ([not fault], before)
    if fault:
        with pytest.raises(MlgoError, match=fault):
            require_a_pass("it", verdicts)


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda: edit("heuristics.mlgo", "[8, 4, 4]", "[2, 4, 4]"), "differs from model.json"),
        (lambda: edit("heuristics.mlgo", "</heuristic>", ""), "line"),
        (lambda: Path("heuristics.mlgo").write_text(""), "line 1"),
        (lambda: Path("model.json").unlink(), "lost its model"),
        (lambda: edit("model.json", '"is_network": true', '"is_network": 1'), "model.json is damaged"),
    ],
)
def test_an_incumbent_that_cannot_be_trusted_stops_the_run_before_it_measures(harm, cause):
    tuned("a.csv")
    harm()
    before, bench = {path: path.read_bytes() for path in Path().iterdir()}, Board()
    with pytest.raises(MlgoError, match=f"cannot add to heuristics.mlgo: .*{cause}.*--fresh"):
        tuned("b.csv", on=bench)
    assert (bench.asked, {path: path.read_bytes() for path in Path().iterdir()}) == ([], before)
    assert outcomes(tuned("b.csv", fresh=True).verdicts) == {("b.csv", "f32"): "faster"}


def test_a_file_that_git_gave_other_line_ends_and_no_card_is_still_an_incumbent():
    tuned("a.csv")
    edit("heuristics.mlgo", "\n", "\r\n")
    Path("heuristics.mlgo.json").unlink()
    assert len(tuned("b.csv").verdicts) == 2


def test_trees_for_another_reader_are_not_driven_out():
    tuned("a.csv")
    bench = Board()
    bench.description = replace(
        bench.description, setup=replace(bench.description.setup, bench="acl", launch="acl")
    )
    with pytest.raises(MlgoError, match=r"its trees are for other kernels.*--fresh"):
        tuned("a.csv", on=bench)


@pytest.mark.parametrize("ips", [("one", "two"), ("one", "one")])
@pytest.mark.parametrize("incumbent", [False, True])
def test_two_runs_at_once_lose_neithers_work(ips, incumbent):
    if incumbent:
        tuned("c.csv", on=Board(candidates=[DEFAULT]))
    both_began = threading.Barrier(2, timeout=60)

    def run(source, ip, winner):
        bench = Board(ip, candidates=[DEFAULT, winner])
        bench.in_race = lambda *_: setattr(bench, "in_race", None) or (both_began.wait() and None)
        bench.true_us = lambda p, c: p.m * (0.5 if c == winner and p in NETWORKS[source] else 1)
        tuned(source, on=bench, store=Path(f"{source}.db"))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run, ("a.csv", "b.csv"), ips, (GOOD, BEST)))
    assert chosen(A, ips[0]) + chosen(B, ips[1]) == [GOOD] * 4 + [BEST] * 3
    remembered = {network.name for entry in read_model("model.json") for network in entry.networks}
    assert remembered == {"a.csv", "b.csv", *["c.csv"] * incumbent}


@pytest.mark.parametrize("seed", range(12))
def test_no_remembered_network_gets_slower_over_any_sequence(seed):
    """Runs differ in candidates, noise and budget. Stores get lost, and a new driver alters all times."""
    draw, drivers, last_choices = random.Random(seed), {"one": 0, "two": 0}, {}
    labels = [DEFAULT, *(Candidate(f"native[{m0} {n0} 4]") for m0 in (1, 2, 4) for n0 in (2, 4, 8))]

    def true_us(ip, problem, label):
        return problem.m * random.Random(f"{seed} {ip} {drivers[ip]} {problem} {label}").lognormvariate(
            0, 0.2
        )

    def total_us(ip, name, dtype, choices):
        problems = [replace(problem, dtype=dtype) for problem in NETWORKS[name]]
        return sum(n * true_us(ip, p, c) for n, (p, c) in enumerate(zip(problems, choices, strict=True), 1))

    for step in range(8):
        ip, name, dtype = draw.choice(list(drivers)), draw.choice(list(NETWORKS)), draw.choice(["f32", "f16"])
        drivers[ip] += draw.random() < 0.2
        if draw.random() < 0.3:
            Path("timings.db").unlink(missing_ok=True)
        offered, noise = [DEFAULT, *draw.sample(labels[1:], 3)], draw.choice([0.01, 0.05, 0.15])
        bench = Board(ip, candidates=offered, driver=str(drivers[ip]), noise=noise, seed=step, cell_s=0.01)
        bench.true_us = lambda p, c, ip=ip: true_us(ip, p, c)
        last_choices.setdefault((ip, name, dtype), None)
        tuned(name, on=bench, dtypes=[dtype], budget=draw.choice([1, 10, 40]), seed=step)

        for (board, network, kind), before in last_choices.items():
            last_choices[board, network, kind] = now = chosen(NETWORKS[network], board, kind)
            if before and board == ip:
                assert (
                    math.log(total_us(ip, network, kind, now) / total_us(ip, network, kind, before))
                    < noise / 2
                )
            elif before:
                assert now == before


def test_a_model_of_version_1_is_an_incumbent():
    for name in FILES:
        shutil.copy(RELEASED / "1" / name, name)
    earlier = read_model("model.json")[0].problems
    before = chosen(earlier, "example-gpu")
    bench = Board("example-gpu")
    bench.true_us = lambda p, c: p.m * (0.2 if c in ([BEST] if p in A else before) else 1)
    result = tuned("a.csv", on=bench)
    assert outcomes(result.verdicts) == {
        ("the shapes tuned earlier", "f32"): "faster",
        ("a.csv", "f32"): "faster",
    }
    assert (chosen(earlier, "example-gpu"), chosen(A, "example-gpu")) == (before, [BEST] * 4)


def test_compare_lists_the_layers_whose_choice_differs(mlgo_cli):
    tuned("a.csv", on=Board(candidates=[DEFAULT, GOOD]))
    shutil.copy("heuristics.mlgo", "old.mlgo")
    bench = Board()
    bench.true_us = lambda p, c: p.m * {GOOD: 0.6, BEST: 0.1 if p == A[2] else 0.9}.get(c, 1)
    tuned("a.csv", on=bench)
    (same,) = compare(Path("model.json"), Path("heuristics.mlgo"), ShapeOptions())
    assert (same.network.name, same.differences) == ("a.csv", [])
    headline, _, row = mlgo_cli("compare", "old.mlgo", "heuristics.mlgo").stdout.strip().splitlines()
    assert headline == "For a.csv in f32 on one, the choice differs on 1 of 4 shapes."
    assert row.split() == f"layer32 32 64 64 1 3 {GOOD} {BEST}".split()
    assert "second file" in mlgo_cli("compare", "old.mlgo", fails=True).stderr


def test_a_setup_is_named_by_its_number_its_ip_or_its_device():
    for bench in Board(), Board("two"), Board(driver="2.0"):
        collect(CollectOptions(sources=["a.csv"]), bench=bench)

    def named(word):
        setup = dump(Path("timings.db"), word, None).setup
        return setup.ip, setup.driver

    assert [named(word) for word in ("1", "TWO", "d one")] == [("one", "1.0"), ("two", "1.0"), ("one", "2.0")]
    for word, message in ("board", "fits several devices"), ("4", "only these"), ("three", "only these"):
        with pytest.raises(MlgoError, match=message):
            named(word)


KERNELS = """
import numpy as np
device, candidates = "example", {candidates}
def valid(problem, candidate):
    return candidate != "even" or problem.m % 16 == 0
def measure(problem, candidate):
    if (candidate, problem.m) == ("flawed", 16):
        np.testing.assert_allclose([0], [1])
    return {{"even": 90, "plain": 100, "good": 50, "best": 20, "flawed": 10}}[candidate]
"""


def pick_with(mlgo_cli, candidates, *flags):
    Path("kernels.py").write_text(KERNELS.format(candidates=candidates))
    printed = mlgo_cli("tune", *flags, "--bench", "kernels.py").stdout
    return printed, runpy.run_path("pick.py")["pick"]


def test_a_candidate_that_is_no_longer_listed_is_never_chosen(mlgo_cli):
    pick_with(mlgo_cli, ["plain", "good", "best"], "a.csv", "--dtype", "f32", "--dtype", "f16")
    printed, pick = pick_with(mlgo_cli, ["plain", "best"], "a.csv")
    assert "pick.py has changed, since" in printed
    assert "good" not in Path("pick.py").read_text()
    _, pick = pick_with(mlgo_cli, ["plain"])
    assert pick(8, 64, 64) == pick(8, 64, 64, dtype="f16") == "plain"
    assert {label for entry in train() for label in entry.candidates} == {"plain"}


def test_a_picker_with_no_gain_is_the_first_valid_candidate(mlgo_cli):
    printed, pick = pick_with(mlgo_cli, ["even", "plain"], "a.csv")
    assert "Keep what you have" in printed
    assert [pick(m, 64, 64) for m in (8, 16, 40, 48)] == ["plain", "even", "plain", "even"]


def test_a_picker_offers_a_wrong_kernel_on_no_new_shape_and_is_raced_through_its_model(mlgo_cli):
    _, pick = pick_with(mlgo_cli, ["plain", "good", "flawed"], "a.csv")
    assert [pick(m, 64, 64) for m in (8, 16, 17)] == ["flawed", "good", "good"]
    with pytest.raises(ValueError, match="turned down"):
        pick(17, 64, 64, valid=lambda candidate: candidate == "flawed")
    (verdict,) = json.loads(mlgo_cli("verify", "pick.py", "--bench", "kernels.py", "--json").stdout)
    assert (verdict["network"], verdict["passes"]) == ("a.csv", True)


def test_a_picker_keeps_its_name_its_device_its_edits_and_a_neighbours_model(mlgo_cli):
    tuned("a.csv")
    before = contents()
    Path("kernels.py").write_text(KERNELS.format(candidates=["plain", "good"]))
    mlgo_cli("tune", "a.csv", "--bench", "kernels.py", "--name", "choose")
    assert "Nothing beat pick.py" in mlgo_cli("tune", "--bench", "kernels.py").stdout
    mlgo_cli("tune", "b.csv", "--bench", "kernels.py", "--dtype", "f16")
    assert runpy.run_path("pick.py")["choose"](8, 64, 64) == "good"
    assert (contents(), Path("pick.py.model.json").exists()) == (before, True)

    edit("kernels.py", "example", "another")
    assert "code is for one device" in mlgo_cli("tune", "--bench", "kernels.py", fails=True).stderr
    edit("pick.py", "# Written by mlgo export.", "# Written by mlgo export. And by me.")
    assert "--fresh" in mlgo_cli("tune", "--bench", "kernels.py", fails=True).stderr


def test_a_model_of_version_2_is_an_incumbent(mlgo_cli):
    shutil.copy(RELEASED / "2" / "model.json", "model.json")
    shutil.copy(RELEASED / "2" / "pick.py.txt", "pick.py")  # as that release exported it
    (entry,) = read_model("model.json")
    device = entry.setup.device if entry.setup else "any"
    Path("kernels.py").write_text(
        f"device, candidates = {device!r}, ['generic', {{'vector': 16}}, 'slow']\n"
        "def valid(problem, candidate): return isinstance(candidate, str) or problem.n % 16 == 0\n"
        "def measure(problem, candidate): return {'generic': 2, 'slow': 3}.get(str(candidate), 1)"
    )
    (verdict,) = json.loads(mlgo_cli("tune", "--bench", "kernels.py", "--json").stdout)
    assert (verdict["network"], verdict["verdict"]) == ("the shapes tuned earlier", "faster")
    assert read_model("model.json")[0].choices(entry.problems) == entry.choices(entry.problems)
    assert [rule.condition for rule in read_model("model.json")[0].rules] == ["True", "n % 16 == 0", "True"]
    assert "Fingerprint" in Path("pick.py").read_text()


class Patchy(Board):
    """The default is the fastest where n is 80 or more, which no shape of a.csv shows."""

    def true_us(self, problem, candidate):
        return problem.m * (
            1.2 if problem.n >= 80 and candidate != DEFAULT else self.shares.get(candidate, 1)
        )


def test_a_loss_on_a_new_shape_is_mended_before_the_file_is_written():
    ((setup, verdict),) = tuned("a.csv", on=Patchy()).verdicts
    lost = [raced.problem for raced in verdict.unseen.problems if raced.problem.n >= 80]
    assert 0 < verdict.mended == len(lost)
    assert chosen(lost + [replace(p, m=p.m + 1) for p in lost]) == [DEFAULT] * 2 * len(lost)
    assert (chosen(A), chosen([Problem(16, 36, 64)])) == ([BEST] * 4, [BEST])
    assert not any(raced.loses for raced in verdict.raced)
    assert f"The trees lost on {len(lost)} of 8 shapes" in " ".join(state(verdict, setup).details)
    assert_train_and_export_agree()
    assert tuned(on=Patchy()).is_unchanged


def test_tune_mends_the_losses_that_verify_found_on_other_shapes():
    ((_, first),) = tuned("a.csv").verdicts
    ((_, checked),) = verified(on=Patchy())
    assert not {x.problem for x in first.unseen.problems} & {x.problem for x in checked.unseen.problems}
    lost = [raced.problem for raced in checked.unseen.problems if raced.loses]
    assert set(chosen(lost)) == {BEST}
    assert not tuned().is_unchanged
    assert (set(chosen(lost)), chosen(A)) == ({DEFAULT}, [BEST] * 4)
    assert_train_and_export_agree()


def test_a_long_list_is_raced_whole_so_that_each_shape_gets_its_winner():
    many = [Problem(m, 64, 64) for m in range(100, 400)]
    Path("many.csv").write_text("m,n,k\n" + "".join(f"{p.m},64,64\n" for p in many))
    # Close rivals keep collection busy. A third of the budget then pays for two cells a shape, and not three.
    bench = Board(cell_s=0.0034, noise=0.05, shares=dict.fromkeys(OTHERS, 0.5))
    bench.description = replace(bench.description, race_s=1)
    ((_, verdict),) = tuned("many.csv", on=bench, budget=33).verdicts
    assert (verdict.left_out, DEFAULT in chosen(many)) == ((), False)
