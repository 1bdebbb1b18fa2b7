"""The bytes of a table or a log, gzipped or not."""

import gzip
import io
import os
import zlib

from mlgo.errors import FormatError
from mlgo.files import StrPath, read_file, write_file

LIMIT = 256 << 20  # about five million rows of timings


def read_content(path: StrPath) -> bytes:
    content = read_file(path, limit=LIMIT)
    if not content.startswith(b"\x1f\x8b"):
        return content
    try:
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(LIMIT + 1)
    except (EOFError, OSError, zlib.error) as error:
        raise FormatError(f"{path} is a truncated or damaged gzip file: {error}") from None
    if len(content) > LIMIT:
        raise FormatError(f"{path} expands past the limit of {LIMIT >> 20} MiB for a table or a log")
    return content


def write_content(path: StrPath, text: str) -> None:
    """Gzipped if the name ends in .gz, with no time stamp, so that equal tables are equal files."""
    zipped = os.fspath(path).lower().endswith(".gz")
    write_file(path, gzip.compress(text.encode(), compresslevel=6, mtime=0) if zipped else text)
