"""What `mlgo compare` finds in profiles.

One profile shows where the time goes, and how much of it a heuristics file can touch. Two profiles of one
network, taken without and with a file, show what changed in each layer.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from mlgo.errors import MlgoError
from mlgo.shapes.armnn.profile import GEMM_KERNEL, HOW_TO_TIME, LayerRun, read_layer_runs

_ON_GPU, _ON_CPU = ("Cl", "GpuFsa"), ("Neon", "Ref")  # how the names of workloads start
_TOLERANCE = 0.05  # a change below this share is taken as noise, however steady the runs are
_ONE_INFERENCE = "holds one inference, which includes one-off work such as packing the weights: run several"


@dataclass(frozen=True, slots=True)
class KernelTime:
    name: str
    launches: int  # in one inference
    time_us: float
    tunable: bool  # a .mlgo file chooses it


@dataclass(frozen=True, slots=True)
class LayerTime:
    name: str
    time_us: float
    kernels: list[KernelTime]  # none where the time is the wall clock's

    @property
    def tunable_us(self) -> float:
        return sum(kernel.time_us for kernel in self.kernels if kernel.tunable)


@dataclass(frozen=True, slots=True)
class Breakdown:
    clock: str  # "kernel timers" or "wall clock"
    layers: list[LayerTime]  # in the order run
    kernels: list[KernelTime]  # the slowest first
    total_us: float
    tunable_us: float | None  # None if a GPU's kernels were not timed
    on_gpu: bool
    caveats: list[str]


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
        if not self.speedup or abs(gain) <= max(self.noise_us, _TOLERANCE * self.before_us):
            return "same"
        return "faster" if gain > 0 else "slower"


@dataclass(frozen=True, slots=True)
class Comparison:
    clock: str  # "kernel timers" or "wall clock"
    layers: list[Change]
    total: Change
    caveats: list[str]


def break_down(path: str) -> Breakdown:
    runs = read_layer_runs(path)
    timed = _has_kernel_times(runs)
    on_gpu = any(run.workload.startswith(_ON_GPU) for run in runs)
    gpu_timed = _has_kernel_times(run for run in runs if run.workload.startswith(_ON_GPU))
    layers, left_out = [], []
    for number, run in enumerate(runs, 1):
        if kernels := _kernel_times(run):
            layers.append(LayerTime(run.title(number), sum(kernel.time_us for kernel in kernels), kernels))
        # A layer that fell back on the CPU takes its wall time. A copy's includes waiting for the kernels.
        elif run.wall_us and (not timed or run.workload.startswith(_ON_CPU)):
            layers.append(LayerTime(run.title(number), _steady(run.wall_us)[0], []))
        else:
            left_out.append(run.workload)
    if not (total_us := sum(layer.time_us for layer in layers)):
        raise MlgoError(f"every time in {path} is zero: {HOW_TO_TIME}")

    caveats = []
    if max(run.inferences for run in runs) < 2:
        caveats.append(f"{path} {_ONE_INFERENCE}")
    if left_out:
        names = ", ".join(dict.fromkeys(left_out))
        caveats.append(
            f"{len(left_out)} of {len(runs)} workloads have no kernel time, and are left out: {names}"
        )
    kernels = _summed_by_name(kernel for layer in layers for kernel in layer.kernels)
    tunable_us = None if on_gpu and not gpu_timed else sum(layer.tunable_us for layer in layers)
    clock = "kernel timers" if timed else "wall clock"
    return Breakdown(clock, layers, kernels, total_us, tunable_us, on_gpu, caveats)


def compare(before_path: str, after_path: str) -> Comparison:
    profiles = {path: read_layer_runs(path) for path in (before_path, after_path)}
    before, after = profiles[before_path], profiles[after_path]
    if difference := _difference(before, after):
        raise MlgoError(f"{before_path} and {after_path} are not profiles of one network: {difference}")
    untimed = [path for path, runs in profiles.items() if not _has_kernel_times(runs)]
    layers = []
    for number, (old, new) in enumerate(zip(before, after, strict=True), 1):
        times = (old.wall_us, new.wall_us) if untimed else (old.kernels_us, new.kernels_us)
        # The wall time of a copy includes waiting for the kernels, so the two clocks are never added.
        if all(times):
            (old_us, old_noise), (new_us, new_noise) = map(_steady, times)
            name = old.name or new.title(number)
            layers.append(
                Change(name, old_us, new_us, old_noise + new_noise, old.gemm_kernels, new.gemm_kernels)
            )
    old_us, new_us = sum(c.before_us for c in layers), sum(c.after_us for c in layers)
    if not (old_us and new_us):
        path = after_path if old_us else before_path
        raise MlgoError(f"every time in {path} is zero: {HOW_TO_TIME}")

    caveats = [
        f"{path} {_ONE_INFERENCE}"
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


def _has_kernel_times(runs: Iterable[LayerRun]) -> bool:
    return any(any(run.kernels_us) for run in runs)


def _steady(times_us: list[float]) -> tuple[float, float]:
    """The median time without the first inference, and the median distance from it."""
    if len(times_us) > 1:
        times_us = times_us[1:]
    middle = median(times_us)
    return middle, median(abs(time - middle) for time in times_us)


def _kernel_times(run: LayerRun) -> list[KernelTime]:
    """The time of each kernel, without any that only the first of several inferences ran."""
    kernels = []
    for timer in run.kernels:
        times_us = timer.times_us + [0.0] * (run.inferences - len(timer.times_us))
        if times_us and (time_us := _steady(times_us)[0]):
            kernels.append(KernelTime(timer.name, 1, time_us, bool(GEMM_KERNEL.match(timer.name))))
    return _summed_by_name(kernels)


def _summed_by_name(kernels: Iterable[KernelTime]) -> list[KernelTime]:
    groups = defaultdict(list)
    for kernel in kernels:
        groups[kernel.name].append(kernel)
    totals = (
        KernelTime(name, sum(k.launches for k in group), sum(k.time_us for k in group), group[0].tunable)
        for name, group in groups.items()
    )
    return sorted(totals, key=lambda kernel: -kernel.time_us)


def _difference(before: list[LayerRun], after: list[LayerRun]) -> str | None:
    if len(before) != len(after):
        return f"they run {len(before)} and {len(after)} workloads"
    for number, (old, new) in enumerate(zip(before, after, strict=True), 1):
        if old.workload != new.workload:
            return f"workload {number} is {old.workload} in one and {new.workload} in the other"
        if old.shapes and new.shapes and old.shapes != new.shapes:
            return f"workload {number} maps {old.shapes} in one and {new.shapes} in the other"
    return None
