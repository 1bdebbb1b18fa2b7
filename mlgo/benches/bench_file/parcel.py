"""A bench file on its way to a farm's workers, with the files beside it that it imports or names."""

import ast
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mlgo.benches.bench_file.bench import FileBench, parse
from mlgo.files import read_file
from mlgo.options import BenchOptions

_MOST_BYTES = 64 << 20  # of one file
# A file that `measure` names may as well be its log or a program that it builds, so only these are code.
_KERNEL_SUFFIXES = {".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".cl", ".cu", ".cuh", ".hip", ".ptx", ".s"}
_KERNEL_SUFFIXES |= {".comp", ".glsl", ".metal", ".wgsl", ".f90", ".go", ".jl", ".rs", ".zig"}


class Parcel:
    def __init__(self, path: Path) -> None:
        self._path = path = Path(os.path.abspath(path))
        self._files = {
            file.relative_to(path.parent): (read_file(file, limit=_MOST_BYTES), file.stat().st_mode)
            for file in _needed_files(path)
        }

    def open(self, options: BenchOptions) -> FileBench:
        """Open the file where it is, if this worker has the same code there. Otherwise unpack it."""
        suffixes = {self._path.suffix.lower(), ".py", *_KERNEL_SUFFIXES}
        code = {
            name: content for name, (content, _) in self._files.items() if name.suffix.lower() in suffixes
        }
        with suppress(OSError):
            if all((self._path.parent / name).read_bytes() == content for name, content in code.items()):
                return FileBench(self._path, options)
        folder = tempfile.TemporaryDirectory(prefix="mlgo-")
        for name, (content, mode) in self._files.items():
            copy = Path(folder.name, name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
            copy.chmod(mode)
        return _UnpackedBench(folder, self._path.name, options)


class _UnpackedBench(FileBench):
    def __init__(self, folder: tempfile.TemporaryDirectory[str], name: str, options: BenchOptions) -> None:
        self._folder = folder
        super().__init__(Path(folder.name, name), options)

    def close(self) -> None:
        super().close()
        self._folder.cleanup()


def _needed_files(path: Path) -> set[Path]:
    """The file, and those in its folder that it imports or names, and so on through them."""
    found, waiting = {path}, [path]
    while waiting:
        file = waiting.pop()
        if file.suffix == ".py" or file == path:
            tree = parse(file)
            others = set(_imported_modules(tree, file, path.parent))
            others.update(_named_files(_strings(tree), file, path.parent))
        else:
            others = set(_included_files(file, path.parent))
        waiting += others - found
        found |= others
    return found


def _imported_modules(tree: ast.AST, file: Path, folder: Path) -> Iterator[Path]:
    """The modules in `folder` that `tree` imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _modules(folder, alias.name)
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[min(node.level, len(file.parents)) - 1] if node.level else folder
            if start.is_relative_to(folder):
                for alias in node.names:
                    yield from _modules(start, f"{node.module or ''}.{alias.name}")


def _modules(folder: Path, dotted_name: str) -> list[Path]:
    """The files that an import of that name would run from `folder`."""
    parts = dotted_name.strip(".").split(".")
    stems = (folder.joinpath(*parts[:end]) for end in range(1, len(parts) + 1))
    return [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")) if file.is_file()]


def _strings(tree: ast.AST) -> list[str]:
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [constant for constant in constants if isinstance(constant, str)]


def _included_files(file: Path, folder: Path) -> Iterator[Path]:
    if file.suffix.lower() in _KERNEL_SUFFIXES:
        headers = re.findall(rb'#\s*include\s*"([^"\n]+)"', read_file(file, limit=_MOST_BYTES))
        yield from _named_files(map(os.fsdecode, headers), file, folder)


def _named_files(texts: Iterable[str], file: Path, folder: Path) -> Iterator[Path]:
    """The files in `folder` that these words of `file` name, as seen from it."""
    for word in (word for text in texts for word in dict.fromkeys((text, *text.split()))):
        path = os.path.normpath(file.parent / word)
        if os.path.isfile(path) and Path(path).is_relative_to(folder):
            yield Path(path)
