import gc
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from pyopencl.array import Array, to_device

import mlgo
from mlgo import Predictor, Quantized
from mlgo.opencl.context import Context
from tests.runtime.operands import rng, whole


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 7), (7, 9)),
        ((3, 5, 7), (3, 7, 9)),
        ((3, 5, 7), (7, 9)),
        ((5, 7), (3, 7, 9)),
        ((2, 1, 5, 7), (3, 7, 9)),
        ((7,), (2, 7, 9)),
        ((5, 7), (7,)),
        ((7,), (7,)),
        ((0, 7), (7, 9)),
        ((5, 0), (0, 9)),
    ],
)
def test_shapes_follow_numpy(predictor, queue, left, right):
    a, b = whole(*left), whole(*right)
    for product in (
        predictor.matmul(a, b),
        predictor.matmul(a, predictor.prepare(b)),
        predictor.matmul(to_device(queue, a), to_device(queue, b)).get(),
        predictor.matmul(to_device(queue, a), predictor.prepare(b)).get(),
    ):
        np.testing.assert_array_equal(product, a @ b, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_any_strides(predictor, queue, dtype):
    a, b = whole(12, 10, dtype=dtype), whole(9, 14, dtype=dtype)
    expected = a[2::2, ::-1][:, :7] @ b.T[1::2]
    np.testing.assert_array_equal(predictor.matmul(a[2::2, ::-1][:, :7], b.T[1::2]), expected, strict=True)
    on_device = predictor.matmul(to_device(queue, a)[2::2, ::-1][:, :7], to_device(queue, b).T[1::2])
    assert (isinstance(on_device, Array), on_device.queue) == (True, queue)
    np.testing.assert_array_equal(on_device.get(), expected, strict=True)


def test_only_prepare_reuses_a_packing(predictor, queue):
    a, b = whole(4, 8), whole(8, 8)
    on_device, before = to_device(queue, b), a @ b
    weights = predictor.prepare(b), predictor.prepare(on_device)
    predictor.matmul(a, b), predictor.matmul(a, on_device)
    b += 1
    on_device.set(b)
    np.testing.assert_array_equal(predictor.matmul(a, b), a @ b)
    np.testing.assert_array_equal(predictor.matmul(a, on_device).get(), a @ b)
    for prepared in weights:
        np.testing.assert_array_equal(predictor.matmul(a, prepared), before)


def test_quantised_products(predictor):
    a = Quantized(rng.integers(0, 256, (2, 9, 300), np.uint8), 0.02, 130)
    b = Quantized(rng.integers(0, 256, (300, 17), np.uint8), 0.003, 120)
    exact = (a.values.astype(np.int64) - 130) @ (b.values.astype(np.int64) - 120)
    np.testing.assert_array_equal(predictor.matmul(a, b), exact.astype(np.int32), strict=True)
    steps = predictor.matmul(a, predictor.prepare(b), output=(0.07, 100))
    real = np.clip(exact * 0.02 * 0.003 / 0.07 + 100, 0, 255)
    assert (steps.dtype, steps.min(), steps.max()) == (np.uint8, 0, 255)
    assert np.abs(steps - real).max() <= 0.5 + 1e-6


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        (np.ones((2, 2)), np.ones((2, 2)), TypeError, "astype"),
        (whole(2, 2), whole(2, 2, dtype=np.float16), TypeError, "astype"),
        (whole(2, 2, dtype=np.uint8), whole(2, 2, dtype=np.uint8), TypeError, "Quantized"),
        (Quantized(whole(2, 2, dtype=np.uint8), 1, 0), whole(2, 2), TypeError, "both operands"),
        (whole(2, 3), whole(2, 3), ValueError, "mismatch in its core dimension"),
        (whole(2, 2, 2), whole(3, 2, 2), ValueError, "broadcast"),
        (np.float32(1), whole(2, 2), ValueError, "enough dimensions"),
    ],
)
def test_bad_operands(predictor, a, b, error, message):
    with pytest.raises(error, match=message):
        predictor.matmul(a, b)


def test_threads_share_a_predictor(one_leaf):
    pairs = [(whole(8 + i, 20), whole(20, 9 + i % 5)) for i in range(60)]
    predictor = Predictor(one_leaf("reshaped", (4, 4, 4, 2, 2, 1, 1, 0, 0)))
    with predictor, ThreadPoolExecutor(4) as pool:
        for (a, b), product in zip(pairs, pool.map(lambda pair: predictor.matmul(*pair), pairs), strict=True):
            np.testing.assert_array_equal(product, a @ b)


def test_a_float_workload_runs_as_uint8(one_leaf):
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((8, 64), (64, 8)))
    with Predictor(one_leaf(), convert_to_uint8=True, profiling=True) as predictor:
        for right in (b, predictor.prepare(b)):
            product = predictor.matmul(a, right)
            assert product.dtype == np.float32
            assert 0 < np.abs(product - a @ b).max() < 0.5
        predictor.write_profile("profile.json")
    calls = json.loads(Path("profile.json").read_text())["ArmNN"]["Graph"]
    assert {call[operand]["DataType"] for call in calls for operand in ("Input 0", "Input 1")} == {"QAsymmU8"}


@pytest.mark.parametrize(("reuse", "packings"), [(True, 1), (False, 3)])
def test_a_profile_has_each_call_and_reads_back_as_shapes(one_leaf, mlgo_cli, reuse, packings):
    options = {"MLGOTuningFilePath": one_leaf(), "KernelProfilingEnabled": True}
    with Predictor.from_backend_options(options, reuse_weights=reuse, memory_pool=reuse) as predictor:
        weights = predictor.prepare(whole(7, 9))
        for _ in range(3):
            predictor.matmul(whole(2, 5, 7), weights, name='a "quoted" name')
        predictor.write_profile("profile.json")
    text = Path("profile.json").read_text()
    profile = json.loads(text)["ArmNN"]
    assert [(call["GUID"], call["Source"]) for call in profile["Graph"]] == [(n, "tree") for n in "123"]
    assert text.count("gemm_reshape_rhs_matrix") == packings
    last = list(profile["inference_measurements_#1"]["Execute_#2"].values())[-1]
    assert [timer["raw"][0] > 0 for key, timer in last.items() if "gemm_mm" in key] == [True]
    (shape,) = json.loads(mlgo_cli("shapes", "profile.json", "--json").stdout)
    assert [shape[key] for key in ("m", "n", "k", "b", "count")] == [5, 9, 7, 2, 3]


def test_a_choice_that_cannot_run_here_is_replaced_aloud_and_in_the_profile(one_leaf, ip):
    offline = Predictor(one_leaf(leaf=(4, 4, 4, 1, 0, 0, 1)), ip=ip, tuning_level="none", profiling=True)
    a, b = whole(4, 1 << 17), whole(1 << 17, 4)  # too long for a row of an image
    with offline:
        with pytest.warns(mlgo.MlgoWarning, match="an image of .* the default config runs") as warned:
            products = [offline.matmul(a, b) for _ in range(2)]
        offline.write_profile("profile.json")
    np.testing.assert_array_equal(products, [a @ b] * 2)
    assert len(warned) == 1
    for call in json.loads(Path("profile.json").read_text())["ArmNN"]["Graph"]:
        assert (call["Source"], call["Config"].endswith(" 0]")) == ("default", True)


def test_closing_the_last_predictor_frees_the_device(one_leaf):
    def open_contexts():
        gc.collect()
        return sum(type(found) is Context for found in gc.get_objects())

    before = open_contexts()
    first, second = Predictor(one_leaf()), Predictor(one_leaf())
    weights = first.prepare(whole(8, 8))
    first.matmul(whole(4, 8), weights), second.matmul(whole(4, 8), whole(8, 8))
    first.close()
    assert open_contexts() == before + 1
    with pytest.raises(mlgo.MlgoError, match="closed"):
        second.matmul(whole(4, 8), weights)
    second.close()
    assert open_contexts() == before
    with pytest.raises(mlgo.MlgoError, match="closed"):
        first.matmul(whole(4, 8), whole(8, 8))
