"""`bind`, and the keywords of a fused layer. tests/opencl/test_fused.py checks their arithmetic."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyopencl.array import Array, to_device

import mlgo
from mlgo import Predictor, Problem, Quantized
from mlgo.opencl.discovery import find_device
from tests.runtime.operands import whole


def kernel_names(predictor):
    predictor.write_profile("profile.json")
    calls = json.loads(Path("profile.json").read_text())["ArmNN"]["inference_measurements_#1"]["Execute_#2"]
    return [
        key.split()[1] for call in calls.values() if isinstance(call, dict) for key in call if "Kernel" in key
    ]


def test_a_layer_on_the_host(predictor):
    a, b, bias, out = (
        whole(2, 5, 7),
        whole(7, 9),
        whole(9),
        np.zeros((2, 9, 5), np.float32).transpose(0, 2, 1),
    )
    assert predictor.matmul(a, b, bias=bias, activation="relu", out=out) is out
    np.testing.assert_array_equal(out, np.maximum(a @ b + bias, 0))


@pytest.mark.parametrize(
    ("left", "right"), [((7,), (7, 9)), ((5, 7), (7,)), ((5, 0), (0, 9)), ((0, 7), (7, 9))]
)
@pytest.mark.parametrize("method", ["matmul", "bind"])
def test_vectors_and_empty_operands_take_a_bias(predictor, queue, left, right, method):
    a, b = whole(*left), whole(*right)
    bias = whole(right[1] if right[1:] else 1) + 5
    found = getattr(predictor, method)(to_device(queue, a), b, bias=bias)
    np.testing.assert_array_equal((found() if method == "bind" else found).get(), a @ b + bias, strict=True)


def test_attentions_views_are_read_and_written_in_place(one_leaf, queue):
    tokens = whole(2, 6, 3, 4)
    heads = to_device(queue, tokens).transpose((0, 2, 1, 3))
    with Predictor(one_leaf(), profiling=True) as predictor:
        scores = predictor.matmul(heads, heads.transpose((0, 1, 3, 2)))
        context = Array(queue, tokens.shape, np.float32)
        predictor.matmul(scores, heads, out=context.transpose((0, 2, 1, 3)))
        assert kernel_names(predictor) == ["gemm_reshape_rhs_matrix", "gemm_mm_reshaped_only_rhs"] * 2
    np.testing.assert_array_equal(context.get(), np.einsum("bihd,bjhd,bjhe->bihe", tokens, tokens, tokens))


@pytest.mark.parametrize(
    ("strategy", "leaf"),
    [
        ("native", (4, 4, 4)),
        ("reshaped", (4, 4, 4, 2, 2, 1, 1, 0, 0)),
        ("reshaped-only-rhs", (4, 4, 4, 1, 0, 0, 1)),
    ],
)
def test_a_bound_call_reads_its_operands_afresh_and_makes_no_event(
    one_leaf, queue, monkeypatch, strategy, leaf
):
    a, b, bias = (to_device(queue, whole(*shape)) for shape in ((2, 3, 2, 5, 8), (8, 12), (12,)))
    with Predictor(one_leaf(strategy, leaf)) as predictor:
        run = predictor.bind(a.transpose((2, 1, 0, 3, 4)), b, bias=bias)  # which no View describes
        other = predictor.bind(to_device(queue, whole(9, 8)), whole(8, 4))  # with the same kernels
        for name in ("enqueue_nd_range_kernel", "Buffer"):
            monkeypatch.delattr(cl, name)
        for _ in range(2):
            for array in (a, b, bias):
                array.set(whole(*array.shape))
            other()
            assert run() is run.out
            np.testing.assert_array_equal(
                run.out.get(), a.get().transpose(2, 1, 0, 3, 4) @ b.get() + bias.get()
            )
        monkeypatch.undo()


def test_bound_weights_are_packed_once_and_a_profile_has_each_call(one_leaf, queue):
    with Predictor(one_leaf(), profiling=True, reuse_weights=False) as predictor:
        run = predictor.bind(to_device(queue, whole(5, 8)), whole(8, 8))
        run(), run()
        assert kernel_names(predictor) == ["gemm_mm_reshaped_only_rhs"] * 2


@pytest.mark.parametrize("profiling", [False, True])
def test_our_own_queue_profiles_only_when_asked(one_leaf, monkeypatch, profiling):
    def recording(queue, *arguments, **keywords):
        queues.append(queue)
        return enqueue(queue, *arguments, **keywords)

    enqueue, queues = cl.enqueue_nd_range_kernel, []
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", recording)
    with Predictor(one_leaf(), profiling=profiling) as predictor:
        predictor.matmul(whole(4, 8), whole(8, 8))
        assert bool(queues[-1].properties & cl.command_queue_properties.PROFILING_ENABLE) == profiling


def test_a_bound_call_ends_with_its_predictor(predictor, queue):
    run = predictor.bind(to_device(queue, whole(5, 8)), whole(8, 8))
    run()
    predictor.close()
    with pytest.raises(mlgo.MlgoError, match="closed"):
        run()


def test_a_bound_call_refuses_in_a_forked_child():
    script = """if True:
        import os, numpy as np, pyopencl as cl, pyopencl.array, mlgo
        a = cl.array.to_device(cl.CommandQueue(cl.create_some_context(False)), np.ones((8, 8), np.float32))
        run = mlgo.Predictor(tuning_level="none").bind(a, a)
        if not os.fork():
            try:
                run()
            except mlgo.MlgoError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(run().get()[0, 0])"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert ("spawn" in done.stdout, done.stdout.split()[-1]) == (True, "8.0"), done.stderr


def test_after_warm_up_no_length_and_no_epilogue_needs_a_build(predictor, monkeypatch):
    queue = cl.CommandQueue(cl.Context([find_device(None)]))
    predictor.warm_up([Problem(1, 8, 8), Problem(64, 8, 8)], queue=queue)
    monkeypatch.delattr(cl.Program, "build")
    for m in (1, 2, 3, 5, 7, 100):
        a, b, bias = whole(m, 8), whole(8, 8), whole(8)
        found = predictor.matmul(to_device(queue, a), b, bias=bias, activation="relu")
        np.testing.assert_array_equal(found.get(), np.maximum(a @ b + bias, 0))


def test_slices_that_interleave_do_not_overlap(predictor, queue):
    both, b = whole(5, 16), whole(8, 8)
    on_device = to_device(queue, both)
    predictor.matmul(on_device[:, :8], b, out=on_device[:, 8:])
    np.testing.assert_array_equal(on_device.get()[:, 8:], both[:, :8] @ b)


def bad_calls(queue):
    device, ones = partial(to_device, queue), partial(np.ones, dtype=np.float32)
    foreign = partial(to_device, cl.CommandQueue(cl.Context([queue.device])))
    a, b, wide = device(ones((4, 4))), device(ones((4, 4))), device(ones((4, 6)))
    alias = Array(queue, (4, 4), np.float32, data=a.data.get_sub_region(0, 64))
    x, w = Quantized(device(np.ones((4, 4), np.int8)), 1, 0), Quantized(np.ones((4, 4), np.int8), ones(4), 0)
    long = Quantized(device(np.ones((1, 33026), np.uint8)), 1, 0)
    return [
        ((a, b), {"bias": ones(5)}, ValueError, "bias has shape"),
        ((a, b), {"bias": ones((4, 1))}, ValueError, "bias has shape"),
        ((a, b), {"bias": np.ones(4)}, TypeError, "bias must be float32"),
        ((a, b), {"bias": foreign(ones(4))}, ValueError, "different OpenCL contexts"),
        ((a, b), {"out": wide}, ValueError, "out has shape"),
        ((a, b), {"out": device(np.ones((4, 4), np.float16))}, TypeError, "out is float16"),
        ((a, b), {"out": foreign(ones((4, 4)))}, ValueError, "different OpenCL contexts"),
        ((a, b), {"out": ones((4, 4))}, TypeError, "must be a pyopencl array"),
        ((a, b), {"out": b.T}, ValueError, "overlaps"),
        ((a, b), {"out": alias}, ValueError, "overlaps"),
        ((wide[:, :4], b), {"out": wide[:, 2:]}, ValueError, "overlaps"),
        ((a, b), {"out": wide[:, 2:], "bias": wide[0, :4]}, ValueError, "overlaps"),
        (
            (a, b),
            {"out": Array(queue, (4, 4), np.float32, data=wide.data, strides=(0, 4))},
            ValueError,
            "strides",
        ),
        (
            (a, b),
            {"out": Array(queue, (4, 4), np.float32, data=wide.data, strides=(8, 4))},
            ValueError,
            "overlaps itself",
        ),
        ((a, b), {"activation": "tanh"}, ValueError, "not one of .*gelu"),
        ((device(np.ones((4, 4), ">f4")), b), {}, TypeError, "byte order"),
        ((x, w), {"activation": "relu"}, TypeError, "needs output=np.float32"),
        ((x, w), {"output": np.float64}, TypeError, "must be np.float32 or"),
        ((x, w), {"output": (1, 200)}, ValueError, "from -128 to 127"),
        ((Quantized(x.values, ones(4), 0), w), {}, ValueError, "only the right operand"),
        ((long, Quantized(long.values.T, 1, 0)), {}, ValueError, "could overflow"),
    ]


@pytest.mark.parametrize("method", ["matmul", "bind"])
def test_bad_input_raises_before_anything_is_enqueued(predictor, queue, monkeypatch, method):
    calls = bad_calls(queue)
    for name in ("enqueue_nd_range_kernel", "enqueue_copy", "Buffer"):
        monkeypatch.delattr(cl, name)
    for operands, keywords, error, message in calls:
        with pytest.raises(error, match=message):
            getattr(predictor, method)(*operands, **keywords)


def test_what_only_bind_refuses(predictor):
    with pytest.raises(TypeError, match="left operand as a pyopencl array"):
        predictor.bind(whole(4, 4), whole(4, 4))


def test_an_out_on_the_host_may_not_overlap_either(predictor):
    a = whole(4, 4)
    with pytest.raises(ValueError, match="overlaps"):
        predictor.matmul(a, whole(4, 4), out=a.T)


@given(st.tuples(*[st.integers(1, 3)] * 3), st.tuples(*[st.sampled_from(range(0, 80, 2))] * 3))
def test_an_out_is_refused_exactly_if_it_overlaps_itself(predictor, shape, strides):
    out = np.ndarray(shape, np.float32, bytearray(512), strides=strides)
    a, b = whole(*shape[:2], 4), whole(4, shape[2])
    places = [np.dot(index, strides) + byte for index in np.ndindex(shape) for byte in range(4)]
    if len(set(places)) == len(places):
        np.testing.assert_array_equal(predictor.matmul(a, b, out=out), a @ b)
    else:
        with pytest.raises(ValueError, match="overlaps itself"):
            predictor.matmul(a, b, out=out)


@pytest.mark.parametrize(
    ("scale", "zero_point", "message"),
    [
        ([1, 1], 0, "each of 3 columns"),
        ([1, 0, 1], 0, "above zero"),
        ([1, np.nan, 1], 0, "finite"),
        (1, [0, 0, 1], "differ"),
    ],
)
def test_bad_scales(scale, zero_point, message):
    with pytest.raises(ValueError, match=message):
        Quantized(np.ones((2, 3), np.int8), scale, zero_point)


def test_a_long_8_bit_sum_is_right_or_refused(predictor):
    def product(value, k):
        values = np.full((1, k), value, np.uint8)
        return predictor.matmul(Quantized(values, 1, 0), Quantized(values.T, 1, 0)).item()

    assert (product(255, 33025), product(100, 100_000)) == (255 * 255 * 33025, 10**9)
    with pytest.raises(ValueError, match="could overflow an int32"):
        product(255, 33026)


@pytest.mark.parametrize("way", ["arrays", "prepared", "bound"])
def test_sums_past_an_int32_are_right_as_reals_and_bytes(predictor, queue, way):
    rng, k = np.random.default_rng(0), 70_001
    a, b = rng.integers(230, 256, (2, 5, k), np.uint8), rng.integers(100, 128, (k, 3), np.int8)
    b[:, 1] = -b[:, 1]
    bias, scales = np.int32([2**31 - 1, -(2**31), 7]), np.float32([1e-7, 2e-7, 3e-7])
    sums = (a.astype(np.int64) - 3) @ (b.astype(np.int64) + 100)
    assert sums.max() > 2**31

    def product(scale, output):
        x, w = Quantized(to_device(queue, a), 0.1, 3), Quantized(b, scale, -100)
        if way == "bound":
            return predictor.bind(x, w, bias=bias, output=output)().get()
        return predictor.matmul(
            x, predictor.prepare(w) if way == "prepared" else w, bias=bias, output=output
        ).get()

    np.testing.assert_allclose(product(scales, np.float32), (sums + bias) * 0.1 * scales, rtol=1e-6)
    np.testing.assert_allclose(product(1e-7, (0.5, 60)), (sums + bias) * 1e-8 / 0.5 + 60, atol=0.501)


def test_zero_point_terms_past_an_int32_cancel_exactly(predictor):
    a, b = (np.random.default_rng(0).integers(250, 256, s, np.uint8) for s in ((3, 100_000), (100_000, 5)))
    found = predictor.matmul(Quantized(a, 1, 255), Quantized(b, 1, 251))
    np.testing.assert_array_equal(found, (a.astype(np.int64) - 255) @ (b.astype(np.int64) - 251))


@pytest.mark.parametrize("method", ["matmul", "bind"])
@pytest.mark.parametrize("place", ["host", "device", "reversed on the device"])
@pytest.mark.parametrize(("weight", "zero", "limit"), [(-128, 127, -(2**31)), (127, -128, 2**31 - 1)])
def test_int32_sums_with_a_bias_are_right_or_refused(predictor, queue, method, place, weight, zero, limit):
    x = Quantized(to_device(queue, np.full((1, 64), 255, np.uint8)), 1, 0)
    w, total = Quantized(np.full((64, 2), weight, np.int8), 1, zero), 64 * 255 * (weight - zero)

    def product(last):
        bias = np.int32([0, last])
        if place == "device":
            bias = to_device(queue, bias)
        elif place != "host":
            bias = to_device(queue, np.int32([limit, last, limit, 0]))[3:0:-2]
        found = getattr(predictor, method)(x, w, bias=bias)
        return (found() if method == "bind" else found).get().tolist()

    assert product(limit - total) == [[total, limit]]
    with pytest.raises(ValueError, match=r"bias as large as .* could overflow an int32"):
        product(limit - total + np.sign(weight))


def test_a_bias_that_grows_after_binding_cannot_flip_a_sign(predictor, queue):
    x, bias = Quantized(to_device(queue, np.ones((1, 4), np.int8)), 1, 0), to_device(queue, np.int32([0, 0]))
    run = predictor.bind(x, Quantized(np.int8([[1, -1]] * 4), 1, 0), bias=bias)
    bias.set(np.int32([2**31 - 1, -(2**31)]))
    assert run().get().tolist() == [[2**31 - 1, -(2**31)]]


def test_a_float_layer_runs_as_uint8(one_leaf):
    a, b, bias, out = whole(8, 16), whole(16, 8), whole(8) * 9, np.zeros((8, 8), np.float32)
    with Predictor(one_leaf(), convert_to_uint8=True) as predictor:
        predictor.matmul(a, predictor.prepare(b), bias=bias, activation="relu", out=out)
    assert 0 < np.abs(out - np.maximum(a @ b + bias, 0)).max() < 0.5


def test_saving_a_tuning_file_never_replaces_collected_timings(predictor, mlgo_cli):
    Path("table.csv").write_text("m,n,k,candidate,time_us\n8,8,8,native[4 4 4],1\n")
    mlgo_cli("import", "table.csv")
    before = Path("timings.db").read_bytes()
    with pytest.raises(mlgo.MlgoError, match="collected timings"):
        predictor.save("timings.db")
    assert Path("timings.db").read_bytes() == before
