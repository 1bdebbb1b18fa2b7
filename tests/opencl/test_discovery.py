import os
from types import SimpleNamespace

import pyopencl as cl
import pytest

from mlgo.errors import MlgoError
from mlgo.opencl.discovery import all_devices

PIPS_ON_ZEN_5 = "OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-generic"
DEBIANS_ON_ZEN_5 = "OpenCL 3.0 PoCL HSTR: pthread-x86_64-pc-linux-gnu-skylake-avx512"
ON_ARM = "OpenCL 3.0 PoCL HSTR: pthread-aarch64-unknown-linux-gnu-generic"  # a target that LLVM has


def install(monkeypatch, *versions, name="Portable Computing Language"):
    devices = [SimpleNamespace(version=version, type=cl.device_type.CPU) for version in versions]
    monkeypatch.setattr(
        cl, "get_platforms", lambda: [SimpleNamespace(name=name, get_devices=lambda: devices)]
    )


@pytest.mark.parametrize("working", [DEBIANS_ON_ZEN_5, ON_ARM])
def test_a_driver_that_cannot_compile_for_this_cpu_is_passed_over(monkeypatch, working):
    install(monkeypatch, PIPS_ON_ZEN_5, working)
    assert [device.version for device in all_devices()] == [working]


def test_with_no_other_driver_the_cause_and_the_way_out_are_named(monkeypatch):
    install(monkeypatch, PIPS_ON_ZEN_5)
    with pytest.raises(MlgoError, match=r"older than this CPU.*apt install pocl-opencl-icd"):
        all_devices()


def test_rusticl_with_no_device_names_its_variable(monkeypatch):
    install(monkeypatch, name="rusticl")
    monkeypatch.delenv("RUSTICL_ENABLE", raising=False)
    with pytest.raises(MlgoError, match="RUSTICL_ENABLE"):
        all_devices()


@pytest.mark.parametrize(("allowed", "cause"), [(False, "join its group"), (True, "libmali.so")])
def test_a_mali_that_no_driver_lists_is_explained(monkeypatch, allowed, cause):
    install(monkeypatch)
    monkeypatch.setattr(
        "os.path.exists", lambda path, real=os.path.exists: path == "/dev/mali0" or real(path)
    )
    monkeypatch.setattr("os.access", lambda *_: allowed)
    with pytest.raises(MlgoError, match=cause):
        all_devices()
