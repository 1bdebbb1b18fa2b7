"""The habits of other drivers, imitated on the one that is here."""

import csv
import math
import os
from dataclasses import replace

import pyopencl as cl
import pyopencl.cache
import pyopencl.characterize
import pytest

from mlgo import Problem
from mlgo.gemm.config import from_label
from mlgo.opencl.context import Context
from mlgo.opencl.plan import make_plan, variant_of
from mlgo.opencl.timer import Timer
from mlgo.store.records import Fault, Timing
from tests.opencl import products
from tests.opencl.launches import event, watch

CONFIG = from_label("reshaped-only-rhs[4 8 4 1 0 0 0]")
SOURCE = "kernel void nothing() {}"


@pytest.fixture
def context():
    return Context.on(products.context().cl_device)


def time_plans(context, *plans):
    return Timer(context).time([(plan, variant_of(plan), math.inf) for plan in plans], {})


def test_a_compile_inside_the_first_launch_is_not_timed(context, monkeypatch):
    times_us = [3e6]
    watch(monkeypatch, lambda _: times_us.pop() if times_us else 10)
    (timing,) = time_plans(context, make_plan(context.device, Problem(16, 16, 16), CONFIG))
    assert set(timing.samples_us) == {10}


@pytest.mark.parametrize(
    ("name", "whole_s", "runs"),
    [("Mali-G52 r1p0", 0.6, True), ("Mali-G52 r1p0", 6, False), ("Mali-G52 r1 (Panfrost)", 0.6, False)],
)
def test_a_launch_that_would_trip_the_watchdog_is_not_made(context, monkeypatch, name, whole_s, runs):
    problem, launched = Problem(1024, 1024, 1024 if whole_s > 1 else 256), []

    def time_us(multiply):
        launched.append(multiply.shape)
        return whole_s * 1e6 * math.prod(multiply.shape) / math.prod(problem.shape)

    watch(monkeypatch, time_us)
    device = replace(context.device, name=name, kind="integrated GPU")
    launch = make_plan(context.device, problem, CONFIG).launch
    (result,) = time_plans(context, make_plan(device, problem, CONFIG, launch))
    assert (problem.shape in launched) == runs
    assert isinstance(result, Timing) if runs else (result.fault, result.hung) == (Fault.TIMEOUT, False)


@pytest.mark.parametrize("tick_ns", [1, 125 / 3, 0.001])
def test_event_ticks_are_checked_against_the_hosts_clock(monkeypatch, tick_ns):
    now_ns = 0

    def spin(_kernel, _queue, _grid, _group, _word, turns):
        nonlocal now_ns
        now_ns += 200_000 + int(turns) * 3
        return event(int(turns) * 3 / tick_ns)

    monkeypatch.setattr(cl.Kernel, "__call__", spin)
    context = Context(products.context().cl, products.context().cl_device, clock_ns=lambda: now_ns)
    assert context.duration_us([event(3000 / tick_ns), event(6000 / tick_ns)]) == pytest.approx(9)


def test_this_drivers_ticks_are_nanoseconds(context):
    assert context.tick_ns == 1


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The user's cache folder, under a driver that keeps no builds of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(pyopencl.characterize, "has_src_build_cache", lambda _: None)
    return tmp_path


def test_a_build_waits_for_no_lock_that_a_killed_one_could_leave(context, cache, monkeypatch):
    monkeypatch.setattr(pyopencl.cache, "CacheLockManager", lambda *_: pytest.fail("it asked for the lock"))
    assert context.build(SOURCE).kernel_names == "nothing"


def test_a_build_is_kept_and_a_damaged_one_is_replaced(context, cache):
    assert context.build(SOURCE).source
    assert not context.build(SOURCE).source  # it came from a binary
    (kept,) = (cache / "mlgo/programs").iterdir()
    kept.write_bytes(b"damaged")
    assert context.build(SOURCE).kernel_names == "nothing"
    assert kept.read_bytes() != b"damaged"


def test_collecting_needs_no_cache_folder(mlgo_cli, tmp_path):
    (tmp_path / "file").touch()
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "file")}
    del environment["POCL_CACHE_DIR"]
    (tmp_path / "shapes.csv").write_text("m,n,k\n8,8,8\n")
    mlgo_cli("collect", "shapes.csv", "--max-measurements", 1, env=environment)
    (row,) = csv.DictReader(mlgo_cli("dump").stdout.splitlines())
    assert float(row["time_us"]) > 0
