"""Whatever a name holds and whatever a driver prints, the output stays fit to read."""

import json
import os
import pty
import subprocess
import sys

import pytest

from tests.cli.test_train import write_table

CONTROLS = "a\x1b]0;title\x07\x9b2J\r"


def on_a_terminal(folder, *arguments):
    """Some libraries strip escapes from a pipe, and only from a pipe."""
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "mlgo", *arguments]
    subprocess.run(command, cwd=folder, stdout=theirs, stderr=theirs, timeout=60)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    return shown.replace("\r\n", "\n")


@pytest.mark.parametrize("command", ["check", "shapes"], ids=["an OS error", "our error"])
def test_an_error_shows_control_characters_and_does_not_send_them(tmp_path, command):
    shown = on_a_terminal(tmp_path, command, CONTROLS)
    assert r"a\x1b]0;title\x07\x9b2J\r" in shown
    assert shown.replace("\n", "").isprintable()


def test_a_dump_keeps_its_labels_except_on_a_terminal(mlgo_cli, tmp_path):
    write_table(tmp_path / "t.csv", [1], labels=["a\x1b[2J"])
    mlgo_cli("import", "t.csv")
    assert "a\x1b[2J" in mlgo_cli("dump").stdout
    assert r"a\x1b[2J" in on_a_terminal(tmp_path, "dump")


def test_a_name_that_the_output_cannot_encode_is_escaped(mlgo_cli, tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k,name\n1,2,3,层\n", "utf-8")
    done = mlgo_cli("shapes", "shapes.csv", env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert r"\u5c42" in done.stdout


@pytest.mark.parametrize("command", ["import", "collect --replay"])
def test_a_table_whose_name_is_not_utf_8_is_stored(mlgo_cli, tmp_path, command):
    write_table(tmp_path / (name := os.fsdecode(b"caf\xe9.csv")), [1])
    assert r"caf\udce9.csv" in mlgo_cli(*command.split(), name).stdout


def test_a_drivers_banner_does_not_spoil_json(mlgo_cli, tmp_path):
    """One banner is written at once, and one waits in C's buffer until the process ends."""
    (tmp_path / "sitecustomize.py").write_text("""if True:
        import ctypes, os, pyopencl
        def get_platforms(real=pyopencl.get_platforms):
            os.write(1, b"arm_release_ver: g13p0\\n")
            ctypes.CDLL(None).puts(b"rk_so_ver: 10")
            return real()
        pyopencl.get_platforms = get_platforms""")
    path = os.pathsep.join([str(tmp_path), *filter(None, sys.path)])
    done = mlgo_cli("devices", "--json", env=os.environ | {"PYTHONPATH": path})
    assert json.loads(done.stdout)[0]["device"] == 0
    assert ("arm_release_ver" in done.stderr, "rk_so_ver" in done.stderr) == (True, True)
