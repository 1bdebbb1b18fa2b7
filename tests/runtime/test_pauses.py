"""The bound on `matmul`'s tuning, and `warm_up`."""

import io
import itertools
import logging
import sys
import threading
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from pyopencl.array import to_device

from mlgo import Predictor, Problem
from mlgo.opencl.context import Context
from mlgo.opencl.discovery import find_device
from mlgo.runtime import chooser
from mlgo.runtime import device as idle_bench
from mlgo.runtime import policy as allowance
from mlgo.runtime.neighbours import CLOSE, Neighbours, representatives
from mlgo.runtime.policy import Allowance
from mlgo.runtime.search import ProblemTuner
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


def forbid_pauses(monkeypatch):
    monkeypatch.setattr(Context, "build", lambda *_: pytest.fail("it built"))
    monkeypatch.setattr(Allowance, "spend", lambda *_: pytest.fail("it tuned"))
    monkeypatch.setattr(ProblemTuner, "__init__", lambda *_: pytest.fail("it tuned"))


@pytest.mark.parametrize("overrun", [0, 1])
def test_an_allowance_serves_many_searches_within_its_bound(monkeypatch, overrun):
    clock = [0.0]
    monkeypatch.setattr(allowance, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    seconds, budgets = Allowance(allowance.SECONDS), []
    while seconds.budget:
        seconds.spend(
            lambda budget, _: (budgets.append(budget), clock.append(clock.pop() + budget + overrun))
        )
    assert 25 < clock[0] <= 30
    assert budgets[5] > 1


def test_matmul_tunes_briefly_says_so_once_and_leaves_predict_its_whole_search(monkeypatch, caplog):
    monkeypatch.setattr(allowance, "_SHARE", 0.1)
    with Predictor() as predictor:
        for problem in (CUBE, close := Problem(80, 64, 64), unlike := Problem(16, 512, 512)):
            multiply(predictor, problem)
        (said,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
        assert "at most 30 s in all" in said
        assert "warm_up" in said
        assert unlike in searches(DEFAULT)
        assert close not in searches(DEFAULT) or CUBE not in searches(DEFAULT)

        whole, budgets = ProblemTuner.run, []

        def hurried(tuner, budget, started, earlier):
            budgets.append(budget)
            return whole(tuner, budget, started - budget, earlier)

        monkeypatch.setattr(ProblemTuner, "run", hurried)
        assert [predictor.predict(problem).source for problem in (close, unlike)] == ["tuned"] * 2
        assert budgets == [30, 30]


def test_the_bound_holds_when_the_tuner_hangs(monkeypatch):
    def hang(*_, **__):
        hangs.append(release.wait(60))
        raise OSError

    release, hangs = threading.Event(), []
    monkeypatch.setattr(idle_bench, "open_bench", hang)
    monkeypatch.setattr(allowance, "SECONDS", 2)
    with Predictor() as predictor:
        for problem in (CUBE, Problem(16, 512, 512)):
            multiply(predictor, problem)
        assert hangs == []  # the answers did not wait for it
        release.set()
    assert hangs == [True]


@pytest.mark.parametrize("given", [{"tuning_level": "exhaustive"}, {"budget": 30}, {"tuning_file": "t.db"}])
def test_any_tuning_argument_lifts_the_bound(monkeypatch, caplog, given):
    monkeypatch.setattr(chooser.ConfigChooser, "_tuner", lambda *_: pytest.fail("a whole search"))
    with Predictor(**given) as predictor, pytest.raises(pytest.fail.Exception):
        multiply(predictor, CUBE)
    assert "at level exhaustive for up to 30 s" in caplog.text


def test_few_representatives_stand_for_a_transformer_at_every_length():
    problems = [problem for length in range(1, 513) for problem in transformer(length)]
    chosen = list(representatives(problems))
    assert len(chosen) < 100
    neighbours = Neighbours(chosen)
    assert all(problem in chosen or neighbours.nearest(problem, 1, CLOSE) for problem in problems)


@pytest.mark.parametrize("options", [{}, {"budget": 0.001}])
def test_after_warming_up_thousands_of_problems_none_tunes_or_builds(monkeypatch, options):
    monkeypatch.setattr(allowance, "SECONDS", 5)
    run, count = ProblemTuner.run, itertools.count()
    monkeypatch.setattr(
        ProblemTuner, "run", lambda *a: run(*a) if next(count) < 100 else pytest.fail("too many")
    )
    remembered(DEFAULT, Problem(101, 32, 32), config="native[2 4 4]", launch="plain 2 2 1 0")
    with Predictor(**options) as predictor:
        predictor.warm_up(p for length in range(8, 520) for p in transformer(length, hidden=32, heads=2))
        forbid_pauses(monkeypatch)
        for length in (8, 9, 30, 101, 333, 512):
            for problem in transformer(length, hidden=32, heads=2):
                multiply(predictor, problem)


def test_warming_up_ends_the_tuning_of_a_bare_matmul(monkeypatch):
    with Predictor() as predictor:
        predictor.warm_up([])
        monkeypatch.setattr(Allowance, "spend", lambda *_: pytest.fail("it tuned"))
        multiply(predictor, CUBE)


def test_warm_up_tunes_builds_for_a_queue_and_shows_a_bar_on_a_terminal(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    queue, near = cl.CommandQueue(cl.Context([find_device(None)])), Problem(80, 64, 64)
    with Predictor(tuning_file=remembered("t.db"), budget=0.001) as predictor:
        predictor.warm_up([CUBE, near, near], queue=queue)
        assert searches("t.db")[near].candidate == CONFIG
        forbid_pauses(monkeypatch)
        for problem in (CUBE, near):
            multiply(predictor, problem, lambda values: to_device(queue, values))
    assert "mlgo: building" in terminal.getvalue()


def test_warm_up_checks_everything_before_it_starts(monkeypatch):
    with Predictor() as predictor:
        forbid_pauses(monkeypatch)
        with pytest.raises(ValueError, match="m is 0"):
            predictor.warm_up([CUBE, Problem(0, 1, 1)])
        with pytest.raises(TypeError, match="in a list"):
            predictor.warm_up(CUBE)
        with pytest.raises(TypeError, match="CommandQueue"):
            predictor.warm_up([CUBE], queue="gpu")
