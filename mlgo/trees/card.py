"""The card: a JSON file beside a .mlgo file, with all that DotMLGO cannot say about its trees."""

import hashlib
import os
from dataclasses import dataclass, field
from typing import Self

from mlgo.document import ADDED, format_document, read_document
from mlgo.errors import FormatError
from mlgo.files import StrPath
from mlgo.gemm.config import from_label
from mlgo.gemm.keys import Shape
from mlgo.gemm.problem import problem_of
from mlgo.trees.entry import Facts, Origin, Ranking, fields_of
from mlgo.trees.preorder import Preorder, flatten_rankings, unflatten_rankings
from mlgo.trees.tree import leaves


@dataclass(frozen=True)
class Card:
    sha256: str  # of the .mlgo file
    entries: tuple[Facts, ...]

    def describes(self, content: bytes) -> bool:
        """Whether the .mlgo file, whose bytes these are, is still as it was when the card was written."""
        return self.sha256 == digest(content)

    def facts(self, ip: str, dtype: str) -> Facts | None:
        return next((facts for facts in self.entries if (facts.ip, facts.dtype) == (ip, dtype)), None)


@dataclass(frozen=True)
class _StoredShortlists:
    tree: Preorder
    next_best: tuple[Ranking, ...]


@dataclass(frozen=True, kw_only=True)
class StoredFacts(Origin):
    """An entry of a card, and the part of a model's entry that is the same."""

    problems: tuple[Shape, ...] = field(default=(), metadata=ADDED)
    shortlists: _StoredShortlists | None = field(default=None, metadata=ADDED)

    @classmethod
    def of(cls, facts: Facts) -> Self:
        return cls(
            **fields_of(Origin, facts),
            problems=tuple(problem.shape for problem in facts.problems),
            shortlists=_StoredShortlists(*flatten_rankings(facts.shortlists)) if facts.shortlists else None,
        )

    def restored(self) -> Facts:
        """Raises ValueError if it is damaged."""
        stored = self.shortlists
        shortlists = unflatten_rankings(stored.tree, stored.next_best, self.keys) if stored else None
        labels = {label for leaf in leaves(shortlists) for label in leaf.value} if shortlists else set()
        if opaque := [label for label in labels if not from_label(label)]:
            raise ValueError(f"a shortlist holds only configs, and not {min(opaque)!r:.60}")
        return Facts(
            **fields_of(Origin, self),
            problems=tuple(problem_of(self.keys, shape, self.dtype) for shape in self.problems),
            shortlists=shortlists,
        )


@dataclass(frozen=True)
class _StoredCard:
    sha256: str
    entries: tuple[StoredFacts, ...]


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def card_path(heuristics: StrPath) -> str:
    return f"{os.fspath(heuristics)}.json"


def read_card(heuristics: StrPath) -> Card | None:
    """The card beside the .mlgo file `heuristics`, or None if it has none."""
    if not os.path.exists(path := card_path(heuristics)):
        return None
    stored = read_document(path, "card", _StoredCard)
    try:
        return Card(stored.sha256, tuple(entry.restored() for entry in stored.entries))
    except ValueError as error:
        raise FormatError(f"{path} is damaged: {error}") from None


def format_card(card: Card) -> str:
    return format_document("card", _StoredCard(card.sha256, tuple(map(StoredFacts.of, card.entries))))
