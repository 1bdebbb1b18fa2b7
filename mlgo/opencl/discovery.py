"""Finds the OpenCL devices, and the one that a user means."""

import os
from functools import cache
from pathlib import Path

import pyopencl as cl

from mlgo.errors import MlgoError, warn
from mlgo.opencl.device import Device, Kind, give_pocl_a_cache

_KINDS: tuple[Kind, ...] = ("discrete GPU", "integrated GPU", "CPU")
_MALI_NODE = "/dev/mali0"


def all_devices() -> list[cl.Device]:
    """The devices in the order that `--device N` counts them: discrete GPUs, integrated ones, then CPUs."""
    if not (devices := _list_devices()[0]):
        raise MlgoError(
            "no OpenCL device was found. Install your GPU vendor's driver, or one for the CPU with "
            "`apt install pocl-opencl-icd`. `train`, `export` and `predict` work without one."
            f"{_likely_causes()}"
        )
    if not (usable := [device for device in devices if not _is_cpu_unknown_to_pocl(device)]):
        raise MlgoError(
            "the only OpenCL driver here is a PoCL that is older than this CPU, and cannot compile for it. "
            "Install your GPU vendor's driver, or a newer PoCL with `apt install pocl-opencl-icd`."
            f"{_likely_causes()}"
        )
    return sorted(usable, key=lambda device: _KINDS.index(_kind(device)))


def skipped_platforms() -> list[str]:
    """A warning for each driver that loads but cannot list its devices."""
    return _list_devices()[1]


def matching_devices(wanted: str | int | None) -> list[int]:
    """The numbers of the devices that `wanted` selects: a number, cpu, gpu, part of a name, or the best."""
    devices = [describe(device) for device in all_devices()]
    word = str(0 if wanted is None else wanted).strip().lower()
    if word.isdecimal() and int(word) < len(devices):
        return [int(word)]
    by_kind, by_name = word in ("cpu", "gpu"), not word.isdecimal() or len(word) > 2
    if numbers := [
        number
        for number, device in enumerate(devices)
        if (word in device.kind.lower() if by_kind else by_name and word in device.name.lower())
    ]:
        # A CPU is listed once for each of its drivers, which would only take cores from one another.
        return [number for number in numbers if devices[number].kind != "CPU"] or numbers[:1]
    known = "\n".join(f"  {number}: {device.name} ({device.kind})" for number, device in enumerate(devices))
    raise MlgoError(f"no OpenCL device matches {wanted!r}. The devices are:\n{known}{_likely_causes()}")


def find_device(wanted: str | int | None, threads: int | None = None) -> cl.Device:
    """The first device that `wanted` selects. With `threads`, a CPU is cut down to so many compute units."""
    device = all_devices()[matching_devices(wanted)[0]]
    for warning in skipped_platforms():
        warn(warning)
    if threads and _kind(device) == "CPU" and threads < device.max_compute_units:
        return _sub_device(device, threads)
    return device


def describe(device: cl.Device) -> Device:
    kind, narrow = _kind(device), _is_zen4_taken_for_zen3(device)
    return Device(
        name=device.name.strip(),
        kind=kind,
        # A Mali gives its real release only in `version`.
        driver=f"{device.version.strip()}, {device.driver_version.strip()}",
        compute_units=device.max_compute_units,
        max_group=device.max_work_group_size,
        local_bytes=device.local_mem_size,
        real_local=kind != "CPU" and device.local_mem_type == cl.device_local_mem_type.LOCAL,
        memory_bytes=device.global_mem_size,
        max_buffer_bytes=device.max_mem_alloc_size,
        max_image=(device.image2d_max_width, device.image2d_max_height) if device.image_support else None,
        vector_width=8 if narrow else device.native_vector_width_float,
        wide_calls=not narrow,
    )


@cache
def _sub_device(device: cl.Device, units: int) -> cl.Device:
    return device.create_sub_devices([cl.device_partition_property.EQUALLY, units])[0]  # type: ignore[list-item]


def _is_cpu_unknown_to_pocl(device: cl.Device) -> bool:
    """Whether PoCL calls the CPU "generic", which no x86 build accepts. pip's does so on a Zen 5."""
    return "-x86_64-" in device.version and device.version.endswith("-generic")


def _is_zen4_taken_for_zen3(device: cl.Device) -> bool:
    """Whether pip's PoCL compiles for a Zen 4 without AVX-512, yet links the built-ins that have it.

    The two sides of a call then disagree on where a wide vector is, and it gives zeros or crashes.
    """
    return "linux-gnu-znver3" in device.version and "avx512f" in Path("/proc/cpuinfo").read_text()


def _kind(device: cl.Device) -> Kind:
    if not device.type & (cl.device_type.GPU | cl.device_type.ACCELERATOR):
        return "CPU"
    return "integrated GPU" if device.host_unified_memory else "discrete GPU"


def _platforms() -> list[cl.Platform]:
    give_pocl_a_cache()
    try:
        return list(cl.get_platforms())
    except cl.LogicError:  # how the loader says that there is no driver
        return []


def _list_devices() -> tuple[list[cl.Device], list[str]]:
    """The devices of the platforms that answer, and a line on each platform that does not."""
    devices: list[cl.Device] = []
    skipped = []
    for platform in _platforms():
        try:
            devices += platform.get_devices()
        except cl.Error as error:
            skipped.append(
                f"the OpenCL platform {platform.name!r} was skipped ({error}). If it drives a Mali, "
                f"check that {_MALI_NODE} exists and that you may read and write it"
            )
    return devices, skipped


def _likely_causes() -> str:
    """Why a GPU may be missing, each on a line of its own."""
    devices, causes = _list_devices()
    if any(p.name == "rusticl" for p in _platforms()) and not os.environ.get("RUSTICL_ENABLE"):
        causes.append(
            "Mesa's Rusticl lists a device only if RUSTICL_ENABLE names its driver: RUSTICL_ENABLE=panfrost"
        )
    if os.path.exists(_MALI_NODE) and not os.access(_MALI_NODE, os.R_OK | os.W_OK):
        causes.append(f"you may not open {_MALI_NODE}: join its group, which is often `video`")
    elif os.path.exists(_MALI_NODE) and not any("Mali" in device.name for device in devices):
        causes.append(f"there is a {_MALI_NODE}: a file in /etc/OpenCL/vendors must name its libmali.so")
    return "".join(f"\nLikely cause: {cause}." for cause in causes)
