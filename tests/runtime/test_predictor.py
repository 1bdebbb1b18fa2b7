import json
import subprocess
import sys

import pytest

import mlgo
from mlgo import MlgoWarning, Predictor, Problem
from mlgo.tables.shapes import read_shapes

pytestmark = pytest.mark.filterwarnings("error::mlgo.MlgoWarning")
NEAR, FAR = Problem(128, 16, 40), Problem(129, 64, 64)


def test_a_covered_shape_comes_from_the_trees(trained):
    with Predictor(trained()) as predictor:
        choice = predictor.predict(NEAR)
    assert (str(choice.config), choice.source) == ("native[4 4 4]", "tree")


def test_with_tuning_off_misses_are_explained_and_listed(trained, tmp_path):
    half = Problem(8, 8, 8, dtype="f16")
    for _ in range(2):
        with Predictor(trained(), tuning_level="none", miss_file="misses.csv") as predictor:
            near, far, other = map(predictor.predict, (NEAR, FAR, half))
    assert (near.source, far.source, other.source) == ("tree", "tree", "default")
    assert "outside" in far.reason
    assert "tuning is off" in far.reason
    assert "no f16 trees" in other.reason
    assert {p: usage.count for p, usage in read_shapes("misses.csv").items()} == {FAR: 1, half: 1}
    assert not (tmp_path / "cache" / "mlgo").exists()


def test_an_invalid_leaf_is_not_obeyed(one_leaf):
    choice = Predictor(one_leaf("native", (0, 4, 4)), tuning_level="none").predict(NEAR)
    assert (choice.source, "m0 is 0" in choice.reason) == ("default", True)


def test_an_image_too_large_for_the_device_is_not_chosen(one_leaf):
    predictor = Predictor(one_leaf(leaf=(4, 4, 4, 1, 0, 0, 1)), tuning_level="none")
    assert predictor.predict(NEAR).source == "tree"
    assert "cannot run here" in predictor.predict(Problem(4, 4, 1 << 20)).reason


@pytest.mark.parametrize("trouble", ["is missing", "is damaged", "is for another GPU"])
def test_each_unusable_file_has_its_own_warning(one_leaf, trouble):
    path = one_leaf(ip="g710")
    if trouble == "is missing":
        path.unlink()
    elif trouble == "is damaged":
        path.write_text(path.read_text()[:-30])
    with pytest.warns(MlgoWarning, match=trouble):
        predictor = Predictor(path, tuning_level="none")
    choice = predictor.predict(NEAR)
    assert (choice.source, trouble in choice.reason) == ("default", True)
    with pytest.raises(mlgo.MlgoError, match=trouble):
        Predictor(path, strict=True)


def test_warnings_point_at_the_callers_line(one_leaf, ip, tmp_path):
    (tmp_path / "damaged.db").write_text("not a database")
    offline = Predictor(one_leaf(leaf=(4, 4, 4, 1, 0, 0, 1)), ip=ip, tuning_level="none")
    for trouble in (
        lambda: Predictor("missing.mlgo", tuning_level="none"),
        lambda: Predictor(tuning_level="none", tuning_file="damaged.db"),
        lambda: Predictor(tuning_level="none", tuning_file="missing.db"),
        lambda: Predictor.from_backend_options({"Unknown": 1}),
        lambda: offline.warm_up([Problem(4, 4, 1 << 20)]),  # too long for a row of an image
    ):
        with pytest.warns(MlgoWarning) as warned:
            trouble()
        assert [warning.filename for warning in warned] == [__file__]
    offline.close()


def test_a_stale_card_is_named_and_set_aside(trained):
    path = trained()
    path.write_text(path.read_text().replace("[4, 4, 4]", "[2, 4, 4]"))
    with pytest.warns(MlgoWarning, match="stale"):
        choice = Predictor(path, strict=True).predict(FAR)
    assert (str(choice.config), choice.source) == ("native[2 4 4]", "tree")


def test_a_damaged_card_is_named_and_set_aside(trained, tmp_path):
    path = trained()
    (card,) = set(tmp_path.glob("trained*")) - {path}
    card.write_text(card.read_text()[:-30])
    with pytest.warns(MlgoWarning, match=f"card is set aside.*{card.name}"):
        choice = Predictor(path, strict=True).predict(FAR)
    assert (str(choice.config), choice.source, choice.miss) == ("native[4 4 4]", "tree", "")


def test_another_driver_is_named(trained):
    with pytest.warns(MlgoWarning, match="driver 'r0p0'"):
        assert Predictor(trained(driver="r0p0"), strict=True).predict(NEAR).source == "tree"


def test_answering_from_trees_imports_only_the_standard_library(trained, ip):
    script = f"""if True:
        import sys
        before = set(sys.modules)
        import mlgo
        predictor = mlgo.Predictor({str(trained())!r}, ip={ip!r}, tuning_level="none")
        print([predictor.predict(mlgo.Problem(64, 64, 64, dtype=t)).source for t in ("f32", "f16")])
        packages = {{name.partition(".")[0] for name in sys.modules.keys() - before}}
        print(packages - sys.stdlib_module_names, "sqlite3" in packages)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "['tree', 'default']\n{'mlgo'} False\n", done.stderr


@pytest.mark.parametrize(
    "keywords", [{"tuning_level": "fast"}, {"budget": 0}, {"budget": "30s"}, {"num_threads": -2}]
)
def test_a_bad_option_is_named(keywords):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        Predictor(**keywords)


def test_an_empty_problem_has_no_answer():
    with pytest.raises(ValueError, match="n is 0"):
        Predictor(tuning_level="none").predict(Problem(4, 0, 4))


def test_backend_options(one_leaf):
    options = {"TuningLevel": 0, "TuningFile": "", "MLGOTuningFilePath": str(one_leaf())}
    assert Predictor.from_backend_options({"GpuFsa": options}).predict(NEAR).source == "tree"
    for bad in ({"TuningLevel": 4}, {"TuningLevel": "1"}, {"KernelProfilingEnabled": 1}, {"Tuning": 1}):
        with pytest.warns(MlgoWarning, match=next(iter(bad))):
            assert Predictor.from_backend_options(bad).predict(NEAR).source == "default"


def test_the_command_gives_the_leaf_as_written(mlgo_cli, one_leaf, tmp_path):
    path = one_leaf(leaf=(8, 4, 4, 0, 1, 1, 0), ip="g710")
    (tmp_path / "shapes.csv").write_text("M;N;K\n1;2;3\n")
    row = {"m": 1, "n": 2, "k": 3, "b": 1, "dtype": "f16", "source": "tree"}
    for shape in ((1, 2, 3), ("--shapes", "shapes.csv")):
        found = json.loads(mlgo_cli("predict", path, *shape, "--dtype", "FP16", "--json").stdout)
        assert found == [row | {"candidate": "reshaped-only-rhs[8 4 4 0 1 1 0]"}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("one.mlgo 1 0 1", "N is 0"),
        ("one.mlgo 1 1 2.5", "K is 2.5"),
        ("one.mlgo -3 1 1", "M is -3"),
        ("one.mlgo 1 1", "M N K"),
        ("one.mlgo 1 1 1 --ip g52", "trees for g710"),
        ("one.mlgo 1 1 1 --dtype f64", "has no f64 trees: name one of"),
        ("none.mlgo 1 1 1", "none.mlgo is missing"),
    ],
)
def test_the_command_names_bad_input(mlgo_cli, one_leaf, arguments, message):
    one_leaf(ip="g710")
    assert message in mlgo_cli("predict", *arguments.split(), fails=True).stderr
