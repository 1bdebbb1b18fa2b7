from dataclasses import replace

import pyopencl as cl
import pytest

from mlgo import Predictor, Problem, Strategy
from mlgo.gemm.ip import device_ip
from mlgo.gemm.problem import DTYPES
from mlgo.learn.train import train
from mlgo.opencl.discovery import describe, find_device
from mlgo.opencl.plan import setup_of
from mlgo.outputs import output_at
from mlgo.runtime.stream import shared_context
from mlgo.store.records import Table
from mlgo.trees.dotmlgo import render
from mlgo.trees.forest import Forest
from mlgo.trees.tree import Leaf


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """The default tuning file is the test's own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ip():
    return device_ip(find_device(None).name)


@pytest.fixture
def one_leaf(tmp_path, ip):
    """Writes a file with no card, whose every tree is one leaf."""

    def write(strategy="reshaped-only-rhs", leaf=(4, 8, 4, 1, 0, 0, 0), ip=ip):
        forest = Forest(Leaf(Strategy(strategy)), {Strategy(strategy): Leaf(leaf)})
        (tmp_path / "one.mlgo").write_text(render({(ip, dtype): forest for dtype in DTYPES}))
        return tmp_path / "one.mlgo"

    return write


@pytest.fixture
def predictor(one_leaf):
    with Predictor(one_leaf()) as predictor:
        yield predictor


@pytest.fixture(scope="module")
def context():
    return cl.Context([find_device(None)])


@pytest.fixture(scope="module")
def queue(context):
    return cl.CommandQueue(context)


@pytest.fixture(scope="module")
def shared_builds(queue):
    """Keeps the kernels of `queue`'s context from one predictor to the next."""
    return shared_context(queue.device, queue.context)


@pytest.fixture
def trained(tmp_path, ip):
    """A file with a card, trained on shapes of 32 to 64."""

    def write(**changes):
        times = {Problem(size, size, size): {"native[4 4 4]": 1.0} for size in (32, 64)}
        setup = replace(setup_of(describe(find_device(None))), **changes)
        output_at(tmp_path / "trained.mlgo").write(train(Table(times, setup=setup)))
        return tmp_path / "trained.mlgo"

    return write
