import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

RECORDINGS = Path(__file__).parents[1] / "data" / "gemm_tuner"
PROGRAMS = (
    "benchmark_cl_gemm_native",
    "benchmark_cl_gemm_reshaped",
    "benchmark_cl_gemm_reshaped_rhs_only",
    "benchmark_cl_gemmlowp_reshaped",
    "benchmark_cl_gemmlowp_reshaped_rhs_only_fused_output_stage_fixedpoint",
)


class Board:
    """A folder of stand-in programs, under a name that survives only if it is quoted."""

    def __init__(self, root):
        self.folder, self.bin, self.tmp = root / "it's $HOME; `a b`", root / "bin", root / "scratch"
        self.links = root / "links.log"  # a line for each connection: the pids that carry it
        for folder in self.folder, self.bin, self.tmp:
            folder.mkdir()
        source = Path(__file__).with_name("stand_in.py").read_text()
        for name in PROGRAMS:
            (self.folder / name).write_text(f"#!{sys.executable} -IS\n{source}")
            (self.folder / name).chmod(0o755)
        self.play()
        self.install("clinfo", "echo 'Platform #0: ARM Platform'; echo ' `-- Device #0: Mali-G610 r0p0'")

    def play(self, *, version="v52.3.0", unknown=(), faults=None):
        settings = {"version": version, "unknown": unknown, "faults": faults or {}}
        paths = {"recordings": str(RECORDINGS), "links": str(self.links)}
        (self.folder / "settings.json").write_text(json.dumps(settings | paths))

    def install(self, name, script):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def calls(self):
        """(pid, program, example arguments)"""
        return [line.split() for line in (self.folder / "calls.log").read_text().splitlines()]

    def connections(self):
        return len(self.links.read_text().splitlines())

    def assert_tidy(self):
        def leftovers():
            alive = (pid for pid, *_ in self.calls() if _running(pid))
            return [*alive, *self.tmp.glob("mlgo-*")]

        until = time.monotonic() + 20
        while leftovers() and time.monotonic() < until:
            time.sleep(0.02)
        assert not leftovers()


def _running(pid):
    try:
        return b"benchmark_cl" in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False


@pytest.fixture(scope="session")
def recordings():
    return RECORDINGS


@pytest.fixture
def board(tmp_path, monkeypatch):
    if not shutil.which("timeout") or not Path("/proc").is_dir():
        pytest.skip("the device's side needs `timeout` and /proc")
    board = Board(tmp_path)
    monkeypatch.setenv("PATH", f"{board.bin}:{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(board.tmp))
    return board


@pytest.fixture
def adb(board):
    """Like the real one, it joins its arguments for the device's shell, and relays the output."""
    board.install(
        "adb",
        f"""[ "$1 $2 $3" = "-s PHONE shell" ] || {{ echo "adb: device '$2' not found" >&2; exit 1; }}
        shift 3; relay="$TMPDIR/relay.$$"; mkfifo "$relay"; exec 3<&0
        sh -c "exec $*" <&3 >"$relay" &
        echo $! $$ >>{shlex.quote(str(board.links))}
        exec cat "$relay" """,
    )
    return {"adb": "PHONE"}


@pytest.fixture
def ssh(board, tmp_path):
    """The real ssh, and a real sshd of the test's own on loopback, known to it as `board`."""
    client, server = shutil.which("ssh"), shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not (client and server):
        pytest.skip("ssh and sshd are not installed")
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # root's sshd needs it, and only its service makes it
    key = tmp_path / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    passed = (name for name in ("PATH", "TMPDIR", "LD_LIBRARY_PATH", "OCL_ICD_VENDORS") if name in os.environ)
    environment = " ".join(f'"{name}={os.environ[name]}"' for name in passed)
    (tmp_path / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\nPidFile none\n"
        f"StrictModes no\nUsePAM no\nPasswordAuthentication no\nSetEnv {environment} HOME={tmp_path}\n"
    )
    (tmp_path / "known_hosts").write_text(f"[127.0.0.1]:{port} {key.with_suffix('.pub').read_text()}")
    (tmp_path / "ssh_config").write_text(
        f"Host *\nHostName 127.0.0.1\nPort {port}\nIdentityFile {key}\nIdentitiesOnly yes\n"
        "IdentityAgent none\n"
        f"BatchMode yes\nUserKnownHostsFile {tmp_path}/known_hosts\nKexAlgorithms curve25519-sha256\n"
    )
    board.install("ssh", f'echo $$ >>{board.links}; exec {client} -F {tmp_path}/ssh_config "$@"')
    with subprocess.Popen([server, "-Def", tmp_path / "sshd_config"], stderr=subprocess.PIPE) as daemon:
        try:
            assert b"Server listening" in (said := daemon.stderr.readline()), said
            yield {"ssh": "board"}
        finally:
            daemon.terminate()


@pytest.fixture
def local():
    return {}
