"""A .mlgo file or a model, as a function from problems to candidates for each ip and data type."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

from mlgo.files import StrPath, read_file
from mlgo.gemm.candidate import Candidate
from mlgo.gemm.problem import Problem
from mlgo.heuristics.card import Facts, read_card
from mlgo.heuristics.dotmlgo.reader import MAX_BYTES, parse
from mlgo.heuristics.entry import Entry
from mlgo.heuristics.forest import Forest
from mlgo.heuristics.model import is_model, read_model

_candidate = lru_cache(maxsize=1024)(Candidate)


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
