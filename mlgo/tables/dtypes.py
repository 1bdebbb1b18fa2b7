"""The names that people and libraries give to data types."""

import re
from functools import lru_cache

from mlgo.errors import FormatError
from mlgo.gemm.problem import DTYPE_RULE, is_dtype

_SPELLINGS = {
    "f32": "f32 fp32 float32 float single kfloat cudar32f hipr32f",
    "f16": "f16 fp16 float16 half khalf cudar16f hipr16f",
    # ACL looks up signed 8-bit configs under qasymm8 too.
    "qasymm8": "qasymm8 qasymmu8 uint8 u8 quint8 qasymm8signed qasymms8 int8 i8 s8 qint8 cudar8i hipr8i",
    "bf16": "bf16 bfloat16 kbfloat16 cudar16bf hipr16bf",
    "f64": "f64 fp64 float64 double kdouble cudar64f hipr64f",
}
_DTYPE = {spelling: dtype for dtype, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_LIBRARY = re.compile(r"\A((torch|numpy|np|jax|jnp|tf|tl|cupy|cp|at|c10|datatype)(\.|::))+")


class DtypeWordError(FormatError):
    """What stands for a data type is not a word."""


@lru_cache(maxsize=256)
def parse_dtype(text: str) -> str:
    """One word for all the usual spellings of a type, such as `f16` for `torch.float16` and `HALF`.

    Any other word is a type of the user's own, in lower case.
    """
    word = _LIBRARY.sub("", text.strip().lower())
    if dtype := _DTYPE.get(re.sub(r"_r\Z|[\s_-]", "", word)):  # rocBLAS marks a real type with _r
        return dtype
    if not is_dtype(word):
        raise DtypeWordError(f"the dtype is {text.strip()[:60]!r}, but must be {DTYPE_RULE}")
    return word


def holds_usual_dtype(text: str) -> bool:
    """Whether `text` is surely a data type, as `FP16`, `f16-nt` and `int4` are and `conv` is not."""
    word = _LIBRARY.sub("", text.strip().lower())
    return re.sub(r"[\W_]", "", word) in _DTYPE or bool(re.match(r"([bt]?fp?|b?float|u?int|[isu])\d", word))
