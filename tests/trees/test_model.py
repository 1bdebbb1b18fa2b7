"""Scores, and the model and card formats."""

import hashlib
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

from mlgo import FormatError, MlgoError, Problem, Strategy
from mlgo.outputs import output_at
from mlgo.store.setup import Setup
from mlgo.trees.card import read_card
from mlgo.trees.entry import Entry, Guard
from mlgo.trees.forest import Forest
from mlgo.trees.load import load_trees
from mlgo.trees.model import read_model, write_model
from mlgo.trees.scores import best_single, score, summarise
from mlgo.trees.tree import Branch, Leaf, outline
from tests.shapes.workloads import workload_of

THIN, WIDE = "native[1 4 4]", "native[4 4 4]"
SMALL, LARGE = Problem(4, 10, 100), Problem(400, 20, 100)
TIMES = {SMALL: {THIN: 1.0, WIDE: 2.0}, LARGE: {THIN: 8.0, WIDE: 1.0}}
ENTRY = Entry(
    ip="g710",
    dtype="f32",
    reader="mlgo",
    setup=Setup("mlgo", "1", "derived", "Mali-G710", "r1", "g710"),
    ranges={"m": (4, 400), "n": (10, 20), "k": (100, 100), "b": (1, 1)},
    scores=summarise(
        TIMES, unseen={SMALL: WIDE}, measured={SMALL: THIN, LARGE: WIDE}, baselines=dict.fromkeys(TIMES, THIN)
    ),
    tree=Leaf((WIDE, THIN)),
    candidates=(WIDE, THIN),
    pins={SMALL: THIN},
    forest=Forest(
        Leaf(Strategy.NATIVE), {Strategy.NATIVE: Branch("m", "==", 4.0, Leaf((1, 4, 4)), Leaf((4, 4, 4)))}
    ),
    problems=(SMALL, LARGE),
)


def test_a_failed_choice_counts_as_the_slowest_and_an_unmeasured_one_is_set_apart():
    rows = [{"a": 1, "b": 2}, {"a": 1, "b": math.inf, "c": 8}, {"a": 1, "c": 32}, {"b": math.inf}]
    times = {Problem(m, 1, 1): row for m, row in enumerate(rows, 1)}
    result = score(times, dict.fromkeys(times, "b"), baselines=dict.fromkeys(times, "a"))
    assert (result.mean, result.worst, result.gain, result.floor) == (1 / 4, 1 / 8, 1 / 4, 1 / 8)
    assert result.p5 == pytest.approx(1 / 8 + 0.05 * (1 / 2 - 1 / 8))
    assert (result.problems, result.failed, result.unmeasured) == (2, 1, 1)
    assert [(w.problem.m, w.best) for w in result.worst_problems] == [(2, "a"), (1, "a")]


def test_the_best_single_is_not_one_that_was_hardly_measured():
    times = {Problem(m, 1, 1): {"steady": 1.1, "slow": 2} for m in range(1, 6)}
    times[Problem(1, 1, 1)]["lucky"] = 1
    assert best_single(times) == "steady"


def test_a_model_reads_back_as_it_was_written(tmp_path):
    opaque = replace(
        ENTRY,
        setup=None,
        dtype="f16-nt",
        forest=None,
        pins={},
        problems=(),
        tree=Branch("r_mn", "<=", 0.25, Leaf(('é "x"', "[")), Leaf(("[",))),
        guards={'é "x"': Guard("n % 16 == 0 and m >= 2 and m * k <= 4096", erratic=True)},
        candidates=("[", 'é "x"'),
    )
    write_model(tmp_path / "m", [ENTRY, opaque])
    assert read_model(tmp_path / "m") == [ENTRY, opaque]
    assert load_trees(tmp_path / "m").is_model


def test_a_tree_reads_as_if_and_else():
    tree = Branch(
        "m",
        "<=",
        8.0,
        Branch("k", "<=", 1.5, Leaf("a"), Leaf("b")),
        Branch("n", "==", 3.0, Leaf("c"), Leaf("d")),
    )
    lines = list(map(str, outline(tree)))
    assert lines == ["if m <= 8:", "  if k <= 1.5: a", "  else: b", "elif n == 3: c", "else: d"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tree": [["m", "<=", 1], "a"]}, "do not join up"),
        ({"tree": []}, "do not join up"),
        ({"tree": [["area", "<=", 1], "a", "b"]}, "cannot ask about 'area'"),
        ({"tree": [["m", "<=", math.nan], "a", "b"]}, r"tree\[0\]\[2\] should be a number"),
        ({"tree": [None]}, r"tree\[0\] should be a list"),
        ({"problems": [[1, 2, 3]]}, "for each of m,n,k,b"),
        ({"problems": [[1, 2, -3, 1]]}, "k is -3"),
        ({"dtype": "f 64"}, "unknown dtype"),
        ({"next_best": []}, "a list for each leaf"),
        ({"candidates": [WIDE]}, "is not one of the candidates"),
        ({"tree": [["m", "==", 1], WIDE, WIDE], "next_best": [[], []]}, "asks only <="),
        ({"guards": {WIDE: {"condition": "x > 1", "erratic": False}}}, "not an expression of m,n,k,b"),
        ({"rules": [{"candidate": WIDE, "condition": "m.real", "gap": ""}]}, "not an expression"),
        ({"rules": [{"candidate": WIDE, "condition": "exit(1)", "gap": ""}]}, "not an expression"),
        ({"rules": [{"candidate": WIDE, "condition": "m ** m", "gap": ""}]}, "not an expression"),
        ({"pins": [[1, 2, 3, 4]]}, "end with its candidate"),
        ({"keys": {"names": ["m);"], "kinds": ["flag"]}}, "not an identifier"),
        ({"reader": "me"}, "acl or mlgo"),
        ({"ip": 7}, "ip should be text"),
        ({"ranges": {}}, "m, n, k, b"),
        ({"scores": {}}, "has no 'unseen'"),
        ({"forest": {"strategy": ["native"], "configs": {"reshaped": [THIN]}}}, "not a reshaped config"),
    ],
)
def test_damage_to_a_model_is_named(tmp_path, change, message):
    write_model(path := tmp_path / "model.json", [ENTRY])
    content = json.loads(path.read_text())
    content["entries"][0] |= change
    path.write_text(json.dumps(content))
    with pytest.raises(FormatError, match=f"model.json is damaged.*{message}"):
        read_model(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b"\x80\x04", "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
        (b'{"format": "mlgo-card", "version": 1}', "its format is 'mlgo-card'"),
        (b'{"format": "mlgo-model", "version": 5}', "version 5.*upgrade"),
        (b'{"format": "mlgo-model", "version": 1, "entries": []}', "no entries"),
    ],
)
def test_other_files_are_not_taken_for_a_model(tmp_path, content, message):
    (tmp_path / "m").write_bytes(content)
    with pytest.raises(FormatError, match=message):
        read_model(tmp_path / "m")


def test_the_card_holds_the_hash_and_covers_what_is_near(tmp_path):
    path = tmp_path / "h.mlgo"
    assert read_card(path) is None
    output_at(path).write([ENTRY])
    card = read_card(path)
    assert card.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert not card.describes(path.read_bytes() + b"\n")
    assert not load_trees(path).is_model
    facts = card.facts("g710", "f32")
    assert (facts.setup, facts.scores, card.facts("g710", "f16")) == (ENTRY.setup, ENTRY.scores, None)
    assert [facts.covers(Problem(m, 10, 100)) for m in (1, 3, 800, 801)] == [False, True, True, False]
    assert not facts.covers(Problem(40, 5, 200, b=2))  # inside the range of each size, and near no problem
    assert not facts.covers(replace(SMALL, dtype="f16"))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([replace(ENTRY, pins={})], r"for 4,10,100,1 f32 the model chooses native\[4 4 4\]"),
        ([replace(ENTRY, ip="")], "--ip"),
        ([replace(ENTRY, ip="5th Gen")], "cannot be an ip"),
        ([ENTRY, ENTRY], "two models have f32 trees for g710"),
        (
            [replace(ENTRY, forest=None, tree=Leaf(("cublas",)), candidates=("cublas",))],
            "chooses 'cublas'.*pick.py",
        ),
        ([replace(ENTRY, dtype="bf16")], "only the data types f32, f16, qasymm8, not bf16.*pick.h"),
        ([replace(ENTRY, ip=f"g{i}") for i in range(51)], "at most 100"),
    ],
)
def test_a_refused_export_writes_nothing(tmp_path, entries, message):
    with pytest.raises(MlgoError, match=message):
        output_at(tmp_path / "h.mlgo").write(entries)
    assert not list(tmp_path.iterdir())


def test_a_missing_model_names_that_of_another_file(tmp_path):
    (tmp_path / "pick.h.model.json").touch()
    with pytest.raises(MlgoError, match=r"no model .*: name one, as in --model .*pick\.h\.model\.json"):
        read_model(tmp_path / "model.json")


def test_a_remembered_layer_comes_back_whole_and_can_hold_no_command(tmp_path):
    (entry,) = read_model(Path(__file__).parents[1] / "data" / "released" / "1" / "model.json")
    networks = tuple(workload_of(["mobilenet-v2"], reader="acl").by_type())
    write_model(path := tmp_path / "model.json", [replace(entry, networks=networks)])
    assert read_model(path)[0].networks == networks
    path.write_text(path.read_text().replace('"clip"', '"clip\\nreboot"'))
    with pytest.raises(FormatError, match=r"layers\[0\]: its dtype, activation and layout"):
        read_model(path)
