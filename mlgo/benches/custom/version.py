"""The version of a bench file: a digest of all the code that its times depend on. Nothing here runs it."""

import ast
import dis
import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

from mlgo.benches.custom.source import (
    KERNEL_SUFFIXES,
    MOST_BYTES,
    imported_modules,
    included_files,
    named_files,
    parse,
    strings,
)
from mlgo.files import read_file

_ROOTS = frozenset({"measure"})
_ASKED_FOR = "candidates", "measure", "valid", "device"
_LOOK_UPS = {"globals", "eval", "exec"}  # code that has these may use any name
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


@dataclass(frozen=True, slots=True)
class _ModuleStatement:
    """One at the top level of a module."""

    node: ast.stmt
    reads: set[str]
    changes: set[str]  # empty if it is there for another effect, such as to set a library's option


def version(path: Path) -> str:
    """A digest of `measure` and of all that it uses: in the file, and in the code beside it."""
    parts = _code(path, _ROOTS, path.parent, set())
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:8]


def _code(path: Path, names: frozenset[str] | None, folder: Path, seen: set[object]) -> Iterator[bytes]:
    """What `names` of a module come to, or all of it, less comments and docstrings."""
    if (path, names) in seen:
        return
    seen.add((path, names))
    for node in _used(parse(path), names, is_bench=names == _ROOTS):
        yield ast.unparse(node).encode(errors="backslashreplace")
        for module, imported in imported_modules(node, path, folder):
            yield from _code(module, imported, folder, seen)
        for file in named_files(strings(node), path, folder):
            yield from _kernel_code(file, folder, seen)


def _kernel_code(path: Path, folder: Path, seen: set[object]) -> Iterator[bytes]:
    if path.suffix.lower() in KERNEL_SUFFIXES and path not in seen:
        seen.add(path)
        yield read_file(path, limit=MOST_BYTES)
        for header in included_files(path, folder):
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
            waiting += every_name if name in _LOOK_UPS else ()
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
    """Whether it can have no effect on a timing."""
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
    """Those that it reads, and those that it binds. Only the compiler knows which names are local."""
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
    """The names that it changes in place, as in `table[key] = value` and `sizes.append(8)`."""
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
