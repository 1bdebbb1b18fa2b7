"""Where builds are kept. A folder that cannot be written makes builds slower, and stops nothing."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from mlgo.files import user_cache


def cache_folder(name: str) -> Path | None:
    """The folder of that name in the user's cache, which need not exist yet; None if it cannot be written."""
    folder = Path(user_cache(), name).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return folder if os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK) else None


def give_pocl_a_cache() -> None:
    """Without one PoCL lists no device. A temporary one serves this process and its children."""
    if "POCL_CACHE_DIR" not in os.environ and not cache_folder("pocl/kcache"):
        os.environ["POCL_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="mlgo-pocl-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
