"""How well our kernels stand in for ACL's: trees from ours, scored on a table of ACL's own times.

    python scripts/bench_stand_in.py datasets/acl_h200_f32.csv.gz

Our kernels are timed `--for acl` on this machine's best device, over the table's shapes and those of its
configs that ACL obeys. The device should be the one that made the table.
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

from mlgo.acl.rules import obeyed
from mlgo.benches.opencl.bench import KernelBench
from mlgo.collect.collect import collect
from mlgo.gemm.config import Candidate
from mlgo.learn.train import train
from mlgo.gemm.config import Level
from mlgo.options import BenchOptions
from mlgo.store.records import Usage
from mlgo.store.store import Store
from mlgo.tables.timings import read_table
from mlgo.trees.scores import best_single, score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", help="a timing table of ACL's f32 kernels")
    parser.add_argument("--budget", type=float, default=90, help="seconds")
    parser.add_argument("--store", help="keep our timings here")
    arguments = parser.parse_args()

    theirs = {
        problem: {label: time for label, time in row.items() if obeyed(Candidate(label).config, "f32")}
        for problem, row in read_table([arguments.table])[0].times.items()
    }
    labels = sorted({Candidate(label) for row in theirs.values() for label in row})

    class TheirConfigs(KernelBench):
        def candidates(self, dtype: str, level: Level) -> list[Candidate]:
            return labels

    with (
        tempfile.TemporaryDirectory() as folder,
        Store(arguments.store or Path(folder, "ours.db"), write=True) as store,
        closing(TheirConfigs(BenchOptions(reader="acl", no_images=True))) as bench,
    ):
        summary = collect(bench, store, dict.fromkeys(theirs, Usage()), seconds=arguments.budget)
        (entry,) = train(store.table(summary.setup_id))

    print(f"{summary.setup}: {entry.scores.cells:,} of {summary.cells:,} cells")
    print("Share of the best answer that ACL obeys, by ACL's own times:")
    for name, result in (
        (
            "trees from our kernels",
            score(theirs, {problem: entry.choose(problem) for problem in entry.problems}),
        ),
        ("the table's best single config", score(theirs, dict.fromkeys(theirs, best_single(theirs)))),
    ):
        print(f"  {name:32}{result.mean:7.1%}   5th percentile {result.p5:.1%}   worst {result.worst:.1%}")


if __name__ == "__main__":
    main()
