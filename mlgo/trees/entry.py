"""What training makes of one ip and data type: a tree, its guards and pins, and the facts about them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from mlgo.document import ADDED
from mlgo.gemm.expression import ALWAYS, NEVER, all_of, conjuncts, familiarity, holds
from mlgo.gemm.features import features
from mlgo.gemm.ip import ACL_IPS, Reader
from mlgo.gemm.keys import GEMM, Keys
from mlgo.gemm.neighbours import Neighbours
from mlgo.gemm.problem import DTYPES, Problem, is_dtype
from mlgo.store.records import Rules
from mlgo.store.setup import Setup
from mlgo.store.workload import Workload
from mlgo.trees.forest import Forest
from mlgo.trees.formula import Cost, in_order_of_cost, is_shortlist
from mlgo.trees.scores import Scores
from mlgo.trees.tree import Tree, answer, leaves

T = TypeVar("T")

REACH = 2  # how far beyond the trained range, as a factor, the trees are trusted

Ranking: TypeAlias = tuple[str, ...]  # labels, the best first


@dataclass(frozen=True)
class Guard:
    """Where a candidate that has failed may still be chosen. A leaf's ranking skips it everywhere else."""

    condition: str = ALWAYS
    erratic: bool = False  # it also fails where that holds, so only a caller who gives `valid` is offered it

    def within(self, rule: str) -> str:
        """Where a candidate that has this guard and this rule is offered to any caller."""
        return NEVER if self.erratic else all_of((rule, self.condition))


class Option(NamedTuple, Generic[T]):
    """A candidate that is the answer where its condition holds, unless an earlier option's does."""

    candidate: T
    condition: str


def reachable(options: Iterable[Option[T]]) -> list[Option[T]]:
    """The options less those that can never have a turn, since an earlier one asks no more."""
    kept: dict[frozenset[str], Option[T]] = {}
    for option in options:
        parts = frozenset(conjuncts(option.condition))
        if NEVER not in parts and not any(earlier <= parts for earlier in kept):
            kept[parts] = option
    found = list(kept.values())
    while len(found) > 1 and found[-1] == (found[-2].candidate, ALWAYS):
        del found[-2]
    return found


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where the trees of one ip and data type came from, and how well they do."""

    ip: str  # empty where the timings named no device
    dtype: str
    reader: Reader
    setup: Setup | None
    keys: Keys = field(default=GEMM, metadata=ADDED)
    ranges: dict[str, tuple[int, int]]  # the least and greatest of each number among the keys, in training
    scores: Scores
    left_out: dict[str, int] = field(default_factory=dict)  # how many candidates were barred, by reason
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not is_dtype(self.dtype):
            raise ValueError(f"unknown dtype {self.dtype!r:.40}")
        if set(self.ranges) != set(self.keys.numbers):
            raise ValueError(f"ranges should have {', '.join(self.keys.numbers)}")

    @property
    def kernel(self) -> str:
        """The Triton kernel that the trees are for, if any. An ip and data type may have several."""
        return self.setup.kernel if self.setup else ""

    @property
    def title(self) -> str:
        """What tells the entries of one ip apart: the data type, after any kernel."""
        return f"{self.kernel} {self.dtype}".strip()

    @property
    def for_acl(self) -> bool:
        """Whether the trees were trained for ACL or have a Mali's ip, and their timings can serve it."""
        return (self.reader == "acl" or self.ip in ACL_IPS) and (
            not self.setup or "acl" in self.setup.readers
        )


@dataclass(frozen=True, kw_only=True)
class Facts(Origin):
    """What a predictor knows beside the trees of a .mlgo file."""

    problems: tuple[Problem, ...]  # those trained on; a card of release 0.1.0 lists none
    shortlists: Tree[Ranking] | None = None  # the configs worth timing on a new shape

    def covers(self, problem: Problem) -> bool:
        """Whether the shape is near a measured one, and no size is far beyond the trained range."""
        for name, (low, high) in self.ranges.items():
            if not min(low / REACH, low) <= getattr(problem, name) <= max(high * REACH, high):
                return False
        if problem.dtype != self.dtype:
            return False
        if problem.keys is not GEMM:
            return holds(self.familiar, problem.values)
        return not self.problems or self._neighbours.any_near(problem)

    def shortlist(self, problem: Problem) -> Ranking:
        """The configs to time on a shape; none if it was measured."""
        if not self.shortlists or problem in self.measured:
            return ()
        return answer(self.shortlists, features(problem)) or ()

    @cached_property
    def measured(self) -> frozenset[Problem]:
        return frozenset(self.problems)

    @cached_property
    def familiar(self) -> str:
        """The condition that training saw each of a problem's flags and words."""
        return familiarity(self.keys, (problem.shape for problem in self.problems))

    @cached_property
    def _neighbours(self) -> Neighbours:
        return Neighbours(self.problems)


@dataclass(frozen=True, kw_only=True)
class Entry(Facts):
    tree: Tree[Ranking]  # over all candidates
    rules: Rules = ()  # the bench's, which no answer breaks
    guards: dict[str, Guard] = field(default_factory=dict)  # learnt from failures, by label
    candidates: Ranking  # all of them: those that run most widely first, and of those the fastest
    pins: dict[Problem, str]  # the measured problems on which `tree` is overruled
    forest: Forest | None  # the same choices as DotMLGO's trees; None if DotMLGO cannot hold them
    formula: dict[str, Cost] = field(default_factory=dict)  # orders the leaves that hold just these labels
    pins_only: tuple[str, ...] = ()  # the candidates that are safe only on shapes on which they were checked
    networks: tuple[Workload, ...] = ()  # those that `tune` has raced these trees on

    def choose(self, problem: Problem) -> str | None:
        """The chosen candidate's label; None if the rules allow none, or the tree is too deep for ACL."""
        return self.pins.get(problem) or self.choose_unpinned(problem)

    def choices(self, problems: Iterable[Problem]) -> dict[Problem, str]:
        return {problem: label for problem in problems if (label := self.choose(problem))}

    def choose_unpinned(self, problem: Problem) -> str | None:
        values = problem.values
        ranking = answer(self.tree, features(problem)) if holds(self.familiar, values) else ()
        if ranking is None:
            return None
        for label in in_order_of_cost(ranking, self.formula, problem):
            if holds(self.conditions[label], values):
                return label
        return next((label for label, condition in self.fallbacks if holds(condition, values)), None)

    def options(self, ranking: Ranking) -> list[Option[str]]:
        """What one leaf offers, in order. Where the formula orders the leaf, any of them may come first."""
        options = [Option(label, self.conditions[label]) for label in ranking]
        if is_shortlist(ranking, self.formula):
            return [option for option in options if option.condition != NEVER]
        return reachable(options)

    def answers_in_order(self, ranking: Ranking) -> list[Option[str]]:
        """What a leaf with no formula offers, and then the fallbacks that may get a turn."""
        return reachable((*self.options(ranking), *self.fallbacks))

    def falls_through(self, ranking: Ranking) -> bool:
        """Whether a leaf may have nothing to offer."""
        return all(self.conditions[label] != ALWAYS for label in ranking)

    @cached_property
    def fallbacks(self) -> list[Option[str]]:
        """The answer where the tree has none: the bench's default, or else whatever its rules allow."""
        listed, widest = [rule.candidate for rule in self.rules], self.candidates[0]
        guarded = (Option(c, self.conditions[c]) for c in (*listed, widest) if c not in self.pins_only)
        allowed = (Option(c, self.rule(c)) for c in (widest, *listed) if c not in self.pins_only)
        return reachable((*guarded, *allowed))

    def rule(self, label: str) -> str:
        """The condition under which the bench lets a candidate run."""
        return self._rules.get(label, NEVER) if self.rules else ALWAYS

    @cached_property
    def conditions(self) -> dict[str, str]:
        """Where each candidate may be chosen: its rule and its guard."""
        conditions = {label: self.rule(label) for label in (*self.candidates, *self._rules)}
        for label, guard in self.guards.items():
            conditions[label] = guard.within(conditions[label])
        return conditions

    @property
    def last_resorts(self) -> list[str]:
        """What may be tried, in order, for a caller who turns a whole ranking down."""
        return [label for label in self.candidates if label not in self.pins_only]

    @cached_property
    def may_fall_back(self) -> bool:
        return self.familiar != ALWAYS or any(self.falls_through(leaf.value) for leaf in leaves(self.tree))

    @cached_property
    def answers(self) -> set[str]:
        """All that `choose` can give."""
        options = [option for leaf in leaves(self.tree) for option in self.options(leaf.value)]
        options += self.fallbacks if self.may_fall_back else ()
        return {option.candidate for option in options} | set(self.pins.values())

    @cached_property
    def _rules(self) -> dict[str, str]:
        return {rule.candidate: rule.condition for rule in self.rules}


def ranges_of(problems: Sequence[Problem]) -> dict[str, tuple[int, int]]:
    columns = {name: [getattr(problem, name) for problem in problems] for name in problems[0].keys.numbers}
    return {name: (min(values), max(values)) for name, values in columns.items()}


def fields_of(kind: type[Origin], record: Origin) -> dict[str, Any]:
    """The values in `record` of the fields that it has as a `kind`."""
    return {part.name: getattr(record, part.name) for part in fields(kind)}


def in_order(entries: Sequence[Entry]) -> list[Entry]:
    """Entries as a model lists them: the devices as they came, and each one's data types as always."""
    ips = list(dict.fromkeys(entry.ip for entry in entries))
    dtypes = [*DTYPES, *sorted({entry.dtype for entry in entries})]
    return sorted(entries, key=lambda entry: (ips.index(entry.ip), entry.kernel, dtypes.index(entry.dtype)))
