import numpy as np

from mlgo import Problem
from mlgo.gemm.config import Candidate
from mlgo.learn.completion import estimate
from tests.collect import simulated

PROBLEMS = [Problem(2**power, 64, 64) for power in range(12)]
LABELS = list(map(Candidate, ("thin", "wide", "poor")))
# "thin" wins below 64 rows, and the problems' own times span three decades.
TIMES = np.array([[p.m * t for t in ((1, 1.5, 3) if p.m < 64 else (1.5, 1, 3))] for p in PROBLEMS])


def test_unmeasured_problems_follow_their_neighbours():
    times = TIMES.copy()
    times[[1, 10]] = np.nan
    guess = estimate(PROBLEMS, LABELS, times)
    assert [guess.regret[row].argsort().tolist() for row in (1, 10)] == [[0, 1, 2], [1, 0, 2]]
    assert np.array_equal(guess.std > 0, np.isnan(times))


def test_a_row_with_only_a_loser_expects_a_gain():
    times = TIMES.copy()
    times[2, :2] = np.nan
    assert estimate(PROBLEMS, LABELS, times).regret[2, 0] < -0.3


def test_the_std_is_highest_for_a_candidate_never_tried():
    times = TIMES.copy()
    times[:, 2] = times[3] = np.nan
    assert estimate(PROBLEMS, LABELS, times).std[3].argmax() == 2


def test_failures_lose_and_nothing_known_is_no_error():
    times = TIMES.copy()
    times[:, 0], times[4], times[5] = np.inf, np.nan, np.inf
    assert estimate(PROBLEMS, LABELS, times).regret[4].argmax() == 0
    assert np.isfinite(estimate(PROBLEMS, LABELS, TIMES * np.nan).regret).all()


def test_many_problems_are_estimated_through_a_few_much_as_they_are_exactly():
    problems = list(simulated.problems(500))
    times = np.array([[simulated.true_us(p, label) for label in simulated.LABELS] for p in problems])
    times[np.random.default_rng(0).random(times.shape) < 0.8] = np.nan
    rough = estimate(problems, simulated.LABELS, times)
    exact = estimate(problems, simulated.LABELS, times, landmarks=500)
    assert 0 < np.abs(rough.regret - exact.regret).mean() < 0.01
    assert np.abs(rough.std - exact.std).mean() < 0.1 * exact.std.mean()
