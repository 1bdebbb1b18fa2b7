"""The public view of a .mlgo file."""

from mlgo.files import StrPath, read_file
from mlgo.gemm.config import Strategy
from mlgo.gemm.features import features
from mlgo.gemm.problem import Problem
from mlgo.heuristics.dotmlgo.reader import MAX_BYTES, parse
from mlgo.heuristics.forest import Forest, Forests
from mlgo.heuristics.tree import answer


def read_forests(path: StrPath) -> Forests:
    return parse(read_file(path, limit=MAX_BYTES), str(path))


class Heuristics:
    """The trees of a .mlgo file, answering exactly as ACL's do. Make one with `load`."""

    def __init__(self, forests: Forests) -> None:
        self._forests = forests

    @classmethod
    def load(cls, path: StrPath) -> "Heuristics":
        """Raises `FormatError`, with the line and column, wherever ACL would reject the file."""
        return cls(read_forests(path))

    def strategy(self, ip: str, problem: Problem) -> Strategy | None:
        """The strategy tree's answer, or None if there is no such tree."""
        tree = self._forest(ip, problem).strategy
        return None if tree is None else answer(tree, features(problem))

    def leaf(self, ip: str, problem: Problem, strategy: str) -> tuple[int, ...] | None:
        """The answer of `strategy`'s config tree, unvalidated, or None if there is no such tree."""
        tree = self._forest(ip, problem).configs.get(Strategy(strategy))
        return None if tree is None else answer(tree, features(problem))

    def _forest(self, ip: str, problem: Problem) -> Forest:
        return self._forests.get((ip, problem.dtype), Forest())
