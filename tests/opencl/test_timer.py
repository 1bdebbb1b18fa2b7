"""Batches, on a real device that is now and then told that it is a GPU."""

import math
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

from mlgo import Problem
from mlgo.gemm.config import from_label
from mlgo.opencl.context import Context
from mlgo.opencl.plan import make_plan, variant_of
from mlgo.opencl.timer import Timer
from mlgo.store.records import Fault, Timing
from tests.opencl import products
from tests.opencl.launches import watch

CONFIG = from_label("reshaped-only-rhs[4 8 4 1 0 0 0]")


@pytest.fixture
def context():
    return Context.on(products.context().cl_device)


def timer_on(context):
    """A timer whose clock stands still, so that no slow build closes a batch."""
    return Timer(context, clock=lambda: 0)


def trials(context, *problems):
    cpu = replace(context.device, kind="CPU")
    plans = (make_plan(context.device, p, CONFIG, make_plan(cpu, p, CONFIG).launch) for p in problems)
    return [(plan, variant_of(plan), math.inf) for plan in plans]


@pytest.mark.parametrize(("place", "where"), [(0, "row 0, column 0"), (-1, "row 299, column 129")])
def test_one_wrong_value_fails_its_own_cell_alone(context, monkeypatch, place, where):
    problem, made, timer = Problem(100, 130, 20, b=3), [], timer_on(context)

    def spoil_one(multiply):
        if multiply.shape == problem.shape:
            made.append(multiply)
            if len(made) == 2:
                cl.enqueue_fill_buffer(multiply.queue, multiply.out, np.float32(0.5), place % 39_000 * 4, 4)
        return 10

    watch(monkeypatch, spoil_one)
    timer.time(trials(context, Problem(100, 100, 100)), {})  # it then knows that all three fit one batch
    first, second, third = timer.time(trials(context, *[problem] * 3), {})
    assert (type(first), second.fault, type(third)) == (Timing, Fault.WRONG, Timing)
    assert second.detail.startswith(f"{where} is 0.5")


def test_a_batch_is_short_until_the_device_is_known_to_be_quick_and_has_one_type(context):
    timer, cubes = timer_on(context), [Problem(100, 100, 100)] * 4
    assert len(timer.time(trials(context, *cubes), {})) == 1
    assert len(timer.time(trials(context, *cubes, Problem(8, 8, 8, dtype="f16")), {})) == 4


def test_a_discrete_gpu_reads_no_sample_s_weights_twice_between_sweeps(context, monkeypatch):
    context.device = replace(context.device, kind="discrete GPU", memory_bytes=1 << 26)
    reads = [[]]  # by sweep: the weights of each run

    def note(multiply):
        reads[-1].append(multiply.weights.int_ptr)
        return 10

    watch(monkeypatch, note, on_sweep=lambda: reads.append([]))
    results = timer_on(context).time(trials(context, *(Problem(m, 16, 16) for m in range(4, 8))), {})
    assert [len(result.samples_us) for result in results] == [3] * 4
    assert len(reads) > 2
    for weights in reads[1:]:
        samples = [buffer for number, buffer in enumerate(weights) if number % 4]  # the others warm up
        assert all(weights.count(buffer) == 1 for buffer in samples)
