import json
from pathlib import Path

import pytest

from mlgo import MlgoError
from mlgo.workflows import tools
from tests.shapes.profiles import document, entry, event

DATA = Path(__file__).parents[1] / "data/armnn"
OLD = "gemm_mm_reshaped_only_rhs_t GWS[16,1024,1]"
NEW = "gemm_mm_reshaped_lhs_nt_rhs_t GWS[8,1024,1] LWS[4,4,1]"


def profile(conv=(OLD, 100), dense=(OLD, 50), runs=4, scale=1, entries=()):
    def layer(key, guid, kernel, time):
        kernels = [
            ("gemm_reshape_rhs_matrix_t GWS[16,16,1]", [700 * scale] + [0] * (runs - 1)),
            (kernel, [9000 * scale] + [time * scale] * (runs - 1)),
            ("activation_layer GWS[4,4,1]", [10 * scale] * runs),
        ]
        return event(key, guid, [3] * runs, kernels)

    copy = event("CopyMemGeneric", 3, [5000] * runs)
    return document(
        entries,
        [layer("conv_ClConvolution2dWorkload", 1, *conv), layer("ClFullyConnectedWorkload", 2, *dense), copy],
    )


@pytest.fixture
def compare(tmp_path):
    def run(before, after):
        (tmp_path / "before").write_text(before)
        (tmp_path / "after").write_text(after)
        return tools.compare(str(tmp_path / "before"), str(tmp_path / "after"))

    return run


def test_kernel_timers_count_and_the_first_inference_does_not(compare, mlgo_cli):
    result = compare(profile(), profile(conv=(NEW, 40), dense=(NEW, 80)))
    rows = [(c.name, c.before_us, c.after_us, c.outcome, c.kernels_changed) for c in result.layers]
    assert rows == [("conv", 110, 50, "faster", True), ("ClFullyConnected 2", 60, 90, "slower", True)]
    assert (result.total.before_us, result.total.after_us, result.caveats) == (170, 140, [])
    printed = mlgo_cli("compare", "before", "after").stdout
    assert "The network is faster: it takes 17.6% less time" in printed
    assert "The file made 1 layer slower: 'ClFullyConnected 2' (+50%)" in printed


def test_a_gain_with_the_same_kernels_is_not_credited_to_the_file(compare, mlgo_cli):
    compare(profile(), profile(conv=(f"{OLD} LWS[2,2,1]", 60)))
    report = json.loads(mlgo_cli("compare", "before", "after", "--json").stdout)
    assert [layer["kernels_changed"] for layer in report["layers"]] == [False, False]
    assert "had no effect" in report["verdict"][1]


def test_another_work_size_is_another_config(compare):
    result = compare(profile(), profile(conv=(OLD.replace("16,", "8,"), 102)))
    assert [(c.kernels_changed, c.outcome) for c in result.layers] == [(True, "same"), (False, "same")]


def test_the_delegate_prints_after_every_inference(compare):
    log = "Info: run\n".join(profile(runs=runs) for runs in range(1, 5))
    assert compare(log, profile()).total.speedup == 1


def test_times_of_zero_fall_back_on_the_wall_clock_for_both(compare):
    result = compare(profile(scale=0), profile())
    assert (result.clock, result.total.speedup) == ("wall clock", 1)
    assert "before has no kernel times" in result.caveats[0]


def test_one_inference_is_all_there_is(compare):
    result = compare(profile(runs=1), profile(runs=1))
    assert result.layers[0].before_us == 9710
    assert "one inference" in result.caveats[0]


def test_recorded_profiles(compare):
    before = (DATA / "details.json").read_text()
    result = compare(before, (DATA / "no_details.txt").read_text())
    inference = next(v for k, v in json.loads(before)["ArmNN"].items() if k.startswith("inference"))
    raw = inference["Execute_#23"]["conv3x3_RefConvolution2dWorkload_Execute_#35"]["Wall clock time_#35"][
        "raw"
    ]
    assert {c.name: c.before_us for c in result.layers}["conv3x3"] == raw[1]


def test_the_layout_before_19_08_has_duplicate_keys(compare):
    layer = '"NeonConvolution2dWorkload_Execute": {{\n"raw": [9, {}],\n"unit": "ms"\n}}'
    layers = ",\n".join(map(layer.format, (1, 2)))
    text = f'{{"ArmNN": {{\n"inference_measurements": {{\n"layer_measurements": {{\n{layers}\n}}}}}}}}'
    assert [c.before_us for c in compare(text, text).layers] == [1000, 2000]


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        pytest.param((DATA / "details.json").read_text(), "not profiles of one network", id="other"),
        pytest.param(
            profile(entries=[entry("ClConvolution2d", 1, {"Input 0": (2, 9)})]),
            r"\[2,9\] in the other",
            id="size",
        ),
        pytest.param((DATA / "details_only.json").read_text(), "after holds no layer times", id="no times"),
        pytest.param(profile()[:-200], "after is truncated", id="cut"),
        pytest.param("m,n,k\n", "after holds no Arm NN profile", id="foreign"),
    ],
)
def test_what_cannot_be_compared_says_why(compare, after, cause):
    with pytest.raises(MlgoError, match=cause):
        compare(profile(entries=[entry("ClConvolution2d", 1, {"Input 0": (1, 9)})]), after)
