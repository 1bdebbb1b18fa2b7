"""Our Bench on a real device, with faults injected into its real child processes."""

import math
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from mlgo import MlgoError, Problem
from mlgo.benches.base import DeviceLostError, Request
from mlgo.benches.opencl import bench as batches
from mlgo.benches.opencl import builds
from mlgo.benches.opencl.bench import KernelBench
from mlgo.benches.opencl.builds import DriverProcess
from mlgo.collect.collect import collect
from mlgo.gemm.config import Candidate
from mlgo.options import BenchOptions
from mlgo.store.records import Fault, Timing, Usage
from tests.opencl.test_rules import DESKTOP

LABEL = Candidate("reshaped-only-rhs[4 8 4 1 0 0 0]")
GOOD, BAD, AFTER = Problem(16, 16, 16), Problem(13, 16, 16), Problem(32, 16, 16)


@pytest.fixture
def inject(tmp_path, monkeypatch):
    """Replaces a method of the timer in every child, for the problem BAD, through `sitecustomize`."""

    def inject(method, action, owner="timing.timer.Timer"):
        method = {"time": "_enter"}.get(method, method)  # which each plan of a batch goes through
        module, _, name = owner.rpartition(".")
        source = f"""
            import os, signal, time
            from mlgo.opencl.{module} import {name} as owner
            real = owner.{method}
            def faulty(self, *arguments):
                if getattr(self, "plan", arguments[0]).problem.m != 13:
                    return real(self, *arguments)
                with open({str(tmp_path / "pids")!r}, "a") as pids:
                    print(os.getpid(), file=pids)
                tries = len(open({str(tmp_path / "pids")!r}).readlines())
                {action}
                return real(self, *arguments)
            owner.{method} = faulty
        """
        (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)
        return tmp_path / "pids"

    return inject


def measure(*problems, deadline=math.inf, label=LABEL):
    with closing(KernelBench(BenchOptions())) as bench:
        cells = bench.measure([Request(problem, Candidate(label)) for problem in problems], deadline)
        return {cell.problem: cell.result for cell in cells}


def alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def test_every_type_is_timed_with_its_samples():
    results = measure(*(Problem(33, 20, 70, b=2, dtype=dtype) for dtype in ("f32", "f16", "qasymm8")))
    assert len(results) == 3
    for timing in results.values():
        assert len(timing.samples_us) > 1
        assert 0 < min(timing.samples_us) <= timing.time_us <= max(timing.samples_us)
        assert timing.pack_us > 0


def test_a_gpu_is_timed_behind_a_gate_while_its_builds_run(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        textwrap.dedent(f"""
        from mlgo.opencl.timing import gate, timer
        def burst(self, calls, real=gate.Gate.burst):
            print(len(calls), file=open({str(tmp_path / "bursts")!r}, "a"), flush=True)
            return real(self, calls)
        gate.Gate.burst, timer._SHORT_US = burst, 1e9  # however busy this machine is, a run counts as short
    """)
    )
    monkeypatch.syspath_prepend(tmp_path)
    labels = [
        Candidate(f"reshaped-only-rhs[{m0} 2 2 1 0 0 0]") for m0 in (2, 3, 4)
    ]  # no more slices than sums
    requests = [Request(Problem(4, 4, k), label) for k in (2, 8) for label in labels]
    with closing(KernelBench(BenchOptions())) as bench:
        bench._devices["f32"] = replace(bench.device("f32"), kind="integrated GPU")
        bench._on_cpu = False
        cells = list(bench.measure(requests, math.inf))
    assert sorted((c.problem, c.candidate) for c in cells) == [(r.problem, r.candidate) for r in requests]
    assert all(isinstance(cell.result, Timing) for cell in cells)
    runs = sum(1 + len(cell.result.samples_us) for cell in cells)  # the first warms up
    assert sum(map(int, (tmp_path / "bursts").read_text().split())) == runs


def test_many_cells_take_few_exchanges(monkeypatch):
    sent, send = [], DriverProcess.send
    monkeypatch.setattr(DriverProcess, "send", lambda self, *call: sent.append(call[0]) or send(self, *call))
    results = measure(*(Problem(m, 16, 16) for m in range(2, 202)))
    assert [isinstance(result, Timing) for result in results.values()] == [True] * 200
    assert sent.count("time") < 40


def test_a_later_run_needs_no_build_and_survives_a_binary_that_does_not_load(inject, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    pids = inject("build", "return b'no program'")
    assert [isinstance(measure(BAD)[BAD], Timing) for _ in range(2)] == [True, True]
    assert len(pids.read_text().split()) == 1


@pytest.mark.parametrize(("load_s", "builds_needed"), [(0.001, 1), (0.5, 2)])
def test_builds_start_ahead_unless_a_kept_one_loads_quickly(tmp_path, monkeypatch, load_s, builds_needed):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    built = []
    monkeypatch.setattr(builds.Builds, "_build", lambda _, __, plan: built.append(plan) or b"binary")
    for _ in range(2):
        with closing(KernelBench(BenchOptions())) as bench:
            bench._on_cpu, bench._probe = False, lambda *_: load_s
            bench.prepare([GOOD, AFTER], [LABEL], math.inf)
            assert bench.build_wait_s(Request(GOOD, LABEL)) == 0
    assert len(built) == builds_needed


def test_a_needed_build_goes_before_those_that_are_only_foreseen(monkeypatch):
    order, queued = [], threading.Event()
    monkeypatch.setattr(builds, "usable_cores", lambda: 1)
    monkeypatch.setattr(
        builds.Builds, "_build", lambda _, __, plan: (queued.wait() and order.append(plan)) or b""
    )
    with closing(builds.Builds(DESKTOP, None, None)) as some:
        some.start({name: name for name in "abcd"}, needed=False)
        some.start({"d": "d", "e": "e"}, needed=True)
        queued.set()
        some.wait_for("abcde", math.inf, every=True)
    assert "".join(order) in ("adebc", "deabc")  # the first may have started at once


def test_a_clear_loser_is_run_once():
    with closing(KernelBench(BenchOptions())) as bench:
        (cell,) = bench.measure([Request(Problem(512, 512, 512), LABEL, cutoff_us=1)], math.inf)
    assert len(cell.result.samples_us) == 1


def test_a_crash_in_a_batch_is_traced_to_its_cell_and_loses_no_other(inject):
    pids = inject("time", "import ctypes; ctypes.string_at(0)")
    results = measure(GOOD, BAD, AFTER)
    assert (results[BAD].fault, "Segmentation fault" in results[BAD].detail) == (Fault.CRASH, True)
    assert isinstance(results[GOOD], Timing)
    assert isinstance(results[AFTER], Timing)
    assert len(set(pids.read_text().split())) == 3  # in the batch, and then twice alone


@pytest.mark.parametrize("method", ["build", "time"])
def test_a_python_error_in_a_child_is_raised_and_not_stored(inject, store, method):
    inject(method, "{}['missing']")
    with (
        closing(KernelBench(BenchOptions())) as bench,
        pytest.raises(MlgoError, match=r"KeyError .* at .*sitecustomize.py:\d+: 'missing'"),
    ):
        collect(bench, store, {BAD: Usage()}, max_measurements=1)
    assert list(store.cells(1)) == []


def test_a_single_crash_is_forgiven(inject):
    inject("time", "if tries == 1: os.abort()")
    assert isinstance(measure(BAD)[BAD], Timing)


def test_a_hung_kernel_is_timed_out_and_the_run_goes_on(inject, monkeypatch):
    pids = inject("time", "time.sleep(1000)")
    measure(GOOD)  # so that the short limit below is not spent on a build
    monkeypatch.setattr(batches, "TIMEOUT_S", 3)
    results = measure(BAD, AFTER)
    assert results[BAD].fault is Fault.TIMEOUT
    assert isinstance(results[AFTER], Timing)
    assert not alive(pids.read_text().strip())


@pytest.mark.parametrize(
    ("action", "fault"), [("time.sleep(1000)", Fault.STALLED), ("os.abort()", Fault.CRASH)]
)
def test_a_build_that_hangs_or_crashes_is_a_failure(inject, monkeypatch, action, fault):
    inject("build", action)
    monkeypatch.setattr(builds, "TIMEOUT_S", 2)
    assert measure(BAD)[BAD].fault is fault


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has an affinity")
def test_builds_keep_to_the_cores_that_the_process_may_use():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        with closing(KernelBench(BenchOptions())) as bench:
            assert bench._builds.width == 1
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize(("method", "seconds"), [("time", 1), ("time", math.inf), ("build", 2)])
def test_an_overdue_cell_stalls_whether_or_not_the_deadline_comes_first(inject, method, seconds):
    inject(method, "time.sleep(1000)")
    request = Request(BAD, LABEL, slowest_s=0.01)
    with closing(KernelBench(BenchOptions())) as bench:
        if method == "time":
            plan, variant = bench._plan(request)
            bench._builds.start({variant: plan}, needed=True)
            bench._builds.wait_for([variant], math.inf, every=True)
        bench._batches._longest_s = bench._builds.seconds = (
            0.2 if seconds != 1 else 1
        )  # as if all had been that quick
        (cell,) = bench.measure([request], time.monotonic() + seconds)
    assert cell.result.fault is Fault.STALLED


def test_a_deadline_ends_a_hang_without_blaming_the_cell(inject):
    inject("time", "time.sleep(1000)")
    assert measure(BAD, deadline=time.monotonic() + 6) == {}


def test_an_output_left_unwritten_is_wrong(inject):
    nothing = "types.SimpleNamespace(enqueue=lambda queue, _: pyopencl.enqueue_marker(queue))"
    inject("multiply", f"import pyopencl, types; return [{nothing}]", "driver.operator.Gemm")
    results = measure(GOOD, BAD)  # GOOD leaves the very values that BAD should have
    assert results[BAD].fault is Fault.WRONG
    assert "row 0, column 0" in results[BAD].detail


def test_a_time_of_zero_is_a_failure(inject):
    inject("time", "self.context.duration_us = lambda events: 0")
    assert measure(BAD)[BAD].fault is Fault.WRONG


def test_a_lost_device_raises(inject, tmp_path):
    gone = "import mlgo.opencl.driver.discovery as d; d.all_devices = lambda: 1 / 0"
    inject("time", f"open({str(tmp_path / 'sitecustomize.py')!r}, 'a').write({gone!r}); os.abort()")
    with pytest.raises(DeviceLostError):
        measure(BAD)


def test_a_hung_child_ends_with_its_killed_parent(inject, tmp_path):
    pids = inject("time", "time.sleep(1000)")
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import {__name__} as t; t.measure(t.BAD)"
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2]) as parent:
        while parent.poll() is None and not (pids.exists() and pids.read_text()):
            time.sleep(0.1)
        os.kill(parent.pid, signal.SIGKILL)
    for _ in range(100):
        if not alive(pids.read_text().strip()):
            return
        time.sleep(0.1)
    pytest.fail("the child outlived its parent")


def test_invalid_configs_and_huge_problems_have_reasons():
    assert measure(GOOD, label="native[9 4 4]")[GOOD].fault is Fault.INVALID
    with closing(KernelBench(BenchOptions())) as bench:
        assert bench.obstacle(Problem(32768, 65536, 384, dtype="f16"))
        assert bench.obstacle(GOOD) is None
        assert "only f32, f16, qasymm8" in bench.obstacle(Problem(8, 8, 8, dtype="bf16"))
        row, taller = Problem(1, 8, 8), Candidate("reshaped-only-rhs[8 8 4 16 1 0 0]")
        assert bench.form(row, taller) == bench.form(row, LABEL)
        assert bench.form(GOOD, taller) != bench.form(GOOD, LABEL)
