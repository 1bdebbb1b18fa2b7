"""The whole path on a real device, and the command line as one tool."""

import json
import os
import textwrap

import pytest
import typer

import mlgo
from mlgo.cli.app import app
from mlgo.gemm.config import Candidate
from mlgo.store.store import Store


def child_hook(folder, source):
    """An environment in which `source` runs in each driver process, with `Timer` at hand."""
    hook = "import sys\nif 'mlgo.benches.opencl.service' in sys.orig_argv:\n"
    hook += "    from mlgo.opencl.timer import *\n"
    (folder / "sitecustomize.py").write_text(hook + textwrap.indent(textwrap.dedent(source), "    "))
    return os.environ | {"PYTHONPATH": os.pathsep.join((str(folder), os.environ.get("PYTHONPATH", "")))}


def test_tune_times_trains_exports_and_reports(mlgo_cli, tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k\n64,64,64\n33,200,90\n")
    done = mlgo_cli("tune", "shapes.csv", "--level", "rapid", "--max-measurements", 5, "-o", "net.mlgo")
    assert "default config" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    written = {"timings.db", "net.mlgo", "net.mlgo.json", "net.mlgo.model.json", "net.mlgo.report.html"}
    assert {path.name for path in tmp_path.iterdir()} == {"shapes.csv", *written}
    (answer,) = json.loads(mlgo_cli("predict", "net.mlgo", 64, 64, 64, "--json").stdout)
    assert f"64,64,64,1,f32,{answer['candidate']}," in mlgo_cli("dump").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o absent/x.mlgo", "no folder"),
        ("-o timings.db", "different files"),
        ("--ip 5th", "cannot be an ip"),
        ("--device nonesuch", "The devices are:\n  0: "),
        ("vgg", "resnet50"),
        ("--for acl", "mlgo tune NETWORK --acl DIR"),
    ],
)
def test_tune_finds_mistakes_before_measuring(mlgo_cli, tmp_path, arguments, message):
    assert message in mlgo_cli("tune", *arguments.split(), fails=True).stderr
    assert not list(tmp_path.iterdir())


def test_with_no_driver_it_says_how_to_get_one(mlgo_cli, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import pyopencl; pyopencl.get_platforms = list")
    for command in ("devices", "collect"):
        stderr = mlgo_cli(command, fails=True, env=os.environ | {"PYTHONPATH": str(tmp_path)}).stderr
        assert "apt install pocl-opencl-icd" in stderr


def test_a_clock_that_drops_in_the_child_leaves_the_winners(mlgo_cli, tmp_path):
    slowing = """
        import itertools
        calls = itertools.count()
        def time(plan):
            true_us = plan.problem.m * (1 + abs(plan.config.m0 - 6) / 50 + abs(plan.config.n0 - 16) / 99)
            true_us *= 1.1 if plan.lhs.packed else 1
            return Timing(seen := true_us / (0.7 if next(calls) > 70 else 1), (seen,))
        Timer.time = lambda _, trials, binaries: [time(plan) for plan, *_ in trials]
        Timer.build = lambda *_: b""
    """
    (tmp_path / "shapes.csv").write_text("".join(f"{m},64,64,1\n" for m in range(100, 400, 10)))
    done = mlgo_cli(
        "collect", "shapes.csv", "--level", "rapid", "--device", "cpu", env=child_hook(tmp_path, slowing)
    )
    assert "which drops out" in done.stdout
    with Store(tmp_path / "timings.db") as store:
        winners = [Candidate(min(row, key=row.get)).config for row in store.table(1).times.values()]
    assert [(config.strategy, config.m0, config.n0) for config in winners] == [
        ("reshaped-only-rhs", 6, 16)
    ] * 30


def test_when_the_child_fails_every_cell_the_run_stops(mlgo_cli, tmp_path):
    failing = 'Timer.time, Timer.build = lambda *_: [Failure(Fault.WRONG, "all zeros")], lambda *_: b""'
    done = mlgo_cli("collect", "resnet50", fails=True, env=child_hook(tmp_path, failing))
    assert "all zeros" in done.stderr
    with Store(tmp_path / "timings.db") as store:
        assert not store.table(1).times


def test_every_help_has_an_example(mlgo_cli):
    for name, command in typer.main.get_command(app).commands.items():
        assert f"Example: mlgo {name}" in command.help
    overview = mlgo_cli("--help").stdout
    assert "Example: mlgo" in overview
    assert "..." not in overview.partition("Commands:")[2]
    assert mlgo_cli("--version").stdout == f"mlgo {mlgo.__version__}\n"


def test_devices(mlgo_cli):
    devices = json.loads(mlgo_cli("devices", "--json").stdout)
    assert devices[0]["name"] in mlgo_cli("devices").stdout
