"""What kind of data a file holds, and writing it whole or not at all, never in place of another kind.

A file's content gives its kind, and never its name. A kind takes in more than its reader accepts, so that a
damaged file is still known.
"""

import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from itertools import combinations

from mlgo.errors import MlgoError

CODE_OPENING = "Written by mlgo export."
PROFILE_OPENING = r'"ArmNN"\s*:\s*\{|"Graph"\s*:\s*\[|"Name"\s*:\s*"\w+Workload_Construct"\s*\{'
BLAS_SPEED = r"(roc|hip)blas(lt)?[- _]gflops"  # a column that their benches print, in lower case
_WORK_GROUP_ROW = r'"?\w[\w .]*_MP\d+"?\s*[;,\t]'
_OLD_WORK_GROUP_ROW = r'"?[a-z]\w*(_\d+){3}"?(\s*[;,\t]\s*"?\d+"?){3}$'  # no GPU, and no header above it

_START, _MOST = 4096, 256 << 20  # bytes. A profile may stand anywhere in a log, and no longer log is read.
_HEAD = 1000  # lines, in which a table's header may stand

StrPath = str | os.PathLike[str]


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
    """The kind of `content`, gzipped or not and in any UTF. None if it is empty, or text of no known kind."""
    if content.startswith(b"\x1f\x8b"):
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


OutputFile = tuple[StrPath, Kind | None]  # a path, and the kind of data that is meant for it


def require_outputs(*outputs: OutputFile, inputs: Sequence[StrPath] = ()) -> None:
    """The one rule of what may be written where.

    Every write here applies it. A command applies it first too, so that no work is wasted.
    """
    for path, kind in outputs:
        require_writable(path)
        if os.path.exists(path):
            if not os.path.isfile(path):
                raise MlgoError(f"cannot write {path}: it is not a regular file")
            with _explained(path):
                found = kind_of_file(os.fspath(path))
            if kind is Kind.CODE and found is not kind and os.path.getsize(path):
                raise MlgoError(
                    f"cannot write {path}: mlgo did not export it, so it may be your own code. "
                    "Choose another name, or move that file"
                )
            if found not in (None, kind):
                raise MlgoError(
                    f"cannot write {path}: it holds {found}, which {kind or 'other data'} would overwrite. "
                    "Choose another name, or move that file"
                )
        if any(_same_file(path, source) for source in inputs):
            raise MlgoError(f"cannot write {path}: that would overwrite an input. Choose another name")
    for (one, kind), (other, other_kind) in combinations(outputs, 2):
        if _same_file(one, other) and kind != other_kind:
            raise MlgoError(
                f"cannot write {other}: {kind} and {other_kind} must be different files. Choose another name"
            )


def require_writable(path: StrPath) -> None:
    """The part of the rule that does not open the file: enough for one that is only added to."""
    probe = _spare_name(path)
    folder = os.path.dirname(probe)
    if os.path.isdir(path):
        raise MlgoError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(folder):
        raise MlgoError(f"cannot write {path}: there is no folder {folder}")
    # A rename would replace a read-only file, and root may write to any, so the mode is asked too.
    if os.path.exists(path) and not (os.stat(path).st_mode & 0o222 and os.access(path, os.W_OK)):
        raise MlgoError(f"cannot write {path}: it is read-only. Choose another name, or make it writable")
    try:
        open(probe, "x").close()
        os.remove(probe)
    except OSError as error:
        raise MlgoError(f"cannot write {path}: {folder} is not writable ({error.strerror})") from None


def write_file(path: StrPath, content: str | bytes) -> None:
    """Write `content` atomically; text as UTF-8."""
    write_files({path: content})


def write_files(contents: Mapping[StrPath, str | bytes]) -> None:
    """Write all of the files, or leave all as they were."""
    encoded = {path: text.encode() if isinstance(text, str) else text for path, text in contents.items()}
    with replacing(*((path, kind_of(content)) for path, content in encoded.items())) as drafts:
        for (path, content), draft in zip(encoded.items(), drafts, strict=True):
            with _explained(path), open(draft, "wb") as file:
                file.write(content)


@contextmanager
def replacing(*outputs: OutputFile) -> Iterator[list[str]]:
    """Yield a name to write each output to. They take their places if the block ends well."""
    require_outputs(*outputs)
    paths = [path for path, _ in outputs]
    with ExitStack() as stack:
        drafts = [stack.enter_context(_spare_file(path)) for path in paths]
        yield drafts
        for path, draft in zip(paths, drafts, strict=True):
            with _explained(path), open(draft, "rb+") as written:
                os.fsync(written.fileno())
        _rename_all(paths, drafts)


def read_file(path: StrPath, *, limit: int) -> bytes:
    """The bytes of a file of at most `limit` bytes."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        # A pipe has no size, so the read itself is bounded too.
        content = b"" if size > limit else file.read((size or limit) + 1)
    if max(size, len(content)) > limit:
        raise MlgoError(f"{path} is larger than the limit of {limit >> 20} MiB for this kind of file")
    return content


def _rename_all(paths: Sequence[StrPath], drafts: Sequence[str]) -> None:
    """The last rename commits. If that is never made, the others are undone."""
    target = os.path.realpath(paths[0])
    with _explained(paths[0]), _spare_file(target) as backup:
        if paths[1:] and os.path.exists(target):
            shutil.copy2(target, backup)
        try:
            os.replace(drafts[0], target)
            if paths[1:]:
                _rename_all(paths[1:], drafts[1:])
        finally:
            if os.path.exists(drafts[-1]) and not os.path.exists(drafts[0]):
                if os.path.exists(backup):
                    os.replace(backup, target)
                else:
                    os.remove(target)


def _same_file(one: StrPath, other: StrPath) -> bool:
    if os.path.exists(one) and os.path.exists(other):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


def _spare_name(path: StrPath) -> str:
    """A new name beside the file that `path` leads to, so that a rename can put a draft there."""
    folder, name = os.path.split(os.path.realpath(path))
    return os.path.join(folder, f".{name}.{os.urandom(4).hex()}.tmp")


@contextmanager
def _spare_file(path: StrPath) -> Iterator[str]:
    name = _spare_name(path)
    try:
        yield name
    finally:
        if os.path.exists(name):
            os.remove(name)


@contextmanager
def _explained(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MlgoError(f"cannot write {path}: {error.strerror}") from None
