"""The bytes of a table or a log, gzipped or not, and their encoding."""

import gzip
import io
import json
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


def require_text(path: StrPath, content: bytes) -> str:
    """The encoding, which is UTF-8, UTF-16 or UTF-32. Any other could only be guessed, so it is refused."""
    encoding = json.detect_encoding(content)
    try:
        content.decode(encoding)
    except UnicodeDecodeError as error:
        line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        raise FormatError(
            f"{path}, line {line}: the byte 0x{byte:02X} is not {error.encoding.upper()}, so the file has "
            "another encoding, such as Windows-1252, or is damaged. Save it as UTF-8 (in Excel, CSV UTF-8)"
        ) from None
    return encoding


def write_content(path: StrPath, text: str) -> None:
    """Gzipped if the name ends in .gz, with no time stamp, so that equal tables are equal files."""
    zipped = os.fspath(path).lower().endswith(".gz")
    write_file(path, gzip.compress(text.encode(), compresslevel=6, mtime=0) if zipped else text)
