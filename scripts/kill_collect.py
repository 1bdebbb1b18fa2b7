"""Kill `mlgo collect` at random moments, and check that nothing committed is lost.

    python scripts/kill_collect.py [--kills 50] [--seed 0] -- ARGUMENTS OF COLLECT
    python scripts/kill_collect.py -- shapes.csv --device cpu

Each run gets SIGKILL, SIGTERM or Ctrl-C. No process may outlive it, the store must open, and every cell seen
in the store before the kill must be there after. Each store is resumed to its end, and must then hold the
cells of an unbroken run: from a replay, with the same times too. Runs are `--level exhaustive`. Linux only.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from mlgo import Problem
from mlgo.timings.store import Store

Cells = dict[tuple[Problem, str], float | None]


def stored(path: Path) -> Cells:
    if not path.exists():
        return {}
    with Store(path) as store:
        tables = [store.table(setup) for setup in store.setups()]
    return {
        (problem, label): time_us if table.setup and table.setup.is_table else None
        for table in tables
        for problem, row in table.times.items()
        for label, time_us in row.items()
    }


def start(arguments: list[str], store: Path) -> subprocess.Popen[bytes]:
    """Its descendants inherit a mark in their environment, by which orphans are found."""
    command = [sys.executable, "-m", "mlgo", "collect", *arguments, "--level=exhaustive", f"--store={store}"]
    env = os.environ | {"KILL_COLLECT": str(store)}
    return subprocess.Popen(
        command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True
    )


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


def kill(process: subprocess.Popen[bytes], store: Path, how: signal.Signals) -> None:
    before = stored(store)
    if how is signal.SIGINT:
        os.killpg(process.pid, how)  # as a terminal does
    else:
        process.send_signal(how)
    process.communicate(timeout=30)
    patience = time.monotonic() + 5
    while (orphans := survivors(store)) and time.monotonic() < patience:
        time.sleep(0.05)
    require(not orphans, f"processes {orphans} outlived {how.name}")
    require(before.items() <= stored(store).items(), f"{how.name} lost committed cells")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("arguments", nargs="+")
    options = parser.parse_args()
    rng, kills, midway = random.Random(options.seed), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        unbroken = start(options.arguments, Path(folder, "unbroken.db"))
        errors = unbroken.communicate()[1].decode()
        require(unbroken.returncode == 0, errors)
        seconds, expected = time.monotonic() - started, stored(Path(folder, "unbroken.db"))
        for number in count(1):
            store = Path(folder, f"{number}.db")
            while True:
                process = start(options.arguments, store)
                try:
                    moment = rng.uniform(0, seconds) if kills < options.kills else None
                    errors = process.communicate(timeout=moment)[1].decode()
                    break
                except subprocess.TimeoutExpired:
                    kill(process, store, (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)[kills % 3])
                    kills, midway = kills + 1, midway + (0 < len(stored(store)) < len(expected))
            require(process.returncode == 0, errors)
            require(stored(store) == expected, "a resumed run ended with other cells than the unbroken one")
            if kills == options.kills:
                break
    print(f"{kills} kills ({midway} with the store part full): no cell lost, no process left.")
    print(f"{number} resumed stores each ended with the unbroken run's {len(expected):,} cells.")


if __name__ == "__main__":
    main()
