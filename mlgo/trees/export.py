"""Writes a model as code, or as DotMLGO with its card. The file's extension says which."""

import os
from collections import Counter
from collections.abc import Sequence

from mlgo.errors import MlgoError
from mlgo.files import Kind, Output, StrPath, write_file, write_files
from mlgo.gemm.config import from_label
from mlgo.gemm.problem import DTYPES
from mlgo.trees.code import NAME, render_c, render_python, require_name
from mlgo.trees.dotmlgo import parse, render, require_ip
from mlgo.trees.entry import Card, Entry, card_path, digest, format_card
from mlgo.trees.forest import Forest

_RENDERERS = {".py": render_python} | dict.fromkeys((".h", ".hh", ".hpp", ".cuh"), render_c)
_USE_CODE = "Export code instead, with `mlgo export pick.py` or `mlgo export pick.h`"


def export(path: StrPath, entries: Sequence[Entry], *, name: str | None = None) -> None:
    """`name` is that of the function in code. Nothing is written unless all is well."""
    if is_code(path):
        _export_code(path, entries, NAME if name is None else name)
    else:
        require_no_name(path, name)
        _export_dotmlgo(path, entries)


def require_no_name(path: StrPath, name: str | None) -> None:
    if name is not None:
        raise MlgoError(f"--name names a function, but {path} is not code: leave it out, or write pick.py")


def is_code(path: StrPath) -> bool:
    return extension(path) in _RENDERERS


def exported_files(path: StrPath) -> list[Output]:
    if extension(path) in (".c", ".cc", ".cpp", ".cu"):
        raise MlgoError(f"cannot write {path}: C and C++ are exported as a header, so end the name in .h")
    return [(path, Kind.CODE)] if is_code(path) else [(path, Kind.DOTMLGO), (card_path(path), Kind.CARD)]


def extension(path: StrPath) -> str:
    return os.path.splitext(path)[1].lower()


def _export_code(path: StrPath, entries: Sequence[Entry], name: str) -> None:
    require_name(name)
    for dtype, number in Counter(entry.dtype for entry in entries).items():
        if number > 1:
            ips = sorted({entry.ip for entry in entries if entry.dtype == dtype} - {""})
            remedy = f"choose one of {', '.join(ips)} with --ip" if ips[1:] else "give only one model for it"
            raise MlgoError(f"there are {number} trees for {dtype}, but code holds one for a type: {remedy}")
    write_file(path, _RENDERERS[extension(path)](entries, name))


def _export_dotmlgo(path: StrPath, entries: Sequence[Entry]) -> None:
    """Each entry needs its ip. The text must be seen to give the model's answers."""
    forests: dict[tuple[str, str], Forest] = {}
    for entry in entries:
        forest = _forest(entry)
        require_named(entry.ip)
        if (entry.ip, entry.dtype) in forests:
            raise MlgoError(
                f"two models have {entry.dtype} trees for {entry.ip}, but a file holds one set: "
                "leave one out, or train one model on all the timings"
            )
        forests[entry.ip, entry.dtype] = forest
    content = render(forests).encode()
    written = parse(content, f"the text for {path}")
    for entry in entries:
        _require_same_answers(entry, written[entry.ip, entry.dtype])
    card = Card(digest(content), tuple(entry.facts for entry in entries))
    write_files({card_path(path): format_card(card), path: content})


def require_named(ip: str) -> None:
    """Raise unless trees can be exported under `ip`."""
    if not ip:
        raise MlgoError("a timing table names no device: say which GPU it is for, as in --ip g710")
    require_ip(ip)


def _forest(entry: Entry) -> Forest:
    if entry.dtype not in DTYPES:
        raise MlgoError(
            f"DotMLGO holds only the data types {', '.join(DTYPES)}, not {entry.dtype}. {_USE_CODE}"
        )
    if entry.forest:
        return entry.forest
    labels = sorted(entry.answers)
    opaque = next((label for label in labels if not from_label(label)), labels[0])
    raise MlgoError(
        f"the {entry.dtype} model chooses {opaque!r}, but DotMLGO holds only configs such as "
        f"'reshaped-only-rhs[4 4 4 8 1 0 0]'. {_USE_CODE}"
    )


def _require_same_answers(entry: Entry, forest: Forest) -> None:
    for problem in entry.problems:
        wanted, found = entry.choose(problem), forest.choose(problem)
        if found is None or found != str(from_label(wanted or "") or wanted):
            raise MlgoError(
                f"nothing was written: for {problem} the model chooses {wanted}, but the file would "
                f"give {found or 'no answer'}. If the model was edited, train it again."
            )
