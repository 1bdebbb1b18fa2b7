import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import mlgo

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob(f"mlgo-{mlgo.__version__}-*.whl")
    files = {str(p.relative_to(ROOT)) for p in (ROOT / "mlgo").rglob("*.*") if p.suffix != ".pyc"}
    assert (
        {"mlgo/py.typed", "mlgo/opencl/kernels/direct.cl"} < files <= set(zipfile.ZipFile(wheel).namelist())
    )


def test_every_public_name_exists():
    assert [getattr(mlgo, name).__name__ for name in mlgo.__all__] == mlgo.__all__


@pytest.mark.parametrize(
    ("present", "package"), [(["dirname"], "python3"), (["dirname", "python3"], "binutils")]
)
def test_run_names_the_package_of_what_is_missing(tmp_path, present, package):
    for program in present:
        (tmp_path / program).symlink_to(sys.executable if program == "python3" else shutil.which(program))
    command = [shutil.which("bash"), ROOT / "scripts" / "run"]
    done = subprocess.run(command, env=os.environ | {"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, done.stderr.split()[-1]) == (1, package)
