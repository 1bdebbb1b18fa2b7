"""A walk through an ONNX graph, in the order in which it runs, that knows each node's tensors.

Shapes come from ONNX's own inference. Over a whole network, that loses track at the first Div or Where in a
computed shape, and exported transformers are full of them. So it is asked node by node, and the values of
small tensors are computed here. Where it has no answer for a node whose inputs are known, ONNX Runtime runs
that node alone.
"""

import math
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from mlgo.gemm.layers import Sizes
from mlgo.shapes.onnx import runtime
from mlgo.shapes.onnx.nodes import (
    Doubt,
    Tensor,
    attributes,
    in_order,
    is_of_runtime,
    is_random,
    is_standard,
    name_of,
    stored,
    subgraphs,
    typed,
)

_BY_DATA = "depends on the data, so give --input"
_REARRANGING = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_RESIZING = re.compile("Conv(?!ert)|Pool|Gemm|MatMul")  # these seldom keep the shape of their input
_TRUE = stored(onnx.helper.make_tensor("", onnx.TensorProto.BOOL, (), [True]))

_ARITHMETIC = frozenset(
    """Abs Add And Cast CastLike Ceil Clip Concat Constant ConstantOfShape Div Equal Expand Flatten Floor
    Gather Greater GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul Neg Not Or Pow Range
    Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum Reshape Round ScatterND Slice Split Sqrt Squeeze
    Sub Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905
)


class _UnknownOperatorError(ValueError):
    """Nothing here knows the shapes that an operator gives."""


@dataclass(frozen=True, slots=True)
class Step:
    node: onnx.NodeProto
    inputs: Sequence[Tensor]  # an optional input that is absent is `Tensor()`
    outputs: Sequence[Tensor]
    times: int = 1  # how often it runs
    undecided: Doubt | None = None  # why that is not known
    unknown_operator: Doubt | None = None  # why its outputs are guessed

    def input(self, position: int | None) -> Tensor | None:
        """The input at that position, or None if the node does not have it."""
        if position is None or position >= len(self.node.input) or not self.node.input[position]:
            return None
        return self.inputs[position]

    def shape(self, position: int) -> Sizes:
        """The shape of an input. Raises ValueError if it is not known."""
        if (shape := self.inputs[position].shape) is None:
            raise ValueError(f"{name_of(self.node)} has no input {position}")
        return shape


_Scope = ChainMap[str, Tensor]
_Walked = tuple[list[Step], list[Tensor]]  # the steps of a graph, and its outputs


@dataclass(frozen=True, slots=True)
class Walk:
    opset: int
    binding: Mapping[str, int]
    decides: bool = True  # whether to work out what branches and loops run. If not, a real run must tell

    def steps(self, graph: onnx.GraphProto, inputs: Mapping[str, Tensor]) -> list[Step]:
        """The steps of a graph. An input that is not given has the shape that the file declares."""
        scope: _Scope = ChainMap()
        for given in graph.input:
            lost = Doubt(f"input {given.name} has no fixed shape")
            declared = replace(typed(given.type, self.binding), lost=lost)
            scope[given.name] = inputs.get(given.name, declared)
        return self._graph(graph, scope)[0]

    def _graph(self, graph: onnx.GraphProto, scope: _Scope) -> _Walked:
        scope.update({proto.name: stored(proto) for proto in graph.initializer})
        for sparse in graph.sparse_initializer:
            scope[sparse.values.name] = Tensor(sparse.values.data_type, tuple(sparse.dims), constant=True)
        declared = {info.name: info.type for info in (*graph.value_info, *graph.output)}
        steps: list[Step] = []
        for node in in_order(graph.node):
            inputs = [_look_up(name, scope) for name in node.input]
            if subgraphs(node):
                inside, outputs = self._control_flow(node, inputs, scope)
                steps += inside
                step = Step(node, inputs, outputs)
            else:
                step = _step(node, inputs, self.opset)
            steps.append(step := self._completed(step, declared))
            scope.update(zip(node.output, step.outputs, strict=False))
        return steps, [_look_up(output.name, scope) for output in graph.output]

    def _completed(self, step: Step, declared: Mapping[str, onnx.TypeProto]) -> Step:
        """Fill gaps, as after a custom operator, from what the file declares. Only gaps: it may be stale."""
        outputs, guessed = [], False
        for name, tensor in zip(step.node.output, step.outputs, strict=False):
            if (tensor.shape is None or tensor.guess) and name in declared:
                fallback = typed(declared[name], self.binding)
                tensor = replace(tensor, element=tensor.element or fallback.element)
                if fallback.shape is not None:
                    tensor = replace(tensor, shape=fallback.shape, guess=None)
            if tensor.shape is None and step.unknown_operator:
                tensor = _guessed(tensor, step, declared.get(name, onnx.TypeProto()))
                guessed |= tensor.shape is not None
            outputs.append(tensor)
        return replace(step, outputs=outputs, unknown_operator=step.unknown_operator if guessed else None)

    def _control_flow(self, node: onnx.NodeProto, inputs: list[Tensor], scope: _Scope) -> _Walked:
        why = Doubt(f"{node.op_type} {name_of(node)}: what it runs {_BY_DATA}", by_data=True)
        if node.op_type == "If":
            return self._if(node, inputs[0], scope, why)
        if self.decides and node.op_type == "Loop":
            return self._loop(node, inputs, scope, why)
        if self.decides and node.op_type == "Scan" and self.opset > 8:
            return self._scan(node, inputs, scope, why)
        steps = []
        for body in subgraphs(node).values():
            unknown = [Tensor(given.type.tensor_type.elem_type, lost=why) for given in body.input]
            steps += self._body(body, unknown, scope)[0]
        return _repeated(steps, None, why), [Tensor(lost=why)] * len(node.output)

    def _body(self, body: onnx.GraphProto, inputs: Sequence[Tensor], scope: _Scope) -> _Walked:
        names = [given.name for given in body.input]
        return self._graph(body, scope.new_child(dict(zip(names, inputs, strict=True))))

    def _if(self, node: onnx.NodeProto, condition: Tensor, scope: _Scope, why: Doubt) -> _Walked:
        branches = subgraphs(node)
        if self.decides and condition.number is not None:
            return self._body(branches["then_branch" if condition.number else "else_branch"], [], scope)
        steps, outputs = self._body(branches["then_branch"], [], scope)
        other_steps, others = self._body(branches["else_branch"], [], scope)
        agreed = [
            replace(_varying(one), shape=one.shape if one.shape == other.shape else None, lost=why)
            for one, other in zip(outputs, others, strict=True)
        ]
        return _repeated(steps + other_steps, None, why), agreed

    def _loop(self, node: onnx.NodeProto, inputs: list[Tensor], scope: _Scope, why: Doubt) -> _Walked:
        limit, condition, *initial = inputs
        state = list(map(_varying, initial))
        turn = Tensor(onnx.TensorProto.INT64, ())
        steps, (goes_on, *outputs) = self._body(subgraphs(node)["body"], [turn, _TRUE, *state], scope)
        never_breaks = goes_on.number and (condition.number or not node.input[1])
        turns = max(0, limit.number) if never_breaks and limit.number is not None else None
        return _whole_loop(steps, state, outputs, turns, [0] * (len(outputs) - len(state)), why)

    def _scan(self, node: onnx.NodeProto, inputs: list[Tensor], scope: _Scope, why: Doubt) -> _Walked:
        options = attributes(node)
        scanned = options["num_scan_inputs"]
        state, slices, turns = list(map(_varying, inputs[:-scanned])), [], None
        for tensor, axis in zip(
            inputs[-scanned:], options.get("scan_input_axes", [0] * scanned), strict=True
        ):
            if tensor.shape:
                sizes = list(tensor.shape)
                turns = sizes.pop(axis)
                tensor = replace(tensor, shape=tuple(sizes))
            slices.append(_varying(tensor))
        steps, outputs = self._body(options["body"], state + slices, scope)
        axes = options.get("scan_output_axes", [0] * (len(outputs) - len(state)))
        return _whole_loop(steps, state, outputs, turns, axes, why)


def _whole_loop(
    steps: list[Step],
    state: list[Tensor],
    outputs: list[Tensor],
    turns: int | None,
    axes: list[int],
    why: Doubt,
) -> _Walked:
    """A whole loop from its first turn, which stands for all if it leaves the shapes of the state alone."""
    final, stacked = outputs[: len(state)], outputs[len(state) :]
    if [tensor.shape for tensor in final] != [tensor.shape for tensor in state]:
        return _repeated(steps, None, why), [Tensor(tensor.element, lost=why) for tensor in outputs]
    for tensor, axis in zip(stacked, axes, strict=True):
        shape = None
        if tensor.shape is not None and turns is not None:
            at = axis % (len(tensor.shape) + 1)
            shape = (*tensor.shape[:at], turns, *tensor.shape[at:])
        final.append(replace(tensor, shape=shape, lost=why))
    return _repeated(steps, turns, why), list(map(_varying, final))


def _repeated(steps: list[Step], times: int | None, why: Doubt) -> list[Step]:
    if times is None:
        return [replace(step, undecided=why) for step in steps]
    return [replace(step, times=step.times * times) for step in steps if times]


def _varying(tensor: Tensor) -> Tensor:
    return replace(tensor, value=None, constant=False, items=None)


def _look_up(name: str, scope: _Scope) -> Tensor:
    return (scope.get(name) or Tensor(lost=Doubt(f"nothing makes {name}"))) if name else Tensor()


def _step(node: onnx.NodeProto, tensors: list[Tensor], opset: int) -> Step:
    inputs = {name: tensor for name, tensor in zip(node.input, tensors, strict=True) if name}
    guess = next((tensor.guess for tensor in tensors if tensor.guess), None)
    subject, unknown_operator = f"{node.op_type} {name_of(node)}", None
    outputs: Sequence[Tensor] = [Tensor()] * len(node.output)
    try:
        outputs = _outputs_of(node, inputs, opset)
        why = Doubt(f"{subject}: its shape {_BY_DATA}", by_data=True)
    except _UnknownOperatorError as error:
        unknown_operator, why = Doubt(str(error)), Doubt(f"{subject}: {error}")
    except ValueError as error:
        why = guess or Doubt(f"{subject}: {error}")
    lost = next((tensor.lost for tensor in inputs.values() if not tensor.is_sized), why)
    constant = node.op_type in ("Shape", "Size") or all(tensor.constant for tensor in inputs.values())
    constant &= not is_random(node)
    quantized, per_channel = None, False
    if node.op_type == "DequantizeLinear":
        quantized, per_channel = tensors[0].element, math.prod(tensors[1].shape or ()) > 1
    elif node.op_type in _REARRANGING:
        quantized, per_channel = tensors[0].quantized, tensors[0].per_channel
    outputs = [
        Tensor(t.element, t.shape, t.value, constant, quantized, per_channel, lost, guess, t.items)
        for t in outputs
    ]
    return Step(node, tensors, outputs, unknown_operator=unknown_operator)


def _guessed(output: Tensor, step: Step, declared: onnx.TypeProto) -> Tensor:
    """An output with the shape of the first input, as most custom operators are norms and activations."""
    source = step.input(0)
    if not source or source.shape is None or _RESIZING.search(step.node.op_type):
        return output
    shape, axes = source.shape, declared.tensor_type.shape.dim
    if axes:
        if len(axes) != len(shape):
            return output
        shape = tuple(a.dim_value if a.dim_value > 0 else size for a, size in zip(axes, shape, strict=True))
    return replace(output, element=output.element or source.element, shape=shape, guess=output.lost)


def _outputs_of(node: onnx.NodeProto, inputs: Mapping[str, Tensor], opset: int) -> Sequence[Tensor]:
    """A tensor for each of `node.output`. Raises ValueError where the inputs do not fit the operator."""
    if not is_standard(node) or not onnx.defs.has(node.op_type, opset):
        return _nonstandard_outputs(node, inputs, opset)
    if node.op_type == "Constant" and node.attribute and node.attribute[0].name == "value":
        return [stored(node.attribute[0].t)]
    if node.op_type in ("Shape", "Size") and (shape := inputs[node.input[0]].shape) is not None:
        limits = attributes(node)
        value = (
            shape[limits.get("start") : limits.get("end")] if node.op_type == "Shape" else math.prod(shape)
        )
        return [stored(numpy_helper.from_array(np.array(value, np.int64)))]
    try:
        outputs = _infer(node, inputs, opset)
    except ValueError:
        if tried := runtime.trial(node, inputs, opset):
            return tried
        raise
    # Before opset 22, inference counts a pool's last window even where it starts in the padding.
    if _lacks_a_shape(node, outputs) or (node.op_type.endswith("Pool") and attributes(node).get("ceil_mode")):
        return runtime.trial(node, inputs, opset) or outputs
    if (
        node.op_type in _ARITHMETIC
        and all(t.value for t in inputs.values())
        and all(t.is_small for t in outputs)
    ):
        return _compute(node, inputs, opset) or outputs
    return outputs


def _nonstandard_outputs(node: onnx.NodeProto, inputs: Mapping[str, Tensor], opset: int) -> list[Tensor]:
    # ONNX Runtime's optimiser also writes a few operators into the standard domain.
    if not (is_standard(node) or is_of_runtime(node)):
        raise _UnknownOperatorError("not a standard operator")
    try:
        outputs = runtime.infer(node, inputs, opset)
    except ValueError:
        raise _UnknownOperatorError("the installed onnxruntime does not take it") from None
    return (_lacks_a_shape(node, outputs) and runtime.trial(node, inputs, opset)) or outputs


def _lacks_a_shape(node: onnx.NodeProto, outputs: Sequence[Tensor]) -> bool:
    return any(name and not tensor.is_sized for name, tensor in zip(node.output, outputs, strict=True))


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
