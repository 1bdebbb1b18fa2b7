import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlgo import Problem, Strategy
from mlgo.acl.rules import obeyed
from mlgo.gemm.config import from_label
from mlgo.gemm.features import features
from mlgo.trees.dotmlgo import read_forests, render
from mlgo.trees.forest import Forest
from mlgo.trees.tree import Branch, Leaf, answer, assemble, leaves, nodes
from mlgo.workflows import tools

ONLY_RHS = Strategy.RESHAPED_ONLY_RHS
FILE = """<header>
gemm-version, [1,2,1]
ip-type, gpu
</header>
<heuristics-table>
0, g76, 8, f32, best-performance, static, gemm-type, [m]
1, g76, 8, f32, best-performance, static, gemm-config-reshaped, [m]
</heuristics-table>
<heuristic, 0>
b, 0, var, m, <, num, 8.0, 1, 2
l, 1, gemm-type, native
l, 2, gemm-type, reshaped
</heuristic>
<heuristic, 1>
b, 0, var, n, >=, num, 64.0, 1, 2
l, 1, gemm-config-reshaped, [4,4,4,1,16,1,1,1,0]
l, 2, gemm-config-reshaped, [4,4,4,1,16,1,1,1,0]
</heuristic>
"""

# What ACL v52.3.0 did with each, as the only leaf of a file, seen by the kernels that it enqueued.
SEEN = {
    ("f32", "crash"): [
        *("reshaped[4 1 4 2 2 1 1 1 0]", "reshaped[4 1 4 2 2 1 1 0 1]", "reshaped[4 4 1 2 2 1 1 0 0]"),
        *("reshaped[0 4 4 2 2 1 1 1 0]", "reshaped-only-rhs[4 0 4 2 1 1 0]"),
    ],
    ("f32", "ignored"): [
        *("reshaped[4 4 1 2 2 1 1 1 0]", "reshaped[9 1 4 2 2 1 1 1 0]", "reshaped[5 4 4 2 2 1 1 0 0]"),
        *("reshaped-only-rhs[4 1 4 2 1 1 0]", "reshaped-only-rhs[9 4 4 2 1 1 0]"),
        *("reshaped-only-rhs[4 2 4 2 1 0 1]", "native[2 2 2]", "native[0 2 2]"),
    ],
    ("f32", "runs"): [
        *("reshaped[5 4 4 0 2 1 1 1 0]", "reshaped-only-rhs[4 2 4 64 1 1 1]"),
        "reshaped-only-rhs[7 3 3 0 0 0 0]",
    ],
    ("qasymm8", "crash"): [
        *("native[2 32 4]", "native[2 4 0]"),
        *("reshaped-only-rhs[4 4 16 2 1 0 0]", "reshaped-only-rhs[4 4 1 2 1 0 0]"),
    ],
    ("qasymm8", "ignored"): [
        *("native[2 24 4]", "native[9 32 4]", "reshaped-only-rhs[4 4 1 2 1 1 0]"),
        *("reshaped-only-rhs[4 4 16 2 1 0 1]", "reshaped[4 4 16 2 2 1 1 1 0]"),
    ],
    ("qasymm8", "runs"): ["native[3 1 1]", "reshaped-only-rhs[3 1 8 2 1 1 0]"],
}


def checked(folder, forest, ip="g710", dtype="f32"):
    (folder / "f.mlgo").write_text(render({(ip, dtype): forest}))
    return tools.check(folder / "f.mlgo")


@pytest.mark.parametrize(("dtype", "seen"), SEEN)
def test_verdicts_are_what_acl_did(tmp_path, dtype, seen):
    for config in map(from_label, SEEN[dtype, seen]):
        found = checked(tmp_path, Forest(None, {config.strategy: Leaf(config.leaf)}), dtype=dtype).findings
        assert next((f.effect for f in found if f.effect != "clamped"), "runs") == seen, config
        assert obeyed(config, dtype) == (seen == "runs")


def test_names_the_line_and_fails_only_on_a_crash_or_a_rejection(tmp_path, mlgo_cli):
    def check(text, **options):
        (tmp_path / "f.mlgo").write_text(text)
        return mlgo_cli("check", "f.mlgo", **options), json.loads(
            mlgo_cli("check", "f.mlgo", "--json", **options).stdout
        )

    done, report = check(FILE)
    assert [(f["line"], f["effect"]) for f in report["findings"]] == [(11, "ignored"), (17, "clamped")]
    assert report["findings"][1]["reason"] == "h0 shrinks where N < 64"
    verdict, clamps, ignored = done.stdout.splitlines()
    assert verdict == "ACL would load f.mlgo. Leaves: 3 obeyed; 1 ignored."
    assert (clamps.endswith("normal: 1 leaf."), "line 11: ignored" in ignored) == (True, True)
    done, report = check(FILE.replace("[4,4,4", "[4,1,4", 1), fails=True)
    assert report["loads"]
    assert "line 16: crash" in done.stdout
    done, report = check(FILE.replace("8.0", "8"), fails=True)
    assert not report["loads"]
    assert "line 10" in done.stderr


def test_an_ip_that_acl_never_looks_up_is_named_once_and_not_for_each_leaf(tmp_path, mlgo_cli):
    (tmp_path / "f.mlgo").write_text(FILE.replace("g76", "h200"))
    done = mlgo_cli("check", "f.mlgo")
    assert done.stdout == "ACL would load f.mlgo. Leaves: 4 ignored.\n"
    assert done.stderr.count("never looks up the ip 'h200'") == 1


branches = st.tuples(
    st.sampled_from("mn"),
    st.sampled_from(["<", "<=", "==", ">=", ">"]),
    st.integers(0, 12).map(lambda t: t / 2),
)
trees = st.recursive(
    st.just(Leaf((3, 2, 4, 2, 1, 1, 0))),
    lambda tree: st.builds(lambda c, *sides: Branch(*c, *sides), branches, tree, tree),
)


@given(written=trees)
def test_no_leaf_that_a_shape_reaches_or_clamps_goes_unreported(tmp_path, written):
    said = {f.line: f.reason for f in checked(tmp_path, Forest(None, {ONLY_RHS: written})).findings}
    tree = read_forests(tmp_path / "f.mlgo")["g710", "f32"].configs[ONLY_RHS]
    # A twin tree, whose leaves hold their lines, tells where each shape lands.
    lines = assemble(
        Leaf(node.line) if isinstance(node, Leaf) else (node.feature, node.op, node.threshold)
        for node in nodes(tree)
    )
    for leaf in leaves(tree):
        grid = ((m, n) for m in range(1, 9) for n in range(1, 9))
        shapes = [(m, n) for m, n in grid if answer(lines, features(Problem(m, n, 1))) == leaf.line]
        reason = said.get(leaf.line, "")
        assert not (shapes and "no shape" in reason)
        assert "m0" in reason or all(m >= 3 for m, _ in shapes)
        assert "h0" in reason or all(n >= 4 for _, n in shapes)


def test_leaves_that_acl_never_gets_to_cannot_crash(tmp_path):
    fatal, fine = Leaf((0, 4, 4, 1, 1, 1, 0)), Leaf((1, 4, 4, 1, 1, 1, 0))
    deep = fatal
    for _ in range(1002):
        deep = Branch("r_mn", "<", 1.0, deep, fine)
    for ip, tree, reason in (
        ("g76", Branch("k", "<", 4.0, Branch("k", ">", 3.0, fatal, fine), fine), "no shape can reach it"),
        ("g76", deep, "gives up after 1001"),
        ("G76", fatal, "never looks up"),
    ):
        found = checked(tmp_path, Forest(None, {ONLY_RHS: tree}), ip).findings
        assert found
        assert all(f.effect == "ignored" and reason in f.reason for f in found)


def test_warns_of_missing_trees_images_and_mmul(tmp_path):
    forest = Forest(Leaf(Strategy.RESHAPED), {ONLY_RHS: Leaf((4, 4, 4, 1, 1, 1, 1))})
    mmul, missing, images = checked(tmp_path, forest, "g715").warnings
    assert ("MMUL" in mmul, "no reshaped config tree" in missing, "as an image" in images) == (True,) * 3
    assert checked(tmp_path, Forest(Leaf(ONLY_RHS), {ONLY_RHS: Leaf((4, 4, 4, 1, 1, 1, 0))})).warnings == []
