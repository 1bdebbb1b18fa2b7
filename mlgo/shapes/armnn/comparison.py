"""Two profiles of one network, taken without and with a heuristics file: what changed, layer by layer."""

import re
from dataclasses import dataclass
from itertools import zip_longest
from statistics import median

from mlgo.errors import FormatError, MlgoError
from mlgo.kinds import Kind, kind_of
from mlgo.shapes.armnn.documents import documents
from mlgo.shapes.armnn.events import Event, events
from mlgo.tables.content import read_content

TOLERANCE = 0.05  # a change below this share is taken as noise, however steady the runs are
_GEMM_KERNEL = re.compile(r"gemm(lowp)?_mm_|gemm_reshape_")


@dataclass(frozen=True, slots=True)
class LayerRun:
    """One layer in one profile. Each list of times has an entry for each inference."""

    name: str
    workload: str
    shapes: str  # `[1,8] to [1,4]`, if the profile has details
    gemm_kernels: tuple[str, ...]  # each with its global work size, which shows the block sizes
    wall_us: list[float]
    kernels_us: list[float]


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
    profiles = {path: _read_runs(path) for path in (before_path, after_path)}
    before, after = profiles[before_path], profiles[after_path]
    if difference := _difference(before, after):
        raise MlgoError(f"{before_path} and {after_path} are not profiles of one network: {difference}")
    untimed = [path for path, runs in profiles.items() if not any(any(run.kernels_us) for run in runs)]
    layers = []
    for number, (old, new) in enumerate(zip(before, after, strict=True), 1):
        times = (old.wall_us, new.wall_us) if untimed else (old.kernels_us, new.kernels_us)
        # The wall time of a copy includes waiting for the kernels, so the two clocks are never added.
        if all(times):
            (old_us, old_noise), (new_us, new_noise) = map(_steady, times)
            name = old.name or new.name or f"{old.workload.removesuffix('Workload')} {number}"
            layers.append(
                Change(name, old_us, new_us, old_noise + new_noise, old.gemm_kernels, new.gemm_kernels)
            )
    old_us, new_us = sum(c.before_us for c in layers), sum(c.after_us for c in layers)
    if not (old_us and new_us):
        path = after_path if old_us else before_path
        raise MlgoError(
            f"every time in {path} is zero: profile with KernelProfilingEnabled (ExecuteNetwork -e)"
        )

    caveats = [
        f"{path} holds one inference, which includes one-off work such as packing the weights: run several"
        for path, runs in profiles.items()
        if max(len(run.wall_us or run.kernels_us) for run in runs) < 2
    ]
    caveats += (
        f"{path} has no kernel times, and on a GPU the wall clock covers only enqueuing: "
        "profile with KernelProfilingEnabled (ExecuteNetwork -e)"
        for path in untimed
        if any(run.workload.startswith("Cl") for run in profiles[path])
    )
    total = Change("total", old_us, new_us, sum(c.noise_us**2 for c in layers) ** 0.5)
    return Comparison("wall clock" if untimed else "kernel timers", layers, total, caveats)


def _steady(times_us: list[float]) -> tuple[float, float]:
    """The median time without the first inference, and the median distance from it."""
    times_us = times_us[1:] or times_us
    middle = median(times_us)
    return middle, median(abs(time - middle) for time in times_us)


def _difference(before: list[LayerRun], after: list[LayerRun]) -> str | None:
    if len(before) != len(after):
        return f"they run {len(before)} and {len(after)} workloads"
    for number, (old, new) in enumerate(zip(before, after, strict=True), 1):
        if old.workload != new.workload:
            return f"workload {number} is {old.workload} in one and {new.workload} in the other"
        if old.shapes and new.shapes and old.shapes != new.shapes:
            return f"workload {number} maps {old.shapes} in one and {new.shapes} in the other"
    return None


def _read_runs(path: str) -> list[LayerRun]:
    if kind_of(content := read_content(path)) is not Kind.PROFILE:
        raise FormatError(f"{path} holds no Arm NN profile: save what ExecuteNetwork -e prints")
    subgraphs: dict[tuple[tuple[str, str], ...], list[LayerRun]] = {}
    for document, unclosed in documents(path, content):
        if unclosed:
            raise FormatError(f"{path} is truncated: it ends inside a profile")
        details = {node.values.get("GUID"): node for node in document.walk() if "Name" in node.values}
        ran = [event for event in events(document) if not event.workload.endswith("ConstantWorkload")]
        runs = []
        for event in ran:
            tensors = details[event.guid].children if event.guid in details else []
            shapes = " to ".join(
                t.values.get("Shape", "") for t in tensors if t.key in ("Input 0", "Output 0")
            )
            try:
                runs.append(_run(event, shapes))
            except ValueError as error:
                raise FormatError(
                    f"{path}: the times of {event.node.key[:200]} are damaged: {error}"
                ) from None
        # The delegate prints all that it knows of a subgraph after each inference, so the last has it all.
        subgraphs[tuple((event.workload, event.guid) for event in ran)] = runs
    if not (runs := [run for subgraph in subgraphs.values() for run in subgraph]):
        raise MlgoError(f"{path} holds no layer times: run ExecuteNetwork with -e, and not details-only")
    return runs


def _run(event: Event, shapes: str) -> LayerRun:
    kernels = event.kernels()
    gemms = (f"{k.name} {k.work_size}".strip() for k in kernels if _GEMM_KERNEL.match(k.name))
    totals = [sum(times) for times in zip_longest(*(k.times_us for k in kernels), fillvalue=0.0)]
    return LayerRun(event.name, event.workload, shapes, tuple(sorted(set(gemms))), event.wall_us(), totals)
