"""Which mlgo this process runs. A client and its workers exchange pickles, so theirs must be the same."""

import hashlib
from pathlib import Path

import mlgo


def _digest() -> str:
    """Of the sources, since two checkouts of one release may differ."""
    sources = sorted(path for path in Path(mlgo.__file__).parent.rglob("*") if path.suffix in (".py", ".cl"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


VERSION = f"mlgo {mlgo.__version__} (sources {_digest()})"
