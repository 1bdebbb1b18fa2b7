"""A bench that nothing above it has heard of, through the collector, the farm, the store and the learner."""

from contextlib import closing

import pytest

from mlgo.benches.base import Bench, Description, Inspection, Offer
from mlgo.benches.opening import BenchOpener
from mlgo.benches.pool import LocalCluster, run_farm
from mlgo.collect.collect import collect
from mlgo.gemm.config import LEVELS
from mlgo.learn.train import train
from mlgo.store.records import Timing
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from tests.collect.simulated import LABELS, problems, true_us

PROBLEMS = problems(12)


class Smallest(Bench):
    def describe(self):
        return Description(Setup("new", "1", "", "A new device", "", "new"))

    def inspect(self, cells):
        offer = Offer(LABELS[0], dict.fromkeys(LEVELS, LABELS[:8]))
        return {p: Inspection(None, offer, self.baseline(p), {c: c for c in cells[p]}) for p in cells}

    def baseline(self, problem):
        return LABELS[0]

    def measure(self, requests, deadline):
        for request in requests:
            yield request.answered(Timing(true_us(request.problem, request.candidate)))


class WithRules(Smallest):
    """Its baseline for a large m is not even among its candidates."""

    def __init__(self):
        self.first = {}

    def measure(self, requests, deadline):
        for request in requests:
            self.first.setdefault(request.problem, request.candidate)
        return super().measure(requests, deadline)

    def baseline(self, problem):
        return LABELS[-1] if problem.m > 30 else LABELS[3]


class Opener(BenchOpener):
    def __init__(self, bench):
        self.open = lambda device: bench


def alone(bench, work):
    return work(bench)


def on_a_farm(bench, work):
    with closing(LocalCluster(["0", "1"])) as cluster:
        return run_farm(cluster, Opener(bench), work, pytest.fail)[0]


@pytest.mark.parametrize("run", [alone, on_a_farm])
def test_three_methods_make_a_bench(store, run):
    summary = run(Smallest(), lambda bench: collect(bench, store, PROBLEMS, level="exhaustive"))
    assert (summary.measured, summary.complete) == (8 * len(PROBLEMS), True)
    assert store.table(1).baselines(PROBLEMS) == dict.fromkeys(PROBLEMS, LABELS[0])


@pytest.mark.parametrize("run", [alone, on_a_farm])
def test_a_baseline_that_varies_is_timed_first_stored_and_scored(store, tmp_path, run):
    ruled = WithRules()
    baselines = {problem: ruled.baseline(problem) for problem in PROBLEMS}
    assert len(set(baselines.values())) == 2
    run(ruled, lambda bench: collect(bench, store, PROBLEMS, max_measurements=4 * len(PROBLEMS)))
    assert ruled.first == baselines
    with Store(tmp_path / "merged.db", write=True) as merged:
        merged.merge(store)
        table = merged.table(1)
    assert table.baselines(PROBLEMS) == baselines
    assert all(baselines[problem] in table.times[problem] for problem in PROBLEMS)
    default = train(table)[0].scores.default
    assert default.candidate == "the bench's own choice"
    assert (default.score.problems, default.score.gain) == (len(PROBLEMS), 1)
