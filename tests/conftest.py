import os
import signal
import subprocess
import sys
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = [
    "tests.fixtures.acl",
    "tests.fixtures.board",
    "tests.fixtures.cluster",
    "tests.fixtures.intel",
]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` would have children ignore Ctrl-C
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Tests that move the user's cache folder still share the kernels that PoCL has compiled.
os.environ.setdefault("POCL_CACHE_DIR", os.path.expanduser("~/.cache/pocl/kcache"))


@pytest.fixture
def interpreter(monkeypatch):
    """Triton's kernels run on the CPU, in the programs that a test starts."""
    if not (find_spec("torch") and find_spec("triton")):
        pytest.skip("Triton and PyTorch are not installed")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def mlgo_cli(tmp_path):
    """Runs the real program in the test's own folder, and checks how it ended unless `fails` is None."""

    def run(*arguments, fails=False, env=None, traceback=False):
        command = [sys.executable, "-m", "mlgo", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
        assert ("Traceback" in done.stderr) == traceback, done.stderr
        assert fails in (None, done.returncode != 0), done.stdout + done.stderr
        return done

    return run
