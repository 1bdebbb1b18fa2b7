"""Many problems as arrays: the features that a tree may ask about, and the space that compares them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, islice
from typing import Any, NamedTuple, Self

import numpy as np

from mlgo.gemm.expression import equality, evaluate, holds
from mlgo.gemm.features import FEATURES
from mlgo.gemm.keys import GEMM, KeyKind, Keys, Shape
from mlgo.gemm.problem import Problem
from mlgo.learn.gaussian_process import Array, quantise

_MOST_FEATURES, _MOST_WORDS = 64, 16  # the commonest words of a key get an indicator each
_MOST_DERIVED_AXES = 13  # the products and ratios of four numbers
_LARGEST_FEATURE = 2**52  # exported code, which multiplies in doubles, must compare exactly
_INDICATOR_DOUBLINGS = 4  # another flag or word is as far off as so many doublings of a number
_JITTER = 0.1  # in quantiles


class Axis(NamedTuple):
    """A direction in which shapes differ: the logarithm of a product of powers."""

    powers: Mapping[str, int]  # of numbers and indicators
    inverse_length_scale: float  # how fast likeness falls for each doubling, before any timing is seen


# The sizes; and the output's size, the work and the output's aspect.
_GEMM_AXES = (
    *(Axis({name: 1}, scale / 32) for name, scale in zip("mnkb", (4, 4, 2, 2), strict=True)),
    Axis(dict.fromkeys("mnb", 1), 3 / 32),
    Axis(dict.fromkeys("mnkb", 1), 1 / 32),
    Axis({"m": 1, "n": -1}, 1 / 32),
)


@dataclass(frozen=True, eq=False)
class Shapes:
    """A column for each key. Any subset of the rows keeps the `features` and `axes` of the whole."""

    keys: Keys
    columns: dict[str, Array]
    features: tuple[str, ...] = FEATURES
    axes: tuple[Axis, ...] = _GEMM_AXES

    @classmethod
    def of(cls, problems: Sequence[Problem]) -> Self:
        return cls.from_rows(problems[0].keys, [problem.shape for problem in problems])

    @classmethod
    def from_rows(cls, keys: Keys, rows: Sequence[Shape]) -> Self:
        columns = dict(zip(keys.names, map(np.array, zip(*rows, strict=True)), strict=True))
        if keys == GEMM:
            return cls(GEMM, columns)
        numbers = [name for name in keys.numbers if np.ptp(columns[name])]
        plain = [*numbers, *_indicators(keys, columns)] or [_constant_feature(keys, rows[0])]
        derived = dict(islice(_derived(numbers, columns), max(_MOST_FEATURES - len(plain), 0)))
        further = list(derived.values())[:_MOST_DERIVED_AXES]
        axes = [Axis({name: 1}, 3 / 32) for name in plain] + [Axis(powers, 1 / 64) for powers in further]
        return cls(keys, columns, (*plain, *derived), tuple(axes))

    def __len__(self) -> int:
        return len(self.columns[self.keys.names[0]])

    def __getitem__(self, rows: Array) -> Self:
        return replace(self, columns={name: column[rows] for name, column in self.columns.items()})

    def feature(self, name: str) -> Array:
        """What `mlgo.gemm.features.features` gives for each shape."""
        if self.keys == GEMM:
            return self.feature_matrix[:, FEATURES.index(name)]
        return np.asarray(evaluate(name, self._for_expressions), dtype=np.float32)

    @cached_property
    def feature_matrix(self) -> Array:
        """A column for each of `features`."""
        if self.keys != GEMM:
            return np.column_stack(list(map(self.feature, self.features)))
        m, n, k, b = self.sizes.astype(np.float32)
        return np.column_stack([m, n, k, b, m / n, m / k, n / k, m / (n / k), m * n * b / np.float32(20)])

    @property
    def sizes(self) -> Array:
        """M, N, K and the batch, as four rows, if the keys have sizes."""
        columns = [self.columns[name] for name in self.keys.sizes]
        return np.array([*columns, np.ones(len(self), dtype=int)][:4])

    @cached_property
    def logs(self) -> dict[str, Array]:
        """The logarithm of each number and indicator that the axes are made of. Zero comes one below 1."""
        logs = {}
        for name in dict.fromkeys(name for axis in self.axes for name in axis.powers):
            if name in self.keys.numbers:
                values = self.columns[name]
                logs[name] = np.where(values > 0, 1, -1) * np.log2(
                    np.where(values > 0, values, 2 - 2 * values)
                )
            else:
                logs[name] = _INDICATOR_DOUBLINGS * self.feature(name).astype(float)
        return logs

    @cached_property
    def coordinates(self) -> Array:
        """A column for each of `axes`."""
        logs = {name: quantise(values, 1 << 12) for name, values in self.logs.items()}
        return np.column_stack([sum(logs[name] * x for name, x in axis.powers.items()) for axis in self.axes])

    @property
    def inverse_length_scales(self) -> Array:
        return np.array([axis.inverse_length_scale for axis in self.axes])

    @cached_property
    def rows(self) -> list[Shape]:
        return list(zip(*(column.tolist() for column in self.columns.values()), strict=True))

    def meet(self, condition: str) -> Array:
        """Which shapes meet a condition. Each is asked in Python, whose whole numbers never overflow."""
        if condition not in self._met:
            named = (dict(zip(self.keys.names, row, strict=True)) for row in self.rows)
            self._met[condition] = np.array([holds(condition, values) for values in named], dtype=bool)
        return self._met[condition]

    def synthetic(self, copies: int, rng: np.random.RandomState) -> Self:
        """Make `copies` of all the shapes, with each number moved to one that was observed near it in rank.

        Sizes come in crowds, such as the powers of two, and a tree should be right on those above all.
        """
        columns = {name: np.tile(column, copies) for name, column in self.columns.items()}
        for name in self.keys.numbers:
            sizes, observed = columns[name], np.sort(self.columns[name])
            first, last = np.searchsorted(observed, sizes), np.searchsorted(observed, sizes, side="right")
            place = rng.uniform(first, last) / len(self) + rng.normal(0, _JITTER, len(sizes))
            reflected = 1 - np.abs(1 - np.abs(place))
            columns[name] = observed.take((reflected * len(self)).astype(int), mode="clip")
        return replace(self, columns=columns)

    @cached_property
    def _met(self) -> dict[str, Array]:
        return {}

    @cached_property
    def _for_expressions(self) -> dict[str, Any]:
        numbers = {name: self.columns[name].astype(float) for name in self.keys.numbers}
        return {**self.columns, **numbers, "max": np.maximum, "bool": np.asarray}


def _indicators(keys: Keys, columns: Mapping[str, Array]) -> Iterator[str]:
    for name, kind in zip(keys.names, keys.kinds, strict=True):
        values, counts = np.unique(columns[name], return_counts=True)
        if kind is KeyKind.FLAG and len(values) > 1:
            yield f"bool({name})"
        elif kind is KeyKind.WORD and len(values) > 1:
            commonest = values[np.argsort(-counts, kind="stable")].tolist()
            yield from (equality(name, word) for word in commonest[: 1 if len(values) == 2 else _MOST_WORDS])


def _constant_feature(keys: Keys, shape: Shape) -> str:
    """A feature for shapes that are all alike, so that no array is empty."""
    return equality(keys.names[0], shape[0]) if keys.kinds[0] is KeyKind.WORD else keys.names[0]


def _derived(numbers: Sequence[str], columns: Mapping[str, Array]) -> Iterator[tuple[str, dict[str, int]]]:
    """Products and ratios, the likeliest to matter first, each with the powers that make it."""

    def product(names: Sequence[str]) -> Iterator[tuple[str, dict[str, int]]]:
        if math.prod(int(np.abs(columns[name]).max()) for name in names) < _LARGEST_FEATURE:
            yield " * ".join(names), dict.fromkeys(names, 1)

    if len(numbers) > 2:
        yield from product(numbers)
    for first, second in combinations(numbers, 2):
        yield f"{first} / max({second}, 1)", {first: 1, second: -1}
        yield from product((first, second))
    for three in combinations(numbers, 3):
        yield from product(three)
