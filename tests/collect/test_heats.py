"""Heats, on a simulated device whose speed moves and whose true times are known."""

import math
import random
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import groupby

import pytest

from mlgo import Problem
from mlgo.collect.collect import collect
from mlgo.learn.train import train
from mlgo.store.records import Usage
from tests.collect.simulated import DEFAULT, LABELS, Simulated, problems, true_us

PROBLEMS = problems(12)


class Moody(Simulated):
    """Its speed changes, by up to a factor of four, whenever it turns to another heat."""

    def __init__(self, **options):
        super().__init__(slowdown=lambda _: random.Random(self.number()).uniform(1, 4), **options)
        self.numbers = {}

    def number(self):
        return self.numbers.setdefault(self.asked[-1].heat, len(self.numbers))


def device(true_us, **options):
    bench = Simulated(own_time=True, cell_s=0.01, **options)
    bench.true_us = true_us
    return bench


def fields(bench):
    """The candidates of each problem's heats, in order."""
    found = defaultdict(list)
    for (problem, _), heat in groupby(bench.asked, lambda request: (request.problem, request.heat)):
        found[problem].append([request.candidate for request in heat])
    return found


def assert_true_ratios(store):
    for problem, row in store.table(1).times.items():
        wanted = {label: true_us(problem, label) / true_us(problem, DEFAULT) for label in row}
        assert {label: time_us / row[DEFAULT] for label, time_us in row.items()} == pytest.approx(wanted)


def test_every_heat_is_unbroken_shuffled_and_has_the_baseline(store):
    collect(bench := Simulated(noise=0.05), store, PROBLEMS, level="exhaustive")
    heats = [heat for own in fields(bench).values() for heat in own]
    assert len(heats) == len({request.heat for request in bench.asked})
    assert all(heat.count(DEFAULT) == 1 for heat in heats)
    assert 0.1 < sum(heat[0] == DEFAULT for heat in heats) / len(heats) < 0.5
    assert {cell.heat for cell in store.results(1)} == {request.heat for request in bench.asked}


def test_a_change_of_speed_between_heats_drops_out(store):
    summary = collect(Moody(), store, PROBLEMS, level="exhaustive")
    assert_true_ratios(store)
    assert summary.noise.timing < 1e-6 < 0.2 < summary.noise.pace


def test_a_run_resumed_at_another_speed_adds_to_the_first(store):
    collect(Simulated(), store, PROBLEMS, max_measurements=50)
    collect(Simulated(slowdown=lambda _: 1.5), store, PROBLEMS, max_measurements=70)
    collect(Simulated(slowdown=lambda _: 0.8), store, PROBLEMS, level="exhaustive")
    assert_true_ratios(store)


def test_the_noise_is_that_of_a_timing_and_not_of_the_device(store):
    collect(Moody(noise=0.02), store, PROBLEMS, level="exhaustive")
    assert store.table(1).noise == pytest.approx(0.02, rel=0.25)


def test_a_baseline_that_fails_gives_way_to_one_that_has_run(store):
    bench = Moody(fault=lambda _, request: request.candidate == DEFAULT)
    collect(bench, store, PROBLEMS, level="rapid")
    known = {problem: row.keys() - {DEFAULT} for problem, row in store.table(1).times.items()}
    bench.asked.clear()
    collect(bench, store, PROBLEMS, level="exhaustive")
    for problem, heats in fields(bench).items():
        assert DEFAULT not in heats[0]
        assert known[problem].intersection(heats[0])


def test_the_field_halves_towards_the_front(store):
    """The noise is too great to rule any candidate out in the time, so only the halving spares some."""
    bench = device(lambda _, label: 100 * 1.01 ** LABELS[::-1].index(label), noise=0.4)
    collect(bench, store, {Problem(8, 8, 8): Usage()}, level="exhaustive", seconds=2, is_network=True)
    heats = sorted(Counter(request.candidate for request in bench.asked).values(), reverse=True)
    assert len(heats) == len(LABELS)
    assert heats[2] > 2 * heats[12]


@pytest.mark.parametrize(("noise", "most"), [(0.002, 8), (0.02, 128)])
def test_a_tie_ends_sooner_on_a_quiet_device(store, noise, most):
    bench = device(lambda *_: 100, noise=noise)
    assert collect(bench, store, PROBLEMS, level="rapid", seconds=600, is_network=True).complete
    assert most / 8 < max(map(len, fields(bench).values())) <= most


def test_time_goes_by_a_problems_share_of_the_network(store):
    often, once = Problem(8, 8, 8), Problem(9, 9, 9)
    network = {often: Usage(8), once: Usage(1)} | {Problem(m, 8, 8): Usage(4) for m in range(10, 30)}
    collect(
        bench := device(lambda *_: 100, noise=0.2), store, network, level="rapid", seconds=30, is_network=True
    )
    timings = Counter(request.problem for request in bench.asked)
    assert timings[often] > 4 * timings[once]


def test_the_best_single_candidate_is_in_every_problems_last_heat(store):
    def times(problem, label):
        """The last candidate is best on all but one problem, where it is only fair."""
        return (130 if problem == min(PROBLEMS) else 50) if label == LABELS[-1] else 100

    collect(bench := device(times, noise=0.02), store, PROBLEMS, seconds=600, is_network=True)
    assert all(LABELS[-1] in heats[-1] for heats in fields(bench).values())


def test_a_winner_whose_one_run_was_disturbed_gets_another_on_a_noisy_device(store):
    class Disturbed(Simulated):
        def result(self, request):
            timing, asked = super().result(request), [r.candidate for r in self.asked]
            spoilt = request.candidate == LABELS[5] and asked.count(LABELS[5]) == 1
            return replace(timing, time_us=timing.time_us * 5) if spoilt else timing

    bench = Disturbed(noise=0.15, own_time=True, cell_s=0.01)
    bench.true_us = lambda _, label: 70 if label == LABELS[5] else 100
    collect(
        bench, store, {(problem := Problem(8, 8, 8)): Usage()}, level="rapid", seconds=60, is_network=True
    )
    assert train(store.table(1))[0].choose(problem) == LABELS[5]


def test_each_winner_is_pinned_as_it_is_though_the_tree_can_prove_nothing(store):
    def times(problem, label):
        return 94 if label == LABELS[1 + problem.k % 5] else 100

    bench = device(times, noise=0.08, slowdown=lambda count: 1.5 + 0.4 * math.sin(count / 200))
    collect(bench, store, PROBLEMS, level="rapid", seconds=60, is_network=True)
    (entry,) = train(store.table(1))
    assert [times(problem, entry.choose(problem)) for problem in PROBLEMS] == [94] * len(PROBLEMS)
