"""A predictor's child processes, and a predictor in a forked child."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mlgo import Predictor, Problem
from mlgo.runtime import device

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/stat"), reason="needs Linux")
FORKING = """
import glob, os, signal, sys, numpy as np, mlgo
from tests.runtime.test_processes import children
ones = np.ones((8, 8), np.float32)

def forked(work):
    if not (child := os.fork()):
        signal.alarm(30)
        work()
        sys.exit()  # which runs every exit handler
    assert os.waitpid(child, 0)[1] == 0

def refused(*calls):
    for call in calls:
        try:
            call()
        except mlgo.MlgoError as error:
            assert "spawn" in str(error), error
        else:
            raise AssertionError(f"call {calls.index(call)} was not refused")
"""


def children():
    found = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent = stat.read_text().rpartition(")")[2].split()[:2]
        except OSError:
            continue  # it has just ended
        if int(parent) == os.getpid() and state != "Z":
            found.add(stat.parent.name)
    return found


def run(script):
    Path("tmp").mkdir()
    env = os.environ | {"TMPDIR": os.path.abspath("tmp"), "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", FORKING + script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_searches_in_a_row_share_processes_and_an_idle_predictor_has_none(monkeypatch):
    others = children()
    with Predictor(budget=0.001) as predictor:
        predictor.predict(Problem(8, 8, 8))
        first = children() - others
        monkeypatch.setattr(device, "IDLE_S", 0.1)
        predictor.predict(Problem(9, 8, 8))
        assert first
        assert first <= children()
        for _ in range(300):
            if children() <= others:
                break
            time.sleep(0.1)
        assert children() <= others
        assert predictor.predict(Problem(10, 8, 8)).source == "tuned"


def test_a_forked_child_answers_from_trees_refuses_the_driver_and_harms_nothing(trained, ip):
    run(f"""
import mlgo.runtime.device
mlgo.runtime.device.IDLE_S = 1000
file, ip = {str(trained())!r}, {ip!r}
tuner, reader = mlgo.Predictor(file, budget=0.001), mlgo.Predictor(tuning_level="none")
tuner.predict(mlgo.Problem(500, 8, 8))
reader.load(os.environ["XDG_CACHE_HOME"] + "/mlgo/tuning.db")  # into a private copy
weights = reader.prepare(ones)
reader.matmul(ones, weights)
processes, copies = children(), glob.glob("tmp/mlgo-*/tuning.db")
assert processes and copies

def work():
    refused(
        lambda: reader.matmul(ones, weights),
        lambda: reader.prepare(ones),
        lambda: reader.warm_up([]),
        lambda: tuner.matmul(ones, ones),
        lambda: tuner.predict(mlgo.Problem(8, 500, 8)),
        mlgo.Predictor,
    )
    for predictor in (tuner, mlgo.Predictor(file, ip=ip, tuning_level="none")):
        assert predictor.predict(mlgo.Problem(40, 40, 40)).source == "tree"
    assert reader.predict(mlgo.Problem(500, 8, 8)).source == "measured"

forked(work)
forked(lambda: (tuner.close(), reader.close()))
assert (children(), glob.glob("tmp/mlgo-*/tuning.db")) == (processes, copies)
assert (reader.matmul(ones, weights) == 8).all()
assert tuner.predict(mlgo.Problem(8, 500, 8)).source == "tuned"
""")


def test_a_fork_is_harmless_until_the_application_itself_uses_the_driver():
    run("""
import pyopencl as cl
from mlgo import Predictor
forked(lambda: Predictor(tuning_level="none").matmul(ones, ones))
queue = cl.CommandQueue(context := cl.Context(cl.get_platforms()[0].get_devices()))
forked(lambda: refused(Predictor))
""")
