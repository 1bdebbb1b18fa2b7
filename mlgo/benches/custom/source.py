"""A bench file as text, and the files that it needs. Nothing here runs it."""

import ast
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from mlgo.errors import FormatError
from mlgo.files import read_file

MOST_BYTES = 16 << 20
# A file that `measure` names may as well be its log or a program that it builds, so only these are code.
KERNEL_SUFFIXES = {".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".cl", ".cu", ".cuh", ".hip", ".ptx", ".s"}
KERNEL_SUFFIXES |= {".comp", ".glsl", ".metal", ".wgsl", ".f90", ".go", ".jl", ".rs", ".zig"}


def needed_files(path: Path) -> set[Path]:
    """The file, and those in its folder that it imports or names, and so on through them."""
    found, waiting = {path}, [path]
    while waiting:
        file = waiting.pop()
        if file.suffix == ".py" or file == path:
            tree = parse(file)
            others = {module for module, _ in imported_modules(tree, file, path.parent)}
            others.update(named_files(strings(tree), file, path.parent))
        else:
            others = set(included_files(file, path.parent))
        waiting += others - found
        found |= others
    return found


def parse(path: Path) -> ast.Module:
    try:
        content = read_file(path, limit=MOST_BYTES)
        compile(content, path, "exec", dont_inherit=True)  # which finds more mistakes than parsing does
        return ast.parse(content, path)
    except SyntaxError as error:
        place = f"{path.name}, line {error.lineno}" if error.lineno else path.name
        raise FormatError(f"{place}: {type(error).__name__}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise FormatError(f"{path.name} cannot be read as Python: {error or 'it nests too deep'}") from None


def imported_modules(tree: ast.AST, file: Path, folder: Path) -> Iterator[tuple[Path, frozenset[str] | None]]:
    """The modules in `folder` that it imports, each with the names taken from it; None for all."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from ((module, None) for module in _modules(folder, alias.name))
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[min(node.level, len(file.parents)) - 1] if node.level else folder
            for alias in node.names if start.is_relative_to(folder) else ():
                names = None if alias.name == "*" else frozenset({alias.name})
                parents = _modules(start, node.module or "")
                yield from ((module, names) for module in parents)
                inner = _modules(start, f"{node.module or ''}.{alias.name}")
                yield from ((module, None) for module in inner if module not in parents)


def _modules(folder: Path, dotted_name: str) -> list[Path]:
    """The files that an import of that name would run from `folder`."""
    parts = dotted_name.strip(".").split(".")
    stems = (folder.joinpath(*parts[:end]) for end in range(1, len(parts) + 1))
    return [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")) if file.is_file()]


def strings(tree: ast.AST) -> list[str]:
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [constant for constant in constants if isinstance(constant, str)]


def included_files(file: Path, folder: Path) -> Iterator[Path]:
    if file.suffix.lower() in KERNEL_SUFFIXES:
        headers = re.findall(rb'#\s*include\s*"([^"\n]+)"', read_file(file, limit=MOST_BYTES))
        yield from named_files(map(os.fsdecode, headers), file, folder)


def named_files(texts: Iterable[str], file: Path, folder: Path) -> Iterator[Path]:
    """The files in `folder` that these words of `file` name, as seen from it."""
    for word in (word for text in texts for word in dict.fromkeys((text, *text.split()))):
        path = os.path.normpath(file.parent / word)
        if os.path.isfile(path) and Path(path).is_relative_to(folder):
            yield Path(path)
