"""Which bench to open. A farm sends this to its workers, and each opens its own."""

import os
from dataclasses import dataclass, replace
from typing import Any

from mlgo.timings.bench import Bench


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    device: str | None = None
    acl: str | None = None  # the folder of ACL's programs, on this machine or the one reached by ssh or adb
    ssh: str | None = None
    adb: str | None = None
    replay: Bench | None = None
    reader: str | None = None
    ip: str | None = None
    images: bool = True

    def local_devices(self) -> list[str]:
        """The OpenCL devices that `device` selects; none where there can be only one bench."""
        if self.replay or self.acl or not self.device:
            return []
        from mlgo.benches.opencl.bench import local_devices

        return local_devices(self.device)

    def open_as_worker(self) -> Bench:
        """A worker's environment names its device, since the client's flags cannot name one for each."""
        variables = {flag: os.getenv(f"MLGO_{flag.upper()}") for flag in ("device", "acl", "ssh", "adb")}
        own: dict[str, Any] = {flag: value for flag, value in variables.items() if value}
        return replace(self, **own).open()

    def open(self) -> Bench:
        if self.replay:
            return self.replay
        if self.acl:
            from mlgo.benches.acl.bench import open_acl_bench

            return open_acl_bench(self.acl, ssh=self.ssh, adb=self.adb, ip=self.ip, images=self.images)
        from mlgo.benches.opencl.bench import open_kernel_bench

        return open_kernel_bench(device=self.device, reader=self.reader, images=self.images, ip=self.ip)
