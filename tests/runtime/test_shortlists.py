"""The first use of a shape that the trees cover, and that nobody has measured."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pyopencl.array import to_device

from mlgo import MlgoWarning, Predictor, Problem
from mlgo.benches.opencl.bench import KernelBench
from mlgo.learn.train import train
from mlgo.opencl.discovery import describe, find_device
from mlgo.opencl.plan import setup_of
from mlgo.outputs import output_at
from mlgo.runtime import policy
from mlgo.store.records import Failure, Fault, Table
from mlgo.trees.tree import Leaf
from tests.runtime.searches import CONFIG, remembered, searches

pytestmark = pytest.mark.filterwarnings("error::mlgo.MlgoWarning")
SLOW, LISTED = "native[1 1 1]", "native[4 4 4]"  # with no vectors and no tile, it loses on any device
MEASURED, NEW, FAR = Problem(128, 128, 128), Problem(160, 128, 192), Problem(16, 1024, 16)
TUNING_FILE = Path("cache/mlgo/tuning.db")


@pytest.fixture
def file():
    """Its tree gives SLOW, and its shortlist LISTED. FAR lies between the shapes that it was trained on."""
    times = {p: {SLOW: 1.0} for p in (MEASURED, Problem(8, 8, 8), Problem(2048, 2048, 2048))}
    (entry,) = train(Table(times, setup=setup_of(describe(find_device(None)))))
    output_at("h.mlgo").write([replace(entry, shortlists=Leaf((LISTED,)))])
    return "h.mlgo"


@pytest.fixture
def timed(monkeypatch):
    """The requests that reach the device."""
    requests, measure = [], KernelBench.measure

    def recording(bench, asked, deadline):
        requests.extend(asked)
        return measure(bench, asked, deadline)

    monkeypatch.setattr(KernelBench, "measure", recording)
    return requests


def ran(predictor, problem):
    """Multiply, and return the config that did it."""
    m, n, k, _ = problem.shape
    assert (predictor.matmul(np.ones((m, k), np.float32), np.ones((k, n), np.float32)) == k).all()
    predictor.write_profile("profile.json")
    return json.dumps(json.loads(Path("profile.json").read_text())["ArmNN"]["Graph"][-1])


@pytest.mark.parametrize("options", [{}, {"budget": 60}], ids=["bounded", "with a budget"])
def test_matmul_times_the_shortlist_once_and_runs_the_winner(file, timed, options, monkeypatch):
    monkeypatch.setattr(policy, "ALLOWANCE_S", 300)  # for a busy machine
    with Predictor(tuning_level="none") as untuned:
        default = str(untuned.predict(NEW).config)
    with Predictor(file, profiling=True, **options) as predictor:
        assert (str(predictor.predict(NEW).config), predictor.predict(NEW).source) == (SLOW, "tree")
        assert SLOW in ran(predictor, MEASURED)
        assert not timed

        details, choice = ran(predictor, NEW), predictor.predict(NEW)
        assert (choice.source, "shortlist" in choice.reason) == ("measured", True)
        assert str(choice.config) in details
        assert str(choice.config) != SLOW
        assert {request.candidate for request in timed} == {SLOW, LISTED, default}
        assert 1 < len({request.heat for request in timed}) <= 10
        timed.clear()
        ran(predictor, NEW)
    with Predictor(file, profiling=True, **options) as later:
        assert str(choice.config) in ran(later, NEW)
    assert not timed
    with Predictor(tuning_level="none") as without_trees:  # for which so brief a search is none
        assert without_trees.predict(NEW).source == "default"


def test_bind_and_warm_up_time_it_too(file, queue, monkeypatch):
    monkeypatch.setattr(policy, "ALLOWANCE_S", 300)
    other = replace(NEW, m=96)
    with Predictor(file) as predictor:
        predictor.bind(to_device(queue, np.ones((160, 192), np.float32)), np.ones((192, 128), np.float32))
        predictor.warm_up([MEASURED, other])
    assert {p: found.level for p, found in searches(TUNING_FILE).items()} == dict.fromkeys(
        (NEW, other), "shortlist"
    )


@pytest.mark.parametrize("options", [{"tuning_level": "none"}, {}], ids=["tuning off", "no time left"])
def test_with_no_time_the_tree_answers(file, timed, options, monkeypatch):
    monkeypatch.setattr(policy, "ALLOWANCE_S", 1)
    with Predictor(file, profiling=True, **options) as predictor:
        assert SLOW in ran(predictor, NEW)
    assert not timed


def test_a_shortlist_is_charged_to_the_limit_on_pauses(file, timed, monkeypatch):
    monkeypatch.setattr(policy, "ALLOWANCE_S", 2.01)  # which pays for one search, if it takes any time
    with Predictor(file, profiling=True) as predictor:
        for problem in NEW, replace(NEW, m=96):
            ran(predictor, problem)
    assert {request.problem for request in timed} <= {NEW}


def test_a_config_that_gives_a_wrong_product_there_never_wins(file, monkeypatch):
    def only_the_slowest_is_right(bench, requests, deadline):
        for cell in measure(bench, requests, deadline):
            yield cell if cell.candidate == SLOW else replace(cell, result=Failure(Fault.WRONG, "zeros"))

    measure = KernelBench.measure
    monkeypatch.setattr(KernelBench, "measure", only_the_slowest_is_right)
    with Predictor(file, budget=60, profiling=True) as predictor:
        assert SLOW in ran(predictor, NEW)
        assert predictor.predict(NEW).source == "measured"


def test_a_finished_search_stands_and_a_far_shape_gets_a_search(file, timed):
    with Predictor(file, tuning_file=remembered("t.db", NEW), budget=0.001, profiling=True) as predictor:
        assert CONFIG in ran(predictor, NEW)
        assert not timed
        assert predictor.predict(FAR).source == "tuned"


def test_a_card_whose_shortlist_is_no_config_is_set_aside(file):
    card = Path(f"{file}.json")
    card.write_text(card.read_text().replace(f'["{LISTED}"]', '["rm -rf"]'))
    with pytest.warns(MlgoWarning, match="a shortlist holds only configs"):
        Predictor(file, tuning_level="none").close()
