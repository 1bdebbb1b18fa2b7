from dataclasses import replace

import pytest

from mlgo import MlgoError, Problem
from mlgo.acl import rules
from mlgo.learn.train import train
from mlgo.outputs import output_at
from mlgo.store.records import Table
from mlgo.store.setup import ACL_BENCHMARKS, OUR_KERNELS, Setup
from mlgo.trees.model import write_model

VECTORS = (2, 3, 4, 8, 16)
ACLS = Setup(ACL_BENCHMARKS, "v52.3.0", "acl", "Mali-G710", "", "g710")
OURS = Setup(OUR_KERNELS, "1", "derived", "Mali-G710", "", "g710")


@pytest.mark.parametrize("images", [True, False])
@pytest.mark.parametrize("dtype", ["f32", "f16", "qasymm8"])
def test_levels_nest_and_hold_only_what_acl_runs(dtype, images):
    rapid, normal, exhaustive = (
        rules.candidates(dtype, level, images=images) for level in ("rapid", "normal", "exhaustive")
    )
    assert rapid == normal[: len(rapid)] != normal == exhaustive[: len(normal)] != exhaustive
    assert len(set(map(str, exhaustive))) == len(exhaustive)
    other = "native" if dtype == "qasymm8" else "reshaped"
    assert {c.strategy for c in rapid} == {c.strategy for c in exhaustive} == {"reshaped-only-rhs", other}
    assert any(c.export_cl_image for c in exhaustive) == (images and dtype != "qasymm8")
    for c in exhaustive:
        assert (1 <= c.m0 <= 8, c.n0 in VECTORS, c.k0 in VECTORS) == (True,) * 3
        assert not c.export_cl_image or (c.k0 if c.transpose_rhs else c.n0) in (4, 8, 16)
        if c.strategy == "reshaped":
            assert c.m0 in (range(2, 9) if c.transpose_rhs else (2, 3, 4, 8))
        elif c.strategy != "native" and dtype == "qasymm8":
            assert c.transpose_rhs


def timings(setup, dtype="f32", baseline=None):
    """A table with one winner. `baseline` is a slower candidate, which runs with no file."""
    times = {"reshaped-only-rhs[4 4 4 2 1 1 0]": 1.0} | ({baseline: 2.0} if baseline else {})
    problems = (Problem(size, size, size, dtype=dtype) for size in (32, 64))
    return Table(dict.fromkeys(problems, times), defaults={dtype: baseline} if baseline else {}, setup=setup)


@pytest.mark.parametrize(
    ("ip", "dtype", "baseline", "words"),
    [
        ("g710", "f32", None, None),
        ("g715", "qasymm8", None, None),
        ("g715", "f32", "acl-default", None),
        ("g715", "f32", None, "MMUL"),
        ("G710", "f32", None, "did you mean g710"),
    ],
)
def test_warns_only_where_the_file_may_not_help(tmp_path, ip, dtype, baseline, words):
    (entry,) = output_at(tmp_path / "f.mlgo").write(train(timings(replace(ACLS, ip=ip), dtype, baseline)))
    assert [words in line for line in entry.warnings] == ([True] if words else [])


def test_trees_timed_on_our_kernels_on_a_mali_are_for_matmul_and_not_for_acl(tmp_path, mlgo_cli):
    write_model(tmp_path / "model.json", train(timings(OURS)))
    done = mlgo_cli("export")
    assert "mlgo.Predictor('heuristics.mlgo')" in done.stdout
    assert "MLGOTuningFilePath" not in done.stdout + done.stderr
    assert "do not give them to ACL" in done.stderr
    assert "`mlgo tune NETWORK --acl DIR`" in done.stderr
    with pytest.raises(MlgoError, match="`mlgo tune NETWORK --acl DIR`"):
        train(timings(OURS), reader="acl")


def test_trees_for_another_gpu_say_nothing_of_acl(tmp_path):
    (entry,) = output_at(tmp_path / "f.mlgo").write(train(timings(replace(OURS, ip="nvidia-h200"))))
    assert entry.warnings == ()
