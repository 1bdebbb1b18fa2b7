import json
import lzma
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlgo
from mlgo.gemm.features import FEATURES
from mlgo.trees.dotmlgo import parse, render
from mlgo.trees.forest import Forest
from mlgo.trees.tree import COMPARISONS, Branch, Leaf, answer

SAMPLES = Path(__file__).parents[1] / "data" / "dotmlgo"
VERDICTS = json.loads((SAMPLES / "answers.json").read_text())


def load(name, folder):
    content = (SAMPLES / name).read_bytes()
    (folder / "file.mlgo").write_bytes(lzma.decompress(content) if name.endswith(".xz") else content)
    return mlgo.Heuristics.load(folder / "file.mlgo")


@pytest.mark.parametrize("name", [name for name in VERDICTS if VERDICTS[name]["accepted"]])
def test_answers_are_acls(name, tmp_path):
    trees = load(name, tmp_path)
    for query in VERDICTS[name]["queries"]:
        problem = mlgo.Problem(**{key: query[key] for key in ("m", "n", "k", "b", "dtype")})
        assert trees.strategy(query["ip"], problem) == query["gemm-type"]
        for strategy in ("native", "reshaped-only-rhs", "reshaped"):
            leaf = query[f"gemm-config-{strategy}"]
            assert trees.leaf(query["ip"], problem, strategy) == (leaf and tuple(leaf))


@pytest.mark.parametrize("name", [name for name in VERDICTS if not VERDICTS[name]["accepted"]])
def test_rejects_what_acl_rejects(name, tmp_path):
    with pytest.raises(mlgo.FormatError, match=r"file\.mlgo: line \d+, column \d+: "):
        load(name, tmp_path)


def test_an_error_points_at_the_token():
    text = render({("g710", "f32"): Forest(Branch("m", "<", 4.0, Leaf("native"), Leaf("reshaped")))})
    with pytest.raises(mlgo.FormatError, match=re.escape("line 9, column 23: expected a threshold")):
        parse(text.replace("4.0", "4").encode(), "x")


thresholds = st.integers(0, 0x7F7FFFFF).map(lambda bits: struct.unpack("f", struct.pack("I", bits))[0])
trees = st.recursive(
    st.builds(Leaf, st.tuples(*[st.integers(0, 99)] * 3)),
    lambda sides: st.builds(
        Branch, st.sampled_from(FEATURES), st.sampled_from(list(COMPARISONS)), thresholds, sides, sides
    ),
    max_leaves=12,
)


@given(trees)
def test_a_written_tree_reads_back_the_same(tree):
    forests = {("g710", "f16"): Forest(Leaf(mlgo.Strategy.NATIVE), {mlgo.Strategy.NATIVE: tree})}
    assert parse(render(forests).encode(), "x") == forests


@pytest.mark.parametrize("ip", ["5th Gen", "g710, 8", "a\nb", "g[1]", ""])
def test_an_ip_cannot_break_out_of_its_word(ip):
    with pytest.raises(mlgo.MlgoError, match="cannot be an ip"):
        render({(ip, "f32"): Forest(Leaf(mlgo.Strategy.NATIVE))})


@pytest.mark.parametrize("threshold", [0, 2**-38, 1e-9, 1e-4, 2e-4, 0.5, 1, 49, 1024, 2**24, 3e38])
def test_each_comparison_is_that_of_float32_to_the_last_bit(threshold):
    threshold, epsilon = np.float32(threshold), np.float32(0.0001)
    values = [np.float32("inf"), np.float32("nan")]
    for edge in threshold - epsilon, threshold, threshold + epsilon:
        values += np.nextafter(edge, np.float32("-inf")), edge, np.nextafter(edge, np.float32("inf"))
    for x in values:
        expected = {"<": x < threshold, "<=": x <= threshold, ">=": x >= threshold, ">": x > threshold}
        for op, holds in (expected | {"==": abs(x - threshold) < epsilon}).items():
            assert (
                answer(Branch("m", op, float(threshold), Leaf(True), Leaf(False)), {"m": float(x)}) == holds
            )
