"""The way to a board and back, and what is said of the device. The agent is a fake, so these need no ACL."""

import html
import json
import math
import os
import shlex
import shutil
import signal
import sys
import time
from contextlib import closing

import pytest

from mlgo import MlgoError, Problem
from mlgo.benches.acl.bench import open_acl_bench
from mlgo.benches.acl.shell import Limits
from mlgo.benches.base import DeviceLostError, Request
from mlgo.benches.opening import open_bench
from mlgo.gemm.config import Candidate
from mlgo.gemm.layers import Dense, Lowered
from mlgo.options import BenchOptions
from mlgo.store.records import Fault, Timing
from mlgo.store.store import Store

ONLY_RHS = Candidate("reshaped-only-rhs[4 4 4 2 1 0 0]")
GOOD, BAD = Problem(196, 64, 64, b=4), Problem(77, 77, 77)
everywhere = pytest.mark.parametrize("link", ["local", "ssh", "adb"], indirect=True)
remote = pytest.mark.parametrize("link", ["ssh", "adb"], indirect=True)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def link(request):
    return request.getfixturevalue(request.param)


def opened(board, **options):
    return closing(open_bench(BenchOptions(acl=str(board.folder), **options)))


def results(bench, *problems, deadline=math.inf):
    return [cell.result for cell in bench.measure([Request(p, ONLY_RHS) for p in problems], deadline)]


def inspection(bench, problem):
    return bench.inspect({problem: ()})[problem]


@everywhere
def test_times_a_cell_over_one_connection_and_leaves_nothing(board, link):
    with opened(board, **link) as bench:
        setup = bench.describe().setup
        (timing,) = results(bench, GOOD)
    assert (setup.device, setup.ip, setup.kernels, setup.reader) == (
        "Mali-G610 r0p0",
        "g610",
        "v52.3.0",
        "acl",
    )
    assert timing.time_us == 100
    assert not link or board.connections() == 1
    board.assert_tidy()


@pytest.mark.parametrize("able", [True, False])
def test_offers_only_what_the_device_can_time(board, able):
    board.play(images=able, half=able)
    with opened(board) as bench:
        offer = inspection(bench, GOOD).offer
        assert offer.default in offer.levels["exhaustive"]
        assert any(label.endswith("1]") for label in offer.levels["exhaustive"]) == able
        assert (inspection(bench, Problem(8, 8, 8, dtype="f16")).obstacle is None) == able


@pytest.mark.parametrize("constant", [True, False])
def test_an_image_is_timed_only_for_constant_weights(board, constant):
    board.play(images=True)
    image, plain = (Candidate(f"reshaped-only-rhs[4 4 4 1 1 1 {flag}]") for flag in (1, 0))
    layer = Dense(name="scores", rows=GOOD.m, inputs=GOOD.k, outputs=GOOD.n, constant=constant)
    with opened(board) as bench:
        bench.use_layers([Lowered(layer, GOOD)])
        forms = bench.inspect({GOOD: [image, plain]})[GOOD].forms
    assert (image in forms, plain in forms) == (constant, True)


def test_a_problem_too_large_for_acl_or_for_the_device_is_skipped(board):
    board.install("cat", "echo 'MemTotal: 1000000 kB'")
    with opened(board) as bench:
        assert "too large for ACL" in inspection(bench, Problem(30_000, 30_000, 8)).obstacle
        assert "half of the device's memory" in inspection(bench, Problem(12_000, 12_000, 8)).obstacle


def test_a_dead_gpu_condemns_no_config(board):
    board.play(faults={BAD.m: "break"})
    with opened(board) as bench, pytest.raises(DeviceLostError, match="OpenCL has no device"):
        results(bench, BAD)


@everywhere
def test_a_job_that_runs_past_its_limit_costs_only_its_cell(board, link):
    board.play(faults={BAD.m: "overrun"})
    with opened(board, **link) as bench:
        failure, timing = results(bench, BAD, GOOD)
    assert failure.fault is Fault.TIMEOUT
    assert isinstance(timing, Timing)
    board.assert_tidy()


@everywhere
def test_the_deadline_stops_a_job_but_keeps_the_connection(board, link):
    board.play(faults={BAD.m: "overrun"})
    with opened(board, **link) as bench:
        assert (
            results(bench, BAD, GOOD, deadline=time.monotonic() + 30) == []
        )  # sooner than a job's own limit
        assert isinstance(results(bench, GOOD)[0], Timing)
    assert not link or board.connections() == 1
    board.assert_tidy()


@remote
def test_a_link_that_drops_during_a_job_costs_no_cell(board, link):
    board.play(faults={BAD.m: "drop"})
    with opened(board, **link) as bench:
        assert [type(result) for result in results(bench, BAD, GOOD)] == [Timing, Timing]
    assert board.connections() == 2
    board.assert_tidy()


def test_a_cell_that_always_drops_the_link_is_a_crash(board, adb):
    board.play(faults={BAD.m: "drop always"})
    with opened(board, **adb) as bench:
        failure, timing = results(bench, BAD, GOOD)
    assert failure.fault is Fault.CRASH
    assert isinstance(timing, Timing)
    board.assert_tidy()


def test_a_link_that_stays_down_loses_the_device(board, adb):
    board.play(faults={BAD.m: "drop"})
    limits = Limits(reconnect_pauses_s=(0, 0.01))
    with closing(open_acl_bench(str(board.folder), BenchOptions(**adb), limits)) as bench:
        (board.bin / "adb").unlink()
        board.install("adb", "echo 'adb: device offline' >&2; exit 1")
        with pytest.raises(DeviceLostError, match="device offline"):
            results(bench, BAD)
    os.kill(*board.agents(), signal.SIGKILL)  # out of reach, it would run until its limit


@pytest.mark.parametrize("ip", [None, "g610"])
def test_says_what_acl_will_look_up(board, ip):
    with opened(board, ip=ip) as bench:
        description = bench.describe()
    assert (description.remarks, description.cautions) == (["ACL will look up 'g610' on Mali-G610 r0p0."], [])


@pytest.mark.parametrize(("device", "looked_up"), [("Mali-G710", "g710"), ("Mali-LODX r0p0", "5th Gen")])
def test_under_another_ip_the_application_is_told_to_set_it(board, device, looked_up):
    board.play(device=device, looked_up=looked_up)
    with opened(board, ip="g610") as bench:
        description = bench.describe()
    (caution,) = description.cautions
    assert description.setup.ip == "g610"
    assert f"ACL looks up {looked_up!r}" in caution
    assert "set_target(GPUTarget::G610)" in caution


@pytest.mark.parametrize("device", ["Mali-G925", "Mali-LODX r0p0"])
def test_a_gpu_that_acl_has_no_name_for_needs_an_ip(board, device):
    board.play(device=device, looked_up="5th Gen")
    with pytest.raises(MlgoError, match=r"ignore every file.*give a GPU that ACL knows as --ip") as raised:
        opened(board)
    assert ("RK3588" in str(raised.value)) == ("LODX" in device)


def set_clocks(board, governor, lowest):
    """Gives the board a memory controller whose clock varies, and a GPU. Returns the GPU's governor file."""
    devfreq = board.tmp / "devfreq"
    for name, rule, least in ("dmc", "dmc_ondemand", 3), ("fb000000.gpu", governor, lowest):
        (devfreq / name).mkdir(parents=True)
        for file, value in {"governor": rule, "min_freq": least, "max_freq": 9}.items():
            (devfreq / name / file).write_text(f"{value}\n")
    moved = f"""$(echo "$*" | sed 's|/sys/class/devfreq/[^/]*|{devfreq}/*|g')"""
    board.install("grep", f"exec {shutil.which('grep')} {moved}")
    return devfreq / "fb000000.gpu/governor"


@pytest.mark.parametrize(("governor", "lowest"), [("simple_ondemand", 9), ("performance", 3)])
def test_a_fixed_clock_needs_no_caution(board, governor, lowest):
    set_clocks(board, governor, lowest)
    with opened(board) as bench:
        assert bench.describe().cautions == []


def test_a_clock_that_is_not_fixed_reaches_the_terminal_and_the_report(board, tmp_path, mlgo_cli):
    governor = set_clocks(board, "simple_ondemand", 3)
    (tmp_path / "s.csv").write_text("196,64,64,4\n")
    told = mlgo_cli("collect", "s.csv", "--acl", board.folder, "--max-measurements", 2).stderr
    mlgo_cli("train")
    mlgo_cli("report")
    page, command = html.unescape((tmp_path / "report.html").read_text()), f"echo performance > {governor}"
    assert (command in told, command in page, "dmc_ondemand" in told) == (True, True, False)
    assert governor.read_text() == "simple_ondemand\n"


def test_says_why_it_cannot_start(board, adb):
    board.install("ssh", "exit 255")  # so that a flag that got through would reach no host
    for directory, options, message in (
        (board.folder / "absent", {}, "cannot work in .*absent"),
        (board.bin, {}, "no installation of ACL"),
        (board.folder, {"adb": "OTHER"}, "device 'OTHER' not found"),
        (board.folder, {"ssh": "-V"}, "does not name a device"),
        (board.folder, {"ssh": "board", **adb}, "not both"),
        (board.folder, {"ip": "5th Gen"}, "cannot be an ip"),
        (board.folder, {"reader": "mlgo"}, "leave out --for mlgo"),
    ):
        with pytest.raises(MlgoError, match=message):
            open_bench(BenchOptions(acl=str(directory), **options))
    board.play(version="older")
    with pytest.raises(MlgoError, match=r"another version.*`mlgo agent`"):
        opened(board)
    (board.folder / "broken").touch()
    with pytest.raises(MlgoError, match="OpenCL has no device"):
        opened(board)
    board.assert_tidy()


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
    assert "do not give them to ACL" not in done.stdout + done.stderr
    findings = json.loads(mlgo_cli("check", "heuristics.mlgo", "--json").stdout)["findings"]
    assert {finding["ip"] for finding in findings} == {"g610"}
    assert {finding["effect"] for finding in findings} <= {"clamped", "deferred"}
    board.assert_tidy()


@pytest.fixture
def phone(board, tmp_path):
    """An old Android, with no TMPDIR. Its adb moves the folders that our scripts name to under this one."""
    for folder in "data/local/tmp", "vendor/lib64/egl":
        (tmp_path / folder).mkdir(parents=True)
    moves = f"s,:-/tmp,:-/absent,g; s,/vendor,{tmp_path}&,g; s,/data/local/tmp,{tmp_path}&,g"
    board.install("adb", f"sed -u {shlex.quote(moves)} | env -u TMPDIR sh")
    board.install("getprop", "")
    return tmp_path


def test_an_old_phone_has_no_tmp_and_its_driver_lies_with_egl(board, phone):
    agent = board.folder / "mlgo-agent"
    first, rest = agent.read_text().split("\n", 1)
    agent.write_text(f"{first}\nimport os; open('path', 'w').write(os.environ['LD_LIBRARY_PATH'])\n{rest}")
    with opened(board, adb="PHONE") as bench:
        assert results(bench, GOOD)[0].time_us == 100
        assert list((phone / "data/local/tmp").glob("mlgo-*"))
    assert (board.folder / "path").read_text().endswith(f":{phone}/vendor/lib64/egl")

    agent.write_text("#!/bin/sh\nexit 3")
    with pytest.raises(MlgoError, match=r"no libOpenCL.so.* on the phone") as raised:
        opened(board, adb="PHONE")
    assert "apt" not in str(raised.value)


def test_a_daemon_that_always_gives_a_terminal_is_named(board):
    board.install("adb", f"exec {sys.executable} -c 'import pty; pty.spawn(\"sh\")'")
    with pytest.raises(MlgoError, match=r"gives a terminal.*before Android 7"):
        opened(board, adb="PHONE")


def test_an_agent_for_an_old_acl_needs_its_core_library_too(board, tmp_path, mlgo_cli):
    headers = tmp_path / "acl/arm_compute/runtime/CL"
    headers.mkdir(parents=True)
    for name in "CLScheduler.h", "CLGEMMHeuristicsHandle.h":
        (headers / name).touch()
    for name in "libarm_compute.so", "libarm_compute_core.so":
        (tmp_path / "acl" / name).write_text("CLScheduler")
    board.install("cross++", 'for last; do :; done; touch "$last"')
    done = mlgo_cli("agent", "--acl", "acl", env=os.environ | {"CXX": "cross++"})
    assert "adb push acl/libarm_compute.so* acl/libarm_compute_core.so* /data/local/tmp/mlgo" in done.stderr
