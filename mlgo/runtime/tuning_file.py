"""The store in which a predictor remembers its searches."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from mlgo.errors import FormatError
from mlgo.files import StrPath, require_writable
from mlgo.gemm.problem import Problem
from mlgo.timings.searches import SearchResult, outcomes
from mlgo.timings.setup import Setup
from mlgo.timings.store import Store


class TuningFile:
    """The file is open only while it is used, so other processes can share it."""

    def __init__(self, path: StrPath, *, writable: bool) -> None:
        self.name, self._path, self._writable = str(path), Path(path).absolute(), writable
        self._private: tempfile.TemporaryDirectory[str] | None = None
        if self.exists():
            with _opened(path):
                pass  # to refuse a wrong file now

    def exists(self) -> bool:
        return self._path.exists()

    def outcomes(self, setup: Setup, warn: Callable[[str], None]) -> dict[Problem, SearchResult]:
        if not self.exists():
            return {}
        with _opened(self._path) as store:
            found = {other: outcomes(store, number) for number, other in store.setups().items()}
        unused = [other for other in found if found[other] and other != setup]
        if unused and not found.get(setup):
            difference = " and ".join(unused[-1].differences(setup))
            warn(f"the results in {self.name} do not apply here, since they were timed with {difference}")
        return found.get(setup, {})

    def open_to_write(self) -> Store:
        """If the file may not be written, a private copy takes its place."""
        if not self._writable and not self._private:
            original, self._private = self._path, tempfile.TemporaryDirectory(prefix="mlgo-")
            self._path = Path(self._private.name, "tuning.db")
            if original.exists():
                self.load(original)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return Store(self._path, write=True)

    def load(self, path: StrPath) -> None:
        with _opened(path) as theirs, self.open_to_write() as ours:
            if theirs.database.path.resolve() != self._path.resolve():
                ours.merge(theirs)

    def save(self, path: StrPath) -> None:
        require_writable(path)
        if Path(path).exists():
            with _opened(path):
                pass  # only another tuning file is replaced
        if Path(path).resolve() != self._path.resolve() or not self.exists():
            with _opened(self._path) if self.exists() else self.open_to_write() as ours:
                ours.database.copy_to(path)

    def close(self) -> None:
        if self._private:
            self._private.cleanup()


def _opened(path: StrPath) -> Store:
    if Path(path).is_file():
        with open(path, "rb") as file:
            head = file.read(256)
        if head.startswith(b"lws") or (b"_MP" in head and b";" in head and not head.startswith(b"SQLite")):
            raise FormatError(
                f"{path} is an acl_tuner.csv, which holds work-group sizes for ACL's kernels and not for "
                "mlgo's. It was left as it is: name another tuning file."
            )
    return Store(path)
