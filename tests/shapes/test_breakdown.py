import json
from pathlib import Path

import pytest

from mlgo import MlgoError
from mlgo.workflows import tools
from tests.shapes.profiles import document, event

MULTIPLY = "gemm_mm_reshaped_only_rhs_t"


def profile(scale=1, more=()):
    def timers(*kernels):
        return [(f"{name} GWS[4,4,1]", [time * scale for time in times]) for name, *times in kernels]

    conv = timers(
        ("gemm_reshape_rhs_matrix_t", 700, 0, 0, 0),
        ("im2col3x3_nhwc", 99, 20, 20, 20),
        ("gemm_reshape_lhs_matrix_nt", 99, 10, 10, 10),
        (MULTIPLY, 9000, 90, 100, 500),
    )
    dense = timers(
        ("transpose", 300), ("gemmlowp_matrix_a_reduction", 9, 5, 5, 5), (MULTIPLY, 99, 40, 40, 40)
    )
    layers = [
        event("CopyMemGeneric", 1, [5000] * 4),
        event("conv_ClConvolution2dWorkload", 2, [3] * 4, conv),
        event("ClFullyConnectedWorkload", 3, [3] * 4, dense),
        event("ClBatchMatMulWorkload", 4, [3] * 4, timers(("mat_mul_native_nt_nt", 99, 25, 25, 25))),
    ]
    return document(events=[*layers, *more])


@pytest.fixture
def compare(tmp_path, mlgo_cli):
    def run(text, *flags):
        (tmp_path / "profile").write_text(text)
        printed = mlgo_cli("compare", "profile", *flags)
        return json.loads(printed.stdout) if flags else printed

    return run


def test_one_profile_by_layer_and_by_kernel(compare):
    found = compare(profile(), "--json")
    assert [(layer["name"], layer["time_us"], layer["tunable_us"]) for layer in found["layers"]] == [
        ("conv", 130, 110),
        ("ClFullyConnected 3", 45, 40),
        ("ClBatchMatMul 4", 25, 0),
    ]
    assert [tuple(kernel.values()) for kernel in found["kernels"]] == [
        ("gemm_mm_reshaped_only_rhs_t", 2, 140, True),
        ("mat_mul_native_nt_nt", 1, 25, False),
        ("im2col3x3_nhwc", 1, 20, False),
        ("gemm_reshape_lhs_matrix_nt", 1, 10, True),
        ("gemmlowp_matrix_a_reduction", 1, 5, False),
    ]
    assert (found["total_us"], found["tunable_share"]) == (200, 0.75)
    printed = compare(profile())
    assert "can touch 75.0 % of the time: the GEMM kernels of 2 layers" in printed.stdout
    assert "would gain 1.60x" in printed.stdout
    assert "1 of 4 workloads have no kernel time, and are left out: CopyMemGeneric" in printed.stderr


def test_a_layer_that_fell_back_on_the_cpu_counts(tmp_path):
    text = profile(more=[event("RefGatherWorkload", 5, [999, 400, 400, 400])])
    (path := tmp_path / "profile").write_text(text)
    found = tools.compare(str(path))
    assert (found.total_us, found.tunable_us) == (600, 150)


def test_without_the_times_of_kernels_no_share_is_claimed(compare):
    found = compare(profile(scale=0), "--json")
    assert (found["clock"], found["tunable_share"]) == ("wall clock", None)
    assert "KernelProfilingEnabled" in compare(profile(scale=0)).stdout


def test_a_recorded_cpu_profile_has_nothing_to_tune(compare):
    printed = compare((Path(__file__).parents[1] / "data/armnn/no_details.txt").read_text())
    assert "conv3x3" in printed.stdout
    assert "0 % of the time: no layer ran on GpuAcc" in printed.stdout
    assert "Next" not in printed.stderr


def test_a_profile_of_zeros_is_refused(tmp_path):
    (path := tmp_path / "profile").write_text(document(events=[event("ClAdditionWorkload", 1, [0, 0])]))
    with pytest.raises(MlgoError, match=r"every time in .* is zero"):
        tools.compare(str(path))
