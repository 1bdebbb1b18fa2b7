"""The keywords that `matmul` and `bind` share. A prediction imports this, so it needs no numpy."""

from typing import Any, Literal, NamedTuple

Activation = Literal["relu", "relu6", "gelu", "silu"]


class Options(NamedTuple):
    bias: Any
    activation: Activation | None
    out: Any
    output: Any
    name: str
