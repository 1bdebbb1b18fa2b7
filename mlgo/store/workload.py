"""A network as mlgo tunes it, and as a model and a store remember it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from mlgo.document import ADDED
from mlgo.gemm.keys import GEMM, Keys
from mlgo.gemm.layers import Conv, Dense, LeftOut, Lowered, TransposedConv, WithWeights, problem_dtype
from mlgo.gemm.problem import Problem, dtypes_of, keys_of, problem_of
from mlgo.store.records import Usage
from mlgo.text import first_few, printable

NAMED = 5  # networks, in one message

_Shape = tuple[int, int, int, int]


@dataclass(frozen=True, slots=True)
class Workload:
    name: str  # what a verdict calls it
    problems: dict[Problem, Usage]  # in the order first met
    assumed: list[str] = field(default_factory=list, compare=False)  # lines to print
    left_out: list[LeftOut] = field(default_factory=list)
    layers: Sequence[Lowered] = ()  # for ACL: the convolution and dense layers, in order
    is_network: bool = True  # so its total time is what counts; `general` is only a sample of shapes

    @property
    def dtype(self) -> str:
        """The data type of a workload that has only one."""
        return next(iter(self.problems)).dtype

    def by_type(self) -> list[Self]:
        """Its part in each data type, with names that any file or terminal can take."""
        left_out = list(printable_layers(self.left_out))
        usage = {p: Usage(use.count, tuple(map(printable, use.names))) for p, use in self.problems.items()}
        layers = [Lowered(replace(layer, name=printable(layer.name)), p) for layer, p in self.layers]
        return [
            replace(
                self,
                name=printable(self.name),
                problems={problem: use for problem, use in usage.items() if problem.dtype == dtype},
                left_out=left_out,
                layers=tuple(x for x in layers if problem_dtype(x.layer) == dtype),
            )
            for dtype in dtypes_of(self.problems)
        ]


def with_network(networks: Sequence[Workload], new: Workload) -> tuple[list[Workload], Workload]:
    """The networks with one more of one data type, and that one as they have it.

    It replaces one of its name only if it has all of that one's shapes, so that none is ever forgotten.
    Otherwise it is another network, such as the same file at another length, and it gets a number.
    """
    alike = {old.name: old for old in networks if old.dtype == new.dtype}
    names = [new.name, *(f"{new.name} ({number})" for number in range(2, len(alike) + 2))]
    within = (
        alike[name] for name in names if name in alike and alike[name].problems.keys() <= new.problems.keys()
    )
    if earlier := max(within, key=lambda old: len(old.problems), default=None):
        new = replace(new, name=earlier.name)
        return [new if old is earlier else old for old in networks], new
    new = replace(new, name=next(name for name in names if name not in alike))
    return [*networks, new], new


def problems_of(networks: Iterable[Workload]) -> list[Problem]:
    return list(dict.fromkeys(problem for network in networks for problem in network.problems))


def each_by_type(workloads: Iterable[Workload]) -> list[Workload]:
    return [part for workload in workloads for part in workload.by_type()]


def names_of(networks: Iterable[Workload]) -> str:
    return first_few(list(dict.fromkeys(network.name for network in networks)), NAMED)


def printable_layers(layers: Iterable[LeftOut]) -> tuple[LeftOut, ...]:
    return tuple(LeftOut(printable(x.name), printable(x.reason), x.omission) for x in dict.fromkeys(layers))


@dataclass(frozen=True)
class _StoredLayer:
    """One of the three kinds of layer, and the GEMM that it runs as."""

    conv: Conv | None
    transposed_conv: TransposedConv | None
    dense: Dense | None
    gemm: _Shape | None

    def __post_init__(self) -> None:
        layer = self.layer
        # These words go into the agent's requests, which pass through a shell on the device.
        words = layer.dtype, layer.activation, None if isinstance(layer, Dense) else layer.layout
        if not all(re.fullmatch(r"\w*", word or "", re.ASCII) for word in words):
            raise ValueError("its dtype, activation and layout should each be one word")
        if not isinstance(layer, Dense):
            pairs = layer.size, layer.output_size, layer.kernel, layer.stride
            if any(len(pair) != 2 for pair in pairs) or layer.groups < 1:
                raise ValueError("it should have two axes, and at least one group")
        if isinstance(layer, Conv) and (len(layer.dilation), len(layer.padding)) != (2, 4):
            raise ValueError("its dilation and padding should have two axes")

    @property
    def layer(self) -> WithWeights:
        if not (layer := self.conv or self.transposed_conv or self.dense):
            raise ValueError("it has no layer")
        return layer


@dataclass(frozen=True)
class StoredWorkload:
    """A workload of one data type, in the form that JSON can hold."""

    name: str
    is_network: bool
    problems: tuple[tuple[int | bool | str | tuple[str, ...], ...], ...]  # a shape, its count and its names
    layers: tuple[_StoredLayer, ...]
    left_out: tuple[LeftOut, ...]
    keys: Keys = field(default=GEMM, metadata=ADDED)

    def __post_init__(self) -> None:
        if not self.problems or not all(map(self._is_sound, self.problems)):
            raise ValueError("it should have problems, whose sizes and counts are above zero")

    @classmethod
    def of(cls, workload: Workload) -> Self:
        problems = tuple((*p.shape, use.count, use.names) for p, use in workload.problems.items())
        layers = tuple(
            _StoredLayer(
                layer if isinstance(layer, Conv) else None,
                layer if isinstance(layer, TransposedConv) else None,
                layer if isinstance(layer, Dense) else None,
                problem.shape if problem else None,
            )
            for layer, problem in workload.layers
        )
        keys = keys_of(workload.problems)
        return cls(workload.name, workload.is_network, problems, layers, tuple(workload.left_out), keys)

    def restored(self, dtype: str) -> Workload:
        rows: Any = self.problems
        return Workload(
            self.name,
            {problem_of(self.keys, shape, dtype): Usage(count, names) for *shape, count, names in rows},
            left_out=list(self.left_out),
            layers=tuple(
                Lowered(x.layer, problem_of(GEMM, x.gemm, dtype) if x.gemm else None) for x in self.layers
            ),
            is_network=self.is_network,
        )

    def _is_sound(self, row: tuple[Any, ...]) -> bool:
        if len(row) != len(self.keys.names) + 2:
            return False
        *shape, count, names = row
        values = problem_of(self.keys, shape, "f32").values
        has_usage = type(count) is int and count > 0 and isinstance(names, tuple)
        return has_usage and (self.keys != GEMM or min(values.values()) > 0)
