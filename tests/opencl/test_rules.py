"""The launch rule, the candidate space and the work-group lists: pure functions of a device's facts."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlgo import Problem
from mlgo.gemm.config import config_obstacle, from_label
from mlgo.gemm.problem import DTYPES
from mlgo.opencl.device import Device
from mlgo.opencl.families import parse_launch
from mlgo.opencl.families.matrix import matrix_config
from mlgo.opencl.families.warp_group import warp_group_config
from mlgo.opencl.plan import Unrunnable, make_plan, variant_of
from mlgo.opencl.space import candidates, group_sizes, rivals

DESKTOP = Device("Big", "discrete GPU", "1", 132, 1024, 49152, True, 1 << 36, 1 << 34, (32768, 32768))
MATRIX = replace(DESKTOP, matrix="PTX")
HOPPER = replace(MATRIX, warp_groups=True)
MOBILE = replace(DESKTOP, kind="integrated GPU", compute_units=4, max_group=256, real_local=False)
CPU = replace(MOBILE, kind="CPU")
TILE = from_label("reshaped-only-rhs[4 4 4 16 1 0 0]")


def test_a_thin_layer_splits_k_and_a_large_one_is_staged():
    thin, large = (
        make_plan(DESKTOP, p, TILE).launch for p in (Problem(49, 32, 1152), Problem(4096, 4096, 4096))
    )
    assert (thin.family, large.family) == ("split", "staged")
    assert thin.group[2] >= 16
    assert large.group[2] == 1


@given(st.tuples(*[st.integers(1, 5000)] * 3), st.sampled_from(DTYPES), st.data())
def test_a_derived_launch_fits_its_device(shape, dtype, data):
    for device in (DESKTOP, MATRIX, MOBILE, CPU, replace(DESKTOP, max_group=32, local_bytes=16384)):
        config = data.draw(st.sampled_from(candidates(device, dtype, "exhaustive", images=False)))
        plan = make_plan(device, Problem(*shape, dtype=dtype), config)
        assert math.prod(plan.launch.group) <= device.max_group
        assert plan.launch.family != "staged" or device.real_local
        items, side = (32, 8) if plan.launch.family == "matrix" else (1, 1)
        assert plan.grid[0] // items * side * plan.config.n0 >= shape[1]
        assert plan.grid[1] * side * plan.config.m0 >= shape[0]


def test_on_matrix_units_a_thin_layer_splits_k_and_a_large_one_does_not():
    thin = make_plan(MATRIX, Problem(1, 256, 2048, dtype="f16"), matrix_config("f16", 1, 2)).launch
    large = make_plan(MATRIX, Problem(4096, 4096, 4096, dtype="f16"), matrix_config("f16", 8, 8)).launch
    assert (thin.family, thin.group[2]) == ("matrix", 16)
    assert (large.family, large.group[2]) == ("matrix", 1)


def test_the_other_families_take_what_matrix_units_cannot():
    config = matrix_config("f32", 4, 4)
    assert make_plan(MATRIX, Problem(64, 64, 16), config).launch.family == "matrix"
    assert make_plan(MATRIX, Problem(64, 64, 15), config).launch.family == "split"
    assert make_plan(DESKTOP, Problem(64, 64, 16), config).launch.family == "split"


@pytest.mark.parametrize("dtype", DTYPES)
def test_matrix_units_only_add_candidates(dtype):
    with_units, without = (set(candidates(d, dtype, "exhaustive", images=True)) for d in (MATRIX, DESKTOP))
    assert without < with_units
    assert all(
        make_plan(MATRIX, Problem(9, 9, 99, dtype=dtype), c).launch.family == "matrix"
        for c in with_units - without
    )


@pytest.mark.parametrize(("width", "tile"), [(4, (8, 8)), (8, (8, 8)), (16, (8, 16))])
def test_a_cpus_default_fills_its_vector_registers(width, tile):
    assert candidates(replace(CPU, vector_width=width), "f32", "rapid", images=False)[0].leaf[:2] == tile


def test_one_build_serves_every_shape_on_a_cpu():
    shapes = (2, 1, 1), (3, 9, 9), (64, 64, 64), (1001, 33, 77)
    assert len({variant_of(make_plan(CPU, Problem(*shape), TILE)) for shape in shapes}) == 1


@pytest.mark.parametrize("device", [DESKTOP, MATRIX, HOPPER, CPU])
@pytest.mark.parametrize("dtype", DTYPES)
def test_levels_nest(device, dtype):
    rapid, normal, exhaustive = (
        candidates(device, dtype, level, images=True) for level in ("rapid", "normal", "exhaustive")
    )
    assert set(rapid) < set(normal) < set(exhaustive)
    assert {config.strategy for config in exhaustive} == {"native", "reshaped-only-rhs", "reshaped"}
    assert not any(config_obstacle(config, dtype) for config in exhaustive)


@pytest.mark.parametrize(("limit", "reason"), [(None, "no images"), ((64, 64), "past the device's 64×64")])
def test_an_image_that_cannot_be_made_has_a_reason(limit, reason):
    with pytest.raises(Unrunnable, match=reason):
        make_plan(replace(DESKTOP, max_image=limit), Problem(8, 64, 64), replace(TILE, export_cl_image=True))


def test_acls_three_lists():
    assert len(group_sizes((64, 64, 4), "rapid")) == 11
    assert {x for x, _, _ in group_sizes((12, 1, 1), "normal")} == {2, 3, 4, 6, 8, 12}
    assert {x for x, _, _ in group_sizes((16, 1, 36), "normal")} == {1, 2, 3, 4, 5, 8, 15, 16}
    assert len(group_sizes((128, 3, 2), "exhaustive")) == 64 * 3 * 2 - 1


@pytest.mark.parametrize("device", [DESKTOP, MATRIX, HOPPER, MOBILE, CPU])
def test_every_launch_that_the_tuner_can_store_parses(device):
    for config in TILE, matrix_config("f32", 4, 4), warp_group_config("f32", 64, 32):
        plan = make_plan(device, Problem(200, 300, 400, b=2), config)
        launches = [plan.launch, *rivals(plan, "exhaustive")]
        assert [parse_launch(str(launch)) for launch in launches] == launches


@pytest.mark.parametrize("text", ["plain 0 0 0 0", "split 4 0 1 0"])
def test_a_launch_with_an_empty_work_group_is_refused(text):
    with pytest.raises(ValueError, match="empty work-group"):
        parse_launch(text)
