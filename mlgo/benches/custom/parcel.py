"""A bench file on its way to a farm's workers, which may not share this machine's files."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from mlgo.benches.custom.bench import CustomBench
from mlgo.benches.custom.source import needed_files
from mlgo.benches.custom.version import version
from mlgo.errors import MlgoError
from mlgo.files import read_file
from mlgo.options import BenchOptions

_MOST_BYTES = 64 << 20  # of one file


class Parcel:
    """The file, and those in its folder that it imports or names."""

    def __init__(self, path: Path) -> None:
        self._path = path = Path(os.path.abspath(path))
        self._version = version(path)
        self._files = {
            file.relative_to(path.parent): (read_file(file, limit=_MOST_BYTES), file.stat().st_mode)
            for file in needed_files(path)
        }

    def open(self, options: BenchOptions) -> CustomBench:
        """A worker that has the same file in the same place runs it there, among all its neighbours."""
        with suppress(OSError, MlgoError):
            same_text = self._path.read_bytes() == self._files[Path(self._path.name)][0]
            if same_text and version(self._path) == self._version:
                return CustomBench(self._path, options)
        folder = tempfile.TemporaryDirectory(prefix="mlgo-")
        for name, (content, mode) in self._files.items():
            copy = Path(folder.name, name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
            copy.chmod(mode)
        return _UnpackedBench(folder, self._path.name, options)


class _UnpackedBench(CustomBench):
    def __init__(self, folder: tempfile.TemporaryDirectory[str], name: str, options: BenchOptions) -> None:
        self._folder = folder
        super().__init__(Path(folder.name, name), options)

    def close(self) -> None:
        super().close()
        self._folder.cleanup()
