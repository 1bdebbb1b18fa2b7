"""The kernels under a second compiler: Mesa's Rusticl, on the CPU, as `.ci/run` unpacks it from Debian 13."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.opencl import products


@pytest.fixture
def python_on_rusticl(tmp_path):
    if "MLGO_RUSTICL" not in os.environ:
        pytest.skip("MLGO_RUSTICL does not name a folder that Debian's mesa-opencl-icd was unpacked into")
    prefix = Path(os.environ["MLGO_RUSTICL"])
    (headers,) = prefix.glob("lib/llvm-*/lib/clang/*/include")
    (driver,) = prefix.glob("lib/*/libRusticlOpenCL.so.1")
    (loader,) = driver.parent.glob("ld-linux*")  # it came with a newer C library than the system's
    (tmp_path / "rusticl.icd").write_text(f"{driver}\n")
    environment = os.environ | {
        "OCL_ICD_VENDORS": str(tmp_path),
        "RUSTICL_ENABLE": "llvmpipe",
        "MLGO_TEST_PLATFORM": "rusticl",
        "PYOPENCL_BUILD_OPTIONS": f"-I {headers}",
        "LP_NATIVE_VECTOR_WIDTH": "128",  # this and the next cut the time of a compile to a third
        "GALLIVM_PERF": "nopt",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }

    def run(*arguments):
        command = [loader, "--library-path", driver.parent, sys.executable, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=1200)
        assert done.returncode == 0, done.stderr

    return run


@pytest.mark.parametrize(
    ("dtype", "label", "launch"),
    [
        ("f32", "reshaped[2 2 2 2 2 1 1 0 0]", "split 2 2 2 0"),
        ("f16", "native[2 2 2]", "plain 4 4 1 0"),
        ("qasymm8", "reshaped-only-rhs[2 2 4 1 0 1 0]", "plain 1 8 1 0"),  # its dot product can abort Rusticl
    ],
)
def test_each_type_is_right(python_on_rusticl, dtype, label, launch):
    problem = f"Problem(7, 11, 19, b=2, dtype={dtype!r})"
    check = f"check({label!r}, {problem}, {launch!r}, like_gpu=True)"
    python_on_rusticl("-c", f"from tests.opencl.products import Problem, check; {check}")


@pytest.mark.skipif("MLGO_RUSTICL_ALL" not in os.environ, reason="it takes minutes: set MLGO_RUSTICL_ALL")
def test_every_case_is_right(python_on_rusticl):
    """Of the families that Rusticl gets, since it reports no local memory and has no matrix units."""
    python_on_rusticl(products.__file__, "plain", "split")
