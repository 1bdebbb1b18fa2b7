import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pyopencl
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


def test_run_names_the_package_of_what_is_missing(tmp_path):
    (tmp_path / "dirname").symlink_to(shutil.which("dirname"))
    command = [shutil.which("bash"), ROOT / "scripts" / "run"]
    done = subprocess.run(command, env=os.environ | {"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, done.stderr.split()[-1]) == (1, "python3")


PRODUCT = """import mlgo, numpy
a = numpy.ones((2, 2), "f4")
print(mlgo.Predictor(tuning_level="none").matmul(a, a).sum())"""
PYTHON = """#!/bin/sh
if [ "$1 $2" = "-m pip" ]; then
    echo "$*" >>{venv}/installed
    ln -sfn "$MLGO_INTEL_OPENCL/lib" {venv}/lib
else
    PYTHONPATH={venv}/packages:{root} exec {python} "$@"
fi
"""


@pytest.fixture
def clone(tmp_path):
    """A clone with its environments made. Their pip downloads nothing, and their mlgo only multiplies."""
    package = Path(pyopencl.__file__).parent
    if not (package / ".libs/pocl.icd").exists():
        pytest.skip("this environment does not use pip's PoCL")
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for venv in tmp_path / ".venv", tmp_path / ".venv-test":
        shutil.copytree(package, venv / "packages/pyopencl", copy_function=os.symlink)
        (venv / "packages/pocl_binary_distribution").symlink_to(package.with_name("pocl_binary_distribution"))
        (venv / "bin").mkdir()
        shutil.copy(ROOT / "pyproject.toml", venv)
        programs = dict.fromkeys(("ruff", "mypy", "lint-imports"), "#!/bin/sh\n")
        programs |= dict.fromkeys(("mlgo", "pytest"), f"#!/bin/sh\nexec {venv}/bin/python -c '{PRODUCT}'\n")
        programs["python"] = PYTHON.format(venv=venv, root=ROOT, python=sys.executable)
        for name, text in programs.items():
            (venv / "bin" / name).write_text(text)
            (venv / "bin" / name).chmod(0o755)
    return tmp_path


def product_after(program):
    done = subprocess.run([program], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_no_driver_is_installed_where_a_device_works(clone):
    assert product_after(clone / "scripts/run") == "8.0\n"
    assert not (clone / ".venv/installed").exists()


@pytest.mark.parametrize(("script", "venv"), [("run", ".venv"), ("test", ".venv-test")])
def test_a_driver_is_installed_once_where_a_listed_device_cannot_build(
    clone, intel_opencl, monkeypatch, script, venv
):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(clone))  # which hides the system's drivers
    monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", "-no-such-flag")
    for program in f"scripts/{script}", f"{venv}/bin/mlgo", f"scripts/{script}":
        assert product_after(clone / program) == "8.0\n"
    (installed,) = (clone / venv / "installed").read_text().splitlines()
    assert "intel-opencl-rt" in installed
