import pickle
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from mlgo import Problem
from mlgo.gemm.config import Candidate, clamp, config_obstacle, from_label
from mlgo.gemm.ip import acl_ip, device_ip


@pytest.mark.parametrize("size", [-3, 2.5, "4", 2**32])
def test_a_dimension_is_a_whole_number(size):
    with pytest.raises(ValueError, match=r"^k is"):
        Problem(1, 1, size)


def test_numpy_integers_become_plain_ones():
    assert Problem(np.int32(70_000), np.int32(70_000), 1).flops == 9_800_000_000


@pytest.mark.parametrize(
    ("value", "field", "changed"),
    [
        (Problem(1, 2, 3, b=4, dtype="f16"), "k", Problem(1, 2, 8, b=4, dtype="f16")),
        (
            from_label("reshaped-only-rhs[4 4 4 2 1 0 1]"),
            "k0",
            from_label("reshaped-only-rhs[4 4 8 2 1 0 1]"),
        ),
    ],
)
def test_problems_and_configs_are_frozen_values(value, field, changed):
    with pytest.raises(AttributeError):
        setattr(value, field, 8)
    assert replace(value, **{field: 8}) == changed != value
    assert pickle.loads(pickle.dumps(value)) in {value}


def test_problems_sort_by_m_n_k_b_and_then_type():
    problems = [Problem(1, 1, 1, dtype="f16"), Problem(1, 1, 1), Problem(1, 1, 1, b=10, dtype="f16")]
    problems += [Problem(1, 1, 2), Problem(1, 2, 1), Problem(2, 1, 1), Problem(10, 1, 1)]
    assert all(first < second for first, second in pairwise(problems))


@pytest.mark.parametrize("label", ["native[4 4]", "avx512_16x12", "reshaped[1 2 3]", "native[4 4 -4]"])
def test_other_labels_are_opaque(label):
    assert from_label(label) is None


@pytest.mark.parametrize(
    ("label", "shape", "clamped"),
    [
        ("reshaped-only-rhs[4 4 4 0 1 0 1]", (49, 64, 32), "reshaped-only-rhs[4 4 4 16 1 0 1]"),
        ("reshaped-only-rhs[4 8 4 64 0 0 0]", (1, 256, 128), "reshaped-only-rhs[1 8 4 32 0 0 0]"),
        ("reshaped[4 4 4 16 2 1 1 1 0]", (3, 3, 30), "reshaped[4 4 4 1 1 1 1 1 0]"),
        ("native[8 4 4]", (5, 1, 1), "native[5 4 4]"),
    ],
)
def test_clamping(label, shape, clamped):
    assert str(clamp(from_label(label), Problem(*shape))) == clamped


@pytest.mark.parametrize(
    ("label", "dtype", "reason"),
    [
        ("native[0 4 4]", "f32", "m0 is 0"),
        ("native[4 32 4]", "f32", "n0 is 32"),
        ("reshaped[6 4 4 1 1 0 0 0 0]", "f32", "m0 is 6"),
        ("reshaped-only-rhs[4 1 4 1 0 1 0]", "f16", "n0 is 1"),
        ("reshaped-only-rhs[4 4 2 1 0 1 1]", "f32", "k0 must be 4, 8 or 16"),
        ("reshaped-only-rhs[4 4 4 1 0 1 1]", "qasymm8", "image"),
    ],
)
def test_a_flaw_is_named(label, dtype, reason):
    assert reason in config_obstacle(from_label(label), dtype)


@pytest.mark.parametrize(
    ("name", "acl", "ours"),
    [
        ("Mali-G610 MC6 r0p0", "g610", "g610"),
        ("Mali-G720-Immortalis MC12", "g720", "g720"),
        ("Mali-G78AE r0p1", "g78ae", "g78ae"),
        ("Mali-G76MP4", "g76", "g76"),
        ("Mali-T860", "midgard", "midgard"),
        ("Mali-LODX r0p0", None, "mali-lodx-r0p0"),
        ("Mali-G925", None, "mali-g925"),
        ("13th Gen Intel(R) Core(TM) i7", None, "device-13th-gen-intel-core-i7"),
    ],
)
def test_ip_names(name, acl, ours):
    assert (acl_ip(name), device_ip(name)) == (acl, ours)


@pytest.mark.parametrize(
    ("label", "kind", "parameters"),
    [
        ("m64_n32_stages3", "m_n_stages", {"m": 64, "n": 32, "stages": 3}),
        ("BLOCK_M=64, num_warps: 4", "BLOCK_M=, num_warps: ", {"BLOCK_M": 64, "num_warps": 4}),
        ("8x4x2", "xx", {"#0": 8, "x": 4, "#2": 2}),
        ("generic", "generic", {}),
    ],
)
def test_an_opaque_label_names_its_parameters(label, kind, parameters):
    candidate = Candidate(label)
    assert (candidate, candidate.config, candidate.kind, candidate.parameters) == (
        label,
        None,
        kind,
        parameters,
    )


def test_a_field_is_one_parameter_wherever_it_stands_in_a_label():
    only_rhs, both = map(Candidate, ("reshaped-only-rhs[4 8 2 16 1 0 0]", "reshaped[4 8 2 3 16 0 1 0 0]"))
    assert only_rhs.parameters | {"v0": 3} == both.parameters
    assert (both.parameters["h0"], both.kind) == (16, "reshaped")
