"""What ONNX Runtime can say: the shapes of its own operators, and those of a whole run. Needs its extra."""

import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import onnx
from onnx import helper

from mlgo.errors import MlgoError
from mlgo.shapes.onnx.nodes import Tensor

# Its builds report to Microsoft unless this is set before they load, and mlgo uses no network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime  # type: ignore[import-untyped]
from onnxruntime.capi import onnxruntime_pybind11_state as native  # type: ignore[import-untyped]

Run = tuple[tuple[Tensor, ...], tuple[Tensor, ...]]  # the inputs and the outputs that a node had, once

_FATAL_ONLY = 4  # any error is raised too
_IR_VERSION = 8  # which every release reads
_ELEMENTS = {name.lower(): element for name, element in onnx.TensorProto.DataType.items()}


def infer(node: onnx.NodeProto, inputs: Mapping[str, Tensor], opset: int) -> list[Tensor]:
    """A tensor for each of `node.output`. Raises ValueError if ONNX Runtime does not take the node."""
    graph = helper.make_graph([node], "node", [], [])
    graph.output.extend(helper.make_empty_tensor_value_info(name) for name in node.output if name)
    for name, tensor in inputs.items():
        if tensor.value:
            graph.initializer.append(tensor.value)
            graph.initializer[-1].name = name
        else:
            graph.input.append(helper.make_value_info(name, tensor.type))
    opsets = [helper.make_opsetid(*entry) for entry in {node.domain: 1, "": opset}.items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    try:
        # Loading infers the shapes. The public class would go on to ask for a kernel, and many of these
        # operators have none for a CPU.
        session = native.InferenceSession(_options(), model.SerializeToString(), False, False)
        found = {output.name: _inferred(output.type, output.shape) for output in session.outputs_meta}
    except Exception as error:  # its errors have no other base
        raise ValueError(str(error)) from None
    return [found.get(name, Tensor()) for name in node.output]


def profile(path: str, model: onnx.ModelProto | None, sample: Mapping[str, Any]) -> dict[str, list[Run]]:
    """Run the file once, or `model` in its place, with no optimisation. Gives each node's runs, by name."""
    options = _options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")  # or weights would go unrecorded
    if model:
        home = os.path.dirname(os.path.abspath(path))
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", home)
    options.enable_profiling = True
    onnxruntime.set_seed(0)  # a speech network draws its lengths, and every command should find the same
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = os.path.join(folder, "profile")
        try:
            source = model.SerializeToString() if model else path
            session = onnxruntime.InferenceSession(
                source, options, ["CPUExecutionProvider"], enable_fallback=False
            )
            session.run(None, sample)
        except Exception as error:
            raise MlgoError(f"ONNX Runtime cannot run {path} on the sample: {str(error).strip()}") from None
        with open(session.end_profiling(), encoding="utf-8", errors="replace") as file:
            events = json.load(file)
    if not any(event["name"] == "model_run" for event in events):  # the last event
        raise MlgoError(f"{path} runs more nodes than ONNX Runtime's profiler records: give a smaller sample")
    runs = defaultdict(list)
    for event in events:
        if "input_type_shape" in (details := event.get("args", {})):
            run = _recorded(details["input_type_shape"]), _recorded(details["output_type_shape"])
            runs[event["name"].removesuffix("_kernel_time")].append(run)
    return runs


def _options() -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    return options


def _inferred(kind: str, sizes: list[int | str | None]) -> Tensor:
    """An inferred output as a tensor. An unknown rank comes as no axes, so a scalar is unknown too."""
    shape = tuple(size for size in sizes if isinstance(size, int) and size >= 0)
    element = _ELEMENTS.get(kind.removeprefix("tensor(").removesuffix(")"), onnx.TensorProto.UNDEFINED)
    return Tensor(element, shape if sizes and len(shape) == len(sizes) else None)


def _recorded(tensors: list[dict[str, list[int]]]) -> tuple[Tensor, ...]:
    return tuple(
        Tensor(_ELEMENTS.get(kind.lower(), onnx.TensorProto.UNDEFINED), tuple(shape))
        for tensor in tensors
        for kind, shape in tensor.items()
    )
