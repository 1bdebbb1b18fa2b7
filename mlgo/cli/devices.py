"""`mlgo devices`."""

from mlgo.cli.output import next_step, print_json, warn
from mlgo.options import Json


def command(json: Json = False) -> None:
    """List the OpenCL devices, best first. The first is the default.

    Example: mlgo devices
    """
    from mlgo.gemm.ip import device_ip
    from mlgo.opencl.discovery import all_devices, describe, skipped_platforms

    rows = [
        {
            "device": number,
            "name": device.name,
            "kind": device.kind,
            "ip": device_ip(device.name),
            "compute_units": device.compute_units,
            "memory_mib": device.memory_bytes >> 20,
            "driver": device.driver,
        }
        for number, device in enumerate(map(describe, all_devices()))
    ]
    for warning in skipped_platforms():
        warn(warning)
    if json:
        print_json(rows)
        return
    for row in rows:
        print(f"{row['device']}: {row['name']}")
        print(f"   {row['kind']}, {row['compute_units']} compute units, {row['memory_mib']:,} MiB")
        print(f"   driver  {row['driver']}\n   ip      {row['ip']}")
    next_step("mlgo tune resnet50 --device 0")
