"""The setup under which timings are kept. A card names it too, so prediction needs no other record."""

from dataclasses import dataclass, field, fields

from mlgo.gemm.ip import Reader

# The benches, as a setup names them.
OUR_KERNELS, BENCH_FILE, TABLE, ACL_AGENT, ACL_BENCHMARKS = "mlgo", "file", "table", "acl-agent", "acl"
# Its setup has a kernel's name as `kernels`, its version as `launch`, and its keys as `driver`.
TRITON = "triton"

# Our kernels' times say little of ACL's, and neither ACL nor `Predictor` can run a user's own kernels.
_READERS: dict[str, tuple[Reader, ...]] = {OUR_KERNELS: ("mlgo",), BENCH_FILE: (), TRITON: ()}


@dataclass(frozen=True)
class Setup:
    """What made a timing. Timings of different setups never mix."""

    bench: str
    kernels: str  # their version; or a bench file's name, and any keys of its own
    launch: str  # "derived" or "acl"; empty where the bench does not say
    device: str
    driver: str
    ip: str = field(default="", compare=False)  # only a name for the device, and empty if unknown

    def __str__(self) -> str:
        if self.bench == TRITON:
            return f"{self.device} (Triton's {self.kernels}, version {self.launch})"
        bench = "your kernels:" if self.bench == BENCH_FILE else self.bench
        parts = f"{bench} {self.kernels}".strip(), self.launch and f"{self.launch} launch", self.driver
        return f"{self.device} ({'; '.join(filter(None, parts))})"

    @property
    def kernel(self) -> str:
        """The name of a Triton kernel, after its file's. It is empty for any other bench."""
        return self.kernels if self.bench == TRITON else ""

    @property
    def function(self) -> str:
        """That name less its file's, which is how picks.py and the user know the kernel."""
        return self.kernel.rpartition(".")[2]

    @property
    def readers(self) -> tuple[Reader, ...]:
        """The readers for whom a .mlgo file may be made from these timings."""
        return _READERS.get(self.bench, ("acl", "mlgo"))

    @property
    def reader(self) -> Reader:
        """Whom these timings are for, unless `--for` says otherwise."""
        return "acl" if self.launch == "acl" and "acl" in self.readers else "mlgo"

    def differences(self, other: "Setup") -> list[str]:
        return [f"{name} {ours!r}, not {theirs!r}" for name, ours, theirs in self._differing(other)]

    def news_since(self, old: "Setup") -> str:
        """What has changed since `old`, in words."""
        if old.bench != self.bench:
            return f"the bench has changed from {old} to {self}"
        kernels = {BENCH_FILE: "the bench file", TABLE: "the table", OUR_KERNELS: "the kernels' version"}
        words = {"kernels": kernels.get(self.bench, "ACL's release")}
        if self.bench == TRITON:
            words |= {"launch": "the kernel's version", "driver": "the list of its keys"}
        return "; ".join(
            f"{words.get(name, f'the {name}')} has changed from {was!r} to {now!r}"
            for name, now, was in self._differing(old)
        )

    def _differing(self, other: "Setup") -> list[tuple[str, str, str]]:
        names = (part.name for part in fields(self) if part.compare)
        values = ((name, getattr(self, name), getattr(other, name)) for name in names)
        return [(name, ours, theirs) for name, ours, theirs in values if ours != theirs]
