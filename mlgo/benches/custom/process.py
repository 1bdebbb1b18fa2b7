"""A bench file is not trusted, so it runs in a child process."""

import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlgo.benches.custom.version import version
from mlgo.benches.process import Child, ProcessLostError
from mlgo.errors import MlgoError
from mlgo.timings.records import Failure
from mlgo.wording import printable

_STARTING_S = 1.0  # for Python, before the file's own time begins
_FINISHING_S = 0.5


@dataclass(frozen=True, slots=True)
class Declarations:
    """What a bench file declares."""

    labels: Sequence[str]
    device: str | None
    has_valid: bool


@dataclass(frozen=True, slots=True)
class Raised:
    """An error of `measure`."""

    detail: str
    is_slip: bool  # of a kind that Python raises and a device does not, such as a NameError


class BenchProcess:
    """One import of a bench file. A call that fails ends the process."""

    def __init__(self, path: Path, limit_s: float) -> None:
        """`path` is absolute, since the file may change its folder."""
        self.version, self.alive, self._path = version(path), True, path
        self._stack = tempfile.NamedTemporaryFile(prefix="mlgo-")  # noqa: SIM115
        self._child = Child("mlgo.benches.custom.child", "your code", {})
        try:
            self.declared: Declarations = self.call(
                "open", path, self._stack.name, limit_s, timeout=limit_s + _STARTING_S
            )
        except ProcessLostError as lost:
            advice = ". If it needs longer, give a larger --budget" if lost.failure.hung else ""
            raise MlgoError(f"{lost}, while it was imported{advice}") from None

    def call(self, method: str, *arguments: object, timeout: float) -> Any:
        try:
            return self._child.call(method, *arguments, timeout=timeout)
        except BaseException as error:
            place = self._last_place()
            self._end()  # its reply, if one came now, would be taken for the next call's
            if isinstance(error, ProcessLostError):
                failure: Failure = error.failure
                raise ProcessLostError(failure.fault, printable(f"{place}: {failure.detail}")) from None
            raise

    def close(self) -> None:
        if self.alive:
            with suppress(ProcessLostError, MlgoError):
                self.call("finish", timeout=_FINISHING_S)
            self._end()

    def _end(self) -> None:
        if self.alive:
            self.alive = False
            self._child.close()
            self._stack.close()

    def _last_place(self) -> str:
        """The file, with its line if `faulthandler` wrote one."""
        stack = self._stack.read().decode(errors="replace")
        line = re.search(rf'File "{re.escape(str(self._path))}", line (\d+)', stack)
        return f"{self._path.name}, line {line[1]}" if line else self._path.name
