from pathlib import Path

import pytest

from mlgo import MlgoError
from tests.shapes.workloads import workload_of


def lengths(given):
    """The sizes that `--dim seq=...` gives: the rows of one dense layer, which is left out at a size of 0."""
    workload = workload_of(["bert-base"], dims=[f"seq={given}"])
    empty = [0 for layer in workload.left_out if layer.name == "layer0.up"]
    return empty + [problem.m for problem, usage in workload.problems.items() if "layer0.up" in usage.names]


@pytest.mark.parametrize(("low", "high"), [(1, 512), (0, 2048), (100, 200), (30, 47), (1, 2**31 - 1)])
def test_a_range_has_its_ends_every_small_size_and_both_round_and_uneven_ones(low, high):
    sizes = lengths(f"{low}..{high}")
    assert (min(sizes), max(sizes)) == (low, high)
    assert {size for size in (*range(9), 32, 128, 512) if low <= size <= high} <= set(sizes)
    assert any(size % 4 for size in sizes if 8 < size < high)
    assert 12 <= len(sizes) <= 60


def test_a_short_range_is_whole_and_joins_a_list():
    assert lengths("100, 20 .. 23,21") == [100, 20, 21, 22, 23]
    assert workload_of(["bert-base"], dims=["seq=21,21"]) == workload_of(["bert-base"], dims=["seq=21"])


@pytest.mark.parametrize("sizes", ["1..", "..5", "1...5", "1..2..3", "1-5", "9..1", "1..99999999999"])
def test_a_range_that_is_not_one_is_refused(sizes):
    with pytest.raises(MlgoError, match=r"--dim seq=.*1\.\.512"):
        lengths(sizes)


def test_the_sizes_taken_and_an_unused_sample_are_said():
    workload = workload_of(["bert-base"], dims=["seq=2..4"], input=Path("sample.npz"))
    assert {problem.m for problem in workload.problems if problem.n == 3072} == {2, 3, 4}
    assert "seq takes 3 sizes, and each counts once: 2, 3, 4." in workload.assumed
    assert "--input is unused for bert-base: only an ONNX network is run on a sample." in workload.assumed
