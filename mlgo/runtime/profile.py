"""Each `matmul`, in the layout of Arm NN's profiling details, which `mlgo shapes` reads."""

import json
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyopencl as cl

from mlgo.files import Kind, StrPath, write_file
from mlgo.opencl.commands import Command, Enqueued, KernelRun
from mlgo.opencl.context import Context
from mlgo.runtime.operands import Call
from mlgo.runtime.sources import Choice

_WORKLOAD = "ClBatchMatMulWorkload"
_TYPES = {
    "float32": "Float32",
    "float16": "Float16",
    "uint8": "QAsymmU8",
    "int8": "QAsymmS8",
    "int32": "Signed32",
}
_UNSETTLED = 256  # calls whose events are still held


@dataclass(slots=True)
class _ProfiledCall:
    name: str
    details: dict[str, object]
    wall_us: float
    context: Context | None  # until the entry is settled
    kernels: list[tuple[str, cl.Event]]
    times_us: list[tuple[str, float]] = field(default_factory=list)


class Profile:
    def __init__(self) -> None:
        self._calls: list[_ProfiledCall] = []
        self._settled = 0
        self._lock = threading.RLock()

    def add(self, call: Call, context: Context, choice: Choice, ran: Enqueued, started: float) -> None:
        """`started` is the `perf_counter` of the call's start."""
        wall_us = (time.perf_counter() - started) * 1e6
        signature, in_type = call.signature, call.a.dtype
        m, n, k, b = signature.problem.shape
        details: dict[str, object] = {
            "Input 0": _tensor((b, m, k), in_type),
            "Input 1": _tensor((1 if signature.shared_rhs else b, k, n), call.b.dtype),
            "Output 0": _tensor((b, m, n), call.out_type),
            "Layer Name": call.name,
            "Config": str(choice.config),
            "Source": choice.source,
        }
        kernels = [(_label(command, choice), event) for command, event in ran]
        with self._lock:
            self._calls.append(_ProfiledCall(call.name, details, wall_us, context, kernels))
            if len(self._calls) - self._settled > _UNSETTLED:
                self.settle()

    def settle(self) -> None:
        """Trade the events for their times."""
        with self._lock:
            for call in self._calls[self._settled :]:
                assert call.context
                call.times_us = [(name, _time_us(call.context, event)) for name, event in call.kernels]
                call.context, call.kernels = None, []
            self._settled = len(self._calls)

    def write(self, path: StrPath) -> None:
        with self._lock:
            self.settle()
            calls = list(enumerate(self._calls, 1))
        graph = [
            {"Name": f"{_WORKLOAD}_Construct", "GUID": str(guid), **call.details} for guid, call in calls
        ]
        workloads = {}
        for guid, call in calls:
            number = guid + 2
            timers = {
                f"OpenClKernelTimer/{index}: {kernel}_#{number}": _measurement(time_us)
                for index, (kernel, time_us) in enumerate(call.times_us)
            }
            event = {"GUID": str(guid), **_event(number, call.wall_us), **timers}
            workloads[f"{call.name}_{_WORKLOAD}_Execute_#{number}"] = event
        total_us = sum(call.wall_us for _, call in calls)
        inference = _event(1, total_us) | {"Execute_#2": _event(2, total_us) | workloads}
        document = {"ArmNN": {"Graph": graph, "inference_measurements_#1": inference}}
        write_file(path, Kind.PROFILE, json.dumps(document, indent="\t") + "\n")


def _tensor(shape: tuple[int, ...], dtype: np.dtype[Any]) -> dict[str, str]:
    return {"Shape": _listed(shape), "DataType": _TYPES[dtype.name], "Num Dims": str(len(shape))}


def _label(command: Command, choice: Choice) -> str:
    """A command's name, after ACL's kernel of the same job, so that tools for its profiles know it."""
    if not isinstance(command, KernelRun):
        return "copy_to_image"
    names = {
        "multiply": f"gemm_mm_{choice.config.strategy.replace('-', '_')}",
        "pack_lhs": "gemm_reshape_lhs_matrix",
        "pack_rhs": "gemm_reshape_rhs_matrix",
    }
    (grid, group), name = command.sizes, names.get(command.kernel.name, command.kernel.name)
    return f"{name} GWS{_listed(grid)}" + (f" LWS{_listed(group)}" if group else "")


def _listed(sizes: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, sizes))}]"


def _time_us(context: Context, event: cl.Event) -> float:
    """An event's time; zero on a caller's queue that was made without profiling, as in Arm NN."""
    event.wait()
    if not event.command_queue.properties & cl.command_queue_properties.PROFILING_ENABLE:
        return 0.0
    return context.duration_us([event])


def _event(number: int, wall_us: float) -> dict[str, object]:
    return {"type": "Event", f"Wall clock time_#{number}": _measurement(wall_us)}


def _measurement(time_us: float) -> dict[str, object]:
    return {"type": "Measurement", "raw": [round(time_us, 6)], "unit": "us"}
