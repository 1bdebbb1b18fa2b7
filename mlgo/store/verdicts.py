"""What a race showed. Only these records may claim a gain. A store keeps them as JSON, field by field."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from mlgo.document import ADDED
from mlgo.gemm.layers import LeftOut
from mlgo.gemm.problem import Problem

Outcome = Literal["faster", "same", "slower"]

LEAST_CHANGE = 0.01  # a smaller one is not worth acting on, however sure it is
FEWEST_KEYS = 10  # of a Triton kernel, to learn a tree and leave some out
CLEAR_LOSS = 0.9  # on one problem of a table, whose noise is not known


@dataclass(frozen=True)
class Gain:
    """A rival's time ÷ the file's, with its 95 % interval. A recorded table gives no interval."""

    ratio: float
    low: float | None = None
    high: float | None = None

    @property
    def outcome(self) -> Outcome:
        if self.ratio >= 1 + LEAST_CHANGE and (self.low or self.ratio) > 1:
            return "faster"
        if self.ratio <= 1 - LEAST_CHANGE and (self.high or self.ratio) < 1:
            return "slower"
        return "same"


@dataclass(frozen=True, kw_only=True)
class RacedProblem:
    """One problem's part in a race. The times are of one call, and None where the race gave none."""

    problem: Problem
    count: int
    names: tuple[str, ...]
    baseline: str
    candidate: str  # the file's choice
    baseline_us: float | None = None
    file_us: float | None = None
    gain: Gain | None = None
    baseline_failure: str = ""  # the problem is then left out of every total
    file_failure: str = ""

    @property
    def loses(self) -> bool:
        """Whether the baseline would serve this problem better."""
        if not self.gain:
            return bool(self.file_failure) and not self.baseline_failure
        return self.gain.outcome == "slower" if self.gain.high else self.gain.ratio < CLEAR_LOSS


class Stop(StrEnum):
    """A reason for giving no gain that the user can put right."""

    OUT_OF_TIME = "out-of-time"
    ALL_LEFT_OUT = "all-left-out"


@dataclass(frozen=True, kw_only=True)
class RaceResult:
    """The outcome of one race. Its totals count each problem as often as the network runs it."""

    problems: tuple[RacedProblem, ...] = ()
    rounds: int = 0
    reason: str = ""  # why there is no gain to give
    stop: Stop | None = None
    baseline_us: float | None = None
    file_us: float | None = None
    gain: Gain | None = None
    single: str | None = None  # the best single candidate, if it is known and it ran
    single_us: float | None = None
    gain_over_single: Gain | None = None

    @property
    def outcome(self) -> Outcome:
        if self.gain:
            return self.gain.outcome
        return "slower" if any(problem.loses for problem in self.problems) else "same"

    @property
    def single_loses(self) -> bool:
        """Whether the candidate that the stored timings took for the best was slower than the baseline."""
        if not (self.single_us and self.baseline_us):
            return False
        return Gain(self.baseline_us / self.single_us).outcome == "slower"


@dataclass(frozen=True, kw_only=True)
class Search:
    """How far the stored timings of a network went. They explain a race that shows no gain."""

    offered: int  # candidates
    tried: int
    headroom: float  # the baseline's total time ÷ that of each problem's fastest candidate, luck included
    noise: float | None  # of a timing's logarithm


@dataclass(frozen=True, kw_only=True)
class Challenge:
    """How the new choices of `tune` did against the incumbent's, on one network."""

    had_trees: bool  # otherwise the incumbent was the baseline
    changes: int  # the shapes that still had a new choice when the race ended
    withdrawn: int  # further shapes, whose new choice did not hold up
    gain: Gain | None  # the incumbent's time ÷ that of the new choices
    adopted: bool  # the file has them


@dataclass(frozen=True, kw_only=True)
class WholeNetwork:
    """The raced layers together with those that no file can change."""

    fixed_layers: int
    fixed_us: float
    gain: Gain


@dataclass(frozen=True, kw_only=True)
class AgainstAutotune:
    """How a Triton kernel's picks did against the configs that its own tuning would choose."""

    race: RaceResult  # in which those are the baseline
    left_out: bool  # its keys were left out of the training of the picks that it raced
    keys: int  # that the program met
    configs: int  # that Triton would time, over all those keys
    compiled: int  # the different configs among those
    picked: int  # the different configs that the picks give those keys

    @property
    def passes(self) -> bool:
        gain = self.race.gain
        return gain is not None and (gain.high or gain.ratio) >= CLEAR_LOSS


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The races of one file, for one network and data type."""

    network: str
    dtype: str
    race: RaceResult
    unseen: RaceResult | None = None  # on shapes that training never saw
    mended: int = field(default=0, metadata=ADDED)  # of those, how many were fenced off after a loss
    search: Search | None = None  # None with no stored timings
    baseline_is_single: bool = False  # the bench has no baseline, so its best single candidate stands in
    left_out: tuple[LeftOut, ...] = ()  # the layers that were not raced
    ignored: int = 0  # problems for which the file's reader would fall back on the baseline
    layers: int = 0  # the real layers that were raced, all their kernels included; with none, bare GEMMs were
    programs: tuple[int, int] | None = None  # that they build at start-up, without the file and with it
    surprises: tuple[str, ...] = ()  # the layers for which the file does not do what its trees say
    challenge: Challenge | None = None  # None where the trees were only verified
    whole: WholeNetwork | None = None  # None unless layers with no GEMM were timed
    autotune: AgainstAutotune | None = field(default=None, metadata=ADDED)  # for a Triton kernel

    @property
    def raced(self) -> tuple[RacedProblem, ...]:
        """The problems of both races."""
        return *self.race.problems, *(self.unseen.problems if self.unseen else ())

    @property
    def passes(self) -> bool:
        """Whether the file was raced, worked on every shape, and is no slower than none."""
        if self.autotune:
            return self.autotune.passes
        failed = any(problem.loses and problem.file_failure for problem in self.raced)
        return self.race.gain is not None and self.race.outcome != "slower" and not failed
