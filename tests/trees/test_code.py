"""Exported code is run, or compiled and run, and must give the model's own answers."""

import ast
import random
import runpy
from dataclasses import replace
from importlib import import_module
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlgo.errors import MlgoError
from mlgo.gemm.features import FEATURES, features, float32
from mlgo.gemm.keys import MAX_DIMENSION
from mlgo.gemm.problem import Problem
from mlgo.outputs import output_at
from mlgo.store.records import Rule
from mlgo.store.setup import Setup
from mlgo.trees.entry import Entry, Guard
from mlgo.trees.formula import Cost
from mlgo.trees.labels import label_of
from mlgo.trees.scores import summarise
from mlgo.trees.tree import Branch, Leaf
from tests.trees.compilers import COMPILERS, c_output

LABELS = tuple("abcdefgh")
TIMES = {Problem(1, 1, 1): {"a": 1.0, "b": 1.25}}
ENTRY = Entry(
    ip="gpu",
    dtype="f32",
    reader="mlgo",
    setup=Setup("mlgo", "1", "", "Example GPU", "", "gpu"),
    ranges=dict.fromkeys("mnkb", (1, 9)),
    scores=summarise(TIMES, unseen=dict.fromkeys(TIMES, "b"), measured={}, baselines={}),
    tree=Leaf(("c", "b")),
    candidates=LABELS,
    pins={},
    forest=None,
    problems=(),
)
HOSTILE = ["*/ x /*", "a??/", 'q"\\', "nul\0" + "1", "\n#error\rx", "é\u202e😀", "coding: rot13", "{m}", "%s"]


def size(rng):
    edge = 2 ** rng.choice((24, 25, 31)) + rng.randint(-3, 3)
    return rng.choice((rng.randint(1, 12), rng.randint(1, 5000), edge, rng.randint(1, MAX_DIMENSION)))


def made_up(rng, dtype="f32"):
    """An entry, and problems. Each threshold is some problem's very value, or the float32 below it."""
    problems = [Problem(size(rng), size(rng), size(rng), b=size(rng), dtype=dtype) for _ in range(60)]
    problems += [replace(p, **{name: max(getattr(p, name) - 1, 1)}) for p in problems[:15] for name in "mnkb"]

    def cost():
        scales = 1e9, 1e3, 1e-4, 1, 1e5, 1e5  # so that each term decides some choices
        return Cost(rng.randint(1, 40), rng.randint(1, 40), tuple(rng.random() * x for x in scales))

    formula = {label: cost() for label in rng.sample(LABELS, rng.choice((0, 3, 8)))}

    def tree(reaching, depth=0):
        if len(reaching) < 3 or depth == 7:
            by_formula = formula and rng.random() < 0.7
            return Leaf(tuple(formula if by_formula else rng.sample(LABELS, rng.randint(1, 3))))
        feature = rng.choice(FEATURES)
        value = np.float32(rng.choice(reaching)[feature])
        threshold = float(rng.choice((value, np.nextafter(value, np.float32(0)))))
        holds = [values[feature] <= threshold for values in reaching]
        yes, no = ([x for x, held in zip(reaching, holds, strict=True) if held == side] for side in (1, 0))
        return Branch(feature, "<=", threshold, tree(yes, depth + 1), tree(no, depth + 1))

    guards = {
        "a": Guard("n % 2 == 0"),
        "b": Guard(f"k % 3 == 0 and m >= 7 and n <= {2**24 + 1}"),
        "c": Guard(f"m * n <= {2**40} and m * n * k * b <= {9 * 10**15}"),
        "d": Guard(erratic=True),
    }
    pins = {problem: rng.choice(LABELS) for problem in problems[: rng.choice((0, 1, 20))]}
    grown = tree(list(map(features, problems)))
    return replace(ENTRY, dtype=dtype, tree=grown, guards=guards, pins=pins, formula=formula), problems


def python_pick(folder, entries, name="pick"):
    output_at(folder / "pick.py", name).write(entries)
    return runpy.run_path(folder / "pick.py")[name]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers())
def test_python_gives_the_models_answers(tmp_path_factory, seed):
    entry, problems = made_up(random.Random(seed))
    pick = python_pick(tmp_path_factory.mktemp("code"), [entry])
    assert [pick(*problem.shape) for problem in problems] == list(map(entry.choose, problems))


@pytest.mark.parametrize("language", COMPILERS)
def test_c_gives_the_models_answers(tmp_path, language):
    made = [made_up(random.Random(seed), f"t{seed}") for seed in range(8)]
    output_at(tmp_path / "pick.h").write([entry for entry, _ in made])
    functions = ", ".join(f"pick_t{seed}" for seed in range(8))
    body = f"""int (*picks[])(long long, long long, long long, long long) = {{{functions}}};
        long long t, m, n, k, b;
        while (scanf("%lld %lld %lld %lld %lld", &t, &m, &n, &k, &b) == 5) {{
            puts(pick_labels[picks[t](m, n, k, b)]);
        }}"""
    asked = " ".join(str(x) for t, (_, some) in enumerate(made) for p in some for x in (t, *p.shape))
    wanted = [entry.choose(problem) for entry, problems in made for problem in problems]
    assert c_output(tmp_path, language, body, asked).decode().split() == wanted


def test_python_and_c_agree_on_sizes_of_zero(tmp_path):
    made = [made_up(random.Random(seed), f"t{seed}") for seed in range(8)]
    entries = [entry for entry, _ in made]
    pick = python_pick(tmp_path, entries)
    output_at(tmp_path / "pick.h").write(entries)
    asked = [
        (entry.dtype, [size * kept for size, kept in zip(problem.shape, mask, strict=True)])
        for entry, problems in made
        for problem in problems[:3]
        for mask in product((0, 1), repeat=4)
    ]
    body = "".join(f"puts(pick_labels[pick_{dtype}({str(shape)[1:-1]})]);" for dtype, shape in asked)
    assert c_output(tmp_path, "C99", body).decode().split() == [pick(*shape, dtype) for dtype, shape in asked]


@pytest.mark.parametrize("language", COMPILERS)
def test_c_has_each_dicts_fields_at_its_place_and_nothing_that_cannot_be_chosen(tmp_path, language):
    listed = [{"block m": number, "tile": (2, 0.5), "int": "plain"} for number in range(10_000)]
    listed[7], listed[8765] = "library", {"block m": 2**40, "int": '*/"', "on": True}
    labels = list(map(label_of, listed))
    tree = Branch("m", "<=", 8.0, Leaf((labels[123],)), Leaf((labels[8765],)))
    pins = {Problem(1, 1, 1): labels[7]}
    entry = replace(ENTRY, tree=tree, pins=pins, candidates=tuple(labels), rules=tuple(map(Rule, labels)))
    for file in "pick.h", "pick.py":
        output_at(tmp_path / file).write([entry])
        assert (tmp_path / file).stat().st_size < 4000
    body = """for (int m = 1; m < 99; m *= 4) {
        const struct pick_config *c = &pick_configs[pick(m, 1, 1, 1)];
        printf("%d %lld %d %g %s %d|", pick(m, 1, 1, 1), c->block_m, c->tile_0, c->tile_1, c->int_, c->on);
    } puts(pick_labels[7]);"""
    wanted = "7 0 0 0  0|123 123 2 0.5 plain 0|" + f'8765 {2**40} 0 0 */" 1|' * 2 + "library\n"
    assert c_output(tmp_path, language, body).decode() == wanted


@pytest.mark.parametrize("by_formula", [False, True])
def test_torch_compile_makes_a_graph_for_each_leaf_and_not_each_shape(tmp_path, monkeypatch, by_formula):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    formula = {"a": Cost(4, 4, (9, 1, 2, 0, 1, 1)), "b": Cost(8, 3, (0, 1, 1, 0, 1, 1))} if by_formula else {}
    tree = Branch("r_mn", "<=", 125.5, Leaf(("c",)), Leaf(tuple(formula) or ("b",)))
    pins = {Problem(m, 32, 40): "h" for m in range(3000, 3020)} | {Problem(3005, 24, 40): "d"}
    output_at(tmp_path / f"pick_{by_formula}.py").write(
        [replace(ENTRY, tree=tree, pins=pins, formula=formula)]
    )
    monkeypatch.syspath_prepend(tmp_path)
    pick = import_module(f"pick_{by_formula}").pick
    graphs = []

    @torch.compile(
        backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True, dynamic=True
    )
    def scaled(a, b):
        return (a @ b) * ord(pick(a.shape[0], b.shape[1], a.shape[1]))

    torch.compiler.reset()
    found = [int(scaled(torch.ones(m, 40), torch.ones(40, 24))[0, 0]) // 40 for m in range(3000, 3030)]
    assert "".join(map(chr, found)) == "c" * 5 + "d" + "c" * 7 + "b" * 17
    assert len(graphs) == 3


def test_python_rounds_a_tie_to_even_as_float32_does(tmp_path):
    rounded = python_pick(tmp_path, [ENTRY]).__globals__["_f32"]
    rng = random.Random(0)
    odd = [2**24 + 1, 2**24 + 3, 2**25 - 1, *(rng.randrange(2**24 + 1, 2**25, 2) for _ in range(5000))]
    ties = [tie * 2.0 ** rng.randint(-80, 70) for tie in odd]
    assert list(map(rounded, ties)) == list(map(float32, ties))


@pytest.mark.parametrize("language", COMPILERS)
def test_any_text_stays_text_in_c(tmp_path, language):
    setup = Setup("custom", "", "", "\n".join(HOSTILE) + "\\", "??/")
    entries = [
        replace(
            ENTRY, dtype=dtype, setup=setup, warnings=tuple(HOSTILE), tree=Leaf((label,)), candidates=(label,)
        )
        for dtype, label in zip(
            ["f16-nt", "f16_nt", "f16.nt", "labels", "8x", "a", "b", "c", "d"],
            map(label_of, HOSTILE),
            strict=True,
        )
    ]
    output_at(tmp_path / "pick.h").write(entries)
    suffixes = "f16_nt_2", "f16_nt", "f16_nt_3", "labels_2", "8x", "a", "b", "c", "d"
    texts = [text.encode() for text in HOSTILE]
    calls = zip(suffixes, map(len, texts), strict=True)
    body = "".join(f"fwrite(pick_labels[pick_{s}(1, 1, 1, 1)], 1, {size} + 1, stdout);" for s, size in calls)
    assert c_output(tmp_path, language, body) == b"".join(text + b"\0" for text in texts)


def test_python_returns_each_candidate_as_it_was_listed_and_imports_nothing(tmp_path):
    listed = [*HOSTILE, {"block_m": 64, "tile": (1, 2.5), "on": True}, "{'block_m': 64}", None, [1]]
    labels = tuple(map(label_of, listed))
    pins = {Problem(m, 1, 1, dtype="f16-nt"): label for m, label in enumerate(labels, 1)}
    setup = Setup("custom", "", "", "\n".join(HOSTILE), "")
    entry = replace(ENTRY, dtype="f16-nt", setup=setup, tree=Leaf(labels[:1]), candidates=labels, pins=pins)
    choose = python_pick(tmp_path, [entry, replace(ENTRY, dtype="f16_nt")], "choose")
    assert [choose(*problem.shape, "f16-nt") for problem in pins] == listed
    assert choose(1, 1, 1, dtype="f16_nt") == "c"
    with pytest.raises(ValueError, match=r"no tree for 'f32'.*'f16-nt', 'f16_nt'"):
        choose(1, 1, 1)
    module = ast.parse((tmp_path / "pick.py").read_text())
    assert not any(isinstance(node, ast.Import | ast.ImportFrom) for node in ast.walk(module))


def test_valid_gets_the_pin_then_the_ranking_then_the_fallback(tmp_path):
    pick, taken = python_pick(tmp_path, [replace(ENTRY, pins={Problem(2, 2, 2): "g"})]), []
    for _ in range(4):
        taken.append(pick(2, 2, 2, valid=lambda candidate: candidate not in taken))
    assert "".join(taken) == "gcba"
    with pytest.raises(ValueError, match="every candidate was turned down for 2,2,2,1 f32"):
        pick(2, 2, 2, valid=lambda _: False)


def test_a_deep_tree_stays_within_pythons_nesting(tmp_path):
    tree = Leaf(("a",))
    for m in range(1, 900):
        tree = Branch("m", "<=", float(m), tree, Leaf((LABELS[m % 8],)))
    assert python_pick(tmp_path, [replace(ENTRY, tree=tree)])(12, 1, 1) == LABELS[11 % 8]


@pytest.mark.parametrize("file", ["pick.py", "PICK.H"])
def test_code_names_its_device_and_scores_and_replaces_only_its_like(tmp_path, file):
    path = tmp_path / file
    output_at(path).write([replace(ENTRY, setup=None, ip="")])
    output_at(path).write([ENTRY])
    assert "Example GPU" in path.read_text()
    assert "unseen problems: 80.0 %" in path.read_text()
    assert list(tmp_path.iterdir()) == [path]
    for own in "candidates = ['a']\n", "int x;\n" + path.read_text():
        path.write_text(own)
        with pytest.raises(MlgoError, match="not exported code"):
            output_at(path).write([ENTRY])
        assert path.read_text() == own


def test_code_is_for_one_device_which_ip_can_choose(tmp_path):
    entries = [ENTRY, replace(ENTRY, ip="other", tree=Leaf(("h",)))]
    with pytest.raises(MlgoError, match="choose one of gpu, other with --ip"):
        output_at(tmp_path / "pick.py").write(entries)
    output_at(tmp_path / "pick.py").write(entries, "other")
    assert runpy.run_path(tmp_path / "pick.py")["pick"](1, 1, 1) == "h"


@pytest.mark.parametrize(
    ("file", "name", "message"),
    [
        ("pick.py", "a-b", "cannot name a function"),
        ("pick.py", "", "cannot name a function"),
        ("pick.py", "_f32", "cannot name a function"),
        ("pick.py", "lambda", "reserves it"),
        ("pick.h", "linux", "reserves it"),
        ("pick.py", "max", "reserves it"),
        ("pick.h", "template", "reserves it"),
        ("pick.mlgo", "pick", "is not code"),
    ],
)
def test_a_bad_name_is_refused(tmp_path, file, name, message):
    with pytest.raises(MlgoError, match=message):
        output_at(tmp_path / file, name).write([ENTRY])
    assert not list(tmp_path.iterdir())
