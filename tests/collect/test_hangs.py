"""What collection does about a candidate that hangs."""

import pytest

from mlgo.collect.collect import collect
from mlgo.store.records import Failure, Fault, Skip
from tests.collect.simulated import DEFAULT, LABELS, Simulated, problems, true_us

PROBLEMS = problems(12)


class Hanging(Simulated):
    def __init__(self, label, fault=Fault.STALLED, skip=None):
        super().__init__()
        self.label, self.failure = label, Failure(fault, "no answer in 9 s", skip)

    def result(self, request):
        return self.failure if request.candidate == self.label else super().result(request)

    def tries(self):
        return sum(request.candidate == self.label for request in self.asked)


def faults(store):
    return [cell.result.fault for cell in store.cells(1) if isinstance(cell.result, Failure)]


@pytest.mark.parametrize("fault", [Fault.STALLED, Fault.TIMEOUT])
@pytest.mark.parametrize("label", [DEFAULT, LABELS[1]])
def test_a_candidate_that_hung_waits_in_this_run_and_the_next(store, label, fault):
    collect(first := Hanging(label, fault), store, PROBLEMS, max_measurements=60)
    summary = collect(second := Hanging(label, fault), store, PROBLEMS, max_measurements=60)
    assert (first.tries(), second.tries(), summary.measured) == (1, 0, 60)


def test_it_is_tried_once_all_else_is_done(store):
    summary = collect(bench := Hanging(LABELS[1], Fault.TIMEOUT), store, PROBLEMS, level="exhaustive")
    assert (summary.complete, summary.unmeasured) == (True, 0)
    cells = list(dict.fromkeys((request.problem, request.candidate) for request in bench.asked))
    assert {label for _, label in cells[1 - len(PROBLEMS) :]} == {LABELS[1]}


def test_a_launch_that_was_not_run_postpones_nothing(store):
    bench = Hanging(DEFAULT, Fault.TIMEOUT, Skip.WOULD_TIME_OUT)
    collect(bench, store, PROBLEMS, max_measurements=60)
    assert bench.tries() == len(PROBLEMS)


def test_a_stall_is_stored_even_if_nothing_has_worked_yet(store):
    collect(Hanging(DEFAULT), store, PROBLEMS, max_measurements=1)
    assert faults(store) == [Fault.STALLED]


def test_a_stall_under_load_is_mended_by_the_next_run(store):
    collect(Hanging(LABELS[1]), store, PROBLEMS, level="exhaustive")
    assert faults(store) == [Fault.STALLED] * len(PROBLEMS)
    assert collect(Simulated(), store, PROBLEMS, level="exhaustive").measured == len(PROBLEMS)
    assert faults(store) == []


def test_a_second_stall_is_for_good(store):
    runs = [collect(Hanging(LABELS[1]), store, PROBLEMS, level="exhaustive") for _ in range(3)]
    assert [summary.measured for summary in runs[1:]] == [len(PROBLEMS), 0]
    assert faults(store) == [Fault.TIMEOUT] * len(PROBLEMS)


def test_time_outs_follow_the_times_seen(store):
    collect(bench := Simulated(), store, PROBLEMS, level="exhaustive")
    rivals = [request for request in bench.asked if request.cutoff_us < float("inf")]
    assert rivals
    assert all(20 < r.slowest_s * 1e6 / true_us(r.problem, r.candidate) < 1000 for r in rivals)
