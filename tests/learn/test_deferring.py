"""With ACL's own choice as a candidate, a file departs from it only where a win was shown."""

import json
import random

import pytest

from mlgo import Heuristics, Predictor, Problem
from mlgo.learn.overrule import mended
from mlgo.learn.train import train
from mlgo.store.records import Table
from mlgo.trees.tree import leaves

OWN, FAST, OTHER = "acl-default", "reshaped-only-rhs[4 8 4 4 1 1 0]", "reshaped[4 4 4 2 2 1 1 1 0]"
SMALL = [Problem(m, n, 64) for m in (32, 48, 64) for n in (32, 48, 64)]
LARGE = [Problem(m, n, 64) for m in (4096, 6000, 8192) for n in (32, 48, 64)]


def trained(times, noise=0.0, **options):
    (entry,) = train(Table(times, defaults={"f32": OWN}, noise=noise), **options)
    for problem in times:
        assert entry.forest.choose(problem) == entry.choose(problem)
    return entry


def test_a_win_holds_near_its_shapes_and_nowhere_else():
    choose = trained({p: {OWN: 10, FAST: 5, OTHER: 20} for p in SMALL + LARGE}).forest.choose
    assert {choose(Problem(*shape)) for shape in [(40, 56, 80), (5000, 40, 50)]} == {FAST}
    far = [(500, 48, 64), (2, 48, 64), (50_000, 48, 64), (48, 1000, 64), (48, 48, 1000), (48, 48, 8)]
    assert {choose(Problem(*shape)) for shape in far} == {choose(Problem(48, 48, 64, b=8))} == {OWN}


def test_an_estimate_is_no_proof():
    times = {p: {OWN: 10, FAST: 5, OTHER: 20} for p in SMALL} | {p: {OWN: 10, OTHER: 20} for p in LARGE}
    times[unproven := Problem(40, 40, 64)] = {OWN: 10}
    choose = trained(times).choose
    assert (choose(Problem(56, 56, 64)), choose(unproven), choose(Problem(5000, 40, 64))) == (FAST, OWN, OWN)


def test_a_lone_win_is_a_pin():
    entry = trained({SMALL[0]: {OWN: 10, FAST: 5}})
    assert (entry.tree.value[0], entry.pins) == (OWN, {SMALL[0]: FAST})


@pytest.mark.parametrize(("noise", "win"), [(0.05, 1.0), (0.0, 1.01)], ids=["within the noise", "too small"])
def test_with_no_clear_win_the_file_changes_nothing(noise, win):
    draw = random.Random(0)
    true = {OWN: 10 * win, FAST: 10, OTHER: 10}
    times = {p: {c: t * draw.lognormvariate(0, noise) for c, t in true.items()} for p in SMALL + LARGE}
    entry = trained(times, noise)
    assert (entry.tree.value[0], entry.pins) == (OWN, {})


def test_a_likely_loss_outweighs_a_slightly_greater_gain():
    grid = [Problem(m, 64, k) for m in range(40, 48) for k in range(60, 66)]
    draw = random.Random(0)
    entry = trained({p: {OWN: 10, FAST: draw.choice([8, 11.5])} for p in grid}, max_leaves=30)
    unseen = [Problem(m, 65, 62) for m in range(40, 48)]
    assert sum(entry.choose(p) == OWN for p in unseen) >= 6


@pytest.mark.parametrize("cap", [1, 5, 16])
def test_the_fence_counts_towards_a_cap(cap):
    forest = trained({p: {OWN: 10, FAST: 5} for p in SMALL + LARGE}, max_leaves=cap).forest
    assert max(len(leaves(tree)) for tree in (forest.strategy, *forest.configs.values())) <= cap
    assert forest.choose(Problem(500, 48, 64)) == OWN


@pytest.mark.parametrize(
    "table",
    [
        "m,n,k,candidate,time_us\n"
        + "".join(f"{m},64,64,ACL_Default,10\n{m},64,64,{FAST},5\n" for m in (32, 48, 64)),
        "m,n,k,candidate,time_us,ACL_default_us\n"
        + "".join(f"{m},64,64,{FAST},5,10\n" for m in (32, 48, 64)),
    ],
    ids=["as rows", "as a column"],
)
def test_every_command_reads_it_as_acls_own_choice(table, tmp_path, mlgo_cli):
    (tmp_path / "t.csv").write_text(table)
    done = mlgo_cli("tune", "--replay", "t.csv", "--ip", "g715", "--level", "exhaustive")
    assert "the file is faster than ACL's own choice: 2.00x" in done.stdout
    assert "warning" not in done.stderr  # of MMUL, or of leaves that ACL would ignore
    assert "ACL&#39;s own choice</code>" in (tmp_path / "report.html").read_text()

    checked = mlgo_cli("check", "heuristics.mlgo")
    assert checked.stdout.startswith("ACL would load heuristics.mlgo.")
    assert ("ACL's own choice" in checked.stdout, "ignored" in checked.stdout, "MMUL" in checked.stderr) == (
        True,
        False,
        False,
    )
    assert "ACL's own choice" in mlgo_cli("predict", "heuristics.mlgo", 9000, 9, 9).stdout
    assert json.loads(mlgo_cli("predict", "model.json", 9000, 9, 9, "--json").stdout)[0]["candidate"] == OWN
    trees, far = Heuristics.load(tmp_path / "heuristics.mlgo"), Problem(9000, 9, 9)
    assert (trees.strategy("g715", far), trees.leaf("g715", far, "reshaped-only-rhs")) == (
        "native",
        (1, 1, 1, 1, 0, 0, 0),
    )
    with Predictor(tmp_path / "heuristics.mlgo", ip="g715", tuning_level="none") as predictor:
        assert "ACL's own choice" in predictor.predict(far).miss

    for arguments, reader in ((), "acl"), (("--for", "mlgo"), "mlgo"):
        (entry,) = json.loads(mlgo_cli("train", "t.csv", "--json", *arguments).stdout)["entries"]
        assert (entry["reader"], entry["scores"]["default"]["candidate"]) == (reader, OWN)


def test_a_loss_on_a_new_shape_hands_its_neighbours_back_to_acl():
    times, loser = {p: {OWN: 10, FAST: 5} for p in SMALL}, Problem(100, 100, 64)
    entry = mended(trained(times), Table(times, defaults={"f32": OWN}, lost={(loser, FAST)}))
    asked = loser, Problem(60, 60, 64), Problem(64, 64, 64), Problem(40, 40, 64)
    assert list(map(entry.forest.choose, asked)) == list(map(entry.choose, asked)) == [OWN, OWN, FAST, FAST]
