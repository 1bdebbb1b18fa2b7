"""Loads the trees of a .mlgo file or a model."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

from mlgo.files import StrPath, read_file
from mlgo.gemm.config import Candidate, Strategy
from mlgo.gemm.problem import Problem, features
from mlgo.trees.dotmlgo import MAX_BYTES, parse
from mlgo.trees.entry import Entry, Facts, read_card
from mlgo.trees.forest import Forest, Forests
from mlgo.trees.model import is_model, read_model
from mlgo.trees.tree import answer

_candidate = lru_cache(maxsize=1024)(Candidate)


# § A .mlgo file or a model, as a function from problems to candidates for each ip and data type.


@dataclass(frozen=True, slots=True)
class Chooser:
    ip: str
    dtype: str
    trees: Forest | Entry
    facts: Facts | None  # None for a file with no card, or a stale one
    trained_on: Collection[Problem] | None  # a .mlgo file does not list them

    @classmethod
    def of(cls, entry: Entry) -> "Chooser":
        """It asks the trees that `export` writes, where there are any."""
        return cls(entry.ip, entry.dtype, entry.forest or entry, entry, set(entry.problems))

    def choose(self, problem: Problem) -> Candidate | None:
        """None where a tree is missing, or deeper than ACL would look."""
        answer = self.trees.choose(problem)
        return None if answer is None else _candidate(answer)


def read_choosers(path: StrPath) -> list[Chooser]:
    if is_model(path):
        return list(map(Chooser.of, read_model(path)))
    content = read_file(path, limit=MAX_BYTES)
    forests, card = parse(content, str(path)), read_card(path)
    current = card if card and card.describes(content) else None
    return [
        Chooser(ip, dtype, forest, current.facts(ip, dtype) if current else None, None)
        for (ip, dtype), forest in forests.items()
    ]


# § The public view of a .mlgo file.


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
