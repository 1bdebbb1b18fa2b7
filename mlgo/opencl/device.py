"""A device as plain data, and its compiled programs, kept on disk between runs. Neither needs a driver.

A cache folder that cannot be written makes builds slower, and stops nothing.
"""

import atexit
import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlgo import files
from mlgo.errors import MlgoError
from mlgo.host import user_cache

Kind = Literal["discrete GPU", "integrated GPU", "CPU"]


@dataclass(frozen=True, slots=True)
class Device:
    """What the launch rule and the kernels need to know of a device."""

    name: str
    kind: Kind
    driver: str
    compute_units: int
    max_group: int  # work-items
    local_bytes: int
    real_local: bool  # on a Mali or a CPU, local memory is only cached global memory
    memory_bytes: int
    max_buffer_bytes: int
    max_image: tuple[int, int] | None  # pixels across and down; None without images
    vector_width: int = 1  # floats in the widest register that a CPU's compiler uses
    wide_calls: bool = True  # whether a built-in may take or give a vector of over 32 bytes
    # The rest is found by probing.
    image_pitch: int | None = None  # the alignment in pixels of an image that views a buffer, if one can
    dot: str | None = None  # which spelling in dot.cl
    matrix: str | None = None  # which spelling in mma.cl, if it has matrix units
    warp_groups: bool = False  # whether it runs wgmma, with as much local memory as that family takes

    @property
    def is_mali(self) -> bool:
        return "Mali" in self.name


def kept_binary(device: Device, source: str) -> bytes | None:
    if file := _binary_path(device, source):
        with suppress(OSError):
            return file.read_bytes()
    return None


def keep_binary(device: Device, source: str, binary: bytes) -> None:
    """Keep a binary for later runs. It appears by a rename, which needs no lock.

    pyopencl's own cache takes a lock file that a killed build leaves behind, and every later build then waits
    for it.
    """
    if file := _binary_path(device, source):
        with suppress(OSError, MlgoError):  # the disk is full
            file.parent.mkdir(parents=True, exist_ok=True)
            files.write_file(file, files.Kind.CACHED, binary)


def cache_folder(name: str) -> Path | None:
    """The folder of that name in the user's cache, which need not exist yet; None if it cannot be written."""
    folder = Path(user_cache(), name).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return folder if os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK) else None


def give_pocl_a_cache() -> None:
    """Give PoCL a temporary cache if it has none, or it lists no device. Child processes share it."""
    if "POCL_CACHE_DIR" not in os.environ and not cache_folder("pocl/kcache"):
        os.environ["POCL_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="mlgo-pocl-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)


def _binary_path(device: Device, source: str) -> Path | None:
    if os.environ.get("PYOPENCL_NO_CACHE") or not (folder := cache_folder("mlgo/programs")):
        return None
    key = "\0".join((device.name, device.driver, os.environ.get("PYOPENCL_BUILD_OPTIONS", ""), source))
    return folder / hashlib.sha256(key.encode()).hexdigest()
