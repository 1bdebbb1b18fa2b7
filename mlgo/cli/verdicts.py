"""How `tune` and `verify` print their verdicts."""

from collections.abc import Sequence

from mlgo.cli.output import print_json, print_text
from mlgo.report.verdict import KEEP, state, worth_installing
from mlgo.timings.setup import Setup
from mlgo.timings.verdicts import RacedProblem, RaceResult, Verdict


def print_verdicts(verdicts: Sequence[tuple[Setup, Verdict]]) -> None:
    several = len({setup for setup, _ in verdicts}) > 1
    paragraphs = [[f"On {setup}:"] * several + state(verdict, setup).sentences for setup, verdict in verdicts]
    if not worth_installing(verdict for _, verdict in verdicts):
        paragraphs.append([KEEP])
    print_text("\n\n".join(map("\n".join, paragraphs)))


def print_verdicts_as_json(verdicts: Sequence[tuple[Setup, Verdict]]) -> None:
    print_json([_verdict(setup, verdict) for setup, verdict in verdicts])


def _verdict(setup: Setup, verdict: Verdict) -> dict[str, object]:
    race = verdict.race
    return {
        "dtype": verdict.dtype,
        "network": verdict.network,
        "device": setup.device,
        "single": race.single,
        "gain_over_single": race.gain_over_single and race.gain_over_single.ratio,
        **_race(race),
        "layers": verdict.layers,
        "kernels_built": verdict.programs and dict(zip(("baseline", "file"), verdict.programs, strict=True)),
        "surprises": verdict.surprises,
        "left_out": [{"name": name, "reason": reason} for name, reason in verdict.left_out],
        "unseen": verdict.unseen and _race(verdict.unseen),
    }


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
        **dict(zip("mnkb", raced.problem.shape, strict=True)),
        "count": raced.count,
        "candidate": raced.candidate,
        "baseline": raced.baseline,
        "baseline_us": raced.baseline_us,
        "file_us": raced.file_us,
        **_gain(raced),
    }


def _gain(result: RaceResult | RacedProblem) -> dict[str, object]:
    gain = result.gain
    return {"gain": gain and gain.ratio, "low": gain and gain.low, "high": gain and gain.high}
