"""What kind of data a file holds, and writing it whole or not at all, never in place of another kind.

A reader asks `kind_of`, which takes in more than the readers accept, so that a damaged file is still known.
A writer states its kind, and replaces only a file that opens as mlgo's own files of that kind do.
"""

import json
import os
import re
import shutil
import stat
import tempfile
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from enum import StrEnum
from itertools import combinations, zip_longest

from mlgo import interrupts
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
    TRANSFORMER = "a Hugging Face config.json"
    PROFILE = "an Arm NN profile"
    VOTES = "the results of gemm-tuner"
    CODE = "exported code"
    PAGE = "a report"
    AGENT = "the agent"
    CACHED = "a compiled program in mlgo's cache"
    OTHER_BINARY = "binary data"


_STARTS_WITH = {
    Kind.STORE: rb"SQLite format 3\0",
    Kind.TFLITE: rb"(?s)....TFL3",
    Kind.ONNX: rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]",
    Kind.CODE: rb"(\xef\xbb\xbf)?(#|//) " + re.escape(CODE_OPENING).encode(),
}
_REPLACEABLE = {  # how a file of each kind that mlgo writes opens, in every release
    Kind.STORE: _STARTS_WITH[Kind.STORE],  # `Store` then refuses another program's database
    Kind.CODE: _STARTS_WITH[Kind.CODE],
    Kind.TIMINGS: rb"(m,n,k,(b,)?(dtype,)?|(\w+,)+dtype,(?=.*,status))candidate,time_us(,status)?\r?\n",
    Kind.SHAPES: rb"m,n,k(,b)?(,dtype)?(,count)?(,name)?\r?\n",
    Kind.MODEL: rb'\{\s*"format":\s*"mlgo-model"',
    Kind.CARD: rb'\{\s*"format":\s*"mlgo-card"',
    Kind.DOTMLGO: rb"[\s,]*<header>[\s,]*gemm-version",
    Kind.WORK_GROUPS: rb"[^\n]*lws|[^;\n]+(;\d+){3}",
    Kind.PROFILE: rb'\{\s*"ArmNN":',
    Kind.VOTES: rb'\{"\d+,\d+,\d+,\d+,\w+": |M,N,K,B,Strategy,GEMMConfig,',
    Kind.PAGE: rb"(?s)<!doctype html>.*<title>mlgo report",
    Kind.AGENT: rb"(?s)(\x7fELF|\xcf\xfa\xed\xfe).*mlgo starts this program itself",
    Kind.CACHED: rb"",  # the folder is mlgo's own, so whatever is there is a damaged one
}
_NEAR_THE_START = {  # in lower case
    r'tunableop_\S{1,200}?_[ntc]{2}[ "]*[,;\t][ "]*[ntc]{2}_[\d*]': Kind.TUNABLEOP,
    r'\n"?validator\W{1,5}pt_version': Kind.TUNABLEOP,
    rf"\n(?=.*trans.?a\b).*{BLAS_SPEED}": Kind.BLAS_LOG,
    r"\n[\w./-]{0,200}blas(lt)?-bench +-": Kind.BLAS_LOG,
}


def kind_of_file(path: str) -> Kind | None:
    with open(path, "rb") as file:
        start = file.read(_START)
        return _kind_by_start(start) or kind_of(start + file.read(_MOST))


def kind_of(content: bytes) -> Kind | None:
    """The kind of `content`, gzipped or not and in any UTF. None if it is empty, or any other text."""
    if content.startswith(b"\x1f\x8b"):
        try:
            content = zlib.decompressobj(wbits=31).decompress(content, _MOST)
        except zlib.error:
            return Kind.OTHER_BINARY
    if kind := _kind_by_start(content):
        return kind
    text = lenient_text(content)
    if re.search(PROFILE_OPENING, text):
        return Kind.PROFILE
    if re.match(r'(?s)\s*\{.*"model_type"\s*:', text):
        return Kind.TRANSFORMER
    return _kind_of_table(text[: _HEAD * _START]) or (Kind.OTHER_BINARY if "\0" in text[:_START] else None)


def holds_trees(path: str) -> bool:
    """Whether a file is a model, a .mlgo file or exported code, by its name or by how it opens."""
    kinds = Kind.MODEL, Kind.DOTMLGO, Kind.CODE
    is_filled = os.path.isfile(path) and os.path.getsize(path) > 0
    return path.lower().endswith(".mlgo") or (
        is_filled and any(_is_replaceable(path, kind) for kind in kinds)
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
    if any(header >= {"m", "n", "k"} for header in words):
        return None  # a shape CSV, whatever its rows look like
    return Kind.WORK_GROUPS if any(re.match(_OLD_WORK_GROUP_ROW, line) for line in start) else None


OutputFile = tuple[StrPath, Kind]  # a path, and the kind of data that is meant for it

_waiting: ContextVar[dict[OutputFile, bytes]] = ContextVar("the files of a `together` block")


def require_outputs(
    *outputs: OutputFile, inputs: Sequence[StrPath] = (), remedy: str = "choose another name"
) -> None:
    """The one rule of what may be written where. `remedy` says how to keep clear of another kind of file.

    Every write here applies it. A command applies it first too, so that no work is wasted.
    """
    for path, kind in outputs:
        require_writable(path)
        if any(_same_file(path, source) for source in inputs):
            raise MlgoError(f"cannot write {path}: that would overwrite an input. Choose another name")
        if os.path.exists(path) and not os.path.isfile(path):
            raise MlgoError(f"cannot write {path}: it is not a regular file")
        if os.path.exists(path) and not _is_replaceable(path, kind):
            raise MlgoError(
                f"cannot write {path}: that would overwrite a file that is not {kind} in mlgo's format. "
                f"Move that file, or {remedy}"
            )
    for (one, kind), (other, other_kind) in combinations(outputs, 2):
        if _same_file(one, other) and kind != other_kind:
            raise MlgoError(
                f"cannot write {other}: {kind} and {other_kind} must be different files. Choose another name"
            )


def require_writable(path: StrPath) -> None:
    """The part of the rule that does not open the file: enough for one that is only added to."""
    if os.path.isdir(path):
        raise MlgoError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(folder := os.path.dirname(os.path.realpath(path))):
        raise MlgoError(f"cannot write {path}: there is no folder {folder}")
    # A rename would replace a read-only file, and root may write to any, so the mode is asked too.
    if os.path.exists(path) and not (os.stat(path).st_mode & 0o222 and os.access(path, os.W_OK)):
        raise MlgoError(f"cannot write {path}: it is read-only. Choose another name, or make it writable")
    with _spare_name(path) as probe, _explained(path):
        open(probe, "x").close()


def write_file(path: StrPath, kind: Kind, content: str | bytes) -> None:
    """Write `content` atomically; text as UTF-8. In a `together` block, it is written when that ends."""
    with together():
        _waiting.get()[path, kind] = content.encode() if isinstance(content, str) else content


@contextmanager
def together() -> Iterator[None]:
    """Make one result of every `write_file` in a block: all of the files change, or none does."""
    if _waiting.get(None) is not None:
        yield
        return
    contents: dict[OutputFile, bytes] = {}
    token = _waiting.set(contents)
    try:
        yield
    finally:
        _waiting.reset(token)
    with ExitStack() as stack:
        if len(contents) > 1:  # one rename needs no help, so `matmul`'s cache leaves the handlers alone
            stack.enter_context(interrupts.held())
        drafts = stack.enter_context(replacing(*contents))
        for ((path, _), content), draft in zip(contents.items(), drafts, strict=True):
            with _explained(path), open(draft, "wb") as file:
                file.write(content)


@contextmanager
def locked(path: StrPath) -> Iterator[None]:
    """Keep other runs from the files beside `path`. The lock is on the folder, which outlasts a rename."""
    import fcntl  # which Windows lacks, and prediction does not need

    with _explained(path):
        folder = os.open(os.path.dirname(os.path.realpath(path)), os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


@contextmanager
def replacing(*outputs: OutputFile) -> Iterator[list[str]]:
    """Yield a name to write each output to. They take their places if the block ends well."""
    require_outputs(*outputs)
    paths = [path for path, _ in outputs]
    with ExitStack() as spares, ExitStack() as undo:
        drafts = [spares.enter_context(_spare_name(path)) for path in paths]
        yield drafts
        # All that needs room on the disk comes before the first rename. The last rename is never undone.
        backups = [spares.enter_context(_spare_name(path)) for path in paths[:-1]]
        for path, draft, backup in zip_longest(paths, drafts, backups):
            with _explained(path), open(draft, "rb+") as written:
                os.fsync(written.fileno())
                if os.path.exists(path):
                    _keep_access(os.stat(path), draft)
                    if backup:
                        _keep_access(os.stat(path), shutil.copy2(path, backup))
        for path, draft, backup in zip_longest(paths, drafts, backups):
            with _explained(path):
                os.replace(draft, target := os.path.realpath(path))
            if backup and os.path.exists(backup):
                undo.callback(os.replace, backup, target)
            elif backup:
                undo.callback(os.remove, target)
        undo.pop_all()


def read_file(path: StrPath, *, limit: int) -> bytes:
    """The bytes of a file of at most `limit` bytes."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        # A pipe has no size, so the read itself is bounded too.
        content = b"" if size > limit else file.read((size or limit) + 1)
    if max(size, len(content)) > limit:
        raise MlgoError(f"{path} is larger than the limit of {limit >> 20} MiB for this kind of file")
    return content


def _is_replaceable(path: StrPath, kind: Kind) -> bool:
    with _explained(path), open(path, "rb") as file:
        start = file.read(_MOST if kind is Kind.AGENT else _START)  # a program's text may lie anywhere in it
    if not start:
        return True
    with suppress(zlib.error):  # it is not gzipped
        start = zlib.decompressobj(wbits=31).decompress(start, _START)
    return bool(re.match(_REPLACEABLE[kind], start.removeprefix(BOM_UTF8)))


def _keep_access(old: os.stat_result, new: str) -> None:
    """Give a new file the owner and mode of an old one. A program stays one that its owner can run."""
    with suppress(OSError):  # only root may give a file away
        os.chown(new, -1, old.st_gid)
        os.chown(new, old.st_uid, -1)
    os.chmod(new, stat.S_IMODE(old.st_mode) | os.stat(new).st_mode & stat.S_IXUSR)


def _same_file(one: StrPath, other: StrPath) -> bool:
    if os.path.exists(one) and os.path.exists(other):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


@contextmanager
def _spare_name(path: StrPath) -> Iterator[str]:
    """A name in a private folder beside the file that `path` leads to, so that a rename can put it there."""
    folder, name = os.path.split(os.path.realpath(path))
    try:
        private = tempfile.TemporaryDirectory(prefix=".mlgo-", dir=folder)
    except OSError as error:
        raise MlgoError(f"cannot write {path}: {folder} is not writable ({error.strerror})") from None
    with private:
        yield os.path.join(private.name, name)


@contextmanager
def _explained(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MlgoError(f"cannot write {path}: {error.strerror}") from None
