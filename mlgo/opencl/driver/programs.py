"""Builds programs, and keeps their binaries on disk for a driver that does not.

pyopencl's own cache takes a lock file that a killed build leaves behind, and every later build then waits
for it. Here a binary appears by a rename, which needs no lock.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

from mlgo.errors import MlgoError
from mlgo.files import write_file
from mlgo.opencl.cache_folders import cache_folder


def from_binary(context: cl.Context, device: cl.Device, binary: bytes) -> cl.Program:
    program: cl.Program = cl.Program(context, [device], [binary]).build(devices=[device])
    return program


def from_source(context: cl.Context, device: cl.Device, source: str) -> cl.Program:
    if not cache_folder("pytools"):
        # Where pyopencl keeps the code that sets a kernel's arguments. It reads PYOPENCL_NO_CACHE only once.
        cl._PYOPENCL_NO_CACHE = True
    file = _cache_file(device, source)
    if file:
        with suppress(OSError, cl.Error):  # it is absent, or the driver no longer takes it
            return from_binary(context, device, file.read_bytes())
    program: cl.Program = cl.Program(context, source).build(devices=[device], cache_dir=False)  # type: ignore[arg-type]
    if file:
        with suppress(OSError, MlgoError):  # the disk is full
            file.parent.mkdir(parents=True, exist_ok=True)
            write_file(file, program.binaries[program.devices.index(device)])
    return program


def _cache_file(device: cl.Device, source: str) -> Path | None:
    if cl._PYOPENCL_NO_CACHE or has_src_build_cache(device) or not (folder := cache_folder("mlgo/programs")):
        return None
    driver = device.platform.version, device.name, device.version, device.driver_version
    key = "\0".join((*driver, os.environ.get("PYOPENCL_BUILD_OPTIONS", ""), source))
    return folder / hashlib.sha256(key.encode()).hexdigest()
