"""The files that a predictor keeps: its searches in a store, and its misses in a shape CSV."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mlgo.errors import FormatError, MlgoError, warn, warn_on_error
from mlgo.files import Kind, StrPath, kind_of_file, require_outputs, require_writable
from mlgo.gemm.config import Config, from_label
from mlgo.gemm.problem import Problem
from mlgo.host import user_cache
from mlgo.opencl.families import parse_launch
from mlgo.runtime import forks
from mlgo.store.records import SearchResult, Usage
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from mlgo.tables.shapes import format_shapes, read_shapes


class Contents(NamedTuple):
    """What a tuning file holds for one setup."""

    searches: dict[Problem, SearchResult]
    old_winners: dict[Problem, Config]  # on the same device and driver, with another version of the kernels


class TuningFile:
    """The store of a predictor's searches. It is open only while in use, so processes can share it.

    One that cannot be read is left as it is. If it cannot or may not be written, a private copy is.
    """

    def __init__(self, path: StrPath | None, *, writable: bool, strict: bool) -> None:
        """With no `path`, the file is the one in the user's cache."""
        self._is_default, self._writable, self._strict, self._usable = path is None, writable, strict, True
        if path is None:
            path = os.path.join(user_cache(), "mlgo", "tuning.db")
        self.name, self._path = str(path), Path(path).absolute()
        self._remove_copy: Callable[[], object] = lambda: None
        self._is_copy = self._warned = False
        forks.on_fork(self._forked)
        if self._is_default:
            return
        _refuse_acl_tuner_file(path)
        if writable:
            self._try_to_write(partial(require_writable, path))
        elif not self.exists():
            warn(f"the tuning file {path} is missing, and tuning is off, so nothing is `measured`")

    def exists(self) -> bool:
        return self._usable and os.path.exists(self._path)

    def read(self, setup: Setup) -> Contents:
        if self.exists():
            with warn_on_error(f"going on without {self.name}, which was left as it is", strict=self._strict):
                return self._read(setup)
            self._usable = self._writable = False
        return Contents({}, {})

    def open_to_write(self) -> Store:
        if self._writable:
            self._try_to_write(self._create)
        if not self._writable:
            self._make_copy()
        return Store(self._path, write=True)

    def load(self, path: StrPath) -> None:
        """Merge another file in. Where both have searched a problem, the better search stands."""
        _refuse_acl_tuner_file(path)
        with Store(path) as theirs, self.open_to_write() as ours:
            if theirs.path.resolve() == self._path.resolve():
                return
            offered = {setup: theirs.searches(number) for number, setup in theirs.setups().items()}
            ours.merge(theirs)
            for number, setup in ours.setups().items():
                kept = ours.searches(number)
                for problem, search in offered.get(setup, {}).items():
                    if search.outranks(kept[problem]):
                        ours.add_search(number, problem, search)

    def save(self, path: StrPath) -> None:
        require_outputs((path, Kind.STORE))
        if Path(path).exists():
            self._refuse_collected_store(path)
        if Path(path).resolve() != self._path.resolve() or not self.exists():
            with Store(self._path) if self.exists() else self.open_to_write() as ours:
                ours.copy_to(path)

    def close(self) -> None:
        self._remove_copy()

    def _refuse_collected_store(self, path: StrPath) -> None:
        """A tuning file is a store too. One may replace another, but not timings that no search made."""
        with Store(path) as theirs:  # which also refuses another program's database
            for number, setup in theirs.setups().items():
                collected = theirs.table(number).times.keys() - theirs.searches(number).keys()
                if collected - self._timed_problems(setup):
                    raise MlgoError(
                        f"cannot write {path}: it holds collected timings, which a tuning file would "
                        "overwrite. Choose another name, or move that file"
                    )

    def _timed_problems(self, setup: Setup) -> set[Problem]:
        if not self.exists():
            return set()
        with Store(self._path) as ours:
            number = ours.find(setup)
            return set() if number is None else set(ours.table(number).times)

    def _read(self, setup: Setup) -> Contents:
        with Store(self._path) as store:
            found = {other: store.searches(number) for number, other in store.setups().items()}
        ours, old_winners = found.get(setup, {}), dict[Problem, Config]()
        for search in ours.values():
            if from_label(search.candidate) is None or not _parses(search.launch):
                raise FormatError(f"{self.name} has a damaged record of a search: {search!r:.200}")
        for other, theirs in found.items():  # the latest comes last
            if other != setup and replace(other, kernels=setup.kernels) == setup:
                old_winners |= {p: config for p, x in theirs.items() if (config := from_label(x.candidate))}
        # The file in the user's cache holds every device's results, so a stranger there is no news.
        unused = [other for other in found if found[other]]
        if unused and not ours and not (self._is_default or self._warned):
            self._warned = True
            difference = " and ".join(unused[-1].differences(setup))
            fate = "serve only as first guesses" if old_winners else "do not apply here"
            warn(f"the results in {self.name} {fate}, since they were timed with {difference}")
        return Contents(ours, old_winners)

    def _create(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with Store(self._path, write=True):
            pass

    def _try_to_write(self, attempt: Callable[[], None]) -> None:
        with warn_on_error("what is tuned now lasts only as long as this predictor", strict=self._strict):
            attempt()
            return
        self._writable = False

    def _make_copy(self) -> None:
        folder = tempfile.mkdtemp(prefix="mlgo-")
        self._remove_copy = forks.finalize(self, partial(shutil.rmtree, folder, ignore_errors=True))
        copy = Path(folder, "tuning.db")
        if self.exists():
            with Store(self._path) as original:
                original.copy_to(copy)
        self._path, self._is_copy, self._writable, self._usable = copy, True, True, True

    def _forked(self) -> None:
        self._writable = self._writable and not self._is_copy  # a copy is the parent's alone


def _parses(launch: str | None) -> bool:
    try:
        return not launch or bool(parse_launch(launch))
    except ValueError:
        return False


def _refuse_acl_tuner_file(path: StrPath) -> None:
    readable = os.path.isfile(path) and os.access(path, os.R_OK)
    if readable and kind_of_file(os.fspath(path)) == Kind.WORK_GROUPS:
        raise FormatError(
            f"{path} is an acl_tuner.csv, which holds work-group sizes for ACL's kernels and not for "
            "mlgo's. It was left as it is: name another tuning file."
        )


class MissFile:
    """The shapes that had no good answer. Each is one appended line, so processes can share the file."""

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
