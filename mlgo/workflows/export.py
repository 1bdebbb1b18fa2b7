"""`mlgo export`: models to code or to a .mlgo file, with the warnings for whoever deploys it."""

from collections.abc import Sequence
from dataclasses import replace

from mlgo.acl.advice import export_warnings
from mlgo.files import StrPath
from mlgo.trees.entry import Entry
from mlgo.trees.export import export, is_code


def export_with_warnings(
    path: StrPath, entries: Sequence[Entry], ip: str | None = None, *, name: str | None = None
) -> list[Entry]:
    """Write the file, and return the entries as it or its card has them.

    `ip` names the entries that have none or, if all have one, renames them all. Code is for one device, so
    there it picks out that device's entries, if there are any.
    """
    if is_code(path) and any(entry.ip == ip for entry in entries):
        entries = [entry for entry in entries if entry.ip == ip]
    all_named = all(entry.ip for entry in entries)
    named = [replace(entry, ip=ip) if ip and (all_named or not entry.ip) else entry for entry in entries]
    if not is_code(path):
        named = [replace(entry, warnings=(*entry.warnings, *export_warnings(entry))) for entry in named]
    export(path, named, name=name)
    return named


def warnings_of(entries: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(warning for entry in entries for warning in entry.warnings))
