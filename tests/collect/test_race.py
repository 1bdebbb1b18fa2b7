"""The race, on a device whose true times are known."""

import math
from collections import Counter
from dataclasses import replace

import pytest

from mlgo.benches.base import DeviceLostError
from mlgo.collect.race import Lineup, Race
from mlgo.store.records import Usage
from mlgo.store.verdicts import Stop
from tests.collect.simulated import DEFAULT, LABELS, Simulated, problems, true_us

PROBLEMS = sorted(problems(6))
LINEUPS = [
    Lineup(problem, Usage(count), DEFAULT, min(LABELS, key=lambda label: true_us(problem, label)))
    for count, problem in enumerate(PROBLEMS, 1)
]


def total_us(pick):
    return sum(lineup.usage.count * true_us(lineup.problem, pick(lineup)) for lineup in LINEUPS)


TRUE_GAIN = total_us(lambda _: DEFAULT) / total_us(lambda lineup: lineup.choice)


def raced(bench, lineups=LINEUPS, single=None, enough=math.inf, deadline=math.inf):
    race = Race(bench, lineups, single, seed=0)
    race.run(enough, deadline, lambda _: None)
    return race.result()


def test_totals_count_every_call_and_a_quiet_race_ends_early():
    result = raced(Simulated(), single=LABELS[5])
    assert (result.rounds, result.outcome) == (8, "faster")
    assert [result.gain.low, result.gain.ratio, result.gain.high] == pytest.approx([TRUE_GAIN] * 3)
    assert result.baseline_us == pytest.approx(sum(x.count * x.baseline_us for x in result.problems))
    assert result.single_us == pytest.approx(total_us(lambda _: LABELS[5]))
    assert result.gain_over_single.ratio == pytest.approx(result.single_us / result.file_us)


def test_a_noisy_race_goes_on_until_its_interval_is_narrow():
    result = raced(Simulated(noise=0.04))
    assert 8 < result.rounds < 100
    assert result.gain.high / result.gain.ratio <= 1.01


def test_the_interval_of_a_short_race_holds_the_truth_19_times_in_20():
    gains = [raced(Simulated(noise=0.15, seed=seed), enough=0).gain for seed in range(400)]
    assert 0.92 <= sum(gain.low <= TRUE_GAIN <= gain.high for gain in gains) / 400 <= 0.98


def test_a_warming_device_favours_nobody():
    equal = type("Equal", (Simulated,), {"true_us": staticmethod(lambda problem, _: 100)})
    bench = equal(slowdown=lambda count: 1.03**count)
    result = raced(bench, [Lineup(problem, Usage(), DEFAULT, LABELS[1]) for problem in PROBLEMS])
    assert result.gain.ratio == pytest.approx(1, abs=0.012)
    leaders = Counter(request.candidate for request in bench.asked[::2])
    assert min(leaders[DEFAULT], leaders[LABELS[1]]) > len(bench.asked) / 8


def test_the_same_code_is_timed_once_and_cannot_differ():
    class Clamping(Simulated):
        def inspection(self, problem, candidates):
            forms = dict.fromkeys(candidates, "one form")
            return replace(super().inspection(problem, candidates), forms=forms)

    bench = Clamping(noise=0.2)
    result = raced(bench, single=LABELS[5])
    assert (result.gain.low, result.gain.high, result.outcome) == (1, 1, "same")
    assert len(bench.asked) == result.rounds * len(PROBLEMS)


def test_too_short_a_budget_is_the_reason():
    result = raced(Simulated(cell_s=0.01, own_time=True), deadline=0.2)
    assert (result.gain, result.outcome, result.stop) == (None, "same", Stop.OUT_OF_TIME)
    assert "an interval needs 3" in result.reason


def unplugged(count, _):
    if count > 60:
        raise DeviceLostError("it was unplugged")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (unplugged, "unplugged"),
        (lambda count, _: count > 60, "and then gave run-failed"),
        (lambda *_: 1, "no problem"),
    ],
)
def test_a_device_that_fails_gives_no_gain_however_many_rounds_it_ran(fault, cause):
    result = raced(Simulated(fault=fault))
    assert (result.gain, result.outcome, result.stop) == (None, "same", None)
    assert "Sim failed during the race" in result.reason
    assert cause in result.reason


def test_a_choice_that_fails_makes_the_file_slower():
    broken = next(lineup for lineup in LINEUPS if lineup.choice != DEFAULT)
    result = raced(Simulated(fault=lambda _, r: (r.problem, r.candidate) == (broken.problem, broken.choice)))
    assert (result.gain, result.outcome) == (None, "slower")
    assert f"{broken.choice} on {broken.problem}: run-failed" in result.reason


def test_a_problem_whose_baseline_never_runs_is_left_out_and_so_is_a_single_that_fails():
    def fault(_, request):
        return request.problem == PROBLEMS[0] or (request.problem, request.candidate) == (
            PROBLEMS[1],
            LABELS[-1],
        )

    result = raced(Simulated(fault=fault), single=LABELS[-1])
    assert result.baseline_us == pytest.approx(total_us(lambda _: DEFAULT) - true_us(PROBLEMS[0], DEFAULT))
    assert (bool(result.problems[0].baseline_failure), result.single, result.gain_over_single) == (
        True,
        None,
        None,
    )


def challenged(bench, lineups, rounds=10):
    race = Race(bench, lineups, None, seed=0)
    race.run(math.inf, math.inf, lambda _: race.rounds >= rounds and setattr(bench, "now", math.inf))
    return race


def test_a_choice_gives_way_to_the_incumbent_or_the_baseline_whichever_is_faster():
    bench, (new, old) = Simulated(own_time=True), LABELS[1:3]
    times = dict(zip(PROBLEMS, [(1, 2, 3), (2, 1, 3), (2, 3, 1), (3, 2, 1), (1, 1, 1)], strict=False))
    bench.true_us = lambda problem, label: times[problem][[new, old, DEFAULT].index(label)]
    race = challenged(bench, [Lineup(problem, Usage(), DEFAULT, new, old) for problem in times])
    assert race.withdrawals() == {PROBLEMS[1]: old, PROBLEMS[2]: DEFAULT, PROBLEMS[3]: DEFAULT}
    assert race.gain_over_incumbent(race.withdrawals()).ratio == pytest.approx(9 / 5)
    assert (race.result(race.withdrawals()).file_us, race.incumbents_result({}).file_us) == pytest.approx(
        (5, 9)
    )


def test_withdrawing_the_unlucky_does_not_flatter_the_rest():
    bench, many = Simulated(noise=0.2, own_time=True), problems(3000)
    bench.true_us = lambda *_: 1
    race = challenged(bench, [Lineup(problem, Usage(), DEFAULT, LABELS[1], DEFAULT) for problem in many], 5)
    result = race.result(withdrawn := race.withdrawals())
    assert len(withdrawn) > 40
    # Scored on the rounds that withdrew them, these would seem to have run as fast as the baseline.
    assert result.file_us > sum(problem.file_us for problem in result.problems) * 1.001
