"""Ways to run a product: a config has the fields of a DotMLGO leaf, and a candidate is any label."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, get_args

from mlgo.gemm.problem import Problem

_RHS_FLAGS = ("interleave_rhs", "transpose_rhs", "export_cl_image")
FLAGS = ("interleave_lhs", *_RHS_FLAGS)
Level = Literal["rapid", "normal", "exhaustive"]
"""How many candidates to consider. Each level holds those of the one before."""
LEVELS: tuple[Level, ...] = get_args(Level)

VECTOR_WIDTHS = (2, 3, 4, 8, 16)

_LABEL = re.compile(r"(native|reshaped-only-rhs|reshaped)\[(\d{1,10}(?: \d{1,10})*)\]", re.ASCII)

_NAMED_NUMBER = re.compile(r"([A-Za-z_]*)[^A-Za-z0-9]{0,3}?([0-9]{1,9})")
_MOST_PARAMETERS = 16  # a label with more numbers than this is a hash or a dump, not a list of settings


class Strategy(StrEnum):
    """Which operands are packed before the multiply: neither, the right one or both."""

    NATIVE = "native"
    RESHAPED_ONLY_RHS = "reshaped-only-rhs"
    RESHAPED = "reshaped"


FIELDS = {
    Strategy.NATIVE: ("m0", "n0", "k0"),
    Strategy.RESHAPED_ONLY_RHS: ("m0", "n0", "k0", "h0", *_RHS_FLAGS),
    Strategy.RESHAPED: ("m0", "n0", "k0", "v0", "h0", "interleave_lhs", *_RHS_FLAGS),
}


@dataclass(frozen=True)
class Config:
    """A work-item computes m0 rows by n0 columns, taking k0 of K a step.

    A packed row holds v0 (left) or h0 (right) blocks side by side, and h0 = 0 means all of them.
    Interleaving alternates the lines of those blocks. `str()` gives the label used in timing tables.
    """

    strategy: Strategy
    m0: int
    n0: int
    k0: int
    _: KW_ONLY
    v0: int = 1
    h0: int = 1
    interleave_lhs: bool = False
    interleave_rhs: bool = False
    transpose_rhs: bool = False
    export_cl_image: bool = False

    def __str__(self) -> str:
        return f"{self.strategy}[{' '.join(map(str, self.leaf))}]"

    @property
    def leaf(self) -> tuple[int, ...]:
        return tuple(int(getattr(self, field)) for field in FIELDS[self.strategy])


def from_leaf(strategy: Strategy, leaf: Sequence[int]) -> Config:
    fields = dict(zip(FIELDS[strategy], leaf, strict=True))
    return Config(strategy, **{f: bool(v) if f in FLAGS else v for f, v in fields.items()})  # type: ignore[arg-type]


def from_label(label: str) -> Config | None:
    """The config that a candidate's label spells, or None if the label is opaque."""
    if not (match := _LABEL.fullmatch(label)):
        return None
    strategy, leaf = Strategy(match[1]), [int(word) for word in match[2].split()]
    return from_leaf(strategy, leaf) if len(leaf) == len(FIELDS[strategy]) else None


def clamp(config: Config, problem: Problem) -> Config:
    """What `config` comes to on a shape too small for it, by ACL's rules."""
    across, down = max(1, problem.n // config.n0), max(1, problem.m // config.m0)
    clamped: dict[str, Any] = {
        "m0": config.m0 if config.strategy is Strategy.RESHAPED else min(config.m0, problem.m),
        "v0": max(1, min(config.v0, down)),
        "h0": min(config.h0 or across, across),
    }
    return Config(**vars(config) | clamped)


def config_obstacle(config: Config, dtype: str) -> str | None:
    """Why `config` can run on no device for `dtype`, or None.

    ACL obeys only some of the valid configs: see `mlgo.acl.rules`.
    """
    native, quantized = config.strategy is Strategy.NATIVE, dtype == "qasymm8"
    rows: tuple[int, ...] = (1, 2, 3, 4, 5, 6, 7, 8)
    if config.strategy is Strategy.RESHAPED:
        rows = rows[1:] if config.transpose_rhs else (2, 3, 4, 8)
    scalar_n0 = native or (quantized and config.strategy is Strategy.RESHAPED_ONLY_RHS)
    for name, size, allowed in (
        ("m0", config.m0, rows),
        ("n0", config.n0, (1, *VECTOR_WIDTHS) if scalar_n0 else VECTOR_WIDTHS),
        ("k0", config.k0, (1, *VECTOR_WIDTHS) if native else VECTOR_WIDTHS),
    ):
        if size not in allowed:
            return f"{name} is {size}, not one of {', '.join(map(str, allowed))}"
    if config.export_cl_image:
        name, line = ("k0", config.k0) if config.transpose_rhs else ("n0", config.n0)
        if quantized:
            return "an image cannot hold qasymm8"
        if line % 4:
            return f"an image has 4 values a pixel, so {name} must be 4, 8 or 16, not {line}"
    return None


class Candidate(str):
    """A label, with what it spells. It is compared, sorted and stored as its text, and parsed once."""

    @cached_property
    def config(self) -> Config | None:
        """The config that it spells; None if the label is opaque, as a Triton kernel's is."""
        return from_label(self)

    @cached_property
    def kind(self) -> str:
        """What candidates that differ only in their parameters have in common."""
        return self.config.strategy if self.config else re.sub("[0-9]+", "", self)

    @cached_property
    def parameters(self) -> dict[str, int]:
        """A config's fields. An opaque label names its own: `m64_warps4` and `m=64, warps=4` both do."""
        if self.config:
            return {name: int(value) for name, value in vars(self.config).items() if name != "strategy"}
        parameters: dict[str, int] = {}
        for word, digits in _NAMED_NUMBER.findall(self)[:_MOST_PARAMETERS]:
            name = word.strip("_")
            parameters[name if name and name not in parameters else f"#{len(parameters)}"] = int(digits)
        return parameters


ACL_DEFAULT = Candidate("acl-default")
"""Whatever ACL would do with no file. It is timed, learnt and exported like any other candidate."""
