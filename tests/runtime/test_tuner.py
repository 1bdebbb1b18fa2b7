"""The tuner of one problem, on a bench whose launches have known times."""

import math
from dataclasses import replace

import pytest

from mlgo import MlgoError, Problem
from mlgo.benches.base import Request
from mlgo.runtime.search import LaunchSearch, ProblemTuner, time_shortlist
from mlgo.store.records import SearchResult
from mlgo.store.store import Store
from tests.collect.simulated import LABELS, Simulated, true_us

PROBLEM = Problem(64, 64, 64)
WINNER = min(LABELS, key=lambda label: true_us(PROBLEM, label))
# The runner-up is about 6 % behind. At this noise, a single heat misses the winner about one time in four.
NOISE, SEEDS, MOST = 0.04, range(40), 36


class Tunable(Simulated):
    """The simulated device, with what the tuner asks of our kernels' bench. Each cell takes 50 ms."""

    def __init__(self, *, wait_s=0.0, **options):
        super().__init__(own_time=True, cell_s=0.05, **options)
        self.wait_s = wait_s

    def prepare(self, problems, candidates, until=0):
        pass

    def launches(self, problem, candidate, level):
        return []

    def build_wait_s(self, request):
        return self.wait_s


class Launching(Tunable):
    """A launch multiplies the time by each of its factors in turn, and then by the last."""

    def __init__(self, noise=0.0, seed=0, **factors):
        super().__init__(noise=noise, seed=seed)
        self.factors = {"derived": [1]} | factors

    def launches(self, problem, candidate, level):
        return list(self.factors)

    def result(self, request):
        timing, factors = super().result(request), self.factors[request.launch or "derived"]
        return replace(timing, time_us=timing.time_us * (factors.pop(0) if len(factors) > 1 else factors[0]))


def tuned(bench, folder, problem=PROBLEM, budget=math.inf, leads=(), winners=None):
    """Tune a problem. `winners` are those of the problems that were tuned before."""
    searches = {p: SearchResult(label, None, 1.0, "rapid", True) for p, label in (winners or {}).items()}
    with Store(folder / "tuning.db", write=True) as store:
        return ProblemTuner(bench, store, problem, "exhaustive", leads, searches).run(budget, bench.clock())


def test_the_fastest_launch_of_the_fastest_config_wins(tmp_path):
    result = tuned(Launching(slow=[2], good=[0.9], best=[0.5], fair=[0.8], close=[0.97]), tmp_path)
    assert (result.candidate, result.launch, result.complete) == (WINNER, "best", True)
    assert result.time_us == pytest.approx(true_us(PROBLEM, WINNER) / 2)


@pytest.mark.parametrize("factors", [[0.99], [0.5, 1.1]], ids=["within the noise", "lucky once"])
def test_the_derived_launch_stays_unless_it_is_clearly_beaten(tmp_path, factors):
    assert tuned(Launching(rival=factors), tmp_path).launch is None


def test_a_launch_that_there_is_no_time_to_repeat_is_not_believed():
    bench = Launching(lucky=[0.5, 1.1])
    search = LaunchSearch(bench, Request(PROBLEM, WINNER), "derived", {})
    assert search.run(["lucky"], deadline=0.09) == (None, False)
    assert search.standings.heats == {"derived": 1, "lucky": 1}


def test_on_a_noisy_device_close_configs_meet_again_until_the_fastest_wins(tmp_path_factory):
    benches = [Tunable(noise=NOISE, seed=seed) for seed in SEEDS]
    winners = [tuned(bench, tmp_path_factory.mktemp("seed"), budget=1000).candidate for bench in benches]
    assert winners.count(WINNER) >= MOST


def test_on_a_noisy_device_a_shortlist_meets_again_until_the_fastest_wins():
    *shortlist, answer = sorted(LABELS, key=lambda label: true_us(PROBLEM, label))[:4]
    benches = [Tunable(noise=NOISE, seed=seed) for seed in SEEDS]
    winners = [time_shortlist(bench, PROBLEM, answer, shortlist, math.inf).candidate for bench in benches]
    assert winners.count(WINNER) >= MOST


def test_on_a_noisy_device_close_launches_meet_again_until_the_fastest_wins():
    factors = {"best": [0.9], "good": [0.95], "fair": [0.97], "level": [1.0], "slow": [1.05]}
    benches = [Launching(NOISE, seed, **factors) for seed in SEEDS]
    searches = [LaunchSearch(bench, Request(PROBLEM, WINNER), "derived", {}) for bench in benches]
    winners = [search.run(list(factors), math.inf)[0] for search in searches]
    assert winners.count("best") >= MOST


def test_a_bench_with_no_launches_is_tuned_all_the_same(tmp_path):
    result = tuned(Tunable(), tmp_path)
    assert (result.candidate, result.launch, result.complete) == (WINNER, None, True)


def configs_timed(bench):
    return list(dict.fromkeys(request.candidate for request in bench.asked))


def test_a_budget_stops_a_search_early_and_none_times_every_config(tmp_path):
    result = tuned(early := Tunable(), tmp_path, budget=1000)
    assert (result.candidate, result.complete) == (WINNER, True)
    assert len(configs_timed(early)) < len(LABELS)
    tuned(rest := Tunable(), tmp_path)
    assert {*configs_timed(early), *configs_timed(rest)} == set(LABELS)


def test_a_neighbour_leads_and_its_losers_are_not_timed(tmp_path):
    tuned(Tunable(), tmp_path)
    near = Problem(80, 64, 64)
    result = tuned(bench := Tunable(), tmp_path, near, 1000, [WINNER], {PROBLEM: WINNER})
    assert result.candidate == min(LABELS, key=lambda label: true_us(near, label))
    assert configs_timed(bench)[0] == WINNER
    rivals = set(configs_timed(bench)) - {LABELS[0]}  # the default is always timed
    assert max(true_us(PROBLEM, label) for label in rivals) < 1.25 * true_us(PROBLEM, WINNER)


@pytest.mark.parametrize(("slower", "stays"), [(1.03, True), (1.1, False)])
def test_a_config_in_use_stays_unless_a_new_one_is_worth_its_build(tmp_path, slower, stays):
    in_use, new = LABELS[1:3]
    bench = Tunable()
    bench.true_us = lambda _, label: {new: 100, in_use: 100 * slower}.get(label, 200)
    result = tuned(bench, tmp_path, budget=1000, leads=[in_use], winners={Problem(1, 1, 1): in_use})
    assert result.candidate == (in_use if stays else new)


def test_with_no_time_the_lead_is_timed_and_not_the_default(tmp_path):
    result = tuned(bench := Tunable(), tmp_path, budget=1e-9, leads=[LABELS[-1]])
    assert (result.candidate, result.complete, configs_timed(bench)) == (LABELS[-1], False, LABELS[-1:])


def test_a_budget_stops_a_sweep_of_launches_that_keep_losing(tmp_path):
    bench = Launching(best=[0.5], **{f"slow{number}": [2] for number in range(40)})
    result = tuned(bench, tmp_path, budget=1000)
    assert (result.launch, result.complete) == ("best", True)
    assert len({request.launch for request in bench.asked}) < 20


def test_a_config_that_hung_is_skipped_with_a_budget_and_tried_last_with_none(tmp_path):
    class Hanging(Tunable):
        def result(self, request):
            stall = request.stall(60, 1) if request.candidate == LABELS[2] else None
            return stall or super().result(request)

    tuned(Hanging(), tmp_path, budget=1000)
    tuned(hurried := Hanging(), tmp_path, Problem(80, 64, 64), 1000, [LABELS[2]])
    tuned(thorough := Hanging(), tmp_path, Problem(96, 64, 64))
    assert LABELS[2] not in configs_timed(hurried)
    assert configs_timed(thorough)[-1] == LABELS[2]


def test_a_device_on_which_nothing_runs_leaves_no_mark_on_the_configs(tmp_path):
    with pytest.raises(MlgoError, match="no config ran"):
        tuned(Tunable(fault=lambda *_: True), tmp_path, budget=1000)
    assert tuned(Tunable(), tmp_path, budget=1000).candidate == WINNER


@pytest.mark.parametrize(("size", "explores"), [(64, False), (2048, True)])
def test_after_the_first_search_only_a_slow_product_is_worth_unusual_builds(tmp_path, size, explores):
    bench = Tunable(wait_s=1.0)
    tuned(bench, tmp_path, Problem(size, size, size), 1000, winners={Problem(1, 1, 1): LABELS[0]})
    assert (set(configs_timed(bench)) > set(bench.offer.levels["rapid"])) == explores
