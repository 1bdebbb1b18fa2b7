"""Where a candidate that has failed may still be chosen. A leaf's ranking skips it everywhere else."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

from mlgo.value import Value

T = TypeVar("T")

SIZES = ("m", "n", "k", "b")
PRODUCTS = ("mn", "mk", "nk", "mnkb")  # the three matrices, and the work
MAX_LIMIT = 2**53 - 1  # exported code multiplies in doubles, which compare exactly with any limit up to this


class Guard(Value):
    """Conditions on the exact sizes, all of which must hold."""

    multiples: dict[str, int] = {}  # noqa: RUF012 (by size)
    least: dict[str, int] = {}  # noqa: RUF012 (by size)
    most: dict[str, int] = {}  # noqa: RUF012 (by size or product)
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
        """As Python and C both write them. `double` converts a product's factors, lest it overflow."""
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
