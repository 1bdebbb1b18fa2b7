"""What a race showed, and how a store keeps it. Only these records may claim a gain."""

import json
import time
from typing import Literal

from mlgo.document import decode, encode
from mlgo.errors import FormatError
from mlgo.gemm.problem import Problem
from mlgo.store.store import Store
from mlgo.value import Value

Outcome = Literal["faster", "same", "slower"]

LEAST_CHANGE = 0.01  # a smaller one is not worth acting on, however sure it is
NO_GEMM = "no GEMM"  # how the reason ends, for a layer that is left out because it runs as none
_CLEAR_LOSS = 0.9  # on one problem of a table, whose noise is not known


class Gain(Value):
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


class RacedProblem(Value, kw_only=True):
    """The times are of one call, and None where the race gave none."""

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
        return self.gain.outcome == "slower" if self.gain.high else self.gain.ratio < _CLEAR_LOSS


class RaceResult(Value, kw_only=True):
    """The totals count each problem as often as the network runs it."""

    problems: tuple[RacedProblem, ...] = ()
    rounds: int = 0
    reason: str = ""  # why there is no gain to give
    out_of_time: bool = False  # that is the reason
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


class Verdict(Value, kw_only=True):
    """The races of one file, for one network and data type."""

    network: str
    dtype: str
    race: RaceResult
    unseen: RaceResult | None = None  # on shapes that training never saw
    baseline_is_single: bool = False  # the bench has no baseline, so its best single candidate stands in
    left_out: tuple[tuple[str, str], ...] = ()  # the name of each layer that was not raced, and why
    ignored: int = 0  # problems for which the file's reader would fall back on the baseline
    given_baseline: int = 0  # problems on which an earlier race showed the file to lose
    layers: int = 0  # the real layers that were raced, all their kernels included; with none, bare GEMMs were
    programs: tuple[int, int] | None = None  # that they build at start-up, without the file and with it
    surprises: tuple[str, ...] = ()  # the layers for which the file does not do what its trees say


def add_verdict(store: Store, setup: int, verdict: Verdict) -> None:
    with store.database.transaction(write=True) as sql:
        row = setup, time.time(), json.dumps(encode(verdict))
        sql.execute("INSERT OR REPLACE INTO verdicts VALUES (?, ?, ?)", row)


def verdicts(store: Store, setup: int) -> list[Verdict]:
    """The latest first."""
    with store.database.transaction() as sql:
        rows = sql.execute(
            "SELECT verdict FROM verdicts WHERE setup = ? ORDER BY at DESC", (setup,)
        ).fetchall()
    try:
        return [decode(Verdict, json.loads(text), "verdict") for (text,) in rows]
    except ValueError as error:
        raise FormatError(f"{store.database.path} is damaged: {error}") from None
