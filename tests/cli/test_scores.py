"""Tables on which a careless score flatters."""

import json
from pathlib import Path

import pytest

TABLES = Path(__file__).parents[1] / "data" / "scores"


def test_the_best_single_of_a_verdict_goes_by_total_time(mlgo_cli):
    table = TABLES / "one_large_layer.csv"
    for command in ("tune", "--ip", "g710", "--level", "exhaustive"), ("verify", "heuristics.mlgo"):
        (verdict,) = json.loads(mlgo_cli(*command, "--replay", table, "--json").stdout)
        assert [verdict[key] for key in ("verdict", "single", "low", "high")] == [
            "same",
            "native[4 4 4]",
            None,
            None,
        ]
        assert verdict["gain"] == 1  # the trees' own gain is too small to be taken
        assert command[0] == "verify" or verdict["challenge"]["gain"] == pytest.approx(1006 / 1003)


def test_a_choice_that_a_table_never_timed_is_left_out_and_not_a_failure(mlgo_cli, tmp_path):
    mlgo_cli("train", TABLES / "one_large_layer.csv")
    rows = (TABLES / "one_large_layer.csv").read_text().replace("2,8,8,native[1 4 4],1\n", "")
    (tmp_path / "holed.csv").write_text(rows)
    printed = mlgo_cli("verify", "model.json", "--replay", "holed.csv").stdout
    assert "Left out: 1 layer (2,8,8,1)" in printed
    assert "Time of its 3 GEMMs, by the table" in printed


def test_a_failure_costs_even_beside_one_other_candidate(mlgo_cli):
    (entry,) = json.loads(mlgo_cli("train", TABLES / "divisible.csv", "--json").stdout)["entries"]
    assert entry["scores"]["single"]["candidate"] == "generic"
    assert entry["scores"]["single"]["score"]["mean"] == pytest.approx(0.5 ** (37 / 80), abs=1e-4)


def test_winners_alone_give_no_score(mlgo_cli):
    table = TABLES / "winners_only.csv"
    printed = mlgo_cli("train", table).stdout
    assert ("no problem has two candidates" in printed, "%" in printed) == (True, False)
    assert "has two candidates" in mlgo_cli("evaluate", "model.json", table, fails=True).stderr


def test_repeats_that_differ_along_an_ignored_column_are_warned_of(mlgo_cli, tmp_path):
    header, *rows = (TABLES / "extra_axis.csv").read_text().splitlines()
    numbered = [f"run,host,{header}", *(f"{number},lab,{row}" for number, row in enumerate(rows))]
    (tmp_path / "numbered.csv").write_text("\n".join(numbered))
    for table in TABLES / "extra_axis.csv", "numbered.csv":
        assert "10-fold along the ignored column trans_b" in mlgo_cli("train", table).stderr


def test_a_sparse_score_comes_with_its_floor(mlgo_cli, tmp_path):
    mlgo_cli("train", TABLES / "one_large_layer.csv")
    rows = ["1,8,8,native[1 4 4],1", "1,8,8,a,2", "2,8,8,a,1", "2,8,8,b,4"]
    (tmp_path / "sparse.csv").write_text("\n".join(["m,n,k,candidate,time_us", *rows]))
    lines = mlgo_cli("evaluate", "model.json", "sparse.csv").stdout.splitlines()
    assert lines[2].split()[3:5] == ["mean", "floor"]
    assert lines[3].split()[3:7] == ["100.0", "%", "50.0", "%"]
