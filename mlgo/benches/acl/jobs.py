"""What the agent runs, in the words of its requests: a bare GEMM or a layer, under a .mlgo file or none."""

import math
from dataclasses import dataclass
from functools import lru_cache

from mlgo.gemm.config import Candidate
from mlgo.gemm.layers import SIGNED, Conv, Dense, TransposedConv, WithWeights, problem_dtype
from mlgo.gemm.problem import Problem
from mlgo.shapes.lowering import lower_plainly
from mlgo.shapes.network import is_depthwise
from mlgo.trees.dotmlgo import render
from mlgo.trees.forest import Forest, leaves_for

_CLAMPS = "relu", "clip"


@dataclass(frozen=True, slots=True)
class Function:
    """One of ACL's functions with its sizes. Layers that differ only in name are equal."""

    fields: tuple[tuple[str, int | str], ...]
    flops: int


@dataclass(frozen=True, slots=True)
class Job:
    function: Function
    file: str = ""  # its text

    @property
    def fields(self) -> dict[str, object]:
        return {**dict(self.function.fields), "file": as_word(self.file)}


def as_word(text: str) -> str:
    """Text as capital hex digits, which is no command to the shell that reads what an agent leaves."""
    return text.encode().hex().upper()


@lru_cache(maxsize=1024)
def single_leaf_file(candidate: Candidate, ip: str, dtype: str) -> str:
    """The file that gives `candidate` for every shape; no file for ACL's own choice."""
    if not candidate.config:
        return ""
    return render({(ip, dtype): Forest.constant(leaves_for(candidate.config, dtype))})


def gemm(problem: Problem, *, signed: bool = False, layer: WithWeights | None = None) -> Function:
    """A bare GEMM. Given the `layer` that it comes from, it has the very multiply that the layer has."""
    fields: dict[str, int | str] = {"job": "gemm", "dtype": SIGNED if signed else problem.dtype}
    fields |= dict(zip("mnkb", problem.shape, strict=True))
    # Float batches come from Winograd, each with its own weights. 8-bit ones are images, which share them.
    fields["weight_batches"] = 1 if problem.dtype == "qasymm8" else problem.b
    if isinstance(layer, Dense) or (isinstance(layer, Conv) and _is_one_product(layer, problem)):
        exact = layer.activation if layer.activation in (None, "clip") else "relu"
        fields |= {"weight_batches": 1, "bias": int(layer.bias), "activation": exact or ""}
        if isinstance(layer, Conv) and layer.layout == "nhwc":
            fields |= {
                "height": layer.output_size[0],
                "reads_image": int(layer.kernel == layer.stride == (1, 1)),
            }
    return Function(tuple(fields.items()), problem.flops)


def rows_in_a_line(function: Function) -> int:
    """The rows in one line, if a GEMM reads its rows as an image; otherwise all its rows."""
    fields = dict(function.fields)
    return int(fields["m"]) // int(fields["height"] if fields.get("reads_image") else 1)


def _is_one_product(conv: Conv, problem: Problem) -> bool:
    """Whether the GEMM is the whole layer. Winograd adds the bias and activation in a later kernel."""
    return conv.groups == 1 and lower_plainly(conv) == problem.shape


def layer_function(layer: WithWeights) -> Function:
    fields: dict[str, int | str] = {
        "dtype": layer.dtype,
        "inputs": layer.inputs,
        "outputs": layer.outputs,
        "bias": int(layer.bias),
        "per_channel": int(layer.per_channel),
        "activation": layer.activation or "",
    }
    if isinstance(layer, Dense):
        fields |= {"job": "dense", "rows": layer.rows, "constant": int(layer.constant)}
        uses = layer.rows
    else:
        fields |= _sliding(layer)
        uses = layer.batch * math.prod(layer.output_size) * math.prod(layer.kernel) // layer.groups
    return Function(tuple(fields.items()), 2 * uses * layer.inputs * layer.outputs)


def tensor_sizes(layer: WithWeights) -> tuple[int, int, int]:
    """The number of values in a layer's input, its weights and its output."""
    if isinstance(layer, Dense):
        return layer.rows * layer.inputs, layer.inputs * layer.outputs, layer.rows * layer.outputs
    return (
        layer.batch * math.prod(layer.size) * layer.inputs,
        math.prod(layer.kernel) * layer.inputs * layer.outputs // layer.groups,
        layer.batch * math.prod(layer.output_size) * layer.outputs,
    )


def _sliding(layer: Conv | TransposedConv) -> dict[str, int | str]:
    fields: dict[str, int | str] = {
        "batch": layer.batch,
        "groups": layer.groups,
        "layout": layer.layout or "",
    }
    pairs = {
        "size": layer.size,
        "output_size": layer.output_size,
        "kernel": layer.kernel,
        "stride": layer.stride,
    }
    if isinstance(layer, Conv):
        fields |= {"job": "depthwise" if is_depthwise(layer) else "conv", "fast_math": int(layer.fast_math)}
        # In 8 bits, ACL's depthwise kernel can only clamp, and Arm NN fuses no activation that rescales.
        if is_depthwise(layer) and problem_dtype(layer) == "qasymm8" and layer.activation not in _CLAMPS:
            fields["activation"] = ""
        pairs["dilation"], padding = layer.dilation, layer.padding
    else:
        fields["job"] = "transposed_conv"
        axes = zip(layer.size, layer.stride, layer.kernel, layer.output_size, strict=True)
        cropped = [max((size - 1) * stride + kernel - output, 0) for size, stride, kernel, output in axes]
        padding = (*(total // 2 for total in cropped), *(total - total // 2 for total in cropped))
    for name, (height, width) in pairs.items():
        fields |= {f"{name}_y": height, f"{name}_x": width}
    return fields | dict(zip(("top", "left", "bottom", "right"), padding, strict=True))
