"""`acl_tuner.csv`, ACL's table of work-group sizes: the id of each GEMM kernel in it spells a shape."""

import re

from mlgo.errors import FormatError
from mlgo.files import lenient_text
from mlgo.gemm.keys import MAX_DIMENSION
from mlgo.gemm.layers import LeftOut
from mlgo.gemm.problem import ITEM_SIZE, Problem
from mlgo.shapes.network import Network
from mlgo.store.records import Usage
from mlgo.text import count

# Older releases end an id with neither the GPU nor its number of cores.
_ROW = re.compile(r'"?(?P<id>\w+?)(_(?P<ip>[a-z][a-z0-9]*|5th gen)_mp\d+)?"?\s*[;,\t]')
# Words hold no leading digit, bar the flags 3di and 3do, so the first run of numbers is the shape.
_GEMM = re.compile(r"gemm(?P<lowp>lowp)?_mm_(?P<words>\w*?)(?P<sizes>(_\d+(?![a-z0-9])){4})(_|$)")
# The first kernels had no block sizes. Their ids hold M, N, perhaps the output's next two axes, and K.
_OLD_GEMM = re.compile(
    r"gemm(?P<lowp>lowp)?_(?P<words>((reshaped|add_bias|broadcast_bias|fp_mixed|3di|3do)_)*"
    r"(?P<type>f16|f32|u8|qasymm8|qs8|qs16))(?P<sizes>(_\d+){3}(_\d+_\d+)?$)?"
)
# How many 16-byte blocks those kernels packed side by side, which differs between architectures.
_BLOCKS = {
    **dict.fromkeys(("t600", "t700", "t800", "midgard", "g77", "g78", "valhall"), 1),
    **dict.fromkeys(("g51", "g51big", "g51lit", "g52", "g52lit", "g71", "g72", "g76", "bifrost"), 4),
}
_AMBIGUOUS = (
    "A native or quantised kernel with B above 1 is taken as a batch. It may be a 1×1 NHWC convolution of "
    "M·B rows, whose id is the same: the network or a profile would tell."
)

_Found = tuple[int, int, int, int, str]  # m, n, k, b and the data type


def read_tuner_file(path: str, content: bytes) -> Network:
    network = Network(assumed=[f"{path} has each kernel once, however often it runs, so every count is 1."])
    problems: dict[Problem, Usage] = {}
    others = 0
    for number, line in enumerate(lenient_text(content).lower().splitlines(), 1):
        start = line.strip().lstrip('"')
        if not (start.startswith(("gemm_mm_", "gemmlowp_mm_")) or _OLD_GEMM.match(start)):
            others += bool(re.search(r"_\d", line))
            continue
        row = _ROW.match(start)
        gemm = row and (_GEMM.match(row["id"]) or _OLD_GEMM.fullmatch(row["id"]))
        if not (row and gemm and gemm["sizes"]):
            raise FormatError(f"{path}, line {number}: a truncated or damaged row; rows are `id;x;y;z`")
        found = (
            _shape(gemm, network.assumed)
            if gemm.re is _GEMM
            else _old_shape(gemm, row["ip"], network.assumed)
        )
        if isinstance(found, LeftOut):
            network.layers.append(found)
            continue
        m, n, k, b, dtype = found
        if not all(1 <= size <= MAX_DIMENSION for size in (m, n, k, b)):
            raise FormatError(f"{path}, line {number}: a dimension is outside 1 to {MAX_DIMENSION}")
        problems[Problem(m, n, k, b=b, dtype=dtype)] = Usage()
    if others:
        network.assumed.append(f"{path}: skipped {count(others, 'row')} of kernels that no tree chooses.")
    network.problems = list(problems.items())
    return network


def _shape(gemm: re.Match[str], assumed: list[str]) -> _Found:
    words = gemm["words"].split("_")
    m, n, k, b = _sizes(gemm)
    if "mmul" in words:
        b = 1  # the fourth number is a block size
        assumed.append("The ids of MMUL kernels hold no batch, so it is taken as 1.")
    elif "3do" in words:
        m, b = m * b, 1  # they were the output's width and height
        assumed.append("The ids of NHWC convolutions hold no batch, so it is taken as 1.")
    elif b > 1 and (gemm["lowp"] or "native" in words):
        assumed.append(_AMBIGUOUS)
    return m, n, k, b, "qasymm8" if gemm["lowp"] else "f16" if "f16" in words else "f32"


def _old_shape(gemm: re.Match[str], ip: str | None, assumed: list[str]) -> _Found | LeftOut:
    """The shape, or why the id does not give one."""
    words, dtype = gemm["words"].split("_"), "qasymm8" if gemm["lowp"] else gemm["type"]
    m, n, *outer, k = _sizes(gemm)
    name = gemm.string  # the whole id
    if dtype not in ITEM_SIZE:
        return LeftOut(name, f"of the fixed-point type {dtype}, which ACL no longer has")
    if "reshaped" in words:
        width = 16 // ITEM_SIZE[dtype] * _BLOCKS.get(ip or "", 0)
        if gemm["lowp"] or not width or k % width:
            return LeftOut(
                name, "an old id that holds the packed weights' width for K, and not how they were packed"
            )
        k //= width
    if not outer:
        if "3do" in words:
            return LeftOut(name, "an old id that holds a convolution's width but not its height")
        assumed.append("The oldest ids hold no batch, so it is taken as 1.")
        return m, n, k, 1, dtype
    if "3do" in words:
        return m * outer[0], n, k, outer[1], dtype
    if outer[0] > 1 and "reshaped" not in words:
        assumed.append(_AMBIGUOUS)
    return m, n, k, outer[0] * outer[1], dtype


def _sizes(gemm: re.Match[str]) -> list[int]:
    return [int(size[:11]) for size in gemm["sizes"].split("_")[1:]]
