"""Batches, on a real device that is now and then told that it is a GPU."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

from mlgo import Problem
from mlgo.gemm.config import from_label
from mlgo.opencl import timer
from mlgo.opencl.commands import SharedKernel
from mlgo.opencl.context import Context
from mlgo.opencl.gemm import Gemm
from mlgo.opencl.plan import make_plan, variant_of
from mlgo.opencl.timer import ColdWeights, Timer
from mlgo.store.records import Fault, Timing
from tests.opencl import products

CONFIG = from_label("reshaped-only-rhs[4 8 4 1 0 0 0]")


@pytest.fixture
def context(monkeypatch):
    monkeypatch.setattr(timer, "_ADMITTING_S", math.inf)
    return Context.on(products.context().cl_device)


def trials(context, *problems):
    cpu = replace(context.device, kind="CPU")
    plans = (make_plan(context.device, p, CONFIG, make_plan(cpu, p, CONFIG).launch) for p in problems)
    return [(plan, variant_of(plan), math.inf) for plan in plans]


@pytest.mark.parametrize(("place", "where"), [(0, "row 0, column 0"), (-1, "row 299, column 129")])
def test_one_wrong_value_fails_its_own_cell_alone(context, monkeypatch, place, where):
    problem, made = Problem(100, 130, 20, b=3), []

    def multiply(gemm, lhs, rhs, target, *others, real=Gemm.multiply):
        def spoil(queue, _):
            return cl.enqueue_fill_buffer(queue, target.out, np.float32(0.5), place % 39_000 * 4, 4)

        made.extend([gemm] * (gemm.plan.problem == problem))
        return real(gemm, lhs, rhs, target, *others) + [SimpleNamespace(enqueue=spoil)] * (len(made) == 2)

    monkeypatch.setattr(Gemm, "multiply", multiply)
    monkeypatch.setattr(timer, "_BATCH_US", math.inf)
    first, second, third = Timer(context).time(trials(context, *[problem] * 3), {})
    assert (type(first), second.fault, type(third)) == (Timing, Fault.WRONG, Timing)
    assert second.detail.startswith(f"{where} is 0.5")


def test_a_batch_is_short_until_the_device_is_known_to_be_quick_and_has_one_type(context):
    clock, cubes = Timer(context), [Problem(100, 100, 100)] * 4
    assert len(clock.time(trials(context, *cubes), {})) == 1
    assert len(clock.time(trials(context, *cubes, Problem(8, 8, 8, dtype="f16")), {})) == 4


def test_a_discrete_gpu_reads_no_sample_s_weights_twice_between_sweeps(context, monkeypatch):
    context.device = replace(context.device, kind="discrete GPU", memory_bytes=1 << 26)
    monkeypatch.setattr(timer, "_SHORT_US", math.inf)
    reads = [[]]  # by sweep: the weights of each run

    def enqueue(kernel, queue, run, wait_for, real=SharedKernel.enqueue):
        event = real(kernel, queue, run, wait_for)
        reads[-1].append(run.buffers[1].int_ptr)
        return event

    monkeypatch.setattr(SharedKernel, "enqueue", enqueue)
    monkeypatch.setattr(
        ColdWeights, "sweep", lambda self, real=ColdWeights.sweep: reads.append([]) or real(self)
    )
    results = Timer(context).time(trials(context, *(Problem(m, 16, 16) for m in range(4, 8))), {})
    assert [len(result.samples_us) for result in results] == [3] * 4
    assert len(reads) > 2
    for weights in reads[1:]:
        samples = [buffer for number, buffer in enumerate(weights) if number % 4]  # the others warm up
        assert all(weights.count(buffer) == 1 for buffer in samples)
