"""The times of each layer in one profile."""

import re
from dataclasses import dataclass
from itertools import zip_longest
from statistics import median

from mlgo.errors import FormatError, MlgoError
from mlgo.kinds import Kind, kind_of
from mlgo.shapes.armnn.documents import documents
from mlgo.shapes.armnn.events import KernelTimer, events
from mlgo.tables.content import read_content

GEMM_KERNEL = re.compile(r"gemm(lowp)?_mm_|gemm_reshape_")  # the kernels that a .mlgo file chooses
HOW_TO_TIME = "profile with KernelProfilingEnabled (ExecuteNetwork -e)"
ONE_INFERENCE = "holds one inference, which includes one-off work such as packing the weights: run several"


@dataclass(frozen=True, slots=True)
class LayerRun:
    """One layer in one profile. Each list of times has an entry for each inference."""

    name: str  # empty before 23.08
    workload: str
    shapes: str  # `[1,8] to [1,4]`, if the profile has details
    wall_us: list[float]
    kernels: list[KernelTimer]

    @property
    def kernels_us(self) -> list[float]:
        return [sum(times) for times in zip_longest(*(k.times_us for k in self.kernels), fillvalue=0.0)]

    @property
    def gemm_kernels(self) -> tuple[str, ...]:
        """Each with its global work size, which shows the block sizes."""
        gemms = (f"{k.name} {k.work_size}".strip() for k in self.kernels if GEMM_KERNEL.match(k.name))
        return tuple(sorted(set(gemms)))

    @property
    def inferences(self) -> int:
        return len(self.wall_us or self.kernels_us)

    def title(self, number: int) -> str:
        """Its name, or else its workload and its place in the network."""
        return self.name or f"{self.workload.removesuffix('Workload')} {number}"


def steady(times_us: list[float]) -> tuple[float, float]:
    """The median time without the first inference, and the median distance from it."""
    times_us = times_us[1:] or times_us
    middle = median(times_us)
    return middle, median(abs(time - middle) for time in times_us)


def read_layer_runs(path: str) -> list[LayerRun]:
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
                runs.append(LayerRun(event.name, event.workload, shapes, event.wall_us(), event.kernels()))
            except ValueError as error:
                raise FormatError(
                    f"{path}: the times of {event.node.key[:200]} are damaged: {error}"
                ) from None
        # The delegate prints all that it knows of a subgraph after each inference, so the last has it all.
        subgraphs[tuple((event.workload, event.guid) for event in ran)] = runs
    if not (runs := [run for subgraph in subgraphs.values() for run in subgraph]):
        raise MlgoError(f"{path} holds no layer times: run ExecuteNetwork with -e, and not details-only")
    return runs
