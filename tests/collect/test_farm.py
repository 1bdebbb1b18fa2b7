import os
import shutil
import signal
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import mlgo
from mlgo import MlgoError, Problem
from mlgo.benches.base import DeviceLostError, Request
from mlgo.benches.dask import DaskCluster
from mlgo.benches.opening import BenchOpener
from mlgo.benches.pool import LocalCluster, run_farm
from mlgo.collect.collect import collect
from mlgo.options import BenchOptions
from mlgo.store.records import Usage
from mlgo.store.store import Store
from tests.collect.simulated import LABELS, Simulated, problems, true_us, write_table
from tests.fixtures.cluster import until

PROBLEMS = problems(24)


class Tagged(Simulated):
    """Signs each timing, in `pack_us`, with the number of its device."""

    def result(self, request):
        result = super().result(request)
        return replace(result, pack_us=self.tag) if hasattr(result, "pack_us") else result


class Devices(BenchOpener):
    """A device is named MODEL-NUMBER, and is NUMBER times slower. A "Flaky" one soon stops working."""

    def __init__(self, cell_s=0.002):
        self.cell_s = cell_s

    def open(self, device):
        model, number = device.split("-")
        if model == "None":
            raise MlgoError("there is no OpenCL driver")
        fault = (lambda count, _: count > 50) if model == "Flaky" else None
        bench = Tagged(
            cell_s=self.cell_s,
            name=model.replace("Flaky", "Sim"),
            fault=fault,
            slowdown=lambda _: int(number),
        )
        bench.tag = int(number)
        return bench


def farm(cluster, path, opener, **options):
    def collect_on(bench):
        with Store(path, write=True) as store:
            return collect(bench, store, PROBLEMS, **options)

    said = []
    return run_farm(cluster, opener, collect_on, said.append), said


def devices_by_problem(store, setup):
    """The devices that timed each problem. Every heat must have had one, and every ratio must be true."""
    found = defaultdict(set)
    heats = defaultdict(set)
    for cell in store.results(setup):
        found[cell.problem].add(cell.result.pack_us)
        heats[cell.heat].add(cell.result.pack_us)
    assert all(len(used) == 1 for used in heats.values())
    for problem, row in store.table(setup).times.items():
        scales = [time_us / true_us(problem, label) for label, time_us in row.items()]
        assert scales == pytest.approx(scales[:1] * len(row))
    return found


def test_a_worker_dies_and_another_joins(dask, store):
    address, start_worker = dask
    doomed = start_worker("Sim-1")
    start_worker("Sim-2")
    with closing(DaskCluster(address)) as cluster, ThreadPoolExecutor() as threads:
        until(lambda: len(cluster.workers()) == 2)
        run = threads.submit(farm, cluster, store.path, Devices(cell_s=0.012), level="exhaustive")
        until(lambda: store.setups() and sum(cell.result.pack_us == 1 for cell in store.cells(1)) > 30)
        doomed.kill()
        start_worker("Sim-3")
        (summary,), said = run.result()
    assert (summary.measured, summary.unmeasured, summary.complete) == (len(PROBLEMS) * len(LABELS), 0, True)
    assert "Lost the worker" in said[0]
    devices = devices_by_problem(store, 1)
    assert devices.keys() == PROBLEMS.keys()


def test_a_frozen_worker_hands_its_work_on_and_the_last_one_cannot_outlast_the_budget(dask, store):
    address, start_worker = dask
    workers = [start_worker("Sim-1"), start_worker("Sim-2")]

    def freeze_one_and_collect(bench, **options):
        until(lambda: bench.describe().devices == len(workers))
        workers.pop().send_signal(signal.SIGSTOP)
        with Store(store.path, write=True) as own:
            return collect(bench, own, PROBLEMS, **options)

    def work(bench):
        assert freeze_one_and_collect(bench, level="exhaustive").unmeasured == 0
        with pytest.raises(DeviceLostError, match="froze"):
            freeze_one_and_collect(bench, seconds=1)
        with pytest.raises(DeviceLostError, match="froze"):
            list(bench.measure([Request(min(PROBLEMS), LABELS[0])], time.monotonic() + 0.5))

    # The grace is so long that only a deadline can end the wait for another worker.
    limits = {"grace_s": 600, "deadline": time.monotonic() + 1}
    with ThreadPoolExecutor() as threads, closing(DaskCluster(address)) as cluster:
        threads.submit(run_farm, cluster, Devices(), work, print, **limits).result(timeout=90)


@pytest.mark.parametrize(("change", "theirs"), [("sources", r"mlgo \S+ \(sources"), ("all", "an older mlgo")])
def test_a_worker_of_another_version_is_named(dask, store, tmp_path, change, theirs):
    address, start_worker = dask
    other = shutil.copytree(Path(mlgo.__file__).parent, tmp_path / "other/mlgo")
    if change == "all":
        shutil.rmtree(other / "benches")
    else:
        (other / "another.py").write_text("CHANGED = True")
    start_worker("Sim-1", PYTHONPATH=str(other.parent))
    with (
        closing(DaskCluster(address)) as cluster,
        pytest.raises(MlgoError, match=f"device: it has {theirs}.*install the same"),
    ):
        farm(cluster, store.path, Devices())


def test_a_worker_of_another_python_gets_no_code(dask, store, tmp_path):
    address, start_worker = dask
    (tmp_path / "other_python.py").write_text(
        """
import os, distributed.versions, distributed.worker
own = distributed.versions.get_system_info
distributed.versions.get_system_info = lambda: own() | {"python": "3.99.1.final.0"}
distributed.worker.Worker.execute = lambda *_, **__: os.abort()  # as foreign bytecode would
"""
    )
    worker = start_worker(
        "Sim-1",
        DASK_DISTRIBUTED__WORKER__PRELOAD="['other_python']",
        PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]),
    )
    with (
        closing(DaskCluster(address)) as cluster,
        pytest.raises(MlgoError, match=r"device: it has Python 3\.99, and this is 3\.\d+: run the same"),
    ):
        farm(cluster, store.path, Devices())
    assert worker.poll() is None


def test_the_command_replays_on_a_farm_what_it_would_alone(dask, mlgo_cli, tmp_path):
    address, start_worker = dask
    start_worker("")
    replay = "collect", "--replay", write_table(tmp_path / "table.csv", 20), "--max-measurements", 100
    mlgo_cli(*replay, "--store", "alone.db")
    mlgo_cli(*replay, "--store", "farm.db", "--scheduler", address)
    with Store(tmp_path / "alone.db") as alone, Store(tmp_path / "farm.db") as farmed:
        assert list(farmed.cells(1)) == list(alone.cells(1)) != []


def test_like_devices_share_the_work_and_others_get_their_own_timings(store):
    devices = "Sim-1", "Sim-2", "Flaky-3", "None-4", "Other-5"
    with closing(LocalCluster(devices)) as cluster:
        summaries, said = farm(cluster, store.path, Devices(), seconds=60)
    ids = {summary.setup.device: summary.setup_id for summary in summaries if summary.complete}
    shared, alone = (devices_by_problem(store, ids[model]) for model in ("Sim", "Other"))
    assert alone == {problem: {5} for problem in PROBLEMS}
    assert shared.keys() == PROBLEMS.keys()
    assert set().union(*shared.values()) >= {1, 2}
    assert any("no OpenCL driver" in line for line in said)


class Logging(Devices):
    """Devices that log their calls of `inspect` and `prepare`."""

    def __init__(self):
        self.inspected, self.prepared = [], defaultdict(list)

    def open(self, device):
        log = self

        class Logged(Simulated):
            def inspect(self, cells):
                log.inspected.append(cells)
                return super().inspect(cells)

            def prepare(self, problems, candidates):
                log.prepared[device].append((set(problems), list(candidates)))

        return Logged()


def test_every_worker_is_told_what_to_build_and_when_to_stop(store):
    def work(bench):
        until(lambda: bench.describe().devices == 3)
        collect(bench, store, PROBLEMS, max_measurements=10)

    devices = Logging()
    with closing(LocalCluster(names := ["a", "b", "c"])) as cluster:
        run_farm(cluster, devices, work, pytest.fail)
    assert devices.prepared == {name: [(set(PROBLEMS), LABELS), (set(), [])] for name in names}


def test_a_grid_is_inspected_in_a_few_trips(store):
    devices = Logging()
    with closing(LocalCluster(["a", "b"])) as cluster:
        (summary,), _ = farm(cluster, store.path, devices, level="exhaustive")
    assert summary.unmeasured == 0
    assert 0 < len(devices.inspected) < 6 < len(PROBLEMS)


def test_an_inspection_waits_for_a_restart_after_a_measurements_deadline_has_passed():
    class Restarting(LocalCluster):
        present = frozenset({"Sim-1"})

        def workers(self):
            return set(self.present)

    def work(bench):
        assert list(bench.measure([Request(min(PROBLEMS), LABELS[0])], deadline=0)) == []
        cluster.present = set()
        until(lambda: any("Sim-1" in line for line in said))
        threading.Timer(0.3, setattr, (cluster, "present", {"Sim-2"})).start()
        return bench.inspect(dict.fromkeys(PROBLEMS, ()))

    said = []
    with closing(cluster := Restarting(["Sim-1", "Sim-2"])):
        (inspected,) = run_farm(cluster, Devices(), work, said.append)
    assert inspected.keys() == PROBLEMS.keys()


def test_two_local_devices_time_real_kernels(store):
    def collect_on(bench):
        return collect(bench, store, asked, level="rapid", max_measurements=4)

    asked = {Problem(8, 8, 8): Usage(), Problem(8, 16, 8): Usage()}
    with closing(LocalCluster(["0", "cpu"])) as cluster:
        summaries = run_farm(cluster, BenchOpener(BenchOptions()), collect_on, pytest.fail)
    assert sum(summary.devices for summary in summaries) == 2
    assert all((summary.measured, summary.failures) == (4, []) for summary in summaries)


def test_a_farm_with_no_working_device_says_why(store):
    with (
        closing(LocalCluster(["None-1"])) as cluster,
        pytest.raises(MlgoError, match=r"no worker could.*no OpenCL driver"),
    ):
        farm(cluster, store.path, Devices())
