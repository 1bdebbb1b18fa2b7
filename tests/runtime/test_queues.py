"""Arrays that several queues use. Each test holds one queue back, and lets the others overtake it."""

import time
from contextlib import contextmanager

import numpy as np
import pyopencl as cl
import pytest
from pyopencl.array import Array, to_device

from mlgo import Predictor, Problem
from tests.runtime.operands import whole

pytestmark = pytest.mark.usefixtures("shared_builds")

COMPLETE = cl.command_execution_status.COMPLETE
X, OTHER_X, W = whole(8, 8), whole(8, 8), whole(8, 8)


@pytest.fixture
def first(queue):
    return cl.CommandQueue(queue.context)


@pytest.fixture
def second(queue):
    return cl.CommandQueue(queue.context)


@pytest.fixture
def w(predictor, first):
    """Weights that are packed already, since packing waits for its queue."""
    weights = predictor.prepare(W)
    (predictor.matmul(to_device(first, X), weights) + 1).get()
    return weights


@contextmanager
def held(queue, *others):
    """`queue` starts nothing until the block has ended, and `others` have done all that they can."""
    cl.enqueue_barrier(queue, [gate := cl.UserEvent(queue.context)])
    try:
        yield
        for other in others:
            marker, deadline = cl.enqueue_marker(other), time.monotonic() + 0.1
            other.flush()
            while marker.command_execution_status != COMPLETE and time.monotonic() < deadline:
                time.sleep(0.001)
    finally:
        gate.set_status(COMPLETE)


def later(array, queue=None):
    """Starts a download, and returns the function that finishes it."""
    values, event = array.get_async(queue)
    return lambda: event.wait() or values


# Each starts to read `y` on `queue`, and returns a function that gives the values that it found.
READERS = {
    "matmul": lambda p, eye, y, queue: p.matmul(y.with_queue(queue), eye).get,
    "matmul on a view": lambda p, eye, y, queue: p.matmul(y.T.with_queue(queue).T, eye).get,
    "arithmetic": lambda p, eye, y, queue: (y.with_queue(queue) * 1).get,
    "copy": lambda p, eye, y, queue: y.copy(queue).get,
    "get_async": lambda p, eye, y, queue: later(y, queue),
}


@pytest.fixture(params=READERS)
def read(request, predictor, first):
    eye, reader = predictor.prepare(np.eye(8, dtype=np.float32)), READERS[request.param]
    reader(predictor, eye, to_device(first, X), first)()  # which builds and packs
    return lambda y, queue: reader(predictor, eye, y, queue)


def test_a_dropped_product_is_not_reused_while_another_queue_reads_it(predictor, first, second, w, read):
    x, other = to_device(first, X), to_device(first, OTHER_X)
    with held(second):
        found = read(predictor.matmul(x, w), second)
        products = [predictor.matmul(other, w) for _ in range(3)]
        np.testing.assert_array_equal(products[-1].get(), OTHER_X @ W)  # the first queue is not held up
    np.testing.assert_array_equal(found(), X @ W)


def test_nor_while_another_predictor_reads_its_bare_buffer(predictor, one_leaf, first, second, w):
    x, other = to_device(first, X), to_device(first, OTHER_X)
    with Predictor(one_leaf()) as reader:
        reader.matmul(x.with_queue(second), w).get()
        with held(second, first):
            y = predictor.matmul(x, w)
            y.finish()
            found = reader.matmul(Array(second, y.shape, y.dtype, data=y.data), w)
            del y
            predictor.matmul(other, w)
        np.testing.assert_array_equal(found.get(), X @ W @ W)


def test_on_one_queue_products_still_reuse_memory(predictor, first, second, w):
    x = to_device(first, X)
    predictor.matmul(x, w).with_queue(second)
    y = predictor.matmul(x, w)
    (y.T.with_queue(first) + 1).get(), y.copy(), y.get(), predictor.matmul(y, w, out=x)
    memory = cl.Buffer.from_int_ptr(y.data.int_ptr)  # so that no new buffer can have its address
    del y
    assert predictor.matmul(x, w).data.int_ptr == memory.int_ptr


@pytest.fixture(params=["matmul", "bind", "bind to its own out"])
def layer(request, predictor, first, w):
    """An input on the first queue, and a call that multiplies it into the same array each time."""
    x, out = to_device(first, X), to_device(first, np.zeros_like(X))
    if request.param == "matmul":
        return x, lambda: predictor.matmul(x, w, out=out)
    return x, predictor.bind(x, w, out=out if request.param == "bind" else None)


def test_another_queue_reads_an_output_after_it_is_written(first, second, layer, read):
    _, run = layer
    with held(first, second):
        found = read(run(), second)
    np.testing.assert_array_equal(found(), X @ W)


def test_an_output_is_written_again_after_another_queue_has_read_it(first, second, layer, read):
    x, run = layer
    with held(second, first):
        found = read(run(), second)
        x.set(OTHER_X)
        out = run()
    np.testing.assert_array_equal(found(), X @ W)
    np.testing.assert_array_equal(out.get(), OTHER_X @ W)


@pytest.fixture(params=["matmul", "bind"])
def write(request, predictor, second, layer, w):
    """Writes OTHER_X @ W into the layer's input, on the second queue."""
    operands, out = (to_device(second, OTHER_X), w), layer[0].with_queue(second)
    if request.param == "bind":
        return predictor.bind(*operands, out=out)
    return lambda: predictor.matmul(*operands, out=out)


def test_an_input_is_read_after_another_queue_has_written_it(first, second, layer, write):
    _, run = layer
    run()
    with held(second, first):
        write()
        out = run()
    np.testing.assert_array_equal(out.get(), OTHER_X @ W @ W)


def test_another_queue_writes_an_input_after_it_is_read(first, second, layer, write):
    _, run = layer
    with held(first, second):
        out = run()
        write()
    np.testing.assert_array_equal(out.get(), X @ W)


def test_an_input_is_read_after_the_callers_upload_on_another_queue(first, second, layer):
    x, run = layer
    run().get()
    with held(second, first):
        x.set(OTHER_X, second, async_=True)
        out = run()
    np.testing.assert_array_equal(out.get(), OTHER_X @ W)


def test_each_array_over_one_buffer_waits_for_its_bound_call(predictor, first, second, w):
    arena = to_device(first, np.zeros((2, 8, 8), np.float32))
    outs = [Array(first, X.shape, X.dtype, data=arena.data, offset=half * X.nbytes) for half in (0, 1)]
    runs = [predictor.bind(to_device(first, X), w, out=out) for out in outs]
    with held(first, second):
        runs[0](), runs[1]()
        downloads = later(outs[0]), later(outs[1], second)
    np.testing.assert_array_equal([download() for download in downloads], [X @ W] * 2)


@pytest.mark.parametrize("method", ["matmul", "bind"])
def test_an_operand_keeps_the_order_of_its_own_queue(predictor, first, second, method):
    x, b = to_device(first, X), to_device(second, W)
    run = predictor.bind(x, b) if method == "bind" else lambda: predictor.matmul(x, b)
    run().get()
    with held(first, second):
        out = run()
        cl.enqueue_fill_buffer(second, b.data, np.float32(1), 0, b.nbytes)
    np.testing.assert_array_equal(out.get(), X @ W)
    with held(second, first):
        cl.enqueue_fill_buffer(second, b.data, np.float32(2), 0, b.nbytes)
        out = run()
    np.testing.assert_array_equal(out.get(), X @ np.full_like(W, 2))


@pytest.mark.parametrize("method", ["matmul", "bind"])
def test_a_queue_need_not_run_in_order(one_leaf, first, method):
    queue = cl.CommandQueue(
        first.context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    )
    x, b = to_device(queue, X), to_device(queue, W)
    with Predictor(one_leaf("reshaped", (4, 4, 4, 2, 2, 1, 1, 0, 0))) as predictor:  # three kernels a call
        predictor.warm_up([Problem(8, 8, 8)], queue=queue)
        run = predictor.bind(x, b) if method == "bind" else lambda: predictor.matmul(x, b)
        with held(first, queue):
            cl.enqueue_fill_buffer(queue, x.data, np.float32(1), 0, x.nbytes, [cl.enqueue_marker(first)])
            out = predictor.matmul(run(), b)
            cl.enqueue_fill_buffer(queue, b.data, np.float32(0), 0, b.nbytes)
        assert out.queue == queue
        np.testing.assert_array_equal(out.get(), np.ones_like(X) @ W @ W)


def test_bound_calls_that_keep_to_their_own_queues_make_no_event(predictor, first, second, w, monkeypatch):
    bias, chains = to_device(first, np.ones(8, np.float32)).with_queue(None), []
    first.finish()  # on Intel's runtime, a blocking upload can return before its event is complete
    for queue in first, second:
        x = to_device(queue, X)
        up = predictor.bind(x, w, bias=bias)
        chains.append((x, up, predictor.bind(up.out.T, w)))
    for values in X, OTHER_X:
        with monkeypatch.context() as patch:
            for name in ("enqueue_nd_range_kernel", "enqueue_marker", "enqueue_barrier"):
                patch.delattr(cl, name)
            for x, up, down in chains:
                x.set(values), up(), down()
        for _, _, down in chains:
            np.testing.assert_array_equal(down.out.get(), (values @ W + 1).T @ W)


def test_finishing_the_output_waits_for_a_bound_call(predictor, first, w):
    run = predictor.bind(to_device(first, X), w)
    with held(first):
        assert any(event.command_execution_status != COMPLETE for event in run().events)
