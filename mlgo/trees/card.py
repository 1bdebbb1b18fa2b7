"""The card: a JSON file beside a .mlgo file, with all that DotMLGO cannot say about its trees."""

import hashlib
import os
from dataclasses import dataclass

from mlgo.document import format_document, read_document
from mlgo.files import StrPath
from mlgo.trees.entry import Facts


@dataclass(frozen=True)
class Card:
    sha256: str  # of the .mlgo file
    entries: tuple[Facts, ...]

    def describes(self, content: bytes) -> bool:
        """Whether the .mlgo file, whose bytes these are, is still as it was when the card was written."""
        return self.sha256 == digest(content)

    def facts(self, ip: str, dtype: str) -> Facts | None:
        return next((facts for facts in self.entries if (facts.ip, facts.dtype) == (ip, dtype)), None)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def card_path(heuristics: StrPath) -> str:
    return f"{os.fspath(heuristics)}.json"


def read_card(heuristics: StrPath) -> Card | None:
    """The card beside the .mlgo file `heuristics`, or None if it has none."""
    path = card_path(heuristics)
    return read_document(path, "card", Card) if os.path.exists(path) else None


def format_card(card: Card) -> str:
    return format_document("card", card)
