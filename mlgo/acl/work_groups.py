"""`acl_tuner.csv` as ACL reads it: a header, then `id;x;y;z` for each kernel."""

import re
from pathlib import Path

from mlgo.errors import FormatError
from mlgo.files import read_file, write_file
from mlgo.timings.bench import WorkGroups

_LIMIT = 64 << 20
_HEADER = "lws"
_BATCH_SIZES = "wbsm"  # in the header, it means that every row has a fourth number
_ROW = re.compile(r"([^;]+);(\d+;\d+;\d+)(;-?\d+)?")


def parse_work_groups(text: str, name: object = "the agent's table") -> dict[str, str]:
    table = {}
    for number, line in enumerate(text.splitlines(), 1):
        if row := _ROW.fullmatch(line):
            table[row[1]] = row[2]
        elif number > 1 or _HEADER not in line:
            raise FormatError(
                f"{name}, line {number}: not a row `id;x;y;z` of ACL's table. Mend it, or move the file"
            )
    return table


def format_work_groups(table: WorkGroups) -> str:
    return f"{_HEADER}\n{_rows(table)}"


def read_work_groups(path: Path) -> dict[str, str]:
    """Empty if there is no such file."""
    return parse_work_groups(_text(path), path)


def add_work_groups(path: Path, table: WorkGroups) -> None:
    """Rows that the file has stay as they are: they may be another network's, or tuned with more care."""
    text = _text(path) or _HEADER
    known = parse_work_groups(text, path)
    new = {kernel: size for kernel, size in table.items() if kernel not in known}
    fourth = ";0" if _BATCH_SIZES in text.partition("\n")[0] else ""
    write_file(path, text.removesuffix("\n") + "\n" + _rows(new, fourth))


def _rows(table: WorkGroups, ending: str = "") -> str:
    return "".join(f"{kernel};{size}{ending}\n" for kernel, size in sorted(table.items()))


def _text(path: Path) -> str:
    return read_file(path, limit=_LIMIT).decode(errors="replace") if path.exists() else ""
