"""Which kind of source this is, and so which reader gets it."""

import os
from importlib.util import find_spec
from pathlib import Path

from mlgo.errors import MlgoError
from mlgo.files import read_file
from mlgo.kinds import Kind, kind_of
from mlgo.shapes.armnn.details import read_profile
from mlgo.shapes.dims import Dims
from mlgo.shapes.lists import read_list
from mlgo.shapes.network import Network
from mlgo.shapes.suites import SUITES, read_suite
from mlgo.shapes.tuner_file import read_tuner_file
from mlgo.tables.content import read_content

NETWORK_LIMIT = 4 << 30
_NETWORK_FORMATS = {Kind.TFLITE: "tflite", Kind.ONNX: "onnx"}


def read_source(source: str, dims: Dims, sample: Path | None) -> Network:
    network = _read(source, dims, sample)
    if sample and not network.ran:
        network.assumed.append(f"--input is unused for {source}: only an ONNX network is run on a sample.")
    for axis, sizes in dims.items():
        if axis in network.axes and network.ran:
            network.assumed.append(f"--dim {axis} is unused for {source}: the sample sets its sizes.")
        elif axis in network.axes and len(sizes) > 1:
            listing = ", ".join(map(str, sizes))
            network.assumed.append(f"{axis} takes {len(sizes)} sizes, and each counts once: {listing}.")
    return network


def _read(source: str, dims: Dims, sample: Path | None) -> Network:
    if source in SUITES:
        return read_suite(source, dims)
    if not os.path.exists(source):
        raise MlgoError(
            f"{source} is neither a file nor a built-in suite. The suites are {', '.join(SUITES)}"
        )
    if (suffix := os.path.splitext(source)[1][1:].lower()) in _NETWORK_FORMATS.values():
        return _read_network(suffix, source, read_file(source, limit=NETWORK_LIMIT), dims, sample)
    content = read_content(source)
    kind = kind_of(content)
    if kind in _NETWORK_FORMATS:
        return _read_network(_NETWORK_FORMATS[kind], source, content, dims, sample)
    if kind is Kind.PROFILE:
        return read_profile(source, content)
    if kind is Kind.WORK_GROUPS:
        return read_tuner_file(source, content)
    if kind is Kind.OTHER_BINARY and not source.lower().endswith((".csv", ".tsv", ".txt", ".xlsx")):
        raise MlgoError(
            f"{source} is of no kind that mlgo reads: give an ONNX or TFLite network, a shape CSV, "
            "an Arm NN profile, an acl_tuner.csv, or a file of TunableOp, hipBLASLt or rocBLAS"
        )
    return read_list(source, content)


def _read_network(kind: str, path: str, content: bytes, dims: Dims, sample: Path | None) -> Network:
    if not find_spec(kind):
        raise MlgoError(f'reading {path} needs the {kind} extra: in the clone, run pip install ".[{kind}]"')
    if kind == "onnx":
        from mlgo.shapes.onnx.reader import read_onnx

        return read_onnx(path, content, dims, sample)
    from mlgo.shapes.tflite.reader import read_tflite

    return read_tflite(path, content, dims)
