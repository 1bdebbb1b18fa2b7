"""How often a run drops timings that are sound, and how small an edit it notices, on the C example.

    python scripts/benchmarks/bench_stale.py --runs 20

After one collection, each run checks a copy of that store in a new process. An edit is made by multiplying
one candidate's times, so the noise is the machine's own.
"""

import argparse
import contextlib
import os
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from mlgo.benches.opening import open_bench
from mlgo.cli.terminal import print_table
from mlgo.collect.progress import SILENT
from mlgo.options import CollectOptions
from mlgo.store.store import Store
from mlgo.workflows.collect import collect, drop_stale_timings

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
BENCH = f"""
import os, runpy
example = runpy.run_path({str(EXAMPLES / "blocked.py")!r})
keys, candidates, valid = example["keys"], example["candidates"], example["valid"]
edited, factor = candidates[int(os.getenv("EDITED", 0))], float(os.getenv("FACTOR", 1))

def measure(problem, candidate):
    return example["measure"](problem, candidate) * (factor if candidate == edited else 1)
"""
FACTORS = 1, 1.1, 1.25, 1.5, 2


def timed_candidates(path: Path) -> set[str]:
    with Store(path) as store:
        return {label for row in store.table(1).times.values() for label in row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=20)
    runs, rows = parser.parse_args().runs, []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("kernels.py").write_text(BENCH)
        options = CollectOptions(sources=[str(EXAMPLES / "shapes.csv")], bench=Path("kernels.py"), budget=15)
        (summary,) = collect(options)
        before, copy = timed_candidates(options.store), replace(options, store=Path("copy.db"))
        with Store(options.store) as store:
            listed = [rule.candidate for rule in store.table(1).rules["f32"]]
        for factor in FACTORS:
            noticed, seconds, dropped = 0, 0.0, 0
            for run in range(runs):
                os.environ |= {"FACTOR": str(factor), "EDITED": str(run % len(before))}
                shutil.copy(options.store, copy.store)
                with contextlib.closing(open_bench(copy)) as bench:
                    started = time.monotonic()
                    drop_stale_timings(bench, replace(copy, seed=run), started, SILENT)
                    seconds += time.monotonic() - started
                edited = listed[run % len(before)]
                gone = before - timed_candidates(copy.store)
                noticed += factor != 1 and edited in gone
                dropped += len(gone - ({edited} if factor != 1 else set()))
            rows.append((f"{factor}x", f"{noticed} of {runs}", dropped, f"{seconds / runs:.2f}"))
    print(f"{len(before)} candidates; timings scatter by {summary.noise.timing:.1%}.")
    print_table(("edit", "noticed", "others dropped, in all", "seconds"), rows, align="<>>>")


if __name__ == "__main__":
    main()
