"""What a user must be told so that a file reaches ACL, and helps once it is there."""

import os

from mlgo.acl.rules import crash, obeyed
from mlgo.files import StrPath
from mlgo.gemm.config import from_leaf
from mlgo.gemm.ip import ACL_IPS
from mlgo.store.records import Setup
from mlgo.trees.entry import Entry
from mlgo.trees.forest import deferring_leaves
from mlgo.trees.tree import leaves

# Where ACL's built-in float choice may be an MMUL kernel (CLGEMMDefaultTypeValhall.cpp).
_MMUL_IPS = ("g615", "g620", "g715", "g720")

_SET_TARGET = "have the application call CLScheduler::get().set_target() with that GPU"


# § What a user must be told so that a file reaches ACL, and helps once it is there.


def ip_warnings(ip: str, dtype: str, setup: Setup | None, *, defers: bool) -> list[str]:
    """Why trees for ACL under (`ip`, `dtype`), trained on timings of `setup`, may not help.

    With `defers`, they leave ACL its own choice wherever they showed no win.
    """
    lines = []
    if setup and setup.times_our_kernels:
        lines.append(
            "the timings came from mlgo's kernels, which are a stand-in for ACL's: the file may be slower "
            "than none. `mlgo collect --acl DIR` times ACL's own"
        )
    if ip not in ACL_IPS:
        hint = f"did you mean {ip.lower()}?" if ip.lower() in ACL_IPS else "it knows only Malis, such as g710"
        lines.append(f"ACL never looks up the ip {ip!r}, so it will ignore these trees: {hint}")
    if ip in _MMUL_IPS and dtype != "qasymm8" and not defers:
        lines.append(
            f"on {ip}, ACL may choose its MMUL kernels for {dtype}. A file cannot name them, so its strategy "
            "tree displaces them: time the network with and without the file"
        )
    return lines


def how_to_load(path: StrPath, work_groups: StrPath | None = None) -> str:
    """`work_groups` is the table that was written for this file, if one was."""
    name = os.fspath(path)
    table = (
        f"Give {os.fspath(work_groups)} too, as TuningFile, --tuning-path or --tuner-file: the times assume "
        "it."
        if work_groups
        else "Then tune work-group sizes again."
    )
    return f"""\
To load it, copy {name} to the device and give its path as:
  Arm NN (C++)        MLGOTuningFilePath, a GpuAcc option in IRuntime::CreationOptions::m_BackendOptions
  ExecuteNetwork      --MLGOTuningFilePath, which works only together with --tuning-path
  ACL graph examples  --mlgo-file
The TFLite delegate's gpu-mlgo-tuning-file and the Android driver's -g are accepted, but never reach ACL.
ACL drops a file without a word. To confirm that it took effect, profile with and without it: the GEMM
kernels' names or GWS must change (`mlgo compare BEFORE AFTER`).
{table}
Step by step: docs/mali.md"""


def export_warnings(entry: Entry) -> list[str]:
    """Nothing unless ACL may read the trees."""
    if not entry.forest or not entry.acl_may_read:
        return []
    lines = ip_warnings(entry.ip, entry.dtype, entry.setup, defers=entry.forest.may_defer(entry.dtype))
    configs = {from_leaf(s, leaf.value) for s, tree in entry.forest.configs.items() for leaf in leaves(tree)}
    configs -= {from_leaf(*leaf) for leaf in deferring_leaves(entry.dtype).configs.items()}
    if ignored := [config for config in configs if not obeyed(config, entry.dtype)]:
        outcome = "crash on" if any(crash(config, entry.dtype) for config in ignored) else "ignore"
        lines.append(
            f"the {entry.dtype} trees were trained for mlgo, and ACL would {outcome} some of their answers "
            "(`mlgo check` lists them): if ACL is to read the file, use `mlgo train --for acl`"
        )
    if any(config.export_cl_image for config in configs):
        lines.append(
            f"some {entry.dtype} leaves read the weights as an image, which fails ACL's validation where "
            "the right operand is not constant: for such an application, use `mlgo train --no-images`"
        )
    return lines


# § What a user must be told of the name under which ACL looks for a GPU's trees.


def unnamed(ip: str | None) -> str:
    """What a setup calls a device that is known only by `--ip`, if at all."""
    return f"unnamed {ip or 'GPU'}"


def naming_remarks(device_name: str | None, looked_up: str | None, ip: str | None) -> list[str]:
    """The name that ACL will look up on this device, and what to do if `ip`, the file's, is another.

    `device_name` is None where it could not be read, and `looked_up` where ACL does not know it.
    """
    if device_name is None:
        line = f"The GPU's name could not be read on the device, so the trees will be under {ip!r}"
        if ip not in ACL_IPS:
            return [f"{line}, which ACL never looks up: give a Mali that it knows as --ip (g610)."]
        return [f"{line}. ACL looks that up only if OpenCL calls the GPU a Mali of that model: ask clinfo."]
    if looked_up is None:
        lines = [
            f"ACL does not know {device_name!r}, and will look up '5th Gen', which no file can hold: "
            "it will ignore every file on this device."
        ]
        if "Mali-LODX" in device_name:
            lines.append("An RK3588's old driver says this; one that says Mali-G610 makes ACL look up g610.")
        if ip in ACL_IPS:
            return [*lines, f"To use these trees as {ip}, {_SET_TARGET}."]
        return [*lines, f"To use a file here, give a GPU that ACL knows as --ip (g610), and {_SET_TARGET}."]
    lines = [f"ACL will look up {looked_up!r} on {device_name}."]
    if ip and ip != looked_up:
        remedy = f"leave --ip out, or {_SET_TARGET}" if ip in ACL_IPS else "leave --ip out"
        lines.append(f"--ip is {ip!r}, so ACL will not find these trees on this device: {remedy}.")
    return lines


def named_by(source: str) -> str:
    return (
        f"That name came from {source}. ACL goes by OpenCL's, which can differ: an RK3588 may be Mali-G610 "
        "to one and Mali-LODX to the other. Install clinfo on the device, or use the agent, which asks ACL."
    )


def standing_in(device_name: str, looked_up: str, ip: str) -> str:
    """For timings in which ACL was told to take the device for `ip`."""
    return (
        f"ACL looks up {looked_up!r} on {device_name}, and was timed as {ip} only because --ip told it to. "
        "The application must do the same: call CLScheduler::get().default_init(&tuner, &heuristics), then "
        f"set_target(GPUTarget::{ip.upper()}), and only then configure a layer. A later default_init() "
        "drops the file"
    )
