"""Files appear whole or not at all, and never in place of another kind of data."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import combinations

from mlgo.errors import MlgoError
from mlgo.kinds import Kind, kind_of, kind_of_file

StrPath = str | os.PathLike[str]
Output = tuple[StrPath, Kind | None]  # a path, and the kind of data that is meant for it


def require_outputs(*outputs: Output, inputs: Sequence[StrPath] = ()) -> None:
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
    """Write all of them, or leave all as they were."""
    encoded = {path: text.encode() if isinstance(text, str) else text for path, text in contents.items()}
    with replacing(*((path, kind_of(content)) for path, content in encoded.items())) as drafts:
        for (path, content), draft in zip(encoded.items(), drafts, strict=True):
            with _explained(path), open(draft, "wb") as file:
                file.write(content)


@contextmanager
def replacing(*outputs: Output) -> Iterator[list[str]]:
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


def user_cache() -> str:
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


def _rename_all(paths: Sequence[StrPath], drafts: Sequence[str]) -> None:
    """The last rename commits. If that is never made, the others are undone."""
    import shutil  # slow to load, and a prediction imports this module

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
    """Beside the file that `path` leads to, so that a rename can put it there."""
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
