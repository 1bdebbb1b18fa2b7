"""ONNX's Einsum, where it is a matrix product."""

import math
from collections.abc import Iterable

from mlgo.gemm.layers import Dense, Layer, MatMul, Sizes
from mlgo.shapes.onnx.graph import Step
from mlgo.shapes.onnx.nodes import attributes, name_of
from mlgo.shapes.onnx.tensors import dtype_of

_Axes = dict[str, int]  # the size of each index


def einsum(step: Step) -> list[Layer]:
    """Operands are multiplied from left to right. A pair that sums over no common index is no GEMM."""
    given, arrow, result = attributes(step.node)["equation"].decode().replace(" ", "").partition("->")
    terms = given.split(",")
    if not arrow:
        result = "".join(index for index in given if given.count(index) == 1)
    if not {index for index in given if index.isalpha() and sum(index in t for t in terms) > 1} - {*result}:
        return []
    left, *others = (_axes(term, step.shape(i)) for i, term in enumerate(terms))
    layers: list[Layer] = []
    for position, right in enumerate(others, 1):
        later = {*result, *(index for axes in others[position:] for index in axes)}
        sizes = left | right
        kept = {index for index in sizes if index in later or not index.isalpha()}
        shared = left.keys() & right.keys()
        if any(left[index] != right[index] for index in shared):
            raise ValueError(f"the operands of {name_of(step.node)} do not fit its equation")
        groups = kept - right.keys(), kept - left.keys(), shared - kept, shared & kept
        m, n, k, batch = (_size(sizes, group) for group in groups)
        left = {index: sizes[index] for index in kept}
        if not shared - kept:
            continue
        name, dtype = name_of(step.node), dtype_of(step.inputs[0], step.inputs[position])
        if step.inputs[position].constant and batch == 1:
            layers.append(Dense(name=name, dtype=dtype, bias=False, rows=m, inputs=k, outputs=n))
        else:
            layers.append(MatMul(name=name, dtype=dtype, m=m, n=n, k=k, batch=batch))
    return layers


def _axes(term: str, shape: Sizes) -> _Axes:
    """An ellipsis stands for axes that are numbered from its end. An axis of 1 broadcasts, so is dropped."""
    before, _, after = term.partition("...")
    unnamed = map(str, range(len(shape) - len(before) - len(after), 0, -1))
    return {index: size for index, size in zip((*before, *unnamed, *after), shape, strict=True) if size != 1}


def _size(sizes: _Axes, indices: Iterable[str]) -> int:
    return math.prod(sizes[index] for index in indices)
