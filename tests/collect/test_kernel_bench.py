"""Our Bench on a real device, with faults injected into the driver of its real worker processes."""

import math
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from mlgo import MlgoError, Problem
from mlgo.benches.base import DeviceLostError, Request, Timeouts
from mlgo.benches.opening import open_bench
from mlgo.collect.collect import collect
from mlgo.gemm.config import Candidate
from mlgo.options import BenchOptions
from mlgo.store.records import Fault, Timing, Usage
from tests.collect.driver import BAD_BATCHES
from tests.fixtures.board import wait_until

LABEL = Candidate("reshaped-only-rhs[4 8 4 1 0 0 0]")
GOOD, BAD, AFTER = Problem(16, 16, 16, b=4), Problem(16, 16, 16, b=BAD_BATCHES), Problem(32, 16, 16)


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Adds a line of code, which may use the module `driver`, to the start of every worker process."""
    (file := tmp_path / "sitecustomize.py").write_text("import os, time\nfrom tests.collect import driver\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # so that no binary is kept from another test
    return lambda code: file.write_text(f"{file.read_text()}{textwrap.dedent(code)}\n")


@pytest.fixture
def inject(driver, tmp_path):
    """Runs `action` at every "build", or at every "launch" of BAD. Gives the file of the pids that did."""

    def inject(moment, action="pass"):
        driver(f"""
            def action(m0=None):
                with open({str(tmp_path / "pids")!r}, "a") as pids:
                    print(os.getpid(), file=pids)
                tries = len(open({str(tmp_path / "pids")!r}).readlines())
                {action}
            driver.on_{moment}(action)
        """)
        return tmp_path / "pids"

    return inject


def opened(**timeouts):
    return closing(open_bench(BenchOptions(), timeouts=Timeouts(**timeouts)))


def measure(*problems, deadline=math.inf, label=LABEL, **timeouts):
    with opened(**timeouts) as bench:
        cells = bench.measure([Request(problem, Candidate(label)) for problem in problems], deadline)
        return {cell.problem: cell.result for cell in cells}


def with_m0(*sizes):
    return [Candidate(f"reshaped-only-rhs[{m0} 2 2 1 0 0 0]") for m0 in sizes]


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


def test_a_gpu_is_timed_warm_behind_a_gate_while_its_builds_run(driver):
    driver("driver.be_a_gpu()")
    driver("driver.report_times(lambda gated, warm: 1000 if gated and warm else 3000)")
    requests = [Request(Problem(4, 4, k), label) for k in (2, 8) for label in with_m0(2, 3, 4)]
    with opened() as bench:
        cells = list(bench.measure(requests, math.inf))
    assert sorted((c.problem, c.candidate) for c in cells) == [(r.problem, r.candidate) for r in requests]
    assert {cell.result.samples_us for cell in cells} == {(1, 1, 1)}


def test_many_cells_take_few_exchanges(monkeypatch):
    sent, dump = [], pickle.dump
    with opened() as bench:
        list(bench.measure([Request(GOOD, LABEL)], math.inf))
        monkeypatch.setattr(pickle, "dump", lambda call, file: sent.append(call) or dump(call, file))
        cells = list(bench.measure([Request(Problem(m, 16, 16), LABEL) for m in range(2, 202)], math.inf))
    assert [isinstance(cell.result, Timing) for cell in cells] == [True] * 200
    assert 0 < len(sent) < 40


def test_a_later_run_needs_no_build_and_survives_a_binary_that_does_not_load(driver, inject):
    driver("driver.be_a_gpu()")
    pids = inject("build")
    assert [isinstance(measure(GOOD)[GOOD], Timing) for _ in range(2)] == [True, True]
    assert len(pids.read_text().split()) == 3  # one build, and each run's timer falls back on the source


@pytest.mark.parametrize(("load_s", "builds_needed"), [(0, 1), (0.5, 2)])
def test_builds_start_ahead_unless_a_kept_one_loads_quickly(driver, inject, load_s, builds_needed):
    driver(f"driver.be_a_gpu(); driver.load_binaries_in({load_s})")
    pids = inject("build")
    for _ in range(2):
        with opened() as bench:
            bench.prepare([GOOD, AFTER], [LABEL], math.inf)
            assert bench.build_wait_s(Request(GOOD, LABEL)) == 0
    assert len(pids.read_text().split()) == builds_needed


def test_a_needed_build_goes_before_those_that_are_only_foreseen(driver, tmp_path):
    order, queued = tmp_path / "order", tmp_path / "queued"
    driver(f"""
        def fail_once_all_are_queued(m0):
            print(m0, end="", file=open({str(order)!r}, "a"), flush=True)
            while not os.path.exists({str(queued)!r}):
                time.sleep(0.01)
            return True
        driver.on_build(fail_once_all_are_queued)
        driver.be_a_gpu(memory_bytes=1 << 30)  # which has room for one builder
    """)
    with opened() as bench:
        bench.prepare([GOOD], with_m0(1))
        wait_until(order.exists)  # so the builder is held while the others are queued
        bench.prepare([GOOD], with_m0(2, 3, 4))
        for _ in bench.measure([Request(GOOD, c) for c in (*with_m0(4, 5), Candidate("invalid"))], math.inf):
            queued.touch()  # the invalid cell comes first, since it needs no build
        wait_until(lambda: len(order.read_text()) == 5)
    assert order.read_text() == "14523"


def test_a_clear_loser_is_run_once():
    with opened() as bench:
        (cell,) = bench.measure([Request(Problem(512, 512, 512), LABEL, cutoff_us=1)], math.inf)
    assert len(cell.result.samples_us) == 1


def test_a_crash_in_a_batch_is_traced_to_its_cell_and_loses_no_other(inject):
    pids = inject("launch", "import ctypes; ctypes.string_at(0)")
    results = measure(GOOD, BAD, AFTER)
    assert (results[BAD].fault, "Segmentation fault" in results[BAD].detail) == (Fault.CRASH, True)
    assert isinstance(results[GOOD], Timing)
    assert isinstance(results[AFTER], Timing)
    assert len(set(pids.read_text().split())) == 3  # in the batch, and then twice alone


@pytest.mark.parametrize("moment", ["build", "launch"])
def test_a_python_error_in_a_child_is_raised_and_not_stored(inject, store, moment):
    inject(moment, "{}['missing']")
    with (
        opened() as bench,
        pytest.raises(MlgoError, match=r"KeyError .* at .*sitecustomize.py:\d+: 'missing'"),
    ):
        collect(bench, store, {BAD: Usage()}, max_measurements=1)
    assert list(store.cells(1)) == []


def test_a_single_crash_is_forgiven(inject):
    inject("launch", "if tries == 1: os.abort()")
    assert isinstance(measure(BAD)[BAD], Timing)


def test_a_hung_kernel_is_timed_out_and_the_run_goes_on(inject):
    pids = inject("launch", "time.sleep(1000)")
    measure(GOOD)  # so that the short limit below is not spent on a build
    results = measure(BAD, AFTER, cell_s=3)
    assert results[BAD].fault is Fault.TIMEOUT
    assert isinstance(results[AFTER], Timing)
    assert not any(map(alive, pids.read_text().split()))


@pytest.mark.parametrize(
    ("action", "fault"), [("time.sleep(1000)", Fault.STALLED), ("os.abort()", Fault.CRASH)]
)
def test_a_build_that_hangs_or_crashes_is_a_failure(inject, action, fault):
    inject("build", action)
    assert measure(BAD, build_s=2)[BAD].fault is fault


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has an affinity")
def test_builds_keep_to_the_cores_that_the_process_may_use(inject):
    pids, cores = inject("build", "return True"), os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        with opened() as bench:
            cells = list(bench.measure([Request(GOOD, label) for label in with_m0(2, 3, 4)], math.inf))
    finally:
        os.sched_setaffinity(0, cores)
    assert [cell.result.fault for cell in cells] == [Fault.BUILD] * 3
    assert len(set(pids.read_text().split())) == 1


@pytest.mark.parametrize(("moment", "seconds"), [("launch", 1), ("launch", math.inf), ("build", 3)])
def test_an_overdue_cell_stalls_whether_or_not_the_deadline_comes_first(driver, inject, moment, seconds):
    driver("driver.be_a_gpu()")  # whose builds are expected to be quick
    inject(moment, "time.sleep(1000)")
    with opened(overdue_s=1) as bench:
        if moment == "launch":
            bench.prepare([BAD], [LABEL], math.inf)
        (cell,) = bench.measure([Request(BAD, LABEL, slowest_s=0.01)], time.monotonic() + seconds)
    assert cell.result.fault is Fault.STALLED


def test_a_deadline_ends_a_hang_without_blaming_the_cell(inject):
    inject("launch", "time.sleep(1000)")
    assert measure(BAD, deadline=time.monotonic() + 6) == {}


def test_an_output_left_unwritten_is_wrong(inject):
    inject("launch", "return True")
    results = measure(GOOD, BAD)  # GOOD leaves the very values that BAD should have
    assert results[BAD].fault is Fault.WRONG
    assert "row 0, column 0" in results[BAD].detail


def test_a_time_of_zero_is_a_failure(driver):
    driver("driver.report_times(lambda *_: 0)")
    result = measure(GOOD)[GOOD]
    assert (result.fault, "zero" in result.detail) == (Fault.WRONG, True)


def test_a_lost_device_raises(inject, tmp_path):
    gone = "driver.cl.get_platforms = list"
    inject("launch", f"open({str(tmp_path / 'sitecustomize.py')!r}, 'a').write({gone!r}); os.abort()")
    with pytest.raises(DeviceLostError):
        measure(BAD)


def test_a_hung_child_ends_with_its_killed_parent(inject, tmp_path):
    pids = inject("launch", "time.sleep(1000)")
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
    with opened() as bench:
        huge, other_type = Problem(32768, 65536, 384, dtype="f16"), Problem(8, 8, 8, dtype="bf16")
        row, taller = Problem(1, 8, 8), Candidate("reshaped-only-rhs[8 8 4 16 1 0 0]")
        found = bench.inspect(dict.fromkeys((huge, other_type, row, GOOD), (LABEL, taller)))
    assert found[huge].obstacle
    assert found[GOOD].obstacle is None
    assert "only f32, f16, qasymm8" in found[other_type].obstacle
    assert found[row].forms[taller] == found[row].forms[LABEL]
    assert found[GOOD].forms[taller] != found[GOOD].forms[LABEL]


def test_a_heat_waits_for_its_builds_and_then_runs_in_order(driver):
    labels = [Candidate(f"native[{m0} 2 3]") for m0 in (3, 5, 7)]
    heat = [Request(Problem(16, 16, 16), label, heat=1) for label in labels]
    with closing(open_bench(BenchOptions())) as bench:
        list(bench.measure(heat[1:2], math.inf))
        cells = list(bench.measure([*heat, replace(heat[1], heat=2)], math.inf))
    assert [(cell.heat, cell.candidate) for cell in cells] == [(2, labels[1]), *((1, c) for c in labels)]
