"""No picker gives a candidate that `valid` turns down. The oracle is the bench file's own `valid`."""

import random
import runpy
import warnings
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest

import mlgo
from mlgo import Problem
from mlgo.trees.model import read_model
from tests.trees.compilers import c_output

WORDS = "nn", "nt", "tn", "never seen"
ROUND = [
    Problem.of(m=m, n=n, k=k, fused=fused, layout=layout)
    for (m, n, k), fused, layout in product(
        [(64, 64, 64), (256, 64, 512), (64, 1024, 64), (48, 96, 192), (1024, 256, 128)],
        (False, True),
        WORDS[:3],
    )
]


def number(rng, depth):
    if not depth or rng.random() < 0.3:
        return rng.choice(("p.m", "p.n", "p.k"))
    a, b, c = number(rng, depth - 1), number(rng, depth - 1), rng.choice((2, 3, 8, 16, 48))
    return rng.choice(
        (
            *(f"({a} {operator} {b})" for operator in "+-*&|^"),
            *(f"({a} {operator} {c})" for operator in ("//", "%", "*", ">>", "-")),
            *(f"{function}({a}, {b})" for function in ("min", "max")),
            f"({a} % ({b} + 1))",
            f"({a} // {b})",
            f"abs({a} - {b})",
            f"math.ceil({a} / {c})",
            f"(-{a} // {c})",
            f"({a}) ** 2",
        )
    )


def condition(rng, depth):
    if depth and rng.random() < 0.7:
        a, b, c = (condition(rng, depth - 1) for _ in range(3))
        return rng.choice((f"({a} and {b})", f"({a} or {b})", f"(not {a})", f"({a} if {b} else {c})"))
    a, b = number(rng, 2), number(rng, 1)
    return rng.choice(
        (
            *[f"{a} % {rng.choice((2, 4, 16))} == 0"] * 3,
            f"{a} {rng.choice(('<', '<=', '>', '>=', '!='))} {rng.choice((b, 64, 5000, 2**31, 2**70))}",
            f"{a} / 3.5 < {b}",
            f"16 <= {a} < 4096",
            f"{a} in (48, 64, 256)",
            "p.k in {64, 128}",
            "p.fused is True",
            "p.layout != 'nt'",
            "p.layout.startswith('n')",
            f"int({a}) % 8 == 0",
            f"str({a}).endswith('4')",
        )
    )


def write_bench(conditions):
    """Each candidate is far faster than those before it, so the trees want the last that is valid."""
    Path("kernels.py").write_text(
        f"""import math
keys, device, candidates = ["m", "n", "k", "fused", "layout"], "example", list(range({len(conditions)}))
RULES = [{", ".join(f"lambda p: {condition}" for condition in conditions)}]

def valid(problem, candidate):
    try:
        return RULES[candidate](problem)
    except ZeroDivisionError:
        return False

def measure(problem, candidate):
    return 1e9 / 8**candidate
"""
    )
    return runpy.run_path("kernels.py")["valid"]


def tune(**flags):
    """The warnings of one run."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mlgo.tune(ROUND, bench="kernels.py", level="exhaustive", output="pick.py", **flags).export("pick.h")
    return " ".join(str(warning.message) for warning in caught)


def picks(folder, shapes):
    """What both pickers give, with -1 for nothing."""
    pick = runpy.run_path("pick.py")["pick"]

    def in_python(shape):
        try:
            return pick(*shape)
        except ValueError:
            return -1

    body = f"""const char *words[] = {{{", ".join(f'"{word}"' for word in WORDS)}}};
        long long m, n, k;
        int fused, word;
        while (scanf("%lld %lld %lld %d %d", &m, &n, &k, &fused, &word) == 5) {{
            printf("%d ", pick(m, n, k, fused, words[word]));
        }}"""
    asked = " ".join(f"{m} {n} {k} {fused:d} {WORDS.index(word)}" for m, n, k, fused, word in shapes)
    found = list(map(int, c_output(folder, "C99", body, asked).split()))
    assert found == list(map(in_python, shapes))
    return found


def named(shape):
    return SimpleNamespace(**dict(zip(ROUND[0].keys.names, shape, strict=True)))


@pytest.mark.parametrize("seed", range(12))
def test_random_rules_give_no_forbidden_pick_in_either_language(tmp_path, seed):
    rng = random.Random(seed)
    default = "True" if seed % 2 else f"p.m % 8 == 0 or {condition(rng, 1)}"
    valid = write_bench([default, *(condition(rng, 3) for _ in range(6))])
    tune()

    def size():
        huge = rng.choice((0, 2**32 - 1, 2**31, rng.randrange(2**32)))
        return rng.choice((rng.randint(1, 1200), 16 * rng.randint(1, 64), 2 ** rng.randint(4, 10), huge))

    shapes = [(size(), size(), size(), rng.random() < 0.5, rng.choice(WORDS)) for _ in range(4000)]
    chosen = picks(tmp_path, shapes)
    assert [
        (shape, c) for shape, c in zip(shapes, chosen, strict=True) if c >= 0 and not valid(named(shape), c)
    ] == []
    assert max(chosen) > 0
    assert all(c >= 0 for shape, c in zip(shapes, chosen, strict=True) if shape[0] % 8 == 0)
    best = [max(c for c in range(7) if valid(problem, c)) for problem in ROUND]
    assert picks(tmp_path, [problem.shape for problem in ROUND]) == best


@pytest.mark.parametrize(
    ("rule", "exported"),
    [
        ("p.n % 16 == 0", "n % 16 == 0"),
        ("not p.n % 1 and isinstance(p.m, int)", "True"),
        (
            "(p.m % 4 == 0 or p.fused) and p.k <= 4096",
            "(fused or m % 4 == 0) and k <= 4096",
        ),
        ("(p.m % 4 == 0 or p.n < 9) and p.m * p.k <= 2**31", "(m % 4 == 0 or n < 9) and m * k <= 2147483648"),
        ("p.layout in ('nn', 'tn') and p.dtype == 'f32'", "layout == 'nn' or layout == 'tn'"),
    ],
)
def test_a_plain_rule_is_exported_as_it_reads(rule, exported):
    write_bench(["True", rule])
    assert tune() == ""
    assert read_model("model.json")[0].rules[1].condition == exported


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        ("int(p.n) % 16 == 0", "kernels.py, line 3: it needs the value of a number"),
        ("p.n.bit_count() < 3", "AttributeError"),
        ("type(p.n) is not int or p.n % 16 == 0", "answers otherwise for real values"),
        ("p.n % 16 == 0 if type(p.n) is int else __import__('os').abort()", "ended the process"),
    ],
)
def test_what_cannot_be_exported_is_chosen_only_where_it_was_measured(tmp_path, rule, reason):
    write_bench(["True", rule])
    said = tune()
    assert "only for measured shapes" in said
    assert reason in said
    assert reason in Path("pick.py").read_text()
    assert picks(tmp_path, [problem.shape for problem in ROUND]) == [1] * len(ROUND)
    assert 1 not in picks(tmp_path, [(64, n, 64, False, "nn") for n in range(65, 1000)])


def test_an_edit_of_valid_or_of_the_order_reaches_a_picker_that_nothing_beat(tmp_path):
    shapes = [(64, n, 64, False, "nn") for n in (64, 72, 80)]
    write_bench(["True", "p.n % 8 == 0"])
    tune()
    assert picks(tmp_path, shapes) == [1, 1, 1]
    write_bench(["True", "p.n % 16 == 0"])
    tune()
    assert picks(tmp_path, shapes) == [1, 0, 1]
    write_bench(["True", "p.n % 16 == 0 and p.n != 64"])
    tune()
    assert picks(tmp_path, shapes) == [0, 0, 1]
    Path("kernels.py").write_text(
        Path("kernels.py")
        .read_text()
        .replace("list(range(2))", "[0, 0.5, 1]")
        .replace("[candidate]", "[int(candidate)]")
    )
    tune()
    assert c_output(tmp_path, "C99", 'printf("%d", pick(64, 80, 64, 0, "nn"));') == b"2"
