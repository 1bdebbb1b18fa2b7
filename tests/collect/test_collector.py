import math
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from itertools import takewhile
from statistics import geometric_mean

import pytest

from mlgo import MlgoError, Problem
from mlgo.benches.base import DeviceLostError
from mlgo.collect.collect import collect
from mlgo.gemm.config import Candidate
from mlgo.store.records import Usage
from mlgo.store.store import Store
from tests.collect.simulated import DEFAULT, LABELS, Simulated, problems, true_us

PROBLEMS = problems(30)


def times(store):
    return store.table(1).times


def share_of_best(store):
    chosen = {p: min(row, key=row.get) for p, row in times(store).items()}
    return geometric_mean(min(true_us(p, c) for c in LABELS) / true_us(p, chosen[p]) for p in chosen)


def test_only_exhaustive_fills_the_grid(store):
    guided = collect(Simulated(), store, PROBLEMS, seconds=60)
    assert guided.complete
    assert guided.unmeasured == guided.cells - guided.measured > 0
    assert share_of_best(store) == pytest.approx(1, abs=0.002)
    assert all(DEFAULT in row for row in times(store).values())
    filled = collect(Simulated(), store, PROBLEMS, level="exhaustive")
    assert (filled.measured, filled.unmeasured) == (guided.unmeasured, 0)
    assert times(store) == {p: {c: pytest.approx(true_us(p, c)) for c in LABELS} for p in PROBLEMS}


@pytest.mark.parametrize("options", [{"seconds": 60}, {}, {"level": "exhaustive"}])
def test_a_completed_run_leaves_nothing_for_the_next(store, options):
    collect(Simulated(noise=0.03), store, PROBLEMS, **options)
    assert collect(again := Simulated(), store, PROBLEMS, **options).complete
    assert again.asked == []


def test_raising_the_level_keeps_every_timing(store):
    collect(Simulated(noise=0.02), store, PROBLEMS, level="rapid")
    before, cells = set(store.results(1)), store.cell_count()
    summary = collect(Simulated(noise=0.02, seed=1), store, PROBLEMS, level="exhaustive")
    assert summary.measured == len(PROBLEMS) * len(LABELS) - cells
    assert before <= set(store.results(1))


@pytest.mark.parametrize(("limit", "seconds"), [(1, None), (7, 60), (130, None), (599, None)])
def test_max_measurements_is_exact_and_counts_failures(store, limit, seconds):
    bench = Simulated(fault=lambda _, request: request.candidate == LABELS[3])
    summary = collect(bench, store, PROBLEMS, max_measurements=limit, seconds=seconds)
    assert summary.measured == len(list(store.cells(1))) == limit


def test_equal_forms_are_timed_once_and_stored_for_each(store):
    class Clamping(Simulated):
        def inspection(self, problem, candidates):
            forms = {candidate: candidate.partition("x")[2] for candidate in candidates}
            return replace(super().inspection(problem, candidates), forms=forms)

    collect(Clamping(), store, PROBLEMS, level="rapid", max_measurements=40)
    summary = collect(Clamping(), store, PROBLEMS, level="exhaustive")
    assert summary.measured == 5 * len(PROBLEMS) - 40
    for row in times(store).values():
        assert len(row) == len(LABELS)
        assert len({(label.partition("x")[2], time) for label, time in row.items()}) == 5


def test_a_short_budget_holds_and_gives_each_problem_the_default_and_rivals(store):
    bench = Simulated(cell_s=0.005, build_s=0.15, own_time=True)  # the builds alone would take 3 s
    summary = collect(bench, store, PROBLEMS, seconds=2.5)
    assert not summary.complete
    assert summary.seconds < 2.5 * 1.1
    assert len(bench.built) < len(LABELS)
    assert all(DEFAULT in times(store)[p] and len(times(store)[p]) >= 3 for p in PROBLEMS)


def test_a_slow_problem_waits_until_the_others_are_covered(store):
    small, huge = Problem(8, 8, 8), Problem(8192, 8192, 8192)
    collect(bench := Simulated(), store, {small: Usage(), huge: Usage()}, seconds=5)
    before = takewhile(lambda request: request.problem == small, bench.asked)
    assert len({request.candidate for request in before}) >= 4


def test_a_cell_that_never_fits_ends_the_run(store):
    class Unwilling(Simulated):
        def measure(self, requests, deadline):
            yield from ()

    summary = collect(Unwilling(), store, PROBLEMS)
    assert (summary.complete, summary.timed, len(summary.untimed)) == (False, 0, len(PROBLEMS))


def test_clear_losers_get_one_run_and_close_rivals_several_heats(store):
    collect(Simulated(), store, PROBLEMS, level="exhaustive")
    for cell in store.cells(1):
        ranked = sorted(times(store)[cell.problem].values())
        if len(cell.result.samples_us) == 1:
            assert cell.time_us > 1.5 * ranked[0]
        if cell.time_us == ranked[0] and ranked[1] < 1.1 * ranked[0]:
            assert len(cell.result.samples_us) == 5 * cell.result.rounds >= 10
    assert any(len(cell.result.samples_us) == 1 for cell in store.cells(1))


def test_a_lucky_first_timing_does_not_win(store):
    class Lucky(Simulated):
        def result(self, request):
            result = super().result(request)
            first = [(r.problem, r.candidate) for r in self.asked].count(
                (request.problem, request.candidate)
            ) == 1
            return (
                replace(result, time_us=result.time_us * 0.88)
                if first and "x8" in request.candidate
                else result
            )

    collect(Lucky(), store, PROBLEMS, level="exhaustive")
    assert share_of_best(store) == pytest.approx(1, abs=0.003)


def test_failures_are_skipped_until_they_are_retried(store):
    broken = Simulated(fault=lambda _, request: request.candidate == DEFAULT)
    assert len(collect(broken, store, PROBLEMS, level="exhaustive").failures) == len(PROBLEMS)
    assert collect(Simulated(), store, PROBLEMS, level="exhaustive").measured == 0
    assert collect(Simulated(), store, PROBLEMS, retry_failed=True).measured == len(PROBLEMS)
    assert all(row[DEFAULT] < math.inf for row in times(store).values())


def test_a_problem_where_everything_fails_does_not_stop_the_rest(store):
    cursed = sorted(PROBLEMS, key=lambda p: p.flops)[0]
    summary = collect(Simulated(fault=lambda _, r: r.problem == cursed), store, PROBLEMS, level="exhaustive")
    assert (summary.untimed, summary.unmeasured, len(summary.failures)) == ([cursed], 0, len(LABELS))


@pytest.mark.parametrize("level", ["normal", "exhaustive"])
@pytest.mark.parametrize("asked", [PROBLEMS, problems(1)])
def test_when_every_candidate_fails_it_stops_early_and_stores_nothing(store, level, asked):
    bench = Simulated(fault=lambda *_: True)
    with pytest.raises(MlgoError, match=r"every f32 candidate.*out of resources"):
        collect(bench, store, asked, level=level)
    assert len(bench.asked) <= 2 * len(LABELS)
    assert times(store) == {}


def test_a_device_that_goes_bad_condemns_no_cell(store):
    bench = Simulated(fault=lambda count, _: count > 150)
    with pytest.raises(DeviceLostError, match="out of resources"):
        collect(bench, store, PROBLEMS, level="exhaustive")
    stored = [cell.time_us for cell in store.results(1)]
    assert len(bench.asked) < 170
    assert len(stored) == 150
    assert max(stored) < math.inf


@pytest.mark.parametrize("error", [DeviceLostError, KeyboardInterrupt])
def test_all_that_finished_is_stored_when_a_run_is_cut_off(store, error):
    def fault(count, _):
        if count == 100:
            raise error

    with pytest.raises(error):
        collect(bench := Simulated(fault=fault), store, PROBLEMS, level="exhaustive")
    finished = {(request.problem, request.candidate) for request in bench.asked[:-1]}
    assert {(cell.problem, cell.candidate) for cell in store.cells(1)} == finished


def test_a_result_is_committed_while_the_next_cell_hangs(store):
    class Hanging(Simulated):
        def result(self, request):
            if len(self.asked) == 2:
                with Store(store.path) as reader:
                    self.seen = any(times(reader) or time.sleep(0.05) for _ in range(200))
            return super().result(request)

    collect(bench := Hanging(), store, PROBLEMS, max_measurements=5)
    assert bench.seen


def test_a_short_budget_opens_few_parts_and_the_next_run_takes_others(store):
    class Counting(Simulated):
        def prepare(self, problems, candidates):
            opened.update(problems)

    many, opened = problems(30_000), set()
    first = collect(Counting(cell_s=0.01, own_time=True), store, many, seconds=1)
    assert first.measured
    assert 0 < len(opened) <= 1500
    second = collect(Counting(cell_s=0.01, own_time=True), store, many, seconds=1)
    assert len(opened) > 1500
    assert second.timed == len(times(store)) == len(many) - len(second.untimed) > first.timed
    assert second.cells - second.unmeasured == first.measured + second.measured


def test_a_problem_that_is_too_large_is_skipped_with_its_reason(store):
    huge = Problem(1 << 21, 8, 8)
    summary = collect(Simulated(), store, {huge: Usage(), **problems(1)})
    assert summary.skipped == {huge: "it is too large"}
    assert list(times(store)) == list(problems(1))


@pytest.mark.parametrize(("limit", "cells"), [({"max_measurements": 250}, 25), ({"seconds": 60}, 600)])
def test_background_problems_get_a_tenth_of_the_budget(store, limit, cells):
    background, bench = problems(400, seed=1), Simulated(cell_s=0.01, own_time=True)
    summary = collect(bench, store, PROBLEMS, background=background, **limit)
    assert summary.background == len(list(store.cells(1, background)))
    assert 0.7 * cells < summary.background <= cells  # repeats take some of the time
    assert store.table(1).usage == PROBLEMS


def test_the_background_stops_when_the_problems_asked_for_are_done(store):
    options = {"background": problems(400, seed=1), "seconds": 2}
    assert collect(Simulated(cell_s=0.001, own_time=True), store, problems(3), **options).background > 0
    assert collect(Simulated(), store, problems(3), **options).measured == 0


def test_a_type_that_always_fails_stops_a_working_device_early(store):
    collect(Simulated(), store, problems(3))
    halves = {replace(problem, dtype="f16"): Usage() for problem in PROBLEMS}
    with pytest.raises(MlgoError, match="every f16 candidate"):
        collect(Simulated(fault=lambda _, r: r.problem.dtype == "f16"), store, halves, level="exhaustive")
    assert len(list(store.cells(1, halves))) <= 2 * len(LABELS)


def test_each_data_type_gets_its_share(store):
    both = PROBLEMS | {replace(problem, dtype="f16"): Usage() for problem in PROBLEMS}
    collect(Simulated(), store, both, max_measurements=300)
    assert Counter(cell.problem.dtype for cell in store.cells(1)) == {"f16": 150, "f32": 150}


def test_progress_tells_the_time_left(store):
    reports = []
    bench = Simulated(cell_s=0.001, own_time=True)
    collect(bench, store, PROBLEMS, level="exhaustive", progress=reports.append)
    assert [report.done for report in reports] == sorted(report.done for report in reports)
    assert reports[-1].done > 0.5
    assert reports[1].seconds_left > reports[-1].seconds_left


def test_collecting_loads_neither_pandas_nor_scikit_learn():
    code = "import sys, mlgo.collect.collect; print(*{'pandas', 'sklearn', 'dask'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split() == []


def test_a_networks_problems_get_cells_by_their_share_and_their_leads_first(store):
    lead = Candidate("tile 3x3")

    class Led(Simulated):
        def inspection(self, problem, candidates):
            return replace(super().inspection(problem, candidates), leads=[lead])

        def true_us(self, problem, candidate):
            return problem.m * (1 + (0.5 if candidate == lead else LABELS.index(candidate) / 100))

    heavy, light = Problem(2700, 64, 64), Problem(400, 64, 64)
    network = dict.fromkeys([heavy, light, *(Problem(m, 64, 64) for m in range(600, 1400, 100))], Usage())
    collect(bench := Led(), store, network, max_measurements=90, is_network=True)
    rows = times(store)
    assert len(rows[heavy]) >= 2 * len(rows[light])
    survey = [r.problem for r in bench.asked if r.candidate != DEFAULT][:15]
    assert survey.count(heavy) >= 3 > survey.count(light)
    first_heat = next(r.heat for r in bench.asked if r.candidate != DEFAULT)
    assert lead in {r.candidate for r in bench.asked if r.heat == first_heat}
