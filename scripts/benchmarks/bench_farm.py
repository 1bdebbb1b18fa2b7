"""How much faster a farm collects than one worker, on a real local Dask cluster.

    python scripts/benchmarks/bench_farm.py TABLE [--workers 8] [--cell-ms 10]

Each worker replays the table, slowed to a device's speed. Times are the collector's own, so they leave out
the start of the cluster.
"""

import argparse
import tempfile
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

from distributed import LocalCluster

from mlgo.benches.base import Request
from mlgo.benches.dask import DaskCluster
from mlgo.benches.opening import BenchOpener
from mlgo.benches.pool import PooledBench, run_farm
from mlgo.benches.replay import Replay
from mlgo.collect.collect import collect
from mlgo.collect.progress import Summary
from mlgo.store.records import Cell, Usage
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from mlgo.tables.timings import read_timings


class SlowReplay(Replay):
    cell_s = 0.0

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        due = time.monotonic()
        for cell in super().measure(requests, deadline):
            due += self.cell_s
            time.sleep(max(due - time.monotonic(), 0))
            yield cell


class Given(BenchOpener):
    def __init__(self, replay: Replay) -> None:
        self._replay = replay

    def open_as_worker(self) -> Replay:
        return self._replay


def collect_with(workers: int, replay: Replay, folder: str) -> Summary:
    def collect_on(pooled: PooledBench) -> Summary:
        patience = time.monotonic() + 60
        while pooled.describe().devices < workers and time.monotonic() < patience:
            time.sleep(0.05)
        with Store(Path(folder, f"{workers}.db"), write=True) as store:
            return collect(
                pooled, store, dict.fromkeys(replay.describe().recorded, Usage()), level="exhaustive"
            )

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=1, **loopback) as local,
        closing(DaskCluster(local.scheduler_address)) as cluster,
    ):
        return run_farm(cluster, Given(replay), collect_on, print)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--cell-ms", type=float, default=10.0)
    arguments = parser.parse_args()
    replay = SlowReplay(Setup("table", "", "", arguments.table, ""), read_timings(arguments.table)[0])
    replay.cell_s = arguments.cell_ms / 1000
    with tempfile.TemporaryDirectory() as folder:
        runs = [collect_with(workers, replay, folder) for workers in (1, arguments.workers)]
    for run in runs:
        print(f"workers {run.devices}: {run.measured:,} cells in {run.seconds:.1f} s, {run.unmeasured} left")
    print(f"speed-up {runs[0].seconds / runs[1].seconds:.2f}")


if __name__ == "__main__":
    main()
