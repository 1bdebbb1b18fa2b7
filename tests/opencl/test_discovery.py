from types import SimpleNamespace

import pyopencl as cl
import pytest

from mlgo.errors import MlgoError
from mlgo.opencl.driver.discovery import all_devices

PIPS_ON_ZEN_5 = "OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-generic"
DEBIANS_ON_ZEN_5 = "OpenCL 3.0 PoCL HSTR: pthread-x86_64-pc-linux-gnu-skylake-avx512"
ON_ARM = "OpenCL 3.0 PoCL HSTR: pthread-aarch64-unknown-linux-gnu-generic"  # a target that LLVM has


def install(monkeypatch, *versions):
    devices = [SimpleNamespace(version=version, type=cl.device_type.CPU) for version in versions]
    monkeypatch.setattr(cl, "get_platforms", lambda: [SimpleNamespace(get_devices=lambda: devices)])


@pytest.mark.parametrize("working", [DEBIANS_ON_ZEN_5, ON_ARM])
def test_a_driver_that_cannot_compile_for_this_cpu_is_passed_over(monkeypatch, working):
    install(monkeypatch, PIPS_ON_ZEN_5, working)
    assert [device.version for device in all_devices()] == [working]


def test_with_no_other_driver_the_cause_and_the_way_out_are_named(monkeypatch):
    install(monkeypatch, PIPS_ON_ZEN_5)
    with pytest.raises(MlgoError, match=r"older than this CPU.*apt install pocl-opencl-icd"):
        all_devices()
