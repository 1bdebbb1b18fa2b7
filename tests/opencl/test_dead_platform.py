"""A driver that loads and then cannot list its devices, as a Mali's does without /dev/mali0."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    vendors = tmp_path_factory.mktemp("vendors")
    source, library = Path(__file__).parents[1] / "fixtures/dead_platform.c", vendors / "dead.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", source, "-o", library], check=True)
    (vendors / "dead.icd").write_text(f"{library}\n")
    for working in Path("/etc/OpenCL/vendors").glob("*.icd"):
        shutil.copy(working, vendors)
    return os.environ | {"OCL_ICD_VENDORS": str(vendors)}


def names_it_once(stderr):
    (line,) = [line for line in stderr.splitlines() if "PRETEND" in line]
    return "skipped" in line and "/dev/mali0" in line


def test_devices_lists_the_others(mlgo_cli, environment):
    done = mlgo_cli("devices", "--json", env=environment)
    assert "CPU" in [row["kind"] for row in json.loads(done.stdout)]
    assert names_it_once(done.stderr)


def test_collect_measures_on_another(mlgo_cli, environment, tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k\n8,8,8\n")
    done = mlgo_cli("collect", "shapes.csv", "--device", "cpu", "--max-measurements", 1, env=environment)
    assert "Measured 1 cell" in done.stdout
    assert names_it_once(done.stderr)


def test_asking_for_the_lost_device_names_the_platform(mlgo_cli, environment):
    assert names_it_once(mlgo_cli("collect", "--device", "mali", env=environment, fails=True).stderr)


def test_a_predictor_warns_and_multiplies(environment, tmp_path):
    code = "import mlgo, numpy; a = numpy.ones((2, 2), 'f4'); print(mlgo.Predictor().matmul(a, a).sum())"
    variables = environment | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    assert done.stdout == "8.0\n", done.stderr
    assert names_it_once(done.stderr)
