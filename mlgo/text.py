"""Figures and names as the terminal and the report write them."""

import math
import re
from collections.abc import Sequence

from mlgo.gemm.config import ACL_DEFAULT, Config, Strategy
from mlgo.gemm.problem import Problem

_PACKS = {
    Strategy.NATIVE: "neither operand",
    Strategy.RESHAPED_ONLY_RHS: "the weights",
    Strategy.RESHAPED: "the input and the weights",
}
OWN_CHOICE = "ACL's own choice"
NO_SCORE = "There is no score: no problem has two candidates to compare."
FAILURE_COUNTS = "each counted as at least 7 times its best"


def duration(time_us: float) -> str:
    """A time to three significant digits, in the unit that suits them."""
    rounded = float(f"{time_us:.3g}")
    size, unit = (1e6, "s") if rounded >= 1e6 else (1e3, "ms") if rounded >= 1e3 else (1, "us")
    return f"{figure(time_us / size)} {unit}"


def figure(value: float) -> str:
    """A number with at least three significant digits, and no exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(float(f'{value:.3g}'))))}f}"


def percent(share: float) -> str:
    return f"{100 * share:.1f} %"


def ratio(factor: float) -> str:
    return f"{factor:.2f}x"


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def first_few(items: Sequence[object], most: int, separator: str = ", ") -> str:
    """The start of a list, as in `a, b, c and 2 more`."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return separator.join(map(str, items[:most])) + more


def label(candidate: str) -> str:
    return OWN_CHOICE if candidate == ACL_DEFAULT else candidate


def describe_config(config: Config) -> str:
    """A config in words, to follow "which"."""
    packs = _PACKS[config.strategy] + " into an image" * config.export_cl_image
    return f"packs {packs}, and has block sizes of {config.m0} in M, {config.n0} in N and {config.k0} in K"


def shape(problem: Problem) -> str:
    return ",".join(map(str, problem.shape))


def printable(text: str) -> str:
    """Escape what could drive a terminal, or that no file can hold. Names come from users' files."""
    return re.sub(r"[^ -~\n]", lambda c: c[0] if c[0].isprintable() else ascii(c[0])[1:-1], text)


def elapsed(seconds: float) -> str:
    """A stretch of wall time."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 2:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
