"""Each kind of verdict, in words and on the page."""

import html
import re
from dataclasses import replace

import pytest

from mlgo.gemm.layers import LeftOut, Omission
from mlgo.report.page import write_report
from mlgo.report.verdict import Remedy, state
from mlgo.store.records import Usage
from mlgo.store.store import Store
from mlgo.store.verdicts import Gain, RaceResult, Search, Verdict
from tests.report.made import ACL, DEFAULT, FAILED, FAST, GPU, THIRD, A, B, C, entry, fill, raced, report

DEPTHWISE = "depthwise", Omission.NO_GEMM


def page(folder):
    return html.unescape((folder / "report.html").read_text())


def test_totals_count_calls_and_only_the_problems_raced(tmp_path):
    times = {
        A: {DEFAULT: 100, FAST: 50, THIRD: 40},
        B: {DEFAULT: 30, FAST: 20, THIRD: 30},
        C: {DEFAULT: 1, FAST: 9000},
    }
    assert report(tmp_path, times, usage={A: Usage(3), B: Usage(2)}, single=THIRD) == [
        "For net in f32, the file is faster than the default config: 1.89x (95 % interval 1.89x to 1.89x).",
        "Time of its 5 GEMMs, over 3 fresh rounds: 360 us with the default config, 190 us with the file.",
        "The file changes 2 of 2 shapes, to native[4 4 4],\n"
        "which packs neither operand, and has block sizes of 4 in M, 4 in N and 4 in K.",
        "Against the best single candidate, native[8 4 4], the file is slower: 0.95x (0.95x to 0.95x).",
        "The default is mlgo's untuned config: native[1 4 4].",
    ]


@pytest.mark.parametrize(
    ("gain", "words"),
    [
        (
            Gain(1.11, 1.02, 1.2),
            "the file is faster than the default config: 1.11x (95 % interval 1.02x to 1.20x)",
        ),
        (Gain(1.11, 0.99, 1.25), "there is no clear gain over the default config: 1.11x"),
        (Gain(1.004, 1.003, 1.005), "there is no clear gain"),
        (Gain(0.9, 0.8, 1.01), "there is no clear gain"),
        (Gain(0.8, 0.7, 0.9), "the file is slower than the default config: 0.80x"),
    ],
)
def test_the_headline_goes_by_the_interval(gain, words):
    assert words in state(Verdict(network="net", dtype="f32", race=RaceResult(gain=gain)), GPU).headline


@pytest.mark.parametrize(
    ("file_us", "race", "tone", "words", "installs"),
    [
        (50, True, "faster", "the file is faster", True),
        (100, True, "same", "no clear gain", False),
        (125, True, "slower", "the file is slower", False),
        (FAILED, True, "slower", "the file does not work: its choice failed on 1 problem", False),
        (50, False, "", "the gain is not verified", True),
    ],
)
def test_only_a_file_that_may_help_comes_with_instructions(tmp_path, file_us, race, tone, words, installs):
    assert words in report(tmp_path, {A: {DEFAULT: 100, FAST: file_us}}, race=race)[0]
    shown = page(tmp_path)
    assert f'class="verdict {tone}"' in shown
    assert ("mlgo.Predictor" in shown, "Keep what you have" in shown) == (installs, not installs)
    assert ('class="bars"' in shown, "mlgo verify model.json" in shown) == (
        race and file_us < FAILED,
        not race,
    )


def test_a_problem_whose_baseline_fails_is_left_out_by_name(tmp_path):
    times = {A: {DEFAULT: 100, FAST: 50}, C: {DEFAULT: FAILED, FAST: 70}}
    sentences = report(tmp_path, times, usage={A: Usage(), C: Usage(1, ("stem",))})
    assert "100 us with the default config, 50.0 us with the file" in sentences[1]
    assert sentences[2].startswith("Left out: 1 layer (stem): the baseline gave run-failed")


@pytest.mark.parametrize(
    ("left_out", "ending"),
    [
        ((), "config: 1.50x."),
        ((("a", *DEPTHWISE), ("b", *DEPTHWISE), ("a", *DEPTHWISE)), "That leaves out 2 layers with no GEMM."),
        ((("a", "too large"), ("b", "of unknown shape")), "network: it leaves out 2 layers with a GEMM."),
        ((("a", *DEPTHWISE), ("b", "of unknown shape")), "leaves out 1 layer with a GEMM, and 1 with none."),
    ],
)
def test_the_headline_says_how_many_layers_are_left_out(left_out, ending):
    verdict = Verdict(
        network="net",
        dtype="f32",
        race=RaceResult(gain=Gain(1.5)),
        left_out=tuple(LeftOut(*x) for x in left_out),
    )
    assert state(verdict, GPU).headline.endswith(ending)


def test_an_unseen_shape_that_loses_is_named():
    times = {A: {DEFAULT: 100, FAST: 50}, B: {DEFAULT: 10, FAST: 20}, C: {DEFAULT: 90, FAST: 30}}
    named, unseen = (raced(times, entry(times), usage=dict.fromkeys(some, Usage())) for some in ([A], [B, C]))
    statement = state(Verdict(network="net", dtype="f32", race=named, unseen=unseen), ACL)
    assert "It loses on 1 of them, at worst 0.50x on m,n,k,b = 100,32,256,1. `mlgo tune` mends that." in (
        statement.details
    )
    assert statement.context[-1] == "ACL's own choice was not timed."


def test_each_data_type_has_its_own_verdict(tmp_path):
    half, quantized = replace(A, dtype="f16"), replace(A, dtype="qasymm8")
    times = {A: {DEFAULT: 100, FAST: 50}, half: {DEFAULT: 90, FAST: 30}, quantized: {DEFAULT: 5}}
    sentences = report(tmp_path, times, [entry(times), entry(times, dtype="f16")])
    assert [s.partition(" (")[0] for s in sentences if s.startswith("For ")] == [
        "For net in f32, the file is faster than the default config: 2.00x",
        "For net in f16, the file is faster than the default config: 3.00x",
    ]
    assert "has qasymm8 timings, but the model has no trees" in sentences[-1]


@pytest.mark.parametrize(
    ("gain", "words"),
    [
        (Gain(1.3141, 1.3131, 1.3152), "1.314x (95 % interval 1.313x to 1.315x)"),
        (Gain(1.3141, 1.3, 1.33), "1.31x (95 % interval 1.30x to 1.33x)"),
    ],
)
def test_a_gain_has_the_decimals_of_its_interval(gain, words):
    assert words in state(Verdict(network="net", dtype="f32", race=RaceResult(gain=gain)), GPU).headline


@pytest.mark.parametrize(
    ("headroom", "why", "remedy"),
    [
        (None, "No timings of these shapes are stored", Remedy.TUNE_AGAIN),
        (1.02, "already within 2.0% of the best", Remedy.MORE_CANDIDATES),
        (1.5, "promise up to 1.50x, but the race did not bear that out", Remedy.MORE_TIME),
    ],
)
def test_no_gain_has_a_reason_that_fits_the_stored_timings(headroom, why, remedy):
    search = headroom and Search(offered=3, tried=3, headroom=headroom, noise=0.001)
    statement = state(Verdict(network="net", dtype="f32", race=RaceResult(gain=Gain(1)), search=search), GPU)
    assert (why in statement.why, statement.remedy) == (True, remedy)


@pytest.mark.parametrize(("fresh_us", "is_stale"), [(50, False), (54, False), (80, True), (145, True)])
def test_scores_that_the_race_contradicts_are_marked_stale(tmp_path, fresh_us, is_stale):
    stored, fresh = ({A: {DEFAULT: 100, FAST: time_us}} for time_us in (50, fresh_us))
    number, model = fill(tmp_path / "timings.db", stored), entry(stored)
    with Store(tmp_path / "timings.db", write=True) as store:
        store.add_verdict(number, Verdict(network="net", dtype="f32", race=raced(fresh, model, single=FAST)))
        write_report(tmp_path / "report.html", store, number, [model])
    box, _, rest = page(tmp_path).partition('id="layers"')
    assert ("so they are stale" in box, "Stale:" in rest) == (is_stale, is_stale)
    is_loss = fresh_us > 100
    assert ("gains" in box, "Best single" in box, "mlgo tune" in box) == (not is_loss, not is_loss, is_loss)


def test_the_best_single_candidate_is_the_same_all_over_the_page(tmp_path):
    """THIRD has the least total time, though FAST has the best mean share."""
    times = {A: {DEFAULT: 9, FAST: 1, THIRD: 8}, B: {DEFAULT: 900, FAST: 500, THIRD: 400}}
    assert entry(times).scores.single.candidate == FAST
    report(tmp_path, times, single=THIRD)
    assert f"Against the best single candidate, {THIRD}" in page(tmp_path)
    (row,) = re.findall(r'(?s)<td class="left">Best single.*?</tr>', page(tmp_path))
    assert (THIRD in row, "35.4 %" in row) == (True, True)
