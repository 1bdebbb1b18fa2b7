import os
import signal
import subprocess
import sys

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
def mlgo_cli(tmp_path):
    """Runs the real program in the test's own folder, and checks how it ended unless `fails` is None."""

    def run(*arguments, fails=False, env=None):
        command = [sys.executable, "-m", "mlgo", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
        assert "Traceback" not in done.stderr, done.stderr
        assert fails in (None, done.returncode != 0), done.stdout + done.stderr
        return done

    return run
