"""Each `matmul`, in the layout of Arm NN's profiling details, which `mlgo shapes` reads."""

import json
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyopencl as cl

from mlgo.files import StrPath, write_file
from mlgo.opencl.driver.operator import INPUT_TYPES, Gemm
from mlgo.runtime.choice import Choice
from mlgo.runtime.matmul.signature import Signature

_WORKLOAD = "ClBatchMatMulWorkload"
_TYPES = {"float32": "Float32", "float16": "Float16", "uint8": "QAsymmU8", "int32": "Signed32"}
_UNSETTLED = 256  # calls whose events are still held


@dataclass(slots=True)
class _Call:
    name: str
    details: dict[str, object]
    wall_us: float
    kernels: list[tuple[str, cl.Event]]
    times_us: list[tuple[str, float]] = field(default_factory=list)


class Profile:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._settled = 0
        self._lock = threading.RLock()

    def add(
        self,
        name: str,
        signature: Signature,
        out_type: np.dtype[Any],
        choice: Choice,
        gemm: Gemm,
        packing: list[cl.Event],
        events: list[cl.Event],
        wall_s: float,
    ) -> None:
        (m, n, k, b), in_type = signature.problem.shape, INPUT_TYPES[signature.problem.dtype]
        details: dict[str, object] = {
            "Input 0": _tensor((b, m, k), in_type),
            "Input 1": _tensor((1 if signature.shared_rhs else b, k, n), in_type),
            "Output 0": _tensor((b, m, n), out_type),
            "Layer Name": name,
            "Config": str(choice.config),
            "Source": choice.source,
        }
        # Named after ACL's kernels of the same job, so that tools for its profiles know them.
        multiply = f"gemm_mm_{gemm.plan.config.strategy.replace('-', '_')}{_sizes(gemm, 'multiply')}"
        names = [f"gemm_reshape_rhs_matrix{_sizes(gemm, 'pack_rhs')}", "copy_to_image"][: len(packing)]
        names += [f"gemm_reshape_lhs_matrix{_sizes(gemm, 'pack_lhs')}", multiply][-len(events) :]
        with self._lock:
            self._calls.append(
                _Call(name, details, wall_s * 1e6, list(zip(names, packing + events, strict=True)))
            )
            if len(self._calls) - self._settled > _UNSETTLED:
                self.settle()

    def settle(self) -> None:
        """Trade the events for their times."""
        with self._lock:
            for call in self._calls[self._settled :]:
                call.times_us, call.kernels = [(name, _time_us(event)) for name, event in call.kernels], []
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
        write_file(path, json.dumps(document, indent="\t") + "\n")


def _tensor(shape: tuple[int, ...], dtype: np.dtype[Any]) -> dict[str, str]:
    return {"Shape": _listed(shape), "DataType": _TYPES[dtype.name], "Num Dims": str(len(shape))}


def _sizes(gemm: Gemm, kernel: str) -> str:
    grid, group = gemm.sizes[kernel]
    return f" GWS{_listed(grid)}" + (f" LWS{_listed(group)}" if group else "")


def _listed(sizes: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, sizes))}]"


def _time_us(event: cl.Event) -> float:
    """Zero on a caller's queue that was made without profiling, as in Arm NN."""
    event.wait()
    if not event.command_queue.properties & cl.command_queue_properties.PROFILING_ENABLE:
        return 0.0
    return (event.profile.end - event.profile.start) / 1000


def _event(number: int, wall_us: float) -> dict[str, object]:
    return {"type": "Event", f"Wall clock time_#{number}": _measurement(wall_us)}


def _measurement(time_us: float) -> dict[str, object]:
    return {"type": "Measurement", "raw": [round(time_us, 6)], "unit": "us"}
