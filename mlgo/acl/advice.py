"""What a user must be told so that a file reaches ACL, and helps once it is there."""

import os

from mlgo.acl.rules import crash, obeyed
from mlgo.files import StrPath
from mlgo.gemm.config import from_leaf
from mlgo.gemm.ip import ACL_IPS
from mlgo.trees.entry import Entry
from mlgo.trees.forest import Forest, deferring_leaves
from mlgo.trees.tree import Branch, leaves

USE_THE_AGENT = (
    "Time ACL itself with `mlgo tune NETWORK --acl DIR`, where DIR holds an installation of it, such as "
    "/usr. Add --ssh HOST for a board, or --adb SERIAL for a phone"
)
NO_STAND_IN = f"only ACL's own kernels can show that a file is faster than ACL's own choice. {USE_THE_AGENT}"

# Where ACL's built-in float choice may be an MMUL kernel (CLGEMMDefaultTypeValhall.cpp).
_MMUL_IPS = ("g615", "g620", "g715", "g720")


def ip_warnings(ip: str, dtype: str, *, defers: bool) -> list[str]:
    """Why trees for ACL under (`ip`, `dtype`) may not help.

    With `defers`, they leave ACL its own choice wherever they showed no win.
    """
    lines = []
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
    """Instructions for a file. `work_groups` is the table that was written for it, if one was."""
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
    """What is amiss with these trees if ACL reads them; nothing if it never would."""
    if not entry.forest or not (entry.reader == "acl" or entry.ip in ACL_IPS):
        return []
    if not entry.for_acl:
        return [f"these trees were not timed on ACL's kernels, so do not give them to ACL. {USE_THE_AGENT}"]
    lines = ip_warnings(entry.ip, entry.dtype, defers=entry.forest.may_defer(entry.dtype))
    configs = {from_leaf(s, leaf.value) for s, tree in entry.forest.configs.items() for leaf in leaves(tree)}
    configs -= {from_leaf(*leaf) for leaf in deferring_leaves(entry.dtype).configs.items()}
    if ignored := [config for config in configs if not obeyed(config, entry.dtype)]:
        outcome = "crash on" if any(crash(config, entry.dtype) for config in ignored) else "ignore"
        lines.append(
            f"the {entry.dtype} trees were trained for mlgo, and ACL would {outcome} some of their answers "
            "(`mlgo check` lists them): if ACL is to read the file, use `mlgo train --for acl`"
        )
    return lines + image_warnings(entry.forest, entry.dtype)


def image_warnings(forest: Forest, dtype: str) -> list[str]:
    """A warning if a leaf gives an image to more than a pin's one shape, as none trained for ACL does."""
    stack = [(strategy, tree, set("mnkb")) for strategy, tree in forest.configs.items()]
    while stack:
        strategy, node, free = stack.pop()
        if isinstance(node, Branch):
            fixed = {node.feature} if node.op == "==" else set()
            stack += (strategy, node.yes, free - fixed), (strategy, node.no, free)
        elif free and dtype != "qasymm8" and from_leaf(strategy, node.value).export_cl_image:
            return [
                f"some {dtype} leaves read the weights as an image, which stops ACL where they are not "
                "constant, or are too large: `mlgo train --for acl` keeps images to the shapes timed"
            ]
    return []


def unknown_gpu(device_name: str) -> str:
    """What to tell the user of a GPU that ACL has no name for."""
    old_driver = " An RK3588's old driver says this; one that says Mali-G610 makes ACL look up g610."
    return (
        f"ACL does not know {device_name!r}, and will look up '5th Gen', which no file can hold: it will "
        f"ignore every file on this device.{old_driver if 'Mali-LODX' in device_name else ''} To use a file "
        "here, give a GPU that ACL knows as --ip (g610), and have the application call "
        "CLScheduler::get().set_target() with that GPU."
    )


def other_target(device_name: str, looked_up: str, ip: str) -> str:
    """The caution for timings in which ACL was told to take the device for `ip`."""
    return (
        f"ACL looks up {looked_up!r} on {device_name}, and was timed as {ip} only because --ip told it to. "
        "The application must do the same: call CLScheduler::get().default_init(&tuner, &heuristics), then "
        f"set_target(GPUTarget::{ip.upper()}), and only then configure a layer. A later default_init() "
        "drops the file"
    )
