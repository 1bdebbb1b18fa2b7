"""Compiled programs, kept on disk between runs. Reading them needs no driver.

pyopencl's own cache takes a lock file that a killed build leaves behind, and every later build then waits
for it. Here a binary appears by a rename, which needs no lock.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from mlgo.errors import MlgoError
from mlgo.files import write_file
from mlgo.opencl.cache_folders import cache_folder
from mlgo.opencl.plan.device import Device


def kept_binary(device: Device, source: str) -> bytes | None:
    if file := _file(device, source):
        with suppress(OSError):
            return file.read_bytes()
    return None


def keep_binary(device: Device, source: str, binary: bytes) -> None:
    if file := _file(device, source):
        with suppress(OSError, MlgoError):  # the disk is full
            file.parent.mkdir(parents=True, exist_ok=True)
            write_file(file, binary)


def _file(device: Device, source: str) -> Path | None:
    if os.environ.get("PYOPENCL_NO_CACHE") or not (folder := cache_folder("mlgo/programs")):
        return None
    key = "\0".join((device.name, device.driver, os.environ.get("PYOPENCL_BUILD_OPTIONS", ""), source))
    return folder / hashlib.sha256(key.encode()).hexdigest()
