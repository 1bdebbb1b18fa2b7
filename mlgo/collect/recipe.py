"""Which bench to open. A farm sends this to its workers, and each opens its own."""

from dataclasses import dataclass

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

    def open(self) -> Bench:
        if self.replay:
            return self.replay
        if self.acl:
            from mlgo.acl.bench import open_acl_bench

            return open_acl_bench(self.acl, ssh=self.ssh, adb=self.adb, ip=self.ip, images=self.images)
        from mlgo.collect.kernels import open_kernel_bench

        return open_kernel_bench(device=self.device, reader=self.reader, images=self.images, ip=self.ip)
