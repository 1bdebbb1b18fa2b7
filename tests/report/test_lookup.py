"""The box that gives the choice for a typed shape, against the trees' own answers."""

import json
import random
import runpy
from dataclasses import replace
from pathlib import Path

import pytest

from mlgo.gemm.features import FEATURES, features
from mlgo.gemm.problem import Problem
from mlgo.learn.train import train
from mlgo.outputs import output_at
from mlgo.store.records import Rule
from mlgo.tables.timings import read_table
from mlgo.trees.entry import Guard, ranges_of
from mlgo.trees.formula import Cost
from mlgo.trees.tree import Branch, Leaf
from tests.report.made import DEFAULT, FAST, A, entry, report

LABELS = tuple("abcdef")
TYPE_IN = """
%s.map(shape => {
  const form = document.querySelector("form.lookup");
  form.querySelectorAll("input").forEach((input, place) => {
    input[input.type == "checkbox" ? "checked" : "value"] = shape[place];
  });
  form.dispatchEvent(new Event("input"));
  return form.querySelector("output code").textContent || null;
})"""


def shown(browser, folder, model, problems):
    times = {problem: dict.fromkeys(model.candidates[:2], 1.0) for problem in model.problems[:3]}
    report(folder, times, [model], race=False, heuristics="pick.py")
    browser.open(folder / "report.html")
    return browser.ask(TYPE_IN % json.dumps([problem.shape for problem in problems]))


def gemms(draw, number):
    def size():
        return draw.choice(
            [int(2 ** draw.uniform(0, 13)), 8 * draw.randint(1, 64), draw.randint(1, 2**32 - 1)]
        )

    return [Problem(size(), size(), size(), b=draw.choice([1, 1, 3, 12])) for _ in range(number)]


def random_tree(draw, problems, names, leaves, depth=6):
    """Each threshold is some problem's very value, so that a rounding of another kind would show."""
    if not depth or len(problems) < 2:
        return Leaf(draw.choice(leaves))
    name = draw.choice(names)
    threshold = features(draw.choice(problems))[name]
    sides = ([p for p in problems if (features(p)[name] <= threshold) == side] for side in (True, False))
    return Branch(name, "<=", threshold, *(random_tree(draw, x, names, leaves, depth - 1) for x in sides))


def model_of(problems, **fields):
    times = {problem: dict.fromkeys(LABELS, 1.0) for problem in problems}
    return entry(times, "a", keys=problems[0].keys, ranges=ranges_of(problems), **fields)


def test_trained_trees_answer_as_the_mlgo_file_and_the_picker_do(browser, tmp_path):
    table, _ = read_table([Path(__file__).parents[2] / "datasets" / "acl_h200_f32.csv.gz"])
    (model,) = train(replace(table, times=dict(list(table.times.items())[::3])), reader="mlgo")
    assert len(model.pins) > 5
    output_at(tmp_path / "pick.py").write([model])
    pick, problems = (
        runpy.run_path(tmp_path / "pick.py")["pick"],
        [*table.times, *gemms(random.Random(0), 1000)],
    )
    answers = shown(browser, tmp_path, model, problems)
    assert answers == [model.forest.choose(p) for p in problems] == [pick(*p.shape) for p in problems]


@pytest.mark.parametrize("seed", range(3))
def test_guards_pins_formulas_and_thresholds(browser, tmp_path, seed):
    draw = random.Random(seed)
    problems = gemms(draw, 2000)
    formula = {
        c: Cost(draw.randint(1, 16), draw.randint(1, 32), [draw.random() for _ in "123456"]) for c in "bcd"
    }
    model = model_of(
        problems,
        tree=random_tree(draw, problems, FEATURES, [("f", "b"), ("e",), ("c", "f", "d"), tuple(formula)], 8),
        formula=formula,
        rules=(
            Rule("a", "m > 200 or k % 2 == 0"),
            Rule("b", "n % 8 == 0 and not k < 16"),
            Rule("c", "(m - 700) // 3 % 5 == 1 or -n > -50"),
            Rule("d", "n & n - 1 == 0 or (m | 1) ^ 3 >= 4000000000 or abs(m - n) / max(k, 9) <= 1.5"),
            Rule("e", "m % (b - 1) == 0"),
            Rule("f"),
        ),
        guards={"f": Guard("m * n <= 100000"), "c": Guard("k + b >= 30")},
        pins={problem: draw.choice(LABELS) for problem in problems[::20]},
        pins_only=("f",),
    )
    expected = [model.choose(problem) for problem in problems]
    assert set(expected) == {*LABELS, None}
    assert shown(browser, tmp_path, model, problems) == expected


def test_flags_words_and_negative_numbers(browser, tmp_path):
    draw, words = random.Random(0), ["nt", "it's </form>", "12", "new"]
    problems = [
        Problem.of(pad=draw.randint(-99, 99), seq=draw.randint(0, 9), causal=draw.random() < 0.5, id=word)
        for word in words * 300
    ]
    known = [problem for problem in problems if problem.id != "new"]
    names = ["pad", "pad * seq", "pad / max(seq, 1)", "bool(causal)", "id == 'nt'", "id == '12'"]
    model = model_of(
        known,
        tree=random_tree(draw, known, names, [("b", "c"), ("c", "d"), ("d",), ("e",)]),
        guards={"b": Guard("causal and id != 'nt'"), "c": Guard("pad % 7 == 3 or causal + seq == 1")},
        pins=dict.fromkeys(known[::25], "f"),
    )
    expected = [model.choose(problem) for problem in problems]
    assert set(expected) == set(LABELS)
    assert shown(browser, tmp_path, model, problems) == expected


def test_typing_gives_the_choice_or_what_is_wrong(browser, tmp_path):
    times = {A: {DEFAULT: 100, FAST: 50}}
    report(tmp_path, times, [entry(times, DEFAULT, pins={A: FAST})])
    browser.open(tmp_path / "report.html")
    said = [browser.ask("document.querySelector('.lookup output').innerText")]
    for text in "12", "0", "1.5":
        browser.ask("document.querySelector('.lookup input').select()")
        browser.call("Input.insertText", text=text)
        said.append(browser.ask("document.querySelector('.lookup output').innerText").strip())
    assert said[:2] == [f"{FAST}\nA pin: this shape was measured.", f"{DEFAULT}\nBy the tree."]
    assert [text[:3] for text in said[2:]] == ["m: ", "m: "]
