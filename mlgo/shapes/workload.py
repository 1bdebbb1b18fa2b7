"""From the SOURCEs of a command to the problems that they hold.

Each source goes to the reader for its kind, and the layers that it finds are lowered to problems.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from mlgo.errors import FormatError, MlgoError
from mlgo.files import Kind, kind_of, read_file
from mlgo.gemm.ip import ACL_IPS
from mlgo.gemm.keys import MAX_DIMENSION, SIZES
from mlgo.gemm.layers import SIGNED, Conv, Layer, LeftOut, Lowered, TransposedConv, problem_dtype
from mlgo.gemm.problem import DTYPES, Problem, keys_of
from mlgo.options import ShapeOptions
from mlgo.shapes.armnn.details import read_profile
from mlgo.shapes.blas import read_bench_log, read_tunableop
from mlgo.shapes.hugging_face import read_config
from mlgo.shapes.lowering import Shape, Target, as_acl_runs_it, lower_for_acl, lower_plainly
from mlgo.shapes.network import EMPTY, Dims, Network, is_depthwise, parse_dims
from mlgo.shapes.suites import GENERAL, SUITES, read_suite
from mlgo.shapes.tuner_file import read_tuner_file
from mlgo.store.records import Usage
from mlgo.store.workload import Workload
from mlgo.tables.dtypes import DtypeWordError, parse_dtype
from mlgo.tables.reader import is_meant_as_table, read_content
from mlgo.tables.shapes import merge, parse_shapes

_IM2COL_REMARK = "Each convolution is taken as one GEMM, as after im2col."
_SIGNED_REMARK = (
    "Signed 8-bit layers are tuned as qasymm8. ACL takes their configs from the qasymm8 trees but keeps its "
    "built-in strategy, since DotMLGO has no name for the type."
)

_KINDS = (
    "Give an ONNX or TFLite network, a Hugging Face config.json, a shape CSV, an Arm NN profile, an "
    "acl_tuner.csv, or a file of CUTLASS's profiler, TunableOp, hipBLASLt or rocBLAS"
)

_NETWORK_LIMIT = 4 << 30
_NETWORK_FORMATS = {Kind.TFLITE: "tflite", Kind.ONNX: "onnx"}

_Rules = Callable[[Layer], Shape | LeftOut]


@dataclass(slots=True, kw_only=True)
class _UntypedList(Network):
    """A shape CSV whose types cannot be read, so that it serves only with --dtype."""

    why: str


def load_workload(options: ShapeOptions) -> Workload:
    """The problems of all the sources together."""
    return joined(load_workloads(options))


def joined(workloads: Sequence[Workload]) -> Workload:
    if len(workloads) == 1:
        return workloads[0]
    return Workload(
        ", ".join(dict.fromkeys(workload.name for workload in workloads)),
        merge(use for workload in workloads for use in workload.problems.items()),
        list(dict.fromkeys(line for workload in workloads for line in workload.assumed)),
        list(dict.fromkeys(layer for workload in workloads for layer in workload.left_out)),
        [layer for workload in workloads for layer in workload.layers],
        all(workload.is_network for workload in workloads),
    )


def for_another_gpu(workload: Workload, ip: str) -> Workload:
    """A network of one type, lowered again for `ip`. ACL makes other layers into GEMMs on each GPU."""
    if not workload.layers:
        return workload
    found = []
    for layer, _ in workload.layers:
        target = Target(ip, "nhwc", isinstance(layer, Conv) and layer.fast_math)  # a layer has its own layout
        found.append((layer, _lower_layer(layer, partial(lower_for_acl, target=target))))
    names = {layer.name for layer, _ in found}
    left_out = [layer for layer in workload.left_out if layer.name not in names]
    return replace(
        workload,
        problems=merge(use for _, use in found if not isinstance(use, LeftOut)),
        left_out=left_out + [use for _, use in found if isinstance(use, LeftOut)],
        layers=tuple(Lowered(layer, None if isinstance(use, LeftOut) else use[0]) for layer, use in found),
    )


def load_workloads(options: ShapeOptions, keys: Sequence[str] = SIZES) -> list[Workload]:
    """The problems of each source. `ip`, `layout` and `fast_math` matter only under `--for acl`."""
    reader, layout, fast_math = options.reader or "mlgo", options.layout, options.fast_math
    wanted, sizes = list(dict.fromkeys(map(parse_dtype, options.dtypes))), parse_dims(options.dims)
    ip = options.ip and options.ip.lower().removeprefix("mali-")
    target = Target(ip, layout, fast_math) if reader == "acl" else None
    if target and (foreign := [dtype for dtype in wanted if dtype not in DTYPES]):
        raise MlgoError(f"--dtype {foreign[0]}: ACL's trees are for {', '.join(DTYPES)} only")
    rules = partial(lower_for_acl, target=target) if target else lower_plainly
    networks = {source: _read_source(source, sizes, options.input, keys) for source in options.sources}

    workloads = []
    for source, network in networks.items():
        if isinstance(network, _UntypedList) and not wanted:
            raise FormatError(f"{network.why}. Mend it, or name the type with --dtype")
        found = list(_lower_network(network, wanted, rules))
        left_out = [item for item in found if isinstance(item, LeftOut)]
        if not network.problems and len(left_out) == len(found):
            raise MlgoError(_why_no_gemm(source, left_out, target))
        uses = chain((item for item in found if not isinstance(item, LeftOut)), _take_listed(network, wanted))
        is_network = source != GENERAL
        workloads.append(
            Workload(
                _name_of(source),
                merge(uses),
                left_out=list(dict.fromkeys(left_out)),
                layers=list(_acl_layers(network, wanted, target)) if target and is_network else [],
                is_network=is_network,
            )
        )

    keys_of(next(iter(workload.problems)) for workload in workloads)
    assumed = [line for network in networks.values() for line in network.assumed]
    assumed += (line for network in networks.values() for line in network.assumed_for.get(reader, ()))
    layers = [layer for n in networks.values() for layer in n.layers if not isinstance(layer, LeftOut)]
    if layers and target:
        assumed.insert(0, _describe_target(target))
    elif any(isinstance(layer, Conv | TransposedConv) and not is_depthwise(layer) for layer in layers):
        assumed.insert(0, _IM2COL_REMARK)
    if layers and not target and (fast_math or layout != "nhwc"):
        assumed.append("--layout and --fast-math change nothing without --for acl.")
    if wanted:
        assumed.append(f"--dtype makes every type {' and '.join(wanted)}, whatever the source's own.")
    if not wanted and any(layer.dtype == SIGNED for layer in layers):
        assumed.append(_SIGNED_REMARK)
    axes = {axis for network in networks.values() for axis in network.axes}
    assumed += (f"--dim {name} is unused: no source has such an axis." for name in sizes if name not in axes)
    return [replace(workload, assumed=list(dict.fromkeys(assumed))) for workload in workloads]


def _name_of(source: str) -> str:
    """Every transformer's file has the same name, so it goes by its folder's."""
    path = os.path.abspath(source).removesuffix("/config.json")
    # In Hugging Face's cache, that folder is named after a commit.
    cached = re.search(r"/models--(?:[^/]*--)?([^/]+)/snapshots/[^/]+$", path)
    return cached[1] if cached else os.path.basename(path) or source


def _read_source(source: str, dims: Dims, sample: Path | None, keys: Sequence[str]) -> Network:
    network = _read_by_kind(source, dims, sample) if tuple(keys) == SIZES else _read_keyed(source, keys)
    if sample and not network.ran:
        network.assumed.append(f"--input is unused for {source}: only an ONNX network is run on a sample.")
    for axis, sizes in dims.items():
        if axis in network.axes and network.ran:
            network.assumed.append(f"--dim {axis} is unused for {source}: the sample sets its sizes.")
        elif axis in network.axes and len(sizes) > 1:
            listing = ", ".join(map(str, sizes))
            network.assumed.append(f"{axis} takes {len(sizes)} sizes, and each counts once: {listing}.")
    return network


def _read_by_kind(source: str, dims: Dims, sample: Path | None) -> Network:
    if source in SUITES:
        return read_suite(source, dims)
    if not os.path.exists(source):
        raise MlgoError(
            f"{source} is neither a file nor a built-in suite. The suites are {', '.join(SUITES)}"
        )
    if os.path.isdir(source):
        if not os.path.isfile(config := os.path.join(source, "config.json")):
            raise MlgoError(f"{source} is a folder with no config.json. {_KINDS}")
        return read_config(config, read_content(config), dims)
    if (suffix := os.path.splitext(source)[1][1:].lower()) in _NETWORK_FORMATS.values():
        return _read_network(suffix, source, read_file(source, limit=_NETWORK_LIMIT), dims, sample)
    content = read_content(source)
    kind = kind_of(content)
    if kind in _NETWORK_FORMATS:
        return _read_network(_NETWORK_FORMATS[kind], source, content, dims, sample)
    if kind is Kind.PROFILE:
        return read_profile(source, content)
    if kind is Kind.TRANSFORMER or os.path.basename(source).lower() == "config.json":
        return read_config(source, content, dims)
    if kind is Kind.WORK_GROUPS:
        return read_tuner_file(source, content)
    if kind is Kind.TUNABLEOP:
        return read_tunableop(source, content)
    if kind is Kind.BLAS_LOG:
        return read_bench_log(source, content)
    try:
        return _read_shape_csv(source, content)
    except FormatError as error:
        if is_meant_as_table(source, kind, error):
            raise
    raise FormatError(f"{source} is of no kind that mlgo reads. {_KINDS}")


def _read_keyed(source: str, keys: Sequence[str]) -> Network:
    if source in SUITES or source.lower().endswith((".onnx", ".tflite", ".json")) or os.path.isdir(source):
        raise MlgoError(
            f"{source} gives only m, n, k and b: name a shape CSV with the keys {', '.join(keys)}"
        )
    return _read_shape_csv(source, read_content(source), keys)


def _read_network(kind: str, path: str, content: bytes, dims: Dims, sample: Path | None) -> Network:
    if not find_spec(kind) or (kind == "onnx" and not find_spec("onnxruntime")):
        raise MlgoError(f'reading {path} needs the {kind} extra: in the clone, run pip install ".[{kind}]"')
    if kind == "onnx":
        from mlgo.shapes.onnx.reader import read_onnx

        return read_onnx(path, content, dims, sample)
    from mlgo.shapes.tflite import read_tflite

    return read_tflite(path, content, dims)


def _read_shape_csv(path: str, content: bytes, keys: Sequence[str] = SIZES) -> Network:
    try:
        problems, assumed = parse_shapes(path, content, keys)
    except DtypeWordError as error:
        problems, assumed = parse_shapes(path, content, keys, typed=False)
        return _UntypedList(problems=list(problems.items()), assumed=assumed, why=str(error))
    return Network(problems=list(problems.items()), assumed=assumed)


def _lower_network(
    network: Network, dtypes: list[str], rules: _Rules
) -> Iterator[tuple[Problem, Usage] | LeftOut]:
    for layer in network.layers:
        if isinstance(layer, LeftOut):
            yield layer
        else:
            for dtype in dtypes or [layer.dtype]:
                yield _lower_layer(replace(layer, dtype=dtype), rules, dtypes)


def _lower_layer(layer: Layer, rules: _Rules, wanted: Sequence[str] = ()) -> tuple[Problem, Usage] | LeftOut:
    dtype = problem_dtype(layer)
    if isinstance(shape := rules(layer), LeftOut):
        return shape
    if dtype not in (*DTYPES, "bf16", *wanted):
        return LeftOut(layer.name, f"of type {dtype}, which has no kernels (--dtype names another)")
    if min(shape) < 1:
        return LeftOut(layer.name, EMPTY)
    if max(shape) > MAX_DIMENSION:
        return LeftOut(layer.name, f"too large: a dimension is above {MAX_DIMENSION}")
    m, n, k, b = shape
    return Problem(m, n, k, b=b, dtype=dtype), Usage(1, (layer.name,))


def _take_listed(network: Network, dtypes: list[str]) -> Iterator[tuple[Problem, Usage]]:
    """The problems that a source gives outright. They leave it, so that a long list is never held twice."""
    network.problems.reverse()
    while network.problems:
        p, usage = network.problems.pop()
        for dtype in dtypes or [p.dtype]:
            yield p if dtype == p.dtype else p.changed(dtype=dtype), usage


def _acl_layers(network: Network, dtypes: list[str], target: Target) -> Iterator[Lowered]:
    layers = (layer for layer in network.layers if not isinstance(layer, LeftOut))
    for typed in (replace(layer, dtype=dtype) for layer in layers for dtype in dtypes or [layer.dtype]):
        if typed.dtype in (*DTYPES, SIGNED) and (layer := as_acl_runs_it(typed, target)):
            found = _lower_layer(layer, partial(lower_for_acl, target=target))
            yield Lowered(layer, None if isinstance(found, LeftOut) else found[0])


def _describe_target(target: Target) -> str:
    gpu = target.ip if target.ip in ACL_IPS else "its newest GPUs (--ip names another, such as g76)"
    fast_math = "with" if target.fast_math else "without"
    return (
        f"Layers become the GEMMs that ACL makes on {gpu}, in {target.layout.upper()}, {fast_math} fast math."
    )


def _why_no_gemm(source: str, left_out: list[LeftOut], target: Target | None) -> str:
    reasons = Counter(layer.reason for layer in left_out)
    if not reasons:
        return f"{source} has no GEMM to tune: it holds no convolution, dense layer or matrix product"
    listing = "".join(f"\n  {count} left out: {reason}" for reason, count in reasons.most_common(10))
    return f"{source} has no GEMM to tune{' under --for acl' if target else ''}:{listing}"
