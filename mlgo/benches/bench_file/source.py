"""A bench file as text: the files that it needs, and its version. Nothing here runs it."""

import ast
import dis
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

from mlgo.errors import FormatError
from mlgo.files import read_file

_MOST_BYTES = 16 << 20
# A file that `measure` names may as well be its log or a program that it builds, so only these are code.
_KERNEL_SUFFIXES = {".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".cl", ".cu", ".cuh", ".hip", ".ptx", ".s"}
_KERNEL_SUFFIXES |= {".comp", ".glsl", ".metal", ".wgsl", ".f90", ".go", ".jl", ".rs", ".zig"}

_ROOTS = frozenset({"measure"})
_ASKED_FOR = "candidates", "measure", "valid", "device"
_LOOK_UPS = {"globals", "eval", "exec"}  # code that has these may use any name
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


@dataclass(frozen=True, slots=True)
class _ModuleStatement:
    """A statement at the top level of a module."""

    node: ast.stmt
    reads: set[str]
    changes: set[str]  # empty if it is there for another effect, such as to set a library's option


def version(path: Path) -> str:
    """A digest of `measure` and of all that it uses: in the file, and in the code beside it."""
    parts = _code(path, _ROOTS, path.parent, set())
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:8]


def needed_files(path: Path) -> set[Path]:
    """The file, and those in its folder that it imports or names, and so on through them."""
    found, waiting = {path}, [path]
    while waiting:
        file = waiting.pop()
        if file.suffix == ".py" or file == path:
            tree = parse(file)
            others = {module for module, _ in _imported_modules(tree, file, path.parent)}
            others.update(_named_files(_strings(tree), file, path.parent))
        else:
            others = set(_included_files(file, path.parent))
        waiting += others - found
        found |= others
    return found


def parse(path: Path) -> ast.Module:
    try:
        content = read_file(path, limit=_MOST_BYTES)
        compile(content, path, "exec", dont_inherit=True)  # which finds more mistakes than parsing does
        return ast.parse(content, path)
    except SyntaxError as error:
        place = f"{path.name}, line {error.lineno}" if error.lineno else path.name
        raise FormatError(f"{place}: {type(error).__name__}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise FormatError(f"{path.name} cannot be read as Python: {error or 'it nests too deep'}") from None


def _imported_modules(
    tree: ast.AST, file: Path, folder: Path
) -> Iterator[tuple[Path, frozenset[str] | None]]:
    """The modules in `folder` that `tree` imports, each with the names taken from it; None for all."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from ((module, None) for module in _modules(folder, alias.name))
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[min(node.level, len(file.parents)) - 1] if node.level else folder
            if not start.is_relative_to(folder):
                continue
            for alias in node.names:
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


def _code(path: Path, names: frozenset[str] | None, folder: Path, seen: set[object]) -> Iterator[bytes]:
    """What `names` of a module come to, or all of it, less comments and docstrings."""
    if (path, names) in seen:
        return
    seen.add((path, names))
    for node in _used(parse(path), names, is_bench=names == _ROOTS):
        yield ast.unparse(node).encode(errors="backslashreplace")
        for module, imported in _imported_modules(node, path, folder):
            yield from _code(module, imported, folder, seen)
        for file in _named_files(_strings(node), path, folder):
            yield from _kernel_code(file, folder, seen)


def _kernel_code(path: Path, folder: Path, seen: set[object]) -> Iterator[bytes]:
    if path.suffix.lower() in _KERNEL_SUFFIXES and path not in seen:
        seen.add(path)
        yield read_file(path, limit=_MOST_BYTES)
        for header in _included_files(path, folder):
            yield from _kernel_code(header, folder, seen)


def _used(tree: ast.Module, names: frozenset[str] | None, is_bench: bool) -> list[ast.stmt]:
    """The statements that `names` depend on. `candidates` is left out, so that it can grow."""
    statements = list(_statements(tree, is_bench))
    every_name = {name for statement in statements for name in statement.changes}
    changed_by: dict[str, list[_ModuleStatement]] = {}
    for statement in statements:
        for name in statement.changes:
            changed_by.setdefault(name, []).append(statement)
    waiting = [*(every_name if names is None else names)]
    waiting += (name for statement in statements if not statement.changes for name in statement.reads)
    used: set[str] = set()
    while waiting:
        if (name := waiting.pop()) not in used and name != "candidates":
            used.add(name)
            if name in _LOOK_UPS:
                waiting += every_name
            waiting += (read for statement in changed_by.get(name, ()) for read in statement.reads)
    return [statement.node for statement in statements if statement.changes & used or not statement.changes]


def _statements(tree: ast.Module, is_bench: bool) -> Iterator[_ModuleStatement]:
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
            del node.body[0]
            node.body = node.body or [ast.Pass(lineno=1, col_offset=0)]
    nodes = [part for node in tree.body if not _is_idle(node) for part in _one_name_each(node)]
    names = [_global_names(node) for node in nodes]
    own = {
        name
        for node, (_, bound) in zip(nodes, names, strict=True)
        if not isinstance(node, ast.Import | ast.ImportFrom)
        for name in bound
    }
    readers = Counter([*_ASKED_FOR, *(name for reads, _ in names for name in reads)])
    for node, (reads, bound) in zip(nodes, names, strict=True):
        changes = bound | (set(_altered(node)) & own)
        # A decorator of the file's own may enter a kernel in a table, whose name this does not show.
        decorators = {_root(decorator) for decorator in getattr(node, "decorator_list", ())}
        # A call whose result no other statement reads is there for its effect, such as a build.
        # In a module beside the bench file, its reader may be elsewhere.
        calls = not isinstance(node, _DEFINITIONS) and any(isinstance(x, ast.Call) for x in ast.walk(node))
        unread = is_bench and all(readers[name] == (name in reads) for name in changes)
        yield _ModuleStatement(node, reads, set() if decorators & own or (calls and unread) else changes)


def _is_idle(node: ast.stmt) -> bool:
    """Whether a statement can have no effect on a timing."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant) or _root(node.value) == "print"
    is_main = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
    return is_main or isinstance(node, ast.Assert)


def _one_name_each(node: ast.stmt) -> Iterator[ast.stmt]:
    if isinstance(node, ast.Import):
        yield from (ast.copy_location(ast.Import([alias]), node) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (ast.copy_location(ast.ImportFrom(node.module, [a], node.level), node) for a in node.names)
    else:
        yield node


def _global_names(node: ast.stmt) -> tuple[set[str], set[str]]:
    """The global names that a statement reads, and those that it binds. Only the compiler can tell."""
    top = compile(ast.Module([node], []), "", "exec", dont_inherit=True)
    reads, bound, waiting = set(), set(), [top]
    while waiting:
        code = waiting.pop()
        waiting += (constant for constant in code.co_consts if isinstance(constant, CodeType))
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
                reads.add(step.argval)
            elif step.opname == "STORE_GLOBAL" or (step.opname == "STORE_NAME" and code is top):
                bound.add(step.argval)
    return reads, bound


def _altered(node: ast.AST) -> Iterator[str]:
    """The names that a statement changes in place, as in `table[key] = value` and `sizes.append(8)`."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        if isinstance(node.value.func, ast.Attribute):
            yield _root(node.value)
    elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        yield _root(node)
    elif not isinstance(node, _DEFINITIONS):
        for child in ast.iter_child_nodes(node):
            yield from _altered(child)


def _root(node: ast.expr) -> str:
    """The `a` of `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""
