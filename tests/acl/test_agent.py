"""The agent on real ACL: what it times, what it survives, and what it refuses."""

import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mlgo import MlgoError, Problem
from mlgo.benches.acl import jobs
from mlgo.benches.acl.shell import Limits
from mlgo.benches.base import Request
from mlgo.gemm.config import ACL_DEFAULT, Candidate
from mlgo.gemm.layers import SIGNED, Conv, Dense, Lowered
from mlgo.store.records import Fault, Timing
from tests.fixtures.board import wait_until

RAGGED, LONG = Problem(37, 51, 70, b=2), Problem(8192, 4096, 8192)
ONLY_RHS = "reshaped-only-rhs[4 4 4 2 1 0 0]"


def measure(bench, *candidates, problem=RAGGED, deadline=math.inf, **more):
    requests = [Request(problem, Candidate(label), **more) for label in candidates]
    return [cell.result for cell in bench.measure(requests, deadline)]


def inspection(bench, problem, *candidates):
    return bench.inspect({problem: list(map(Candidate, candidates))})[problem]


@pytest.mark.parametrize("link", ["local", "ssh", "adb"])
def test_times_cells_from_one_process_and_leaves_nothing(acl, board, link, request, open_agent):
    flags = request.getfixturevalue(link)
    bench = open_agent(**flags)
    (pid,) = board.agents()
    setup = bench.describe().setup
    assert (setup.kernels[0], setup.ip, setup.reader) == ("v", "g710", "acl")
    own, ours = measure(bench, ACL_DEFAULT, ONLY_RHS)
    for samples in own.samples_us, ours.samples_us:  # slow runs, as on a busy machine, get fewer
        assert len(samples) == 5 or (len(samples) >= 3 and sum(samples) >= 5000)
    assert board.agents() == [pid]
    bench.close()
    board.assert_tidy()
    assert not flags or board.connections() == 1


@pytest.mark.parametrize(
    ("dtype", "candidates"),
    [
        (
            "f32",
            [
                "reshaped[4 4 4 2 2 1 1 1 0]",
                "reshaped[4 4 4 1 1 0 0 0 1]",
                "reshaped-only-rhs[3 4 4 0 1 1 1]",
            ],
        ),
        ("f16", ["reshaped-only-rhs[4 8 2 64 0 0 0]"]),
        ("qasymm8", ["native[2 4 8]", "reshaped-only-rhs[4 4 16 2 1 1 0]"]),
    ],
)
def test_every_type_and_strategy_runs_as_asked_with_the_right_product(open_agent, dtype, candidates):
    results = measure(open_agent(), *candidates, problem=Problem(37, 51, 70, b=2, dtype=dtype))
    assert [type(result) for result in results] == [Timing] * len(candidates), results


def test_signed_layers_keep_acls_strategy_and_take_the_files_config(open_agent):
    bench, problem = open_agent(), Problem(37, 51, 70, dtype="qasymm8")
    bench.use_layers([Lowered(Dense(name="a", dtype=SIGNED, rows=37, inputs=70, outputs=51), problem)])
    assert inspection(bench, problem, "native[2 4 8]").forms == {}
    ignored, obeyed = measure(bench, "native[2 4 8]", "reshaped-only-rhs[4 4 16 2 1 1 0]", problem=problem)
    assert (ignored.fault, type(obeyed)) == (Fault.INVALID, Timing)


@pytest.mark.parametrize(("dtype", "activation"), [("f32", "clip"), ("f16", "tanh"), ("qasymm8", "relu")])
@pytest.mark.parametrize("side", [1, 3])
def test_the_gemm_of_a_convolution_runs_as_asked_with_the_right_product(open_agent, dtype, activation, side):
    sizes = {
        "size": (4 + side, 2 + side),
        "output_size": (5, 3),
        "kernel": (side, side),
        "inputs": 9,
        "outputs": 21,
    }
    layer = Conv(name="a", dtype=dtype, batch=2, layout="nhwc", activation=activation, **sizes)
    bench, problem = open_agent(), Problem(15, 21, 9 * side * side, b=2, dtype=dtype)
    bench.use_layers([Lowered(layer, problem)])
    (result,) = measure(bench, "reshaped-only-rhs[4 4 4 2 1 1 0]", problem=problem)
    assert isinstance(result, Timing), result


def test_a_silent_fallback_is_not_timed_as_the_candidate(open_agent):
    (result,) = measure(open_agent(), "reshaped-only-rhs[9 4 4 1 1 1 0]")
    assert (result.fault, result.detail[:8]) == (Fault.INVALID, "ACL ran ")


def test_a_clear_loser_gets_one_sample(open_agent):
    (result,) = measure(open_agent(), ONLY_RHS, cutoff_us=0.5)
    assert len(result.samples_us) == 1


def test_builds_are_shared_and_kept_and_a_wrong_product_is_caught(open_agent, tmp_path, monkeypatch):
    open_agent().close()
    cache = tmp_path / "mlgo" / "acl"
    shutil.copytree(Path(os.environ["XDG_CACHE_HOME"], "mlgo/acl"), cache, ignore=lambda *_: ["programs"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def built(candidate, problem):
        before = {path: path.stat().st_mtime_ns for path in cache.glob("programs/*")}
        bench = open_agent()
        (result,) = measure(bench, candidate, problem=problem)
        bench.close()
        return result, [
            path for path in cache.glob("programs/*") if before.get(path) != path.stat().st_mtime_ns
        ]

    assert built(ONLY_RHS, Problem(64, 64, 64))[1]
    assert not built(ONLY_RHS, Problem(32, 128, 48))[1]  # ACL's options differ, in RHS_HEIGHT
    # These two differ in their multiply alone, so the one can be made to stand for the other.
    _, (wide,) = built("reshaped-only-rhs[4 4 4 4 1 0 0]", Problem(64, 64, 64))
    _, (wider,) = built("reshaped-only-rhs[4 4 4 8 1 0 0]", Problem(64, 64, 64))
    shutil.copy(wide, wider)
    assert built("reshaped-only-rhs[4 4 4 8 1 0 0]", Problem(64, 64, 64))[0].fault is Fault.WRONG
    wider.write_bytes(b"damaged")
    assert isinstance(built("reshaped-only-rhs[4 4 4 8 1 0 0]", Problem(64, 64, 64))[0], Timing)


def test_a_failed_build_and_a_crash_cost_only_their_cells(open_agent):
    results = measure(
        open_agent(), "reshaped[4 1 4 1 1 0 0 1 0]", "reshaped-only-rhs[4 0 4 1 1 1 0]", ONLY_RHS
    )
    assert [getattr(result, "fault", None) for result in results] == [Fault.BUILD, Fault.CRASH, None]


def test_a_crash_that_was_not_the_cells_costs_nothing(board, open_agent):
    bench = open_agent()
    measure(bench, ONLY_RHS)
    os.kill(*board.agents(), signal.SIGKILL)
    assert isinstance(measure(bench, ONLY_RHS)[0], Timing)


def test_a_deadline_stops_a_job_which_fails_only_if_it_was_overdue(open_agent):
    bench = open_agent(limits=Limits(grace_s=0, usual_build_s=0))
    measure(bench, ONLY_RHS)
    assert measure(bench, ONLY_RHS, problem=LONG, deadline=time.monotonic() + 0.9) == []
    measure(bench, ONLY_RHS)
    (overdue,) = measure(bench, ONLY_RHS, problem=LONG, deadline=time.monotonic() + 2, slowest_s=0.001)
    assert overdue.fault is Fault.STALLED
    assert isinstance(measure(bench, ONLY_RHS)[0], Timing)


def test_a_killed_collector_leaves_nothing_on_the_device(acl, board, ssh):
    script = f"""if True:
        from mlgo import Problem
        from mlgo.benches.base import Request
        from mlgo.benches.opening import open_bench
        from mlgo.gemm.config import Candidate
        from mlgo.options import BenchOptions
        bench = open_bench(BenchOptions(acl={str(acl)!r}, ssh="board", ip="g710"))
        input("open\\n")
        list(bench.measure([Request({LONG!r}, Candidate({ONLY_RHS!r}))], float("inf")))"""

    def resident_bytes():
        (agent,) = board.agents()
        return int(Path(f"/proc/{agent}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as collector:
        try:
            assert collector.stdout.readline() == b"open\n"
            idle = resident_bytes()
            collector.stdin.write(b"\n")
            wait_until(lambda: resident_bytes() > idle + 4 * LONG.n * LONG.k)  # so the job has begun
        finally:
            collector.kill()
    board.assert_tidy()


def test_growing_memory_restarts_it(board, open_agent):
    bench = open_agent(limits=Limits(most_growth=1))
    before = board.agents()
    assert isinstance(measure(bench, ONLY_RHS)[0], Timing)
    assert not set(before) & set(board.agents())


def test_a_dropped_link_costs_no_cell(acl, board, ssh, open_agent):
    bench = open_agent(**ssh)
    os.kill(int(board.links.read_text()), signal.SIGKILL)
    assert isinstance(measure(bench, ONLY_RHS)[0], Timing)
    assert board.connections() == 2
    wait_until(lambda: len(board.agents()) == 1)


def test_asks_acl_for_the_name_and_says_where_a_target_stands_in(open_agent):
    forced = open_agent(ip="g71").describe()
    if tuple(map(int, re.findall(r"\d+", forced.setup.kernels))) < (25, 1):
        own = open_agent(ip=None).describe()
        assert (own.remarks[0].startswith("ACL will look up 'midgard'"), own.cautions) == (True, [])
        assert own.setup != forced.setup
    else:
        with pytest.raises(MlgoError, match=r"5th Gen.*--ip"):
            open_agent(ip=None)
    (caution,) = forced.cautions
    assert (
        caution.index("default_init")
        < caution.index("set_target(GPUTarget::G71)")
        < caution.index("configure")
    )
    with pytest.raises(MlgoError, match="knows no such GPU"):
        open_agent(ip="g925")


def test_the_leads_are_one_step_from_acls_choice(open_agent):
    bench, problem = open_agent(), Problem(196, 256, 512)
    found = inspection(bench, problem, ACL_DEFAULT)
    own, leads = found.forms[ACL_DEFAULT], [lead.config for lead in found.leads]
    assert inspection(bench, problem, own).forms == {Candidate(own): own}
    assert len(leads) >= 6
    assert all(
        sum(getattr(lead, name) != getattr(own, name) for name in ("m0", "n0", "k0")) <= 1 for lead in leads
    )
    assert 2 * own.n0 in {lead.n0 for lead in leads}


def test_an_agent_compiled_elsewhere_needs_no_compiler(
    acl, board, adb, open_agent, mlgo_cli, monkeypatch, tmp_path
):
    (tmp_path / "phone").mkdir()
    assert "libarm_compute.so" in mlgo_cli("agent", "--acl", acl, "-o", "phone/mlgo-agent").stdout
    monkeypatch.setenv("CXX", "absent++")
    assert isinstance(measure(open_agent(tmp_path / "phone", **adb), ONLY_RHS)[0], Timing)


def test_names_a_driver_on_which_acl_cannot_run(open_agent, monkeypatch, tmp_path):
    import pyopencl

    open_agent().close()
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    with pytest.raises(MlgoError, match="OpenCL has no device"):
        open_agent()
    if not (pocl := list(Path(pyopencl.__file__).parent.glob(".libs/libpocl*"))):
        pytest.skip("pip's PoCL is not installed")
    (tmp_path / "pocl.icd").write_text(f"{pocl[0]}\n")
    with pytest.raises(MlgoError, match=r"no non-uniform work-groups.*libmali"):
        open_agent()


def test_the_same_layer_under_another_name_is_one_job():
    a, b = (jobs.layer_function(Dense(name=name, rows=1, inputs=2, outputs=3)) for name in "ab")
    assert a == b != jobs.layer_function(Dense(name="a", rows=1, inputs=2, outputs=3, activation="relu"))
