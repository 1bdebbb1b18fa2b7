"""What training makes of one ip and data type: a tree, its guards and pins, and the facts about them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from mlgo.gemm.ip import ACL_IPS, Reader
from mlgo.gemm.neighbours import Neighbours
from mlgo.gemm.problem import DTYPES, Problem, features, float32, is_dtype
from mlgo.store.setup import Setup
from mlgo.store.workload import Workload
from mlgo.trees.forest import Forest
from mlgo.trees.formula import Cost, in_order_of_cost, is_shortlist
from mlgo.trees.scores import Scores
from mlgo.trees.tree import Tree, answer, leaves

T = TypeVar("T")

SIZES = ("m", "n", "k", "b")
PRODUCTS = ("mn", "mk", "nk", "mnkb")  # the three matrices, and the work
MAX_LIMIT = 2**53 - 1  # exported code multiplies in doubles, which compare exactly with any limit up to this

REACH = 2  # how far beyond the trained range, as a factor, the trees are trusted

Ranking: TypeAlias = tuple[str, ...]  # labels, the best first


@dataclass(frozen=True)
class Guard:
    """Where a candidate that has failed may still be chosen. A leaf's ranking skips it everywhere else.

    Its conditions are on the exact sizes, and all must hold.
    """

    multiples: dict[str, int] = field(default_factory=dict)  # by size
    least: dict[str, int] = field(default_factory=dict)  # by size
    most: dict[str, int] = field(default_factory=dict)  # by size or product
    erratic: bool = False  # it also fails where they hold, so only a caller who gives `valid` is offered it

    def __post_init__(self) -> None:
        for limits, terms in (self.multiples, SIZES), (self.least, SIZES), (self.most, SIZES + PRODUCTS):
            for term, limit in limits.items():
                if term not in terms or not 0 < limit <= MAX_LIMIT:
                    raise ValueError(f"a guard cannot compare {term!r:.20} with {limit}")

    def __str__(self) -> str:
        return " and ".join(self.conditions() + ["the caller's `valid` takes it"] * self.erratic)

    def admits(self, shape: Sequence[int]) -> bool:
        return not self.erratic and self.holds(shape)

    def holds(self, shape: Sequence[int]) -> bool:
        """Whether m, n, k and b meet the conditions."""
        sizes = dict(zip(SIZES, shape, strict=True))
        return (
            all(sizes[name] % step == 0 for name, step in self.multiples.items())
            and all(sizes[name] >= limit for name, limit in self.least.items())
            and all(math.prod(sizes[name] for name in term) <= limit for term, limit in self.most.items())
        )

    def conditions(self, *, double: str = "{}") -> list[str]:
        """The conditions in Python or C. `double` converts a product's factors, lest it overflow."""
        terms = {name: name for name in SIZES} | {p: " * ".join(map(double.format, p)) for p in PRODUCTS}
        return [
            *(f"{name} % {step} == 0" for name, step in self.multiples.items()),
            *(f"{name} >= {limit}" for name, limit in self.least.items()),
            *(f"{terms[term]} <= {limit}" for term, limit in self.most.items()),
        ]


def first_admitted(ranking: Sequence[T], guards: Mapping[T, Guard], shape: Sequence[int], otherwise: T) -> T:
    return next((c for c in ranking if c not in guards or guards[c].admits(shape)), otherwise)


def possible_answers(ranking: Sequence[T], guards: Mapping[T, Guard], otherwise: T) -> list[T]:
    """What `first_admitted` can give, in order. Each but the last has a guard, and the last needs none."""
    answers: list[T] = []
    for candidate in ranking:
        if candidate not in guards:
            return [*answers, candidate]
        if not guards[candidate].erratic:
            answers.append(candidate)
    return answers if answers[-1:] == [otherwise] else [*answers, otherwise]


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where the trees of one ip and data type came from, and how well they do."""

    ip: str  # empty where the timings named no device
    dtype: str
    reader: Reader
    setup: Setup | None
    ranges: dict[str, tuple[int, int]]  # the least and greatest m, n, k and b in training
    scores: Scores
    left_out: dict[str, int] = field(default_factory=dict)  # how many candidates were barred, by reason
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not is_dtype(self.dtype):
            raise ValueError(f"unknown dtype {self.dtype!r:.40}")
        if set(self.ranges) != set("mnkb"):
            raise ValueError("ranges should have m, n, k and b")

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
            if not low / REACH <= getattr(problem, name) <= high * REACH:
                return False
        return problem.dtype == self.dtype and (not self.problems or self._neighbours.any_near(problem))

    def shortlist(self, problem: Problem) -> Ranking:
        """The configs to time on a shape; none if it was measured."""
        if not self.shortlists or problem in self.measured:
            return ()
        return answer(self.shortlists, features(problem)) or ()

    @cached_property
    def measured(self) -> frozenset[Problem]:
        return frozenset(self.problems)

    @cached_property
    def _neighbours(self) -> Neighbours:
        return Neighbours(self.problems)


@dataclass(frozen=True, kw_only=True)
class Entry(Facts):
    tree: Tree[Ranking]  # over all candidates
    guards: dict[str, Guard] = field(default_factory=dict)  # where a candidate may be chosen, by label
    candidates: Ranking  # all of them: those that run most widely first, and of those the fastest
    pins: dict[Problem, str]  # the measured problems on which `tree` is overruled
    forest: Forest | None  # the same choices as DotMLGO's trees; None if DotMLGO cannot hold them
    formula: dict[str, Cost] = field(default_factory=dict)  # orders the leaves that hold just these labels
    pins_only: tuple[str, ...] = ()  # the candidates that are safe only on shapes on which they were checked
    networks: tuple[Workload, ...] = ()  # those that `tune` has raced these trees on

    def choose(self, problem: Problem) -> str | None:
        """The label of the chosen candidate; None only if the tree is deeper than ACL would look."""
        return self.pinned_shapes.get(_as_float32(problem)) or self.choose_unpinned(problem)

    def choices(self, problems: Iterable[Problem]) -> dict[Problem, str]:
        return {problem: label for problem in problems if (label := self.choose(problem))}

    def choose_unpinned(self, problem: Problem) -> str | None:
        if not (ranking := answer(self.tree, values := features(problem))):
            return None
        ordered = in_order_of_cost(ranking, self.formula, values[:4])
        return first_admitted(ordered, self.guards, problem.shape, self.candidates[0])

    def possible_answers(self, ranking: Ranking) -> list[str]:
        """The answers of one leaf, in order: each where its guard admits it, and the last elsewhere.

        Where the formula orders the leaf, any of them may come first.
        """
        answers = possible_answers(ranking, self.guards, self.candidates[0])
        if is_shortlist(ranking, self.formula):
            offered = [c for c in ranking if c not in self.guards or not self.guards[c].erratic]
            return list(dict.fromkeys((*offered, *answers)))
        return answers

    @property
    def last_resorts(self) -> list[str]:
        """What may be tried, in order, for a caller who turns a whole ranking down."""
        return [label for label in self.candidates if label not in self.pins_only]

    @cached_property
    def answers(self) -> set[str]:
        """All that `choose` can give."""
        labels = {label for leaf in leaves(self.tree) for label in self.possible_answers(leaf.value)}
        return labels | set(self.pins.values())

    @cached_property
    def pinned_shapes(self) -> dict[tuple[int, ...], str]:
        """The pins as they are matched. Like a tree, they see each size rounded to float32."""
        return {_as_float32(problem): label for problem, label in self.pins.items()}


def _as_float32(problem: Problem) -> tuple[int, ...]:
    return tuple(int(float32(size)) for size in problem.shape)


def fields_of(kind: type[Origin], record: Origin) -> dict[str, Any]:
    """The values in `record` of the fields that it has as a `kind`."""
    return {part.name: getattr(record, part.name) for part in fields(kind)}


def in_order(entries: Sequence[Entry]) -> list[Entry]:
    """Entries as a model lists them: the devices as they came, and each one's data types as always."""
    ips = list(dict.fromkeys(entry.ip for entry in entries))
    dtypes = [*DTYPES, *sorted({entry.dtype for entry in entries})]
    return sorted(entries, key=lambda entry: (ips.index(entry.ip), dtypes.index(entry.dtype)))
