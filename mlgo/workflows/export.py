"""`mlgo export`: models to a .mlgo file, whose card holds the warnings for whoever deploys it."""

from collections.abc import Sequence
from dataclasses import replace

from mlgo.acl.cautions import export_warnings
from mlgo.files import StrPath
from mlgo.heuristics.export import export
from mlgo.heuristics.model import Entry


def export_with_warnings(path: StrPath, entries: Sequence[Entry], ip: str | None = None) -> list[Entry]:
    """Write the file and its card, and return the entries as the card has them.

    `ip` names the entries that have none or, if all have one, renames them all.
    """
    all_named = all(entry.ip for entry in entries)
    named = [replace(entry, ip=ip) if ip and (all_named or not entry.ip) else entry for entry in entries]
    advised = [replace(entry, warnings=(*entry.warnings, *export_warnings(entry))) for entry in named]
    export(path, advised)
    return advised
