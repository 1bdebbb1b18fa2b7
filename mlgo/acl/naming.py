"""What a user must be told of the name under which ACL looks for a GPU's trees."""

from mlgo.gemm.ip import ACL_IPS

_SET_TARGET = "have the application call CLScheduler::get().set_target() with that GPU"


def unnamed(ip: str | None) -> str:
    """What a setup calls a device that is known only by `--ip`, if at all."""
    return f"unnamed {ip or 'GPU'}"


def remarks(device_name: str | None, looked_up: str | None, ip: str | None) -> list[str]:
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
