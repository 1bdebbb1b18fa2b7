"""A bench file with keys of its own, from the shape CSV to `pick`."""

import json
import runpy
import warnings
from itertools import product
from pathlib import Path

import pytest

import mlgo
from mlgo import MlgoError, Problem
from mlgo.trees.model import read_model
from tests.trees.compilers import c_output

BENCH = """
keys = ["seq_q", "seq_k", "head_dim", "causal", "layout"]
device, candidates = "example", [{"block": 32}, {"block": 64, "split": True}, {"block": 128, "how": "t"}]

def valid(problem, candidate):
    return problem.head_dim == 64 and problem.seq_k % 8 == 0

def measure(problem, candidate):
    assert type(problem.causal) is bool and problem.layout in ("bhsd", "bshd")
    if problem.causal and problem.layout == "bshd":
        best = 128
    else:
        best = 64 if problem.seq_k > 2.85 * problem.seq_q else 32
    return problem.seq_q * (1 if candidate["block"] == best else 4)
"""
SEQUENCES = 16, 32, 64, 128, 256, 512, 1024
ROWS = list(product(SEQUENCES, SEQUENCES, [64], ("FALSE", "true"), ("bhsd", "bshd")))
HEADER = "Seq Q,seq_k,head_dim,causal,layout\n"


@pytest.fixture(autouse=True)
def files(write):
    write(BENCH)
    write(HEADER + "".join(",".join(map(str, row)) + "\n" for row in ROWS), "shapes.csv")


def tuned(source="shapes.csv", **flags):
    return mlgo.tune(source, bench="kernels.py", level="exhaustive", output="pick.py", **flags)


def test_keys_reach_every_command_and_both_pickers(mlgo_cli, tmp_path):
    (verdict,) = (tuning := tuned()).verdicts
    assert verdict["verdict"] == "faster"
    assert (
        list(verdict["problems"][0])[:5]
        == list(tuning.timings.columns[:5])
        == HEADER.lower().replace(" ", "_").strip().split(",")
    )
    for new in verdict["unseen"]["problems"]:  # `measure` would have raised on another word
        assert (new["head_dim"], new["seq_k"] % 8, new["gain"] >= 1) == (64, 0, True)
        assert {new["seq_q"], new["seq_k"]} - set(SEQUENCES)
    assert len(verdict["unseen"]["problems"]) == 8
    assert "seq_q / max(seq_k, 1) &lt;=" in Path("report.html").read_text()
    assert not read_model("model.json")[0].pins

    cases = {
        (40, 800, 64, False, "bshd"): 1,
        (100, 600, 64, True, "bhsd"): 1,
        (600, 800, 64, True, "bhsd"): 0,
        (40, 800, 64, True, "bshd"): 2,
        (40, 800, 64, False, 'new "word"'): 0,
        (40, 801, 64, True, "bshd"): -1,
    }
    pick, listed = runpy.run_path("pick.py")["pick"], runpy.run_path("kernels.py")["candidates"]
    for shape, place in list(cases.items())[:-1]:
        assert pick(*shape) == listed[place]
    with pytest.raises(ValueError, match="every candidate was turned down"):
        pick(*list(cases)[-1])

    mlgo_cli("export", "pick.h")
    calls = "".join(
        f'printf("%d ", pick({json.dumps(shape)[1:-1].replace("true", "1").replace("false", "0")}));'
        for shape in cases
    )
    fields = 'printf("%d %d %s", pick_configs[1].block, pick_configs[1].split, pick_configs[2].how);'
    assert c_output(tmp_path, "C99", calls + fields).decode().split() == [
        *map(str, cases.values()),
        "64",
        "1",
        "t",
    ]

    (answer,) = json.loads(
        mlgo_cli("predict", "model.json", "40", "800", "64", "yes", "bshd", "--json").stdout
    )
    assert (answer["causal"], answer["candidate"]) == (True, "py:{'block': 128, 'how': 't'}")
    assert (
        "causal is a flag in model.json"
        in mlgo_cli("predict", "model.json", *["4", "8", "64", "2", "x"], fails=True).stderr
    )
    assert "is faster" in mlgo_cli("verify", "pick.py", "--bench", "kernels.py").stdout

    mlgo_cli("dump", "-o", "times.csv")
    mlgo_cli("train", "times.csv", "--model", "table.json")
    (scored,) = json.loads(mlgo_cli("evaluate", "table.json", "times.csv", "--json").stdout)["entries"]
    assert scored["overall"]["mean"] == 1
    assert "differs on 0 of 196" in mlgo_cli("compare", "model.json", "table.json", "shapes.csv").stdout
    assert "asks only about m, n, k and b" in mlgo_cli("export", "x.mlgo", fails=True).stderr


@pytest.mark.parametrize(
    ("key", "values", "others"),
    [("n", [0, -3, 7, 2**32 - 1], []), ("long", ["a b", "=1+1", "é,"], ["new"]), ("rank", [False], [True])],
)
def test_one_key_of_any_kind_will_do(write, tmp_path, key, values, others):
    write(f"keys, candidates = [{key!r}], [5, 3]\nmeasure = lambda problem, candidate: candidate")
    tuning = tuned([Problem.of(**{key: value}) for value in values])
    assert sorted(set(tuning.timings[key])) == sorted(values)
    pick = runpy.run_path("pick.py")["pick"]
    assert [pick(value) for value in values + others] == [3] * len(values) + [5] * len(others)
    tuning.export("pick.h")
    first = json.dumps(values[0]).replace("false", "0")
    assert c_output(tmp_path, "C++", f'printf("%d", pick({first}));') == b"1"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"layout"]', '"layout", "heads"]', "shapes.csv has no column heads in line 1"),
        ('"layout"]', '"lay out"]', "kernels.py, line 1: the key 'lay out' is not an identifier"),
        ('"layout"]', '"class"]', "line 1: the key 'class' is not an identifier"),
        ('"layout"]', '"dtype"]', "line 1: the key 'dtype' has a name that a problem uses"),
        ('"layout"]', '"seqk"]', "'seq_k' and 'seqk' would be one column"),
        ("keys = [", "keys = 'seq' or [", "line 1: `keys` is 'seq', but must be a list"),
        (
            "16,32,64,true,bhsd",
            "16,32,64,2,bhsd",
            "line 8: causal is 2, a whole number, but in line 2 it is a flag",
        ),
        ("16,32,64,true,bhsd", "16,auto,64,true,bhsd", "line 8: seq_k is 'auto', a word, but in line 2"),
        (
            "16,32,64,true,bhsd",
            "16,32,6.5,true,bhsd",
            "line 8: head_dim is '6.5', but must be a whole number",
        ),
        ("16,32,64,true,bhsd", "16,32,64,true,", "line 8: layout is empty"),
    ],
)
def test_a_bad_key_gets_its_name_and_line(old, new, message):
    for file in map(Path, ("kernels.py", "shapes.csv")):
        file.write_text(
            file.read_text().replace(
                f"\n{old}" if old[0] == "1" else old, f"\n{new}" if old[0] == "1" else new
            )
        )
    with pytest.raises(MlgoError, match=message):
        tuned()


def test_rows_that_only_another_column_tells_apart_get_a_remark(write, mlgo_cli):
    write("m,n,k,threads,note\n8,8,8,1,x\n8,8,8,4,x\n8,8,9,4,y\n", "shapes.csv")
    remarks = mlgo_cli("shapes", "shapes.csv").stderr
    assert "rows that differ in threads were merged" in remarks
    assert 'keys = ["m", "n", "k", "b", "threads"]' in remarks


def test_what_has_other_keys_is_refused_and_nothing_is_lost(write):
    with pytest.raises(MlgoError, match="resnet50 gives only m, n, k and b"):
        tuned("resnet50")
    write(HEADER + "16,16,64,true,bhsd\n", "shapes.csv")
    tuned()
    before = Path("pick.py").read_bytes()
    write(HEADER + "16,16,64,1,bhsd\n", "shapes.csv")
    with pytest.raises(MlgoError, match="causal is a whole number in some problems, and a flag in others"):
        tuned()
    write(BENCH.replace(', "layout"]', "]"))
    with pytest.raises(MlgoError, match="its keys are seq_q,seq_k,head_dim,causal,layout, and not"):
        tuned()
    assert Path("pick.py").read_bytes() == before


@pytest.mark.parametrize(("scale", "is_warned"), [(1, False), (1e-3, True), (1e-9, True)])
def test_an_impossible_time_gets_a_warning_and_the_same_picker(write, scale, is_warned):
    write(f"candidates = [16, 64]\nmeasure = lambda problem, size: {scale} * (4 + problem.m * 0.1 / size)")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tuned([Problem(256, 512, 512), Problem(1024, 512, 512)])
    assert any("seconds or milliseconds" in str(warning.message) for warning in caught) == is_warned
    assert runpy.run_path("pick.py")["pick"](256, 512, 512) == 64


def test_a_forked_child_exits_and_verbose_shows_what_is_printed(write, mlgo_cli):
    write("""
        import os, sys
        print("loading \\x1b[2J")
        candidates = [3]

        def measure(problem, candidate):
            if not (child := os.fork()):
                sys.exit(candidate)
            os.system("echo from a program")
            return 10 * os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        """)
    write("m,n,k\n8,8,8\n", "shapes.csv")
    assert "loading" not in mlgo_cli("collect", "shapes.csv", "--bench", "kernels.py").stderr
    assert mlgo_cli("dump").stdout.endswith(",30.0,ok\n")
    printed = mlgo_cli("collect", "shapes.csv", "--bench", "kernels.py", "--verbose").stderr
    assert "loading \\x1b[2J\n" in printed
    assert "from a program" in printed
