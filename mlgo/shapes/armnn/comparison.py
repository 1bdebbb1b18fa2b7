"""Two profiles of one network, taken without and with a heuristics file: what changed, layer by layer."""

from dataclasses import dataclass

from mlgo.errors import MlgoError
from mlgo.shapes.armnn.runs import HOW_TO_TIME, ONE_INFERENCE, LayerRun, read_layer_runs, steady

TOLERANCE = 0.05  # a change below this share is taken as noise, however steady the runs are


@dataclass(frozen=True, slots=True)
class Change:
    name: str
    before_us: float
    after_us: float
    noise_us: float
    before_kernels: tuple[str, ...] = ()
    after_kernels: tuple[str, ...] = ()

    @property
    def kernels_changed(self) -> bool:
        return self.before_kernels != self.after_kernels

    @property
    def speedup(self) -> float | None:
        return self.before_us / self.after_us if self.before_us and self.after_us else None

    @property
    def outcome(self) -> str:
        gain = self.before_us - self.after_us
        if not self.speedup or abs(gain) <= max(self.noise_us, TOLERANCE * self.before_us):
            return "same"
        return "faster" if gain > 0 else "slower"


@dataclass(frozen=True, slots=True)
class Comparison:
    clock: str  # "kernel timers" or "wall clock"
    layers: list[Change]
    total: Change
    caveats: list[str]


def compare(before_path: str, after_path: str) -> Comparison:
    profiles = {path: read_layer_runs(path) for path in (before_path, after_path)}
    before, after = profiles[before_path], profiles[after_path]
    if difference := _difference(before, after):
        raise MlgoError(f"{before_path} and {after_path} are not profiles of one network: {difference}")
    untimed = [path for path, runs in profiles.items() if not any(any(run.kernels_us) for run in runs)]
    layers = []
    for number, (old, new) in enumerate(zip(before, after, strict=True), 1):
        times = (old.wall_us, new.wall_us) if untimed else (old.kernels_us, new.kernels_us)
        # The wall time of a copy includes waiting for the kernels, so the two clocks are never added.
        if all(times):
            (old_us, old_noise), (new_us, new_noise) = map(steady, times)
            name = old.name or new.title(number)
            layers.append(
                Change(name, old_us, new_us, old_noise + new_noise, old.gemm_kernels, new.gemm_kernels)
            )
    old_us, new_us = sum(c.before_us for c in layers), sum(c.after_us for c in layers)
    if not (old_us and new_us):
        path = after_path if old_us else before_path
        raise MlgoError(f"every time in {path} is zero: {HOW_TO_TIME}")

    caveats = [
        f"{path} {ONE_INFERENCE}"
        for path, runs in profiles.items()
        if max(run.inferences for run in runs) < 2
    ]
    caveats += (
        f"{path} has no kernel times, and on a GPU the wall clock covers only enqueuing: {HOW_TO_TIME}"
        for path in untimed
        if any(run.workload.startswith("Cl") for run in profiles[path])
    )
    total = Change("total", old_us, new_us, sum(c.noise_us**2 for c in layers) ** 0.5)
    return Comparison("wall clock" if untimed else "kernel timers", layers, total, caveats)


def _difference(before: list[LayerRun], after: list[LayerRun]) -> str | None:
    if len(before) != len(after):
        return f"they run {len(before)} and {len(after)} workloads"
    for number, (old, new) in enumerate(zip(before, after, strict=True), 1):
        if old.workload != new.workload:
            return f"workload {number} is {old.workload} in one and {new.workload} in the other"
        if old.shapes and new.shapes and old.shapes != new.shapes:
            return f"workload {number} maps {old.shapes} in one and {new.shapes} in the other"
    return None
