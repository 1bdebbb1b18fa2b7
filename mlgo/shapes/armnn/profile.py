"""A log of Arm NN's profiler: its JSON documents, the workloads that ran, and the times of each layer.

The documents are often not valid JSON, so the parser asks only that brackets pair up. It keeps duplicate
keys, and takes commas as optional, a name unescaped and log lines anywhere.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from mlgo.errors import FormatError, MlgoError
from mlgo.files import PROFILE_OPENING, Kind, kind_of, lenient_text
from mlgo.tables.reader import read_content

GEMM_KERNEL = re.compile(r"gemm(lowp)?_mm_|gemm_reshape_")  # the kernels that a .mlgo file chooses
HOW_TO_TIME = "profile with KernelProfilingEnabled (ExecuteNetwork -e)"

_MAX_DEPTH = 100
_DOCUMENT_START = re.compile(PROFILE_OPENING)
_TOKEN = re.compile(
    r"""^[ \t]*+"(?P<heading>.*)":[ ]\{[ \t\r]*$          # the key may hold anything, quotes too
      | ^(?:Trace|Debug|Info|Warning|Error|Fatal):.*
      | "(?P<string>(?:[^"\\\n]++|\\.)*+)"?(?P<colon>[ \t]*:)?
      | \[(?P<numbers>[-+.,eE\d\s]*+)\]
      | (?P<open>[\[{]) | (?P<close>[\]}])""",
    re.MULTILINE | re.VERBOSE,
)

# Since 23.08 the layer's name comes first. Before 19.08 there is no counter at the end.
_WORKLOAD_KEY = re.compile(r"(?:(.*)_)?([A-Za-z0-9]+)_Execute(?:_#\d+)?", re.DOTALL)
_TIMER_KEY = re.compile(r"(?:OpenCl|Neon)KernelTimer/\d+: *(\S*)(?: GWS(\[[\d, ]*\]))?")
_COUNTER = re.compile(r"_#\d+$")
_MICROSECONDS = {"ns": 1e-3, "us": 1, "ms": 1e3, "s": 1e6}


@dataclass(slots=True)
class Element:
    """An object or an array. A list of numbers is kept as its text."""

    key: str = ""
    values: dict[str, str] = field(default_factory=dict)  # of a duplicate key, the first
    children: list["Element"] = field(default_factory=list)

    def child(self, *keys: str) -> "Element | None":
        """The child under the first of `keys` that there is."""
        return next((child for key in keys for child in self.children if child.key == key), None)

    def walk(self) -> Iterator["Element"]:
        yield self
        for child in self.children:
            yield from child.walk()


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
        timers = ((_TIMER_KEY.match(_COUNTER.sub("", node.key)), node) for node in self.node.walk())
        return [KernelTimer(timer[1], timer[2] or "", _times_us(node)) for timer, node in timers if timer]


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
        """The GEMM kernels, each with its global work size, which shows the block sizes."""
        gemms = (f"{k.name} {k.work_size}".strip() for k in self.kernels if GEMM_KERNEL.match(k.name))
        return tuple(sorted(set(gemms)))

    @property
    def inferences(self) -> int:
        return len(self.wall_us or self.kernels_us)

    def title(self, number: int) -> str:
        """The layer's name, or else its workload and its place in the network."""
        return self.name or f"{self.workload.removesuffix('Workload')} {number}"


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


def documents(path: str, content: bytes) -> Iterator[tuple[Element, list[Element]]]:
    """Each document, with the nodes that were still open if the text ended inside it."""
    text, position = lenient_text(content), 0
    while start := _DOCUMENT_START.search(text, position):
        stack, key, position = [root := Element()], "", len(text)
        for token in _TOKEN.finditer(text, start.start()):
            parent = stack[-1]
            match token.lastgroup:
                case "colon":
                    key = _unescape(token["string"])
                case "string" | "numbers" as kind:
                    parent.values.setdefault(key, token[kind])
                    key = ""
                case "heading" | "open":
                    node, key = Element(_unescape(token["heading"] or "") or key), ""
                    if not node.key and "Name" in parent.values:  # 21.08 prints it before the brace
                        node.values["Name"] = parent.values.pop("Name")
                    parent.children.append(node)
                    stack.append(node)
                    if len(stack) > _MAX_DEPTH:
                        raise FormatError(f"{path} nests deeper than the limit of {_MAX_DEPTH} levels")
                case "close" if len(stack) > 1:
                    stack.pop()
            if len(stack) == 1 and (root.children or "Graph" in root.values):
                position = token.end()
                break
        yield root, stack[1:]


def events(document: Element) -> list[Event]:
    """The workloads that ran in each inference."""
    sections = (node for node in document.walk() if node.key.startswith("inference_measurements"))
    return [event for section in sections for event in _workloads(section)]


def _unescape(key: str) -> str:
    try:
        return str(json.loads(f'"{key}"')) if "\\" in key else key
    except ValueError:
        return key


def _workloads(parent: Element) -> Iterator[Event]:
    for node in parent.children:
        if key := _WORKLOAD_KEY.fullmatch(node.key):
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
