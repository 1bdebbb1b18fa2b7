"""Which kind of data a file holds. Its content says so, and never its name.

A kind takes in more than its reader accepts, so that a damaged file is still known.
"""

import json
import re
from enum import StrEnum


class Kind(StrEnum):
    STORE = "a store"
    TIMINGS = "a timing table"
    SHAPES = "a shape CSV"
    TUNABLEOP = "one of TunableOp's files"
    BLAS_LOG = "a log of hipBLASLt or rocBLAS"
    MODEL = "a model"
    CARD = "a card"
    DOTMLGO = "a .mlgo file"
    WORK_GROUPS = "ACL's table of work-group sizes"
    ONNX = "an ONNX network"
    TFLITE = "a TFLite network"
    PROFILE = "an Arm NN profile"
    BENCHMARK = "one of ACL's benchmark files"
    VOTES = "the results of gemm-tuner"
    CODE = "code that mlgo exported"
    PAGE = "an HTML page"
    PROGRAM = "a program"
    OTHER_TABLE = "a table"
    OTHER_BINARY = "binary data"


CODE_OPENING = "Written by mlgo export."
PROFILE_OPENING = r'"ArmNN"\s*:\s*\{|"Graph"\s*:\s*\[|"Name"\s*:\s*"\w+Workload_Construct"\s*\{'
BLAS_SPEED = r"(roc|hip)blas(lt)?[- _]gflops"  # a column that their benches print, in lower case
_WORK_GROUP_ROW = r'"?\w[\w .]*_MP\d+"?\s*[;,\t]'
_OLD_WORK_GROUP_ROW = r'"?[a-z]\w*(_\d+){3}"?(\s*[;,\t]\s*"?\d+"?){3}$'  # no GPU, and no header above it

_START, _MOST = 4096, 256 << 20  # bytes. A profile may stand anywhere in a log, and no longer log is read.
_HEAD = 1000  # lines, in which a table's header may stand
_STARTS_WITH = {
    Kind.STORE: rb"SQLite format 3\0",
    Kind.TFLITE: rb"(?s)....TFL3",
    Kind.ONNX: rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]",
    Kind.PROGRAM: rb"\x7fELF|\xcf\xfa\xed\xfe",
    Kind.DOTMLGO: rb"(\xef\xbb\xbf)?[\s,]*<header>",
    Kind.CODE: rb"(\xef\xbb\xbf)?(#|//) " + re.escape(CODE_OPENING).encode(),
    Kind.PAGE: rb"(?i)\s*<(!doctype )?html",
    Kind.VOTES: rb'\{"\d+,\d+,\d+,\d+,\w+": |M,N,K,B,Strategy,GEMMConfig,',
}
_HOLDS = {
    Kind.MODEL: r'"format"\s*:\s*"mlgo-model"',
    Kind.CARD: r'"format"\s*:\s*"mlgo-card"',
    Kind.PROFILE: PROFILE_OPENING,
    Kind.BENCHMARK: r'"CommandLine"\s*:\s*"',
}
_NEAR_THE_START = {  # in lower case
    r'tunableop_\S{1,200}?_[ntc]{2}[ "]*[,;\t][ "]*[ntc]{2}_\d': Kind.TUNABLEOP,
    r'\n"?validator\W{1,5}pt_version': Kind.TUNABLEOP,
    rf"\n(?=.*trans.?a\b).*{BLAS_SPEED}": Kind.BLAS_LOG,
    r"\n[\w./-]{0,200}blas(lt)?-bench +-": Kind.BLAS_LOG,
}


def kind_of_file(path: str) -> Kind | None:
    with open(path, "rb") as file:
        start = file.read(_START)
        return _kind_by_start(start) or kind_of(start + file.read(_MOST))


def kind_of(content: bytes) -> Kind | None:
    """Gzip and UTF-16 change no kind. None for an empty file, and for text of no known kind."""
    if content.startswith(b"\x1f\x8b"):
        import zlib  # a prediction imports this module, and has no use for that one

        try:
            content = zlib.decompressobj(wbits=31).decompress(content, _MOST)
        except zlib.error:
            return Kind.OTHER_BINARY
    if kind := _kind_by_start(content):
        return kind
    text = lenient_text(content)
    return (
        next((kind for kind, pattern in _HOLDS.items() if re.search(pattern, text)), None)
        or _kind_of_table(text[: _HEAD * _START])
        or (Kind.OTHER_BINARY if b"\0" in content[:_START] else None)
    )


def lenient_text(content: bytes) -> str:
    """The text of what a program printed, in which a stray byte does no harm."""
    return content.decode(json.detect_encoding(content), "replace")


def _kind_by_start(content: bytes) -> Kind | None:
    return next((kind for kind, pattern in _STARTS_WITH.items() if re.match(pattern, content)), None)


def _kind_of_table(text: str) -> Kind | None:
    lower = "\n" + text.lower()
    if kind := next((kind for pattern, kind in _NEAR_THE_START.items() if re.search(pattern, lower)), None):
        return kind
    start = [line.strip() for line in text[:_START].splitlines()]
    if any(re.match(_WORK_GROUP_ROW, line) for line in start) or re.match(r'(?i)"?lws\b', "".join(start[:1])):
        return Kind.WORK_GROUPS
    lines = text.splitlines()[:_HEAD]
    words = (set(re.findall(r"[^\W_]+", line.lower())) for line in lines if not line[:1].isdigit())
    if headers := [header for header in words if header >= {"m", "n", "k"}]:
        timed = any(header & {"candidate", "time", "timeus", "us"} for header in headers)
        return Kind.TIMINGS if timed else Kind.SHAPES
    if any(re.match(_OLD_WORK_GROUP_ROW, line) for line in start):
        return Kind.WORK_GROUPS
    if any(re.fullmatch(r'[\s"|]*\d+([\s",;|]+\d+){2,3}[\s",;|]*', line) for line in lines):
        return Kind.SHAPES  # ACL's own have no header
    return Kind.OTHER_TABLE if any(map(_is_row, lines)) else None


def _is_row(line: str) -> bool:
    cells = re.split(r"[,;\t|]", line)
    return len(cells) >= 3 and any(re.fullmatch(r'[\s"]*\d[\d.]*[\s"]*', cell) for cell in cells)
