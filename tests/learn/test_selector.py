import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from mlgo import KernelSelector


def shapes(count, seed=0):
    return (2 ** np.random.default_rng(seed).uniform(0, 12, (count, 3))).astype(int)


def planted(x):
    """The first candidate wins where m is at most 64, and the second elsewhere."""
    return np.where((x[:, :1] <= 64) == [True, False], 1.0, 1.5)


X, UNSEEN = shapes(80), shapes(400, seed=1)


def test_a_planted_rule_is_found_among_candidates_that_differ_by_noise():
    noise = np.random.default_rng(0).lognormal(0, 0.01, (80, 8))
    selector = KernelSelector().fit(X, np.tile(planted(X), 4) * noise)
    assert selector.n_leaves_ == 2
    assert selector.describe().startswith("if m <= ")
    assert selector.score(UNSEEN, np.tile(planted(UNSEEN), 4)) > 0.98


def test_lost_time_counts_and_wrong_labels_do_not():
    times = np.tile([1.0, 1.02], (80, 1))
    times[::10, 0] = 5
    assert set(KernelSelector(max_leaves=1).fit(X, times).predict(UNSEEN)) == {1}


def test_a_near_tie_goes_to_the_better_worst_case():
    times = np.column_stack([planted(X), planted(X)[:, 0] * 1.007])
    small = np.flatnonzero(X[:, 0] <= 64)
    times[small[0], 0] = 1.25  # the first still has the better mean where m is small
    assert np.log(times[small, 0]).sum() < np.log(times[small, 2]).sum()
    assert KernelSelector(max_leaves=2).fit(X, times).predict([[8, 100, 100]]) == [2]
    assert KernelSelector(max_leaves=1).fit(X[small], times[small]).predict([[8, 100, 100]]) == [2]


def test_a_candidate_gains_nothing_by_going_unmeasured():
    times = np.column_stack([planted(X), np.full(80, np.nan)])
    times[[3, 50], 2] = 0.5
    selector = KernelSelector().fit(X, times)
    assert np.flatnonzero(selector.predict(X) == 2).tolist() == [3, 50]
    assert (selector.predict(UNSEEN) == 2).mean() < 0.1


def test_rows_that_lack_their_winner_do_not_mislead():
    x = shapes(150)
    times = np.column_stack([planted(x), np.full((150, 4), [1.6, 1.8, 2, 2.5])]) * x[:, 2:]
    sparse = np.where(np.random.default_rng(0).random(times.shape) < 0.4, times, np.nan)
    chosen = KernelSelector().fit(x, sparse).predict(UNSEEN)
    assert (chosen == planted(UNSEEN).argmin(axis=1)).mean() > 0.9


@pytest.mark.parametrize("failure", [np.inf, 0, -1])
def test_a_candidate_is_avoided_in_the_region_where_it_fails(failure):
    times = np.column_stack([np.where(X[:, 2] <= 500, 1, failure), np.full(80, 1.2)])
    assert KernelSelector().fit(X, times).predict([[50, 50, 4000], [50, 50, 20]]).tolist() == [1, 0]


def test_a_shape_that_runs_often_counts_for_more():
    times = np.array([[1, 1.1]] * 79 + [[1.5, 1]])
    single = KernelSelector(max_leaves=1)
    assert single.fit(X, times).predict(X[:1]) == [0]
    assert single.fit(X, times, sample_weight=[1] * 79 + [100]).predict(X[:1]) == [1]


def test_a_failure_costs_in_the_score_and_a_lone_candidate_has_none():
    selector = KernelSelector().fit([[8, 8, 8]], [[1, 2]])
    assert selector.score([[8, 8, 8]] * 2, [[np.inf, 5], [1, np.nan]]) == pytest.approx(np.exp(-2))
    assert np.isnan(selector.score([[8, 8, 8]], [[1, np.nan]]))


def test_repeats_of_a_shape_merge():
    selector = KernelSelector().fit([[8, 8, 8]] * 3, [[1, 2], [9, np.nan], [np.inf, 2]])
    assert selector.predict([[8, 8, 8]]) == [1]


def test_data_frames_and_scikit_learn_tools():
    x = pd.DataFrame(X, columns=list("mnk"))[["k", "m", "n"]]
    y = pd.DataFrame(planted(X), columns=["thin", "wide"])
    selector = clone(KernelSelector(max_leaves=2)).fit(x, y)
    assert selector.predict([[2, 9, 9], [999, 9, 9]]).tolist() == ["thin", "wide"]
    assert selector.score(x, y[["wide", "thin"]]) == 1
    assert cross_val_score(selector, x, y, cv=2).min() > 0.95


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([[1, 2]], [[1]], "2 columns"),
        ([[1, 2, 0]], [[1]], "whole numbers"),
        ([[1, 2, 2.5]], [[1]], "whole numbers"),
        ([[1, 2, 3]], [[1], [2]], "inconsistent"),
        ([[1, 2, 3]], [[np.nan, 0]], "no positive time"),
    ],
)
def test_bad_input_is_named(x, y, message):
    with pytest.raises(ValueError, match=message):
        KernelSelector().fit(x, y)


def test_it_must_be_fitted_first():
    with pytest.raises(NotFittedError):
        KernelSelector().predict(X)


def test_importing_the_package_or_reading_a_model_loads_no_numpy():
    code = "import sys, mlgo, mlgo.trees.model, mlgo.learn.evaluation; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_collecting_and_tuning_start_without_scikit_learn():
    code = "import sys, mlgo.workflows.collect, mlgo.workflows.tune; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_it_takes_keys_from_a_frame_or_by_name():
    rows = [
        (q, k, causal, "nt")
        for q in (8, 32, 128, 512)
        for k in (16, 64, 256, 1024)
        for causal in (False, True)
    ]
    frame = pd.DataFrame(rows, columns=["q", "k", "causal", "layout"])
    times = [(3, 1 if q * k > 10_000 else 9, 0.5 if causal and q < 20 else 9) for q, k, causal, _ in rows]
    new = [(400, 900, False, "nt"), (10, 20, False, "nt"), (9, 20, True, "nt"), (400, 900, False, "tt")]
    by_frame = KernelSelector().fit(frame, times)
    assert by_frame.predict(pd.DataFrame(new, columns=frame.columns).iloc[:, ::-1]).tolist() == [1, 0, 2, 0]
    assert "q * k <=" in by_frame.describe()
    by_name = KernelSelector(keys=list(frame.columns)).fit(rows, times)
    assert by_name.describe() == by_frame.describe()
    with pytest.raises(ValueError, match="causal, a flag"):
        by_name.predict([(8, 8, 3, "nt")])
    with pytest.raises(ValueError, match="q is a whole number in some problems, and a word in others"):
        by_name.fit([*rows[:-1], ("many", 8, True, "nt")], times)
