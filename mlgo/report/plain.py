"""A verdict as plain data, for `--json` and for Python."""

from mlgo.timings.setup import Setup
from mlgo.timings.verdicts import RacedProblem, RaceResult, Verdict


def plain_verdict(setup: Setup, verdict: Verdict) -> dict[str, object]:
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
        "surprises": list(verdict.surprises),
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
