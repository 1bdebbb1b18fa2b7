"""What ACL really ran, read from the names and build options of its kernels."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from mlgo.gemm.config import FIELDS, Config, Strategy, from_leaf

_MULTIPLY = re.compile(r"gemm(?:lowp)?_mm_(native|reshaped_only_rhs|reshaped)")


class Kernel(NamedTuple):
    name: str
    options: str


Kernels = tuple[Kernel, ...]


def multiply(kernels: Iterable[Kernel]) -> Kernel | None:
    return next((kernel for kernel in kernels if _MULTIPLY.match(kernel.name)), None)


def config_of(kernel: Kernel) -> Config | None:
    """The config of a multiply. An MMUL kernel gives the one that has its block sizes."""
    if not (match := _MULTIPLY.match(kernel.name)):
        return None
    strategy, words = Strategy(match[1].replace("_", "-")), kernel.name.split("_")
    macros = dict(re.findall(r"-D(\w+)=?(\d*)", kernel.options))
    fields = {
        **{name: int(macros.get(name.upper()) or 1) for name in ("m0", "n0", "k0", "v0", "h0")},
        "interleave_lhs": "LHS_INTERLEAVE" in macros,
        "interleave_rhs": "RHS_INTERLEAVE" in macros,
        "transpose_rhs": "_rhs_t" in kernel.name,
        "export_cl_image": "texture" in words,
    }
    return from_leaf(strategy, [fields[name] for name in FIELDS[strategy]])


def is_mmul(kernel: Kernel) -> bool:
    return "mmul" in kernel.name
