"""Files appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from mlgo.errors import MlgoError

StrPath = str | os.PathLike[str]


def require_writable(path: StrPath) -> None:
    """Raise now if `path` could not be written later, so that no work is wasted."""
    probe = _draft(os.path.realpath(path))
    folder = os.path.dirname(probe)
    if os.path.isdir(path):
        raise MlgoError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(folder):
        raise MlgoError(f"cannot write {path}: there is no folder {folder}")
    try:
        open(probe, "x").close()
        os.remove(probe)
    except OSError as error:
        raise MlgoError(f"cannot write {path}: {folder} is not writable ({error.strerror})") from None


@contextmanager
def replacing(path: StrPath) -> Iterator[str]:
    """Yield a name to write to. It replaces `path` if the block ends well, and is removed if not."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise MlgoError(f"cannot write {path}: it is not a regular file")
    draft = _draft(target := os.path.realpath(path))
    try:
        yield draft
        with open(draft, "rb+") as written:
            os.fsync(written.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise MlgoError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if os.path.exists(draft):
            os.remove(draft)


def write_file(path: StrPath, content: str | bytes) -> None:
    """Write `content` atomically; text as UTF-8."""
    with replacing(path) as draft, open(draft, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)


def read_file(path: StrPath, *, limit: int) -> bytes:
    """The bytes of a file of at most `limit` bytes."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        # A pipe has no size, so the read itself is bounded too.
        content = b"" if size > limit else file.read((size or limit) + 1)
    if max(size, len(content)) > limit:
        raise MlgoError(f"{path} is larger than the limit of {limit >> 20} MiB for this kind of file")
    return content


def _draft(target: str) -> str:
    folder, name = os.path.split(target)
    return os.path.join(folder, f".{name}.{os.urandom(4).hex()}.tmp")
