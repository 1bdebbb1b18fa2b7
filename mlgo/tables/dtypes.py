"""The names that people and libraries give to the three data types."""

import re

from mlgo.errors import FormatError
from mlgo.gemm.problem import DTYPES

_SPELLINGS = {
    "f32": "f32 fp32 float32 float single",
    "f16": "f16 fp16 float16 half",
    # ACL looks up signed 8-bit configs under qasymm8 too.
    "qasymm8": "qasymm8 qasymmu8 uint8 u8 qasymm8signed qasymms8 int8 i8 s8",
}
_DTYPE = {spelling: dtype for dtype, spellings in _SPELLINGS.items() for spelling in spellings.split()}


def parse_dtype(text: str) -> str:
    """`f32`, `f16` or `qasymm8`, from any usual spelling: `float32`, `FP16`, `uint8`."""
    if dtype := _DTYPE.get(re.sub(r"[\s_-]", "", text.lower())):
        return dtype
    raise FormatError(f"unknown dtype {text.strip()[:40]!r}: use one of {', '.join(DTYPES)}")
