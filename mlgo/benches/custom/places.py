"""Names the line of a bench file that an error is about."""

import ast
import traceback
from pathlib import Path

from mlgo.benches.custom.source import parse
from mlgo.wording import printable

_MOST_CHARACTERS = 2000  # of an error; a compiler's may hold a whole program


class Places:
    def __init__(self, path: Path) -> None:
        self._path, self._tree = path, parse(path)

    def explained(self, error: BaseException, function: str) -> str:
        """The user's own error, after the last line of the bench file that led to it."""
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self._path)]
        place = f"{self._path.name}, line {lines[-1]}" if lines else self.of(function)
        beside = [frame for frame in frames if Path(frame.filename).parent == self._path.parent]
        if beside and beside[-1].filename != str(self._path):
            place += f", then {Path(beside[-1].filename).name}, line {beside[-1].lineno}"
        message = "".join(traceback.format_exception_only(error)).strip()
        return printable(f"{place}: {message[:_MOST_CHARACTERS]}")

    def of(self, name: str) -> str:
        """Where a name is bound, as in `kernels.py, line 3`."""
        node = self._binding(name)
        return f"{self._path.name}, line {node.lineno}" if node else self._path.name

    def of_candidate(self, number: int, count: int) -> str:
        """The candidate's own line, if the list is written out."""
        items = getattr(getattr(self._binding("candidates"), "value", None), "elts", ())
        if len(items) == count:
            return f"{self._path.name}, line {items[number].lineno}"
        return self.of("candidates")

    def _binding(self, name: str) -> ast.stmt | None:
        """The last statement that defines, imports or assigns `name`."""
        for statement in reversed(self._tree.body):
            for node in [statement] if isinstance(statement, ast.FunctionDef) else ast.walk(statement):
                stored = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id
                if name in (stored, getattr(node, "asname", None) or getattr(node, "name", None)):
                    return statement
        return None
