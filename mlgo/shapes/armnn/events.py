"""The events of a profile: which workloads ran in each inference, and for how long."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from mlgo.shapes.armnn.documents import Element

# Since 23.08 the layer's name comes first. Before 19.08 there is no counter at the end.
_WORKLOAD = re.compile(r"(?:(.*)_)?([A-Za-z0-9]+)_Execute(?:_#\d+)?", re.DOTALL)
_KERNEL = re.compile(r"(?:OpenCl|Neon)KernelTimer/\d+: *(\S*)(?: GWS(\[[\d, ]*\]))?")
_COUNTER = re.compile(r"_#\d+$")
_MICROSECONDS = {"ns": 1e-3, "us": 1, "ms": 1e3, "s": 1e6}


@dataclass(frozen=True, slots=True)
class KernelTimer:
    name: str
    work_size: str  # global, as printed
    times_us: list[float]  # one for each inference


@dataclass(frozen=True, slots=True)
class Event:
    """One workload, which is what a layer becomes on a backend."""

    name: str  # the layer's; empty before 23.08
    workload: str  # ClConvolution2dWorkload
    guid: str
    node: Element

    def wall_us(self) -> list[float]:
        clocks = (child for child in self.node.children if _COUNTER.sub("", child.key) == "Wall clock time")
        return _times_us(next(clocks, self.node))

    def kernels(self) -> list[KernelTimer]:
        timers = ((_KERNEL.match(_COUNTER.sub("", node.key)), node) for node in self.node.walk())
        return [KernelTimer(timer[1], timer[2] or "", _times_us(node)) for timer, node in timers if timer]


def events(document: Element) -> list[Event]:
    sections = (node for node in document.walk() if node.key.startswith("inference_measurements"))
    return [event for section in sections for event in _workloads(section)]


def _workloads(parent: Element) -> Iterator[Event]:
    for node in parent.children:
        if key := _WORKLOAD.fullmatch(node.key):
            yield Event(key[1] or "", key[2], node.values.get("GUID", ""), node)
        else:
            yield from _workloads(node)


def _times_us(measurement: Element) -> list[float]:
    unit, raw = measurement.values.get("unit", "us"), measurement.values.get("raw", "")
    if unit not in _MICROSECONDS:
        raise ValueError(f"unknown unit {unit[:20]!r}")
    times = [float(time) * _MICROSECONDS[unit] for time in raw.replace(",", " ").split()]
    if not all(0 <= time < math.inf for time in times):
        raise ValueError("a time is negative or infinite")
    return times
