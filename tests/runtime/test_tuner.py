"""The tuner of one problem, on a bench whose launches have known times."""

import math
from dataclasses import replace

import pytest

from mlgo import Problem
from mlgo.runtime.tuner import ProblemTuner
from mlgo.timings.store import Store
from tests.collect.simulated import LABELS, Simulated, true_us

PROBLEM = Problem(64, 64, 64)
WINNER = min(LABELS, key=lambda label: true_us(PROBLEM, label))


class Launching(Simulated):
    """A launch multiplies the time by each of its factors in turn, and then by the last."""

    def __init__(self, **factors):
        super().__init__()
        self.factors = {"derived": [1]} | factors

    def launches(self, problem, candidate, level):
        return list(self.factors)

    def result(self, request):
        timing, factors = super().result(request), self.factors[request.launch or "derived"]
        return replace(timing, time_us=timing.time_us * (factors.pop(0) if factors[1:] else factors[0]))


def tuned(bench, folder):
    with Store(folder / "tuning.db", write=True) as store:
        return ProblemTuner(bench, store, PROBLEM, "exhaustive").run(math.inf)


def test_the_fastest_launch_of_the_fastest_config_wins(tmp_path):
    result = tuned(Launching(slow=[2], good=[0.9], best=[0.5], fair=[0.8], close=[0.97]), tmp_path)
    assert (result.candidate, result.launch, result.complete) == (WINNER, "best", True)
    assert result.time_us == pytest.approx(true_us(PROBLEM, WINNER) / 2)


@pytest.mark.parametrize("factors", [[0.99], [0.5, 1.1]], ids=["within the noise", "lucky once"])
def test_the_derived_launch_stays_unless_it_is_clearly_beaten(tmp_path, factors):
    assert tuned(Launching(rival=factors), tmp_path).launch is None


def test_a_bench_with_no_launches_is_tuned_all_the_same(tmp_path):
    result = tuned(Simulated(), tmp_path)
    assert (result.candidate, result.launch, result.complete) == (WINNER, None, True)
