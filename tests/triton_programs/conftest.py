import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def program(interpreter, tmp_path):
    """Writes a program beside `kernels.py`, and gives its command."""
    shutil.copy(Path(__file__).with_name("kernels.py"), tmp_path)

    def write(code, name="train.py"):
        (tmp_path / name).write_text(f"from kernels import *\n{code}\n")
        return shlex.join([sys.executable, name])

    return write


@pytest.fixture
def python(interpreter, tmp_path):
    """Runs code in the test's folder, as a user who has no mlgo."""

    def run(code):
        (tmp_path / "use.py").write_text(f"import sys\nsys.modules['mlgo'] = None\n{code}\n")
        done = subprocess.run([sys.executable, "use.py"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return run
