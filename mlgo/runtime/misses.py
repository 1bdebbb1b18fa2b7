"""The shapes that a predictor had no good answer for, as a shape CSV for `mlgo collect`."""

import fcntl
import os
from pathlib import Path

from mlgo.errors import MlgoError
from mlgo.files import StrPath, require_outputs
from mlgo.gemm.problem import Problem
from mlgo.kinds import Kind
from mlgo.tables.shapes import format_shapes, read_shapes
from mlgo.timings.records import Usage


class MissFile:
    """Each miss is one appended line, so several processes can share the file."""

    def __init__(self, path: StrPath) -> None:
        require_outputs((path, Kind.SHAPES))
        self._path, self._header = Path(path).absolute(), format_shapes({})
        self._known: set[Problem] = set()
        if self._path.exists() and (content := self._path.read_bytes()):
            self._require_header(content)
            self._known.update(read_shapes(path))

    def add(self, problem: Problem) -> None:
        if problem in self._known:
            return
        self._known.add(problem)
        try:
            self._append(format_shapes({problem: Usage()}))
        except OSError as error:
            raise MlgoError(f"cannot write {self._path}: {error.strerror}") from None

    def _append(self, lines: str) -> None:
        with self._path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if size := file.seek(0, os.SEEK_END):
                file.seek(0)
                self._require_header(file.readline())  # other data may have taken the name meanwhile
                file.seek(size - 1)
                lines = ("" if file.read(1) == b"\n" else "\n") + lines.removeprefix(self._header)
            file.write(lines.encode())

    def _require_header(self, start: bytes) -> None:
        if start.splitlines()[0] != (header := self._header.strip()).encode():
            raise MlgoError(f"{self._path} is not a miss file, whose first line is {header}")
