"""Kill `mlgo collect` at random moments, and check that nothing committed is lost.

    python scripts/kill_collect.py [--kills 50] [--seed 0] -- ARGUMENTS OF COLLECT
    python scripts/kill_collect.py -- shapes.csv --device cpu

Each run gets SIGKILL, SIGTERM or Ctrl-C. No process may outlive it, the store must open, and every cell seen
in the store before the kill must be there after. Each store is resumed to its end, and must then hold the
cells of an unbroken run: from a replay, with the same times too. Runs are `--level exhaustive`. Linux only.

A run is forked from this process, which has made the imports. So kills land in collection, not before it.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from itertools import count
from multiprocessing.process import BaseProcess
from pathlib import Path

from mlgo import Problem
from mlgo.cli import app
from mlgo.store.setup import TABLE
from mlgo.store.store import Store

Cells = dict[tuple[Problem, str], float | None]

ENDING_S = 30  # after a signal; a run that takes longer has hung


def stored(path: Path) -> Cells:
    if not path.exists():
        return {}
    with Store(path) as store:
        tables = [store.table(setup) for setup in store.setups()]
    return {
        (problem, label): time_us if table.setup and table.setup.bench == TABLE else None
        for table in tables
        for problem, row in table.times.items()
        for label, time_us in row.items()
    }


def run(arguments: list[str], store: Path) -> None:
    """Its descendants inherit a mark in their environment, by which orphans are found."""
    os.environ["KILL_COLLECT"] = str(store)
    with store.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv = ["mlgo", "collect", *arguments, "--level=exhaustive", f"--store={store}"]
    app.main()


def start(arguments: list[str], store: Path) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=run, args=(arguments, store))
    process.start()
    os.setpgid(process.pid, process.pid)
    return process


def survivors(store: Path) -> list[str]:
    found = []
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"KILL_COLLECT={store}\0".encode() in environ.read_bytes():
                found.append(environ.parent.name)
    return found


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {complaint}")


def require_success(process: BaseProcess, store: Path) -> None:
    require(process.exitcode == 0, store.with_suffix(".log").read_text())


def kill(process: BaseProcess, store: Path, how: signal.Signals) -> Cells:
    """Returns what the store holds afterwards."""
    before = stored(store)
    send = os.killpg if how is signal.SIGINT else os.kill  # a terminal signals the whole group
    send(process.pid, how)
    process.join(ENDING_S)
    if hung := process.is_alive():
        process.kill()
    require(not hung, f"a run hung after {how.name}")
    patience = time.monotonic() + 5
    while (orphans := survivors(store)) and time.monotonic() < patience:
        time.sleep(0.05)
    require(not orphans, f"processes {orphans} outlived {how.name}")
    after = stored(store)
    require(before.items() <= after.items(), f"{how.name} lost committed cells")
    return after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("arguments", nargs="+")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` would have the runs ignore it
    rng, kills, midway = random.Random(options.seed), 0, 0
    for module in ("mlgo.cli.progress", "mlgo.workflows.collect"):  # the command imports these late
        import_module(module)
    with tempfile.TemporaryDirectory() as folder:
        started, store = time.monotonic(), Path(folder, "unbroken.db")
        (process := start(options.arguments, store)).join()
        require_success(process, store)
        seconds, expected = time.monotonic() - started, stored(store)
        for number in count(1):
            store = Path(folder, f"{number}.db")
            while True:
                process = start(options.arguments, store)
                process.join(rng.uniform(0, seconds) if kills < options.kills else None)
                if not process.is_alive():
                    break
                cells = kill(process, store, (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)[kills % 3])
                if process.exitcode == 0:  # it ended before the signal came, which is no kill
                    break
                kills, midway = kills + 1, midway + (0 < len(cells) < len(expected))
            require_success(process, store)
            require(stored(store) == expected, "a resumed run ended with other cells than the unbroken one")
            store.unlink()
            if kills == options.kills:
                break
    print(f"{kills} kills ({midway} with the store part full): no cell lost, no process left.")
    print(f"{number} resumed stores each ended with the unbroken run's {len(expected):,} cells.")


if __name__ == "__main__":
    main()
