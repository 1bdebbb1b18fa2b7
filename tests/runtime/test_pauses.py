"""The bound on `matmul`'s tuning, and `warm_up`."""

import io
import logging
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from pyopencl.array import to_device

from mlgo import MlgoWarning, Predictor, Problem
from mlgo.gemm.neighbours import CLOSE, Neighbours, representatives
from mlgo.opencl.discovery import find_device
from mlgo.runtime import policy
from mlgo.runtime.policy import TuningPolicy
from tests.runtime.searches import CONFIG, CUBE, remembered, searches

pytestmark = pytest.mark.filterwarnings("error::mlgo.MlgoWarning")
DEFAULT = Path("cache/mlgo/tuning.db")


def transformer(length, hidden=384, heads=12):
    size = hidden // heads
    dense = (hidden, hidden), (3 * hidden, hidden), (4 * hidden, hidden), (hidden, 4 * hidden)
    attention = Problem(length, length, size, b=heads), Problem(length, size, length, b=heads)
    return [*(Problem(length, n, k) for n, k in dense), *attention]


def multiply(predictor, problem, upload=np.asarray):
    m, n, k, b = problem.shape
    product = predictor.matmul(upload(np.ones((b, m, k), np.float32)), upload(np.ones((b, k, n), np.float32)))
    assert ((product if isinstance(product, np.ndarray) else product.get()) == k).all()


@contextmanager
def on_search(action):
    """Calls `action` with the message that announces each search, before the search starts."""

    def watch(record):
        if record.getMessage().startswith("mlgo: tuning"):
            action(record.getMessage())
        return True

    log = logging.getLogger("mlgo")
    level = log.level
    log.setLevel(logging.INFO)
    log.addFilter(watch)
    try:
        yield
    finally:
        log.removeFilter(watch)
        log.setLevel(level)


@contextmanager
def no_search():
    begun = []
    with on_search(begun.append):
        yield
    assert begun == []


@contextmanager
def no_pause():
    with no_search(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(cl.Program, "build", lambda *_, **__: pytest.fail("it built"))
        yield


@contextmanager
def a_whole_search():
    """The block must announce a search of 30 s, which is then called off."""
    with (
        on_search(pytest.fail),
        pytest.raises(pytest.fail.Exception, match="level exhaustive for up to 30 s"),
    ):
        yield


@pytest.mark.parametrize("overrun", [0, 1])
def test_an_allowance_serves_many_searches_within_its_bound(overrun):
    budgets = []

    def clock():
        return sum(budgets) + overrun * len(budgets)

    bounded = TuningPolicy(clock=clock)
    while bounded.brief_budget:
        bounded.spend(lambda budget, _: budgets.append(budget))
    assert 25 < clock() <= 30
    assert budgets[5] > 1


def test_matmul_tunes_briefly_says_so_once_and_leaves_predict_its_whole_search(monkeypatch, caplog):
    monkeypatch.setattr(policy, "ALLOWANCE_S", 15)
    with Predictor(tuning_level="auto", budget="auto") as predictor:
        for problem in (CUBE, close := Problem(80, 64, 64), unlike := Problem(16, 512, 512)):
            multiply(predictor, problem)
        (said,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
        assert "at most 15 s in all" in said
        assert "warm_up" in said
        assert unlike in searches(DEFAULT)
        assert close not in searches(DEFAULT) or CUBE not in searches(DEFAULT)
        for problem in (close, unlike):
            with a_whole_search():
                predictor.predict(problem)


def test_the_bound_holds_when_the_tuner_hangs(monkeypatch):
    def hang(*_, **__):
        hangs.append(release.wait(60))
        raise OSError

    release, hangs = threading.Event(), []
    monkeypatch.setattr(policy, "ALLOWANCE_S", 2)
    monkeypatch.setattr(subprocess.Popen, "__init__", hang)
    with Predictor() as predictor:
        for problem in (CUBE, Problem(16, 512, 512)):
            multiply(predictor, problem)
        assert hangs == []  # the answers did not wait for it
        release.set()
    assert hangs == [True]


@pytest.mark.parametrize("given", [{"tuning_level": "exhaustive"}, {"budget": 30}, {"tuning_file": "t.db"}])
def test_any_tuning_argument_lifts_the_bound(given):
    with Predictor(**given) as predictor, a_whole_search():
        multiply(predictor, CUBE)


def test_few_representatives_stand_for_a_transformer_at_every_length():
    problems = [problem for length in range(1, 513) for problem in transformer(length)]
    chosen = list(representatives(problems))
    assert len(chosen) < 100
    neighbours = Neighbours(chosen)
    assert all(problem in chosen or neighbours.nearest(problem, 1, CLOSE) for problem in problems)


@pytest.mark.parametrize("options", [{}, {"budget": 0.001}])
def test_after_warming_up_thousands_of_problems_none_tunes_or_builds(monkeypatch, options):
    monkeypatch.setattr(policy, "ALLOWANCE_S", 5)
    remembered(DEFAULT, Problem(101, 32, 32), config="native[2 4 4]", launch="plain 2 2 1 0")
    with Predictor(**options) as predictor:
        predictor.warm_up(p for length in range(8, 520) for p in transformer(length, hidden=32, heads=2))
        assert len(searches(DEFAULT)) <= 100
        with no_pause():
            for length in (8, 9, 30, 101, 333, 512):
                for problem in transformer(length, hidden=32, heads=2):
                    multiply(predictor, problem)


def test_warming_up_ends_the_tuning_of_a_bare_matmul():
    with Predictor() as predictor:
        predictor.warm_up([])
        with no_search():
            multiply(predictor, CUBE)


def test_a_bare_matmul_does_not_wait_for_a_warm_up_in_another_thread(caplog):
    def meanwhile(_):
        multiply(predictor, Problem(16, 512, 512))
        raise InterruptedError("the search is called off")

    with Predictor() as predictor, on_search(meanwhile), pytest.warns(MlgoWarning, match="called off"):
        predictor.warm_up([CUBE])
    assert "matmul will pause" not in caplog.text


def test_warm_up_tunes_builds_for_a_queue_and_shows_a_bar_on_a_terminal(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    context = cl.Context([find_device(None)])
    queue, near = cl.CommandQueue(context), Problem(80, 64, 64)
    with Predictor(tuning_file=remembered("t.db"), budget=0.001) as predictor:
        predictor.warm_up([CUBE, near, near], queue=queue)
        assert searches("t.db")[near].candidate == CONFIG
        with no_pause():
            for problem in (CUBE, near):
                multiply(predictor, problem, lambda values: to_device(queue, values))
    assert "mlgo: building" in terminal.getvalue()


def test_warm_up_checks_everything_before_it_starts():
    with Predictor() as predictor, no_pause():
        with pytest.raises(ValueError, match="m is 0"):
            predictor.warm_up([CUBE, Problem(0, 1, 1)])
        with pytest.raises(TypeError, match="in a list"):
            predictor.warm_up(CUBE)
        with pytest.raises(TypeError, match="CommandQueue"):
            predictor.warm_up([CUBE], queue="gpu")
