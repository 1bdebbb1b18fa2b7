"""Writes a model as DotMLGO, with its card, once the text is seen to give the model's answers."""

from collections.abc import Sequence

from mlgo.errors import MlgoError
from mlgo.files import Output, StrPath, write_files
from mlgo.gemm.config import from_label
from mlgo.heuristics.card import Card, card_path, digest, format_card
from mlgo.heuristics.dotmlgo.reader import parse
from mlgo.heuristics.dotmlgo.writer import render, require_ip
from mlgo.heuristics.forest import Forest
from mlgo.heuristics.model import Entry
from mlgo.heuristics.tree import leaves
from mlgo.kinds import Kind


def export(path: StrPath, entries: Sequence[Entry]) -> None:
    """Each entry needs its ip. Nothing is written unless all is well."""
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


def exported_files(path: StrPath) -> list[Output]:
    return [(path, Kind.DOTMLGO), (card_path(path), Kind.CARD)]


def require_named(ip: str) -> None:
    """Raise unless trees can be exported under `ip`."""
    if not ip:
        raise MlgoError("a timing table names no device: say which GPU it is for, as in --ip g710")
    require_ip(ip)


def _forest(entry: Entry) -> Forest:
    if entry.forest:
        return entry.forest
    labels = [*(leaf.value for leaf in leaves(entry.tree)), *entry.pins.values()]
    opaque = next((label for label in labels if not from_label(label)), labels[0])
    raise MlgoError(
        f"the {entry.dtype} model chooses {opaque!r}, but DotMLGO holds only configs such as "
        "'reshaped-only-rhs[4 4 4 8 1 0 0]'. `mlgo predict` and `mlgo evaluate` take the model itself."
    )


def _require_same_answers(entry: Entry, forest: Forest) -> None:
    for problem in entry.problems:
        wanted, found = entry.choose(problem), forest.choose(problem)
        if found is None or found != str(from_label(wanted or "") or wanted):
            raise MlgoError(
                f"nothing was written: for {problem} the model chooses {wanted}, but the file would "
                f"give {found or 'no answer'}. If the model was edited, train it again."
            )
