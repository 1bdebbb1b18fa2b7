"""Builds programs, and keeps their binaries on disk for a driver that does not."""

from contextlib import suppress

import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

from mlgo.opencl.binaries import keep_binary, kept_binary
from mlgo.opencl.cache_folders import cache_folder
from mlgo.opencl.driver.discovery import describe


def from_binary(context: cl.Context, device: cl.Device, binary: bytes) -> cl.Program:
    program: cl.Program = cl.Program(context, [device], [binary]).build(devices=[device])
    return program


def from_source(context: cl.Context, device: cl.Device, source: str) -> cl.Program:
    if not cache_folder("pytools"):
        # Where pyopencl keeps the code that sets a kernel's arguments. It reads PYOPENCL_NO_CACHE only once.
        cl._PYOPENCL_NO_CACHE = True
    keeping = not has_src_build_cache(device)
    if keeping and (binary := kept_binary(describe(device), source)):
        with suppress(cl.Error):  # the driver no longer takes it
            return from_binary(context, device, binary)
    program: cl.Program = cl.Program(context, source).build(devices=[device], cache_dir=False)  # type: ignore[arg-type]
    if keeping:
        keep_binary(describe(device), source, program.binaries[program.devices.index(device)])
    return program
