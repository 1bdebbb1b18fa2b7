"""A layer with a bias, an activation, views and 8-bit scales, through `matmul` or `bind`, against float64."""

import math
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import pyopencl as cl
from pyopencl.array import to_device

from mlgo import Quantized
from mlgo.runtime.matmul import Engine
from mlgo.runtime.predictor import Options
from mlgo.runtime.stream import shared_context
from tests.opencl import products

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}
STEEPEST = 1.13  # of any activation
LAYOUTS = ["dense", "transposed", "inset", "reversed", "heads"]
WAYS = ["arrays", "prepared", "bound"]


@contextmanager
def runner(predict, describe=lambda device: device):
    """Multiplies as `predict` says, on a device as `describe` has it. Arrays must be on its `queue`."""
    device = products.context().cl_device
    context = shared_context(device, cl.Context([device]))
    context.device = describe(context.device)

    def run(way, a, b, bias=None, activation=None, out=None, output=None):
        b = engine.prepare(b) if way == "prepared" else b
        options = Options(bias, activation, out, output, "")
        return (
            engine.bind(a, b, options, predict)() if way == "bound" else engine.matmul(a, b, options, predict)
        )

    with closing(Engine(device, False, True, True, False)) as engine:
        run.queue, run.context, run.engine = context.queue, context, engine
        yield run


def laid_out(queue, values, layout):
    """A (2, 3, rows, columns) array as a view on the device, and a function that reads it back."""
    shape, view = {
        "dense": (values.shape, lambda x: x),
        "transposed": ((2, 3, *values.shape[:1:-1]), lambda x: x.transpose((0, 1, 3, 2))),
        "inset": ((2, 3, values.shape[2] + 2, values.shape[3] + 3), lambda x: x[:, :, 1:-1, 1:-2]),
        "reversed": (values.shape, lambda x: x[:, :, ::-1]),
        "heads": ((2, values.shape[2], 3, values.shape[3]), lambda x: x.transpose((0, 2, 1, 3))),
    }[layout]
    host = np.full(shape, 77, values.dtype)
    view(host)[...] = values
    whole = to_device(queue, host)

    def read():
        """The view's values, once it is seen that nothing around them has changed."""
        found = whole.get()
        inside = view(found).copy()
        view(found)[...] = 77
        assert (found == 77).all()
        return inside

    return view(whole), read


def strided(queue, bias):
    return to_device(queue, np.repeat(bias, 2))[1::2]


BIASES = [None, lambda _, bias: bias, strided, to_device]


def check_float_layer(run, dtype, shape, layouts, way, place_bias, activation):
    (m, n, k), rng = shape, np.random.default_rng(shape)
    # Eighths, whose sums are exact, so that the tolerance is the epilogue's alone.
    a, b = ((rng.integers(-8, 9, (2, 3, *s)) / 8).astype(dtype) for s in ((m, k), (k, n)))
    bias = (rng.standard_normal(n) * 4).astype(dtype)
    place = partial(laid_out, run.queue)
    (left, _), (right, _), (out, read) = map(place, (a, b, np.zeros((2, 3, m, n), dtype)), layouts)
    assert run(way, left, right, place_bias and place_bias(run.queue, bias), activation, out) is out

    sums = a.astype(float) @ b.astype(float) + (bias if place_bias else 0)
    expected = ACTIVATIONS[activation](sums)
    bound = 1e-6 * np.maximum(np.abs(sums), 1) + np.finfo(dtype).eps / 2 * np.abs(expected)
    np.testing.assert_array_less(np.abs(read() - expected), bound)


def check_8_bit_layer(run, shape, layouts, way, types, per_column, choose):
    """`choose` gives one of a list."""
    (m, n, k), rng = shape, np.random.default_rng(shape)
    result = choose(["sums", "reals", "bytes"])
    bias_type = choose([None, np.int32, *[np.float32] * (result != "sums")])
    activation = None if result == "sums" else choose(list(ACTIVATIONS))
    draws = [partial(rng.integers, np.iinfo(t).min, np.iinfo(t).max + 1) for t in types]
    a, b = (draw((2, 3, *s), t) for draw, s, t in zip(draws, ((m, k), (k, n)), types, strict=True))
    a_zero, b_zero, out_zero = (int(draws[side]()) for side in (0, 1, 0))
    b_scale = rng.uniform(0.001, 0.003, n).astype(np.float32) if per_column else 0.002
    bias = bias_type and (rng.standard_normal(n) * (2 if bias_type == np.float32 else 9999)).astype(bias_type)
    output, out_type = {
        "sums": (None, np.int32),
        "reals": (np.float32, np.float32),
        "bytes": ((0.1, out_zero), types[0]),
    }[result]
    place = partial(laid_out, run.queue)
    (left, _), (right, _), (out, read) = map(place, (a, b, np.zeros((2, 3, m, n), out_type)), layouts)
    run(way, Quantized(left, 0.02, a_zero), Quantized(right, b_scale, b_zero), bias, activation, out, output)

    sums = (a.astype(float) - a_zero) @ (b.astype(float) - b_zero) + (bias if bias_type == np.int32 else 0)
    scaled = sums * 0.02 * b_scale
    reals = ACTIVATIONS[activation](scaled + (bias if bias_type == np.float32 else 0))
    bound = 1e-6 * STEEPEST * (np.abs(scaled) + 8)
    if result == "sums":
        np.testing.assert_array_equal(read(), sums)
    elif result == "reals":
        np.testing.assert_array_less(np.abs(read() - reals), bound)
    else:
        steps = np.clip(reals / 0.1 + out_zero, np.iinfo(out_type).min, np.iinfo(out_type).max)
        np.testing.assert_array_less(np.abs(read() - steps), 0.5 + bound / 0.1)
