"""The one loader of trees, from a .mlgo file and its card or from a model. Also `Heuristics`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

from mlgo.errors import FormatError, MlgoError
from mlgo.files import Kind, StrPath, kind_of, read_file
from mlgo.gemm.config import Candidate, Strategy
from mlgo.gemm.features import features
from mlgo.gemm.keys import GEMM, Keys
from mlgo.gemm.problem import Problem
from mlgo.trees.card import Card, card_path, read_card
from mlgo.trees.dotmlgo import MAX_BYTES, parse, read_forests
from mlgo.trees.entry import Entry, Facts
from mlgo.trees.forest import Forest, Forests
from mlgo.trees.tree import answer

_START = 64  # bytes, that tell a model from DotMLGO

_candidate = lru_cache(maxsize=1024)(Candidate)


@dataclass(frozen=True, slots=True)
class Chooser:
    """The trees of one ip and data type, as a function from problems to candidates."""

    ip: str
    dtype: str
    trees: Forest | Entry  # an entry only where DotMLGO cannot hold its choices
    facts: Facts | None  # None for a file with no usable card

    @classmethod
    def of(cls, entry: Entry) -> "Chooser":
        """The chooser that asks the trees that `export` writes, where there are any."""
        return cls(entry.ip, entry.dtype, entry.forest or entry, entry)

    @property
    def trained_on(self) -> Collection[Problem] | None:
        """None where no card lists them."""
        return self.facts.measured if self.facts and self.facts.problems else None

    @property
    def forest(self) -> Forest | None:
        return self.trees if isinstance(self.trees, Forest) else None

    def choose(self, problem: Problem) -> Candidate | None:
        """The chosen candidate; None where a tree is missing, or deeper than ACL would look."""
        label = self.trees.choose(problem)
        return None if label is None else _candidate(label)


@dataclass(frozen=True, slots=True)
class TreeFile:
    path: StrPath
    choosers: Sequence[Chooser]
    is_model: bool = False
    warnings: Sequence[str] = ()  # why its card was set aside

    @property
    def keys(self) -> Keys:
        """Those of its trees. It is an error if they are for several Triton kernels."""
        if len(kernels := {chooser.facts.kernel for chooser in self.choosers if chooser.facts}) > 1:
            raise MlgoError(
                f"{self.path} has {len(kernels)} kernels: use `mlgo train --setup NAME --model FILE`"
            )
        return next((chooser.facts.keys for chooser in self.choosers if chooser.facts), GEMM)

    @property
    def ips(self) -> list[str]:
        return sorted({chooser.ip for chooser in self.choosers})


def load_trees(path: StrPath) -> TreeFile:
    """Read a .mlgo file or a model. A card that is damaged or stale is set aside, since ACL reads none."""
    try:
        content = read_file(path, limit=MAX_BYTES)
    except FileNotFoundError:
        raise MlgoError(f"{path} is missing: check the path, or make the file with `mlgo tune`") from None
    except OSError as error:
        raise MlgoError(f"cannot read {path}: {error.strerror}") from None
    if kind_of(content[:_START]) is Kind.CODE:
        raise MlgoError(
            f"{path} is exported code, which mlgo does not read: give the model that it came from"
        )
    if b"{" in content[:_START].partition(b"<")[0]:
        from mlgo.trees.model import read_model  # which a .mlgo file need not wait for

        return TreeFile(path, list(map(Chooser.of, read_model(path))), is_model=True)
    try:
        forests = parse(content, str(path))
    except FormatError as error:
        raise FormatError(f"{error}. The file is damaged: export it again.") from None
    card, warnings = _current_card(path, content)
    choosers = [
        Chooser(ip, dtype, forest, card.facts(ip, dtype) if card else None)
        for (ip, dtype), forest in forests.items()
    ]
    return TreeFile(path, choosers, warnings=warnings)


def _current_card(path: StrPath, content: bytes) -> tuple[Card | None, list[str]]:
    try:
        card = read_card(path)
    except (MlgoError, OSError) as error:
        return None, [f"the card is set aside, so the trees answer for every shape: {error}"]
    if card and not card.describes(content):
        stale = f"{card_path(path)} is stale, since {path} has changed: the trees now answer for every shape"
        return None, [stale]
    return card, []


class Heuristics:
    """The trees of a .mlgo file, answering exactly as ACL's do. Make one with `load`."""

    def __init__(self, forests: Forests) -> None:
        self._forests = forests

    @classmethod
    def load(cls, path: StrPath) -> "Heuristics":
        """Read a file. Raises `FormatError`, with the line and column, wherever ACL would reject it."""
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
