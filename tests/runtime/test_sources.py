"""Whether a cut-short search, a neighbour, an older result or a tree answers, and when a search resumes."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from mlgo import MlgoWarning, Predictor, Problem
from tests.runtime.searches import CONFIG, CUBE, remembered, searches

pytestmark = pytest.mark.filterwarnings("error::mlgo.MlgoWarning")
INSTANT = 0.001  # a budget in which only the first config is timed


def answer(predictor, problem=CUBE):
    choice = predictor.predict(problem)
    return str(choice.config), choice.source


def test_a_search_that_was_cut_short_does_not_outrank_a_covering_tree(trained):
    assert answer(Predictor(trained(), tuning_file=remembered("t.db", cut_at=0.01))) == (
        "native[4 4 4]",
        "tree",
    )


@pytest.mark.parametrize(
    ("cut_at", "level", "budget", "resumes"),
    [
        (2 * INSTANT, "rapid", 2 * INSTANT, False),
        (INSTANT, "rapid", 2 * INSTANT, True),
        (2 * INSTANT, "normal", INSTANT, True),
        (None, "rapid", 30, False),
        (None, "normal", INSTANT, True),
    ],
)
def test_a_search_resumes_once_with_more_time_or_a_higher_level(cut_at, level, budget, resumes):
    options = {"tuning_file": remembered("t.db", cut_at=cut_at), "tuning_level": level, "budget": budget}
    with Predictor(**options) as predictor:
        assert [answer(predictor)[1] for _ in range(2)] == ["tuned" if resumes else "measured", "measured"]
    assert answer(Predictor(**options)) == (CONFIG, "measured")


def test_a_released_record_of_a_cut_short_search_resumes():
    with closing(sqlite3.connect(remembered("t.db"))) as sql, sql:
        sql.executescript(
            """UPDATE searches SET level = 'exhaustive', complete = 0;
            ALTER TABLE searches DROP COLUMN budget;
            DROP TABLE choices; DROP TABLE losses; DROP TABLE networks; DROP TABLE unlisted;
            DROP TABLE cells; DROP TABLE rules;
            CREATE TABLE old AS SELECT id, setup, dtype, count, names, json_extract(shape, '$.m') AS m,
                json_extract(shape, '$.n') AS n, json_extract(shape, '$.k') AS k, 1 AS b FROM problems;
            DROP TABLE problems; ALTER TABLE old RENAME TO problems;
            CREATE TABLE cells (problem, candidate, time_us, pack_us, samples_us, rounds, fault, detail);
            PRAGMA user_version = 2"""
        )
    with Predictor(tuning_file="t.db", budget=INSTANT) as predictor:
        assert answer(predictor) == (CONFIG, "tuned")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("cut_at", [5, None])
def test_the_longer_search_wins_a_merge(order, cut_at):
    files = remembered("short.db", config="native[4 4 4]", cut_at=0.01), remembered("long.db", cut_at=cut_at)
    ours, theirs = files[::order]
    with Predictor(tuning_file=ours, tuning_level="none") as predictor:
        answer(predictor)
        predictor.load(theirs)
        assert answer(predictor) == (CONFIG, "measured")


def test_with_no_time_a_close_neighbour_or_the_trees_come_before_the_default(trained):
    options = {"tuning_file": remembered("t.db", Problem(512, 64, 64)), "tuning_level": "none"}
    close, farther, unlike = Problem(400, 64, 64), Problem(4096, 64, 64), Problem(1, 64, 64)
    alone, with_trees = Predictor(**options), Predictor(trained(), **options)
    assert [answer(alone, p)[1] for p in (close, farther, unlike)] == ["neighbour", "neighbour", "default"]
    assert [answer(with_trees, p)[1] for p in (close, farther, unlike)] == ["neighbour", "tree", "tree"]
    assert "neighbour 512,64,64,1" in alone.predict(close).reason
    assert "the trees' config" in with_trees.predict(farther).reason


def test_a_search_starts_from_the_trees_or_a_neighbour(trained):
    with Predictor(trained(), tuning_file=remembered("t.db", Problem(512, 64, 64)), budget=INSTANT) as tuner:
        near, far = tuner.predict(Problem(400, 64, 64)), tuner.predict(Problem(4, 512, 512))
    assert (str(near.config), "neighbour 512,64,64,1" in near.reason) == (CONFIG, True)
    assert (str(far.config), "the trees' config" in far.reason) == ("native[4 4 4]", True)


@pytest.mark.parametrize("launch", ["plain 2 2 1 0", "gone 2 2 1 0"])
def test_with_tuning_off_results_of_older_kernels_are_only_guesses(launch):
    path = remembered("t.db", launch=launch, kernels="0")
    with pytest.warns(MlgoWarning, match="only as first guesses.*kernels '0'"):
        predictor = Predictor(tuning_file=path, tuning_level="none")
    with predictor:
        for problem in (CUBE, Problem(80, 64, 64)):
            choice = predictor.predict(problem)
            assert (str(choice.config), choice.source, choice.launch) == (CONFIG, "neighbour", None)
            assert "another version of the kernels" in choice.reason
        assert answer(predictor, Problem(1, 64, 64))[1] == "default"
        assert (predictor.matmul(np.ones((64, 64), np.float32), np.ones((64, 64), np.float32)) == 64).all()


@pytest.mark.parametrize("cut_at", [30, None])
def test_a_result_of_older_kernels_leads_a_new_search(cut_at):
    path = remembered("t.db", cut_at=cut_at, kernels="0")
    with (
        pytest.warns(MlgoWarning, match="only as first guesses"),
        Predictor(tuning_file=path, tuning_level="rapid", budget=INSTANT) as predictor,
    ):
        assert answer(predictor) == (CONFIG, "tuned")
    later = Predictor(tuning_file=path, tuning_level="none").predict(CUBE)
    assert (later.source, "another version" in later.reason) == ("measured", False)
    assert searches(path)[CUBE].time_us != 5.0
