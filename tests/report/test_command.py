import pytest

from mlgo.errors import MlgoError
from mlgo.outputs import output_at
from mlgo.report.page import write_report
from mlgo.store.store import Store
from mlgo.trees.model import write_model
from tests.report.made import ACL, DEFAULT, FAST, GPU, MALI, THIRD, A, B, entry, fill, report

TIMES = {A: {DEFAULT: 100, FAST: 50}}


def test_a_replayed_table_goes_from_collect_to_report(tmp_path, mlgo_cli):
    rows = [f"{m},8,8,1,{c},{t}" for m in (1, 2, 500, 900) for c, t in (("thin", m), ("wide", 100))]
    (tmp_path / "times.csv").write_text("\n".join(["m,n,k,b,candidate,time_us", *rows]))
    mlgo_cli("collect", "--replay", "times.csv", "--level", "exhaustive")
    mlgo_cli("train")
    assert "`mlgo verify model.json --replay times.csv`" in mlgo_cli("report").stdout
    mlgo_cli("verify", "model.json", "--replay", "times.csv")
    done = mlgo_cli("report")
    assert "400 us with the best single candidate, 203 us with the picker" in done.stdout
    assert "Next: " in done.stderr
    assert "mlgo export pick.py --model model.json" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("setup", "reader", "warns", "loaded_by"),
    [
        (GPU, "mlgo", False, "mlgo.Predictor"),
        (MALI, "mlgo", True, "mlgo.Predictor"),
        (MALI, "acl", True, "mlgo.Predictor"),
        (ACL, "acl", False, "MLGOTuningFilePath"),
    ],
)
def test_only_acls_own_timings_make_a_file_for_acl(tmp_path, mlgo_cli, setup, reader, warns, loaded_by):
    fill(tmp_path / "timings.db", TIMES, setup=setup)
    write_model(tmp_path / "model.json", [entry(TIMES, setup=setup, reader=reader)])
    printed = mlgo_cli("report").stderr
    verdict, _, rest = (tmp_path / "report.html").read_text().partition('id="layers"')
    assert ["do not give them to ACL" in text for text in (printed, verdict)] == [warns, warns]
    assert [way for way in ("mlgo.Predictor", "MLGOTuningFilePath") if way in rest] == [loaded_by]


@pytest.mark.parametrize(("name", "flags"), [(None, ""), ("choose", " --name choose")])
def test_the_command_that_exports_code_keeps_the_functions_name(tmp_path, name, flags):
    number = fill(tmp_path / "timings.db", TIMES)
    with Store(tmp_path / "timings.db") as store:
        write_report(tmp_path / "r.html", store, number, [entry(TIMES)], output=output_at("pick.h", name))
    assert f">mlgo export pick.h --model model.json{flags}</pre>" in (tmp_path / "r.html").read_text()


def test_a_model_of_another_setup_is_refused_with_the_remedy(tmp_path, mlgo_cli):
    fill(tmp_path / "timings.db", TIMES, setup=GPU)
    fill(tmp_path / "timings.db", TIMES, setup=MALI)
    write_model(tmp_path / "model.json", [entry(TIMES, setup=GPU)])
    assert "give --setup 1" in mlgo_cli("report", fails=True).stderr
    assert not (tmp_path / "report.html").exists()
    assert "For f32, the gain is" in mlgo_cli("report", "--setup", 1).stdout


def test_what_is_missing_or_would_be_lost_is_named(tmp_path, mlgo_cli):
    assert "there is no store" in mlgo_cli("report", fails=True).stderr
    fill(tmp_path / "timings.db", TIMES)
    assert "there is no model" in mlgo_cli("report", fails=True).stderr
    assert "overwrite an input" in mlgo_cli("report", "-o", "timings.db", fails=True).stderr


def test_a_model_of_another_type_is_refused(tmp_path):
    with pytest.raises(MlgoError, match=r"trees for f16, but .* has no such timings"):
        report(tmp_path, TIMES, [entry(TIMES, dtype="f16")], race=False)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "The store has 2 f32 cells that the model did not learn from"),
        ({"left_out": {"ACL would not obey": 1}}, "The store has 1 f32 problem that the model did not"),
        ({"setup": None}, "The model was trained on a table"),
    ],
)
def test_a_model_that_has_not_seen_the_store_gets_a_notice(tmp_path, fields, words):
    assert (
        words in report(tmp_path, TIMES | {B: {FAST: 3, THIRD: 2}}, [entry(TIMES, **fields)], race=False)[-1]
    )
    assert words in (tmp_path / "report.html").read_text()
