import html
import json
import math
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing

import pytest

from mlgo import MlgoError, Problem
from mlgo.benches.acl import shell
from mlgo.benches.acl import shell as device
from mlgo.benches.acl.bench import open_acl_bench
from mlgo.benches.acl.programs import bench as bench_module
from mlgo.benches.base import DeviceLostError, Request
from mlgo.cli.app import app
from mlgo.gemm.config import Candidate
from mlgo.options import BenchOptions
from mlgo.store.records import Fault, Timing
from mlgo.store.store import Store

ONLY_RHS = "reshaped-only-rhs[4 4 4 2 1 0 0]"
GOOD, BAD = Problem(196, 64, 64, b=4), Problem(77, 77, 77)
everywhere = pytest.mark.parametrize("link", ["local", "ssh", "adb"], indirect=True)
remote = pytest.mark.parametrize("link", ["ssh", "adb"], indirect=True)


@pytest.fixture
def link(request):
    return request.getfixturevalue(request.param)


def opened(board, **options):
    return closing(open_acl_bench(str(board.folder), BenchOptions(**options)))


def results(bench, *problems, candidate=ONLY_RHS, deadline=math.inf):
    return [
        cell.result for cell in bench.measure([Request(p, Candidate(candidate)) for p in problems], deadline)
    ]


@everywhere
def test_times_a_cell_over_one_connection_and_leaves_nothing(board, link):
    with opened(board, **link) as bench:
        assert (bench.setup.device, bench.setup.ip) == ("Mali-G610 r0p0", "g610")
        assert (bench.setup.kernels, bench.setup.reader) == ("v52.3.0", "acl")
        (timing,) = results(bench, GOOD, candidate="reshaped[4 4 4 2 2 1 1 1 0]")
    # The recorded multiply plus the recorded packing of the left operand.
    assert timing.samples_us == pytest.approx((1872.3, 1900.4, 1828.3, 1995.6))
    assert timing.time_us == pytest.approx(1886.35)
    assert not link or board.connections() == 1
    board.assert_tidy()


@pytest.mark.parametrize(
    ("dtype", "candidate", "program", "arguments"),
    [
        ("f32", "reshaped-only-rhs[8 4 4 32 1 1 0]", "gemm_reshaped_rhs_only", "5,4,4,7,1,1,0"),
        ("f16", "reshaped-only-rhs[2 8 4 0 0 1 1]", "gemm_reshaped_rhs_only", "2,8,4,3,0,1,1"),
        ("f32", "reshaped[8 4 4 4 2 1 0 1 0]", "gemm_reshaped", "8,4,4,1,2,1,0,1,0"),
        ("f32", "native[8 4 2]", "gemm_native", "5,4,2"),
        ("qasymm8", "reshaped[2 4 16 4 2 1 0 1 0]", "gemmlowp_reshaped", "2,4,16,2,2,1,0,1"),
        (
            "qasymm8",
            "reshaped-only-rhs[4 4 16 2 1 1 0]",
            "gemmlowp_reshaped_rhs_only_fused_output_stage_fixedpoint",
            "4,4,16,2,1,1",
        ),
    ],
)
def test_passes_every_argument_clamped(board, dtype, candidate, program, arguments):
    with opened(board) as bench:
        (cell,) = bench.measure(
            [Request(Problem(5, 30, 9, b=2, dtype=dtype), Candidate(candidate))], math.inf
        )
    assert cell.candidate == candidate
    expected = f"5,30,9,2,{arguments},--type={dtype},--tuner-mode=rapid"
    assert board.calls()[-1][1:] == [f"benchmark_cl_{program}", expected]


@pytest.mark.parametrize(
    ("release", "tail"),
    [
        ({"version": "v19.11"}, ""),
        ({"version": "v21.02"}, ",0,--type=f32"),
        ({"version": "v0.0-unreleased", "unknown": ["--type", "--tuner-mode"]}, ""),
    ],
)
def test_older_programs_get_only_what_they_know(board, release, tail):
    board.play(**release)
    with opened(board) as bench:
        results(bench, GOOD)
        assert board.calls()[-1][2] == f"196,64,64,4,4,4,4,2,1,0{tail}"
        assert (bench.obstacle(Problem(8, 8, 8, dtype="f16")) is None) == bool(tail)
        assert any(label.endswith("1]") for label in bench.candidates("f32", "normal")) == bool(tail)


def test_offers_only_what_the_device_can_time(board):
    board.play(faults={",1,1,1,--type": "rejected"})  # a device with no images
    (board.folder / "benchmark_cl_gemm_reshaped").unlink()
    with opened(board) as bench:
        for dtype in "f32", "qasymm8":
            labels = bench.candidates(dtype, "exhaustive")
            assert bench.default(dtype) in labels
            assert all(label.startswith("reshaped-only-rhs") and label.endswith("0]") for label in labels)
        assert "too large" in bench.obstacle(Problem(30_000, 30_000, 8))


@pytest.mark.parametrize(
    ("fault", "recorded"), [("rejected", Fault.INVALID), ("no_kernel", Fault.BUILD), ("crash", Fault.CRASH)]
)
def test_a_bad_cell_is_a_failure_and_the_next_is_timed(board, fault, recorded):
    board.play(faults={"77,77": fault})
    with opened(board) as bench:
        failure, timing = results(bench, BAD, GOOD)
    assert failure.fault is recorded
    assert isinstance(timing, Timing)


def test_a_dead_gpu_condemns_no_config(board):
    board.play(faults={"77,77": "break"})
    with opened(board) as bench, pytest.raises(DeviceLostError, match="stopped working"):
        results(bench, BAD)


@everywhere
def test_a_hung_program_is_killed_on_the_device(board, link, monkeypatch):
    board.play(faults={"77,77": "hang"})
    with opened(board, **link) as bench:
        monkeypatch.setattr(bench_module, "_START_S", 1)
        failure, timing = results(bench, BAD, GOOD)
    assert failure.fault is Fault.TIMEOUT
    assert isinstance(timing, Timing)
    board.assert_tidy()


def test_a_hang_that_outlasts_the_deadline_has_stalled(board, monkeypatch):
    monkeypatch.setattr(shell, "GRACE_S", 0.2)
    monkeypatch.setattr(bench_module, "_USUAL_START_S", 0)
    board.play(faults={"77,77": "hang"})
    with opened(board) as bench:
        (cell,) = bench.measure([Request(BAD, Candidate(ONLY_RHS), slowest_s=0.1)], time.monotonic() + 0.5)
    assert cell.result.fault is Fault.STALLED


@everywhere
def test_the_deadline_stops_a_program_but_keeps_the_connection(board, link, monkeypatch):
    monkeypatch.setattr(shell, "GRACE_S", 0.2)
    board.play(faults={"77,77": "hang"})
    with opened(board, **link) as bench:
        assert results(bench, BAD, GOOD, deadline=time.monotonic() + 0.3) == []
        assert isinstance(results(bench, GOOD)[0], Timing)
    assert not link or board.connections() == 1
    board.assert_tidy()


def test_a_killed_collector_leaves_nothing_on_the_device(board, ssh):
    board.play(faults={"77,77": "hang"})
    script = f"""
from mlgo.benches.acl.opening import open_acl_bench
from mlgo.benches.acl.programs.bench import *
bench = open_acl_bench({str(board.folder)!r}, BenchOptions(ssh="board"))
print(flush=True)
list(bench.measure([Request({BAD!r}, Candidate({ONLY_RHS!r}))], math.inf))"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as collector:
        collector.stdout.readline()
        while "77,77" not in board.calls()[-1][2] and collector.poll() is None:
            time.sleep(0.02)
        assert collector.poll() is None
        collector.kill()
    board.assert_tidy()


@remote
def test_a_dropped_link_costs_no_cell(board, link):
    board.play(faults={"77,77": "drop"})
    with opened(board, **link) as bench:
        assert [type(result) for result in results(bench, BAD, GOOD)] == [Timing, Timing]
    assert board.connections() == 2
    board.assert_tidy()


def test_a_cell_that_always_drops_the_link_is_a_crash(board, adb):
    board.play(faults={"77,77": "drop always"})
    with opened(board, **adb) as bench:
        failure, timing = results(bench, BAD, GOOD)
    assert failure.fault is Fault.CRASH
    assert isinstance(timing, Timing)
    board.assert_tidy()


def test_a_link_that_stays_down_loses_the_device(board, adb, monkeypatch):
    monkeypatch.setattr(shell, "_RECONNECT_PAUSES_S", (0, 0.01))
    board.play(faults={"77,77": "drop"})
    with opened(board, **adb) as bench:
        (board.bin / "adb").unlink()
        board.install("adb", "echo 'adb: device offline' >&2; exit 1")
        with pytest.raises(DeviceLostError, match="device offline"):
            results(bench, BAD)
    os.kill(int(board.calls()[-1][0]), 9)  # out of reach, it would run until its limit


def test_a_nameless_gpu_needs_an_ip(board):
    if os.path.exists("/sys/class/misc/mali0"):
        pytest.skip("this machine's Mali would be found")
    board.install("clinfo", "exit 1")
    with pytest.raises(MlgoError, match="--ip"):
        opened(board)
    with opened(board, ip="g76") as bench:
        assert bench.setup.ip == "g76"
        assert "could not be read" in bench.remarks[0]
    board.install("dumpsys", "echo 'GLES: ARM, Mali-G78, OpenGL ES 3.2 v1.r32p1'")
    with opened(board) as bench:
        assert bench.setup.ip == "g78"
        assert "came from Android's graphics driver" in bench.remarks[-1]
    real = shutil.which("cat")
    board.install(
        "cat",
        f'[ "$1" = /sys/class/misc/mali0/device/gpuinfo ] && echo Mali-G610 4 cores || exec {real} "$@"',
    )
    with opened(board) as bench:
        assert (bench.setup.ip, "came from the kernel driver" in bench.remarks[-1]) == ("g610", True)


@pytest.mark.parametrize(("version", "ip"), [("v24.11", "valhall"), ("v52.3.0", "mali-lodx-r0p0")])
def test_the_name_goes_by_acls_release(board, version, ip):
    board.install("clinfo", "echo 'Device #0: Mali-LODX r0p0'")
    board.play(version=version)
    with opened(board) as bench:
        assert bench.setup.ip == ip
        assert ("ignore every file" in bench.remarks[0]) == (ip != "valhall")


@pytest.mark.parametrize(
    ("governor", "lowest", "warns"),
    [("simple_ondemand", 3, True), ("simple_ondemand", 9, False), ("performance", 3, False)],
)
def test_a_clock_that_is_not_fixed_reaches_the_terminal_and_the_report(
    board, tmp_path, monkeypatch, capsys, governor, lowest, warns
):
    for name, rule in ("dmc", "dmc_ondemand"), ("fb000000.gpu", governor):
        (tmp_path / name).mkdir()
        for file, value in {
            "governor": rule,
            "min_freq": lowest if "gpu" in name else 3,
            "max_freq": 9,
        }.items():
            (tmp_path / name / file).write_text(f"{value}\n")
    monkeypatch.setattr(device, "_DEVFREQ", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.csv").write_text("196,64,64,4\n")
    for line in (
        ["collect", "s.csv", "--acl", str(board.folder), "--max-measurements", "2"],
        ["train"],
        ["report"],
    ):
        app(line, standalone_mode=False)
    told, page = capsys.readouterr().err, html.unescape((tmp_path / "report.html").read_text())
    command = f"echo performance > {tmp_path}/fb000000.gpu/governor"
    assert (command in told, command in page, "dmc_ondemand" in told) == (warns, warns, False)
    assert (tmp_path / "fb000000.gpu/governor").read_text() == f"{governor}\n"


def test_says_why_it_cannot_start(board, adb):
    for directory, options, message in (
        (board.folder / "absent", {}, "cannot work in .*absent"),
        (board.bin, {}, "none of ACL's benchmark programs"),
        (board.folder, {"adb": "OTHER"}, "device 'OTHER' not found"),
        (board.folder, {"ssh": "-V"}, "does not name a device"),
        (board.folder, {"ssh": "board", **adb}, "not both"),
        (board.folder, {"ip": "5th Gen"}, "cannot be an ip"),
    ):
        with pytest.raises(MlgoError, match=message):
            open_acl_bench(str(directory), BenchOptions(**options))
    (board.folder / "broken").touch()
    with pytest.raises(MlgoError, match="Failed to create OpenCL context"):
        opened(board)
    board.assert_tidy()


@pytest.mark.skipif("MLGO_ACL_DIR" not in os.environ, reason="MLGO_ACL_DIR does not name a build of ACL")
@pytest.mark.parametrize("link", ["local", "ssh"], indirect=True)
def test_real_acl(link):
    with closing(open_acl_bench(os.environ["MLGO_ACL_DIR"], BenchOptions(ip="g710", **link))) as bench:
        for dtype in "f32", "qasymm8":
            (timing,) = results(bench, Problem(3, 50, 70, b=2, dtype=dtype), candidate=bench.default(dtype))
            assert len(timing.samples_us) == 5
        (rejected,) = results(bench, GOOD, candidate="reshaped-only-rhs[9 4 4 1 1 1 0]")
        assert rejected.fault is Fault.INVALID
        (unbuilt,) = results(bench, Problem(64, 64, 64, dtype="qasymm8"))
        assert unbuilt.fault is Fault.BUILD


def test_from_a_board_to_a_file_that_acl_obeys(board, ssh, tmp_path, mlgo_cli):
    (tmp_path / "shapes.csv").write_text("m,n,k,b\n196,64,64,4\n1,256,128,1\n128,192,256,1\n")
    collect = "collect", "shapes.csv", "--acl", board.folder, "--ssh", "board", "--max-measurements", 8
    assert "ACL will look up 'g610'" in mlgo_cli(*collect).stderr
    mlgo_cli(*collect)
    with Store(tmp_path / "timings.db") as store:
        assert len(list(store.cells(*store.setups()))) >= 16  # the second run measured only new cells
    mlgo_cli("train")
    done = mlgo_cli("export", "heuristics.mlgo")
    assert "MLGOTuningFilePath" in done.stdout
    assert "stand-in" not in done.stdout + done.stderr
    report = json.loads(mlgo_cli("check", "heuristics.mlgo", "--json").stdout)
    assert {(finding["ip"], finding["effect"]) for finding in report["findings"]} == {("g610", "clamped")}
    board.assert_tidy()
