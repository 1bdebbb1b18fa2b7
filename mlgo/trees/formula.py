"""A cost formula: a candidate's time on any shape, from the tiles that it cuts the product into.

A tree cannot follow how a size divides into tiles. Where that decides the winner, as among a CPU's
micro-kernels, a few weights for each candidate can.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from mlgo.gemm.problem import Problem

T = TypeVar("T")

MAX_TILE = 4096


@dataclass(frozen=True)
class Cost:
    """The formula of a candidate whose tile is `rows` × `columns` of the product."""

    rows: int
    columns: int
    weights: tuple[float, float, float, float, float, float]  # of the `terms`

    def __post_init__(self) -> None:
        if not (0 < self.rows <= MAX_TILE and 0 < self.columns <= MAX_TILE):
            raise ValueError(f"a tile's sides are from 1 to {MAX_TILE}, not {self.rows} and {self.columns}")

    def of(self, shape: Any) -> Any:
        total = 0.0
        for weight, term in zip(self.weights, terms(shape, self.rows, self.columns), strict=True):
            total += weight * term  # in the order in which exported code adds them
        return total


def terms(shape: Any, rows: int, columns: int) -> tuple[Any, ...]:
    """A call; its tiles; their work, padding included; its outputs; the tiles that each edge cuts short.

    `shape` is m, n, k and b, as numbers or as arrays of them.
    """
    m, n, k, b = shape
    down, across = -(-m // rows), -(-n // columns)
    tiles = b * down * across
    return 1, tiles, tiles * k, b * m * n, b * across * (m % rows > 0), b * down * (n % columns > 0)


def is_shortlist(ranking: Sequence[T], formula: Mapping[T, Cost]) -> bool:
    """Whether a leaf leaves its order to the formula. It then holds just the formula's candidates."""
    return bool(formula) and tuple(ranking) == tuple(formula)


def in_order_of_cost(ranking: Sequence[T], formula: Mapping[T, Cost], problem: Problem) -> Sequence[T]:
    """A leaf's candidates for one problem, the best first."""
    if not is_shortlist(ranking, formula):
        return ranking
    return sorted(ranking, key=lambda candidate: formula[candidate].of(problem.sizes))
