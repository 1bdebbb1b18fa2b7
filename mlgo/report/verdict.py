"""A verdict in words, for the terminal and the page. Every figure here comes from a race."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from mlgo.gemm.candidate import ACL_DEFAULT
from mlgo.timings.setup import Setup
from mlgo.timings.verdicts import NO_GEMM, Gain, RacedProblem, RaceResult, Verdict
from mlgo.wording import OWN_CHOICE, count, duration, ratio, shape

KEEP = "Keep what you have: this file is not shown to be faster."
_NAMED = 3  # layers, for each reason


@dataclass(frozen=True, slots=True)
class Statement:
    headline: str
    times: str  # empty if there are none
    cautions: list[str]  # what was left out, or lost
    context: list[str]

    @property
    def sentences(self) -> list[str]:
        return [self.headline, *filter(None, [self.times]), *self.cautions, *self.context]


def worth_installing(verdicts: Iterable[Verdict]) -> bool:
    outcomes = {verdict.race.outcome for verdict in verdicts}
    return "faster" in outcomes and "slower" not in outcomes


def state(verdict: Verdict, setup: Setup) -> Statement:
    cautions, context = list(_cautions(verdict)), list(_context(verdict, setup))
    headline = f"For {verdict.network} in {verdict.dtype}, {_claim(verdict)}.{_coverage(verdict)}"
    return Statement(headline, _times(verdict), cautions, context)


def not_raced(dtype: str, command: str) -> Statement:
    advice = (
        f"Stored timings chose the trees, so they cannot also score them. To measure the gain: `{command}`"
    )
    return Statement(f"For {dtype}, the gain is not verified.", "", [advice], [])


def verify_command(file: str, setup: Setup, flags: Sequence[str] = ()) -> str:
    """With the flags that open the bench of `setup` again, as far as a store records them."""
    if setup.is_table:
        bench = ["--replay", setup.device]
    elif setup.is_bench_file:
        bench = ["--bench", "FILE.py"]
    elif setup.times_our_kernels:
        bench = []
    else:
        bench = ["--acl", "DIR", *(["--ip", setup.ip] if setup.ip else [])]
    return shlex.join(["mlgo", "verify", file, *bench, *flags])


def baseline_name(verdict: Verdict) -> str:
    if _against_acl(verdict):
        return OWN_CHOICE
    return "the best single candidate" if verdict.baseline_is_single else "the default config"


def _against_acl(verdict: Verdict) -> bool:
    return any(raced.baseline == ACL_DEFAULT for raced in verdict.race.problems)


def interval(gain: Gain) -> str:
    if not (gain.low and gain.high):
        return ""
    digits = 3 if 1e-6 < gain.high - gain.low < 0.01 else 2  # so that its two ends differ
    return f"{gain.low:.{digits}f}x to {gain.high:.{digits}f}x"


def _with_interval(gain: Gain, words: str = "") -> str:
    return f"{ratio(gain.ratio)} ({words}{interval(gain)})" if gain.low else ratio(gain.ratio)


def _claim(verdict: Verdict) -> str:
    race, baseline = verdict.race, baseline_name(verdict)
    if not race.gain:
        lead = "the file does not work" if race.outcome == "slower" else "the gain is not verified"
        return f"{lead}: {race.reason}"
    figure = _with_interval(race.gain, "95 % interval ")
    return {
        "faster": f"the file is faster than {baseline}: {figure}",
        "same": f"there is no clear gain over {baseline}: {figure}",
        "slower": f"the file is slower than {baseline}: {figure}",
    }[race.outcome]


def _times(verdict: Verdict) -> str:
    race = verdict.race
    if not (race.baseline_us and race.file_us):
        return ""
    counted = [raced for raced in race.problems if raced.gain]
    calls = sum(raced.count for raced in counted)
    subject = count(len(counted), "problem") + (f" in {count(calls, 'call')}" if calls > len(counted) else "")
    subject = (
        f"Device time of {count(verdict.layers, 'real layer')}"
        if verdict.layers
        else f"GEMM time of {subject}"
    )
    if verdict.layers and calls > verdict.layers:
        subject += f" and {count(calls - verdict.layers, 'bare GEMM')}"
    source = f"over {race.rounds} fresh rounds" if race.rounds > 1 else "by the table"
    return (
        f"{subject}, {source}: {duration(race.baseline_us)} with {baseline_name(verdict)}, "
        f"{duration(race.file_us)} with the file."
    )


def _left_out(verdict: Verdict) -> dict[str, list[str]]:
    """The names of the layers, by reason. One that runs at several sizes is still one layer."""
    layers = list(verdict.left_out)
    for raced in verdict.race.problems:
        if raced.baseline_failure:
            reason = f"the baseline gave {raced.baseline_failure}"
            layers += ((name, reason) for name in raced.names or [shape(raced.problem)])
    by_reason = defaultdict(list)
    for name, reason in dict.fromkeys(layers):
        by_reason[reason].append(name)
    return by_reason


def _coverage(verdict: Verdict) -> str:
    """A GEMM that is missing could change the gain. A layer that runs as none is beyond any file."""
    by_reason = _left_out(verdict)
    layers = sum(map(len, by_reason.values()))
    gemms = sum(len(names) for reason, names in by_reason.items() if not reason.endswith(NO_GEMM))
    if not (layers and verdict.race.gain):
        return ""
    if not gemms:
        return f" That leaves out {count(layers, 'layer')} with no GEMM."
    others = f", and {layers - gemms:,} with none" if layers > gemms else ""
    return f" That is only part of the network: it leaves out {count(gemms, 'layer')} with a GEMM{others}."


def _cautions(verdict: Verdict) -> Iterator[str]:
    race = verdict.race
    for reason, names in _left_out(verdict).items():
        more = f" and {len(names) - _NAMED:,} more" if names[_NAMED:] else ""
        yield f"Left out: {count(len(names), 'layer')} ({', '.join(names[:_NAMED])}{more}): {reason}."
    if surprises := verdict.surprises:
        yield (
            f"On {count(len(surprises), 'layer')} ({', '.join(surprises[:_NAMED])}), ACL runs other kernels "
            "with the file than mlgo expects of its trees. Profile the whole network before you deploy it."
        )
    if verdict.ignored:
        yield f"The file has no usable answer for {count(verdict.ignored, 'problem')}: the baseline runs."
    if race.gain and (losers := [raced for raced in race.problems if raced.loses]):
        yield f"The file is slower on {count(len(losers), 'problem')}, {_worst(losers)}."
    unseen = verdict.unseen
    if unseen and (losers := [raced for raced in unseen.problems if raced.loses]):
        yield (
            f"Other shapes may be slower than with {baseline_name(verdict)}: {len(losers)} of the "
            f"{len(unseen.problems)} new ones tried lost, {_worst(losers)}."
        )


def _worst(losers: Sequence[RacedProblem]) -> str:
    worst = min(losers, key=lambda raced: raced.gain.ratio if raced.gain else 0)
    name = f"{worst.names[0]} ({shape(worst.problem)})" if worst.names else shape(worst.problem)
    return f"at worst {_with_interval(worst.gain) if worst.gain else 'a failure'} on {name}"


def _context(verdict: Verdict, setup: Setup) -> Iterator[str]:
    race = verdict.race
    if verdict.given_baseline:
        yield f"{count(verdict.given_baseline, 'problem')} lost a race, and got the baseline."
    if not race.gain:
        return
    if verdict.programs:
        without, loaded = verdict.programs
        yield f"At start-up, ACL builds {count(loaded, 'kernel')} with the file, and {without} without."
    yield from _single(verdict)
    if unseen := verdict.unseen:
        yield _unseen(unseen)
    baselines = {raced.baseline for raced in race.problems}
    if verdict.baseline_is_single:
        yield f"A table has no default, so its best single candidate stands in: {baselines.pop()}."
    elif _against_acl(verdict):
        deferred = sum(raced.candidate == ACL_DEFAULT for raced in race.problems)
        yield f"The file keeps {OWN_CHOICE} on {deferred} of {count(len(race.problems), 'problem')}."
    elif setup.is_bench_file:
        only = "" if len(baselines) > 1 else f": {baselines.pop()}"
        yield f"The default is the first valid candidate of the bench file{only}."
    elif len(baselines) == 1:
        stand_in = setup.times_our_kernels and setup.reader == "acl"
        kernels = ", and these kernels are only a stand-in for its own" if stand_in else ""
        untimed = f" ACL's own choice was not timed{kernels}." if setup.reader == "acl" else ""
        yield f"The default is mlgo's untuned config, {baselines.pop()}.{untimed}"
    if race.rounds == 1:
        yield "A table cannot be timed afresh. If its times chose the trees, their noise flatters the file."


def _single(verdict: Verdict) -> Iterator[str]:
    race = verdict.race
    if not race.gain_over_single or verdict.baseline_is_single:
        return
    if all(raced.baseline == race.single for raced in race.problems):
        yield (
            f"No single candidate is known to beat {OWN_CHOICE}."
            if _against_acl(verdict)
            else "The default is also the best single candidate."
        )
        return
    finding = {"faster": "is faster", "same": "has no clear gain", "slower": "is slower"}
    yield (
        f"Against the best single candidate, {race.single}, the file "
        f"{finding[race.gain_over_single.outcome]}: {_with_interval(race.gain_over_single)}."
    )


def _unseen(unseen: RaceResult) -> str:
    subject = f"On {count(len(unseen.problems), 'shape')} that training never saw"
    if not unseen.gain:
        return f"{subject}, the gain is not verified: {unseen.reason}."
    finding = {
        "faster": "the file is faster",
        "same": "there is no clear gain",
        "slower": "the file is slower",
    }
    return f"{subject}, {finding[unseen.outcome]}: {_with_interval(unseen.gain)}."
