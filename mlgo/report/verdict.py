"""A verdict in words, and as plain data. Every figure here comes from a race."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from mlgo.gemm.config import ACL_DEFAULT, from_label
from mlgo.gemm.layers import LeftOut, Omission
from mlgo.report import autotune
from mlgo.store.setup import ACL_AGENT, ACL_BENCHMARKS, BENCH_FILE, OUR_KERNELS, TABLE, TRITON, Setup
from mlgo.store.verdicts import (
    CLEAR_LOSS,
    AgainstAutotune,
    Challenge,
    Gain,
    RacedProblem,
    RaceResult,
    Search,
    Stop,
    Verdict,
    WholeNetwork,
)
from mlgo.text import OWN_CHOICE, count, describe_config, duration, first_few, percent, ratio, shape

KEEP = "Keep what you have: these choices are not shown to be faster."
_NAMED = 3  # layers, for each reason
_FEW = 0.5  # of the candidates; with fewer, the best may well be among the rest
_SLIGHT = 0.03  # as noise, or as a gain


@dataclass(frozen=True, slots=True)
class Terms:
    """How the terminal and the page speak of one kind of bench."""

    timed: str
    place: str = "Device"
    file: str = "the file"
    baseline: str = "the default config"
    default_is: str = "mlgo's untuned config"
    candidate: str = "candidate"
    shape: str = "shape"
    layer: str = "layer"


_TERMS = {
    OUR_KERNELS: Terms("mlgo's own kernels"),
    TABLE: Terms("a recorded table", place="Table"),
    ACL_AGENT: Terms("ACL, through mlgo's agent"),
    ACL_BENCHMARKS: Terms("ACL's benchmark programs"),
    BENCH_FILE: Terms(
        "your own kernels, through a bench file",
        file="the picker",
        baseline="your default candidate",
        default_is="the first valid candidate of the bench file",
        layer="shape",
    ),
    TRITON: Terms(
        "your program's Triton kernels", file="the picks", candidate="config", shape="key", layer="key"
    ),
}


class Remedy(Enum):
    """What may yet give a gain, where a race showed none."""

    MORE_TIME = auto()
    MORE_CANDIDATES = auto()
    TUNE_AGAIN = auto()


@dataclass(frozen=True, slots=True)
class Statement:
    headline: str
    brief: str  # the headline's finding alone, for a list of networks
    times: str = ""
    cautions: Sequence[str] = ()  # what was left out, or lost
    context: Sequence[str] = ()  # what the file does, and what it was compared with
    why: str = ""  # there is no clear gain
    remedy: Remedy | None = None
    details: Sequence[str] = ()

    @property
    def essentials(self) -> list[str]:
        return list(filter(None, (self.headline, self.times, *self.cautions, *self.context, self.why)))

    @property
    def sentences(self) -> list[str]:
        return [*self.essentials, *self.details]


def terms_of(setup: Setup) -> Terms:
    return _TERMS.get(setup.bench) or Terms(setup.bench)


def worth_installing(verdicts: Iterable[Verdict]) -> bool:
    """Picks for Triton are, if they work: they save its pauses at any speed."""
    outcomes = {"faster" if x.autotune and x.autotune.race.gain else x.race.outcome for x in verdicts}
    return "faster" in outcomes and "slower" not in outcomes


def state(verdict: Verdict, setup: Setup, terms: Terms | None = None) -> Statement:
    """The verdict in the setup's terms, unless others are given."""
    race, terms = verdict.race, terms or terms_of(setup)
    terms = replace(terms, baseline=_baseline_name(verdict, terms))
    if verdict.autotune:
        return _against_autotune(verdict, verdict.autotune, terms)
    if any(raced.names for raced in race.problems):  # a bench file may be given a network too
        terms = replace(terms, layer="layer")
    why, remedy = _why_no_gain(race, verdict.search, terms)
    return Statement(
        f"For {verdict.network} in {verdict.dtype}, {_claim(race, terms)}.{_coverage(verdict, terms)}",
        _brief(race),
        _times(verdict, terms),
        list(_cautions(verdict, terms)),
        list(_context(verdict, setup, terms)),
        why,
        remedy,
        list(_details(verdict, terms)),
    )


def not_raced(title: str, command: str) -> Statement:
    advice = (
        f"Stored timings chose the trees, so they cannot also score them. To measure the gain: `{command}`"
    )
    return Statement(f"For {title}, the gain is not verified.", "not verified", cautions=[advice])


def autotune_remarks(verdicts: Sequence[tuple[Setup, Verdict]]) -> Iterator[str]:
    """What goes under the table of a Triton program's kernels."""
    for setup, verdict in verdicts:
        if not (verdict.autotune and verdict.autotune.race.gain):
            yield state(verdict, setup).headline
        yield from (f"{verdict.network}: {line}" for line in _left_out_lines(verdict, "key"))
    yield from autotune.too_few_keys([verdict for _, verdict in verdicts])
    if races := [verdict.autotune for _, verdict in verdicts if verdict.autotune]:
        yield autotune.savings(races)


def _against_autotune(verdict: Verdict, found: AgainstAutotune, terms: Terms) -> Statement:
    race, details = found.race, []
    if race.gain:
        speed = f"{autotune.share(race.gain)} of the speed of autotune's winners"
        claim = f"have {speed}, on {autotune.raced_on(found)}"
    else:
        claim = f"{'do not work' if race.outcome == 'slower' else 'are not verified'}: {race.reason}"
    if verdict.race != race and (gain := verdict.race.gain):
        details = [f"On all the keys that were met, against {terms.baseline}: {_finding(gain)}."]
    return Statement(
        f"For {verdict.network} in {verdict.dtype}, the picks {claim}.",
        f"{percent(race.gain.ratio)} of autotune's speed" if race.gain else _brief(race),
        cautions=[*_left_out_lines(verdict, "key"), *autotune.too_few_keys([verdict])],
        context=[autotune.savings([found])],
        remedy=None if found.passes else Remedy.MORE_TIME,
        details=details,
    )


def _baseline_name(verdict: Verdict, terms: Terms) -> str:
    if _against_acl(verdict):
        return OWN_CHOICE
    if verdict.baseline_is_single:
        return f"the best single {terms.candidate}"
    return terms.baseline


def baseline_title(verdict: Verdict, race: RaceResult) -> str:
    """What a bar or a column calls the baseline of one of a verdict's races."""
    if verdict.autotune and verdict.autotune.race == race:
        return "Autotune"
    return (
        "ACL's own" if _against_acl(verdict) else "Best single" if verdict.baseline_is_single else "Default"
    )


def _against_acl(verdict: Verdict) -> bool:
    return any(raced.baseline == ACL_DEFAULT for raced in verdict.race.problems)


def _with_interval(gain: Gain, words: str = "") -> str:
    if not (gain.low and gain.high):
        return ratio(gain.ratio)
    digits = 3 if 1e-6 < gain.high - gain.low < 0.01 else 2  # so that the interval's two ends differ
    return f"{gain.ratio:.{digits}f}x ({words}{gain.low:.{digits}f}x to {gain.high:.{digits}f}x)"


def _finding(gain: Gain) -> str:
    """A gain in a few words, such as `slower, 0.69x (0.68x to 0.70x)`."""
    return f"{'no clear gain' if gain.outcome == 'same' else gain.outcome}, {_with_interval(gain)}"


def _brief(race: RaceResult) -> str:
    if race.gain:
        return _finding(race.gain)
    return "a choice fails" if race.outcome == "slower" else "not verified"


def _claim(race: RaceResult, terms: Terms) -> str:
    if not race.gain:
        lead = f"{terms.file} does not work" if race.outcome == "slower" else "the gain is not verified"
        return f"{lead}: {race.reason}"
    lead = "there is no clear gain over" if race.outcome == "same" else f"{terms.file} is {race.outcome} than"
    return f"{lead} {terms.baseline}: {_with_interval(race.gain, '95 % interval ')}"


def _times(verdict: Verdict, terms: Terms) -> str:
    race = verdict.race
    if not (race.baseline_us and race.file_us):
        return ""
    calls = sum(raced.count for raced in race.problems if raced.gain)
    subject = count(calls, "GEMM" if race.problems[0].problem.keys.sizes else "call")
    if verdict.layers:
        bare = f" and {count(calls - verdict.layers, 'bare GEMM')}" if calls > verdict.layers else ""
        subject = count(verdict.layers, "whole layer") + bare
    source = f"over {race.rounds} fresh rounds" if race.rounds > 1 else "by the table"
    return (
        f"Time of its {subject}, {source}: {duration(race.baseline_us)} with {terms.baseline}, "
        f"{duration(race.file_us)} with {terms.file}."
    )


def _left_out(verdict: Verdict) -> list[LeftOut]:
    """The layers that no total counts. One that runs at several sizes is still one layer."""
    layers = list(verdict.left_out)
    for raced in verdict.race.problems:
        if raced.baseline_failure:
            reason = f"the baseline gave {raced.baseline_failure}"
            layers += (LeftOut(name, reason) for name in raced.names or [shape(raced.problem)])
    return list(dict.fromkeys(layers))


def _coverage(verdict: Verdict, terms: Terms) -> str:
    """What the gain leaves out. A missing GEMM could change it; a layer that runs as none could not."""
    left_out = _left_out(verdict)
    layers, gemms = len(left_out), sum(layer.omission is not Omission.NO_GEMM for layer in left_out)
    if not (layers and verdict.race.gain):
        return ""
    if not gemms:
        return f" That leaves out {count(layers, 'layer')} with no GEMM."
    if terms.layer != "layer":
        return f" That leaves out {count(layers, terms.layer)}."
    others = f", and {layers - gemms:,} with none" if layers > gemms else ""
    return f" That is only part of the network: it leaves out {count(gemms, 'layer')} with a GEMM{others}."


def _left_out_lines(verdict: Verdict, noun: str) -> Iterator[str]:
    by_reason = defaultdict(list)
    for layer in _left_out(verdict):
        by_reason[layer.reason].append(layer.name)
    for reason, names in by_reason.items():
        yield f"Left out: {count(len(names), noun)} ({first_few(names, _NAMED)}): {reason}."


def _cautions(verdict: Verdict, terms: Terms) -> Iterator[str]:
    race, file = verdict.race, terms.file.capitalize()
    yield from _left_out_lines(verdict, terms.layer)
    if surprises := verdict.surprises:
        yield (
            f"On {count(len(surprises), 'layer')} ({first_few(surprises, _NAMED)}), ACL runs other kernels "
            "with the file than mlgo expects of its trees. Profile the whole network before you deploy it."
        )
    if verdict.ignored:
        yield f"{file} has no usable answer for {count(verdict.ignored, 'shape')}, so {terms.baseline} runs."
    if race.gain and (losers := [raced for raced in race.problems if raced.loses]):
        yield f"{file} is slower on {count(len(losers), 'shape')}, {_worst(losers)}."


def _worst(losers: Sequence[RacedProblem]) -> str:
    worst = min(losers, key=lambda raced: raced.gain.ratio if raced.gain else 0)
    sizes = f"{worst.problem.keys} = {shape(worst.problem)}"
    name = f"{worst.names[0]} ({sizes})" if worst.names else sizes
    return f"at worst {ratio(worst.gain.ratio) if worst.gain else 'a failure'} on {name}"


def _context(verdict: Verdict, setup: Setup, terms: Terms) -> Iterator[str]:
    race = verdict.race
    if not race.gain:
        return
    if (whole := verdict.whole) and whole.fixed_layers:
        yield (
            f"Over all {count(verdict.layers + whole.fixed_layers, 'timed layer')}, the "
            f"{'speed' if whole.gain.outcome == 'slower' else 'gain'} is {_with_interval(whole.gain)}, "
            f"since {duration(whole.fixed_us)} goes to {count(whole.fixed_layers, 'layer')} that no file "
            "can change."
        )
    if verdict.whole:
        yield "Only convolutions and dense layers are timed: not pooling, additions or other operators."
    yield _changes(race, terms)
    if verdict.challenge:
        yield from _challenge(verdict.challenge, terms)
    if _single_wins(race):
        yield from _single(verdict, terms)
    if setup.reader == "acl" and not _against_acl(verdict):
        yield f"{OWN_CHOICE} was not timed."
    if race.rounds == 1:
        flattery = f"If its times chose the trees, their noise flatters {terms.file}."
        yield f"A table cannot be timed afresh. {flattery}"


def _challenge(challenge: Challenge, terms: Terms) -> Iterator[str]:
    """What became of the new choices."""
    rival = f"{terms.file} as it was" if challenge.had_trees else terms.baseline
    new = f"New choices for {count(challenge.changes, 'shape')}"
    if challenge.changes and (gain := challenge.gain):
        if not challenge.adopted:
            yield f"{new} were not taken. Against {rival}, they ran at {_with_interval(gain)}."
        elif challenge.had_trees:
            yield f"{new} were taken. Against {rival}, the gain is {_with_interval(gain)}."
    elif challenge.had_trees:
        yield "Its choices for this network are as they were."
    if challenge.withdrawn and challenge.adopted:
        yield f"On {count(challenge.withdrawn, 'shape')}, the race did not bear out the new choice."


def _why_no_gain(race: RaceResult, search: Search | None, terms: Terms) -> tuple[str, Remedy | None]:
    """The reason, unless the headline has it, and what to do."""
    if race.outcome == "faster":
        return "", None
    if race.outcome == "slower" or not race.gain:
        return "", Remedy.MORE_TIME if race.stop is Stop.OUT_OF_TIME else Remedy.TUNE_AGAIN
    if not search:
        return "No timings of these shapes are stored, so tuning them may find a gain.", Remedy.TUNE_AGAIN
    if search.tried < _FEW * search.offered:
        tried = f"{search.tried:,} of {count(search.offered, 'candidate')}"
        return f"Only {tried} could be built and timed: give a larger --budget.", Remedy.MORE_TIME
    if search.noise and min(search.noise, search.headroom - 1) > _SLIGHT:
        return (
            f"The device is too noisy to tell, since timings scatter by {search.noise:.0%}: stop other work, "
            "or give a larger --budget.",
            Remedy.MORE_TIME,
        )
    if search.headroom > 1 / CLEAR_LOSS:
        room = f"The stored timings promise up to {ratio(search.headroom)}"
        return f"{room}, but the race did not bear that out.", Remedy.MORE_TIME
    near = f"{terms.baseline} is already within {search.headroom - 1:.1%} of the best"
    return f"By the stored timings, {near}.", Remedy.MORE_CANDIDATES


def _changes(race: RaceResult, terms: Terms) -> str:
    """What the file changes, with its most common config in words."""
    changed = Counter(raced.candidate for raced in race.problems if raced.candidate != raced.baseline)
    if not changed:
        return f"{terms.file.capitalize()} keeps {terms.baseline} on every shape."
    ((label, _),) = changed.most_common(1)
    words = f",\nwhich {describe_config(config)}" if (config := from_label(label)) else ""
    shapes = f"{changed.total():,} of {count(len(race.problems), 'shape')}"
    how = "most often to" if len(changed) > 1 else "to"
    return f"{terms.file.capitalize()} changes {shapes}, {how} {label}{words}."


def _details(verdict: Verdict, terms: Terms) -> Iterator[str]:
    race = verdict.race
    if not race.gain:
        return
    if verdict.programs:
        without, loaded = verdict.programs
        yield f"At start-up, ACL builds {count(loaded, 'kernel')} with the file, and {without} without."
    if not _single_wins(race):
        yield from _single(verdict, terms)
    yield from _unseen(verdict, terms)
    baselines = {raced.baseline for raced in race.problems}
    named = f": {min(baselines)}" if len(baselines) == 1 else ""
    if verdict.baseline_is_single:
        yield f"A table has no default, so its best single candidate stands in{named}."
    elif not _against_acl(verdict):
        yield f"The default is {terms.default_is}{named}."


def _unseen(verdict: Verdict, terms: Terms) -> Iterator[str]:
    if not (unseen := verdict.unseen):
        return
    shapes = f"{count(len(unseen.problems), 'shape')} that training never saw"
    if verdict.mended:  # those shapes have now changed the file, so they cannot also score it
        kept = f"{terms.file} keeps {terms.baseline} near there"
        yield f"The trees lost on {verdict.mended} of {shapes}, so {kept}."
    else:
        yield f"On {shapes}, {_claim(unseen, terms)}."
    if losers := [raced for raced in unseen.problems if raced.loses]:
        remedy = "" if verdict.baseline_is_single else " `mlgo tune` mends that."
        yield f"It loses on {len(losers)} of them, {_worst(losers)}.{remedy}"


def _single_wins(race: RaceResult) -> bool:
    """Whether a user would do better with one candidate for all shapes, and no trees."""
    return race.gain_over_single is not None and race.gain_over_single.outcome == "slower"


def _single(verdict: Verdict, terms: Terms) -> Iterator[str]:
    race = verdict.race
    if not (gain := race.gain_over_single) or verdict.baseline_is_single:
        return
    if race.single_loses:
        yield f"The stored timings favour {race.single}, but in the race it was slower than {terms.baseline}."
    elif any(raced.baseline != race.single for raced in race.problems):
        finding = "has no clear gain" if gain.outcome == "same" else f"is {gain.outcome}"
        figure = _with_interval(gain)
        yield f"Against the best single candidate, {race.single}, {terms.file} {finding}: {figure}."
    elif _against_acl(verdict):
        yield f"No single candidate is known to beat {OWN_CHOICE}."
    else:
        yield "The default is also the best single candidate."


def plain_verdict(setup: Setup, verdict: Verdict) -> dict[str, object]:
    """A verdict as plain data, for `--json` and for Python."""
    race, challenge, whole = verdict.race, verdict.challenge, verdict.whole
    return {
        "dtype": verdict.dtype,
        "network": verdict.network,
        "device": setup.device,
        "single": race.single,
        "gain_over_single": race.gain_over_single and race.gain_over_single.ratio,
        **_race(race),
        "passes": verdict.passes,
        "challenge": challenge
        and {"changes": challenge.changes, "withdrawn": challenge.withdrawn, "taken": challenge.adopted}
        | _gain(challenge),
        "layers": verdict.layers,
        "whole": whole and {"fixed_layers": whole.fixed_layers, "fixed_us": whole.fixed_us} | _gain(whole),
        "kernels_built": verdict.programs and dict(zip(("baseline", "file"), verdict.programs, strict=True)),
        "surprises": list(verdict.surprises),
        "left_out": [{"name": layer.name, "reason": layer.reason} for layer in verdict.left_out],
        "unseen": verdict.unseen and _race(verdict.unseen) | {"mended": verdict.mended},
    } | ({"kernel": setup.kernel, "autotune": _autotune(verdict.autotune)} if verdict.autotune else {})


def _autotune(found: AgainstAutotune) -> dict[str, object]:
    counts = {name: getattr(found, name) for name in ("left_out", "keys", "configs", "compiled", "picked")}
    return _race(found.race) | counts | {"saved_s": found.configs * autotune.CONFIG_S}


def _race(race: RaceResult) -> dict[str, object]:
    return {
        "verdict": race.outcome,
        "reason": race.reason or None,
        **_gain(race),
        "rounds": race.rounds,
        "problems": list(map(_problem, race.problems)),
    }


def _problem(raced: RacedProblem) -> dict[str, object]:
    return {
        **raced.problem.values,
        "count": raced.count,
        "candidate": raced.candidate,
        "baseline": raced.baseline,
        "baseline_us": raced.baseline_us,
        "file_us": raced.file_us,
        **_gain(raced),
    }


def _gain(result: RaceResult | RacedProblem | Challenge | WholeNetwork) -> dict[str, object]:
    gain = result.gain
    return {"gain": gain and gain.ratio, "low": gain and gain.low, "high": gain and gain.high}
