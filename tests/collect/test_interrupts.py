"""Ctrl-C at the worst moments: just after the main thread has taken a lock.

Each case runs in a process of its own, since a lock left held hangs it.
"""

import _imp
import math
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from importlib import import_module
from itertools import count
from pathlib import Path

import pytest

from mlgo import Problem, interrupts
from mlgo.benches.base import Request
from mlgo.benches.opening import open_bench
from mlgo.benches.pool import LocalCluster, run_farm
from mlgo.collect.collect import collect
from mlgo.collect.progress import SILENT
from mlgo.gemm.config import Candidate
from mlgo.options import BenchOptions, CollectOptions
from mlgo.store.store import Store
from mlgo.workflows.measuring import on_each_bench
from tests.collect.simulated import Simulated, problems
from tests.collect.test_farm import Devices


def interrupted(work, moment):
    """Whether `work` took that many locks. If so, it got SIGINT then, and must have raised."""
    taken, sent = count(), []

    def watch(frame, event, _):
        manager = frame.f_locals.get("self") if frame.f_code.co_name == "__enter__" else None
        locks = isinstance(manager, threading.Condition) or "transaction" in str(getattr(manager, "gen", ""))
        if event == "return" and locks and next(taken) == moment:
            sent.append(moment)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(watch)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert not sent, "the interrupt was lost"
    return False


def collection(folder):
    for moment in count():
        with Store(Path(folder, f"{moment}.db"), write=True) as store:
            if not interrupted(lambda: collect(Simulated(), store, problems(1), max_measurements=2), moment):
                assert moment > 10
                return


def builds(_):
    requests = [Request(Problem(16, 16, 16), Candidate("reshaped-only-rhs[4 8 4 1 0 0 0]"))]
    for moment in range(5):
        with closing(open_bench(BenchOptions())) as bench:
            assert interrupted(lambda: list(bench.measure(requests, math.inf)), moment)


def farm(_):
    for moment in range(12):
        with closing(LocalCluster(["Sim-1"])) as cluster:
            assert interrupted(lambda: run_farm(cluster, Devices(), repr, print), moment)


def opening(folder):
    locked, closed, load = threading.Event(), Path(folder, "closed"), pickle.load
    (file := Path(folder, "kernels.py")).write_text(
        f"import atexit\natexit.register(open, {str(closed)!r}, 'w')\ncandidates, measure = [1], max"
    )

    def read_the_first_reply(pipe):
        pickle.load = load
        _imp.acquire_lock()  # as every import does
        locked.set()
        signal.raise_signal(signal.SIGINT)
        _imp.release_lock()
        return load(pipe)

    def meanwhile():
        locked.wait()
        import_module("wave")

    pickle.load = read_the_first_reply
    with pytest.raises(KeyboardInterrupt):
        on_each_bench(CollectOptions(bench=file), lambda *_: None, SILENT, meanwhile=meanwhile)
    assert closed.exists()


@pytest.mark.parametrize("case", ["collection", "builds", "farm", "opening"])
def test_no_interrupt_leaves_a_lock_held(tmp_path, case):
    script = f"import {__name__} as t; t.{case}({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True, timeout=90)


def test_a_deferred_interrupt_ends_a_wait_and_the_handler_is_put_back(request):
    handler, reached = signal.default_int_handler, []
    inherited = signal.signal(signal.SIGINT, handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    @interrupts.deferred()
    def work():
        signal.raise_signal(signal.SIGINT)
        reached.append("wait")
        interrupts.wait_until(time.sleep, time.monotonic() + 5)
        reached.append("end")

    with pytest.raises(KeyboardInterrupt):
        work()
    assert (reached, signal.getsignal(signal.SIGINT)) == (["wait"], handler)
