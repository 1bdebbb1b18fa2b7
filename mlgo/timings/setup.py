"""The conditions under which something was measured."""

from mlgo.gemm.ip import Reader
from mlgo.value import Value

BENCH_FILE = "file"


class Setup(Value, ignore="ip"):
    """What made a timing. Timings of different setups never mix."""

    bench: str  # "mlgo" (our kernels), "acl" (ACL's programs), "file" (a bench file) or "table"
    kernels: str  # their version
    launch: str  # "derived" or "acl"; empty for a table
    device: str
    driver: str
    ip: str = ""  # only a name for the device, and empty if unknown

    def __str__(self) -> str:
        bench = "your kernels, version" if self.is_bench_file else self.bench
        parts = f"{bench} {self.kernels}".strip(), self.launch and f"{self.launch} launch", self.driver
        return f"{self.device} ({'; '.join(filter(None, parts))})"

    @property
    def reader(self) -> Reader:
        """Whom these timings are for."""
        return "acl" if self.launch == "acl" else "mlgo"

    @property
    def is_table(self) -> bool:
        return self.bench == "table"

    @property
    def times_our_kernels(self) -> bool:
        """Such timings are only a stand-in for ACL's."""
        return self.bench == "mlgo"

    @property
    def is_bench_file(self) -> bool:
        """Its kernels are the user's own, which neither ACL nor `Predictor` can run."""
        return self.bench == BENCH_FILE

    def differences(self, other: "Setup") -> list[str]:
        names = (name for name in self._types if name != "ip")
        pairs = ((name, getattr(self, name), getattr(other, name)) for name in names)
        return [f"{name} {ours!r}, not {theirs!r}" for name, ours, theirs in pairs if ours != theirs]
