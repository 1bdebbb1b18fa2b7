"""`--input`: a sample for a network's inputs, and the steps that the network really takes on it."""

import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from mlgo.errors import FormatError, MlgoError
from mlgo.shapes.onnx.graph import Step, Walk
from mlgo.shapes.onnx.nodes import MAX_VALUES, Tensor, fed_inputs, nodes_within
from mlgo.shapes.onnx.runtime import Run, profile

_SAMPLE_LIMIT = 4 << 30  # bytes, once expanded
_Sample = Mapping[str, Any]  # an array for each name


def read_sample(path: Path) -> _Sample:
    advice = "Save one with numpy.savez(FILE, NAME=array, ...), with an array of numbers for each input"
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if sum(member.file_size for member in archive.infolist()) > _SAMPLE_LIMIT:
                    raise MlgoError(
                        f"{path} expands past the limit of {_SAMPLE_LIMIT >> 30} GiB for a sample"
                    )
                return {
                    name.removesuffix(".npy"): np.lib.format.read_array(
                        archive.open(name), allow_pickle=False
                    )
                    for name in archive.namelist()
                }
        except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError, RuntimeError, ValueError) as error:
            cause = "it holds Python objects, which are never unpickled" if "pickle" in str(error) else error
            raise FormatError(f"{path} is not a whole .npz file of arrays: {cause}. {advice}") from None


def check_sample(sample: _Sample, source: Path, path: str, graph: onnx.GraphProto) -> None:
    inputs = fed_inputs(graph)
    faults = [fault for given in inputs if (fault := _fault(given, sample.get(given.name)))]
    if faults:
        wanted = "".join(f"\n  {_describe(given)}" for given in inputs)
        raise MlgoError(
            f"{source} does not fit {path}: {'; '.join(faults)}. It holds {', '.join(sample) or 'nothing'}, "
            f"and the network takes:{wanted}"
        )


def steps_on(
    sample: _Sample, path: str, model: onnx.ModelProto, opset: int, *, inlined: bool
) -> Iterator[Step]:
    """Each node with the shapes that it had, as often as it ran. All else is known from the file."""
    feeds = {given.name: sample[given.name] for given in fed_inputs(model.graph)}
    # While this list holds them, protobuf gives the same object for the same node.
    nodes = list(nodes_within(model.graph.node))
    runs = dict(zip(map(id, nodes), _runs(path, model, nodes, feeds, inlined), strict=True))
    inputs = {name: _tensor(array) for name, array in feeds.items()}
    for step in Walk(opset, {}, decides=False).steps(model.graph, inputs):
        node = step.node
        ran = runs[id(node)]
        if not ran and not step.undecided:  # ONNX Runtime writes some operators out as several
            yield step
        for (given, made), times in Counter(ran).items():
            yield Step(
                node, _sized(node.input, step.inputs, given), _sized(node.output, step.outputs, made), times
            )


def _runs(
    path: str, model: onnx.ModelProto, nodes: list[onnx.NodeProto], feeds: _Sample, inlined: bool
) -> list[list[Run]]:
    """The runs of each node.

    A profile knows a node only by its name, which a file may omit or repeat, and it escapes nothing.
    """
    names = [node.name for node in nodes]
    plain = [re.sub(r"[^\w/.:-]", "_", name, flags=re.ASCII) for name in names]
    has_external_weights = any(map(uses_external_data, model.graph.initializer))
    if has_external_weights and not inlined and plain == names and len({*names} - {""}) == len(names):
        # Given the file itself, ONNX Runtime also finds weights that are links, as in Hugging Face's cache.
        found = profile(path, None, feeds)
        return [found.get(name, []) for name in names]
    for number, node in enumerate(nodes):
        node.name = f"{plain[number]}:{number}"
    found = profile(path, model, feeds)
    runs = [found.get(node.name, []) for node in nodes]
    for node, name in zip(nodes, names, strict=True):
        node.name = name
    return runs


def _sized(names: Sequence[str], tensors: Sequence[Tensor], recorded: Sequence[Tensor]) -> Sequence[Tensor]:
    """The tensors, with the shapes that the profile recorded.

    A profile skips absent tensors. Its types come second, since a CPU computes f16 as f32.
    """
    if sum(map(bool, names)) != len(recorded):
        return tensors
    remaining = iter(recorded)
    pairs = (
        (tensor, next(remaining) if name else tensor) for name, tensor in zip(names, tensors, strict=True)
    )
    return [replace(t, element=t.element or seen.element, shape=seen.shape, guess=None) for t, seen in pairs]


def _tensor(array: Any) -> Tensor:
    is_text = array.dtype.kind == "U"
    element = onnx.TensorProto.STRING if is_text else helper.np_dtype_to_tensor_dtype(array.dtype)
    has_value = array.size <= MAX_VALUES and not is_text
    return Tensor(element, array.shape, numpy_helper.from_array(array) if has_value else None)


def _fault(given: onnx.ValueInfoProto, array: Any) -> str | None:
    if array is None:
        return f"{given.name} is missing"
    if (dtype := "str" if array.dtype.kind == "U" else str(array.dtype)) != _dtype(given):
        return f"{given.name} is {dtype}"
    axes = given.type.tensor_type.shape.dim
    fits = len(axes) == array.ndim and all(
        axis.dim_value <= 0 or axis.dim_value == size for axis, size in zip(axes, array.shape, strict=True)
    )
    if given.type.tensor_type.HasField("shape") and not fits:
        return f"{given.name} has the shape {list(array.shape)}"
    return None


def _dtype(given: onnx.ValueInfoProto) -> str:
    """An input's type, as numpy names it."""
    if not (element := given.type.tensor_type.elem_type):
        return "no tensor, so a sample cannot hold it"
    return "str" if element == onnx.TensorProto.STRING else str(helper.tensor_dtype_to_np_dtype(element))


def _describe(given: onnx.ValueInfoProto) -> str:
    axes = given.type.tensor_type.shape.dim
    sizes = (axis.dim_param or (str(axis.dim_value) if axis.dim_value > 0 else "?") for axis in axes)
    return f"{given.name}: {_dtype(given)} [{', '.join(sizes)}]"
