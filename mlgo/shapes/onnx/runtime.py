"""What ONNX Runtime can say: the shapes of its own operators, of one node that is run, and of a whole run."""

import json
import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mlgo.errors import MlgoError
from mlgo.shapes.onnx.nodes import Tensor, is_random, stored

# Its builds report to Microsoft unless this is set before they load, and mlgo uses no network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime  # type: ignore[import-untyped]
from onnxruntime.capi import onnxruntime_pybind11_state as native  # type: ignore[import-untyped]

Run = tuple[tuple[Tensor, ...], tuple[Tensor, ...]]  # the inputs and the outputs that a node had, once

_FATAL_ONLY = 4  # any error is raised too
_IR_VERSION = 8  # which every release reads
_MOST_VALUES = 1 << 28  # in the inputs of a trial
_ELEMENTS = {name.lower(): element for name, element in onnx.TensorProto.DataType.items()}


def infer(node: onnx.NodeProto, inputs: Mapping[str, Tensor], opset: int) -> list[Tensor]:
    """A tensor for each of `node.output`. Raises ValueError if ONNX Runtime does not take the node."""
    try:
        # Loading infers the shapes. The public class would go on to ask for a kernel, and many of these
        # operators have none for a CPU.
        session = native.InferenceSession(_options(), _alone(node, inputs, opset), False, False)
        found = {output.name: _inferred(output.type, output.shape) for output in session.outputs_meta}
    except Exception as error:  # its errors have no other base
        raise ValueError(str(error)) from None
    return [found.get(name, Tensor()) for name in node.output]


def trial(node: onnx.NodeProto, inputs: Mapping[str, Tensor], opset: int) -> list[Tensor] | None:
    """The outputs of a node that is run alone, on zeros and on other values, if their shapes agree."""
    fed = {name: tensor for name, tensor in inputs.items() if not tensor.value}
    parts = [
        part for tensor in fed.values() for part in (tensor.items if tensor.items is not None else [tensor])
    ]
    if (
        any(part.shape is None for part in parts)
        or sum(math.prod(x.shape or ()) for x in parts) > _MOST_VALUES
    ):
        return None
    options, names, runs = _options(), [name for name in node.output if name], []
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(_alone(node, inputs, opset), options, ["CPUExecutionProvider"])
        for step in 0, 1:
            feeds = {name: _made_up(x, step * place) for place, (name, x) in enumerate(fed.items(), 1)}
            runs.append(dict(zip(names, session.run(names, feeds), strict=True)))
        first, second = ({name: _of_result(result) for name, result in run.items()} for run in runs)
    except Exception:  # it has no kernel, or the values do not suit it
        return None
    if not (fed or is_random(node)):
        first |= {
            name: stored(numpy_helper.from_array(runs[0][name])) for name in names if first[name].is_small
        }
    elif first != second:
        return None
    return [first.get(name, Tensor()) for name in node.output]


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


def _alone(node: onnx.NodeProto, inputs: Mapping[str, Tensor], opset: int) -> bytes:
    """A model of one node. The inputs whose values are known are its weights."""
    graph = helper.make_graph([node], "node", [], [])
    graph.output.extend(helper.make_empty_tensor_value_info(name) for name in node.output if name)
    for name, tensor in inputs.items():
        if tensor.value:
            graph.initializer.append(tensor.value)
            graph.initializer[-1].name = name
        else:
            graph.input.append(helper.make_value_info(name, tensor.type))
    opsets = [helper.make_opsetid(*entry) for entry in {node.domain: 1, "": opset}.items()]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString())


def _made_up(tensor: Tensor, first: int) -> Any:
    """Zeros, or else three numbers from `first` on, in turn. So any count, index or overlap differs."""
    if tensor.items is not None:
        return [_made_up(item, first) for item in tensor.items]
    array = np.zeros(tensor.shape or (), helper.tensor_dtype_to_np_dtype(tensor.element))
    for place in range(3) if first else ():
        array.reshape(-1)[place::3] = first + place
    return array


def _of_result(result: Any) -> Tensor:
    if isinstance(result, list):
        items = tuple(map(_of_result, result))
        return Tensor(items[0].element, items=items)
    return Tensor(helper.np_dtype_to_tensor_dtype(result.dtype), result.shape)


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
