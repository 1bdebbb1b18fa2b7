"""What is known of an ONNX tensor before the network runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx
from onnx import helper, numpy_helper

from mlgo.gemm.layers import Sizes
from mlgo.shapes.network import layer_dtype

MAX_VALUES = 1024  # a larger tensor holds weights or activations, and no shape depends on its values


@dataclass(frozen=True, slots=True)
class Tensor:
    element: int = onnx.TensorProto.UNDEFINED
    shape: Sizes | None = None
    value: onnx.TensorProto | None = None
    constant: bool = False
    quantized: int | None = None  # the element type that it was dequantised from
    per_channel: bool = False
    lost: str = ""  # why there is no shape
    guess: str = ""  # why the shape is only a guess, if it is

    @property
    def is_small(self) -> bool:
        return self.shape is not None and math.prod(self.shape) <= MAX_VALUES

    @property
    def type(self) -> onnx.TypeProto:
        return helper.make_tensor_type_proto(self.element, self.shape)

    @property
    def number(self) -> int | None:
        """Its value, if that is known and is a single one."""
        if self.value is None or math.prod(self.value.dims) != 1:
            return None
        return int(numpy_helper.to_array(self.value).item())


def stored(proto: onnx.TensorProto) -> Tensor:
    """A tensor of the file's own. If its values are in another file, they stay there."""
    usable = math.prod(proto.dims) <= MAX_VALUES and proto.data_location != onnx.TensorProto.EXTERNAL
    return Tensor(proto.data_type, tuple(proto.dims), proto if usable else None, constant=True)


def typed(proto: onnx.TypeProto, binding: Mapping[str, int]) -> Tensor:
    """A tensor of this type, with a shape if every axis is a number or is bound."""
    tensor = proto.tensor_type
    sizes = [
        axis.dim_value if axis.HasField("dim_value") else binding.get(axis.dim_param, -1)
        for axis in tensor.shape.dim
    ]
    known = tensor.HasField("shape") and min(sizes, default=0) >= 0
    return Tensor(tensor.elem_type, tuple(sizes) if known else None)


def dtype_of(source: Tensor, weights: Tensor) -> str:
    """A product runs in 8 bits if both operands were just dequantised. Narrow weights alone are widened."""
    element = source.quantized if source.quantized and weights.quantized else source.element
    return layer_dtype(onnx.TensorProto.DataType.Name(element))
