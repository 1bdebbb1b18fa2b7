"""The details of a profile: the tensors and the descriptor of each workload, as layers."""

import math
import re
from contextlib import suppress
from typing import Any

from mlgo.errors import FormatError, MlgoError
from mlgo.gemm.layers import SIGNED, Conv, Dense, Layer, LeftOut, MatMul, Sizes, TransposedConv
from mlgo.shapes.armnn.profile import Element, Event, documents, events
from mlgo.shapes.network import Network, as_depthwise, depthwise_layer, is_depthwise

_WORKLOAD = re.compile(
    r"(Cl|Neon|Ref|GpuFsa)"
    r"(Convolution[23]d|TransposeConvolution2d|DepthwiseConvolution|FullyConnected|BatchMatMul)"
    r"(?:2d)?(?:Float|Float32|Uint8)?Workload(?:_Construct)?"
)
_DTYPES = {"Float32": "f32", "Float16": "f16", "QAsymmU8": "qasymm8", "QAsymmS8": SIGNED, "QSymmS8": SIGNED}
_DEPTHWISE = "DepthwiseConvolution"
_LAYOUTS = "nhwc", "nchw", "ndhwc", "ncdhw"
_NO_DETAILS = (
    "is an Arm NN profile with no layer details, so it holds no shapes. Run ExecuteNetwork with "
    "-e --output-network-details, or the delegate with enable-internal-profiling and "
    "internal-profiling-detail=1"
)


def read_profile(path: str, content: bytes) -> Network:
    network = Network()
    entries: dict[object, Element] = {}
    ran: dict[object, Event] = {}
    for document, unclosed in documents(path, content):
        found = [node for node in document.walk() if "Name" in node.values]
        if unclosed and (not found or any(n.key == "Graph" or "Name" in n.values for n in unclosed)):
            raise FormatError(f"{path} is truncated: the profile ends before its layer details do")
        if unclosed:
            network.assumed.append(f"{path} is truncated, but after its layer details, which are whole.")
        # The delegate prints its profile after every run, and 23.08 lists a BatchMatMul twice.
        entries |= {repr(node) if "GUID" in node.values else id(node): node for node in found}
        ran |= {event.guid or event.node.key: event for event in events(document)}
    if not entries:
        raise MlgoError(f"{path} {_NO_DETAILS}")

    detailed = set()
    for number, entry in enumerate(entries.values()):
        if workload := _WORKLOAD.fullmatch(entry.values["Name"]):
            backend, kind = workload.groups()
            guid = entry.values.get("GUID", "")
            name = (ran[guid].name if guid in ran else "") or f"{kind} {guid or number}"
            detailed.add((backend, kind))
            read = _depthwise if kind == _DEPTHWISE else _layer
            try:
                network.layers.append(read(entry, name, backend, kind))
            except (ValueError, ZeroDivisionError) as error:
                raise FormatError(f"{path}: the details of {name} are damaged: {error}") from None
    for event in ran.values():
        if (workload := _WORKLOAD.fullmatch(event.workload)) and workload.groups() not in detailed:
            name = event.name or f"{workload[2]} {event.guid}".strip()
            network.layers.append(LeftOut(name, "its backend prints no details for it: profile on GpuAcc"))

    if any("\N{REPLACEMENT CHARACTER}" in layer.name for layer in network.layers):
        network.assumed.append(
            f"{path} has layer names that are not UTF-8: save it in that encoding to keep them."
        )
    convs = [layer for layer in network.layers if isinstance(layer, Conv) and not is_depthwise(layer)]
    if any(conv.method for conv in convs):
        network.assumed_for["mlgo"] = [f"{path} shows the method of each convolution; --for acl follows it."]
        network.assumed_for["acl"] = [f"{path} shows each convolution's layout and method, and they prevail."]
    elif convs:
        network.assumed_for["acl"] = [f"{path} shows each convolution's layout, which prevails."]
    network.assumed_for.setdefault("acl", []).append(
        f"{path} does not show fused activations, so none is taken."
    )
    return network


def _depthwise(entry: Element, name: str, backend: str, kind: str) -> Layer | LeftOut:
    with suppress(ValueError):  # it holds no GEMM, so the network can be tuned without its sizes
        if isinstance(conv := _layer(entry, name, backend, kind), Conv):
            return as_depthwise(conv)
    return depthwise_layer(name)


def _layer(entry: Element, name: str, backend: str, kind: str) -> Layer:
    (source, dtype), (output, _) = _tensor(entry, "Input 0"), _tensor(entry, "Output 0")
    dtype = _DTYPES.get(dtype, dtype)
    bias = entry.values.get("BiasEnabled", "").strip() != "false"
    # The tensors say all that the transpose flags do, and the flags are printed under one key twice.
    if kind == "FullyConnected":
        rows = math.prod(output[:-1])
        return Dense(
            name=name, dtype=dtype, rows=rows, inputs=math.prod(source) // rows, outputs=output[-1], bias=bias
        )
    if kind == "BatchMatMul":
        *batch, m, n = output
        return MatMul(name=name, dtype=dtype, m=m, n=n, k=math.prod(source[-2:]) // m, batch=math.prod(batch))

    if (layout := entry.values.get("DataLayout", "NHWC").strip().lower()) not in _LAYOUTS:
        raise ValueError(f"unknown DataLayout {layout[:20]!r}")
    weights, weights_dtype = _tensor(entry, "Weights 0", "Input 1")
    (batch_size, inputs, size), (_, outputs, output_size) = _axes(source, layout), _axes(output, layout)
    kernel = weights[:3] if kind == "Convolution3d" else _axes(weights, layout)[2]
    # Depthwise weights are [1, kh, kw, outputs] in either layout, unless the backend has permuted them.
    if kind == _DEPTHWISE and weights[-1] == outputs:
        kernel = weights[1:-1]
    if not len(size) == len(output_size) == len(kernel) == (3 if kind == "Convolution3d" else 2):
        raise ValueError("its tensors have the wrong number of axes")
    stride = _numbers(entry, "Stride(X,Y)", (1, 1))[::-1]
    common: dict[str, Any] = {
        "name": name,
        "dtype": dtype,
        "batch": batch_size,
        "size": size,
        "output_size": output_size,
        "inputs": inputs,
        "outputs": outputs,
        "kernel": kernel,
        "stride": stride,
        "layout": layout,
        "bias": bias,
        "per_channel": weights_dtype == "QSymmS8",  # the type that Arm NN gives per-channel weights
    }
    if kind == "TransposeConvolution2d":
        return TransposedConv(**common)
    # Another backend's method says nothing of the GPU's. ACL's indirect method prints as Unknown.
    method = entry.values.get("Convolution Method", "").lower() if backend == "Cl" else ""
    return Conv(
        **common,
        dilation=_numbers(entry, "Dilation(X,Y)", (1, 1))[::-1],
        padding=_numbers(entry, "Padding(T,L,B,R)", (0, 0, 0, 0)),
        method=method.replace("unknown", "indirect") or None,
    )


def _tensor(entry: Element, *keys: str) -> tuple[Sizes, str]:
    tensor = entry.child(*keys)
    shape = tensor.values.get("Shape", "") if tensor else ""
    if not tensor or not re.fullmatch(r"\[?\s*\d{1,10}(\s*,\s*\d{1,10}){0,31}\s*\]?", shape):
        raise ValueError(f"{' or '.join(keys)} has no shape")
    return tuple(map(int, re.findall(r"\d+", shape))), tensor.values.get("DataType", "Unknown")


def _axes(shape: Sizes, layout: str) -> tuple[int, int, Sizes]:
    """The outermost axis, the channels and the spatial axes."""
    if len(shape) < 4:
        raise ValueError(f"a tensor of shape {list(shape)} is no image")
    return (shape[0], shape[-1], shape[1:-1]) if layout.endswith("c") else (shape[0], shape[1], shape[2:])


def _numbers(entry: Element, key: str, default: Sizes) -> Sizes:
    numbers = tuple(map(int, re.findall(r"\d+", entry.values.get(key, "")))) or default
    if len(numbers) != len(default):
        raise ValueError(f"{key} needs {len(default)} numbers")
    return numbers
