"""One node's outputs from its inputs: shapes by ONNX's own inference, and the values of small ones.

ONNX's inference over a whole network loses track at the first Div or Where in a computed shape, and
exported transformers are full of them. So small tensors are computed here, node by node.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from mlgo.shapes.onnx.nodes import attributes, is_of_runtime, is_standard
from mlgo.shapes.onnx.tensors import Tensor, stored, typed

_ARITHMETIC = frozenset(
    """Abs Add And Cast CastLike Ceil Clip Concat Constant ConstantOfShape Div Equal Expand Flatten Floor
    Gather Greater GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul Neg Not Or Pow Range
    Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum Reshape Round ScatterND Slice Split Sqrt Squeeze
    Sub Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
NEEDS_RUNTIME = "its shapes need the onnxruntime extra"
# For use without ONNX Runtime: each of these has the shapes of a standard operator on some of its inputs.
_FIRST, _QUANTIZED_PAIR = slice(1), slice(0, 4, 3)
_STAND_INS = {
    "FusedConv": ("Conv", slice(3)),
    "FusedGemm": ("Gemm", slice(2)),
    "QGemm": ("Gemm", _QUANTIZED_PAIR),
    "QLinearAdd": ("Add", _QUANTIZED_PAIR),
    "QLinearMul": ("Mul", _QUANTIZED_PAIR),
    "QLinearConcat": ("Concat", slice(2, None, 3)),
    "QLinearAveragePool": ("AveragePool", _FIRST),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", _FIRST),
    **dict.fromkeys(("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"), ("Identity", _FIRST)),
    **dict.fromkeys(("BiasGelu", "FastGelu", "Gelu", "QuickGelu"), ("Identity", _FIRST)),
}


class UnknownOperatorError(ValueError):
    """Nothing here knows the shapes that an operator gives."""


def has_runtime() -> bool:
    return find_spec("onnxruntime") is not None


def apply(node: onnx.NodeProto, inputs: Mapping[str, Tensor], opset: int) -> Sequence[Tensor]:
    """A tensor for each of `node.output`. Raises ValueError where the inputs do not fit the operator."""
    if not is_standard(node) or not onnx.defs.has(node.op_type, opset):
        return _not_standard(node, inputs, opset)
    if node.op_type == "Constant" and node.attribute and node.attribute[0].name == "value":
        return [stored(node.attribute[0].t)]
    if node.op_type in ("Shape", "Size") and (shape := inputs[node.input[0]].shape) is not None:
        limits = attributes(node)
        value = (
            shape[limits.get("start") : limits.get("end")] if node.op_type == "Shape" else math.prod(shape)
        )
        return [stored(numpy_helper.from_array(np.array(value, np.int64)))]
    outputs = _infer(node, inputs, opset)
    if (
        node.op_type in _ARITHMETIC
        and all(t.value for t in inputs.values())
        and all(t.is_small for t in outputs)
    ):
        return _compute(node, inputs, opset) or outputs
    return outputs


def _not_standard(node: onnx.NodeProto, inputs: Mapping[str, Tensor], opset: int) -> list[Tensor]:
    # ONNX Runtime's optimiser also writes a few operators into the standard domain.
    if is_standard(node) or is_of_runtime(node):
        if not has_runtime():
            if node.domain == "com.microsoft" and node.op_type in _STAND_INS:
                return _stand_in(node, inputs, opset)
            raise UnknownOperatorError(NEEDS_RUNTIME)
        from mlgo.shapes.onnx import runtime

        try:
            return runtime.infer(node, inputs, opset)
        except ValueError:
            raise UnknownOperatorError("the installed onnxruntime does not take it") from None
    raise UnknownOperatorError("not a standard operator")


def _infer(node: onnx.NodeProto, inputs: Mapping[str, Tensor], opset: int) -> list[Tensor]:
    try:
        types = shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset),
            node,
            {name: tensor.type for name, tensor in inputs.items()},
            {name: tensor.value for name, tensor in inputs.items() if tensor.value},
            opset_imports=[helper.make_opsetid("", opset)],
        )
    except (shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, IndexError) as error:
        raise ValueError(str(error).partition("\n")[0]) from None
    return [typed(types[name], {}) if name in types else Tensor() for name in node.output]


def _compute(node: onnx.NodeProto, inputs: Mapping[str, Tensor], opset: int) -> list[Tensor] | None:
    from onnx.reference import ReferenceEvaluator  # slow to import, and most convolutional networks need none

    outputs = list(map(helper.make_empty_tensor_value_info, node.output))
    try:
        feeds = {name: numpy_helper.to_array(tensor.value) for name, tensor in inputs.items() if tensor.value}
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(helper.make_graph([node], "node", [], outputs), opsets={"": opset})
            return [
                stored(numpy_helper.from_array(np.asarray(value))) for value in evaluator.run(None, feeds)
            ]
    except Exception:  # it raises whatever numpy does. The shapes stand, and a value matters only if used
        return None


def _stand_in(node: onnx.NodeProto, inputs: Mapping[str, Tensor], opset: int) -> list[Tensor]:
    operator, which = _STAND_INS[node.op_type]
    standard = helper.make_node(operator, names := node.input[which], node.output)
    known = onnx.defs.get_schema(operator, opset).attributes
    standard.attribute.extend(attribute for attribute in node.attribute if attribute.name in known)
    floats = {name: Tensor(onnx.TensorProto.FLOAT, inputs[name].shape) for name in names if name}
    # QGemm gives floats unless it has a scale for its output.
    source = inputs[names[0]] if node.op_type != "QGemm" or any(node.input[7:]) else floats[names[0]]
    return [replace(tensor, element=source.element) for tensor in _infer(standard, floats, opset)]
