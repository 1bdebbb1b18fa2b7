"""Files appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlgo.errors import MlgoError

StrPath = str | os.PathLike[str]


def require_writable(path: StrPath) -> None:
    """Raise now if `path` could not be written later, so that no work is wasted."""
    folder = Path(path).resolve().parent
    if Path(path).is_dir():
        raise MlgoError(f"cannot write {path}: it is a folder")
    if not folder.is_dir():
        raise MlgoError(f"cannot write {path}: there is no folder {folder}")
    probe = _draft(Path(path).resolve())
    try:
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise MlgoError(f"cannot write {path}: {folder} is not writable ({error.strerror})") from None


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a name to write to. It replaces `path` if the block ends well, and is removed if not."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise MlgoError(f"cannot write {path}: it is not a regular file")
    draft = _draft(target)
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    except OSError as error:
        raise MlgoError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if os.path.exists(draft):
            draft.unlink()


def write_file(path: StrPath, content: str | bytes) -> None:
    """Write `content` atomically; text as UTF-8."""
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def read_file(path: StrPath, *, limit: int) -> bytes:
    """The bytes of a file of at most `limit` bytes."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        # A pipe has no size, so the read itself is bounded too.
        content = b"" if size > limit else file.read((size or limit) + 1)
    if max(size, len(content)) > limit:
        raise MlgoError(f"{path} is larger than the limit of {limit >> 20} MiB for this kind of file")
    return content


def _draft(target: Path) -> Path:
    return target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
