import random
from dataclasses import replace

import pytest

from mlgo.gemm.problem import Problem
from mlgo.report.survey import survey
from mlgo.report.verdict import judge
from mlgo.timings.records import Cell, Timing, Usage
from mlgo.timings.store import Store
from tests.report.made import DEFAULT, FAILED, FAST, GPU, TABLE, THIRD, A, B, C, entry, fill, report


def verdict(folder, times, model=None, **conditions):
    """Without drawing the page, which is slow."""
    setup = conditions.get("setup", GPU)
    number = fill(folder / "timings.db", times, **conditions)
    with Store(folder / "timings.db") as store:
        return judge(survey(store, number, store.table(number), model or entry(times, setup=setup)), setup)


def test_totals_count_calls_and_only_the_problems_asked_for(tmp_path):
    times = {A: {DEFAULT: 100, FAST: 50, THIRD: 40}, B: {DEFAULT: 30, FAST: 20}, C: {DEFAULT: 1, FAST: 9000}}
    found = verdict(tmp_path, times, usage={A: Usage(3), B: Usage(2)})
    assert found.sentences[:3] == [
        "For f32, the file gains 1.89x over the default config.",
        "GEMM time of 2 problems in 5 calls: 360 us with the default config, 190 us with the file, "
        "160 us with the best measured.",
        "The default is mlgo's untuned config, native[1 4 4]. ACL's own choice was not timed.",
    ]
    assert "5 of 6 cells were measured, so a faster candidate may have been missed." in found.sentences


def test_a_pin_is_what_the_file_runs(tmp_path):
    times = {A: {DEFAULT: 100, FAST: 50, THIRD: 40}}
    assert verdict(tmp_path, times, entry(times, pins={A: THIRD})).totals.file_us == 40


@pytest.mark.parametrize(
    ("fast_us", "conditions", "words"),
    [
        (90, {}, "the file gains 1.11x"),
        (90, {"scatter": 0.1}, "1.11x is within the noise"),
        (90, {"drift": [1, 1.1, 0.95, 1.12, 1]}, "1.11x is within the noise"),
        (90, {"drift": [1, 1, 1, 1.5, 1.5, 1.5]}, "the file gains 1.11x"),  # a shift, which was corrected
        (99, {"scatter": None}, "1.01x is within the noise"),
        (100, {}, "no gain over the default config: the file is just as fast"),
        (125, {}, "no gain over the default config: the file is slower, 0.80x"),
    ],
)
def test_the_headline_weighs_the_gain_against_the_noise(tmp_path, fast_us, conditions, words):
    assert words in verdict(tmp_path, {A: {DEFAULT: 100, FAST: fast_us}}, **conditions).headline


@pytest.mark.parametrize(("speedup", "outcome"), [(1, "noise"), (1.25, "gain")])
def test_the_luckiest_of_equal_candidates_is_no_gain(tmp_path, speedup, outcome):
    rng, labels = random.Random(0), [DEFAULT, *(f"candidate {n}" for n in range(20))]
    cells = []
    for problem in (Problem(m, 8, 8) for m in range(1, 51)):
        for label in labels:
            samples = sorted(rng.gauss(100, 5) * (speedup if label == DEFAULT else 1) for _ in range(5))
            cells.append(Cell(problem, label, Timing(samples[2], tuple(samples))))
    with Store(tmp_path / "timings.db", write=True) as store:
        number = store.register(GPU, {"f32": DEFAULT})
        store.add(number, cells)
        table = store.table(number)
        model = entry(table.times, pins={p: min(row, key=row.get) for p, row in table.times.items()})
        found = judge(survey(store, number, table, model), GPU)
    assert found.totals.gain > 1.03
    assert found.outcome == outcome


def test_a_table_is_compared_with_its_best_single_candidate(tmp_path):
    times = {A: {"x": 10, "y": 20, "z": 90}, B: {"x": 60, "y": 20, "z": 90}}
    model = entry(times, "y", setup=TABLE, pins={A: "x"})
    found = verdict(tmp_path, times, model, setup=TABLE, default=None, scatter=None)
    assert found.headline == "For f32, the file gains 1.33x over the best single candidate."
    assert "A table has no default, so the baseline is the best single candidate, y," in found.context[0]
    assert "No raw samples" in found.context[1]
    assert "every problem counts once" in found.context[2]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({DEFAULT: 70}, "the file's choice was not measured"),
        ({FAST: 70}, "the default config was not measured"),
        ({DEFAULT: FAILED, FAST: 70}, "the default config failed"),
        ({DEFAULT: FAILED, FAST: FAILED}, "no candidate has a time"),
        (None, "no candidate has a time"),
    ],
)
def test_a_problem_without_both_times_is_left_out_of_every_total(tmp_path, row, words):
    times = {A: {DEFAULT: 100, FAST: 50}} | ({C: row} if row else {})
    found = verdict(tmp_path, times, usage={A: Usage(), C: Usage()})
    assert (found.totals.baseline_us, found.totals.file_us, found.totals.best_us) == (100, 50, 50)
    assert found.headline.endswith("(1 of 2 problems compared).")
    # 128,000 of 164,864 multiplications
    assert found.gaps == [f"Left out: 1 problem (1000,8,16,1; 77.6 % of the arithmetic) on which {words}."]


def test_a_choice_that_fails_counts_as_the_slowest_and_is_named(tmp_path):
    found = verdict(tmp_path, {A: {DEFAULT: 100, FAST: FAILED, THIRD: 400}})
    assert (found.outcome, found.totals.file_us) == ("loss", 400)
    assert "FAILED on 1 problem (9,64,64,1" in found.gaps[0]


@pytest.mark.parametrize("row", [{FAST: 5}, {FAST: FAILED}])
def test_with_nothing_to_compare_the_gain_is_unknown(tmp_path, row):
    assert report(tmp_path, {A: row})[0] == "For f32, the gain over the default config is unknown."


def test_each_data_type_has_its_own_verdict(tmp_path):
    half, quantized = replace(A, dtype="f16"), replace(A, dtype="qasymm8")
    times = {A: {DEFAULT: 100, FAST: 50}, half: {DEFAULT: 90, FAST: 30}, quantized: {DEFAULT: 5}}
    sentences = report(tmp_path, times, [entry(times), entry(times, dtype="f16")])
    assert [s for s in sentences if s.startswith("For ")] == [
        "For f32, the file gains 2.00x over the default config.",
        "For f16, the file gains 3.00x over the default config.",
    ]
    assert "has qasymm8 timings, but the model has no trees" in sentences[-1]
