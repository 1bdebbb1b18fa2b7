"""The card beside a .mlgo file: all that DotMLGO cannot say about its trees."""

import hashlib
import os

from mlgo.document import format_document, read_document
from mlgo.files import StrPath
from mlgo.gemm.ip import ACL_IPS, Reader
from mlgo.gemm.problem import Problem, is_dtype
from mlgo.heuristics.scores import Scores
from mlgo.timings.setup import Setup
from mlgo.value import Value

REACH = 2  # how far beyond the trained range, as a factor, the trees are trusted


class Facts(Value, kw_only=True):
    """Where the trees of one ip and data type came from, and how well they do."""

    ip: str  # empty where the timings named no device
    dtype: str
    reader: Reader
    setup: Setup | None
    ranges: dict[str, tuple[int, int]]  # the least and greatest m, n, k and b in training
    scores: Scores
    left_out: dict[str, int] = {}  # noqa: RUF012 (how many candidates were barred, by reason)
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not is_dtype(self.dtype):
            raise ValueError(f"unknown dtype {self.dtype!r:.40}")
        if set(self.ranges) != set("mnkb"):
            raise ValueError("ranges should have m, n, k and b")

    @property
    def acl_may_read(self) -> bool:
        """Whether the trees were trained for ACL, or stand under an ip that it will look up."""
        return self.reader == "acl" or self.ip in ACL_IPS

    def covers(self, problem: Problem) -> bool:
        """Whether m, n, k and b each lie within a factor of 2 of the trained range."""
        for name, (low, high) in self.ranges.items():
            if not low / REACH <= getattr(problem, name) <= high * REACH:
                return False
        return problem.dtype == self.dtype


class Card(Value):
    sha256: str  # of the .mlgo file
    entries: tuple[Facts, ...]

    def describes(self, content: bytes) -> bool:
        """False if the .mlgo file, whose bytes these are, has changed since the card was written."""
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
